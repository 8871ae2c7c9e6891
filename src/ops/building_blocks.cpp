#include "ops/building_blocks.hpp"

#include <limits>

namespace torshq::detail {
namespace {

// A value in its memory order, seen as [outer, one axis, inner].
class AroundAxis {
 public:
  AroundAxis(const Value& value, int axis)
      : order_(value.layout.memory_order()),
        place_(static_cast<int>(inverse_order(order_)[axis])),
        shape_(value.layout.permuted(order_).shape) {}

  Shape shape(std::int64_t extent) const {
    return {sub_shape(shape_, 0, place_).numel(), extent, sub_shape(shape_, place_ + 1, shape_.rank()).numel()};
  }
  Value arranged(const Value& value) const { return reshaped(value.permuted(order_), shape(shape_[place_])); }
  Value spread(const Value& indices) const {
    return indices.viewed(along_axis(indices, 1, 3).layout.broadcast_to(shape(indices.numel())));
  }
  Value restored(const Value& result) const {
    Shape extents = shape_;
    extents[place_] = result.shape()[1];
    return reshaped(result, extents).permuted(inverse_order(order_));
  }

 private:
  Shape order_;
  int place_;
  Shape shape_;
};

}  // namespace

std::int64_t count_over(const Shape& shape, AxisMask axes) {
  std::int64_t count = 1;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if ((axes >> axis & 1U) != 0) count *= shape[axis];
  }
  return count;
}

void require_optional_shape(const Lowering& call, std::size_t input, const char* what, const Shape& shape) {
  if (!call.has(input)) return;
  const Value& value = call.value(input);
  require_floating(call.op, what, value);
  if (value.shape() != shape) fail(call.op, ": ", what, " has shape ", value.shape(), ", but must have ", shape);
}

Expr soft_relu(Expr x) {
  const Expr tail = unary(Opcode::log1p, unary(Opcode::exp, -unary(Opcode::abs, x)));
  return clip(x, 0, std::numeric_limits<float>::infinity()) + tail;
}

Value sole_result(MapBuilder& map, Expr value, DType dtype) {
  Value result = map.store(cast(value, dtype));
  map.submit();
  return result;
}

Value sole_sum(MapBuilder& map, Expr value) {
  Value result = map.fold(cast(value, DType::f32), Fold::sum);
  map.submit();
  return result;
}

Value filled_with(DeviceState& device, const Shape& shape, Scalar value, DType dtype) {
  MapBuilder map(device, shape);
  const bool as_integer = value.is_integer() && !is_floating(dtype);
  return sole_result(map, map.constant(value, as_integer ? DType::i64 : DType::f32), dtype);
}

Value counting(DeviceState& device, std::int64_t count) {
  MapBuilder map(device, {count});
  return sole_result(map, map.position(), DType::i64);
}

Value along_axis(const Value& vector, int axis, int rank) {
  if (!vector.present()) return {};
  Shape shape;
  for (int place = 0; place < rank; ++place) shape.push_back(place == axis ? vector.numel() : 1);
  return reshaped(vector, shape);
}

Value summed_over(const Value& value, AxisMask axes) {
  MapBuilder map({&value}, axes);
  return sole_sum(map, map.load(value));
}

Value gathered(const Value& source, const Value& indices) {
  KernelTask task(source.device(), Gather{});
  task.input(Gather::kSource, source);
  task.input(Gather::kIndices, indices);
  Value result = task.output(0, indices.shape(), source.dtype);
  task.submit();
  result.buffer->bounds = source.buffer->bounds;
  return result;
}

Value scattered(const Value& source, const Value& indices, std::int64_t extent) {
  const Shape shape = {source.shape()[0], extent, source.shape()[2]};
  if (source.numel() == 0) return filled_with(source.device(), shape, 0);
  KernelTask task(source.device(), ScatterAdd{});
  task.input(ScatterAdd::kSource, converted(source, DType::f32));
  task.input(ScatterAdd::kIndices, indices);
  Value result = task.output(0, shape, DType::f32);
  task.submit();
  return result;
}

Value taken(const Value& x, int axis, const Value& indices) {
  const AroundAxis around(x, axis);
  return around.restored(gathered(around.arranged(x), around.spread(indices)));
}

Value put_back(const Value& gradient, int axis, const Value& indices, std::int64_t extent) {
  const AroundAxis around(gradient, axis);
  return around.restored(scattered(around.arranged(gradient), around.spread(indices), extent));
}

Value softmax_values(const Value& x, int axis, bool logarithmic) {
  Shape order;
  for (const std::int64_t other : x.layout.memory_order()) {
    if (other != axis) order.push_back(other);
  }
  order.push_back(axis);
  const Value rows = dense_f32(x.permuted(order));
  KernelTask task(x.device(), Softmax{logarithmic});
  task.input(0, rows);
  const Value result = task.output(0, rows.shape(), DType::f32);
  task.submit();
  return result.permuted(inverse_order(order));
}

Value softmax_gradient(const Value& y, const Value& dy, int axis, bool logarithmic) {
  MapBuilder rows({&y, &dy}, 1U << axis);
  const Value total = sole_sum(rows, logarithmic ? rows.load(dy) : rows.load(dy) * rows.load(y));
  MapBuilder map({&y, &dy});
  return sole_result(map, logarithmic ? map.load(dy) - unary(Opcode::exp, map.load(y)) * map.load(total)
                                      : map.load(y) * (map.load(dy) - map.load(total)));
}

}  // namespace torshq::detail
