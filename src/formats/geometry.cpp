#include "formats/geometry.hpp"

#include <algorithm>

#include "ops/layers/window_ops.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

// The leading axes of a matmul's weight.
Shape stack_of(const LayerGeometry& geometry) {
  const int rank = geometry.weight_shape.rank();
  return geometry.is_matmul() && rank > 2 ? sub_shape(geometry.weight_shape, 0, rank - 2) : Shape();
}

bool holds_transposed_weight(const LayerGeometry& geometry) {
  return geometry.kind == LayerKind::matmul && geometry.weight_shape.rank() > 1;
}

Tensor in_shape(const Tensor& x, const Shape& shape) { return x.shape() == shape ? x : reshape(x, shape); }

Tensor combine_columns(const LayerGeometry& geometry, const Tensor& matrix, const Tensor& factors,
                       Tensor (*combine)(const TensorOrScalar&, const TensorOrScalar&)) {
  const std::int64_t groups = geometry.groups();
  const std::int64_t channels = geometry.depth() / geometry.taps();
  const Tensor spread = reshape(matrix, {groups, geometry.rows() / groups * geometry.taps(), channels});
  return reshape(combine(spread, reshape(factors, {groups, 1, channels})), matrix.shape());
}

ConvTransposeOp transposed_op_of(const LayerGeometry& geometry) {
  ConvTransposeOp op;
  op.window = geometry.conv.window;
  op.groups = geometry.conv.groups;
  std::copy_n(geometry.conv.far_padding, 2, op.far_padding);
  std::copy_n(geometry.output_padding, 2, op.output_padding);
  return op;
}

}  // namespace

const char* layer_kind_name(LayerKind kind) {
  constexpr const char* kNames[] = {"linear", "matmul", "matmul_left", "convolution", "embedding", "conv_transpose"};
  return kNames[static_cast<std::size_t>(kind)];
}

bool LayerGeometry::is_valid() const {
  const Shape& shape = weight_shape;
  if (shape.empty() || shape.numel() == 0) return false;
  if (!slides()) return is_matmul() || shape.rank() == 2;
  return shape.rank() == 4 && conv.groups > 0 && shape[0] % conv.groups == 0;
}

std::int64_t LayerGeometry::depth() const {
  if (kind == LayerKind::convolution) return weight_shape[1] * taps();
  if (kind == LayerKind::conv_transpose) return weight_shape[0] / conv.groups * taps();
  return weight_shape[holds_transposed_weight(*this) ? -2 : -1];
}

std::int64_t LayerGeometry::rows() const { return weight_shape.numel() / depth(); }
std::int64_t LayerGeometry::taps() const { return slides() ? weight_shape[2] * weight_shape[3] : 1; }
std::int64_t LayerGeometry::groups() const { return slides() ? conv.groups : stack_of(*this).numel(); }

Tensor LayerGeometry::to_matrix(const Tensor& weight) const {
  if (kind == LayerKind::convolution) return reshape(permute(weight, {0, 2, 3, 1}), {rows(), depth()});
  if (kind == LayerKind::conv_transpose) {
    const Tensor by_group = reshape(weight, {groups(), -1, weight_shape[1], taps()});
    return reshape(permute(flip(by_group, 3), {0, 2, 3, 1}), {rows(), depth()});
  }
  return in_shape(holds_transposed_weight(*this) ? transpose(weight, -1, -2) : weight, {rows(), depth()});
}

Tensor LayerGeometry::from_matrix(const Tensor& matrix) const {
  const Shape& shape = weight_shape;
  if (kind == LayerKind::convolution) {
    return permute(reshape(matrix, {shape[0], shape[2], shape[3], shape[1]}), {0, 3, 1, 2});
  }
  if (kind == LayerKind::conv_transpose) {
    return reshape(permute(flip(reshape(matrix, {groups(), shape[1], taps(), -1}), 2), {0, 3, 1, 2}), shape);
  }
  if (!holds_transposed_weight(*this)) return in_shape(matrix, shape);
  return transpose(in_shape(matrix, joined(stack_of(*this), {shape[-1], shape[-2]})), -1, -2);
}

Shape LayerGeometry::over_input(int input_rank) const {
  if (slides()) return {input_channels(), 1, 1};
  const Shape stack = stack_of(*this);
  if (kind == LayerKind::matmul_left && input_rank > 1) return joined(stack, {depth(), 1});
  return stack.empty() ? Shape{depth()} : joined(stack, {1, depth()});
}

Shape LayerGeometry::over_result(int input_rank) const {
  if (slides()) return {rows(), 1, 1};
  if (weight_shape.rank() == 1) return {};
  const Shape stack = stack_of(*this);
  const std::int64_t channels = rows() / groups();
  if (input_rank == 1) return joined(stack, {channels});
  if (kind == LayerKind::matmul_left) return joined(stack, {channels, 1});
  return stack.empty() ? Shape{channels} : joined(stack, {1, channels});
}

AxisMask LayerGeometry::dynamic_axes(int input_rank) const {
  if (slides()) return 0b1110U;
  const auto axis_from_end = [&](int place) {
    return place <= input_rank ? 1U << static_cast<unsigned>(input_rank - place) : 0U;
  };
  AxisMask axes = axis_from_end(kind == LayerKind::matmul_left && input_rank > 1 ? 2 : 1);
  for (int place = 3; is_matmul() && place <= weight_shape.rank(); ++place) {
    if (weight_shape[-place] > 1) axes |= axis_from_end(place);
  }
  return axes;
}

