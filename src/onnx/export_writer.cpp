#include "onnx/export_writer.hpp"

#include <algorithm>

#include "io/decimal.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

// Every name that the graph and those within it define or read.
void collect_names(const Graph& graph, std::set<std::string>& names);

void collect_reads(const Node& node, std::set<std::string>& names) {
  names.insert(node.inputs.begin(), node.inputs.end());
  for (const Attribute& attribute : node.attributes) {
    if (attribute.graph != nullptr) collect_names(*attribute.graph, names);
  }
}

void collect_names(const Graph& graph, std::set<std::string>& names) {
  for (const ValueInfo& input : graph.inputs) names.insert(input.name);
  for (const ValueInfo& output : graph.outputs) names.insert(output.name);
  for (const TensorProto& initializer : graph.initializers) names.insert(initializer.name);
  for (const Node& node : graph.nodes) {
    collect_reads(node, names);
    names.insert(node.name);
    names.insert(node.outputs.begin(), node.outputs.end());
  }
}

Element type_given_by(const std::string& op, Span<Wire> inputs) {
  for (const char* predicate : {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "IsNaN", "IsInf"}) {
    if (op == predicate) return Element::boolean;
  }
  if (op == "Shape" || op == "ArgMax" || op == "ArgMin") return Element::i64;
  return inputs[op == "Where" ? 1 : 0].type;
}

std::string key_of_node(const Node& node) {
  std::string key = node.op;
  for (const std::string& input : node.inputs) key += '\0' + input;
  for (const Attribute& attribute : node.attributes) {
    key += '\0' + attribute.name;
    for (const std::int64_t value : attribute.integers) key += ' ' + std::to_string(value);
    for (const std::string& value : attribute.strings) key += ' ' + value;
    for (const float& value : attribute.reals) key.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  return key;
}

template <class Entry>
void keep_named(std::vector<Entry>& entries, const std::set<std::string>& names) {
  const auto is_unused = [&](const Entry& entry) { return names.count(entry.name) == 0; };
  entries.erase(std::remove_if(entries.begin(), entries.end(), is_unused), entries.end());
}

}  // namespace

Element element_for(DType dtype) {
  constexpr Element kElements[] = {Element::f32, Element::f16, Element::bf16, Element::i8,
                                   Element::u8,  Element::i32, Element::i64,  Element::boolean};
  return kElements[static_cast<int>(dtype)];
}

Attribute integer_attribute(const char* name, std::int64_t value) { return Attribute::of_integer(name, value); }

Attribute integers_attribute(const char* name, Span<std::int64_t> values) {
  return Attribute::of_integers(name, {values.begin(), values.end()});
}

Bytes bytes_as(const Tensor& tensor, Element type) {
  if (type == Element::f64) {
    const std::vector<double> values = tensor.to_vector<double>();
    return make_tensor("", type, {}, values.data(), values.size() * sizeof(double)).data;
  }
  for (int number = 0; number <= static_cast<int>(DType::boolean); ++number) {
    const auto dtype = static_cast<DType>(number);
    if (element_for(dtype) != type) continue;
    std::uint8_t* memory = nullptr;
    Bytes bytes = allocate_bytes(static_cast<std::uint64_t>(tensor.numel()) * dtype_size(dtype), memory);
    (dtype == tensor.dtype() ? tensor : tensor.to(dtype)).copy_to(memory);
    return bytes;
  }
  fail("save_onnx: a tensor of ", tensor.dtype(), " cannot be written as ", element_name(type));
}

Writer::Writer(Graph& graph) : graph_(graph), names_{""} { collect_names(graph, names_); }

std::string Writer::fresh_name(const std::string& stem) {
  std::string name = stem;
  while (!names_.insert(name).second) name = stem + '_' + std::to_string(++repeats_[stem]);
  return name;
}

