// SmoothQuant, with its strength chosen for each layer.
#include <algorithm>
#include <cmath>

#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "quant/observe/range_statistics.hpp"
#include "quant/passes/repairs.hpp"
#include "quant/weight_quantizer.hpp"

namespace torshq::detail {
namespace {

// Each magnitude's logarithm, about their mean. A channel that was silent in calibration may not stay so, and must not
// be amplified without limit.
std::vector<double> relative_logarithms(const std::vector<float>& magnitudes) {
  constexpr double kQuietest = -3;
  double sum = 0;
  double count = 0;
  for (const float magnitude : magnitudes) {
    if (magnitude <= 0) continue;
    sum += std::log(magnitude);
    ++count;
  }
  std::vector<double> logarithms;
  for (const float magnitude : magnitudes) {
    logarithms.push_back(magnitude > 0 ? std::clamp(std::log(magnitude) - sum / count, kQuietest, 20.0) : 0);
  }
  return logarithms;
}

class SmoothingSearch {
 public:
  SmoothingSearch(const LayerGeometry& geometry, const LayerSettings& settings, const Tensor& matrix,
                  const RangeStatistics& channels)
      : geometry_(geometry), settings_(settings), matrix_(matrix), seen_(channels.read()) {
    // A static range must hold every value, and a dynamic one only those of a typical row.
    constexpr float kTypicalPeak = 3;
    for (std::size_t channel = 0; channel < seen_.lo.size(); ++channel) {
      const float peak = std::max(-seen_.lo[channel], seen_.hi[channel]);
      const float count = std::max(static_cast<float>(seen_.count[channel]), 1.0F);
      deviations_.push_back(std::min(std::sqrt(seen_.squares[channel] / count), peak));
      peaks_.push_back(settings.has_static_input() ? peak : std::min(peak, kTypicalPeak * deviations_.back()));
    }
    const std::int64_t groups = geometry.groups();
    const Tensor by_channel = reshape(matrix, {groups, -1, geometry.input_channels() / groups});
    input_logarithms_ = relative_logarithms(peaks_);
    weight_logarithms_ = relative_logarithms(amax(abs(by_channel), 1).to_vector());
  }

  std::vector<float> factors(double input_power, double weight_power) const {
    std::vector<float> result;
    for (std::size_t channel = 0; channel < peaks_.size(); ++channel) {
      result.push_back(static_cast<float>(
          std::exp(weight_power * weight_logarithms_[channel] - input_power * input_logarithms_[channel])));
    }
    return result;
  }

  // The squared error of the outputs, if the inputs and all rounding errors were uncorrelated.
  double predicted_error(const std::vector<float>& factors) const {
    const Shape shape = {geometry_.input_channels()};
    const Tensor placed = tensor(factors, shape, matrix_.device());
    const Tensor smoothed = geometry_.columns_over(matrix_, placed);
    LayerSettings plain = settings_;
    plain.weight_range = Range::min_max;
    const WeightQuantizer quantizer(geometry_, plain);
    const Blocks& blocks = quantizer.blocks();
    const Tensor miss =
        blocks.join(fake_quantized(blocks.split(smoothed), quantizer.choose(smoothed), quantizer.codes())) - smoothed;
    const Tensor from_weights =
        sum(square(geometry_.columns_times(miss, tensor(deviations_, shape, matrix_.device()) * placed)));
    const double step = input_step(factors);
    return from_weights.item<double>() + step * step / 12 * sum(square(smoothed)).item<double>();
  }

 private:
  double input_step(const std::vector<float>& factors) const {
    if (settings_.precision.activations.is_float()) return 0;
    double lo = 0;
    double hi = 0;
    for (std::size_t channel = 0; channel < factors.size(); ++channel) {
      lo = std::min<double>(lo, std::max(seen_.lo[channel], -peaks_[channel]) * factors[channel]);
      hi = std::max<double>(hi, std::min(seen_.hi[channel], peaks_[channel]) * factors[channel]);
    }
    const CodeRange codes = CodeRange::of(settings_.precision.activations);
    return (codes.affine ? hi - lo : std::max(hi, -lo)) / codes.steps();
  }

  const LayerGeometry& geometry_;
  const LayerSettings& settings_;
  const Tensor& matrix_;
  RangeSummary seen_;
  std::vector<float> peaks_, deviations_;
  std::vector<double> input_logarithms_, weight_logarithms_;
};

}  // namespace

std::vector<float> smoothing_factors(const LayerGeometry& geometry, const LayerSettings& settings, const Tensor& matrix,
                                     const RangeStatistics& channels) {
  // Powers of the input's and of the weight's magnitudes. The first leaves the layer alone.
  constexpr double kPowers[][2] = {{0, 0},     {0.25, 0},    {0.25, 0.25}, {0.5, 0}, {0.35, 0.65},
                                   {0.5, 0.5}, {0.65, 0.35}, {0.8, 0.2},   {1, 0}};
  const SmoothingSearch search(geometry, settings, matrix, channels);
  std::vector<float> best;
  double least = 0;
  for (const auto& powers : kPowers) {
    std::vector<float> factors = search.factors(powers[0], powers[1]);
    const double error = search.predicted_error(factors);
    if (!best.empty() && !(error < least)) continue;
    least = error;
    best = std::move(factors);
  }
  return best;
}

}  // namespace torshq::detail
