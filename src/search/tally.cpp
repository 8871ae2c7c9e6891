#include "search/tally.hpp"

#include <algorithm>
#include <cmath>

namespace torshq::detail {

void PairedTally::add(const SampleScores& baseline, const SampleScores& changed) {
  if (changed.sums.size() != baseline.sums.size()) {
    fail("a metric gave values for ", baseline.sums.size(), " samples of a batch, and then for ", changed.sums.size());
  }
  for (std::size_t sample = 0; sample < baseline.sums.size(); ++sample) {
    add_sample(baseline.sums[sample], changed.sums[sample], baseline.weights[sample]);
  }
}

void PairedTally::add_sample(double baseline, double changed, double weight) {
  const double difference = changed - baseline;
  count_ += weight > 0 ? 1 : 0;
  weight_ += weight;
  baseline_ += baseline;
  changed_ += changed;
  weight_squares_ += weight * weight;
  baseline_squares_ += baseline * baseline;
  difference_squares_ += difference * difference;
  difference_times_weight_ += difference * weight;
  for (const double sum : {baseline, changed}) {
    const double hits = std::round(sum);
    counts_hits_ = counts_hits_ && std::abs(sum - hits) <= 1e-6 * hits && hits <= weight;
  }
}

void PairedTally::add_scaled(const PairedTally& other, double gain) {
  count_ += other.count_;
  weight_ += gain * other.weight_;
  baseline_ += gain * other.baseline_;
  changed_ += gain * other.changed_;
  weight_squares_ += gain * gain * other.weight_squares_;
  baseline_squares_ += gain * gain * other.baseline_squares_;
  difference_squares_ += gain * gain * other.difference_squares_;
  difference_times_weight_ += gain * gain * other.difference_times_weight_;
  counts_hits_ = false;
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

void LoudnessTally::add(const SampleScores& baseline, const SampleScores& changed) {
  for (std::size_t sample = 0; sample < baseline.powers.size(); ++sample) {
    are_shares_ = are_shares_ && baseline.are_shares;
    powers_.add(baseline.powers[sample]);
    octaves_[SamplePowers::octave_of(baseline.powers[sample])].add_sample(baseline.sums[sample], changed.sums[sample],
                                                                          baseline.weights[sample]);
  }
}

// A sample is of a smaller scale only as far as the inputs differ in scale too. Beyond that its output is an answer
// near 0, as a small probability always is, and matters as little as it is small.
double LoudnessTally::level(double input_spread) const {
  constexpr double kLikeLoudness = 10, kKeptWeight = 4;
  const double spread = std::min(powers_.spread(), input_spread);
  return are_shares_ || spread <= kLikeLoudness ? 0 : kKeptWeight * powers_.mean() / spread;
}

PairedTally LoudnessTally::turned_down_to(double level) const {
  PairedTally all;
  for (const auto& [octave, own] : octaves_) all.add_scaled(own, level / std::max(level, powers_.mean_in(octave)));
  return all;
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
