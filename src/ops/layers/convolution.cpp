#include "ops/layers/convolution.hpp"

#include <algorithm>
#include <limits>

#include "ops/building_blocks.hpp"
#include "ops/layers/layer_ops.hpp"
#include "ops/layers/products.hpp"
#include "ops/layers/window_ops.hpp"
#include "ops/shape/views.hpp"
#include "plan/frozen_draft.hpp"
#include "plan/queue.hpp"

namespace torshq::detail {
namespace {

// The three passes of one convolution, on [n, c, h, w] values of any layout and float dtype.
struct ConvPasses {
  const Window& window;
  std::int32_t groups;

  Value forward(const Value& x, const Value& weight, const Shape& y, const Value& bias = {}) const {
    return channels_first(run(Conv::Pass::forward, pixels(x), filters(weight), by_pixel(y), bias));
  }
  Value input_gradient(const Value& dy, const Value& weight, const Shape& x) const {
    return channels_first(run(Conv::Pass::input_gradient, pixels(dy), filters(weight), by_pixel(x), {}));
  }
  Value weight_gradient(const Value& dy, const Value& x, const Shape& weight) const {
    return run(Conv::Pass::weight_gradient, pixels(dy), pixels(x), weight, {});
  }

 private:
  static Value pixels(const Value& images) { return dense_f32(images.permuted({0, 2, 3, 1})); }
  static Value filters(const Value& weight) {
    return weight.device().backend.half_weights() && !traces_for_c() ? weight : converted(weight, DType::f32);
  }
  static Shape by_pixel(const Shape& images) { return {images[0], images[2], images[3], images[1]}; }

