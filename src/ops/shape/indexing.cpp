#include "ops/shape/indexing.hpp"

#include <algorithm>

#include "ops/building_blocks.hpp"
#include "ops/layers/layer_ops.hpp"
#include "ops/shape/indexing_ops.hpp"

namespace torshq::detail {
namespace {

Value range_of(const Value& x, int axis, std::int64_t start, std::int64_t count) {
  return x.viewed(x.layout.narrowed(axis, start, count));
}

// The part of x that begins at its first element and has this shape.
Value corner_of(const Value& x, const Shape& shape) { return x.viewed({shape, x.layout.strides, x.layout.offset}); }

Value split_at_axis(const Value& x, int axis) {
  const Shape& shape = x.shape();
  return reshaped(x, {sub_shape(shape, 0, axis).numel(), shape[axis], sub_shape(shape, axis + 1, x.rank()).numel()});
}

Shape with_extent(Shape shape, int axis, std::int64_t extent) {
  shape[axis] = extent;
  return shape;
}

Shape zeros_like_shape(Shape shape) {
  for (int axis = 0; axis < shape.rank(); ++axis) shape[axis] = 0;
  return shape;
}

// Builds a tensor from blocks, with its axes in the memory order of a model. Without a filler they must cover it.
class Mosaic {
 public:
  Mosaic(const Value& model, const Shape& shape)
      : model_(model),
        order_(model.layout.memory_order()),
        whole_(Layout::dense(Layout::dense(shape).permuted(order_).shape)) {}

  void place(const Value& block, const Shape& start) {
    if (block.numel() == 0) return;
    Layout window = whole_.permuted(inverse_order(order_));
    for (int axis = 0; axis < block.rank(); ++axis) window = window.narrowed(axis, start[axis], block.shape()[axis]);
    paste_.windows.push_back(window.permuted(order_));
    blocks_.push_back(block.permuted(order_));
  }

  Value finish(const Scalar* filler = nullptr) const {
    Value result;
    if (filler != nullptr || blocks_.empty()) {
      result = filled_with(model_.device(), whole_.shape, filler != nullptr ? *filler : Scalar(0), model_.dtype);
    }
    if (!blocks_.empty()) {
      KernelTask task(model_.device(), paste_);
      if (result.present()) task.input(Paste::kBase, result);
      for (std::size_t index = 0; index < blocks_.size(); ++index) task.input(Paste::kPieces + index, blocks_[index]);
      result = task.output(0, whole_.shape, model_.dtype);
      task.submit();
    }
    return result.permuted(inverse_order(order_));
  }

