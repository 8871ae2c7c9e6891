#include "ops/shape/views.hpp"

#include <algorithm>

#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/view_ops.hpp"
#include "tensor/hooks.hpp"
#include "tensor/lowering.hpp"

namespace torshq {
namespace detail {
namespace {

int axis_for(const char* op, const Tensor& x, int axis) { return checked_axis(op, axis, peek_shape(x, op)); }

// Of an op that may have come from a file.
std::int64_t extent_along(const char* op, const Shape& shape, int axis) {
  if (checked_axis(op, axis, shape) != axis) fail(op, ": the axis ", axis, " must count from the front");
  return shape[axis];
}

Tensor apply_reshape(const char* name, const Tensor& x, int first, int last, const Shape& shape) {
  ReshapeOp op;
  op.called_as = name;
  op.first = first;
  op.last = last;
  op.shape = shape;
  return apply_one(op, {&x, 1});
}

Tensor apply_permute(const char* name, const Tensor& x, const Shape& order) {
  PermuteOp op;
  op.called_as = name;
  op.order = order;
  return apply_one(op, {&x, 1});
}

Tensor apply_slice(const char* name, const Tensor& x, int axis, SliceOp::Extent extent, std::int64_t start,
                   std::int64_t end, std::int64_t stride = 1) {
  SliceOp op;
  op.called_as = name;
  op.axis = axis_for(name, x, axis);
  op.extent = extent;
  op.start = start;
  op.end = end;
  op.stride = stride;
  return apply_one(op, {&x, 1});
}

Tensors apply_split(const char* name, const Tensor& x, int axis, SplitOp::By by, std::vector<std::int64_t> sizes) {
  SplitOp op;
  op.called_as = name;
  op.axis = axis_for(name, x, axis);
  op.by = by;
  op.sizes = std::move(sizes);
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

}  // namespace

Shape without_axis(const Shape& shape, int axis) {
  return joined(sub_shape(shape, 0, axis), sub_shape(shape, axis + 1, shape.rank()));
}

void ReshapeOp::lower(Lowering& call) const {
  const Shape& from = call.value(0).shape();
  if (first < 0 || first > last || last > from.rank())
    fail(call.op, ": shape ", from, " has no axes ", first, " to ", last);
  const Shape middle = with_inferred_extent(call.op, sub_shape(from, first, last), shape);
  call.give(
      reshaped(call.value(0), joined(joined(sub_shape(from, 0, first), middle), sub_shape(from, last, from.rank()))));
}

void ReshapeOp::derive(Derivation& step) const { step.add(0, reshape(step.grad(), step.shape(0))); }

void PermuteOp::lower(Lowering& call) const {
  const Shape& shape = call.value(0).shape();
  if (order.size() != shape.size())
    fail(call.op, ": shape ", shape, " needs ", shape.size(), " axes, not ", order.size());
  for (const std::int64_t axis : order) {
    if (axis < 0 || axis >= shape.rank()) fail(call.op, ": shape ", shape, " has no axis ", axis);
    if (std::count(order.begin(), order.end(), axis) > 1)
      fail(call.op, ": axis ", axis, " of shape ", shape, " is named twice");
  }
  call.give(call.value(0).permuted(order));
}

void PermuteOp::derive(Derivation& step) const {
  step.add(0, apply_permute("permute", step.grad(), inverse_order(order)));
}

void ExpandOp::lower(Lowering& call) const {
  const Shape& from = call.value(0).shape();
  Shape to = shape;
  bool fits = from.rank() <= to.rank();
  for (int axis = -from.rank(); fits && axis < 0; ++axis) {
    if (to[axis] == -1) to[axis] = from[axis];
    fits = from[axis] == 1 || from[axis] == to[axis];
  }
  if (!fits) fail(call.op, ": shape ", from, " does not broadcast to ", shape);
  check_extents(call.op, to);
  call.give(call.value(0).viewed(call.value(0).layout.broadcast_to(to)));
}

void ContiguousOp::lower(Lowering& call) const { call.give(copied(call.value(0))); }

SliceOp::Kept SliceOp::kept_of(const Shape& x) const {
  const std::int64_t size = extent_along(name(), x, axis);
  const auto from_front = [&](std::int64_t place) { return place < 0 ? place + size : place; };
  if (stride < 1 || (stride > 1 && extent != Extent::until))
    fail(name(), ": the step must be positive, but is ", stride);
  if (extent == Extent::until) {
    const std::int64_t first = std::clamp<std::int64_t>(from_front(start), 0, size);
    const std::int64_t span = std::clamp<std::int64_t>(from_front(end), 0, size) - first;
    return {first, span > 0 ? (span - 1) / stride + 1 : 0};
  }
  const Kept kept{from_front(start), extent == Extent::one ? 1 : end};
  if (kept.first >= 0 && kept.count >= 0 && kept.count <= size - kept.first) return kept;
  if (extent == Extent::one) fail(name(), ": index ", start, " is out of range for axis ", axis, " of shape ", x);
  fail(name(), ": ", end, " elements from ", start, " do not fit in axis ", axis, " of shape ", x);
}

void SliceOp::lower(Lowering& call) const {
  const Kept kept = kept_of(call.value(0).shape());
  call.give(call.value(0).viewed(call.value(0).layout.narrowed(axis, kept.first, kept.count, stride)));
}

// Only the window is touched, in place within a plan, so that a loop over time steps stays linear.
void SliceOp::derive(Derivation& step) const {
  const Tensor& grad = step.grad();
  const Tensor sum = step.take_sum(0);
  const std::int64_t first = kept_of(step.shape(0)).first;
  step.add(0, sum.defined()
                  ? slice_update(sum, apply_one(*this, {sum}) + grad, axis, first, stride)
                  : slice_update(full(step.shape(0), 0, grad.dtype(), grad.device()), grad, axis, first, stride));
}

std::vector<std::int64_t> SplitOp::sizes_in(const Shape& x) const {
  const std::int64_t extent = extent_along(name(), x, axis);
  if (by == By::sizes) {
    std::int64_t left = extent;
    for (const std::int64_t size : sizes) left = size < 0 || size > left ? -1 : left - size;
    if (left == 0) return sizes;
    std::string listed;
    for (const std::int64_t size : sizes) listed += text(listed.empty() ? "" : ", ", size);
    fail(name(), ": the sizes [", listed, "] do not make up axis ", axis, " of shape ", x);
  }
  const std::int64_t given = by == By::ones ? 1 : sizes.empty() ? 0 : sizes[0];
  if (given < 1)
    fail(name(), by == By::size ? ": the size" : ": the number of chunks", " must be positive, but is ", given);
  if (by == By::parts && extent % given != 0)
    fail(name(), ": axis ", axis, " of shape ", x, " has no ", given, " equal parts");
  const bool counts_pieces = by == By::chunks || by == By::parts;
  if (extent == 0) return std::vector<std::int64_t>(static_cast<std::size_t>(counts_pieces ? given : by == By::size));
  const std::int64_t size = counts_pieces ? (extent - 1) / given + 1 : given;
  std::vector<std::int64_t> pieces(static_cast<std::size_t>(extent / size), size);
  if (extent % size != 0) pieces.push_back(extent % size);
  return pieces;
}

void SplitOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  std::int64_t start = 0;
  for (const std::int64_t size : sizes_in(x.shape())) {
    Layout piece = x.layout.narrowed(axis, start, size);
    if (by == By::ones) piece = {without_axis(piece.shape, axis), without_axis(piece.strides, axis), piece.offset};
    call.give(x.viewed(piece));
    start += size;
  }
}

void SplitOp::derive(Derivation& step) const {
  Tensors pieces;
  for (std::size_t piece = 0; piece < step.result_count(); ++piece) pieces.push_back(step.grad(piece));
  step.add(0, by == By::ones ? stack(pieces, axis) : concat(pieces, axis));
}

Tensors equal_parts(const char* name, const Tensor& x, std::int64_t parts, int axis) {
  return apply_split(name, x, axis, SplitOp::By::parts, {parts});
}

Tensor unflatten_like(const Tensor& x, const Tensor& like, int axes) {
  return apply_reshape("unflatten", x, 0, 1, carried_extents("shape", like, 0, axes));
}

}  // namespace detail

Tensor reshape(const Tensor& x, const Shape& shape) {
  return detail::apply_reshape("reshape", x, 0, detail::peek_shape(x, "reshape").rank(), shape);
}

Tensor flatten(const Tensor& x, int from_axis, int to_axis) {
  const Shape& given = detail::peek_shape(x, "flatten");
  const Shape shape = given.empty() ? Shape{1} : given;
  const int first = detail::checked_axis("flatten", from_axis, shape);
  const int last = detail::checked_axis("flatten", to_axis, shape);
  if (first > last) detail::fail("flatten: axis ", from_axis, " comes after axis ", to_axis, " in shape ", shape);
  return detail::apply_reshape("flatten", x, first, std::min(last + 1, given.rank()), {-1});
}

Tensor unflatten(const Tensor& x, int axis, const Shape& extents) {
  const int at = detail::axis_for("unflatten", x, axis);
  return detail::apply_reshape("unflatten", x, at, at + 1, extents);
}

Tensor squeeze(const Tensor& x) {
  Tensor kept = detail::apply_reshape("squeeze", x, 0, 0, {});
  for (int axis = x.rank(); axis-- > 0;) kept = squeeze(kept, axis);
  return kept;
}

// The op checks an axis that goes. One that stays has been read, since another extent would change the rank.
Tensor squeeze(const Tensor& x, int axis) {
  const int at = detail::axis_for("squeeze", x, axis);
  const bool goes = detail::peek_shape(x)[at] == 1 || x.size(at) == 1;
  return detail::apply_reshape("squeeze", x, at, goes ? at + 1 : at, {});
}

Tensor unsqueeze(const Tensor& x, int axis) {
  const Shape& shape = detail::peek_shape(x, "unsqueeze");
  if (axis < -shape.rank() - 1 || axis > shape.rank() || shape.rank() == Shape::kMaxRank) {
    detail::fail("unsqueeze: shape ", shape, " cannot take a new axis ", axis);
  }
  const int at = axis < 0 ? axis + shape.rank() + 1 : axis;
  return detail::apply_reshape("unsqueeze", x, at, at, {1});
}

Tensor transpose(const Tensor& x, int axis_a, int axis_b) {
  const int first = detail::axis_for("transpose", x, axis_a);
  const int second = detail::axis_for("transpose", x, axis_b);
  Shape order;
  for (int axis = 0; axis < x.rank(); ++axis) order.push_back(axis);
  std::swap(order[first], order[second]);
  return detail::apply_permute("transpose", x, order);
}

Tensor permute(const Tensor& x, const Axes& order) {
  const Shape& shape = detail::peek_shape(x, "permute");
  if (order.list().size() != shape.size())
    detail::fail("permute: shape ", shape, " needs ", shape.size(), " axes, not ", order.list().size());
  Shape from_front;
  for (const int axis : order.list()) from_front.push_back(detail::checked_axis("permute", axis, shape));
  return detail::apply_permute("permute", x, from_front);
}

Tensor expand(const Tensor& x, const Shape& shape) {
  detail::ExpandOp op;
  op.called_as = "expand";
  op.shape = shape;
  return apply_one(op, {x});
}

Tensor contiguous(const Tensor& x) {
  detail::ContiguousOp op;
  op.called_as = "contiguous";
  return apply_one(op, {x});
}

Tensor slice(const Tensor& x, int axis, std::int64_t start, std::int64_t end, std::int64_t step) {
  return detail::apply_slice("slice", x, axis, detail::SliceOp::Extent::until, start, end, step);
}

Tensor narrow(const Tensor& x, int axis, std::int64_t start, std::int64_t length) {
  return detail::apply_slice("narrow", x, axis, detail::SliceOp::Extent::exact, start, length);
}

Tensor select(const Tensor& x, int axis, std::int64_t index) {
  const int at = detail::axis_for("select", x, axis);
  const Tensor one = detail::apply_slice("select", x, axis, detail::SliceOp::Extent::one, index, 0);
  return detail::apply_reshape("select", one, at, at + 1, {});
}

Tensors split(const Tensor& x, std::int64_t size, int axis) {
  return detail::apply_split("split", x, axis, detail::SplitOp::By::size, {size});
}

Tensors split_with_sizes(const Tensor& x, const std::vector<std::int64_t>& sizes, int axis) {
  return detail::apply_split("split_with_sizes", x, axis, detail::SplitOp::By::sizes, sizes);
}

Tensors chunk(const Tensor& x, std::int64_t chunks, int axis) {
  return detail::apply_split("chunk", x, axis, detail::SplitOp::By::chunks, {chunks});
}

Tensors unbind(const Tensor& x, int axis) {
  return detail::apply_split("unbind", x, axis, detail::SplitOp::By::ones, {});
}

Tensor repeat(const Tensor& x, const Shape& repeats) {
  const Shape& shape = detail::peek_shape(x, "repeat");
  detail::check_extents("repeat", repeats);
  if (repeats.rank() < shape.rank()) detail::fail("repeat: shape ", shape, " has more axes than the repeats ", repeats);
  Tensor result = detail::apply_reshape("repeat", x, 0, 0, std::vector<std::int64_t>(repeats.size() - shape.size(), 1));
  for (int axis = 0; axis < repeats.rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    if (repeats.rank() == Shape::kMaxRank) {  // there is no room for another axis
      result = repeats[axis] == 0 ? slice(result, axis, 0, 0)
                                  : concat(Tensors(static_cast<std::size_t>(repeats[axis]), result), axis);
      continue;
    }
    Shape copies = std::vector<std::int64_t>(repeats.size() + 1, -1);
    copies[axis] = repeats[axis];
    result = flatten(expand(unsqueeze(result, axis), copies), axis, axis + 1);
  }
  return result;
}

}  // namespace torshq
