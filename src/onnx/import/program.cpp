#include "onnx/import/program.hpp"

#include <algorithm>
#include <cmath>

#include "base/out_of_memory.hpp"
#include "formats/integer_layer.hpp"
#include "io/arrays.hpp"
#include "ops/shape/creation.hpp"
#include "plan/modes.hpp"
#include "tensor/hooks.hpp"

namespace torshq {
namespace detail::onnx {
namespace {

bool is_same_number(Scalar a, Scalar b) {
  return a.integer() == b.integer() && a.real() == b.real() && std::signbit(a.real()) == std::signbit(b.real());
}

Tensor tensor_of_numbers(const Numbers& numbers, Device device) {
  const std::vector<Scalar>& values = numbers.values;
  if (std::all_of(values.begin(), values.end(), [&](Scalar value) { return is_same_number(value, values[0]); })) {
    return full(numbers.shape, values.empty() ? 0 : values[0], numbers.dtype, device);
  }
  std::vector<float> reals;
  Integers integers;
  for (const Scalar value : values) {
    reals.push_back(static_cast<float>(value.real()));
    integers.push_back(value.integer());
  }
  return in_dtype(
      is_floating(numbers.dtype) ? tensor(reals, numbers.shape, device) : index_tensor(integers, numbers.shape, device),
      numbers.dtype);
}

Bytes widened_nibbles(const Bytes& pairs, std::uint64_t count, bool is_signed) {
  if (pairs.size != (count + 1) / 2) fail_on_input(count, " 4-bit elements do not take ", pairs.size, " bytes");
  std::uint8_t* wide = nullptr;
  Bytes bytes = allocate_bytes(count, wide);
  for (std::size_t index = 0; index < bytes.size; ++index) {
    const unsigned nibble = (static_cast<unsigned>(pairs.data[index / 2]) >> (index % 2 * 4)) & 0xFU;
    wide[index] = static_cast<std::uint8_t>(is_signed && nibble > 7 ? nibble | 0xF0U : nibble);
  }
  return bytes;
}

std::string declared_shape_text(const OnnxValueInfo& info) {
  std::string extents;
  for (std::size_t axis = 0; axis < info.shape.size(); ++axis) {
    const std::string& name = info.axis_names[axis];
    extents += text(axis == 0 ? "" : ", ", info.shape[axis] >= 0 ? text(info.shape[axis]) : name.empty() ? "?" : name);
  }
  return "[" + extents + "]";
}

// Any float stands for another, and any integer for an i32, an i64 or a mask.
Tensor accepted_input(const OnnxValueInfo& info, const Tensor& given) {
  if (!given.defined()) fail("OnnxModel: the input ", excerpt(info.name), " is undefined");
  const bool holds_codes = info.dtype == DType::i8 || info.dtype == DType::u8;
  const Shape shape = given.shape();
  bool fits = holds_codes ? given.dtype() == info.dtype : is_floating(given.dtype()) == is_floating(info.dtype);
  fits = fits && (!info.has_shape || shape.size() == info.shape.size());
  for (std::size_t axis = 0; fits && axis < info.shape.size(); ++axis) {
    fits = info.shape[axis] < 0 || info.shape[axis] == shape[static_cast<int>(axis)];
  }
  if (!fits) {
    fail("OnnxModel: the input ", excerpt(info.name), " must be ", info.dtype, ' ', declared_shape_text(info),
         ", but is ", given.dtype(), ' ', shape);
  }
  return in_dtype(given, info.dtype);
}

std::vector<std::string> names_of_values(const std::vector<OnnxValueInfo>& values) {
  std::vector<std::string> names;
  for (const OnnxValueInfo& value : values) names.push_back(value.name);
  return names;
}

}  // namespace

Scalar held_as(DType dtype, Scalar value) {
  if (dtype == DType::boolean) return value.real() != 0 ? 1 : 0;
  if (is_floating(dtype)) return static_cast<float>(value.real());
  std::int64_t whole = value.integer();
  if (!value.is_integer() && !std::isnan(value.real())) {
    const double real = value.real();
    whole = real >= 0x1p63 ? INT64_MAX : static_cast<std::int64_t>(std::max(real, -0x1p63));
  }
  return dtype == DType::i32 ? static_cast<std::int32_t>(whole) : whole;
}

Operand known_operand(Numbers numbers) { return {{}, std::make_shared<Numbers>(std::move(numbers))}; }

Tensor tensor_on(Device device, const Operand& operand) {
  if (!operand.tensor.defined()) return operand.known != nullptr ? tensor_of_numbers(*operand.known, device) : Tensor();
  // A quantized model may run on another device than the model that it wraps, whose constants stay behind.
  return operand.tensor.device() == device ? operand.tensor : operand.tensor.to(device);
}

std::vector<Scalar> read_numbers(const Tensor& tensor) {
  if (is_floating(tensor.dtype())) {
    const std::vector<float> reals = tensor.to_vector();
    return {reals.begin(), reals.end()};
  }
  const Integers integers = tensor.to_vector<std::int64_t>();
  return {integers.begin(), integers.end()};
}

const OpSpec* find_op_spec(const std::string& name) {
  for (const auto table : {pointwise_op_specs, shape_op_specs, indexing_op_specs, layer_op_specs, sequence_op_specs}) {
    for (const OpSpec& spec : table()) {
      if (name == spec.name) return &spec;
    }
  }
  return nullptr;
}

std::int64_t Step::integer_or(const char* attribute, std::int64_t otherwise) const {
  const AttributeProto* found = node.find(attribute);
  return found != nullptr ? found->integers[0] : otherwise;
}

float Step::real_or(const char* attribute, float otherwise) const {
  const AttributeProto* found = node.find(attribute);
  return found != nullptr ? found->reals[0] : otherwise;
}

Tensors Program::run(const Tensors& given) const {
  if (given.size() != inputs.size()) {
    std::string names;
    for (const OnnxValueInfo& input : inputs) names += (names.empty() ? "" : ", ") + excerpt(input.name);
    fail("OnnxModel: it takes ", inputs.size(), " inputs (", names, "), but was given ", given.size());
  }
  const DeferScope defer;
  std::vector<Operand> values(constants.size());
  for (std::size_t index = 0; index < given.size(); ++index) {
    values[input_slots[index]].tensor = accepted_input(inputs[index], given[index]);
  }
  const Device home = given.empty() ? device : given[0].device();

  for (std::size_t next = 0; next < steps.size();) {
    const Step& step = steps[next++];
    Call call(*this, step, values, home);
    if (step.op != nullptr) call.run();
    if (step.flow == Step::Flow::jump || (step.flow == Step::Flow::jump_unless && call.number(0).real() == 0)) {
      next = step.target;
    }
    for (const Slot slot : step.last_uses) values[slot] = {};
  }

  Tensors results;
  for (const Slot slot : output_slots) {
    results.push_back(tensor_on(home, values[slot].present() ? values[slot] : constants[slot]));
  }
  values.clear();
  defer.finish();
  return results;
}

void Call::run() {
  const Override<const Module*> issuer(op_hooks().module, step.module != nullptr ? step.module : op_hooks().module);
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  try {
    step.op->run(*this);
  } catch (const OutOfMemory& error) {
    fail_for_memory(ErrorSubject::prefix(), node_label(step.node), ": ", error.what());
  } catch (const Error& error) {
    fail_on_input(node_label(step.node), ": ", error.what());
  }
#else
  step.op->run(*this);
#endif
}

const Operand& Call::operand(std::size_t position) const {
  const Slot slot = step.input(position);
  return values_[slot].present() ? values_[slot] : constants_[slot];
}

Tensors Call::inputs() const {
  Tensors all;
  for (std::size_t position = 0; position < input_count(); ++position) all.push_back(input(position));
  return all;
}

std::shared_ptr<const IntegerForm> Call::integer_form() const {
  return step.integer->weights->packed().device().device == device ? step.integer : step.integer->to(device);
}

std::vector<Scalar> Call::numbers(std::size_t position) const {
  if (!has(position)) return {};
  return known(position) != nullptr ? known(position)->values : read_numbers(operand(position).tensor);
}

Integers Call::integers(std::size_t position) const {
  Integers all;
  for (const Scalar value : numbers(position)) {
    if (!value.is_integer()) fail("input ", position, " must hold integers, but is ", dtype(position));
    all.push_back(value.integer());
  }
  return all;
}

Scalar Call::number(std::size_t position, Scalar otherwise) const {
  if (!has(position)) return otherwise;
  if (shape(position).numel() != 1) fail("input ", position, " must be one number, but has shape ", shape(position));
  return numbers(position)[0];
}

std::string Call::string(const char* attribute, const char* otherwise) const {
  const AttributeProto* found = step.node.find(attribute);
  return found != nullptr ? found->strings[0] : otherwise;
}

Integers Call::list(const char* attribute, Integers otherwise) const {
  if (const AttributeProto* found = step.node.find(attribute)) return found->integers;
  return otherwise;
}

Integers Call::list_or_input(const char* attribute, std::size_t position) const {
  return has(position) ? integers(position) : list(attribute);
}

int Call::axis(std::int64_t otherwise) const { return axis_among(integer("axis", otherwise), shape(0).rank()); }

void Call::give(Operand result, std::size_t output) {
  if (wants(output)) values_[step.outputs[output]] = std::move(result);
}

std::string node_label(const NodeProto& node) {
  const std::string op = excerpt(node.domain.empty() ? node.op : node.domain + '.' + node.op);
  const std::string plain = op.substr(1, op.size() - 2);
  if (!node.name.empty()) return plain + " node " + excerpt(node.name);
  return plain + " node" + (node.outputs.empty() ? "" : " that gives " + excerpt(node.outputs[0]));
}

int axis_among(std::int64_t axis, int rank) {
  if (axis < -rank || axis >= rank) fail("there is no axis ", axis, " among ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

std::vector<int> axes_among(const Integers& axes, int rank) {
  std::vector<int> positions;
  for (const std::int64_t axis : axes) {
    const int position = axis_among(axis, rank);
    if (std::count(positions.begin(), positions.end(), position) != 0) fail("axis ", axis, " is named twice");
    positions.push_back(position);
  }
  return positions;
}

int window_size(const char* what, std::int64_t value) {
  constexpr std::int64_t kLargest = 1 << 24;
  if (value < 0 || value > kLargest) fail(what, " must be from 0 to ", kLargest, ", not ", value);
  return static_cast<int>(value);
}

Shape checked_shape(const Integers& extents) {
  const Shape shape(extents);
  check_extents("shape", shape);
  return shape;
}

Shape shape_along(int axis, int rank) {
  Shape shape = {-1};
  while (shape.rank() < rank - axis) shape.push_back(1);
  return shape;
}

Element element_of_dtype(DType dtype) {
  constexpr Element kElements[] = {Element::f32, Element::f16, Element::bf16, Element::i8,
                                   Element::u8,  Element::i32, Element::i64,  Element::boolean};
  return kElements[static_cast<std::size_t>(dtype)];
}

std::optional<DType> dtype_of(Element type) {
  for (int dtype = 0; dtype <= static_cast<int>(DType::boolean); ++dtype) {
    if (element_of_dtype(static_cast<DType>(dtype)) == type) return static_cast<DType>(dtype);
  }
  return std::nullopt;
}

std::optional<DType> holding_dtype(Element type) {
  if (type == Element::f64) return DType::f32;
  if (element_bits(type) == 4) return type == Element::i4 ? DType::i8 : DType::u8;
  return dtype_of(type);
}

Operand constant_operand(const TensorProto& tensor) {
  const ErrorSubject subject("tensor " + excerpt(tensor.name));
  StoredLayout layout;
  layout.type = tensor.type == Element::f64 ? StoredType::f64 : stored_type_of(holding_dtype(tensor.type).value());
  for (const std::int64_t extent : tensor.dims) {
    if (extent < 0) fail_on_input("it has an axis of extent ", extent);
    layout.add_axis(static_cast<std::uint64_t>(extent));
  }
  Operand constant;
  constant.four_bits = element_bits(tensor.type) == 4;
  const LoadedArray array =
      load_array(layout, constant.four_bits ? widened_nibbles(tensor.data, layout.bytes(), tensor.type == Element::i4)
                                            : tensor.data);
  // A copy notes the range of indices, so that they can be checked without a read.
  const bool may_index = array.dtype == DType::i32 || array.dtype == DType::i64;
  constant.tensor = may_index ? from_memory(array.bytes.data, array.shape, array.dtype)
                              : wrap_memory(array.bytes.data, array.shape, array.dtype, array.bytes.owner);
  return constant;
}

const Origin& origin_of(const OnnxModel& model) { return Program::of(model).origin; }

}  // namespace detail::onnx

OnnxModel::OnnxModel() : program_(std::make_unique<detail::onnx::Program>()) {}
OnnxModel::~OnnxModel() = default;

const std::vector<OnnxValueInfo>& OnnxModel::inputs() const { return program_->inputs; }
const std::vector<OnnxValueInfo>& OnnxModel::outputs() const { return program_->outputs; }
std::vector<std::string> OnnxModel::input_names() const { return detail::onnx::names_of_values(inputs()); }
std::vector<std::string> OnnxModel::output_names() const { return detail::onnx::names_of_values(outputs()); }
int OnnxModel::opset() const { return program_->opset; }

TensorMap OnnxModel::run(const TensorMap& named_inputs) {
  const std::vector<std::string> names = input_names();
  const auto refuse = [&](const std::string& name, const char* cause) {
    std::string listed;
    for (const std::string& known : names) listed += (listed.empty() ? "" : ", ") + detail::excerpt(known);
    detail::fail("OnnxModel::run: the input ", detail::excerpt(name), cause, "; the model takes ",
                 names.empty() ? "none" : listed);
  };
  for (const auto& entry : named_inputs) {
    if (std::find(names.begin(), names.end(), entry.first) == names.end()) refuse(entry.first, " is not known");
  }
  Tensors ordered;
  for (const std::string& name : names) {
    if (named_inputs.count(name) == 0) refuse(name, " is missing");
    ordered.push_back(named_inputs.at(name));
  }
  const Tensors results = call(ordered);
  TensorMap named;
  for (std::size_t index = 0; index < results.size(); ++index) named[outputs()[index].name] = results[index];
  return named;
}

Device OnnxModel::device() const {
  const auto& state = program_->origin.state;
  return state.empty() ? program_->device : state[0].tensor.device();
}

Tensors OnnxModel::forward_many(const Tensors& inputs) { return program_->run(inputs); }

void OnnxModel::after_move(Device device) {
  const detail::AsideScope aside;
  for (detail::onnx::Operand& constant : program_->constants) {
    const Tensor& held = constant.tensor;
    if (!held.defined() || detail::TensorAccess::identity(held)->role != detail::Role::result) continue;
    constant.tensor = detail::snapshot(detail::lasting(held.to(device)));
  }
  for (detail::onnx::Step& step : program_->steps) {
    if (step.integer != nullptr) step.integer = step.integer->to(device);
  }
  program_->device = device;
}

}  // namespace torshq