 private:
  const Value& model_;
  Shape order_;
  Layout whole_;
  Paste paste_;
  SmallVector<Value, 2> blocks_;
};

// x, beginning at `start` within this shape, and the filler around it.
Value surrounded(const Value& x, const Shape& shape, const Shape& start, Scalar filler) {
  if (x.shape() == shape) return x;
  Mosaic mosaic(x, shape);
  mosaic.place(x, start);
  return mosaic.finish(&filler);
}

Value grown_to(const Value& x, const Shape& shape) { return surrounded(x, shape, zeros_like_shape(shape), 0); }

Value end_to_end(const Value& model, const Value& first, const Value& second, int axis) {
  const Shape origin = zeros_like_shape(model.shape());
  Mosaic mosaic(model, model.shape());
  mosaic.place(first, origin);
  mosaic.place(second, with_extent(origin, axis, first.shape()[axis]));
  return mosaic.finish();
}

// Returns the axis as a position from the front.
int check_element_indices(const char* op, const Value& x, int given_axis, const Value& indices) {
  const int axis = checked_axis(op, given_axis, x.shape());
  bool fits = indices.rank() == x.rank();
  for (int other = 0; fits && other < x.rank(); ++other)
    fits = other == axis || indices.shape()[other] <= x.shape()[other];
  if (!fits) {
    fail(op, ": the indices ", indices.shape(), " must have as many axes as x ", x.shape(),
         ", and be no larger except along axis ", axis);
  }
  require_indices(op, "the indices", indices, 0, x.shape()[axis] - 1);
  return axis;
}

Value gather_along(const Value& x, int axis, const Value& indices) {
  const Value source = corner_of(x, with_extent(indices.shape(), axis, x.shape()[axis]));
  return reshaped(gathered(split_at_axis(source, axis), split_at_axis(indices, axis)), indices.shape());
}

Value scatter_along(const Value& source, int axis, const Value& indices, const Shape& shape) {
  const Value sums = scattered(split_at_axis(source, axis), split_at_axis(indices, axis), shape[axis]);
  return grown_to(reshaped(sums, with_extent(indices.shape(), axis, shape[axis])), shape);
}

Value select_slices(const char* op, const Value& x, int axis, const Value& indices) {
  require_indices(op, "the indices", indices, 0, x.shape()[axis] - 1);
  if (x.rank() - 1 + indices.rank() > Shape::kMaxRank) {
    fail(op, ": x ", x.shape(), " and the indices ", indices.shape(), " give more than ", Shape::kMaxRank, " axes");
  }
  const Shape shape =
      joined(joined(sub_shape(x.shape(), 0, axis), indices.shape()), sub_shape(x.shape(), axis + 1, x.rank()));
  return reshaped(taken(x, axis, reshaped(indices, {indices.numel()})), shape);
}

Value add_slices(const Value& gradient, int axis, const Value& indices, const Shape& shape) {
  const Value slices = reshaped(gradient, with_extent(shape, axis, indices.numel()));
  return put_back(slices, axis, reshaped(indices, {indices.numel()}), shape[axis]);
}

// Padding as a cut and then a growth.
struct PadPlan {
  PadPlan(const PadOp& op, const Shape& x) : cut_start(zeros_like_shape(x)), cut(x), start(cut_start), result(x) {
    if (op.amounts.size() % 2 != 0 || op.amounts.size() > 2 * x.size()) {
      fail("pad: x ", x, " takes a pair of amounts for each of its last axes, but got ", op.amounts.size(), " amounts");
    }
    for (std::size_t pair = 0; pair < op.amounts.size() / 2; ++pair) {
      plan_axis(op.mode, x, x.rank() - 1 - static_cast<int>(pair), op.amounts[2 * pair], op.amounts[2 * pair + 1]);
    }
    check_extents("pad", result);
  }

  Shape cut_start, cut, start, result;

