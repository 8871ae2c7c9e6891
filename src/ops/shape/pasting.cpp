// Ops that assemble a tensor from pieces.
#include <algorithm>

#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/view_ops.hpp"
#include "ops/shape/views.hpp"
#include "tensor/hooks.hpp"
#include "tensor/lowering.hpp"

namespace torshq {
namespace detail {
namespace {

bool match_beside_axis(const Shape& a, const Shape& b, int axis) {
  return a.rank() == b.rank() && without_axis(a, axis) == without_axis(b, axis);
}

std::optional<IntegerBounds> bounds_of_all(Span<Tensor> pieces) {
  IntegerBounds all{INT64_MAX, INT64_MIN};
  for (const Tensor& piece : pieces) {
    const std::optional<IntegerBounds>& bounds = value_of(piece).buffer->bounds;
    if (!bounds) return std::nullopt;
    all = {std::min(all.lo, bounds->lo), std::max(all.hi, bounds->hi)};
  }
  return all;
}

}  // namespace

void ConcatOp::lower(Lowering& call) const {
  const Value& first = call.value(0);
  if (checked_axis(call.op, axis, first.shape()) != axis) fail(call.op, ": the axis must count from the front");
  Shape shape = first.shape();
  DType dtype = first.dtype;
  for (std::size_t piece = 1; piece < call.inputs.size(); ++piece) {
    const Value& next = call.value(piece);
    if (!match_beside_axis(first.shape(), next.shape(), axis)) {
      fail("concat: shapes ", first.shape(), " and ", next.shape(), " differ elsewhere than in axis ", axis);
    }
    shape[axis] += next.shape()[axis];
    check_extents("concat", shape);
    dtype = promoted(dtype, next.dtype);
  }

  // The result lies in memory as the first piece does.
  const Shape order = first.layout.memory_order();
  const Layout in_memory = Layout::dense(Layout::dense(shape).permuted(order).shape);
  const Layout whole = in_memory.permuted(inverse_order(order));
  KernelTask task(first.device(), Paste{});
  std::vector<Layout>& windows = std::get_if<Paste>(&task.kernel)->windows;
  std::int64_t start = 0;
  for (std::size_t piece = 0; piece < call.inputs.size(); ++piece) {
    const Value& next = call.value(piece);
    if (next.numel() == 0 && &next.device() == &first.device()) continue;
    task.input(Paste::kPieces + windows.size(), converted(next, dtype).permuted(order));
    windows.push_back(whole.narrowed(axis, start, next.shape()[axis]).permuted(order));
    start += next.shape()[axis];
  }
  Value result = task.output(0, in_memory.shape, dtype).viewed(whole);
  result.buffer->bounds = bounds_of_all(call.inputs);
  task.submit();
  call.give(std::move(result));
}

void ConcatOp::derive(Derivation& step) const {
  std::int64_t start = 0;
  for (std::size_t piece = 0; piece < step.input_count(); ++piece) {
    const std::int64_t extent = step.shape(piece)[axis];
    if (step.needs(piece)) step.add(piece, narrow(step.grad(), axis, start, extent));
    start += extent;
  }
}

void SliceUpdateOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  const Value& update = call.value(1);
  require_same_dtype(call.op, x, update);
  if (checked_axis(call.op, axis, x.shape()) != axis) fail(call.op, ": the axis must count from the front");
  if (stride < 1) fail("slice_update: the step must be positive, but is ", stride);
  const std::int64_t room = x.shape()[axis] - std::max<std::int64_t>(start, 0);
  if (!match_beside_axis(x.shape(), update.shape(), axis) || start < 0 ||
      update.shape()[axis] > (room > 0 ? (room - 1) / stride + 1 : room)) {
    fail("slice_update: an update of shape ", update.shape(), " does not fit at ", start, " in axis ", axis,
         " of shape ", x.shape());
  }
  const Layout whole = Layout::dense(x.shape());
  const Paste paste{{whole.narrowed(axis, start, update.shape()[axis], stride)},
                    call.has(2) ? whole.strides[axis] : 0,
                    call.has(2) ? room - update.shape()[axis] : 0};
  KernelTask task(x.device(), paste);
  if (call.has(2)) {
    const Value& offset = call.value(2);
    if (offset.numel() != 1) fail("slice_update: the offset must be one element, but has shape ", offset.shape());
    require_indices(call.op, "the offset", offset, 0, paste.last_offset);
    task.input(Paste::kOffset, offset);
  }
  task.input(Paste::kBase, dense(x));
  task.input(Paste::kPieces, update);
  Value result = task.output(0, x.shape(), x.dtype);
  result.buffer->replaces = x.buffer.get();
  result.buffer->bounds = bounds_of_all({call.inputs.data(), 2});
  task.submit();
  call.give(std::move(result));
}

void SliceUpdateOp::derive(Derivation& step) const {
  const Tensor& grad = step.grad();
  const Tensor& offset = step.input(2);
  const std::int64_t count = step.shape(1)[axis];
  if (step.needs(0)) step.add(0, apply_one(*this, {grad, full(step.shape(1), 0, grad.dtype(), grad.device()), offset}));
  if (!step.needs(1)) return;
  step.add(1, offset.defined() ? index_select(grad, axis, arange(count, grad.device()) + reshape(offset, {}))
                               : narrow(slice(grad, axis, start, grad.size(axis), stride), axis, 0, count));
}

}  // namespace detail

Tensor concat(const Tensors& pieces, int axis) {
  if (pieces.empty()) detail::fail("concat: there are no tensors");
  detail::ConcatOp op;
  op.axis = detail::checked_axis("concat", axis, detail::value_of(pieces[0], "concat").shape());
  return apply_one(op, pieces);
}

Tensor stack(const Tensors& pieces, int axis) {
  if (pieces.empty()) detail::fail("stack: there are no tensors");
  const Shape shape = detail::value_of(pieces[0], "stack").shape();
  if (axis < -shape.rank() - 1 || axis > shape.rank())
    detail::fail("stack: shape ", shape, " cannot take a new axis ", axis);
  Tensors raised;
  for (const Tensor& piece : pieces) {
    if (detail::value_of(piece, "stack").shape() != shape)
      detail::fail("stack: shapes ", shape, " and ", piece.shape(), " differ");
    raised.push_back(unsqueeze(piece, axis));
  }
  return concat(raised, axis);
}

Tensor slice_update(const Tensor& x, const Tensor& update, int axis, std::int64_t start, std::int64_t step) {
  detail::SliceUpdateOp op;
  op.axis = detail::checked_axis("slice_update", axis, detail::value_of(x, "slice_update").shape());
  op.start = start < 0 && start >= -x.size(axis) ? start + x.size(axis) : start;
  op.stride = step;
  return apply_one(op, {x, update, Tensor()});
}

Tensor slice_update(const Tensor& x, const Tensor& update, int axis, const Tensor& offset) {
  if (!offset.defined()) detail::fail("slice_update: the offset is undefined");
  detail::SliceUpdateOp op;
  op.axis = detail::checked_axis("slice_update", axis, detail::value_of(x, "slice_update").shape());
  return apply_one(op, {x, update, offset});
}

}  // namespace torshq
