// The ops that round. Scales and zero points are f32 tensors that broadcast over x.
#pragma once
#include <cstdint>

#include "formats/qparams.hpp"
#include "tensor/map_builder.hpp"
#include "tensor/op.hpp"

namespace torshq::detail {

// Within these a scale and its inverse are both normal numbers.
inline constexpr float kSmallestScale = 0x1p-126F, kLargestScale = 0x1p126F;

// The codes of a scheme, as kernels see them.
struct CodeRange {
  static CodeRange of(const Scheme& scheme);
  // A layer's input is always u8: symmetric codes are moved up by 128.
  static CodeRange of_input(const Scheme& scheme);

  float lo = 0, hi = 255;
  bool affine = true;
  float center = 0;     // the zero point, unless affine
  bool binary = false;  // the sign

  void fields(Fields& show);
  float steps() const { return hi - center; }  // that a range is divided by
};

struct Grid {
  Tensor scale, zero;
};
struct GridExpr {
  Expr scale, zero;
};
inline GridExpr load_grid(MapBuilder& map, const Grid& grid) {
  return {map.load(value_of(grid.scale)), map.load(value_of(grid.zero))};
}
// The one definition of the scale and zero point for a range with lo <= 0 <= hi.
GridExpr grid_for(Expr lo, Expr hi, const CodeRange& codes);
Grid grid_for(const Tensor& lo, const Tensor& hi, const CodeRange& codes);
// 1 for 0, and otherwise within bounds that keep it and its inverse finite.
Expr usable_scale(Expr scale);
// As f32, with 0 for NaN and the infinities.
Expr finite_or_zero(Expr value);
// The grid of each slice of x along the axes that are not in `axes`.
Grid dynamic_grid(const Value& x, AxisMask axes, const CodeRange& codes);

// x as it comes back from its code.
Expr fake_quantized(Expr x, const GridExpr& grid, const CodeRange& codes);

struct Bounds {
  Value lo, hi;
};
// The least and the greatest of 0 and the finite values along `axes`, which remain with extent 1.
Bounds bounds_along(const Value& x, AxisMask axes);
constexpr AxisMask first_axes(int count) { return (1U << static_cast<unsigned>(count)) - 1; }
inline Tensor as_tensor(Value value) { return TensorAccess::make(std::move(value)); }
inline Grid grid_for(const Bounds& bounds, const CodeRange& codes) {
  return grid_for(as_tensor(bounds.lo), as_tensor(bounds.hi), codes);
}
inline Expr load_f32(MapBuilder& map, const Value& value) { return cast(map.load(value), DType::f32); }
// A fold keeps its axes, but a map over a single element may have none.
inline Expr load_folded(MapBuilder& map, const Value& folded) {
  return map.load(map.shape().empty() ? folded.viewed({}) : folded);
}
inline Expr load_f32(MapBuilder& map, const Tensor& tensor) { return load_f32(map, value_of(tensor)); }

// A grid as host data, with codes that are centered on 0 unless affine.
QParams qparams_of(const Grid& grid, const CodeRange& codes, const Shape& block);

// Inputs: x, and optionally the earlier lo and hi. Results: lo, hi, scale, zero point; with no axes if all are folded.
struct TrackRangeOp final : OpOf<TrackRangeOp> {
  CodeRange codes;
  AxisMask axes = 0;
  float momentum = 0;  // 0: the range only widens

  const char* name() const override { return "observe"; }
  Form form() const override { return Form::composite; }
  void lower(Lowering& call) const override;
  bool differentiable() const override { return false; }
};
struct TrackedRange {
  Tensor lo, hi;
  Grid grid;
};
TrackedRange track_range(const Tensor& x, const Tensor& lo, const Tensor& hi, AxisMask axes, const CodeRange& codes,
                         float momentum);

// Inputs: x, scale, zero point. The result is u8, or i8 if codes.lo is negative.
struct QuantizeOp final : OpOf<QuantizeOp> {
  CodeRange codes;

  const char* name() const override { return "quantize"; }
  void fields(Fields& show) override { codes.fields(show); }
  void lower(Lowering& call) const override;
  bool differentiable() const override { return false; }
};

// Inputs: codes of any integer dtype, scale, zero point.
struct DequantizeOp final : OpOf<DequantizeOp> {
  const char* name() const override { return "dequantize"; }
  void lower(Lowering& call) const override;
  bool differentiable() const override { return false; }
};

// Inputs: x, scale, zero point.
struct FakeQuantizeOp final : OpOf<FakeQuantizeOp> {
  enum class Gradient : std::uint8_t {
    masked,   // to x, where it is not clipped
    whole,    // to x, which is known not to be clipped
    learned,  // as masked, and to the scale
  };
  CodeRange codes;
  Gradient gradient = Gradient::masked;  // the scale's is divided by sqrt(n * qmax), for n values to a scale
  bool by_bytes = false;                 // see through_bytes()

  const char* name() const override { return "fake_quantize"; }
  void fields(Fields& show) override;
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t /*input*/, Span<bool> /*needs*/) const override { return gradient == Gradient::learned; }
  void derive(Derivation& step) const override;
};
Tensor fake_quantized(const Tensor& x, const Grid& grid, const CodeRange& codes,
                      FakeQuantizeOp::Gradient gradient = FakeQuantizeOp::Gradient::masked);
// x as it comes back from affine bytes, which a plan may keep in its place. So NaN gives 0, except in training.
Tensor through_bytes(const Tensor& x, const Grid& grid);

// Input: x, which is rounded on its dynamic_grid().
struct DynamicFakeQuantizeOp final : OpOf<DynamicFakeQuantizeOp> {
  CodeRange codes;
  AxisMask axes = 0;

  const char* name() const override { return "dynamic_fake_quantize"; }
  Form form() const override { return Form::composite; }
  void fields(Fields& show) override { codes.fields(show("axes", axes)); }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override { step.add(0, step.grad()); }
};

}  // namespace torshq::detail