 private:
  void plan_axis(PadMode mode, const Shape& x, int axis, std::int64_t before, std::int64_t after) {
    constexpr std::int64_t kLargest = std::int64_t{1} << 59;
    const auto refuse = [&](const char* cause) {
      fail("pad: cannot pad axis ", axis, " of x ", x, " by ", before, " and ", after, ": ", cause);
    };
    const std::int64_t most = std::max(before, after);
    if (most > kLargest) refuse("that is too many elements");
    if (std::min(before, after) < -x[axis]) refuse("that cuts more than there is");
    cut_start[axis] = std::max<std::int64_t>(-before, 0);
    cut[axis] -= cut_start[axis] + std::max<std::int64_t>(-after, 0);
    if (cut[axis] < 0) refuse("that cuts more than there is");
    start[axis] = std::max<std::int64_t>(before, 0);
    result[axis] += before + after;
    if (most <= 0) return;
    if (mode == PadMode::reflect && most >= cut[axis]) refuse("a reflection must be shorter than the axis");
    if (mode == PadMode::circular && most > cut[axis]) refuse("it can wrap around only once");
    if (mode == PadMode::replicate && cut[axis] == 0) refuse("there is nothing to replicate");
  }
};

Value block_of(Value x, const Shape& start, const Shape& shape) {
  for (int axis = 0; axis < x.rank(); ++axis) x = range_of(x, axis, start[axis], shape[axis]);
  return x;
}

// For each position along a padded axis, the one that it copies.
Value padding_sources(PadMode mode, DeviceState& device, const PadPlan& plan, int axis) {
  MapBuilder map(device, {plan.result[axis]});
  const Expr place = map.position() - plan.start[axis];
  const Expr extent = constant_like(place, plan.cut[axis]);
  const Expr last = extent - 1;
  const Expr source = mode == PadMode::reflect ? last - unary(Opcode::abs, last - unary(Opcode::abs, place))
                      : mode == PadMode::circular
                          ? binary(Opcode::fmod, place + extent, extent)
                          : binary(Opcode::min, binary(Opcode::max, place, constant_like(place, 0)), last);
  return sole_result(map, source, DType::i64);
}

Value rolled(const Value& x, int axis, std::int64_t shift, bool backwards) {
  const std::int64_t extent = x.shape()[axis];
  if (x.numel() == 0 || shift % extent == 0) return x;
  const std::int64_t wrapping = ((backwards ? -(shift % extent) : shift % extent) + extent) % extent;
  Value result =
      end_to_end(x, range_of(x, axis, extent - wrapping, wrapping), range_of(x, axis, 0, extent - wrapping), axis);
  result.buffer->bounds = x.buffer->bounds;
  return result;
}

// Each pass doubles the range that an element has summed, so rounding errors grow only with the logarithm.
Value running_sums(const Value& x, int axis, bool backwards) {
  Value sums = converted(x, is_floating(x.dtype) ? DType::f32 : DType::i64);
  const std::int64_t extent = x.shape()[axis];
  for (std::int64_t reach = 1; reach < extent; reach *= 2) {
    const Value earlier = range_of(sums, axis, 0, extent - reach);
    const Value later = range_of(sums, axis, reach, extent - reach);
    MapBuilder map({&later});
    const Value added = sole_result(map, map.load(earlier) + map.load(later), sums.dtype);
    sums = backwards ? end_to_end(sums, added, range_of(sums, axis, extent - reach, reach), axis)
                     : end_to_end(sums, range_of(sums, axis, 0, reach), added, axis);
  }
  return sums;
}

template <class AxisOp>
Tensor apply_along(int axis, Span<Tensor> inputs) {
  AxisOp op;
  op.axis = axis;
  return apply_one(op, inputs);
}

Tensor apply_triangle(const Tensor& x, bool upper, std::int64_t diagonal) {
  TriangleOp op;
  op.upper = upper;
  op.diagonal = diagonal;
  return apply_one(op, {x});
}

}  // namespace

void GatherOp::lower(Lowering& call) const {
  call.give(
      gather_along(call.value(0), check_element_indices(call.op, call.value(0), axis, call.value(1)), call.value(1)));
}

void GatherOp::derive(Derivation& step) const {
  const int along = checked_axis(name(), axis, step.shape(0));
  add_gradient(step, 0, scatter_along(value_of(step.grad()), along, value_of(step.input(1)), step.shape(0)));
}

void IndexSelectOp::lower(Lowering& call) const {
  call.give(select_slices(call.op, call.value(0), checked_axis(call.op, axis, call.value(0).shape()), call.value(1)));
}

void IndexSelectOp::derive(Derivation& step) const {
  const int along = checked_axis(name(), axis, step.shape(0));
  add_gradient(step, 0, add_slices(value_of(step.grad()), along, value_of(step.input(1)), step.shape(0)));
}

void EmbeddingOp::lower(Lowering& call) const {
  const Value& weight = call.value(1);
  if (weight.rank() != 2) fail(call.op, ": the weight has shape ", weight.shape(), ", but must be [rows, width]");
  if (padding_index < -1 || padding_index >= weight.shape()[0]) {
    fail(call.op, ": the padding index ", padding_index, " is not a row of the weight ", weight.shape());
  }
  call.give(select_slices(call.op, weight, 0, call.value(0)));
}

void EmbeddingOp::derive(Derivation& step) const {
  const Value& indices = value_of(step.input(0));
  Value dy = value_of(step.grad());
  if (padding_index >= 0) {
    MapBuilder map({&dy});
    const Expr row = map.load(reshaped(indices, joined(indices.shape(), {1})));
    dy = sole_result(map, choose(row == padding_index, map.constant(0), load_real(map, dy)));
  }
  add_gradient(step, 1, add_slices(dy, 0, indices, step.shape(1)));
}

void ScatterAddOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  const Value& indices = call.value(1);
  const Value& source = call.value(2);
  require_floating(call.op, "x", x);
  require_same_dtype(call.op, x, source);
  const int along = check_element_indices(call.op, x, axis, indices);
  bool fits = source.rank() == indices.rank();
  for (int each = 0; fits && each < x.rank(); ++each) fits = indices.shape()[each] <= source.shape()[each];
  if (!fits) fail(call.op, ": the source ", source.shape(), " does not cover the indices ", indices.shape());
  const Value sums = scatter_along(corner_of(source, indices.shape()), along, indices, x.shape());
  MapBuilder map({&x});
  call.give(sole_result(map, map.load(x) + map.load(sums), x.dtype));
}

