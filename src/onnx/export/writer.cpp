#include "onnx/export/writer.hpp"

#include <algorithm>

#include "io/decimal.hpp"
#include "io/tensor_file.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

// Every name that the graph and those within it define or read.
void collect_names(const GraphProto& graph, std::set<std::string>& names);

void collect_reads(const NodeProto& node, std::set<std::string>& names) {
  names.insert(node.inputs.begin(), node.inputs.end());
  for (const AttributeProto& attribute : node.attributes) {
    if (attribute.graph != nullptr) collect_names(*attribute.graph, names);
  }
}

void collect_names(const GraphProto& graph, std::set<std::string>& names) {
  for (const ValueInfo& input : graph.inputs) names.insert(input.name);
  for (const ValueInfo& output : graph.outputs) names.insert(output.name);
  for (const TensorProto& initializer : graph.initializers) names.insert(initializer.name);
  for (const NodeProto& node : graph.nodes) {
    collect_reads(node, names);
    names.insert(node.name);
    names.insert(node.outputs.begin(), node.outputs.end());
  }
}

void take_matmul_weights(GraphProto& inner, const std::set<std::string>& constants, std::vector<NodeProto>& taken) {
  std::set<std::string> weights;
  for (NodeProto& node : inner.nodes) {
    change_subgraphs(node, [&](GraphProto& deeper) { take_matmul_weights(deeper, constants, taken); });
    if (node.op == "MatMul") weights.insert(node.inputs[1]);
  }
  const auto is_constant = [&](const std::string& name) { return name.empty() || constants.count(name) != 0; };
  for (NodeProto& node : std::exchange(inner.nodes, {})) {
    const bool moves = node.op == "DequantizeLinear" && weights.count(node.outputs[0]) != 0 &&
                       std::all_of(node.inputs.begin(), node.inputs.end(), is_constant);
    (moves ? taken : inner.nodes).push_back(std::move(node));
  }
}

Attribute attribute_from(const Setting& setting) {
  if (setting.kind == AttributeProto::Kind::real) return AttributeProto::of_real(setting.name, setting.real);
  if (setting.kind == AttributeProto::Kind::string) return AttributeProto::of_string(setting.name, setting.word);
  return {setting.name, setting.kind, {}, {setting.integers.begin(), setting.integers.end()}};
}

std::string key_of_node(const NodeProto& node) {
  std::string key = node.op;
  for (const std::string& input : node.inputs) key += '\0' + input;
  for (const AttributeProto& attribute : node.attributes) {
    key += '\0' + attribute.name;
    for (const std::int64_t value : attribute.integers) key += ' ' + std::to_string(value);
    for (const std::string& value : attribute.strings) key += ' ' + value;
    for (const double& value : attribute.reals) key.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  return key;
}

template <class Entry>
void keep_named(std::vector<Entry>& entries, const std::set<std::string>& names) {
  const auto is_unused = [&](const Entry& entry) { return names.count(entry.name) == 0; };
  entries.erase(std::remove_if(entries.begin(), entries.end(), is_unused), entries.end());
}

}  // namespace

Element type_given_by(std::string_view op, Span<Wire> inputs) {
  for (const char* predicate : {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}) {
    if (op == predicate) return Element::boolean;
  }
  if (op == "Shape" || op == "Size" || op == "ArgMax" || op == "ArgMin") return Element::i64;
  const bool takes_second = op == "Where" || op == "CastLike" || op == "DequantizeLinear";
  return inputs[op == "OneHot" ? 2 : takes_second ? 1 : 0].type;
}

Bytes bytes_as(const Tensor& tensor, Element type) {
  const DType dtype = dtype_of(type).value();
  return bytes_of(dtype == tensor.dtype() ? tensor : tensor.to(dtype));
}

Writer::Writer(GraphProto& graph) : graph_(graph), names_{""} { collect_names(graph, names_); }

const std::string& Writer::fresh_name(const std::string& stem) {
  std::string name = stem;
  while (names_.count(name) != 0) name = text(stem, '_', ++repeats_[stem]);
  return *names_.insert(name).first;
}

Wire Writer::node(std::string_view op, Span<Wire> inputs, Span<Setting> settings, Element type) {
  NodeProto added{std::string(op)};
  for (const Wire& input : inputs) added.inputs.emplace_back(input.name);
  while (added.inputs.back().empty()) added.inputs.pop_back();
  for (const Setting& setting : settings) added.attributes.push_back(attribute_from(setting));
  Wire& result = written_[key_of_node(added)];
  if (result.present()) return result;
  result = {fresh_name(scope_.empty() ? added.op : scope_ + '/' + added.op),
            type != Element::undefined ? type : type_given_by(op, inputs)};
  added.name = added.outputs.emplace_back(result.name);
  graph_.nodes.push_back(std::move(added));
  return result;
}

std::vector<Wire> Writer::nodes(std::string_view op, Span<Wire> inputs, Span<Element> types) {
  NodeProto added{std::string(op)};
  for (const Wire& input : inputs) added.inputs.emplace_back(input.name);
  const auto place = [&](std::size_t output) -> Wire& { return written_[text(output, ' ') + key_of_node(added)]; };
  std::vector<Wire> results = place(0).present() ? std::vector<Wire>(types.size()) : append({added.op}, inputs, types);
  for (std::size_t output = 0; output < results.size(); ++output)
    results[output].present() ? place(output) = results[output] : results[output] = place(output);
  return results;
}

