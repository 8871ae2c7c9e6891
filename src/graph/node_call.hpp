// Running a graph's nodes, and the table of standard ops.
#pragma once
#include "graph/graph.hpp"
#include "graph/standard/element.hpp"
#include "tensor/conversion_ops.hpp"

namespace torshq::detail {

class NodeCall;

// One row of the table of standard ops.
struct StandardOp {
  static constexpr std::uint8_t kMany = 255;

  const char* name;
  void (*run)(NodeCall&);
  std::uint8_t least_inputs = 1, most_inputs = 1;
  // Those that it understands, between spaces. "axis" is an integer. "alpha:f" is a real, and likewise :s a string,
  // :t a tensor, :g a graph, :I, :F and :S lists, and :W the sizes of a window of up to three axes. "mode=a|b" is a
  // string or an integer that is one of these. "!axis" is required.
  const char* attributes = "";
  std::uint8_t most_outputs = 1;
  // What else it cannot do with this node; empty if nothing.
  std::string (*refusal)(const Node&) = nullptr;
};
Span<StandardOp> pointwise_standard_ops();
Span<StandardOp> reduction_standard_ops();
Span<StandardOp> shape_standard_ops();
Span<StandardOp> indexing_standard_ops();
Span<StandardOp> layer_standard_ops();
Span<StandardOp> sequence_standard_ops();
Span<StandardOp> control_standard_ops();
Span<StandardOp> selection_standard_ops();
Span<StandardOp> sampling_standard_ops();
Span<StandardOp> window_standard_ops();
Span<StandardOp> signal_standard_ops();
Span<StandardOp> attention_standard_ops();
Span<StandardOp> quantization_standard_ops();
// Null if there is none. Those that ONNX lacks begin with a colon.
const StandardOp* find_standard_op(const std::string& name);

bool takes_attribute(const StandardOp& op, const std::string& name);
// What is wrong with the attributes of a standard node.
std::vector<std::string> attribute_refusals(const Node& node);

// Drops each value after its last use.
void run_nodes(const Graph& graph, const std::vector<Node>& nodes, std::vector<GraphValue>& values, Device device);

// One node as it runs: what an op sees.
class NodeCall {
 public:
  NodeCall(const Graph& graph, const Node& running, std::vector<GraphValue>& values, Device home)
      : node(running), device(home), opset(graph.opset), graph_(graph), values_(values) {}

  void run();  // errors name the node
  void run_branch(std::size_t branch) { run_nodes(graph_, node.branches[branch], values_, device); }
  NodeCall call_of(const Node& inner) const { return {graph_, inner, values_, device}; }

  std::size_t input_count() const { return node.inputs.size(); }
  bool has(std::size_t position) const { return node.input(position) != kNoSlot; }
  const GraphValue& operand(std::size_t position) const;  // refuses a sequence
  const GraphValue& any_operand(std::size_t position) const;
  const Numbers* known(std::size_t position) const { return operand(position).known.get(); }
  Shape shape(std::size_t position) const { return operand(position).shape(); }
  DType dtype(std::size_t position) const { return operand(position).dtype(); }
  Tensor input(std::size_t position) const { return tensor_on(device, operand(position)); }  // undefined if left out
  Tensors inputs() const;

  // These read the input, unless it is known.
  std::vector<Scalar> numbers(std::size_t position) const;
  Integers integers(std::size_t position) const;
  Scalar number(std::size_t position, Scalar otherwise = 0) const;

  std::int64_t integer(const char* attribute, std::int64_t otherwise = 0) const {
    return node.integer_or(attribute, otherwise);
  }
  float real(const char* attribute, float otherwise) const { return node.real_or(attribute, otherwise); }
  std::string string(const char* attribute, const char* otherwise) const;
  Integers list(const char* attribute, Integers otherwise = {}) const;
  // What is an attribute in older opsets and an input in newer ones.
  Integers list_or_input(const char* attribute, std::size_t position) const;
  // The attribute `axis`, as a position from the front of the first input.
  int axis(std::int64_t otherwise) const;

  bool wants(std::size_t output) const { return output < node.outputs.size() && node.outputs[output] != kNoSlot; }
  void give(GraphValue result, std::size_t output = 0);
  void give(Tensor result, std::size_t output = 0) { give(GraphValue{std::move(result)}, output); }
  void give(Numbers result) { give(known_value(std::move(result))); }

  const Node& node;
  const Device device;
  const int opset;

 private:
  void issue();
  void issue_own_op();

  const Graph& graph_;
  std::vector<GraphValue>& values_;
};

// An index that may count from the end.
std::int64_t index_from_front(std::int64_t index, std::int64_t extent);
// Checked, and with a note of their range, so that the op which takes them reads nothing.
Tensor indices_from_front(const Tensor& indices, std::int64_t extent);
// The same note on indices that are known to lie below `extent`.
Tensor with_bounds(Tensor indices, std::int64_t extent);
// As matmul(), which takes only floats. Of integers it is exact.
Tensor product_of_any_dtype(const Tensor& a, const Tensor& b);
int axis_among(std::int64_t axis, int rank);
std::vector<int> axes_among(const Integers& axes, int rank);  // refuses repeats
// Refuses what is negative, or too large for a window's size.
int window_size(const char* what, std::int64_t value);
// Of a list of extents that came from the model.
Shape checked_shape(const Integers& extents);
// As Reshape reads its second input.
Shape shape_after_reshape(const Shape& from, const Integers& wanted, bool allows_zero);
// The shape in which one value for each place along `axis` broadcasts.
Shape shape_along(int axis, int rank);

}  // namespace torshq::detail
