// Views, joins, indexing and padding, in ONNX.
#include <algorithm>
#include <limits>

#include "onnx/export/translation.hpp"
#include "ops/shape/indexing_ops.hpp"
#include "ops/shape/view_ops.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

constexpr std::int64_t kToTheEnd = std::numeric_limits<std::int64_t>::max();

Series combined(Series a, const Series& b, double times) {
  for (std::size_t index = 0; index < a.size(); ++index) a[index] += b[index] * times;
  return a;
}

// To Reshape, 0 is the input's extent and -1 is what remains, which keeps most shapes constant.
Wire translate_reshape(Call& call) {
  std::vector<Series> shape = call.extents(Call::kResult);
  if (call.entry(Call::kResult).shape.numel() == 0) {
    return call.out.node("Reshape", {call.input(0), call.sizes(shape)}, {{"allowzero", 1}});
  }
  Series* open = nullptr;
  for (int axis = 0; axis < call.rank(Call::kResult); ++axis) {
    Series& extents = shape[static_cast<std::size_t>(axis)];
    if (is_steady(extents)) continue;
    if (axis < call.rank(0) && extents == call.extents(0, axis)) {
      extents = {0};
    } else if (open == nullptr || call.can_compute(*open)) {
      open = &extents;
    }
  }
  if (open != nullptr) *open = {-1};
  return call.out.node("Reshape", {call.input(0), call.sizes(shape)});
}

// Broadcasting keeps an extent by itself.
Wire translate_expand(Call& call) {
  std::vector<Series> shape = call.extents(Call::kResult);
  for (int back = 1; back <= call.rank(0); ++back) {
    Series& extents = shape[shape.size() - static_cast<std::size_t>(back)];
    if (extents == call.extents(0, -back)) extents = {1};
  }
  return call.out.node("Expand", {call.input(0), call.sizes(shape)});
}

Wire slice_of(Call& call, int axis, const Series& start, const Series& count, std::int64_t stride) {
  const Series extent = call.extents(0, axis);
  const Series end = combined(start, count, static_cast<double>(stride));
  const Series beyond = combined(end, extent, -1);
  const bool to_the_end = std::all_of(beyond.begin(), beyond.end(), [](double past) { return past >= 0; });
  Writer& out = call.out;
  return out.node("Slice",
                  {call.input(0), call.sizes({start}), to_the_end ? out.integers({kToTheEnd}) : call.sizes({end}),
                   out.integers({axis}), out.integers({stride})});
}

Wire translate_slice(const SliceOp& op, Call& call) {
  call.require_steady(call.series(op, [](const SliceOp& each) { return each.stride; }), "step");
  return slice_of(call, op.axis, call.series(op, [](const SliceOp& each) { return each.start; }),
                  call.extents(Call::kResult, op.axis), op.stride);
}

std::vector<Wire> translate_split(const SplitOp& op, Call& call) {
  std::vector<Wire> pieces;
  Series start(call.extents(0, 0).size());
  for (std::size_t piece = 0; piece < op.sizes.size(); ++piece) {
    const Series count = call.series(op, [&](const SplitOp& each) { return each.sizes[piece]; });
    const Wire part = slice_of(call, op.axis, start, count, 1);
    pieces.push_back(op.removes_axis ? call.out.node("Squeeze", {part, call.out.integers({op.axis})}) : part);
    start = combined(start, count, 1);
  }
  return pieces;
}

Wire translate_concat(const ConcatOp& op, Call& call) {
  std::vector<Wire> pieces;
  for (std::size_t piece = 0; piece < call.input_count(); ++piece) {
    pieces.push_back(call.input(piece, lane_of(call.entry(Call::kResult).dtype)));
  }
  return call.out.node("Concat", pieces, {{"axis", op.axis}});
}

Wire translate_slice_update(const SliceUpdateOp& op, Call& call) {
  Writer& out = call.out;
  const Wire start = call.has(2) ? out.reshape(call.input(2), {1})
                                 : call.sizes({call.series(op, [](const SliceUpdateOp& each) { return each.start; })});
  const Wire stride = call.sizes({call.series(op, [](const SliceUpdateOp& each) { return each.stride; })});
  std::vector<std::int64_t> along(static_cast<std::size_t>(call.rank(0) - op.axis), 1);
  along[0] = -1;
  const Wire places =
      out.formula("Expand(Reshape(Add(Mul(a, b), c), d), Shape(e))",
                  {counting_to(call, call.extents(1, op.axis)), stride, start, out.integers(along), call.input(1)});
  return out.node("ScatterElements", {call.input(0), places, call.input(1)}, {{"axis", op.axis}});
}

