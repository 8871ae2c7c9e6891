#include "ops/shape/views.hpp"

#include <algorithm>

#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/view_ops.hpp"
#include "tensor/lowering.hpp"

namespace torshq {
namespace detail {
namespace {

const Shape& shape_for(const char* op, const Tensor& x) { return value_of(x, op).shape(); }

Tensor apply_reshape(const char* name, const Tensor& x, const Shape& shape) {
  ReshapeOp op;
  op.called_as = name;
  op.shape = shape;
  return apply_one(op, {&x, 1});
}

Tensor apply_permute(const char* name, const Tensor& x, const Shape& order) {
  PermuteOp op;
  op.called_as = name;
  op.order = order;
  return apply_one(op, {&x, 1});
}

Tensor apply_slice(const char* name, const Tensor& x, int axis, std::int64_t start, std::int64_t count,
                   std::int64_t stride) {
  SliceOp op;
  op.called_as = name;
  op.axis = axis;
  op.start = start;
  op.count = count;
  op.stride = stride;
  return apply_one(op, {&x, 1});
}

Tensors apply_split(const char* name, const Tensor& x, int axis, std::vector<std::int64_t> sizes, bool removes_axis) {
  SplitOp op;
  op.called_as = name;
  op.axis = axis;
  op.sizes = std::move(sizes);
  op.removes_axis = removes_axis;
  const Results pieces = apply_op(op, {&x, 1});
  return {pieces.begin(), pieces.end()};
}

// Fills in an extent of -1, so that the shape has as many elements as `from`.
Shape with_inferred_extent(const char* op, const Shape& from, const Shape& wanted) {
  Shape shape = wanted;
  const auto* open = std::find(wanted.begin(), wanted.end(), -1);
  const int axis = static_cast<int>(open - wanted.begin());
  if (open != wanted.end()) shape[axis] = 1;
  const bool is_valid = std::none_of(shape.begin(), shape.end(), [](std::int64_t extent) { return extent < 0; });
  if (is_valid) check_extents(op, shape);
  const bool is_ambiguous = open != wanted.end() && is_valid && shape.numel() == 0;
  if (open != wanted.end() && is_valid && !is_ambiguous) shape[axis] = from.numel() / shape.numel();
  if (!is_valid || is_ambiguous || shape.numel() != from.numel()) {
    fail(op, ": shape ", from, ", with ", from.numel(), " elements, cannot become ", wanted);
  }
  return shape;
}

std::vector<std::int64_t> even_pieces(std::int64_t extent, std::int64_t size) {
  std::vector<std::int64_t> sizes(static_cast<std::size_t>(extent / size), size);
  if (extent % size != 0 || extent == 0) sizes.push_back(extent % size);
  return sizes;
}

}  // namespace

Shape without_axis(const Shape& shape, int axis) {
  return joined(sub_shape(shape, 0, axis), sub_shape(shape, axis + 1, shape.rank()));
}

Shape with_unit_axis(const Shape& shape, int axis) {
  return joined(joined(sub_shape(shape, 0, axis), {1}), sub_shape(shape, axis, shape.rank()));
}

void ReshapeOp::lower(Lowering& call) const { call.give(reshaped(call.value(0), shape)); }
void ReshapeOp::derive(Derivation& step) const { step.add(0, apply_reshape("reshape", step.grad(), step.shape(0))); }

void PermuteOp::derive(Derivation& step) const {
  step.add(0, apply_permute("permute", step.grad(), inverse_order(order)));
}

void ExpandOp::lower(Lowering& call) const {
  call.give(call.value(0).viewed(call.value(0).layout.broadcast_to(shape)));
}

void ContiguousOp::lower(Lowering& call) const { call.give(copied(call.value(0))); }

void SliceOp::lower(Lowering& call) const {
  call.give(call.value(0).viewed(call.value(0).layout.narrowed(axis, start, count, stride)));
}

// Only the window is touched, in place within a plan, so that a loop over time steps stays linear.
void SliceOp::derive(Derivation& step) const {
  const Tensor& grad = step.grad();
  const Tensor sum = step.take_sum(0);
  step.add(0, sum.defined()
                  ? slice_update(sum, apply_one(*this, {sum}) + grad, axis, start, stride)
                  : slice_update(full(step.shape(0), 0, grad.dtype(), grad.device()), grad, axis, start, stride));
}

void SplitOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  std::int64_t start = 0;
  for (const std::int64_t size : sizes) {
    Layout piece = x.layout.narrowed(axis, start, size);
    if (removes_axis) piece = {without_axis(piece.shape, axis), without_axis(piece.strides, axis), piece.offset};
    call.give(x.viewed(piece));
    start += size;
  }
}

void SplitOp::derive(Derivation& step) const {
  Tensors pieces;
  for (std::size_t piece = 0; piece < sizes.size(); ++piece) pieces.push_back(step.grad(piece));
  step.add(0, removes_axis ? stack(pieces, axis) : concat(pieces, axis));
}

}  // namespace detail

