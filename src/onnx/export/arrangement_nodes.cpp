// Views, joins, indexing and padding, in ONNX.
#include <algorithm>
#include <limits>

#include "onnx/export/translation.hpp"
#include "ops/shape/indexing_ops.hpp"
#include "ops/shape/view_ops.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

constexpr std::int64_t kToTheEnd = std::numeric_limits<std::int64_t>::max();

// To Reshape, 0 is the input's extent, which keeps most shapes constant.
Wire translate_reshape(const ReshapeOp& op, OpExport& call) {
  Writer& out = call.out;
  const Wire x = call.input(0);
  const Shape& result = call.type(OpExport::kResult).shape;
  const int rank = call.rank(0);
  const bool is_fixed = !call.is_linked("shape");
  if (is_fixed && op.first == op.last && op.shape.numel() == 1) {
    Integers axes;
    while (axes.size() < op.shape.size()) axes.push_back(op.first + static_cast<std::int64_t>(axes.size()));
    return axes.empty() ? x : out.node("Unsqueeze", {x, out.integers(axes)});
  }
  if (op.shape.empty() && op.last == op.first + 1) return out.node("Squeeze", {x, out.integers({op.first})});
  if (result.numel() == 0) {  // neither 0 nor -1 can be used
    const Wire count =
        op.first < op.last ? out.node("ReduceProd", {call.extents(0, op.first, op.last)}) : out.integers({1});
    const Wire middle =
        out.formula("Where(Less(a, 0), Div(b, Max(Abs(ReduceProd(a)), 1)), a)", {call.sizes("shape"), count});
    return out.node("Reshape", {x, call.joined({call.extents(0, 0, op.first), middle, call.extents(0, op.last, rank)})},
                    {{"allowzero", 1}});
  }
  const Shape kept = Integers(static_cast<std::size_t>(op.first), 0);
  if (is_fixed && (op.last == rank || !call.whole.is_dynamic)) {
    return out.reshape(x, dims_of(joined(joined(kept, op.shape), sub_shape(call.type(0).shape, op.last, rank))));
  }
  return out.node("Reshape", {x, call.joined({kept.empty() ? Wire() : out.integers(dims_of(kept)), call.sizes("shape"),
                                              call.extents(0, op.last, rank)})});
}

// Broadcasting keeps an extent by itself.
Wire translate_expand(const ExpandOp& op, OpExport& call) {
  Integers shape(op.shape.begin(), op.shape.end());
  std::replace(shape.begin(), shape.end(), std::int64_t{-1}, std::int64_t{1});
  return call.out.node("Expand", {call.input(0), call.sizes("shape", shape)});
}

Wire translate_slice(const SliceOp& op, OpExport& call) {
  Writer& out = call.out;
  Wire start = call.size("start"), end = call.size("end");
  const std::int64_t count = op.extent == SliceOp::Extent::one ? 1 : op.end;
  if (op.extent != SliceOp::Extent::until && (call.is_linked("start") || call.is_linked("end"))) {
    start = out.formula("Where(Less(a, 0), Add(a, b), a)", {start, call.extent(0, op.axis)});
    end = out.node("Add", {start, op.extent == SliceOp::Extent::one ? out.integers({1}) : end});
  } else if (op.extent != SliceOp::Extent::until) {
    end = out.integers({op.start < 0 && op.start + count == 0 ? kToTheEnd : op.start + count});
  }
  return out.node("Slice", {call.input(0), start, end, out.integers({op.axis}), out.integers({op.stride})});
}

// Split fails unless its sizes make up the axis, and so wherever the op would give another number of pieces.
std::vector<Wire> translate_split(const SplitOp& op, OpExport& call) {
  using By = SplitOp::By;
  Writer& out = call.out;
  const std::size_t pieces = call.node.outputs.size();
  const auto is_unread = [&](Slot slot) {
    return std::count(call.node.last_uses.begin(), call.node.last_uses.end(), slot) != 0;
  };
  if (std::all_of(call.node.outputs.begin(), call.node.outputs.end(), is_unread)) {  // so no runtime would run it
    const std::string axis = call.whole.axis_behind(call.node.inputs[0], op.axis);
    if (!axis.empty()) call.refuse("the axis \"" + axis + "\" cannot be dynamic: the model counts its pieces");
  }
  Wire sizes = op.by == By::sizes ? call.sizes("sizes") : out.integers(op.sizes_in(call.type(0).shape));
  if (call.whole.is_dynamic && op.by != By::sizes && op.by != By::ones) {
    const Wire extent = call.extent(0, op.axis), given = call.size("sizes"),
               others = out.integers({static_cast<std::int64_t>(pieces) - 1});
    const Wire each = op.by == By::size ? given : out.formula("Div(Add(a, Sub(b, 1)), b)", {extent, given});
    sizes = call.joined({out.node("Expand", {each, others}),
                         out.formula("Min(Max(Sub(a, Mul(b, c)), Min(a, 1)), b)", {extent, each, others})});
  }
  const Wire x = call.input(0);
  std::vector<Wire> parts = out.append({"Split", {}, {}, {Attribute::of_integer("axis", op.axis)}}, {x, sizes},
                                       std::vector<Element>(pieces, x.type));
  for (std::size_t piece = 0; op.by == By::ones && piece < pieces; ++piece)
    parts[piece] = out.node("Squeeze", {parts[piece], out.integers({op.axis})});
  return parts;
}