void ScatterAddOp::derive(Derivation& step) const {
  if (step.needs(0)) step.add(0, step.grad());
  if (!step.needs(2)) return;
  const int along = checked_axis(name(), axis, step.shape(0));
  add_gradient(step, 2, grown_to(gather_along(value_of(step.grad()), along, value_of(step.input(1))), step.shape(2)));
}

void OneHotOp::lower(Lowering& call) const {
  const Value& indices = call.value(0);
  if (classes < 1) fail(call.op, ": there must be at least one class, but there are ", classes);
  check_extents(call.op, joined(indices.shape(), {classes}));
  require_indices(call.op, "the indices", indices, 0, classes - 1);
  const Value column = reshaped(indices, joined(indices.shape(), {1}));
  const Value row = counting(indices.device(), classes);
  MapBuilder map(indices.device(), joined(indices.shape(), {classes}));
  call.give(sole_result(map, map.load(column) == map.load(row), dtype));
}

void PadOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  const PadPlan plan(*this, x.shape());
  Value y = block_of(x, plan.cut_start, plan.cut);
  if (mode == PadMode::constant) {
    y = surrounded(y, plan.result, plan.start, value);
    const std::optional<IntegerBounds>& bounds = x.buffer->bounds;
    if (bounds && value.is_integer() && x.dtype == DType::i64 && y.buffer != x.buffer) {
      y.buffer->bounds = IntegerBounds{std::min(bounds->lo, value.integer()), std::max(bounds->hi, value.integer())};
    }
    return call.give(y);
  }
  for (int axis = x.rank() - 1; axis >= 0; --axis) {
    if (plan.result[axis] != plan.cut[axis]) y = taken(y, axis, padding_sources(mode, x.device(), plan, axis));
  }
  call.give(y);
}

void PadOp::derive(Derivation& step) const {
  const PadPlan plan(*this, step.shape(0));
  Value dx = value_of(step.grad());
  if (mode == PadMode::constant) dx = block_of(dx, plan.start, plan.cut);
  for (int axis = 0; axis < dx.rank(); ++axis) {
    if (dx.shape()[axis] == plan.cut[axis]) continue;
    dx = put_back(dx, axis, padding_sources(mode, dx.device(), plan, axis), plan.cut[axis]);
  }
  add_gradient(step, 0, surrounded(dx, step.shape(0), plan.cut_start, 0));
}

void FlipOp::lower(Lowering& call) const {
  Value y = call.value(0);
  AxisMask flipped = 0;
  for (const std::int64_t given : axes) {
    const int axis = checked_axis(call.op, static_cast<int>(given), y.shape());
    if ((flipped >> axis & 1U) != 0) fail(call.op, ": axis ", axis, " is named twice");
    flipped |= 1U << axis;
    MapBuilder map(y.device(), {y.shape()[axis]});
    y = taken(y, axis, sole_result(map, y.shape()[axis] - 1 - map.position(), DType::i64));
  }
  call.give(y);
}

