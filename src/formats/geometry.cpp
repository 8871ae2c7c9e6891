#include "formats/geometry.hpp"

#include <algorithm>

#include "ops/pointwise/pointwise.hpp"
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

}  // namespace

const char* layer_kind_name(LayerKind kind) {
  constexpr const char* kNames[] = {"linear", "matmul", "matmul_left", "convolution", "embedding"};
  return kNames[static_cast<std::size_t>(kind)];
}

bool LayerGeometry::is_valid() const {
  const Shape& shape = weight_shape;
  if (shape.empty() || shape.numel() == 0) return false;
  if (kind != LayerKind::convolution) return is_matmul() || shape.rank() == 2;
  return shape.rank() == 4 && conv.groups > 0 && shape[0] % conv.groups == 0;
}

std::int64_t LayerGeometry::depth() const {
  if (kind == LayerKind::convolution) return weight_shape[1] * taps();
  return weight_shape[holds_transposed_weight(*this) ? -2 : -1];
}

std::int64_t LayerGeometry::rows() const { return weight_shape.numel() / depth(); }
std::int64_t LayerGeometry::taps() const {
  return kind == LayerKind::convolution ? weight_shape[2] * weight_shape[3] : 1;
}
std::int64_t LayerGeometry::groups() const {
  return kind == LayerKind::convolution ? conv.groups : stack_of(*this).numel();
}

Tensor LayerGeometry::to_matrix(const Tensor& weight) const {
  if (kind == LayerKind::convolution) return reshape(permute(weight, {0, 2, 3, 1}), {rows(), depth()});
  return in_shape(holds_transposed_weight(*this) ? transpose(weight, -1, -2) : weight, {rows(), depth()});
}

Tensor LayerGeometry::from_matrix(const Tensor& matrix) const {
  const Shape& shape = weight_shape;
  if (kind == LayerKind::convolution) {
    return permute(reshape(matrix, {shape[0], shape[2], shape[3], shape[1]}), {0, 3, 1, 2});
  }
  if (!holds_transposed_weight(*this)) return in_shape(matrix, shape);
  return transpose(in_shape(matrix, joined(stack_of(*this), {shape[-1], shape[-2]})), -1, -2);
}

Shape LayerGeometry::over_input(int input_rank) const {
  if (kind == LayerKind::convolution) return {input_channels(), 1, 1};
  const Shape stack = stack_of(*this);
  if (kind == LayerKind::matmul_left && input_rank > 1) return joined(stack, {depth(), 1});
  return stack.empty() ? Shape{depth()} : joined(stack, {1, depth()});
}

Shape LayerGeometry::over_result(int input_rank) const {
  if (kind == LayerKind::convolution) return {rows(), 1, 1};
  if (weight_shape.rank() == 1) return {};
  const Shape stack = stack_of(*this);
  const std::int64_t channels = rows() / groups();
  if (input_rank == 1) return joined(stack, {channels});
  if (kind == LayerKind::matmul_left) return joined(stack, {channels, 1});
  return stack.empty() ? Shape{channels} : joined(stack, {1, channels});
}

AxisMask LayerGeometry::dynamic_axes(int input_rank) const {
  if (kind == LayerKind::convolution) return 0b1110U;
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
    fail("matmul: the bias has shape ", bias.shape(), ", but the weight ", weight_shape, " has ", rows(), " channels");
  }
  return kind == LayerKind::matmul ? MatmulOp::result_shape(x, weight_shape) : MatmulOp::result_shape(weight_shape, x);
}

Tensor LayerGeometry::apply(const Tensor& x, const Tensor& weight, const Tensor& bias) const {
  if (kind == LayerKind::convolution) return apply(conv, x, weight, bias);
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
  const ConvOp* other = kind == LayerKind::convolution ? op.as<ConvOp>() : nullptr;
  if (other == nullptr) return true;
  const auto same = [](const std::int32_t* a, const std::int32_t* b) { return a[0] == b[0] && a[1] == b[1]; };
  return same(conv.window.size, other->window.size) && same(conv.window.stride, other->window.stride) &&
         same(conv.window.padding, other->window.padding) && same(conv.window.dilation, other->window.dilation) &&
         same(conv.far_padding, other->far_padding);
}

LayerGeometry LayerGeometry::with_window_of(const Op& op) const {
  const ConvOp* other = op.as<ConvOp>();
  return {kind, weight_shape, other != nullptr ? *other : conv};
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
