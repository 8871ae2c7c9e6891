// SmoothQuant. Each layer fits every strength to half of the samples, and takes the one that does best on the others.
#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/number_format.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "quant/observe/range_statistics.hpp"
#include "quant/passes/repairs.hpp"
#include "quant/weight_quantizer.hpp"

namespace torshq::detail {
namespace {

// Each magnitude's logarithm, about their mean.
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

float quantile_among(std::vector<float> values, double share) {
  const auto place = values.begin() + static_cast<std::ptrdiff_t>(share * static_cast<double>(values.size() - 1));
  std::nth_element(values.begin(), place, values.end());
  return *place;
}

struct SmoothingStrength {
  double input_power = 0, weight_power = 0;
  // A channel that was quiet may not stay so. Each is taken to be as loud as this share of the channels were, times a
  // margin.
  double least_rank = 0;
  float margin = 1;
};

// What some samples showed of each channel.
struct ChannelSummary {
  ChannelSummary(const RangeStatistics& statistics, bool is_static) : seen(statistics.read()) {
    // A static range must hold every value, and a dynamic one only those of a typical row.
    constexpr float kTypicalPeak = 3;
    for (std::size_t channel = 0; channel < seen.lo.size(); ++channel) {
      const float peak = std::max(-seen.lo[channel], seen.hi[channel]);
      const float count = std::max(static_cast<float>(seen.count[channel]), 1.0F);
      deviations.push_back(std::min(std::sqrt(seen.squares[channel] / count), peak));
      peaks.push_back(is_static ? peak : std::min(peak, kTypicalPeak * deviations.back()));
      crests.push_back(peak > 0 ? std::min(peak / deviations.back(), count) : count);
    }
  }

  // Channels that fire seldom, as after a GELU, tell little of their next peak.
  bool is_sparse() const { return quantile_among(crests, 0.75) > 8; }

  // The mean square of what lies beyond `level`, for an exponential tail that ends at this peak.
  double clipped_energy(std::size_t channel, double peak, double level) const {
    if (!(peak > level)) return 0;
    const auto count = static_cast<double>(seen.count[channel]);
    const double beyond = 1 - level / peak, decay = std::log(count + 2);
    const double tail = std::max(beyond * beyond, 2 * (std::exp(decay * beyond) - 1) / (decay * decay)) * peak * peak;
    return std::min(tail, beyond * beyond * seen.squares[channel]) / count;
  }

  RangeSummary seen;
  std::vector<float> peaks, deviations, crests;
};

class SmoothingSearch {
 public:
  SmoothingSearch(const LayerGeometry& geometry, const LayerSettings& settings, const Tensor& matrix)
      : geometry_(geometry), settings_(settings), matrix_(matrix) {
    constexpr std::int64_t kRows = 128;  // stand for all, where each has its own scale
    const std::int64_t groups = geometry.groups(), channels = geometry.input_channels() / groups;
    weight_logarithms_ = relative_logarithms(amax(abs(reshape(matrix, {groups, -1, channels})), 1).to_vector());
    if (groups == 1 && geometry.rows() > kRows &&
        settings.precision.weights.granularity() != Scheme::Granularity::tensor) {
      matrix_ = lasting(contiguous(slice(matrix, 0, 0, geometry.rows(), geometry.rows() / kRows)));
      geometry_ = {LayerKind::convolution, {matrix_.size(0), channels, 1, geometry.taps()}};
    }
    column_squares_ = sum(square(reshape(matrix_, {groups, -1, channels})), 1).to_vector();
    settings_.weight_range = Range::min_max;
    Scheme& weights = settings_.precision.weights;
    if (is_searched(weights))
      weights = Scheme::per_group(weights.bits(), weights.group_size());  // errs alike, and is quick
  }

  std::vector<float> factors(const SmoothingStrength& strength, const ChannelSummary& fitted) const {
    const float least = quantile_among(fitted.peaks, strength.least_rank) * strength.margin;
    std::vector<float> result = fitted.peaks;
    for (float& peak : result) peak = std::max(peak, least);
    const std::vector<double> input_logarithms = relative_logarithms(result);
    float reach = 0;
    for (std::size_t channel = 0; channel < result.size(); ++channel) {
      result[channel] = static_cast<float>(std::exp(strength.weight_power * weight_logarithms_[channel] -
                                                    strength.input_power * input_logarithms[channel]));
      reach = std::max(reach, result[channel] * fitted.peaks[channel]);
    }
    for (float& factor : result) factor = least > 0 ? std::min(factor, reach / least) : factor;
    return result;
  }

