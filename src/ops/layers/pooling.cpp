#include "ops/layers/pooling.hpp"

#include <cmath>

#include "ops/building_blocks.hpp"
#include "ops/layers/window_ops.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

// Dilated taps can step over a small image altogether.
bool every_window_is_occupied(const Window& window, int axis, std::int64_t extent, std::int64_t windows) {
  const std::int64_t step = window.dilation[axis];
  // Unless the taps can straddle x, the first window and the last speak for all.
  const std::int64_t skip = extent >= step ? std::max<std::int64_t>(windows - 1, 1) : 1;
  for (std::int64_t index = 0; index < windows; index += skip) {
    const std::int64_t start = index * window.stride[axis] - window.padding[axis];
    const std::int64_t first_tap = start < 0 ? (step - 1 - start) / step : 0;
    if (first_tap >= window.size[axis] || start + first_tap * step >= extent) return false;
  }
  return true;
}

std::int64_t pooled_extent(const PoolOp& op, const Shape& x, int axis) {
  const Window& window = op.pooling.window;
  const std::int64_t stride = window.stride[axis];
  const std::int64_t travel = window_travel(op.name(), window, op.far_padding[axis], x, axis);
  std::int64_t extent = travel / stride + 1;
  // The last, partial window must begin before the far padding does.
  if (op.ceil_mode && travel % stride != 0 && extent * stride < x[2 + axis] + window.padding[axis]) ++extent;
  if (!every_window_is_occupied(window, axis, x[2 + axis], extent)) {
    fail(op.name(), ": with padding ", window.padding[axis], " and ", op.far_padding[axis], ", a kernel of ",
         window.size[axis], " at dilation ", window.dilation[axis], " has a window that covers nothing of x ", x);
  }
  return extent;
}

PoolOp sliding_pool(const char* name, Pooling::Kind kind, Size2d kernel, Size2d stride, Padding2d padding,
                    Size2d dilation, bool ceil_mode) {
  PoolOp op;
  op.called_as = name;
  op.pooling.kind = kind;
  const Size2d steps(stride.height == 0 ? kernel.height : stride.height,
                     stride.width == 0 ? kernel.width : stride.width);
  op.pooling.window = make_window(kernel, steps, padding, dilation);
  op.far_padding[0] = padding.bottom;
  op.far_padding[1] = padding.right;
  op.ceil_mode = ceil_mode;
  return op;
}

Tensor apply_pool(const PoolOp& op, const Tensor& x, int spatial_axes) {
  return as_images(op.name(), x, spatial_axes, [&](const Tensor& images) { return apply_one(op, {images}); });
}

Tensor average_pool(PoolOp op, const Tensor& x, int spatial_axes, bool counts_padding) {
  op.pooling.counts_padding = counts_padding;
  const std::int32_t* near_padding = op.pooling.window.padding;
  if (!counts_padding || (near_padding[0] == op.far_padding[0] && near_padding[1] == op.far_padding[1])) {
    return apply_pool(op, x, spatial_axes);
  }
  // The kernel counts the same padding at both ends, so uneven padding is made real.
  return as_images(op.name(), x, spatial_axes, [&](const Tensor& images) {
    const Shape shape = op.result_shape({1, 1, images.size(2), images.size(3)});
    PoolOp bare = op;
    for (int axis = 0; axis < 2; ++axis) bare.pooling.window.padding[axis] = bare.far_padding[axis] = 0;
    const Tensor padded = pad(images, {near_padding[1], op.far_padding[1], near_padding[0], op.far_padding[0]});
    const Tensor pooled = apply_one(bare, {padded});
    const bool fits = pooled.size(2) == shape[2] && pooled.size(3) == shape[3];
    return fits ? pooled : narrow(narrow(pooled, 2, 0, shape[2]), 3, 0, shape[3]);
  });
}

Tensor adaptive_pool(const char* name, const Tensor& x, int spatial_axes, Size2d size) {
  PoolOp op;
  op.called_as = name;
  op.pooling.kind = Pooling::Kind::average;
  op.pooling.adaptive = true;
  op.adaptive_size[0] = size.height;
  op.adaptive_size[1] = size.width;
  return apply_pool(op, x, spatial_axes);
}

// Where each element along one resized axis comes from. Nearest has `below` alone.
struct ResizeSources {
  Value below, above, share_of_above;
};

