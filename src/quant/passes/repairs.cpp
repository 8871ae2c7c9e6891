#include "quant/passes/repairs.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <tuple>

#include "formats/rotation.hpp"
#include "ops/layers/products.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "quant/observe/range_statistics.hpp"
#include "quant/weight_quantizer.hpp"

namespace torshq::detail {
namespace {

std::vector<float> geometric_steps(double first, double last, int count) {
  std::vector<float> steps;
  for (int index = 0; index < count; ++index) {
    steps.push_back(static_cast<float>(first * std::pow(last / first, index / (count - 1.0))));
  }
  return steps;
}

// Feedback widens the values to be rounded, so a scale that was already the best for plain rounding must grow, and a
// min-max one has room to shrink.
std::vector<float> scale_multipliers(const LayerSettings& settings) {
  const Scheme& scheme = settings.precision.weights;
  if (!settings.compensates() || scheme.bits() > 6) return {1};
  if (!is_scaled_by_range(scheme)) return geometric_steps(1, scheme.bits() == 1 ? 3.2 : 2.2, 7);
  if (RangeMethod{settings.weight_range}.needs_histogram()) {
    return scheme.bits() > 3 ? geometric_steps(1, 1.2, 3) : geometric_steps(1, 2, 7);
  }
  constexpr double kLeast[] = {0.3, 0.35, 0.5, 0.65, 0.78, 0.85};
  const double least = kLeast[scheme.bits() - 1];
  if (scheme.granularity() == Scheme::Granularity::tensor) return geometric_steps(least * least, 1, 7);
  if (scheme.granularity() == Scheme::Granularity::group && scheme.bits() > 3)
    return geometric_steps(std::sqrt(least), 1, 3);
  return geometric_steps(least, 1, scheme.bits() > 4 ? 3 : 7);
}

// How far a repair goes. The first leaves the weights at their nearest codes.
struct RoundingStrength {
  bool fits_scales = false;
  float compensation = 0;
  bool corrects_bias = false;

