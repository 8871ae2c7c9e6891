// Ops that make, measure and rearrange tensors. On known numbers most of them stay on the host.
#include <algorithm>
#include <cmath>

#include "graph/node_call.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

// Also a Constant, whose attribute the importer has made an input.
void run_identity(NodeCall& call) { call.give(call.any_operand(0)); }

std::string constant_refusal(const Node& node) { return node.attributes.size() == 1 ? "" : "other than one value"; }

std::int64_t clamped_position(std::int64_t position, std::int64_t extent, std::int64_t lo, std::int64_t hi) {
  return std::min(std::max(position < 0 ? position + extent : position, lo), hi);
}

void run_shape(NodeCall& call) {
  const Shape shape = call.shape(0);
  const std::int64_t rank = shape.rank();
  const std::int64_t start = clamped_position(call.integer("start"), rank, 0, rank);
  const std::int64_t end = clamped_position(call.integer("end", rank), rank, start, rank);
  call.give(Numbers{DType::i64, {end - start}, {shape.begin() + start, shape.begin() + end}});
}

void run_size(NodeCall& call) { call.give(Numbers{DType::i64, {}, {call.shape(0).numel()}}); }

void give_filled(NodeCall& call, const Shape& shape, DType dtype, Scalar value) {
  if (shape.numel() > Numbers::kMost) return call.give(full(shape, value, dtype, call.device));
  call.give(Numbers{dtype, shape, std::vector<Scalar>(static_cast<std::size_t>(shape.numel()), value)});
}

void run_constant_of_shape(NodeCall& call) {
  give_filled(call, checked_shape(call.integers(0)), call.has(1) ? call.dtype(1) : DType::f32, call.number(1, 0.0));
}

void run_expand(NodeCall& call) {
  const Shape shape = broadcast_shapes("expand", call.shape(0), checked_shape(call.integers(1)));
  check_extents("expand", shape);
  const Numbers* x = call.known(0);
  if (shape == call.shape(0)) return call.give(call.operand(0));
  if (x != nullptr && x->values.size() == 1 && shape.numel() <= Numbers::kMost) {
    return give_filled(call, shape, x->dtype, x->values[0]);
  }
  call.give(expand(call.input(0), shape));
}

void run_range(NodeCall& call) {
  const Scalar start = call.number(0), end = call.number(1), delta = call.number(2);
  const DType dtype = call.dtype(0);
  const double count = std::ceil((end.real() - start.real()) / delta.real());
  const bool is_exact = std::fabs(start.real()) + std::fabs(end.real()) + std::fabs(delta.real()) < 0x1p52;
  if (dtype != DType::i64 || !delta.is_integer() || !is_exact || !(std::fabs(count) <= Numbers::kMost)) {
    return call.give(in_dtype(arange(start, end, delta, call.device), dtype));
  }
  Numbers result{dtype, {static_cast<std::int64_t>(std::max(count, 0.0))}, {}};
  for (std::int64_t index = 0; index < result.shape[0]; ++index) {
    result.values.emplace_back(start.integer() + index * delta.integer());
  }
  call.give(std::move(result));
}

void give_reshaped(NodeCall& call, const Shape& shape) {
  const Numbers* x = call.known(0);
  if (x == nullptr) return call.give(GraphValue{reshape(call.input(0), shape), nullptr, call.operand(0).four_bits});
  if (shape.numel() != x->shape.numel()) fail("shape ", x->shape, " cannot become ", shape);
  call.give(GraphValue{{}, std::make_shared<Numbers>(Numbers{x->dtype, shape, x->values}), call.operand(0).four_bits});
}

void run_reshape(NodeCall& call) {
  give_reshaped(call, shape_after_reshape(call.shape(0), call.integers(1), call.integer("allowzero") != 0));
}

void run_flatten(NodeCall& call) {
  const Shape shape = call.shape(0);
  const int axis = call.integer("axis", 1) == shape.rank() ? shape.rank() : call.axis(1);
  give_reshaped(call, {sub_shape(shape, 0, axis).numel(), sub_shape(shape, axis, shape.rank()).numel()});
}

void run_squeeze(NodeCall& call) {
  const Shape from = call.shape(0);
  const std::vector<int> axes = axes_among(call.list_or_input("axes", 1), from.rank());
  Shape shape;
  for (int axis = 0; axis < from.rank(); ++axis) {
    const bool goes = axes.empty() ? from[axis] == 1 : std::count(axes.begin(), axes.end(), axis) != 0;
    if (goes && from[axis] != 1) fail("axis ", axis, " of shape ", from, " cannot be squeezed");
    if (!goes) shape.push_back(from[axis]);
  }
  give_reshaped(call, shape);
}