ResizeSources resize_sources(const InterpolateOp& op, DeviceState& device, const Shape& x, const Shape& y, int axis) {
  const std::int64_t last = x[axis] - 1;
  float step = static_cast<float>(x[axis]) / static_cast<float>(y[axis]);
  if (!op.scale_factors.empty()) step = static_cast<float>(1 / op.scale_factors[static_cast<std::size_t>(axis - 2)]);
  if (op.align_corners) step = y[axis] > 1 ? static_cast<float>(last) / static_cast<float>(y[axis] - 1) : 0;

  MapBuilder map(device, {y[axis]});
  const bool blends = op.mode == Interpolation::bilinear;
  const bool from_centres = op.mode != Interpolation::nearest && !op.align_corners;
  Expr source = (cast(map.position(), DType::f32) + (from_centres ? 0.5 : 0.0)) * step;
  if (blends && from_centres) source = binary(Opcode::max, source - 0.5, map.constant(0));
  const Expr limit = map.constant(last, DType::i64);
  const Expr below = binary(Opcode::min, cast(source, DType::i64), limit);
  ResizeSources sources;
  sources.below = map.store(below);
  if (blends) {
    sources.above = map.store(binary(Opcode::min, below + 1, limit));
    sources.share_of_above = along_axis(map.store(clip(source - cast(below, DType::f32), 0, 1)), axis, x.rank());
  }
  map.submit();
  return sources;
}

Value resized(const Value& x, int axis, const ResizeSources& sources) {
  Value below = taken(x, axis, sources.below);
  if (!sources.above.present()) return below;
  const Value above = taken(x, axis, sources.above);
  MapBuilder map({&below});
  const Expr share = map.load(sources.share_of_above);
  return sole_result(map, map.load(below) * (1 - share) + map.load(above) * share);
}

Value resize_gradient(const Value& dy, int axis, const ResizeSources& sources, std::int64_t extent) {
  if (!sources.above.present()) return put_back(dy, axis, sources.below, extent);
  MapBuilder parts({&dy});
  const Expr whole = parts.load(dy);
  const Expr share = parts.load(sources.share_of_above);
  const Value lower_part = parts.store(whole * (1 - share));
  const Value upper_part = parts.store(whole * share);
  parts.submit();
  const Value below = put_back(lower_part, axis, sources.below, extent);
  const Value above = put_back(upper_part, axis, sources.above, extent);
  MapBuilder map({&below});
  return sole_result(map, map.load(below) + map.load(above));
}

}  // namespace

Shape PoolOp::result_shape(const Shape& x) const {
  if (x.rank() != 4) fail(name(), ": x has shape ", x, ", but must have 4 axes");
  if (x[2] == 0 || x[3] == 0) fail(name(), ": x ", x, " has nothing to pool");
  if (pooling.adaptive && pooling.kind == Pooling::Kind::max) fail(name(), ": only an average can be adaptive");
  check_window(name(), pooling.window, far_padding);
  Shape result = {x[0], x[1]};
  for (int axis = 0; axis < 2; ++axis) {
    result.push_back(pooling.adaptive ? adaptive_size[axis] : pooled_extent(*this, x, axis));
  }
  check_extents(name(), result);
  return result;
}

void PoolOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  const bool is_max = pooling.kind == Pooling::Kind::max;
  const DType working = is_max && x.dtype == DType::u8 ? DType::u8 : DType::f32;
  if (working == DType::f32) require_floating(call.op, "x", x);
  const Shape shape = result_shape(x.shape());
  const Shape by_pixel = {shape[0], shape[2], shape[3], shape[1]};

  KernelTask task(x.device(), pooling);
  task.input(0, channels_last(converted(x, working)));
  const Value y = task.output(0, by_pixel, working);
  Value places;
  if (is_max && call.differentiated) {
    const bool fits_a_byte = std::int64_t{pooling.window.size[0]} * pooling.window.size[1] <= 256;
    places = task.output(1, by_pixel, fits_a_byte ? DType::u8 : DType::i32);
  }
  task.submit();
  call.give(converted(channels_first(y), x.dtype));
  if (places.present()) call.keep(places);
}

void PoolOp::derive(Derivation& step) const {
  const Value& dy = value_of(step.grad());
  const Shape& shape = step.shape(0);
  if (dy.numel() == 0) return add_gradient(step, 0, filled_with(dy.device(), shape, 0));
  const bool is_max = pooling.kind == Pooling::Kind::max;
  Pooling backward = pooling;
  backward.kind = is_max ? Pooling::Kind::max_gradient : Pooling::Kind::average_gradient;
  KernelTask task(dy.device(), backward);
  task.input(0, dense_f32(dy.permuted({0, 2, 3, 1})));
  if (is_max) task.input(1, value_of(step.field(0)));
  const Value dx = task.output(0, {shape[0], shape[2], shape[3], shape[1]}, DType::f32);
  task.submit();
  add_gradient(step, 0, channels_first(dx));
}

