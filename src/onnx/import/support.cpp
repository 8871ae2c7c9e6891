// What a model asks for that cannot be run, found before anything is.
#include <algorithm>
#include <map>

#include "onnx/import/rewrite/rewrite.hpp"

namespace torshq::detail::onnx {
namespace {

// Without the optional ones that are left out at the end.
std::size_t given_count(const std::vector<std::string>& names) {
  std::size_t count = names.size();
  while (count > 0 && names[count - 1].empty()) --count;
  return count;
}

class SupportCheck {
 public:
  explicit SupportCheck(std::int64_t opset) : opset_(opset) {}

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
    const StandardOp* spec = is_standard_domain(node.domain) && node.op[0] != ':' ? find_standard_op(node.op) : nullptr;
    StandardOp rewritten{};
    if (const Expansion* row = find_expansion(node, opset_)) {
      spec =
          &(rewritten = {row->name, nullptr, row->least_inputs, row->most_inputs, row->attributes, row->most_outputs});
    }
    if (spec == nullptr) return refuse(node, "the op");
    if (node.op == "Scan" && opset_ < 9) return refuse(node, "its form in opset 8");
    const std::size_t inputs = given_count(node.inputs), outputs = given_count(node.outputs);
    const bool is_variadic = spec->most_inputs == StandardOp::kMany;
    if (inputs < spec->least_inputs || (!is_variadic && inputs > spec->most_inputs)) {
      refuse(node, text(inputs, " inputs"));
    }
    for (std::size_t position = 0; position < inputs && (is_variadic || position < spec->least_inputs); ++position) {
      if (node.inputs[position].empty() && (node.op != "Loop" || position > 1))
        refuse(node, text("leaving out input ", position));
    }
    if (outputs == 0 || (spec->most_outputs != StandardOp::kMany && outputs > spec->most_outputs)) {
      refuse(node, text(outputs, " outputs"));
    }
    for (const AttributeProto& attribute : node.attributes) {
      if (!attribute.reference.empty()) return refuse(node, "a reference to an attribute, outside any function");
    }
    Node plain{nullptr, spec, {}, {}, {node.attributes.begin(), node.attributes.end()}};
    if (node.op == "Optional") plain.attributes.clear();  // the type of an element that is not there
    for (const std::string& what : attribute_refusals(plain)) refuse(node, what);
    for (const AttributeProto& attribute : node.attributes) {
      if (attribute.tensor != nullptr && !holding_dtype(attribute.tensor->type)) {
        refuse(node, "a value of type " + element_name(attribute.tensor->type));
      }
    }
  }

  std::int64_t opset_;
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
  SupportCheck survey(opset);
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