std::vector<Wire> Writer::append(NodeProto node, Span<Wire> inputs, Span<Element> types) {
  for (const Wire& input : inputs) node.inputs.emplace_back(input.name);
  node.name = fresh_name(!node.name.empty() ? node.name : scope_.empty() ? node.op : scope_ + '/' + node.op);
  std::vector<Wire> results;
  for (const Element type : types) {
    results.push_back({fresh_name(text(node.name, "_output_", results.size())), type});
    node.outputs.emplace_back(results.back().name);
  }
  graph_.nodes.push_back(std::move(node));
  return results;
}

GraphProto Writer::branch(FunctionRef<std::vector<Wire>()> write) {
  const Override outer_nodes(graph_.nodes, std::vector<NodeProto>());
  const Override outer_values(written_, std::map<std::string, Wire>(written_));
  GraphProto inner{fresh_name("branch")};
  for (const Wire& result : write()) {
    inner.outputs.push_back({fresh_name(inner.name + "_output"), result.type});
    alias(result, inner.outputs.back().name);
  }
  inner.nodes = std::move(graph_.nodes);
  return inner;
}

void Writer::alias(const Wire& value, const std::string& name) {
  graph_.nodes.push_back({"Identity", {std::string(value.name)}, {name}, {}, fresh_name("Identity")});
}

Wire Writer::parse_call(std::string_view& text, Span<Wire> operands) {
  text.remove_prefix(text.find_first_not_of(' '));
  const std::string_view word = text.substr(0, text.find_first_of("(),"));
  text.remove_prefix(word.size());
  if (word[0] >= 'a') return operands[static_cast<std::size_t>(word[0] - 'a')];
  if (word[0] < 'A') return number(decimal_to_double(word), operands[0].type);
  std::vector<Wire> inputs;
  while (text[0] != ')') {
    text.remove_prefix(1);
    inputs.push_back(parse_call(text, operands));
  }
  text.remove_prefix(1);
  if (word == "Fmod") return node("Mod", inputs, {{"fmod", 1}});
  if (word == "GeluTanh") return node("Gelu", inputs, {{"approximate", "tanh"}});
  return word == "Float" ? cast(inputs[0], Element::f32) : node(word, inputs);
}

Wire Writer::formula(std::string_view text, Span<Wire> operands) { return parse_call(text, operands); }

Wire Writer::cast(const Wire& x, Element type) {
  if (!x.present() || x.type == type) return x;
  return node("Cast", {x}, {{"to", static_cast<std::int64_t>(type)}}, type);
}

Wire Writer::transpose(const Wire& x, const Shape& order) { return node("Transpose", {x}, {{"perm", order}}); }

Wire Writer::swap_last_axes(const Wire& x, int rank) {
  Shape order;
  for (int axis = 0; axis < rank; ++axis) order.push_back(axis);
  std::swap(order[-1], order[-2]);
  return transpose(x, order);
}

Wire Writer::constant(const std::string& name, Element type, Span<std::int64_t> dims, Bytes data) {
  graph_.initializers.push_back({fresh_name(name), type, {dims.begin(), dims.end()}, std::move(data)});
  return existing(graph_.initializers.back().name, type);
}

Wire Writer::constant(const std::string& name, const Tensor& tensor) {
  const Element type = element_of_dtype(tensor.dtype());
  return constant(name, type, dims_of(tensor.shape()), bytes_as(tensor, type));
}

Wire Writer::small_constant(Element type, Span<std::int64_t> dims, const void* data, std::size_t bytes) {
  Bytes copy = make_tensor("", type, {}, data, bytes).data;
  Wire& result = written_[text(static_cast<int>(type), ' ', dims.size(), ' ', std::string(copy.view()))];
  if (!result.present()) result = constant("constant", type, dims, std::move(copy));
  return result;
}

Wire Writer::number(Scalar value, Element type) {
  if (type == Element::f32) {
    const auto real = static_cast<float>(value.real());
    return small_constant(type, {}, &real, sizeof real);
  }
  const std::int64_t whole = value.is_integer() ? value.integer() : static_cast<std::int64_t>(value.real());
  const auto byte = static_cast<std::uint8_t>(whole);
  return type == Element::i64 ? small_constant(type, {}, &whole, sizeof whole) : small_constant(type, {}, &byte, 1);
}

Wire Writer::integers(Span<std::int64_t> values) {
  return small_constant(Element::i64, {static_cast<std::int64_t>(values.size())}, values.data(),
                        values.size() * sizeof(std::int64_t));
}

Wire Writer::reals(Span<float> values) {
  return small_constant(Element::f32, {static_cast<std::int64_t>(values.size())}, values.data(),
                        values.size() * sizeof(float));
}

void hoist_matmul_weights(GraphProto& graph) {
  std::set<std::string> constants;
  for (const TensorProto& initializer : graph.initializers) constants.insert(initializer.name);
  for (NodeProto& node : std::exchange(graph.nodes, {})) {
    change_subgraphs(node, [&](GraphProto& inner) { take_matmul_weights(inner, constants, graph.nodes); });
    graph.nodes.push_back(std::move(node));
  }
}

void remove_unused(GraphProto& graph) {
  for (NodeProto& node : graph.nodes) change_subgraphs(node, [](GraphProto& inner) { remove_unused(inner); });
  std::set<std::string> needed;
  for (const ValueInfo& output : graph.outputs) needed.insert(output.name);
  std::vector<NodeProto> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto is_needed = [&](const std::string& name) { return !name.empty() && needed.count(name) != 0; };
    if (std::none_of(node->outputs.begin(), node->outputs.end(), is_needed)) continue;
    collect_reads(*node, needed);
    kept.push_back(std::move(*node));
  }
  std::reverse(kept.begin(), kept.end());
  graph.nodes = std::move(kept);

  keep_named(graph.initializers, needed);
}

}  // namespace torshq::detail::onnx::exporting