  Value run(Conv::Pass pass, const Value& first, const Value& second, const Shape& shape, const Value& bias) const {
    if (first.numel() == 0 || second.numel() == 0) {
      MapBuilder map(first.device(), shape);
      return sole_result(map, bias.present() ? map.load(bias) : map.constant(0));
    }
    KernelTask task(first.device(), Conv{pass, window, groups, matmul_precision(), {}, graph_thread().exact});
    task.input(Conv::kFirst, first);
    task.input(Conv::kSecond, second);
    if (bias.present()) task.input(Epilogue::kBias, dense_f32(bias));
    Value result = task.output(Epilogue::kValues, shape, DType::f32);
    task.submit();
    return result;
  }
};

void check_conv_operands(const Lowering& call) {
  require_floating(call.op, "x", call.value(0));
  require_same_dtype(call.op, call.value(0), call.value(1));
  if (call.has(2)) require_same_dtype(call.op, call.value(0), call.value(2));
}

void check_conv_weight(const char* op, const Shape& x, const Shape& weight, const Window& window, std::int32_t groups) {
  if (x.rank() != 4 || weight.rank() != 4) fail(op, ": x ", x, " and the weight ", weight, " must have 4 axes each");
  if (weight[2] != window.size[0] || weight[3] != window.size[1]) {
    fail(op, ": the weight ", weight, " does not have a kernel of ", window.size[0], " by ", window.size[1]);
  }
  if (groups < 1 || weight[0] % groups != 0) {
    fail(op, ": the weight's first extent, ", weight[0], ", cannot be divided into ", groups, " groups");
  }
}

void add_bias_gradient(Derivation& step) {
  if (!step.needs(2)) return;
  add_gradient(step, 2, reshaped(summed_over(value_of(step.grad()), axis_range(0, 4) & ~2U), step.shape(2)));
}

// Fills in the attributes that both kinds of convolution have, and applies the op.
template <class Convolution>
Tensor apply_convolution(Convolution& op, int spatial_axes, Span<Tensor> operands, Size2d stride, Padding2d padding,
                         Size2d dilation) {
  const Shape shape = value_of(operands[1], op.name()).shape();
  if (shape.rank() != spatial_axes + 2)
    fail(op.name(), ": the weight ", shape, " must have ", spatial_axes + 2, " axes");
  const auto taps = [&](int axis) {
    return static_cast<int>(std::min<std::int64_t>(shape[axis], std::numeric_limits<int>::max()));
  };
  op.window = make_window({spatial_axes == 1 ? 1 : taps(2), taps(-1)}, stride, padding, dilation);
  op.far_padding[0] = padding.bottom;
  op.far_padding[1] = padding.right;
  return as_images(op.name(), operands[0], spatial_axes, [&](const Tensor& images) {
    return apply_one(op, {images, spatial_axes == 1 ? unsqueeze(operands[1], 2) : operands[1], operands[2]});
  });
}

}  // namespace

Window make_window(Size2d size, Size2d stride, Padding2d padding, Size2d dilation) {
  return {{size.height, size.width},
          {stride.height, stride.width},
          {padding.top, padding.left},
          {dilation.height, dilation.width}};
}

void show_window(Fields& show, Window& window, std::int32_t (&far_padding)[2]) {
  show("size", window.size)("stride", window.stride)("dilation", window.dilation);
  show("padding", window.padding)("far_padding", far_padding);
}

void check_window(const char* op, const Window& window, const std::int32_t (&far_padding)[2]) {
  const auto require_least = [&](const char* what, std::int32_t value, std::int32_t least) {
    if (value < least) fail(op, ": the ", what, " must be at least ", least, ", but is ", value);
  };
  for (int axis = 0; axis < 2; ++axis) {
    require_least("kernel size", window.size[axis], 1);
    require_least("stride", window.stride[axis], 1);
    require_least("dilation", window.dilation[axis], 1);
    require_least("padding", std::min(window.padding[axis], far_padding[axis]), 0);
  }
}

std::int64_t window_travel(const char* op, const Window& window, std::int32_t far_padding, const Shape& x, int axis) {
  const std::int64_t padded = x[2 + axis] + window.padding[axis] + far_padding;
  const std::int64_t span = window_span(window, axis);
  if (padded < span) {
    fail(op, ": the kernel spans ", span, ", which is more than the padded ", axis == 0 ? "height" : "width", ", ",
         padded, ", of x ", x);
  }
  return padded - span;
}

Tensor as_images(const char* op, const Tensor& x, int spatial_axes, FunctionRef<Tensor(const Tensor&)> function) {
  const Shape shape = value_of(x, op).shape();
  const bool batched = shape.rank() == spatial_axes + 2;
  if (!batched && shape.rank() != spatial_axes + 1) {
    fail(op, ": x has shape ", shape, ", but must be [batch, channels, ",
         spatial_axes == 1 ? "length" : "height, width", "], with or without the batch");
  }
  const Tensor batch = batched ? x : unsqueeze(x, 0);
  const Tensor result = spatial_axes == 1 ? squeeze(function(unsqueeze(batch, 2)), 2) : function(batch);
  return batched ? result : squeeze(result, 0);
}

Shape ConvOp::result_shape(const Shape& x, const Shape& weight, const Tensor& bias) const {
  check_conv_weight(name(), x, weight, window, groups);
  check_window(name(), window, far_padding);
  if (x[1] != weight[1] * groups) {
    fail(name(), ": x ", x, " has ", x[1], " channels, but the weight ", weight, " with groups = ", groups, " takes ",
         weight[1] * groups);
  }
  if (bias.defined() && bias.shape() != Shape{weight[0]}) {
    fail(name(), ": the bias has shape ", bias.shape(), ", but must have ", Shape{weight[0]});
  }
  Shape result = {x[0], weight[0]};
  for (int axis = 0; axis < 2; ++axis) {
    result.push_back(window_travel(name(), window, far_padding[axis], x, axis) / window.stride[axis] + 1);
  }
  check_extents(name(), result);
  return result;
}

void ConvOp::lower(Lowering& call) const {
  check_conv_operands(call);
  const Value& x = call.value(0);
  const Value& weight = call.value(1);
  const Shape shape = result_shape(x.shape(), weight.shape(), call.inputs[2]);
  call.give(converted(ConvPasses{window, groups}.forward(x, weight, shape, optional_value(call.inputs[2])), x.dtype));
}

void ConvOp::derive(Derivation& step) const {
  // First, so that it can fuse with the Map that makes the gradient.
  add_bias_gradient(step);
  const ConvPasses passes{window, groups};
  const Value dy = channels_first(channels_last(value_of(step.grad())));
  if (step.needs(1)) add_gradient(step, 1, passes.weight_gradient(dy, value_of(step.input(0)), step.shape(1)));
  if (step.needs(0)) add_gradient(step, 0, passes.input_gradient(dy, value_of(step.input(1)), step.shape(0)));
}

Shape ConvTransposeOp::result_shape(const Shape& x, const Shape& weight) const {
  check_conv_weight(name(), x, weight, window, groups);
  check_window(name(), window, far_padding);
  if (x[1] != weight[0])
    fail(name(), ": x ", x, " has ", x[1], " channels, but the weight ", weight, " takes ", weight[0]);
  Shape result = {x[0], weight[1] * groups};
  for (int axis = 0; axis < 2; ++axis) {
    const std::int32_t extra = output_padding[axis];
    if (extra < 0 || extra >= std::max(window.stride[axis], window.dilation[axis])) {
      fail(name(), ": the output padding, ", extra, ", must be at least 0, and below the stride or the dilation");
    }
    result.push_back((x[2 + axis] - 1) * window.stride[axis] + window_span(window, axis) + extra -
                     window.padding[axis] - far_padding[axis]);
    if (result[-1] < 1) fail(name(), ": the padding leaves an extent of ", result[-1], " from x ", x);
  }
  check_extents(name(), result);
  return result;
}

void ConvTransposeOp::lower(Lowering& call) const {
  check_conv_operands(call);
  const Value& x = call.value(0);
  const Shape shape = result_shape(x.shape(), call.value(1).shape());
  require_optional_shape(call, 2, "the bias", {shape[1]});
  const Value product = ConvPasses{window, groups}.input_gradient(x, call.value(1), shape);
  if (!call.has(2)) return call.give(converted(product, x.dtype));
  const Value bias = along_axis(call.value(2), 1, 4);
  MapBuilder map({&product});
  call.give(sole_result(map, map.load(product) + map.load(bias), x.dtype));
}

void ConvTransposeOp::derive(Derivation& step) const {
  add_bias_gradient(step);
  const ConvPasses passes{window, groups};
  const Value dy = channels_first(channels_last(value_of(step.grad())));
  if (step.needs(1)) add_gradient(step, 1, passes.weight_gradient(value_of(step.input(0)), dy, step.shape(1)));
  if (step.needs(0)) add_gradient(step, 0, passes.forward(dy, value_of(step.input(1)), step.shape(0)));
}

}  // namespace torshq::detail

