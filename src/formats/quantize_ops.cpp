#include "formats/quantize_ops.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/bytes.hpp"
#include "formats/number_format.hpp"
#include "formats/packed_mask.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

GridExpr load_grid_inputs(MapBuilder& map, const Lowering& call) {
  return {map.load(call.value(1)), map.load(call.value(2))};
}

// Plans know this program: see late_values.cpp.
Value dequantized(const Value& codes, const Lowering& call) {
  MapBuilder map({&codes});
  const GridExpr grid = load_grid_inputs(map, call);
  Value values = map.store((load_f32(map, codes) - grid.zero) * grid.scale);
  map.submit();
  return values;
}

Expr sign_code(Expr x) { return choose(x < 0, constant_like(x, -1), constant_like(x, 1)); }

// The sign is never out of range.
Expr passes_gradient(Expr x, const GridExpr& grid, const CodeRange& codes) {
  if (codes.binary) return x == x;  // NOLINT(misc-redundant-expression): false for NaN
  return x.map->emit(Opcode::in_code_range, DType::boolean, {x, grid.scale, grid.zero}, codes.lo, codes.hi);
}

AxisMask axes_spread_over(const Shape& small, const Shape& large) {
  AxisMask axes = 0;
  for (int axis = 0; axis < large.rank(); ++axis) {
    const int own = axis - (large.rank() - small.rank());
    if (own < 0 || small[own] != large[axis]) axes |= 1U << static_cast<unsigned>(axis);
  }
  return axes;
}

// Both gradients in one pass. By the scale it is round(x / s) - x / s inside the range, and the clamped code outside.
void derive_learned_step(Derivation& step, const CodeRange& codes) {
  const Value& x = value_of(step.input(0));
  const Shape& scales = step.shape(1);
  MapBuilder map({&x}, axes_spread_over(scales, x.shape()));
  const Expr value = load_f32(map, x);
  const GridExpr grid = load_grid(map, {step.input(1), step.input(2)});
  const Expr dy = load_f32(map, step.grad());
  const Expr passes = passes_gradient(value, grid, codes);
  const Expr none = map.constant(0);
  Value dx, sums;
  if (step.needs(0)) dx = map.store(choose(passes, dy, none));
  if (step.needs(1)) {
    const Expr back = fake_quantized(value, grid, codes);
    const Expr slope = (codes.binary ? back : back - choose(passes, value, none)) / grid.scale;
    const auto shared = static_cast<double>(x.numel()) / static_cast<double>(std::max<std::int64_t>(scales.numel(), 1));
    sums = map.fold(dy * slope * (1 / std::sqrt(std::max(shared, 1.0) * codes.steps())), Fold::sum);
  }
  map.submit();
  if (step.needs(0)) step.add(0, as_tensor(dx));
  if (step.needs(1)) step.add(1, as_tensor(reshaped(sums, scales)));
}

}  // namespace

CodeRange CodeRange::of(const Scheme& scheme) {
  const NumberFormat& format = NumberFormat::of(scheme);
  return {static_cast<float>(scheme.qmin()), static_cast<float>(scheme.qmax()), format.scales.zero_points, 0,
          format.levels.kind == Scheme::Codes::binary};
}

CodeRange CodeRange::of_input(const Scheme& scheme) {
  const CodeRange codes = of(scheme);
  const float center = scheme.bits() > 8 ? 32768 : 128;
  return codes.affine ? codes : CodeRange{codes.lo + center, codes.hi + center, false, center, codes.binary};
}

void CodeRange::fields(Fields& show) {
  show("lo", lo)("hi", hi)("affine", affine)("center", center)("binary", binary);
  if (!(lo >= -128 && lo < hi && hi <= (lo < 0 ? 127 : 65535) && center >= lo && center < hi)) {
    fail_on_input("codes from ", lo, " to ", hi, " around ", center, " fit neither a signed byte nor 16 unsigned bits");
  }
}

Expr usable_scale(Expr scale) {
  return choose(scale == 0, constant_like(scale, 1), clip(scale, kSmallestScale, kLargestScale));
}

Expr finite_or_zero(Expr value) {
  const Expr real = cast(value, DType::f32);
  return choose(unary(Opcode::abs, real) < std::numeric_limits<float>::infinity(), real, constant_like(real, 0));
}

GridExpr grid_for(Expr lo, Expr hi, const CodeRange& codes) {
  const Expr below = 0 - lo;
  if (!codes.affine) {
    return {usable_scale(binary(Opcode::max, below, hi) / codes.steps()), constant_like(lo, codes.center)};
  }
  const Expr width = hi - lo;
  const Expr scale = usable_scale(choose(width < std::numeric_limits<float>::infinity(), width / codes.steps(),
                                         hi / codes.steps() + below / codes.steps()));
  return {scale, clip(unary(Opcode::round, below / scale), codes.lo, codes.hi)};
}

Grid grid_for(const Tensor& lo, const Tensor& hi, const CodeRange& codes) {
  MapBuilder map(value_of(lo).device(), lo.shape());
  const GridExpr grid = grid_for(load_f32(map, lo), load_f32(map, hi), codes);
  Grid result{as_tensor(map.store(grid.scale)), as_tensor(map.store(grid.zero))};
  map.submit();
  return result;
}

Bounds bounds_along(const Value& x, AxisMask axes) {
  MapBuilder map({&x}, axes);
  const Expr value = finite_or_zero(map.load(x));
  const Value least = map.fold(value, Fold::min);
  const Value greatest = map.fold(value, Fold::max);
  map.submit();

  MapBuilder widen(x.device(), least.shape());
  const Expr zero = widen.constant(0);
  Bounds bounds{widen.store(binary(Opcode::min, widen.load(least), zero)),
                widen.store(binary(Opcode::max, widen.load(greatest), zero))};
  widen.submit();
  return bounds;
}

