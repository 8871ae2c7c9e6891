// Reasons why a score may mislead, or a budget cannot be known to hold.
#pragma once
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "search/formulas.hpp"
#include "train/feed.hpp"

namespace torshq::detail {

struct Measurement;

// All that the measurement deserves, each as a sentence. `max_drop` is a limit that it is to vouch for.
std::vector<std::string> doubts_about(const Measurement& measured, std::optional<double> max_drop = {},
                                      double confidence = 0.9);
void warn_of(const std::vector<std::string>& doubts);
// Throws for an input with a NaN or an infinity, unless the model mends what is missing there. `name` is the data's.
void require_finite_inputs(const char* name, Module& model, const Dataset& data);

// False if every target is -100.
bool has_labels(const Dataset& data);

// What one pass shows of the data and of the float model, in bounded memory.
class DataEvidence {
 public:
  void add_inputs(const Feed& feed, const Batch& batch);
  // For the part that the metric judges first.
  void add_outputs(const ScorePart& part, const PartScorer& scorer);
  // For any divergence of labels.
  void add_labels(const ScorePart& part, const PartScorer& scorer);

  // The share of that output's entries that hold its commonest label; 0 for any other part.
  double background(const ScorePart& part) const;
  double input_spread() const;  // the widest SamplePowers::spread() of a float input
  std::int64_t samples() const { return samples_; }
  std::int64_t distinct_samples() const;
  const std::string& spoilt_sample() const { return spoilt_sample_; }  // where a NaN or an infinity is; or empty
  std::vector<std::string> doubts(const MetricRule& rule) const;

 private:
  struct ClassCounts {
    double predicted = 0, labelled = 0;
  };
  void add_classes(const ScorePart& part, const PartScorer& scorer);
  std::string doubt_of_classes(const MetricRule& rule) const;
  std::string doubt_of_values(const MetricRule& rule) const;

  std::int64_t samples_ = 0, fingerprinted_ = 0;
  std::set<std::uint64_t> fingerprints_;
  std::string spoilt_sample_;
  bool looks_like_bytes_ = false;  // a float input reaches well above 1, and not beyond 0 to 255
  double counted_ = 0;
  std::map<std::size_t, SamplePowers> input_powers_;

  struct LabelCounts {
    std::map<std::int64_t, double> first_seen;
    double all = 0, commonest = 0;
  };
  std::map<std::size_t, LabelCounts> labels_;  // by output

  std::map<std::int64_t, ClassCounts> classes_;
  double hits_ = 0, log_loss_ = 0, uniform_loss_ = 0, margins_ = 0;

  double first_target_ = 0, targets_ = 0, target_squares_ = 0, error_squares_ = 0;
  bool targets_are_labels_ = true, outputs_are_shares_ = true;
};

}  // namespace torshq::detail