Shape LayerGeometry::result_shape(const Shape& x, const Tensor& bias) const {
  if (kind == LayerKind::convolution) return conv.result_shape(x, weight_shape, bias);
  if (kind == LayerKind::linear) return LinearOp::result_shape(x, weight_shape, bias);
  if (bias.defined() && bias.shape() != Shape{rows()}) {
    fail(layer_kind_name(kind), ": the bias has shape ", bias.shape(), ", but the weight ", weight_shape, " has ",
         rows(), " channels");
  }
  if (kind == LayerKind::conv_transpose) return transposed_op_of(*this).result_shape(x, weight_shape);
  return kind == LayerKind::matmul ? MatmulOp::result_shape(x, weight_shape) : MatmulOp::result_shape(weight_shape, x);
}

Tensor LayerGeometry::apply(const Tensor& x, const Tensor& weight, const Tensor& bias) const {
  if (kind == LayerKind::convolution) return apply(conv, x, weight, bias);
  if (kind == LayerKind::conv_transpose) return apply(transposed_op_of(*this), x, weight, bias);
  return is_matmul() ? apply(MatmulOp(), x, weight, bias) : apply(LinearOp(), x, weight, bias);
}

Tensor LayerGeometry::apply(const Op& op, const Tensor& x, const Tensor& weight, const Tensor& bias) const {
  if (kind == LayerKind::embedding) return apply_one(op, {x, weight});
  const Tensor added = bias.defined() && bias.dtype() != x.dtype() ? bias.to(x.dtype()) : bias;
  if (!is_matmul()) return apply_one(op, {x, weight, added});
  const Tensor product = kind == LayerKind::matmul ? apply_one(op, {x, weight}) : apply_one(op, {weight, x});
  return added.defined() ? product + reshape(added, over_result(x.rank())) : product;
}

bool LayerGeometry::has_window_of(const Op& op) const {
  if (!slides()) return true;
  const LayerGeometry other = with_window_of(op);
  const Window &ours = conv.window, &theirs = other.conv.window;
  const auto same = [](const std::int32_t* a, const std::int32_t* b) { return a[0] == b[0] && a[1] == b[1]; };
  return same(ours.size, theirs.size) && same(ours.stride, theirs.stride) && same(ours.padding, theirs.padding) &&
         same(ours.dilation, theirs.dilation) && same(conv.far_padding, other.conv.far_padding) &&
         same(output_padding, other.output_padding);
}

LayerGeometry LayerGeometry::with_window_of(const Op& op) const {
  LayerGeometry result = *this;
  if (const ConvOp* plain = op.as<ConvOp>()) result.conv = *plain;
  if (const ConvTransposeOp* transposed = op.as<ConvTransposeOp>()) {
    result.conv.window = transposed->window;
    result.conv.groups = transposed->groups;
    std::copy_n(transposed->far_padding, 2, result.conv.far_padding);
    std::copy_n(transposed->output_padding, 2, result.output_padding);
  }
  return result;
}

LayerGeometry LayerGeometry::as_convolution() const {
  LayerGeometry plain{LayerKind::convolution, {rows(), depth() / taps(), weight_shape[2], weight_shape[3]}};
  plain.conv.groups = conv.groups;
  std::copy_n(conv.window.size, 2, plain.conv.window.size);
  std::copy_n(conv.window.dilation, 2, plain.conv.window.dilation);
  return plain;
}

// The op's own padding is then to be cut from the result.
Tensor LayerGeometry::spread_input(const Tensor& x) const {
  const std::int64_t down = conv.window.stride[0] - 1, across = conv.window.stride[1] - 1;
  const Tensor pixels = pad(unsqueeze(unsqueeze(x, 4), 3), {0, across, 0, 0, 0, down});
  const std::int64_t top = window_span(conv.window, 0) - 1, left = window_span(conv.window, 1) - 1;
  return pad(flatten(flatten(pixels, 4, 5), 2, 3),
             {left, left - across + output_padding[1], top, top - down + output_padding[0]});
}

Tensor LayerGeometry::columns_times(const Tensor& matrix, const Tensor& factors) const {
  return combine_columns(*this, matrix, factors, mul);
}

Tensor LayerGeometry::columns_over(const Tensor& matrix, const Tensor& factors) const {
  return combine_columns(*this, matrix, factors, div);
}

InputRowsView::InputRowsView(const LayerGeometry& geometry, const Value& x) : values_(x), sample_axes_(x.rank() - 1) {
  const bool left = geometry.kind == LayerKind::matmul_left && x.rank() > 1;
  if (!left && geometry.groups() == 1) return;

  channels_ = geometry.rows() / geometry.groups();
  const Value matrices = x.rank() == 1 ? reshaped(x, {1, x.numel()}) : x;
  const Shape stack = stack_of(geometry);
  const Shape batch = broadcast_shapes("matmul", sub_shape(matrices.shape(), 0, matrices.rank() - 2), stack);
  Shape stacked;
  for (int axis = 0; axis < batch.rank(); ++axis) {
    const int from_end = axis - batch.rank();
    (-from_end <= stack.rank() && stack[from_end] > 1 ? stacked : order_).push_back(axis);
  }
  order_.push_back(batch.rank() + (left ? 1 : 0));
  sample_axes_ = order_.rank();
  order_ = joined(order_, joined(stacked, {batch.rank() + (left ? 0 : 1)}));
  const Shape spread = joined(batch, sub_shape(matrices.shape(), matrices.rank() - 2, matrices.rank()));
  values_ = matrices.viewed(matrices.layout.broadcast_to(spread).permuted(order_));
}

Value InputRowsView::result(const Value& product, const Shape& result_shape) const {
  if (order_.empty()) return product.viewed(Layout::dense(result_shape));
  Shape shape = values_.shape();
  shape[-1] = channels_;
  return reshaped(product.viewed(Layout::dense(shape).permuted(inverse_order(order_))), result_shape);
}

}  // namespace torshq::detail