Wire translate_scatter_add(const ScatterAddOp& op, Call& call) {
  Writer& out = call.out;
  const std::vector<std::int64_t> corner(static_cast<std::size_t>(call.rank(0)));
  const Wire source = out.formula("Slice(a, b, Shape(c))", {call.input(2), out.integers(corner), call.input(1)});
  return out.node("ScatterElements", {call.input(0), call.input(1), source}, {{"axis", op.axis}, {"reduction", "add"}});
}

Wire translate_pad(const PadOp& op, Call& call) {
  constexpr const char* kModes[] = {"constant", "reflect", "edge", "wrap"};
  const auto rank = static_cast<std::size_t>(call.rank(0));
  std::vector<Series> pads(2 * rank, Series{0});
  for (std::size_t place = 0; place < op.amounts.size(); ++place) {
    pads[place % 2 * rank + rank - 1 - place / 2] =
        call.series(op, [&](const PadOp& each) { return each.amounts[place]; });
  }
  call.require_steady(call.series(op, [](const PadOp& each) { return each.value.real(); }), "value");
  const Wire x = call.numbers(0);
  return call.out.node("Pad",
                       {x, call.sizes(pads), op.mode == PadMode::constant ? call.out.number(op.value, x.type) : Wire()},
                       {{"mode", kModes[static_cast<int>(op.mode)]}});
}

Wire translate_flip(const FlipOp& op, Call& call) {
  Writer& out = call.out;
  Wire x = call.input(0);
  for (const int axis : op.axes) {
    x = out.node("Slice",
                 {x, out.integers({-1}), out.integers({-kToTheEnd}), out.integers({axis}), out.integers({-1})});
  }
  return x;
}

Wire translate_roll(const RollOp& op, Call& call) {
  const Series extent = call.extents(0, op.axis);
  const Wire shift = call.sizes({call.series(op, [](const RollOp& each) { return each.shift; })});
  const Wire sources =
      call.out.formula("Mod(Sub(a, b), Max(c, 1))", {counting_to(call, extent), shift, call.sizes({extent})});
  return call.out.node("Gather", {call.input(0), sources}, {{"axis", op.axis}});
}

Wire translate_triangle(const TriangleOp& op, Call& call) {
  const Wire diagonal =
      call.scalar(call.series(op, [](const TriangleOp& each) { return each.diagonal; }), Element::i64);
  return call.out.node("Trilu", {call.numbers(0), diagonal}, {{"upper", op.upper ? 1 : 0}});
}

std::vector<Wire> translate_indexing(Call& call) {
  const Op& op = call.op();
  Writer& out = call.out;
  if (const auto* gather = op.as<GatherOp>()) {
    return {out.node("GatherElements", {call.input(0), call.input(1)}, {{"axis", gather->axis}})};
  }
  if (const auto* select = op.as<IndexSelectOp>()) {
    return {out.node("Gather", {call.input(0), call.input(1)}, {{"axis", select->axis}})};
  }
  if (op.as<OneHotOp>() != nullptr) {
    return {out.formula("Equal(Unsqueeze(a, b), c)",
                        {call.input(0), out.integers({-1}), counting_to(call, call.extents(Call::kResult, -1))})};
  }
  if (const auto* sums = op.as<CumsumOp>())
    return {out.node("CumSum", {call.numbers(0), out.number(sums->axis, Element::i64)})};
  if (const auto* scatter = op.as<ScatterAddOp>()) return {translate_scatter_add(*scatter, call)};
  if (const auto* pad = op.as<PadOp>()) return {translate_pad(*pad, call)};
  if (const auto* flip = op.as<FlipOp>()) return {translate_flip(*flip, call)};
  if (const auto* roll = op.as<RollOp>()) return {translate_roll(*roll, call)};
  if (const auto* triangle = op.as<TriangleOp>()) return {translate_triangle(*triangle, call)};
  return {};
}

}  // namespace

std::vector<Wire> translate_arrangement(Call& call) {
  const Op& op = call.op();
  if (op.as<ReshapeOp>() != nullptr) return {translate_reshape(call)};
  if (op.as<ExpandOp>() != nullptr) return {translate_expand(call)};
  if (op.as<ContiguousOp>() != nullptr) return {call.input(0)};
  if (const auto* permute = op.as<PermuteOp>()) {
    return {permute->order.empty() ? call.input(0) : call.out.transpose(call.input(0), permute->order)};
  }
  if (const auto* slice = op.as<SliceOp>()) return {translate_slice(*slice, call)};
  if (const auto* split = op.as<SplitOp>()) return translate_split(*split, call);
  if (const auto* concat = op.as<ConcatOp>()) return {translate_concat(*concat, call)};
  if (const auto* update = op.as<SliceUpdateOp>()) return {translate_slice_update(*update, call)};
  return translate_indexing(call);
}

}  // namespace torshq::detail::onnx::exporting
