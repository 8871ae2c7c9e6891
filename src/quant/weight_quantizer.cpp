#include "quant/weight_quantizer.hpp"

#include <limits>

#include "kernels/levels.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "quant/observe/range_statistics.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

constexpr float kPairSafeSteps = 127.99F;

Expr magnitude_of(Expr value) { return unary(Opcode::abs, value); }

// The greatest magnitudes in each block: of single weights, and of the sums of neighbours. Either may be absent.
struct WeightPeaks {
  WeightPeaks(const Value& blocked, AxisMask axes, bool wants_singles, bool wants_pairs) {
    const int last = blocked.rank() - 1;
    const std::int64_t length = blocked.shape()[last];
    if (wants_pairs && length > 1 && (axes >> static_cast<unsigned>(last) & 1U) != 0) {
      const Value even = blocked.viewed(blocked.layout.narrowed(last, 0, length / 2, 2));
      MapBuilder map({&even}, axes);
      const Expr first = map.load(even);
      const Expr second = map.load(blocked.viewed(blocked.layout.narrowed(last, 1, length / 2, 2)));
      pairs = map.fold(magnitude_of(first + second), Fold::max);
      if (wants_singles && length % 2 == 0) {
        singles = map.fold(binary(Opcode::max, magnitude_of(first), magnitude_of(second)), Fold::max);
      }
      map.submit();
    }
    if (!wants_singles || singles.present()) return;
    MapBuilder map({&blocked}, axes);
    singles = map.fold(magnitude_of(map.load(blocked)), Fold::max);
    map.submit();
  }

  Value singles, pairs;
};

// Inputs: blocked weights; then for mean_magnitude an optional mask of those that count, and for kept_magnitude the
// scale at which codes are told from 0. Results: scale, zero point.
struct WeightScaleOp final : OpOf<WeightScaleOp> {
  using Rule = NumberFormat::ScaleRule;
  Rule rule = Rule::range;   // by min-max
  bool floor_alone = false;  // the least pair-safe scale
  CodeRange codes;
  AxisMask axes = 0;
  bool pair_safe = false;
  Shape grid_shape;

  const char* name() const override { return "weight_scale"; }
  Form form() const override { return Form::composite; }
  bool differentiable() const override { return false; }

  void lower(Lowering& call) const override {
    MapBuilder map(call.value(0).device(), grid_shape);
    call.give(map.store(rule == Rule::range ? by_peaks(map, call) : by_mean(map, call)));
    call.give(map.store(map.constant(0)));
    map.submit();
  }

  Expr by_peaks(MapBuilder& map, const Lowering& call) const {
    const WeightPeaks peaks(call.value(0), axes, !floor_alone, pair_safe);
    const Expr floor = peaks.pairs.present() ? load_folded(map, peaks.pairs) / kPairSafeSteps : map.constant(0);
    if (floor_alone) return binary(Opcode::min, floor, map.constant(kLargestScale));
    return usable_scale(binary(Opcode::max, load_folded(map, peaks.singles) / codes.steps(), floor));
  }

  Expr by_mean(MapBuilder& map, const Lowering& call) const {
    const Value& weights = call.value(0);
    MapBuilder sums({&weights}, axes);
    const Expr magnitude = magnitude_of(sums.load(weights));
    Expr counted = call.has(1) ? sums.load(call.value(1)) : sums.constant(1);
    if (rule == Rule::kept_magnitude) counted = cast(magnitude * 2 > counted, DType::f32);
    const Value total = sums.fold(magnitude * counted, Fold::sum);
    const Value count = sums.fold(counted, Fold::sum);
    sums.submit();
    const Expr mean = load_folded(map, total) / load_folded(map, count);
    // Where every weight has shrunk to code 0, so must the scale.
    return clip(
        rule == Rule::kept_magnitude ? choose(load_folded(map, count) == 0, map.load(call.value(1)) / 2, mean) : mean,
        kSmallestScale, kLargestScale);
  }
};

Grid scale_by_rule(const Scheme& scheme, const WeightQuantizer& quantizer, bool pair_safe, const Tensor& blocked,
                   const Tensor& extra, bool floor_alone = false) {
  WeightScaleOp op;
  op.rule = NumberFormat::of(scheme).scales.rule;
  op.floor_alone = floor_alone;
  op.codes = quantizer.codes();
  op.axes = quantizer.blocks().shared_axes();
  op.pair_safe = pair_safe;
  op.grid_shape = quantizer.blocks().grid_shape();
  const Results results = apply_op(op, {blocked, extra});
  return {results[0], results[1]};
}

}  // namespace

WeightQuantizer::WeightQuantizer(const LayerGeometry& geometry, const LayerSettings& settings)
    : scheme_(settings.precision.weights),
      range_(settings.weight_range),
      percentile_(settings.percentile),
      pair_safe_(settings.precision.pair_safe),
      matrix_shape_{geometry.rows(), geometry.depth()},
      blocks_(matrix_shape_, Blocks::block_of(scheme_, 2, 0)),
      codes_(CodeRange::of(scheme_)) {}

Shape WeightQuantizer::scales_shape() const {
  if (is_nested(scheme_)) return {matrix_shape_[0], 1};
  const std::int64_t rows = blocks_.count() == 1 ? 1 : matrix_shape_[0];
  return {rows, blocks_.count() / rows};
}

