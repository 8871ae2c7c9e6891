// Scores sample by sample, and their sums over any amount of data in fixed memory.
#pragma once
#include <map>
#include <optional>
#include <vector>

#include "search/loudness.hpp"
#include "search/metric_rule.hpp"

namespace torshq::detail {

inline constexpr double kDeviationsAt95 = 1.959964;

// A score is the sum of the sums over the sum of the weights. A sequence's weight is the number of its labels.
struct SampleScores {
  std::vector<double> sums, weights;
  std::vector<double> powers = {};  // of the float output, where loud samples may have to be turned down
  bool are_shares = false;          // that output lies from 0 to 1
};

// Compares two runs on the same samples. The weights are the first run's.
class PairedTally {
 public:
  void add(const SampleScores& baseline, const SampleScores& changed);
  void add_sample(double baseline, double changed, double weight);
  void add_scaled(const PairedTally& other, double gain);  // as if its sums and weights were that much larger

  double count() const { return count_; }  // of the samples that have any weight
  double weight() const { return weight_; }
  bool differs() const { return difference_squares_ != 0; }
  // Whether every sum so far could be a count of hits among its weight.
  bool counts_hits() const { return counts_hits_; }
  double typical_sum() const;

  // It needs some weight. `flip` is what one unseen flip would add to a sum: 0 where scores change smoothly.
  Comparison comparison(Formula formula, Metric::Better better, double flip) const;

 private:
  double count_ = 0, weight_ = 0, baseline_ = 0, changed_ = 0;
  double weight_squares_ = 0, baseline_squares_ = 0, difference_squares_ = 0, difference_times_weight_ = 0;
  bool counts_hits_ = true;
};

// A divergence's tally for each octave of loudness, so that all of the data decides which samples are loud.
class LoudnessTally {
 public:
  void add(const SampleScores& baseline, const SampleScores& changed);
  // The power that louder samples are turned down to, or 0 where they are of like loudness.
  double level(double input_spread) const;
  PairedTally turned_down_to(double level) const;

 private:
  SamplePowers powers_;
  std::map<int, PairedTally> octaves_;
  bool are_shares_ = true;
};

double standard_error(double drop, const std::optional<ConfidenceInterval>& interval);  // 0 without an interval
// How many standard deviations above its mean a normal variable stays below with this probability, of 0.5 or more.
double deviations_at(double confidence);

}  // namespace torshq::detail
