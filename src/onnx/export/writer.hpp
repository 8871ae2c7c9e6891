// Adds nodes and constants to an ONNX graph.
#pragma once
#include <algorithm>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "base/span.hpp"
#include "io/file.hpp"
#include "onnx/proto/proto.hpp"
#include "tensor/tensor.hpp"

namespace torshq::detail::onnx::exporting {

// The first with 4-bit integers and blocked scales. What is written here is valid from this opset on.
inline constexpr std::int64_t kOpset = 21, kIrVersion = 10;
inline constexpr const char* kRuntimeDomain = "com.microsoft";

// A value of the graph. Its name belongs to the Writer, and is empty for an optional input that is left out.
struct Wire {
  std::string_view name = {};
  Element type = Element::undefined;

  bool present() const { return !name.empty(); }
};

// An attribute that owns no memory. With hundreds of nodes to describe, that keeps the code small.
struct Setting {
  Setting(const char* key, std::int64_t value) : name(key), kind(AttributeProto::Kind::integer), integers{value} {}
  Setting(const char* key, int value) : Setting(key, std::int64_t{value}) {}
  Setting(const char* key, const Shape& values) : name(key), kind(AttributeProto::Kind::integers), integers(values) {}
  Setting(const char* key, float value) : name(key), kind(AttributeProto::Kind::real), real(value) {}
  Setting(const char* key, const char* value) : name(key), kind(AttributeProto::Kind::string), word(value) {}

  const char* name;
  AttributeProto::Kind kind;
  Shape integers;
  float real = 0;
  const char* word = "";
};

inline bool is_one_of(const std::string& op, std::initializer_list<const char*> ops) {
  return std::find(ops.begin(), ops.end(), op) != ops.end();
}
// Of the op's first result, unless an attribute names it.
Element type_given_by(std::string_view op, Span<Wire> inputs);
inline Span<std::int64_t> dims_of(const Shape& shape) { return {shape.begin(), shape.size()}; }
// The tensor's elements in row-major order, converted to `type`.
Bytes bytes_as(const Tensor& tensor, Element type);

// A node or a small constant that has been written before is not written again.
class Writer {
 public:
  explicit Writer(GraphProto& graph);  // it avoids the names that are there already

  const std::string& fresh_name(const std::string& stem);
  Wire existing(const std::string& name, Element type) { return {*names_.insert(name).first, type}; }
  void set_scope(std::string scope) { scope_ = std::move(scope); }  // begins the names of the next nodes

  // The result has the type of the first input, unless the op or `type` says otherwise.
  Wire node(std::string_view op, Span<Wire> inputs, Span<Setting> settings = {}, Element type = Element::undefined);
  // The same for an op of several results and no attributes.
  std::vector<Wire> nodes(std::string_view op, Span<Wire> inputs, Span<Element> types);
  // Nested calls, as in "Mul(a, Add(b, 0.5))". The letters stand for the operands, and numbers have a's type.
  Wire formula(std::string_view text, Span<Wire> operands);
  // Adds a node as it is, with fresh names for as many outputs as there are types.
  std::vector<Wire> append(NodeProto node, Span<Wire> inputs, Span<Element> types);
  // The nodes that `write` adds, as a graph of their own, whose outputs it gives.
  GraphProto branch(FunctionRef<std::vector<Wire>()> write);
  // Gives the value a name that was chosen beforehand.
  void alias(const Wire& value, const std::string& name);
  Wire plus(const Wire& x, const Wire& optional) { return optional.present() ? node("Add", {x, optional}) : x; }
  Wire cast(const Wire& x, Element type);
  Wire reshape(const Wire& x, Span<std::int64_t> dims) { return node("Reshape", {x, integers(dims)}); }
  Wire transpose(const Wire& x, const Shape& order);
  Wire swap_last_axes(const Wire& x, int rank);

  Wire constant(const std::string& name, Element type, Span<std::int64_t> dims, Bytes data);
  Wire constant(const std::string& name, const Tensor& tensor);
  // With no axes. The type is f32, i64, u8 or i8.
  Wire number(Scalar value, Element type = Element::f32);
  Wire integers(Span<std::int64_t> values);
  Wire reals(Span<float> values);

 private:
  Wire small_constant(Element type, Span<std::int64_t> dims, const void* data, std::size_t bytes);
  Wire parse_call(std::string_view& text, Span<Wire> operands);

  GraphProto& graph_;
  std::string scope_;
  std::set<std::string> names_;
  std::map<std::string, int> repeats_;
  std::map<std::string, Wire> written_;
};

// Brings the model's own ops to this opset, which is 13, 18 or kOpset, unless they are later already.
void raise_opset(ModelProto& model, std::int64_t to = kOpset);
// The least of those three in which all that a Writer has added is valid.
std::int64_t opset_needed(const GraphProto& graph);

// For ONNX Runtime. `integer_weights` are those of the layers that it should fuse.
void chain_bytes(GraphProto& graph, const std::set<std::string>& integer_weights);

// For OpenVINO.
void lift_sequence_pools(GraphProto& graph);

// Commits `file`, which is at `path`. Beyond `most_bytes` of weights, those go into path + ".data".
void write_model_file(ModelProto model, const std::string& path, AtomicFile& file,
                      std::uint64_t most_bytes = 2'000'000'000);

// Dequantizes the weights of products in branches and loops before those. ONNX Runtime cannot load a file in which it
// would fuse the two nodes around an initializer of another graph.
void hoist_matmul_weights(GraphProto& graph);

// Removes the nodes and the initializers that no output needs.
void remove_unused(GraphProto& graph);

}  // namespace torshq::detail::onnx::exporting
