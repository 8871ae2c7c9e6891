#include "ops/shape/creation.hpp"

#include <algorithm>
#include <cmath>

#include "base/random.hpp"
#include "ops/shape/creation_ops.hpp"
#include "tensor/hooks.hpp"
#include "tensor/lowering.hpp"

namespace torshq {
namespace detail {
namespace {

Expr fill_element(const FillOp& op, MapBuilder& map) {
  const auto uniform = [&](std::uint64_t stream) { return map.uniform(mix_bits(op.key, stream)); };
  switch (op.pattern) {
    case FillOp::Pattern::constant: return map.constant(op.first, op.dtype);
    case FillOp::Pattern::ramp: return cast(map.position(), op.dtype) * op.step + op.first;
    case FillOp::Pattern::between: {
      const Expr position = map.position();
      const std::int64_t end = op.shape[0] - 1;
      const double step = end > 0 ? (op.last.real() - op.first.real()) / static_cast<double>(end) : 0;
      return choose(position * 2 <= end, position * step + op.first, (position - end) * step + op.last);
    }
    case FillOp::Pattern::identity:
      return binary(Opcode::fmod, map.position(), map.constant(op.shape[0] + 1, DType::i64)) == 0;
    case FillOp::Pattern::uniform: return uniform(0);
    case FillOp::Pattern::normal:  // Box and Muller
      return unary(Opcode::sqrt, unary(Opcode::log, 1 - uniform(0)) * -2) *
             unary(Opcode::cos, uniform(1) * 6.283185307179586);
    case FillOp::Pattern::uniform_integer: break;
  }
  // 63 random bits, in three draws of 21.
  const auto draw = [&](std::uint64_t stream) { return cast(uniform(stream) * 0x1p21, DType::i64); };
  Expr bits = draw(0);
  for (const std::uint64_t stream : {1U, 2U}) bits = bits * (1 << 21) + draw(stream);
  return binary(Opcode::fmod, bits, map.constant(op.last.integer() - op.first.integer() + 1, DType::i64)) + op.first;
}

FillOp fill_op(const char* name, FillOp::Pattern pattern, const Shape& shape, DType dtype, Device device) {
  FillOp op;
  op.called_as = name;
  op.pattern = pattern;
  op.shape = shape;
  op.dtype = dtype;
  op.device = device;
  if (pattern >= FillOp::Pattern::uniform) op.key = next_random_key();
  return op;
}

Tensor filled(const char* name, const Shape& shape, Scalar value, DType dtype, Device device) {
  FillOp op = fill_op(name, FillOp::Pattern::constant, shape, dtype, device);
  op.first = op.last = value;
  return apply_one(op, {});
}

Tensor filled_like(const char* name, const Tensor& x, Scalar value) {
  const Value& like = value_of(x, name);
  return filled(name, carried_extents("shape", x, 0, like.rank()), value, like.dtype, like.device().device);
}

template <class Element>
Tensor from_values(const char* name, const std::vector<Element>& values, const Shape& shape, DType dtype,
                   Device device) {
  check_extents(name, shape);
  if (static_cast<std::int64_t>(values.size()) != shape.numel()) {
    fail(name, ": shape ", shape, " has ", shape.numel(), " elements, but ", values.size(), " values were given");
  }
  return TensorAccess::make(uploaded(values.data(), shape, dtype, device_state(device)));
}

void check_host_memory(const char* name, const void* data, const Shape& shape) {
  check_extents(name, shape);
  if (data == nullptr && shape.numel() > 0) fail(name, ": the memory for shape ", shape, " is null");
}

}  // namespace

void FillOp::lower(Lowering& call) const {
  check_extents(call.op, shape);
  MapBuilder map(device_state(device), shape);
  Value result = map.store(cast(fill_element(*this, map), dtype));
  if (in_integer_lane(dtype) && first.is_integer()) {
    const IntegerBounds bounds{std::min(first.integer(), last.integer()), std::max(first.integer(), last.integer())};
    if (dtype == DType::i64 || (bounds.lo >= INT32_MIN && bounds.hi <= INT32_MAX)) result.buffer->bounds = bounds;
  }
  map.submit();
  call.give(std::move(result));
}

}  // namespace detail

Tensor tensor(const std::vector<float>& values, const Shape& shape, Device device) {
  return detail::from_values("tensor", values, shape, DType::f32, device);
}

Tensor index_tensor(const std::vector<std::int64_t>& values, const Shape& shape, Device device) {
  return detail::from_values("index_tensor", values, shape, DType::i64, device);
}

Tensor from_memory(const void* data, const Shape& shape, DType dtype, Device device) {
  detail::check_host_memory("from_memory", data, shape);
  return detail::TensorAccess::make(uploaded(data, shape, dtype, detail::device_state(device)));
}

Tensor wrap_memory(const void* data, const Shape& shape, DType dtype, std::shared_ptr<const void> owner) {
  detail::check_host_memory("wrap_memory", data, shape);
  if (reinterpret_cast<std::uintptr_t>(data) % dtype_size(dtype) != 0) {
    detail::fail("wrap_memory: ", dtype, " needs an address that is a multiple of ", dtype_size(dtype),
                 "; from_memory() takes any");
  }
  return detail::TensorAccess::make(detail::wrapped(data, shape, dtype, std::move(owner)));
}

Tensor zeros(const Shape& shape, Device device) { return detail::filled("zeros", shape, 0, DType::f32, device); }
Tensor ones(const Shape& shape, Device device) { return detail::filled("ones", shape, 1, DType::f32, device); }
Tensor full(const Shape& shape, Scalar value, DType dtype, Device device) {
  return detail::filled("full", shape, value, dtype, device);
}
Tensor zeros_like(const Tensor& x) { return detail::filled_like("zeros_like", x, 0); }
Tensor ones_like(const Tensor& x) { return detail::filled_like("ones_like", x, 1); }
Tensor full_like(const Tensor& x, Scalar value) { return detail::filled_like("full_like", x, value); }

Tensor eye(std::int64_t size, Device device) {
  return apply_one(detail::fill_op("eye", detail::FillOp::Pattern::identity, {size, size}, DType::f32, device), {});
}

Tensor arange(Scalar end, Device device) { return arange(0, end, 1, device); }

Tensor arange(Scalar start, Scalar end, Scalar step, Device device) {
  const bool integral = start.is_integer() && end.is_integer() && step.is_integer();
  const double steps = std::ceil((end.real() - start.real()) / step.real());
  if (step.real() == 0 || !(std::fabs(end.real() - start.real()) < 0x1p62 && steps < 0x1p59)) {
    detail::fail("arange: cannot count from ", start.real(), " to ", end.real(), " in steps of ", step.real());
  }
  auto count = static_cast<std::int64_t>(std::max(steps, 0.0));
  if (integral) {
    const std::int64_t span = end.integer() - start.integer();
    count = span != 0 && (span > 0) == (step.integer() > 0) ? (span - (span > 0 ? 1 : -1)) / step.integer() + 1 : 0;
  }
  detail::FillOp op =
      detail::fill_op("arange", detail::FillOp::Pattern::ramp, {count}, integral ? DType::i64 : DType::f32, device);
  op.first = start;
  op.step = step;
  if (integral) op.last = start.integer() + std::max<std::int64_t>(count - 1, 0) * step.integer();
  return apply_one(op, {});
}

Tensor linspace(double start, double end, std::int64_t steps, Device device) {
  detail::FillOp op = detail::fill_op("linspace", detail::FillOp::Pattern::between, {steps}, DType::f32, device);
  op.first = start;
  op.last = end;
  return apply_one(op, {});
}

Tensor rand(const Shape& shape, Device device) {
  return apply_one(detail::fill_op("rand", detail::FillOp::Pattern::uniform, shape, DType::f32, device), {});
}

Tensor randn(const Shape& shape, Device device) {
  return apply_one(detail::fill_op("randn", detail::FillOp::Pattern::normal, shape, DType::f32, device), {});
}

Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, Device device) {
  if (high <= low || static_cast<double>(high) - static_cast<double>(low) > 0x1p53) {
    detail::fail("randint: the range from ", low, " up to ", high, " must hold between 1 and 2^53 integers");
  }
  detail::FillOp op = detail::fill_op("randint", detail::FillOp::Pattern::uniform_integer, shape, DType::i64, device);
  op.first = low;
  op.last = high - 1;
  return apply_one(op, {});
}

Tensor parameter(const Tensor& initial) { return detail::make_state(initial, detail::Role::parameter); }

}  // namespace torshq