void FlipOp::derive(Derivation& step) const { step.add(0, apply_one(*this, {step.grad()})); }

void RollOp::lower(Lowering& call) const {
  call.give(rolled(call.value(0), checked_axis(call.op, axis, call.value(0).shape()), shift, false));
}

void RollOp::derive(Derivation& step) const {
  add_gradient(step, 0, rolled(value_of(step.grad()), checked_axis(name(), axis, step.shape(0)), shift, true));
}

void TriangleOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  if (x.rank() < 2) fail(call.op, ": x has shape ", x.shape(), ", but must have at least 2 axes");
  const Value rows = along_axis(counting(x.device(), x.shape()[-2]), 0, 2);
  const Value columns = counting(x.device(), x.shape()[-1]);
  MapBuilder map({&x});
  const Expr above = map.load(columns) - map.load(rows);
  const Expr element = map.load(x);
  const Expr kept = upper ? above >= diagonal : above <= diagonal;
  call.give(sole_result(map, choose(kept, element, constant_like(element, 0)), x.dtype));
}

void TriangleOp::derive(Derivation& step) const { step.add(0, apply_one(*this, {step.grad()})); }

void CumsumOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  const Value sums = running_sums(x, checked_axis(call.op, axis, x.shape()), false);
  call.give(is_floating(x.dtype) ? converted(sums, x.dtype) : sums);
}

void CumsumOp::derive(Derivation& step) const {
  add_gradient(step, 0, running_sums(value_of(step.grad()), checked_axis(name(), axis, step.shape(0)), true));
}

}  // namespace torshq::detail

namespace torshq {

Tensor gather(const Tensor& x, int axis, const Tensor& indices) {
  return detail::apply_along<detail::GatherOp>(axis, {x, indices});
}

Tensor index_select(const Tensor& x, int axis, const Tensor& indices) {
  return detail::apply_along<detail::IndexSelectOp>(axis, {x, indices});
}

Tensor embedding(const Tensor& indices, const Tensor& weight, std::int64_t padding_index) {
  detail::EmbeddingOp op;
  op.padding_index = padding_index;
  return detail::apply_one(op, {indices, weight});
}

Tensor scatter_add(const Tensor& x, int axis, const Tensor& indices, const Tensor& source) {
  return detail::apply_along<detail::ScatterAddOp>(axis, {x, indices, source});
}

Tensor one_hot(const Tensor& indices, std::int64_t classes, DType dtype) {
  detail::OneHotOp op;
  op.classes = classes;
  op.dtype = dtype;
  return detail::apply_one(op, {indices});
}

Tensor pad(const Tensor& x, const std::vector<std::int64_t>& amounts, PadMode mode, Scalar value) {
  detail::PadOp op;
  op.amounts = amounts;
  op.mode = mode;
  op.value = value;
  return detail::apply_one(op, {x});
}

Tensor flip(const Tensor& x, const Axes& axes) {
  detail::FlipOp op;
  op.axes.assign(axes.list().begin(), axes.list().end());
  return detail::apply_one(op, {x});
}

Tensor roll(const Tensor& x, std::int64_t shift, int axis) {
  detail::RollOp op;
  op.shift = shift;
  op.axis = axis;
  return detail::apply_one(op, {x});
}

Tensor tril(const Tensor& x, std::int64_t diagonal) { return detail::apply_triangle(x, false, diagonal); }
Tensor triu(const Tensor& x, std::int64_t diagonal) { return detail::apply_triangle(x, true, diagonal); }
Tensor cumsum(const Tensor& x, int axis) { return detail::apply_along<detail::CumsumOp>(axis, {x}); }

}  // namespace torshq