  RoundingProblem applied_to(RoundingProblem problem) const {
    static constexpr float kUnchanged[] = {1};
    problem.compensation *= compensation;
    problem.refit = problem.refit && fits_scales;
    problem.pair_safe = problem.pair_safe && fits_scales;  // the nearest codes are so already
    if (!fits_scales) problem.multipliers = {kUnchanged, 1};
    return problem;
  }
};

// By more than chance would give: about two standard errors, and more of them for few vectors.
bool is_clearly_less(const std::vector<float>& errors, const std::vector<float>& plain) {
  const auto count = static_cast<double>(errors.size());
  double sum = 0, squares = 0;
  for (std::size_t at = 0; at < errors.size(); ++at) {
    const double gain = static_cast<double>(plain[at]) - errors[at];
    sum += gain;
    squares += gain * gain;
  }
  return count > 1 &&
         sum > (2 + 6 / count) * std::sqrt(std::max(squares - sum * sum / count, 0.0) * count / (count - 1));
}

// Rows are rounded apart from each other, so a few stand for all.
RoundingStrength best_on_held_out(RoundingProblem problem, InputMoments& moments) {
  const InputMoments::Factors& inputs = moments.factors();
  constexpr std::size_t kRows = 48;
  constexpr double kLeastGain = 0.99;  // for a weaker repair to be preferred
  if (!inputs.held_out.defined()) return {};
  std::vector<float> weights, scales, zeros;
  if (inputs.of_rest.size() == 1 && problem.rows > kRows) {
    const std::size_t per_row = problem.scales.size() / problem.rows;
    for (std::size_t pick = 0; pick < kRows; ++pick) {
      const std::size_t row = pick * problem.rows / kRows;
      weights.insert(weights.end(), &problem.weights[row * problem.depth],
                     &problem.weights[row * problem.depth] + problem.depth);
      scales.insert(scales.end(), &problem.scales[row * per_row], &problem.scales[row * per_row] + per_row);
      zeros.insert(zeros.end(), &problem.zeros[row * per_row], &problem.zeros[row * per_row] + per_row);
    }
    problem.rows = kRows;
    problem.weights = weights;
    if (per_row > 0) std::tie(problem.scales, problem.zeros) = std::pair(Span<float>(scales), Span<float>(zeros));
  }
  problem.inputs = inputs.of_rest;
  problem.wants_misses = true;
  const Tensor vectors = permute(inputs.held_out, {1, 2, 0});
  const std::int64_t groups = vectors.size(0), rows = static_cast<std::int64_t>(problem.rows) / groups;
  // For each vector.
  const auto errors_of = [&](const RoundedWeights& rounded, bool corrects) {
    const Tensor misses = matmul(tensor(rounded.misses, {groups, rows, vectors.size(1)}, vectors.device()), vectors);
    return sum(square(corrects ? misses - tensor(rounded.bias, {groups, rows, 1}, vectors.device()) : misses), {0, 1})
        .to_vector();
  };
  RoundingStrength best;
  const std::vector<float> plain = errors_of(round_weights(best.applied_to(problem)), false);
  double least = std::numeric_limits<double>::infinity();
  for (RoundingStrength strength : {RoundingStrength{true, 1}, {true, 0.5F}, {true, 0}}) {
    if (problem.compensation == 0 && strength.compensation > 0) continue;
    const RoundedWeights rounded = round_weights(strength.applied_to(problem));
    for (const bool corrects : {true, false}) {
      if (corrects && !moments.has_one_mean) continue;
      strength.corrects_bias = corrects;
      const std::vector<float> errors = errors_of(rounded, corrects);
      const double error = std::accumulate(errors.begin(), errors.end(), 0.0);
      if (!(error < least * kLeastGain) || !is_clearly_less(errors, plain)) continue;
      least = error;
      best = strength;
    }
  }
  return best;
}

std::vector<float> factors_by_column(const LayerGeometry& geometry, const Tensor& input_factors) {
  const Shape by_tap = {geometry.groups(), geometry.taps(), geometry.depth() / geometry.taps()};
  return input_factors.defined() ? expand(reshape(input_factors, {by_tap[0], 1, by_tap[2]}), by_tap).to_vector()
                                 : std::vector<float>(static_cast<std::size_t>(by_tap.numel()), 1);
}

}  // namespace

InputRotation::InputRotation(const LayerGeometry& geometry, const Tensor& input_factors, Tensor rotation)
    : column_factors_(factors_by_column(geometry, input_factors)), rotation_(std::move(rotation)) {}

std::vector<InputFactor> InputRotation::of(Span<InputFactor> inputs) const {
  const std::vector<float> entries = rotation_.to_vector();
  std::vector<InputFactor> rotated;
  for (const InputFactor& input : inputs) {
    const Span<float> factors(&column_factors_[rotated.size() * input.order.size()], input.order.size());
    rotated.push_back(input.finite ? input.rotated(factors, entries, static_cast<std::size_t>(rotation_.size(0)))
                                   : input);
  }
  return rotated;
}

Tensor InputRotation::of_vectors(const Tensor& vectors) const {
  return rotated_runs(vectors * tensor(column_factors_, {vectors.size(1), vectors.size(2)}, vectors.device()),
                      rotation_);
}

void require_finite_inputs(const Layer& layer, Span<InputFactor> inputs) {
  if (std::any_of(inputs.begin(), inputs.end(), [](const InputFactor& input) { return !input.finite; })) {
    fail("layer \"", layer.name, "\" cannot be repaired: the squares of its inputs overflow f32");
  }
}

RoundedGroups repair_groups(const Layer& layer, const LayerSettings& settings, const Tensor& matrix,
                            const Tensor& input_factors, Span<InputFactor> inputs) {
  require_finite_inputs(layer, inputs);
  const std::vector<float> weights = matrix.to_vector(), factors = factors_by_column(layer.geometry, input_factors);
  const auto depth = static_cast<std::size_t>(layer.geometry.depth());
  return round_groups(
      {settings.precision.weights, weights.size() / depth, depth, weights, inputs, factors, settings.compensates()});
}

RepairedWeights repair_rounding(const Layer& layer, const LayerSettings& settings, const Tensor& matrix,
                                const Tensor& input_factors, const Grid& grid, Span<InputFactor> inputs,
                                InputMoments* judge) {
  const LayerGeometry& geometry = layer.geometry;
  require_finite_inputs(layer, inputs);
  const std::vector<float> column_factors = factors_by_column(geometry, input_factors);
  const std::vector<float> weights = matrix.to_vector();
  const std::vector<float> scales = grid.scale.to_vector();
  const std::vector<float> zeros = grid.zero.to_vector();
  const std::vector<float> multipliers = scale_multipliers(settings);
  const Scheme& scheme = settings.precision.weights;
  const CodeRange codes = CodeRange::of(scheme);
  const auto depth = static_cast<std::size_t>(geometry.depth());
  const RoundingProblem problem{weights.size() / depth,
                                depth,
                                weights,
                                inputs,
                                column_factors,
                                scales,
                                zeros,
                                scheme.group_size() > 0 ? static_cast<std::size_t>(scheme.group_size()) : depth,
                                codes.lo,
                                codes.hi,
                                codes.binary,
                                settings.precision.pair_safe,
                                settings.compensates() ? 1.0F : 0.0F,
                                settings.repairs.refit,
                                multipliers};
  const RoundingStrength strength =
      judge != nullptr ? best_on_held_out(problem, *judge) : RoundingStrength{true, 1, true};
  if (!strength.fits_scales) {
    return {input_factors.defined() ? geometry.columns_over(matrix, input_factors) : matrix, grid.scale,
            full({geometry.rows()}, 0, DType::f32, matrix.device())};
  }
  RoundedWeights rounded = round_weights(strength.applied_to(problem));
  if (!strength.corrects_bias) std::fill(rounded.bias.begin(), rounded.bias.end(), 0.0F);
  const Device device = matrix.device();
  return {tensor(rounded.latent, matrix.shape(), device), tensor(rounded.scales, grid.scale.shape(), device),
          tensor(rounded.bias, {geometry.rows()}, device)};
}

}  // namespace torshq::detail
