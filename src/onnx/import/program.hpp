// A loaded graph as it is run: a list of steps over numbered slots.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/span.hpp"
#include "onnx/import/origin.hpp"

namespace torshq::detail {
struct IntegerForm;
}  // namespace torshq::detail

namespace torshq::detail::onnx {

using Integers = std::vector<std::int64_t>;
using Slot = std::size_t;
inline constexpr Slot kNoSlot = 0;  // an optional input or output that is left out

// The elements of a small tensor, on the host. Shapes and the arithmetic on them travel this way.
struct Numbers {
  static constexpr std::int64_t kMost = 32;

  DType dtype = DType::i64;
  Shape shape;
  std::vector<Scalar> values;
};
// As an element of this dtype holds it. It is for f32, i32, i64 and boolean.
Scalar held_as(DType dtype, Scalar value);

// A small constant has both a tensor and numbers, and any other value has one of them.
struct Operand {
  Tensor tensor = {};
  std::shared_ptr<const Numbers> known = {};
  bool four_bits = false;  // int4 or uint4, held as i8 or u8

  bool present() const { return known != nullptr || tensor.defined(); }
  Shape shape() const { return known != nullptr ? known->shape : tensor.shape(); }
  DType dtype() const { return known != nullptr ? known->dtype : tensor.dtype(); }
};
Operand known_operand(Numbers numbers);
Tensor tensor_on(Device device, const Operand& operand);
std::vector<Scalar> read_numbers(const Tensor& tensor);

class Call;

// One row of the table of ops.
struct OpSpec {
  static constexpr std::uint8_t kMany = 255;

  const char* name;
  void (*run)(Call&);
  std::uint8_t least_inputs = 1, most_inputs = 1;
  // Those that it understands, between spaces. "axis" is an integer. "alpha:f" is a real, and likewise :s a string,
  // :t a tensor, :g a graph, :I, :F and :S lists, and :W the sizes of a window of up to three axes. "mode=a|b" is a
  // string or an integer that is one of these. "!axis" is required.
  const char* attributes = "";
  std::uint8_t most_outputs = 1;
  // What else it cannot do with this node; empty if nothing.
  std::string (*refusal)(const NodeProto&) = nullptr;
};
Span<OpSpec> pointwise_op_specs();
Span<OpSpec> shape_op_specs();
Span<OpSpec> indexing_op_specs();
Span<OpSpec> layer_op_specs();
Span<OpSpec> sequence_op_specs();
// Null if there is none. Those that only the importer makes begin with a colon.
const OpSpec* find_op_spec(const std::string& name);

struct Step {
  enum class Flow : std::uint8_t { next, jump, jump_unless };

  const OpSpec* op = nullptr;  // null for the markers into which an If is laid out
  NodeProto node;              // for its name and attributes
  std::vector<Slot> inputs = {}, outputs = {};
  std::vector<Slot> last_uses = {};
  const Module* module = nullptr;  // that owns its weights
  std::shared_ptr<const IntegerForm> integer = {};
  bool transposed = false;  // a linear layer's weight is [in, out]
  Flow flow = Flow::next;
  std::size_t target = 0;

  Slot input(std::size_t position) const { return position < inputs.size() ? inputs[position] : kNoSlot; }
  std::int64_t integer_or(const char* attribute, std::int64_t otherwise) const;
  float real_or(const char* attribute, float otherwise) const;
};

struct Program {
  static const Program& of(const OnnxModel& model) { return *model.program_; }

  Tensors run(const Tensors& given) const;

  int opset = 0;
  std::vector<OnnxValueInfo> inputs, outputs;
  std::vector<Slot> input_slots, output_slots;
  std::vector<Operand> constants;  // for each slot; parameters and buffers too
  std::vector<Step> steps;
  Device device = Device::cpu();
  Origin origin;
};

// One step as it runs: what an op sees.
class Call {
 public:
  Call(const Program& program, const Step& running, std::vector<Operand>& values, Device home)
      : step(running), device(home), opset(program.opset), constants_(program.constants), values_(values) {}

  void run();  // errors name the node

  std::size_t input_count() const { return step.inputs.size(); }
  bool has(std::size_t position) const { return step.input(position) != kNoSlot; }
  const Operand& operand(std::size_t position) const;
  const Numbers* known(std::size_t position) const { return operand(position).known.get(); }
  Shape shape(std::size_t position) const { return operand(position).shape(); }
  DType dtype(std::size_t position) const { return operand(position).dtype(); }
  Tensor input(std::size_t position) const { return tensor_on(device, operand(position)); }  // undefined if left out
  Tensors inputs() const;
  std::shared_ptr<const IntegerForm> integer_form() const;  // the step's, on this device

  // These read the input, unless it is known.
  std::vector<Scalar> numbers(std::size_t position) const;
  Integers integers(std::size_t position) const;
  Scalar number(std::size_t position, Scalar otherwise = 0) const;

  std::int64_t integer(const char* attribute, std::int64_t otherwise = 0) const {
    return step.integer_or(attribute, otherwise);
  }
  float real(const char* attribute, float otherwise) const { return step.real_or(attribute, otherwise); }
  std::string string(const char* attribute, const char* otherwise) const;
  Integers list(const char* attribute, Integers otherwise = {}) const;
  // What is an attribute in older opsets and an input in newer ones.
  Integers list_or_input(const char* attribute, std::size_t position) const;
  // The attribute `axis`, as a position from the front of the first input.
  int axis(std::int64_t otherwise) const;

  bool wants(std::size_t output) const { return output < step.outputs.size() && step.outputs[output] != kNoSlot; }
  void give(Operand result, std::size_t output = 0);
  void give(Tensor result, std::size_t output = 0) { give(Operand{std::move(result)}, output); }
  void give(Numbers result) { give(known_operand(std::move(result))); }

  const Step& step;
  const Device device;
  const int opset;

 private:
  const std::vector<Operand>& constants_;
  std::vector<Operand>& values_;
};

// "Conv node '/conv1/Conv'".
std::string node_label(const NodeProto& node);
int axis_among(std::int64_t axis, int rank);
std::vector<int> axes_among(const Integers& axes, int rank);  // refuses repeats
// Refuses what is negative, or too large for a window's size.
int window_size(const char* what, std::int64_t value);
// Of a list of extents that came from the model.
Shape checked_shape(const Integers& extents);
// The shape in which one value for each place along `axis` broadcasts.
Shape shape_along(int axis, int rank);
inline Tensor in_dtype(const Tensor& x, DType dtype) { return x.dtype() == dtype ? x : x.to(dtype); }

Element element_of_dtype(DType dtype);
// Empty for a type that no tensor has.
std::optional<DType> dtype_of(Element type);
// Also double, which is held as f32, and the 4-bit types.
std::optional<DType> holding_dtype(Element type);
// `tensor` is of a type that has a holding_dtype(), and has its data.
Operand constant_operand(const TensorProto& tensor);

}  // namespace torshq::detail::onnx