  // The squared error of the outputs, if the inputs and all rounding errors were uncorrelated.
  double error(const SmoothingStrength& strength, const ChannelSummary& fitted, const ChannelSummary& held_out) const {
    const std::vector<float> chosen = factors(strength, fitted);
    const Shape shape = {geometry_.input_channels()};
    const Tensor placed = tensor(chosen, shape, matrix_.device());
    const Tensor smoothed = geometry_.columns_over(matrix_, placed);
    const WeightQuantizer quantizer(geometry_, settings_);
    const Blocks& blocks = quantizer.blocks();
    const Tensor miss =
        blocks.join(fake_quantized(blocks.split(smoothed), quantizer.choose(smoothed), quantizer.codes())) - smoothed;
    const Tensor heard = geometry_.columns_times(miss, tensor(held_out.deviations, shape, matrix_.device()) * placed);
    return sum(square(heard)).item<double>() + input_error(chosen, fitted, held_out);
  }

 private:
  double input_error(const std::vector<float>& factors, const ChannelSummary& fitted,
                     const ChannelSummary& held_out) const {
    if (settings_.precision.activations.is_float()) return 0;
    const ChannelSummary& ranged = settings_.has_static_input() ? fitted : held_out;
    double lo = 0;
    double hi = 0;
    for (std::size_t channel = 0; channel < factors.size(); ++channel) {
      lo = std::min<double>(lo, std::max(ranged.seen.lo[channel], -ranged.peaks[channel]) * factors[channel]);
      hi = std::max<double>(hi, std::min(ranged.seen.hi[channel], ranged.peaks[channel]) * factors[channel]);
    }
    const CodeRange codes = CodeRange::of(settings_.precision.activations);
    if (!codes.affine) lo = -(hi = std::max(hi, -lo));
    const double step = (codes.affine ? hi - lo : hi) / codes.steps();
    double error = 0;
    for (std::size_t channel = 0; channel < factors.size(); ++channel) {
      const double factor = factors[channel];
      double energy = step * step / (12 * factor * factor);
      if (settings_.has_static_input()) {
        energy += std::max(held_out.clipped_energy(channel, held_out.seen.hi[channel], hi / factor),
                           held_out.clipped_energy(channel, -held_out.seen.lo[channel], -lo / factor));
      }
      error += energy * column_squares_[channel];
    }
    return error;
  }

  LayerGeometry geometry_;
  LayerSettings settings_;
  Tensor matrix_;
  std::vector<float> column_squares_;
  std::vector<double> weight_logarithms_;
};

}  // namespace

std::vector<float> smoothing_factors(const LayerGeometry& geometry, const LayerSettings& settings, const Tensor& matrix,
                                     const LayerStatistics& statistics) {
  constexpr double kPowers[][2] = {{0.25, 0},  {0.25, 0.25}, {0.5, 0},   {0.35, 0.65},
                                   {0.5, 0.5}, {0.65, 0.35}, {0.8, 0.2}, {1, 0}};
  constexpr double kLeastGain = 0.95;  // over no smoothing, since the errors are only estimates
  const bool is_static = settings.has_static_input();
  const SmoothingSearch search(geometry, settings, matrix);
  const ChannelSummary all(*statistics.channels, is_static);
  if (statistics.halves[0]->count() == 0 || statistics.halves[1]->count() == 0) return search.factors({}, all);

  const ChannelSummary first(*statistics.halves[0], is_static), second(*statistics.halves[1], is_static);
  const auto error_of = [&](const SmoothingStrength& strength) {
    return search.error(strength, first, second) + search.error(strength, second, first);
  };
  SmoothingStrength best;
  double least = kLeastGain * error_of(best);
  const auto consider = [&](const SmoothingStrength& strength) {
    const double error = error_of(strength);
    if (!(error < least)) return;
    least = error;
    best = strength;
  };
  // Which of a sparse input's channels fire depends on the subject, and both halves may have the same subjects. So
  // only those channels are turned down that are far louder than any other could become.
  const bool is_sparse = all.is_sparse();
  for (const auto& [input_power, weight_power] : kPowers) {
    consider(is_sparse ? SmoothingStrength{input_power, weight_power, 0.99, 3}
                       : SmoothingStrength{input_power, weight_power, 0.9});
    if (!is_sparse) consider({input_power, weight_power, 0});
  }
  return search.factors(best, all);
}

}  // namespace torshq::detail
