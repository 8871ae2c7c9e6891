#include "search/tally.hpp"

#include <algorithm>
#include <cmath>

namespace torshq::detail {

void PairedTally::add(const SampleScores& baseline, const SampleScores& changed) {
  if (changed.sums.size() != baseline.sums.size()) {
    fail("a metric gave values for ", baseline.sums.size(), " samples of a batch, and then for ", changed.sums.size());
  }
  for (std::size_t sample = 0; sample < baseline.sums.size(); ++sample) {
    const double weight = baseline.weights[sample];
    const double difference = changed.sums[sample] - baseline.sums[sample];
    count_ += weight > 0 ? 1 : 0;
    weight_ += weight;
    baseline_ += baseline.sums[sample];
    changed_ += changed.sums[sample];
    weight_squares_ += weight * weight;
    baseline_squares_ += baseline.sums[sample] * baseline.sums[sample];
    difference_squares_ += difference * difference;
    difference_times_weight_ += difference * weight;
    for (const double sum : {baseline.sums[sample], changed.sums[sample]}) {
      const double hits = std::round(sum);
      counts_hits_ = counts_hits_ && std::abs(sum - hits) <= 1e-6 * hits && hits <= weight;
    }
  }
}

double PairedTally::typical_sum() const { return std::sqrt(baseline_squares_ / count_); }

// The interval is that of a ratio estimator, by the delta method. Flips are rare, so their number says little about
// their variance: as in Wilson's interval, about two are added in each direction.
Comparison PairedTally::comparison(Formula formula, Metric::Better better, double flip) const {
  const auto finished = [&](double mean) { return formula == Formula::perplexity ? std::exp(mean) : mean; };
  const double baseline = finished(baseline_ / weight_);
  const auto drop_at = [&](double mean) {
    return better == Metric::Better::higher ? baseline - finished(mean) : finished(mean) - baseline;
  };
  const double mean = changed_ / weight_;
  Comparison result{baseline, finished(mean), drop_at(mean), {}};
  if (count_ < 2) return result;

  const double shift = (changed_ - baseline_) / weight_;
  const double residuals = difference_squares_ - 2 * shift * difference_times_weight_ + shift * shift * weight_squares_;
  const double seen = std::sqrt(std::max(0.0, residuals) * count_ / (count_ - 1));
  const double reach = kDeviationsAt95 * std::hypot(seen, kDeviationsAt95 * flip) / weight_;
  const double below = drop_at(mean - reach), above = drop_at(mean + reach);
  result.interval = ConfidenceInterval{std::min(below, above), std::max(below, above)};
  // Nothing is closer to the float model than itself.
  if (formula >= Formula::agreement) result.interval->lo = std::max(result.interval->lo, std::min(0.0, result.drop));
  return result;
}

double standard_error(double drop, const std::optional<ConfidenceInterval>& interval) {
  return interval ? (interval->hi - drop) / kDeviationsAt95 : 0;
}

double deviations_at(double confidence) {
  double below = 0, above = 9;
  for (int halving = 0; halving < 50; ++halving) {
    const double middle = (below + above) / 2;
    (std::erfc(-middle / std::sqrt(2.0)) / 2 < confidence ? below : above) = middle;
  }
  return below;
}

}  // namespace torshq::detail
