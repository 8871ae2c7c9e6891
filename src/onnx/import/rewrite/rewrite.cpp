#include "onnx/import/rewrite/rewrite.hpp"

#include <algorithm>

#include "io/json.hpp"
#include "onnx/export/writer.hpp"

namespace torshq::detail::onnx {
namespace {

class NodeExpander {
 public:
  explicit NodeExpander(int opset) : opset_(opset) {}

  bool is_needed(const GraphProto& graph) const {
    for (const NodeProto& node : graph.nodes) {
      if (find_expansion(node, opset_) != nullptr) return true;
      for (const AttributeProto& attribute : node.attributes) {
        if (attribute.graph != nullptr && is_needed(*attribute.graph)) return true;
      }
    }
    return false;
  }

  void expand(GraphProto& graph, const NameScope* outer) {
    NameScope scope{outer};
    for (const TensorProto& tensor : graph.initializers) scope.constants[tensor.name] = &tensor;
    for (const ValueInfo& input : graph.inputs) scope.producers[input.name] = nullptr;
    std::vector<NodeProto> nodes;
    for (NodeProto& node : graph.nodes) {
      for (AttributeProto& attribute : node.attributes) {
        if (attribute.graph == nullptr) continue;
        GraphProto inner = *attribute.graph;
        expand(inner, &scope);
        attribute = AttributeProto::of_graph(attribute.name, std::move(inner));
      }
      expand(node, scope, nodes);
      for (const std::string& output : node.outputs) scope.producers[output] = &node;
      if (const AttributeProto* value = node.find("value"); value != nullptr && node.op == "Constant")
        scope.constants[node.outputs[0]] = value->tensor.get();
    }
    graph.nodes = std::move(nodes);
  }

  std::int64_t needed_opset = exporting::kOpset;

 private:
  void expand(const NodeProto& node, const NameScope& scope, std::vector<NodeProto>& nodes) {
    const ErrorSubject subject(node_label(node));
    Rewrite rewrite(node, scope, nodes, fresh_names_);
    std::size_t first = nodes.size();
    if (const Expansion* expansion = find_expansion(node, opset_)) {
      rewrite.add_defaults(expansion->defaults);
      if (expansion->prepare != nullptr) expansion->prepare(rewrite);
      rewrite(expansion->formula);
    } else if (!rewrite_scaled_product(rewrite)) {
      return nodes.push_back(node);
    }
    for (; first < nodes.size(); ++first) {
      const std::string& op = nodes[first].op;
      const bool is_recent = op == "Attention" || op == "RMSNormalization" || op == "RotaryEmbedding";
      needed_opset = std::max<std::int64_t>(needed_opset, op == "TensorScatter" ? 24 : is_recent ? 23 : 0);
    }
  }