void run_unsqueeze(NodeCall& call) {
  const Shape from = call.shape(0);
  const Integers given = call.list_or_input("axes", 1);
  const int rank = from.rank() + Shape(given).rank();
  const std::vector<int> axes = axes_among(given, rank);
  Shape shape;
  for (int axis = 0, source = 0; axis < rank; ++axis) {
    shape.push_back(std::count(axes.begin(), axes.end(), axis) != 0 ? 1 : from[source++]);
  }
  give_reshaped(call, shape);
}

void run_transpose(NodeCall& call) {
  const Tensor x = call.input(0);
  Integers reversed;
  for (int axis = x.rank(); axis-- > 0;) reversed.push_back(axis);
  call.give(
      GraphValue{permute(x, axes_among(call.list("perm", reversed), x.rank())), nullptr, call.operand(0).four_bits});
}

void run_concat(NodeCall& call) {
  const int axis = call.axis(0);
  Numbers result{call.dtype(0), {}, {}};
  for (std::size_t position = 0; position < call.input_count(); ++position) {
    const Numbers* piece = call.known(position);
    if (piece == nullptr || piece->shape.rank() != 1 || piece->dtype != result.dtype ||
        piece->values.size() + result.values.size() > static_cast<std::size_t>(Numbers::kMost)) {
      return call.give(concat(call.inputs(), axis));
    }
    result.values.insert(result.values.end(), piece->values.begin(), piece->values.end());
  }
  result.shape = {static_cast<std::int64_t>(result.values.size())};
  call.give(std::move(result));
}

struct SliceRange {
  SliceRange(std::int64_t extent, std::int64_t start, std::int64_t end, std::int64_t given_step)
      : step(std::clamp(given_step, -extent - 1, extent + 1)) {
    if (step == 0) fail("a step is 0");
    const std::int64_t last = step > 0 ? extent : extent - 1;
    first = clamped_position(start, extent, 0, last);
    const std::int64_t span = clamped_position(end, extent, step > 0 ? 0 : -1, last) - first;
    count = std::max<std::int64_t>((span + step + (step > 0 ? -1 : 1)) / step, 0);
  }

  Tensor of(const Tensor& x, int axis) const {
    if (count == 0) return slice(x, axis, 0, 0);
    const std::int64_t final = first + (count - 1) * step;
    return step > 0 ? slice(x, axis, first, final + 1, step) : flip(slice(x, axis, final, first + 1, -step), axis);
  }

  std::int64_t step, first = 0, count = 0;
};

void run_slice(NodeCall& call) {
  const Shape shape = call.shape(0);
  const Integers starts = call.integers(1), ends = call.integers(2);
  const Integers steps = call.has(4) ? call.integers(4) : Integers(starts.size(), 1);
  Integers named = call.integers(3);
  while (!call.has(3) && named.size() < starts.size()) named.push_back(static_cast<std::int64_t>(named.size()));
  if (ends.size() != starts.size() || steps.size() != starts.size() || named.size() != starts.size()) {
    fail("the starts, ends, axes and steps differ in length");
  }
  const std::vector<int> axes = axes_among(named, shape.rank());
  const auto range = [&](std::size_t at) { return SliceRange(shape[axes[at]], starts[at], ends[at], steps[at]); };
  if (const Numbers* x = call.known(0); x != nullptr && shape.rank() == 1 && axes.size() == 1) {
    const SliceRange kept = range(0);
    Numbers result{x->dtype, {kept.count}, {}};
    for (std::int64_t index = 0; index < kept.count; ++index) {
      result.values.push_back(x->values[static_cast<std::size_t>(kept.first + index * kept.step)]);
    }
    return call.give(std::move(result));
  }
  Tensor x = call.input(0);
  for (std::size_t at = 0; at < axes.size(); ++at) x = range(at).of(x, axes[at]);
  call.give(x);
}

void run_split(NodeCall& call) {
  const int axis = call.axis(0);
  const auto count = static_cast<std::int64_t>(call.node.outputs.size());
  const std::int64_t extent = call.shape(0)[axis], each = (extent + count - 1) / count;
  Integers sizes = call.list_or_input("split", 1);
  if (sizes.empty()) {
    for (std::int64_t piece = 0; piece < count; ++piece) {
      sizes.push_back(std::clamp<std::int64_t>(extent - piece * each, 0, each));
    }
  }
  if (sizes.size() != call.node.outputs.size() || call.integer("num_outputs", count) != count) {
    fail("it has ", count, " outputs, but asks for another number of pieces");
  }
  const Tensors pieces = split_with_sizes(call.input(0), sizes, axis);
  for (std::size_t output = 0; output < pieces.size(); ++output) call.give(pieces[output], output);
}

void run_tile(NodeCall& call) { call.give(repeat(call.input(0), checked_shape(call.integers(1)))); }