Wire translate_concat(const ConcatOp& op, OpExport& call) {
  std::vector<Wire> pieces;
  for (std::size_t piece = 0; piece < call.node.inputs.size(); ++piece) {
    pieces.push_back(call.input(piece, lane_of(call.type(OpExport::kResult).dtype)));
  }
  return call.out.node("Concat", pieces, {{"axis", op.axis}});
}

Wire translate_slice_update(const SliceUpdateOp& op, OpExport& call) {
  Writer& out = call.out;
  const Wire start = call.has(2) ? out.reshape(call.input(2), {1}) : call.size("start"), stride = call.size("stride");
  std::vector<std::int64_t> along(static_cast<std::size_t>(call.rank(0) - op.axis), 1);
  along[0] = -1;
  const Wire places =
      out.formula("Expand(Reshape(Add(Mul(a, b), c), d), Shape(e))",
                  {call.counting_to(call.extent(1, op.axis)), stride, start, out.integers(along), call.input(1)});
  return out.node("ScatterElements", {call.input(0), places, call.input(1)}, {{"axis", op.axis}});
}

Wire translate_scatter_add(const ScatterAddOp& op, OpExport& call) {
  Writer& out = call.out;
  const std::vector<std::int64_t> corner(static_cast<std::size_t>(call.rank(0)));
  const Wire source = out.formula("Slice(a, b, Shape(c))", {call.input(2), out.integers(corner), call.input(1)});
  return out.node("ScatterElements", {call.input(0), call.input(1), source}, {{"axis", op.axis}, {"reduction", "add"}});
}

Wire translate_pad(const PadOp& op, OpExport& call) {
  constexpr const char* kModes[] = {"constant", "reflect", "edge", "wrap"};
  const auto rank = static_cast<std::size_t>(call.rank(0));
  Integers fixed(2 * rank);
  std::vector<Wire> pads(2 * rank, call.out.integers({0}));
  for (std::size_t place = 0; place < op.amounts.size(); ++place) {
    const std::size_t position = place % 2 * rank + rank - 1 - place / 2;
    fixed[position] = op.amounts[place];
    pads[position] = call.size("amounts", place);
  }
  const Wire x = call.numbers(0);
  return call.out.node("Pad",
                       {x, call.is_linked("amounts") ? call.joined(pads) : call.out.integers(fixed),
                        op.mode == PadMode::constant ? call.scalar("value", op.value, x.type) : Wire()},
                       {{"mode", kModes[static_cast<int>(op.mode)]}});
}

Wire translate_flip(const FlipOp& op, OpExport& call) {
  Writer& out = call.out;
  Wire x = call.input(0);
  for (const std::int64_t axis : op.axes) {
    x = out.node("Slice",
                 {x, out.integers({-1}), out.integers({-kToTheEnd}), out.integers({axis}), out.integers({-1})});
  }
  return x;
}

Wire translate_roll(const RollOp& op, OpExport& call) {
  const Wire extent = call.extent(0, op.axis);
  const Wire sources =
      call.out.formula("Mod(Sub(a, b), Max(c, 1))", {call.counting_to(extent), call.size("shift"), extent});
  return call.out.node("Gather", {call.input(0), sources}, {{"axis", op.axis}});
}

Wire translate_triangle(const TriangleOp& op, OpExport& call) {
  const Wire diagonal = call.scalar("diagonal", op.diagonal, Element::i64);
  return call.out.node("Trilu", {call.numbers(0), diagonal}, {{"upper", op.upper ? 1 : 0}});
}

std::vector<Wire> translate_indexing(OpExport& call) {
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
                        {call.input(0), out.integers({-1}), call.counting_to(call.size("classes"))})};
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

std::vector<Wire> translate_arrangement(OpExport& call) {
  const Op& op = call.op();
  if (const auto* reshape = op.as<ReshapeOp>()) return {translate_reshape(*reshape, call)};
  if (const auto* expand = op.as<ExpandOp>()) return {translate_expand(*expand, call)};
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