Tensor reshape(const Tensor& x, const Shape& shape) {
  return detail::apply_reshape("reshape", x,
                               detail::with_inferred_extent("reshape", detail::shape_for("reshape", x), shape));
}

Tensor flatten(const Tensor& x, int from_axis, int to_axis) {
  const Shape shape = detail::shape_for("flatten", x).empty() ? Shape{1} : x.shape();
  const int first = detail::checked_axis("flatten", from_axis, shape);
  const int last = detail::checked_axis("flatten", to_axis, shape);
  if (first > last) detail::fail("flatten: axis ", from_axis, " comes after axis ", to_axis, " in shape ", shape);
  Shape flat = detail::sub_shape(shape, 0, first);
  flat.push_back(detail::sub_shape(shape, first, last + 1).numel());
  return detail::apply_reshape("flatten", x, detail::joined(flat, detail::sub_shape(shape, last + 1, shape.rank())));
}

Tensor unflatten(const Tensor& x, int axis, const Shape& extents) {
  const Shape& shape = detail::shape_for("unflatten", x);
  const int at = detail::checked_axis("unflatten", axis, shape);
  const Shape front =
      detail::joined(detail::sub_shape(shape, 0, at), detail::with_inferred_extent("unflatten", {shape[at]}, extents));
  return detail::apply_reshape("unflatten", x, detail::joined(front, detail::sub_shape(shape, at + 1, shape.rank())));
}

Tensor squeeze(const Tensor& x) {
  Shape kept;
  for (const std::int64_t extent : detail::shape_for("squeeze", x)) {
    if (extent != 1) kept.push_back(extent);
  }
  return detail::apply_reshape("squeeze", x, kept);
}

Tensor squeeze(const Tensor& x, int axis) {
  const Shape& shape = detail::shape_for("squeeze", x);
  const int at = detail::checked_axis("squeeze", axis, shape);
  return detail::apply_reshape("squeeze", x, shape[at] == 1 ? detail::without_axis(shape, at) : shape);
}

Tensor unsqueeze(const Tensor& x, int axis) {
  const Shape& shape = detail::shape_for("unsqueeze", x);
  if (axis < -shape.rank() - 1 || axis > shape.rank() || shape.rank() == Shape::kMaxRank) {
    detail::fail("unsqueeze: shape ", shape, " cannot take a new axis ", axis);
  }
  return detail::apply_reshape("unsqueeze", x,
                               detail::with_unit_axis(shape, axis < 0 ? axis + shape.rank() + 1 : axis));
}

Tensor transpose(const Tensor& x, int axis_a, int axis_b) {
  const Shape& shape = detail::shape_for("transpose", x);
  Shape order;
  for (int axis = 0; axis < shape.rank(); ++axis) order.push_back(axis);
  const int first = detail::checked_axis("transpose", axis_a, shape);
  const int second = detail::checked_axis("transpose", axis_b, shape);
  std::swap(order[first], order[second]);
  return detail::apply_permute("transpose", x, order);
}

Tensor permute(const Tensor& x, const Axes& order) {
  const Shape& shape = detail::shape_for("permute", x);
  if (order.list().size() != shape.size())
    detail::fail("permute: shape ", shape, " needs ", shape.size(), " axes, not ", order.list().size());
  Shape from_front;
  for (const int axis : order.list()) {
    const int at = detail::checked_axis("permute", axis, shape);
    if (std::count(from_front.begin(), from_front.end(), at) > 0)
      detail::fail("permute: axis ", at, " of shape ", shape, " is named twice");
    from_front.push_back(at);
  }
  return detail::apply_permute("permute", x, from_front);
}

Tensor expand(const Tensor& x, const Shape& shape) {
  const Shape& from = detail::shape_for("expand", x);
  detail::ExpandOp op;
  op.called_as = "expand";
  op.shape = shape;
  bool fits = from.rank() <= shape.rank();
  for (int axis = -from.rank(); fits && axis < 0; ++axis) {
    if (shape[axis] == -1) op.shape[axis] = from[axis];
    fits = from[axis] == 1 || from[axis] == op.shape[axis];
  }
  if (!fits) detail::fail("expand: shape ", from, " does not broadcast to ", shape);
  detail::check_extents("expand", op.shape);
  return apply_one(op, {x});
}

Tensor contiguous(const Tensor& x) {
  detail::ContiguousOp op;
  op.called_as = "contiguous";
  return apply_one(op, {x});
}