Grid WeightQuantizer::follow(const Tensor& blocked, const Grid& earlier) const {
  if (codes_.affine) return track_range(blocked, {}, {}, blocks_.shared_axes(), codes_, 0).grid;
  const NumberFormat::ScaleRule rule = NumberFormat::of(scheme_).scales.rule;
  Tensor extra = rule == NumberFormat::ScaleRule::kept_magnitude ? earlier.scale : Tensor();
  if (rule == NumberFormat::ScaleRule::mean_magnitude && blocks_.padding() > 0) {
    extra = blocks_.split(ones(matrix_shape_, blocked.device()));
  }
  return scale_by_rule(scheme_, *this, pair_safe_, blocked, extra);
}

Grid WeightQuantizer::pair_safe(const Tensor& blocked, const Grid& grid) const {
  if (!pair_safe_) return grid;
  return {maximum(grid.scale, scale_by_rule(scheme_, *this, true, blocked, {}, true).scale), grid.zero};
}

// Tries shrinking each block's range, further the fewer codes there are, and keeps what errs least.
Grid WeightQuantizer::least_error_grid(const Tensor& blocked) const {
  constexpr int kCandidates = 24;
  constexpr float kMostShrinkage[] = {0.9F, 0.85F, 0.75F, 0.65F, 0.5F, 0.4F, 0.25F, 0.2F};
  const Value& weights = value_of(blocked);
  const Bounds widest = bounds_along(weights, blocks_.shared_axes());
  Tensor least_error;
  Grid best;
  for (int candidate = 0; candidate < kCandidates; ++candidate) {
    const float factor = 1 - kMostShrinkage[scheme_.bits() - 1] * static_cast<float>(candidate) / kCandidates;
    const Grid grid = grid_for(as_tensor(widest.lo) * factor, as_tensor(widest.hi) * factor, codes_);
    MapBuilder map({&weights}, blocks_.shared_axes());
    const Expr weight = map.load(weights);
    const Expr miss = fake_quantized(weight, load_grid(map, grid), codes_) - weight;
    const Tensor error = as_tensor(map.fold(miss * miss, Fold::sum));
    map.submit();
    if (candidate == 0) {
      best = grid;
      least_error = error;
      continue;
    }
    const Tensor better = error < least_error;
    best = {where(better, grid.scale, best.scale), where(better, grid.zero, best.zero)};
    least_error = minimum(error, least_error);
  }
  return {reshape(best.scale, blocks_.grid_shape()), reshape(best.zero, blocks_.grid_shape())};
}

Grid WeightQuantizer::grid_from_host(const Tensor& matrix) const {
  const Tensor blocked = blocks_.split(matrix, std::numeric_limits<float>::quiet_NaN());
  const std::vector<float> values = as_tensor(blocks_.as_rows(value_of(blocked))).to_vector();
  const std::size_t length = values.size() / static_cast<std::size_t>(blocks_.count());
  std::vector<Interval> ranges;
  for (std::size_t first = 0; first < values.size(); first += length) {
    const Span<float> block(&values[first], length);
    if (!is_scaled_by_range(scheme_)) {
      MagnitudeSums sums = magnitude_sums_for(scheme_, Distribution::kFineBins / 4);
      sums.add(block);
      ranges.push_back(sign_range(sums, scheme_));
    } else {
      ranges.push_back(RangeMethod{range_, percentile_}.choose(Distribution::of(block), codes_));
    }
  }
  return grid_for(upload_ranges(ranges, blocks_.grid_shape(), value_of(matrix).device()), codes_);
}

Grid WeightQuantizer::choose(const Tensor& matrix) const {
  if (!is_scaled_by_range(scheme_)) return grid_from_host(matrix);
  const Tensor blocked = blocks_.split(matrix);
  if (!RangeMethod{range_}.needs_histogram()) return follow(blocked);
  return pair_safe(blocked, range_ == Range::mse ? least_error_grid(blocked) : grid_from_host(matrix));
}

WeightCodes WeightQuantizer::encode(const Tensor& blocked, const Grid& grid) const {
  QuantizeOp op;
  op.codes = codes_;
  WeightCodes encoded{scheme_.bits(),
                      scheme_.group_size(),
                      blocks_.join(apply_one(op, {blocked, grid.scale, grid.zero})),
                      reshape(grid.scale, scales_shape()),
                      {}};
  if (!codes_.affine) return encoded;
  encoded.codes = (encoded.codes * stretch() - shift()).to(DType::i8);
  encoded.scales = encoded.scales / stretch();
  encoded.zeros = reshape(grid.zero, scales_shape()) * stretch() - shift();
  return encoded;
}

QParams WeightQuantizer::qparams(const WeightCodes& encoded) const {
  const Tensor scales = encoded.multiples.defined()
                            ? encoded.scales.to(Device::cpu()) * encoded.multiples / LevelNumbers::kWhole
                            : encoded.scales;
  const Tensor zeros = codes_.affine ? (encoded.zeros + shift()) / stretch() : zeros_like(scales);
  return qparams_of({scales * stretch(), zeros}, codes_,
                    Blocks::spelled_out(Blocks::block_of(scheme_, 2, 0), matrix_shape_));
}

}  // namespace torshq::detail