namespace torshq {

Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias, int stride, Padding1d padding, int dilation,
              int groups) {
  detail::ConvOp op;
  op.called_as = "conv1d";
  op.groups = groups;
  return detail::apply_convolution(op, 1, {x, weight, bias}, {1, stride}, {0, padding.left, 0, padding.right},
                                   {1, dilation});
}

Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias, Size2d stride, Padding2d padding,
              Size2d dilation, int groups) {
  detail::ConvOp op;
  op.groups = groups;
  return detail::apply_convolution(op, 2, {x, weight, bias}, stride, padding, dilation);
}

Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias, int stride, Padding1d padding,
                        int output_padding, int groups, int dilation) {
  detail::ConvTransposeOp op;
  op.called_as = "conv_transpose1d";
  op.groups = groups;
  op.output_padding[1] = output_padding;
  return detail::apply_convolution(op, 1, {x, weight, bias}, {1, stride}, {0, padding.left, 0, padding.right},
                                   {1, dilation});
}

Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias, Size2d stride, Padding2d padding,
                        Size2d output_padding, int groups, Size2d dilation) {
  detail::ConvTransposeOp op;
  op.groups = groups;
  op.output_padding[0] = output_padding.height;
  op.output_padding[1] = output_padding.width;
  return detail::apply_convolution(op, 2, {x, weight, bias}, stride, padding, dilation);
}

}  // namespace torshq