Tensor slice(const Tensor& x, int axis, std::int64_t start, std::int64_t end, std::int64_t step) {
  const Shape& shape = detail::shape_for("slice", x);
  const int at = detail::checked_axis("slice", axis, shape);
  if (step < 1) detail::fail("slice: the step must be positive, but is ", step);
  const auto clamped = [&](std::int64_t place) {
    return std::clamp<std::int64_t>(place < 0 ? place + shape[at] : place, 0, shape[at]);
  };
  const std::int64_t span = clamped(end) - clamped(start);
  return detail::apply_slice("slice", x, at, clamped(start), span > 0 ? (span - 1) / step + 1 : 0, step);
}

Tensor narrow(const Tensor& x, int axis, std::int64_t start, std::int64_t length) {
  const Shape& shape = detail::shape_for("narrow", x);
  const int at = detail::checked_axis("narrow", axis, shape);
  const std::int64_t first = start < 0 ? start + shape[at] : start;
  if (first < 0 || length < 0 || length > shape[at] - first) {
    detail::fail("narrow: ", length, " elements from ", start, " do not fit in axis ", axis, " of shape ", shape);
  }
  return detail::apply_slice("narrow", x, at, first, length, 1);
}

Tensor select(const Tensor& x, int axis, std::int64_t index) {
  const Shape& shape = detail::shape_for("select", x);
  const int at = detail::checked_axis("select", axis, shape);
  if (index < -shape[at] || index >= shape[at])
    detail::fail("select: index ", index, " is out of range for axis ", axis, " of shape ", shape);
  const Tensor one = detail::apply_slice("select", x, at, index < 0 ? index + shape[at] : index, 1, 1);
  return detail::apply_reshape("select", one, detail::without_axis(shape, at));
}

Tensors split(const Tensor& x, std::int64_t size, int axis) {
  const int at = detail::checked_axis("split", axis, detail::shape_for("split", x));
  if (size < 1) detail::fail("split: the size must be positive, but is ", size);
  return detail::apply_split("split", x, at, detail::even_pieces(x.size(at), size), false);
}

Tensors split_with_sizes(const Tensor& x, const std::vector<std::int64_t>& sizes, int axis) {
  const int at = detail::checked_axis("split_with_sizes", axis, detail::shape_for("split_with_sizes", x));
  std::int64_t left = x.size(at);
  std::string listed;
  for (const std::int64_t size : sizes) left = size < 0 || size > left ? -1 : left - size;
  if (left == 0) return detail::apply_split("split_with_sizes", x, at, sizes, false);
  for (const std::int64_t size : sizes) listed += detail::text(listed.empty() ? "" : ", ", size);
  detail::fail("split_with_sizes: the sizes [", listed, "] do not make up axis ", axis, " of shape ", x.shape());
}

Tensors chunk(const Tensor& x, std::int64_t chunks, int axis) {
  const int at = detail::checked_axis("chunk", axis, detail::shape_for("chunk", x));
  if (chunks < 1) detail::fail("chunk: the number of chunks must be positive, but is ", chunks);
  const std::int64_t extent = x.size(at);
  return detail::apply_split("chunk", x, at,
                             extent == 0 ? std::vector<std::int64_t>(static_cast<std::size_t>(chunks))
                                         : detail::even_pieces(extent, (extent - 1) / chunks + 1),
                             false);
}

Tensors unbind(const Tensor& x, int axis) {
  const int at = detail::checked_axis("unbind", axis, detail::shape_for("unbind", x));
  return detail::apply_split("unbind", x, at, std::vector<std::int64_t>(static_cast<std::size_t>(x.size(at)), 1), true);
}

Tensor repeat(const Tensor& x, const Shape& repeats) {
  const Shape& shape = detail::shape_for("repeat", x);
  detail::check_extents("repeat", repeats);
  if (repeats.rank() < shape.rank()) detail::fail("repeat: shape ", shape, " has more axes than the repeats ", repeats);
  Shape padded = shape;
  while (padded.rank() < repeats.rank()) padded = detail::with_unit_axis(padded, 0);
  Tensor result = detail::apply_reshape("repeat", x, padded);
  for (int axis = 0; axis < repeats.rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    const std::int64_t before = detail::sub_shape(padded, 0, axis).numel();
    const std::int64_t rest = detail::sub_shape(padded, axis, padded.rank()).numel();
    result = expand(detail::apply_reshape("repeat", result, {before, 1, rest}), {before, repeats[axis], rest});
    padded[axis] *= repeats[axis];
    result = detail::apply_reshape("repeat", result, padded);
  }
  return result;
}

}  // namespace torshq