void run_pad(NodeCall& call) {
  const Tensor x = call.input(0);
  const Integers pads = call.integers(1);
  std::vector<int> axes = axes_among(call.integers(3), x.rank());
  for (int axis = 0; !call.has(3) && axis < x.rank(); ++axis) axes.push_back(axis);
  if (pads.size() != 2 * axes.size()) fail(axes.size(), " axes cannot have ", pads.size(), " pads");
  Integers amounts(2 * x.shape().size(), 0);
  for (std::size_t at = 0; at < axes.size(); ++at) {
    const auto from_end = static_cast<std::size_t>(x.rank() - 1 - axes[at]);
    amounts[2 * from_end] = pads[at];
    amounts[2 * from_end + 1] = pads[axes.size() + at];
  }
  const std::string name = call.string("mode", "constant");
  const PadMode mode = name == "constant"  ? PadMode::constant
                       : name == "reflect" ? PadMode::reflect
                       : name == "edge"    ? PadMode::replicate
                                           : PadMode::circular;
  call.give(pad(x, amounts, mode, mode == PadMode::constant ? call.number(2) : 0));
}

void run_trilu(NodeCall& call) {
  call.give((call.integer("upper", 1) != 0 ? triu : tril)(call.input(0), call.number(1).integer()));
}

std::int64_t image_block_size(const NodeCall& call) {
  const std::int64_t size = window_size("the block size", call.integer("blocksize"));
  if (size == 0 || call.shape(0).rank() != 4) fail("shape ", call.shape(0), " has no blocks of size ", size);
  return size;
}

void run_depth_to_space(NodeCall& call) {
  const std::int64_t size = image_block_size(call);
  const bool depth_first = call.string("mode", "DCR") == "DCR";
  const Tensor blocks = unflatten(call.input(0), 1, depth_first ? Shape{size, size, -1} : Shape{-1, size, size});
  const Tensor spread = permute(blocks, depth_first ? Axes{0, 3, 4, 1, 5, 2} : Axes{0, 1, 4, 2, 5, 3});
  call.give(flatten(flatten(spread, 4, 5), 2, 3));
}

void run_space_to_depth(NodeCall& call) {
  const std::int64_t size = image_block_size(call);
  const Tensor blocks = unflatten(unflatten(call.input(0), 3, {-1, size}), 2, {-1, size});
  const bool depth_first = call.string("mode", "DCR") == "DCR";
  call.give(flatten(permute(blocks, depth_first ? Axes{0, 3, 5, 1, 2, 4} : Axes{0, 1, 3, 5, 2, 4}), 1, 3));
}

constexpr StandardOp kShapeStandardOps[] = {
    {"Identity", run_identity},
    {"Constant", run_identity, 0, 0, "value:t value_int value_float:f value_ints:I value_floats:F", 1,
     constant_refusal},
    {"ConstantOfShape", run_constant_of_shape, 1, 1, "value:t"},
    {"Shape", run_shape, 1, 1, "start end"},
    {"Size", run_size},
    {"Range", run_range, 3, 3, "stash_type=1"},
    {"Expand", run_expand, 2, 2},
    {"Reshape", run_reshape, 2, 2, "allowzero"},
    {"Flatten", run_flatten, 1, 1, "axis"},
    {"Squeeze", run_squeeze, 1, 2, "axes:I"},
    {"Unsqueeze", run_unsqueeze, 1, 2, "axes:I"},
    {"Transpose", run_transpose, 1, 1, "perm:I"},
    {"Concat", run_concat, 1, StandardOp::kMany, "!axis"},
    {"Slice", run_slice, 3, 5},
    {"Split", run_split, 1, 2, "axis split:I num_outputs", StandardOp::kMany},
    {"Tile", run_tile, 2, 2},
    {"Pad", run_pad, 2, 4, "mode=constant|reflect|edge|wrap"},
    {"Trilu", run_trilu, 1, 2, "upper"},
    {"DepthToSpace", run_depth_to_space, 1, 1, "!blocksize mode=DCR|CRD"},
    {"SpaceToDepth", run_space_to_depth, 1, 1, "!blocksize mode=DCR|CRD"},
};

}  // namespace

Shape shape_after_reshape(const Shape& from, const Integers& wanted, bool allows_zero) {
  Integers extents = wanted;
  for (std::size_t axis = 0; axis < extents.size(); ++axis) {
    if (extents[axis] == 0 && !allows_zero) extents[axis] = from[static_cast<int>(axis)];
  }
  if (const auto inferred = std::find(extents.begin(), extents.end(), -1); inferred != extents.end()) {
    *inferred = 1;
    const std::int64_t others = checked_shape(extents).numel();
    if (others == 0 || from.numel() % others != 0) fail("shape ", from, " cannot become ", Shape(wanted));
    *inferred = from.numel() / others;
  }
  return checked_shape(extents);
}

Span<StandardOp> shape_standard_ops() { return {kShapeStandardOps, std::size(kShapeStandardOps)}; }

}  // namespace torshq::detail
