// Writes a graph's nodes in ONNX.
//
// The library's own ops compute in lanes: floats travel as f32 and integers as i64, which every runtime has all of its
// kernels for. Standard ops keep their types.
#pragma once
#include <set>

#include "onnx/export/qdq.hpp"

namespace torshq::detail::onnx::exporting {

inline constexpr const char* kUnwritableLayer =
    "a layer cannot be written quantized if it lies in an If or an Einsum, or if the inputs' values choose its weight; "
    "make it float32 in the recipe";

Element lane_of(DType dtype);

// What the nodes of one graph share.
class GraphExport {
 public:
  // `examples` may be empty for a graph of standard ops.
  GraphExport(const Graph& source, const Tensors& examples, Findings& widenings);
  ModelProto model();

  Wire wire(Slot slot);  // writes a constant when it is first read
  void write(const std::vector<Node>& nodes);
  // Makes the model fail unless the size, an i64 [1], is from lo to hi.
  void guard(const Wire& size, const Wire& lo, const Wire& hi);
  // Those of the node's layers that it does issue.
  std::vector<const LayerUse*> layers_of(const Node& node);
  // The name of a dynamic axis that this extent follows, if there is one.
  std::string axis_behind(Slot slot, int axis) const;

  const Graph& graph;
  const bool is_quantized;
  const Target target;
  const std::int64_t opset;
  bool is_dynamic = false;
  std::vector<ValueType> types;  // for each slot, where the graph has ops of the library's own
  GraphProto proto;
  Writer out;
  QdqWriter qdq;
  Findings &widened, refused;
  std::vector<Wire> arguments;  // of the loop whose body is next

 private:
  std::vector<Wire> with_bias_apart(const Node& node, FunctionRef<std::vector<Wire>()> translated);
  std::vector<Wire> translate(const Node& node);
  std::vector<Wire> translate_in_f32(const Node& node);
  Wire known_constant(const std::string& name, const Tensor& values);
  Tensor constant_behind(const Wire& value) const;
  void write_outputs();
  void fill_constants();
  void find_issued_layers();

  Tensors examples_;
  std::vector<Wire> wires_;
  Wire guards_;  // an i64 0, computed from all of them
  std::map<std::string, Slot> constants_;
  std::map<std::string, Tensor> made_constants_;  // that stand in for the graph's
  std::optional<std::set<const LayerUse*>> issued_;
  std::set<const IntegerForm*> written_;
};

// One of the library's own ops, as its translation sees it.
class OpExport {
 public:
  static constexpr std::size_t kResult = ~std::size_t{0};  // in place of an input: the first result

  OpExport(GraphExport& shared, const Node& running) : whole(shared), node(running), out(shared.out), qdq(shared.qdq) {}

  const Op& op() const { return *node.op; }
  bool has(std::size_t input) const { return node.input(input) != kNoSlot; }
  // In its lane. Absent for an input that is left out.
  Wire input(std::size_t position) const;
  Wire input(std::size_t position, Element type) const { return out.cast(input(position), type); }
  // The same, but booleans are i64.
  Wire numbers(std::size_t position) const;
  const ValueType& type(std::size_t position) const {
    return whole.types[position == kResult ? node.outputs[0] : node.inputs[position]];
  }
  int rank(std::size_t position) const { return type(position).shape.rank(); }
  // Of an input, from `first` up to `last`: i64, of one axis. Negative axes count from the end.
  Wire extents(std::size_t position, int first, int last) const;
  Wire extent(std::size_t position, int axis) const {
    return extents(position, axis, axis == -1 ? rank(position) : axis + 1);
  }

  // An attribute may follow the dynamic axes only if it is read through these.
  bool is_linked(const char* attribute) const;
  Wire size(const char* attribute, std::size_t element = 0);  // i64 [1]
  // These values, one for each element, but for the elements that are linked. i64, of one axis.
  Wire sizes(const char* attribute, const Integers& values);
  Wire sizes(const char* attribute) { return sizes(attribute, node.find(attribute)->integers); }
  Wire scalar(const char* attribute, Scalar value, Element lane);  // of no axis
  // Of i64 wires of one axis; absent ones are left out.
  Wire joined(Span<Wire> parts) const;
  // 0, 1, ... up to `count`, an i64 [1].
  Wire counting_to(const Wire& count) const { return out.formula("Range(0, Squeeze(a), 1)", {count}); }

  // The layer that the op is, or null for a float one.
  const LayerUse* layer() const;
  // Notes the cause, and gives a stand-in so that later nodes are looked at too.
  Wire refuse(const std::string& cause) const;
  std::vector<Wire> results();

  GraphExport& whole;
  const Node& node;
  Writer& out;
  QdqWriter& qdq;

 private:
  std::set<const SizeLink*> followed_;
};

// Each gives the op's results, or nothing for one that is not of its family.
std::vector<Wire> translate_arithmetic(OpExport& call);
std::vector<Wire> translate_arrangement(OpExport& call);
std::vector<Wire> translate_layer(OpExport& call);
std::vector<Wire> translate_standard(GraphExport& whole, const Node& node);
bool is_einsum_layer(const Graph& graph, const Node& node, const LayerUse& use);
Wire translate_einsum_layer(GraphExport& whole, const Node& node, const LayerUse& use);

}  // namespace torshq::detail::onnx::exporting
