// What a model asks for that cannot be run, found before anything is.
#include <algorithm>
#include <map>

#include "onnx/import/importer.hpp"

namespace torshq::detail::onnx {
namespace {

constexpr std::int64_t kOldestOpset = 11;

bool is_standard_domain(const std::string& domain) { return domain.empty() || domain == "ai.onnx"; }

// One word of OpSpec::attributes.
struct AttributeRule {
  explicit AttributeRule(std::string_view word) : required(word[0] == '!') {
    word.remove_prefix(required ? 1 : 0);
    const std::size_t end = word.find_first_of(":=");
    name = word.substr(0, end);
    if (end != std::string_view::npos) kind = word[end] == ':' ? word[end + 1] : '=';
    if (kind == '=') choices = word.substr(end + 1);
  }

  // Empty if it is accepted.
  std::string refusal(const AttributeProto& attribute) const {
    using Kind = AttributeProto::Kind;
    constexpr std::string_view kLetters = "?fistgFIS";  // in the order of Kind
    const bool is_number_choice = kind == '=' && choices[0] < 'A';
    const char letter = kind == 'W' ? 'I' : kind != '=' ? kind : is_number_choice ? 'i' : 's';
    const std::string label = "the attribute " + excerpt(name);
    if (attribute.kind != static_cast<Kind>(kLetters.find(letter))) return label + " with a value of this type";
    if (kind == 'W' && attribute.integers.size() > 3) return text("a window of ", attribute.integers.size(), " axes");
    if (kind != '=') return {};
    const std::string value = is_number_choice ? text(attribute.integers[0]) : attribute.strings[0];
    const bool is_choice =
        value.find('|') == std::string::npos && ('|' + choices + '|').find('|' + value + '|') != std::string::npos;
    return is_choice ? "" : label + " = " + (is_number_choice ? value : excerpt(value));
  }

  bool required;
  std::string name, choices;
  char kind = 'i';
};

std::vector<AttributeRule> attribute_rules(std::string_view words) {
  std::vector<AttributeRule> rules;
  while (!words.empty()) {
    const std::size_t end = std::min(words.find(' '), words.size());
    rules.emplace_back(words.substr(0, end));
    words.remove_prefix(std::min(end + 1, words.size()));
  }
  return rules;
}

// Without the optional ones that are left out at the end.
std::size_t given_count(const std::vector<std::string>& names) {
  std::size_t count = names.size();
  while (count > 0 && names[count - 1].empty()) --count;
  return count;
}

class SupportCheck {
 public:
  void note(const std::string& kind, std::string line) {
    const auto [place, is_new] = line_of_kind_.emplace(kind, lines_.size());
    if (is_new) lines_.emplace_back(std::move(line), 0);
    lines_[place->second].second += is_new ? 0 : 1;
  }

  void look_at_ports(const GraphProto& graph) {
    for (const bool is_input : {true, false}) {
      for (const ValueInfo& value : is_input ? graph.inputs : graph.outputs) {
        const bool is_default = std::any_of(graph.initializers.begin(), graph.initializers.end(),
                                            [&](const TensorProto& tensor) { return tensor.name == value.name; });
        if (dtype_of(value.type) || (is_input && is_default)) continue;
        const std::string line = text(is_input ? "the input " : "the output ", excerpt(value.name), ": ",
                                      value.type == Element::undefined ? "not a tensor of a declared type"
                                                                       : "the type " + element_name(value.type));
        note(line, line);
      }
    }
  }

  void look_at(const GraphProto& graph) {
    for (const TensorProto& tensor : graph.initializers) {
      const std::string type = "the type " + element_name(tensor.type);
      if (!holding_dtype(tensor.type)) note(type, "the initializer " + excerpt(tensor.name) + ": " + type);
    }
    for (const NodeProto& node : graph.nodes) {
      look_at(node);
      for (const AttributeProto& attribute : node.attributes) {
        if (attribute.graph != nullptr) look_at(*attribute.graph);
      }
    }
  }

  void finish() const {
    if (lines_.empty()) return;
    std::string all;
    for (const auto& [line, more] : lines_) all += "\n  " + line + (more == 0 ? "" : text(" (and ", more, " more)"));
    fail_on_input("the model cannot be run. These are not supported:", all);
  }

 private:
  void refuse(const NodeProto& node, const std::string& what) {
    if (std::find(said_of_node_.begin(), said_of_node_.end(), what) != said_of_node_.end()) return;
    said_of_node_.push_back(what);
    note(node.domain + '.' + node.op + ' ' + what, node_label(node) + ": " + what);
  }

  void look_at(const NodeProto& node) {
    said_of_node_.clear();
    const OpSpec* spec = is_standard_domain(node.domain) && node.op[0] != ':' ? find_op_spec(node.op) : nullptr;
    if (spec == nullptr) return refuse(node, "the op");
    const std::size_t inputs = given_count(node.inputs), outputs = given_count(node.outputs);
    const bool is_variadic = spec->most_inputs == OpSpec::kMany;
    if (inputs < spec->least_inputs || (!is_variadic && inputs > spec->most_inputs)) {
      refuse(node, text(inputs, " inputs"));
    }
    for (std::size_t position = 0; position < inputs && (is_variadic || position < spec->least_inputs); ++position) {
      if (node.inputs[position].empty()) refuse(node, text("leaving out input ", position));
    }
    if (outputs == 0 || (spec->most_outputs != OpSpec::kMany && outputs > spec->most_outputs)) {
      refuse(node, text(outputs, " outputs"));
    }
    if (has_known_attributes(node, *spec) && spec->refusal != nullptr) {
      if (const std::string what = spec->refusal(node); !what.empty()) refuse(node, what);
    }
  }

  bool has_known_attributes(const NodeProto& node, const OpSpec& spec) {
    const std::vector<AttributeRule> rules = attribute_rules(spec.attributes);
    bool known = true;
    const auto refuse_unless_empty = [&](const std::string& what) {
      if (!what.empty()) refuse(node, what);
      known = known && what.empty();
    };
    for (const AttributeRule& rule : rules) {
      if (rule.required && node.find(rule.name) == nullptr) refuse_unless_empty("leaving out " + excerpt(rule.name));
    }
    for (const AttributeProto& attribute : node.attributes) {
      const auto rule = std::find_if(rules.begin(), rules.end(),
                                     [&](const AttributeRule& candidate) { return candidate.name == attribute.name; });
      refuse_unless_empty(rule == rules.end() ? "the attribute " + excerpt(attribute.name) : rule->refusal(attribute));
      if (attribute.tensor != nullptr && !holding_dtype(attribute.tensor->type)) {
        refuse_unless_empty("a value of type " + element_name(attribute.tensor->type));
      }
    }
    return known;
  }

  std::vector<std::pair<std::string, std::size_t>> lines_;  // each with the number of further cases
  std::map<std::string, std::size_t> line_of_kind_;
  std::vector<std::string> said_of_node_;
};

}  // namespace

int require_supported(const ModelProto& model) {
  std::int64_t opset = 0;
  for (const Opset& imported : model.opsets) {
    if (is_standard_domain(imported.domain)) opset = imported.version;
  }
  SupportCheck survey;
  if (opset < kOldestOpset || opset > INT32_MAX) {
    survey.note("opset", text("opset ", opset, ": export the model with opset ", kOldestOpset, " or later"));
  }
  if (model.graph.outputs.empty()) survey.note("outputs", "a graph with no output");
  survey.look_at_ports(model.graph);
  survey.look_at(model.graph);
  survey.finish();
  return static_cast<int>(opset);
}

}  // namespace torshq::detail::onnx