Grid dynamic_grid(const Value& x, AxisMask axes, const CodeRange& codes) {
  return grid_for(bounds_along(x, axes), codes);
}

QParams qparams_of(const Grid& grid, const CodeRange& codes, const Shape& block) {
  const auto centered = [&](float code) { return static_cast<std::int32_t>(code - codes.center); };
  QParams qparams{grid.scale.to_vector(), {}, centered(codes.lo), centered(codes.hi), block, codes.binary};
  for (const float zero : grid.zero.to_vector()) qparams.zero_point.push_back(centered(zero));
  return qparams;
}

Expr fake_quantized(Expr x, const GridExpr& grid, const CodeRange& codes) {
  if (codes.binary) return choose(passes_gradient(x, grid, codes), sign_code(x) * grid.scale, x);
  return x.map->emit(Opcode::fake_quantize, DType::f32, {x, grid.scale, grid.zero}, codes.lo, codes.hi);
}

void TrackRangeOp::lower(Lowering& call) const {
  const Bounds batch = bounds_along(call.value(0), axes);
  MapBuilder map(call.value(0).device(), axes == first_axes(batch.lo.rank()) ? Shape() : batch.lo.shape());
  const auto updated = [&](const Value& seen, std::size_t input, Opcode widen) {
    const Expr now = load_folded(map, seen);
    if (!call.has(input)) return now;
    const Expr earlier = map.load(call.value(input));
    return momentum == 0 ? binary(widen, earlier, now) : earlier + (now - earlier) * momentum;
  };
  const Expr lo = updated(batch.lo, 1, Opcode::min);
  const Expr hi = updated(batch.hi, 2, Opcode::max);
  const GridExpr grid = grid_for(lo, hi, codes);
  for (const Expr& result : {lo, hi, grid.scale, grid.zero}) call.give(map.store(result));
  map.submit();
}

TrackedRange track_range(const Tensor& x, const Tensor& lo, const Tensor& hi, AxisMask axes, const CodeRange& codes,
                         float momentum) {
  TrackRangeOp op;
  op.codes = codes;
  op.axes = axes;
  op.momentum = momentum;
  const Results results = apply_op(op, {x, lo, hi});
  return {results[0], results[1], {results[2], results[3]}};
}

void QuantizeOp::lower(Lowering& call) const {
  require_floating(call.op, "x", call.value(0));
  if (codes.hi > 255) fail(call.op, ": codes up to ", codes.hi, " do not fit a byte");
  const DType type = codes.lo < 0 ? DType::i8 : DType::u8;
  MapBuilder map({&call.value(0)});
  const Expr x = load_f32(map, call.value(0));
  if (codes.binary) {
    call.give(map.store(cast(sign_code(x), type)));
  } else {
    const GridExpr grid = load_grid_inputs(map, call);
    call.give(map.store(map.emit(Opcode::quantize, type, {x, grid.scale, grid.zero}, codes.lo, codes.hi)));
  }
  map.submit();
}

void DequantizeOp::lower(Lowering& call) const {
  if (is_floating(call.value(0).dtype)) fail(call.op, ": the codes must be integers, not ", call.value(0).dtype);
  call.give(dequantized(call.value(0), call));
}

void FakeQuantizeOp::fields(Fields& show) {
  codes.fields(show);
  if (by_bytes || show.is_given("by_bytes")) show("by_bytes", by_bytes);
  if (by_bytes && (codes.lo != 0 || codes.hi != 255 || codes.binary)) fail_on_input("bytes run from 0 to 255");
}

void FakeQuantizeOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  require_floating(call.op, "x", x);
  if (by_bytes && !call.differentiated) {
    MapBuilder there({&x});
    const Expr value = load_f32(there, x);
    const GridExpr grid = load_grid_inputs(there, call);
    const Value bytes =
        there.store(there.emit(Opcode::quantize, DType::u8, {value, grid.scale, grid.zero}, codes.lo, codes.hi));
    there.submit();
    const Value back = dequantized(bytes, call);
    return call.give(x.dtype == DType::f32 ? back : converted(back, x.dtype));
  }
  MapBuilder map({&x});
  const Expr value = load_f32(map, x);
  const GridExpr grid = load_grid_inputs(map, call);
  call.give(map.store(cast(fake_quantized(value, grid, codes), x.dtype)));
  const bool keeps_mask = !kRuntimeOnly && call.differentiated && gradient == Gradient::masked;
  const Value mask = keeps_mask ? map.store(passes_gradient(value, grid, codes)) : Value();
  map.submit();
  if (keeps_mask) call.keep(packed_mask(mask));
}

void FakeQuantizeOp::derive(Derivation& step) const {
  if (gradient == Gradient::learned) return derive_learned_step(step, codes);
  if (!step.needs(0)) return;
  const Tensor& dy = step.grad();
  step.add(0, gradient == Gradient::whole ? dy : where(unpacked_mask(step.field(0), step.shape(0)), dy, 0));
}

Tensor fake_quantized(const Tensor& x, const Grid& grid, const CodeRange& codes, FakeQuantizeOp::Gradient gradient) {
  FakeQuantizeOp op;
  op.codes = codes;
  op.gradient = gradient;
  return apply_one(op, {x, grid.scale, grid.zero});
}

Tensor through_bytes(const Tensor& x, const Grid& grid) {
  FakeQuantizeOp op;
  op.by_bytes = true;
  return apply_one(op, {x, grid.scale, grid.zero});
}

void DynamicFakeQuantizeOp::lower(Lowering& call) const {
  call.give(fake_quantized(call.inputs[0], dynamic_grid(call.value(0), axes, codes), codes));
}

}  // namespace torshq::detail
