// Small computations on values, from which lowerings and derivatives are put together.
#pragma once
#include <cstdint>

#include "tensor/lowering.hpp"

namespace torshq::detail {

// The axes from `first` up to `last`, which is left out.
constexpr AxisMask axis_range(int first, int last) { return (1U << last) - (1U << first); }
// The product of the extents of those axes.
std::int64_t count_over(const Shape& shape, AxisMask axes);

// Absent for an undefined tensor.
inline Value optional_value(const Tensor& tensor) { return tensor.defined() ? value_of(tensor) : Value{}; }
// Throws unless the input, if it is there, is floating and has this shape.
void require_optional_shape(const Lowering& call, std::size_t input, const char* what, const Shape& shape);

inline Expr load_real(MapBuilder& map, const Value& value) { return cast(map.load(value), DType::f32); }
// log(1 + exp(x)), without overflow.
Expr soft_relu(Expr x);
// These two submit the map.
Value sole_result(MapBuilder& map, Expr value, DType dtype = DType::f32);
Value sole_sum(MapBuilder& map, Expr value);

Value filled_with(DeviceState& device, const Shape& shape, Scalar value, DType dtype = DType::f32);
// i64: 0, 1, ... count - 1.
Value counting(DeviceState& device, std::int64_t count);
// A vector, viewed so that it broadcasts along one axis of a shape of this rank. An absent one stays absent.
Value along_axis(const Value& vector, int axis, int rank);
// In f32. The axes remain, with extent 1.
Value summed_over(const Value& value, AxisMask axes);

// The elements of x at the vector of `indices` along an axis. The indices have been checked. Keeps the memory order.
Value taken(const Value& x, int axis, const Value& indices);
// Its derivative: adds each slice of `gradient` into its place along an axis of this extent.
Value put_back(const Value& gradient, int axis, const Value& indices, std::int64_t extent);
// The Gather and ScatterAdd kernels, on operands of rank 3.
Value gathered(const Value& source, const Value& indices);
Value scattered(const Value& source, const Value& indices, std::int64_t extent);

// Along an axis, in f32.
Value softmax_values(const Value& x, int axis, bool logarithmic);
Value softmax_gradient(const Value& y, const Value& dy, int axis, bool logarithmic);

}  // namespace torshq::detail