  int opset_;
  std::size_t fresh_names_ = 0;
};

}  // namespace

const TensorProto* NameScope::constant(const std::string& name) const {
  if (name.empty()) return nullptr;
  if (const auto found = constants.find(name); found != constants.end()) return found->second;
  return outer != nullptr && producers.count(name) == 0 ? outer->constant(name) : nullptr;
}

const NodeProto* NameScope::producer(const std::string& name, const char* op) const {
  const auto found = producers.find(name);
  return !name.empty() && found != producers.end() && found->second != nullptr && found->second->op == op
             ? found->second
             : nullptr;
}

std::int64_t Rewrite::integer(const char* attribute) const {
  const AttributeProto* found = node.find(attribute);
  return found != nullptr ? found->integers[0] : 0;
}

void Rewrite::operator()(std::string_view formula) {
  text_ = formula;
  if (!text_.empty()) statements(false);
}

void Rewrite::add_defaults(std::string_view settings) {
  for (text_ = settings; !text_.empty(); take(',')) {
    const std::string name = word();
    take('=');
    AttributeProto attribute = setting();
    attribute.name = name;
    if (node.find(name) == nullptr) node.attributes.push_back(std::move(attribute));
  }
}

void Rewrite::store(char letter, const std::string& stem, TensorProto tensor) {
  AttributeProto attribute({"value", Attribute::Kind::tensor});
  attribute.tensor = std::make_shared<TensorProto>(std::move(tensor));
  write("Constant", {}, {attribute});
  named[{letter}] = written_.back().outputs[0] = fresh(stem);
}

bool Rewrite::take(char mark) {
  while (!text_.empty() && text_[0] == ' ') text_.remove_prefix(1);
  const bool is_next = !text_.empty() && text_[0] == mark;
  text_.remove_prefix(is_next ? 1 : 0);
  return is_next;
}

std::string Rewrite::word() {
  take(' ');
  std::string found(text_.substr(0, text_.find_first_of("()<>{},;=|?")));
  text_.remove_prefix(found.size());
  return found;
}

std::string Rewrite::fresh(const std::string& stem) { return text(stem, "/:", fresh_names_++); }

std::string Rewrite::write(std::string op, std::vector<std::string> inputs, std::vector<AttributeProto> attributes) {
  written_.push_back(
      {std::move(op), std::move(inputs), {fresh()}, std::move(attributes), node.name, {}, node.metadata});
  return written_.back().outputs[0];
}

std::string Rewrite::statements(bool in_branch) {
  std::string result;
  do {
    std::vector<std::string> targets;
    const std::size_t stop = text_.find_first_of("=(<;}");
    while (stop != std::string_view::npos && (targets.empty() ? text_[stop] == '=' : !take('=') && take(',')))
      targets.push_back(word());
    if (targets.empty() && !in_branch) targets = {"#0"};
    const std::size_t before = written_.size();
    result = value();
    const bool is_new = written_.size() > before && written_.back().outputs[0] == result;
    if (!is_new && (targets.empty() || targets[0][0] == '#') && !result.empty()) result = write("Identity", {result});
    for (std::size_t at = 0; at < targets.size(); ++at) {
      const bool is_output = targets[at][0] == '#';
      const auto output = static_cast<std::size_t>(targets[at].back() - '0');
      std::string name = is_output && output < node.outputs.size() ? node.outputs[output] : "";
      if (name.empty()) name = at == 0 ? result : is_output ? "" : fresh();
      named[targets[at]] = name;
      if (result.empty() || (at == 0 && !is_output)) continue;
      written_.back().outputs.resize(at + 1);
      written_.back().outputs[at] = name;
    }
  } while (take(';'));
  return result;
}

AttributeProto Rewrite::setting() {
  if (take('{')) {
    const Override outer(written_, std::vector<NodeProto>());
    GraphProto branch{"branch", {}, {}, {}, {{statements(true)}}};
    branch.nodes = std::move(written_);
    take('}');
    return AttributeProto::of_graph("", std::move(branch));
  }
  if (take('[')) {
    const std::size_t end = text_.find(']') + 1;
    const Json elements = Json::parse('[' + std::string(text_.substr(0, end)), "a formula");
    text_.remove_prefix(end);
    Integers list;
    for (const Json& element : elements.as_array()) list.push_back(element.as_int64());
    return Attribute::of_integers("", list);
  }
  const std::string given = word();
  if (given[0] == '@') return node.find(given.substr(1)) != nullptr ? *node.find(given.substr(1)) : AttributeProto();
  if (given[0] > '9') return Attribute::of_string("", given);
  const Json number = Json::parse(given, "a formula");
  return given.find('.') != std::string::npos ? Attribute::of_real("", number.as_double())
                                              : Attribute::of_integer("", number.as_int64());
}

std::string Rewrite::value() {
  if (take('~')) return write("CastLike", {value(), input(0)});
  const char first = text_[0];
  if (first >= 'A' && first <= 'Z') return call(word());
  if (first == '@' || first == '[' || first == '-' || (first >= '0' && first <= '9')) {
    using Kind = Attribute::Kind;
    AttributeProto constant = setting();
    if (constant.kind == Kind::undefined) return {};
    constant.name = text(constant.reals.empty() ? "value_int" : "value_float", constant.kind >= Kind::reals ? "s" : "");
    return write("Constant", {}, {constant});
  }
  const std::string name = word();
  std::string own = first == '$' ? input(static_cast<std::size_t>(name[1] - '0')) : named[name];
  const bool stands_in = take('|');
  if (!stands_in && !take('?')) return own;
  const std::size_t before = written_.size();
  std::string other = value();
  if (own.empty() == stands_in) return other;
  written_.resize(before);
  return own;
}

std::string Rewrite::call(const std::string& op) {
  std::vector<AttributeProto> attributes;
  for (bool more = take('<'); more; more = !take('>') && take(',')) {
    const std::string name = word();
    if (take('=')) {
      AttributeProto attribute = setting();
      attribute.name = name;
      if (attribute.kind != Attribute::Kind::undefined) attributes.push_back(std::move(attribute));
      continue;
    }
    for (const AttributeProto& own : node.attributes) {
      if (takes_attribute(*find_standard_op(op), own.name)) attributes.push_back(own);
    }
  }
  std::vector<std::string> inputs;
  for (take('('); !take(')'); take(',')) inputs.push_back(value());
  if ((op == "Add" || op == "Sub" || op == "Mul") && inputs[1].empty()) return inputs[0];
  while (!inputs.empty() && inputs.back().empty()) inputs.pop_back();
  return write(op, std::move(inputs), std::move(attributes));
}

const Expansion* find_expansion(const NodeProto& node, std::int64_t opset) {
  const bool of_runtime = node.domain == "com.microsoft";
  if (!of_runtime && !is_standard_domain(node.domain)) return nullptr;
  for (const Span<Expansion> table :
       {of_runtime ? fused_expansions() : standard_expansions(), quantized_expansions(of_runtime)}) {
    for (const Expansion& expansion : table) {
      if (node.op == expansion.name && opset < expansion.before_opset) return &expansion;
    }
  }
  return nullptr;
}

bool expand_nodes(ModelProto& model, int opset) {
  NodeExpander expander(opset);
  if (opset >= kOldestGraphOpset && !expander.is_needed(model.graph)) return false;
  model.opsets = {{"", opset}};
  exporting::raise_opset(model);
  expander.expand(model.graph, nullptr);
  model.opsets[0].version = std::max(model.opsets[0].version, expander.needed_opset);
  return true;
}

}  // namespace torshq::detail::onnx