Wire Writer::node(const std::string& op, Span<Wire> inputs, Span<Attribute> attributes, Element type) {
  Node added{op};
  for (const Wire& input : inputs) added.inputs.push_back(input.name);
  while (added.inputs.back().empty()) added.inputs.pop_back();
  added.attributes.assign(attributes.begin(), attributes.end());
  Wire& result = written_[key_of_node(added)];
  if (result.present()) return result;
  added.name = fresh_name(scope_.empty() ? op : scope_ + '/' + op);
  added.outputs = {added.name};
  result = {added.name, type != Element::undefined ? type : type_given_by(op, inputs)};
  graph_.nodes.push_back(std::move(added));
  return result;
}

Wire Writer::parse_call(std::string_view& text, Span<Wire> operands) {
  text.remove_prefix(text.find_first_not_of(' '));
  const std::string word(text.substr(0, text.find_first_of("(),")));
  text.remove_prefix(word.size());
  if (word[0] >= 'a') return operands[static_cast<std::size_t>(word[0] - 'a')];
  if (word[0] < 'A') return number(decimal_to_double(word), operands[0].type);
  std::vector<Wire> inputs;
  while (text[0] != ')') {
    text.remove_prefix(1);
    inputs.push_back(parse_call(text, operands));
  }
  text.remove_prefix(1);
  if (word == "Fmod") return node("Mod", inputs, {integer_attribute("fmod", 1)});
  if (word == "GeluTanh") return node("Gelu", inputs, {Attribute::of_string("approximate", "tanh")});
  return word == "Float" ? cast(inputs[0], Element::f32) : node(word, inputs);
}

Wire Writer::formula(std::string_view text, Span<Wire> operands) { return parse_call(text, operands); }

Wire Writer::cast(const Wire& x, Element type) {
  if (!x.present() || x.type == type) return x;
  return node("Cast", {x}, {integer_attribute("to", static_cast<std::int64_t>(type))}, type);
}

Wire Writer::transpose(const Wire& x, Span<std::int64_t> order) {
  return node("Transpose", {x}, {integers_attribute("perm", order)});
}

Wire Writer::swap_last_axes(const Wire& x, int rank) {
  Shape order;
  for (int axis = 0; axis < rank; ++axis) order.push_back(axis);
  std::swap(order[-1], order[-2]);
  return transpose(x, dims_of(order));
}

Wire Writer::constant(const std::string& name, Element type, std::vector<std::int64_t> dims, Bytes data) {
  graph_.initializers.push_back({fresh_name(name), type, std::move(dims), std::move(data)});
  return {graph_.initializers.back().name, type};
}

Wire Writer::constant(const std::string& name, const Tensor& tensor) {
  const Element type = element_for(tensor.dtype());
  return constant(name, type, dims_of(tensor.shape()), bytes_as(tensor, type));
}

Wire Writer::small_constant(Element type, std::vector<std::int64_t> dims, const void* data, std::size_t bytes) {
  Bytes copy = make_tensor("", type, {}, data, bytes).data;
  Wire& result = written_[text(static_cast<int>(type), ' ', dims.size(), ' ', std::string(copy.view()))];
  if (!result.present()) result = constant("constant", type, std::move(dims), std::move(copy));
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

void remove_unused(Graph& graph) {
  std::set<std::string> needed;
  for (const ValueInfo& output : graph.outputs) needed.insert(output.name);
  std::vector<Node> kept;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    const auto is_needed = [&](const std::string& name) { return !name.empty() && needed.count(name) != 0; };
    if (std::none_of(node->outputs.begin(), node->outputs.end(), is_needed)) continue;
    collect_reads(*node, needed);
    kept.push_back(std::move(*node));
  }
  std::reverse(kept.begin(), kept.end());
  graph.nodes = std::move(kept);

  // Older files list their initializers among the inputs.
  std::set<std::string> inputs;
  for (const ValueInfo& input : graph.inputs) inputs.insert(input.name);
  for (const TensorProto& initializer : graph.initializers) inputs.erase(initializer.name);
  keep_named(graph.inputs, inputs);
  keep_named(graph.initializers, needed);
}

}  // namespace torshq::detail::onnx::exporting