Shape InterpolateOp::result_shape(const Shape& x) const {
  const std::size_t given = scale_factors.empty() ? size.size() : scale_factors.size();
  if (x.rank() < 3 || given + 2 != x.size()) {
    fail(name(), ": x ", x, " needs a size or a factor for each axis after its channels, but got ", given);
  }
  if (align_corners && mode != Interpolation::bilinear) fail(name(), ": align_corners is only for bilinear mode");
  Shape result = joined({x[0], x[1]}, scale_factors.empty() ? size : Shape());
  for (const double factor : scale_factors) {
    const double extent = std::floor(static_cast<double>(x[result.rank()]) * factor);
    if (!(extent >= 1 && extent < 0x1p59)) fail(name(), ": cannot scale x ", x, " by ", factor);
    result.push_back(static_cast<std::int64_t>(extent));
  }
  for (int axis = 2; axis < x.rank(); ++axis) {
    if (x[axis] < 1 || result[axis] < 1) fail(name(), ": cannot resize x ", x, " to ", result);
  }
  check_extents(name(), result);
  return result;
}

void InterpolateOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  if (mode == Interpolation::bilinear) require_floating(call.op, "x", x);
  const Shape shape = result_shape(x.shape());
  Value y = x;
  for (int axis = x.rank() - 1; axis >= 2; --axis) {
    if (shape[axis] != x.shape()[axis]) y = resized(y, axis, resize_sources(*this, x.device(), x.shape(), shape, axis));
  }
  call.give(converted(y, x.dtype));
}

void InterpolateOp::derive(Derivation& step) const {
  const Value& dy = value_of(step.grad());
  const Shape& shape = step.shape(0);
  Value dx = dy;
  for (int axis = 2; axis < shape.rank(); ++axis) {
    if (shape[axis] == dy.shape()[axis]) continue;
    dx = resize_gradient(dx, axis, resize_sources(*this, dy.device(), shape, dy.shape(), axis), shape[axis]);
  }
  add_gradient(step, 0, dx);
}

}  // namespace torshq::detail

namespace torshq {

Tensor max_pool1d(const Tensor& x, int kernel, int stride, Padding1d padding, int dilation, bool ceil_mode) {
  return detail::apply_pool(detail::sliding_pool("max_pool1d", detail::Pooling::Kind::max, {1, kernel}, {1, stride},
                                                 {0, padding.left, 0, padding.right}, {1, dilation}, ceil_mode),
                            x, 1);
}

Tensor max_pool2d(const Tensor& x, Size2d kernel, Size2d stride, Padding2d padding, Size2d dilation, bool ceil_mode) {
  return detail::apply_pool(
      detail::sliding_pool("max_pool2d", detail::Pooling::Kind::max, kernel, stride, padding, dilation, ceil_mode), x,
      2);
}

Tensor avg_pool1d(const Tensor& x, int kernel, int stride, Padding1d padding, bool ceil_mode, bool count_include_pad) {
  return detail::average_pool(detail::sliding_pool("avg_pool1d", detail::Pooling::Kind::average, {1, kernel},
                                                   {1, stride}, {0, padding.left, 0, padding.right}, 1, ceil_mode),
                              x, 1, count_include_pad);
}

Tensor avg_pool2d(const Tensor& x, Size2d kernel, Size2d stride, Padding2d padding, bool ceil_mode,
                  bool count_include_pad) {
  return detail::average_pool(
      detail::sliding_pool("avg_pool2d", detail::Pooling::Kind::average, kernel, stride, padding, 1, ceil_mode), x, 2,
      count_include_pad);
}

Tensor adaptive_avg_pool1d(const Tensor& x, int output_size) {
  return detail::adaptive_pool("adaptive_avg_pool1d", x, 1, {1, output_size});
}

Tensor adaptive_avg_pool2d(const Tensor& x, Size2d output_size) {
  return detail::adaptive_pool("adaptive_avg_pool2d", x, 2, output_size);
}

Tensor interpolate(const Tensor& x, const Shape& size, Interpolation mode, bool align_corners) {
  detail::InterpolateOp op;
  op.size = size;
  op.mode = mode;
  op.align_corners = align_corners;
  return detail::apply_one(op, {x});
}

Tensor interpolate_by(const Tensor& x, const std::vector<double>& scale_factors, Interpolation mode,
                      bool align_corners) {
  detail::InterpolateOp op;
  op.scale_factors = scale_factors;
  const std::size_t rank = detail::value_of(x, op.name()).shape().size();
  if (scale_factors.size() == 1 && rank > 3) op.scale_factors.assign(rank - 2, scale_factors[0]);
  op.mode = mode;
  op.align_corners = align_corners;
  return detail::apply_one(op, {x});
}

}  // namespace torshq
