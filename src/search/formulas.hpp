// Each metric's formula, for one output of one batch, sample by sample.
#pragma once
#include <cstdint>
#include <optional>

#include "search/loudness.hpp"
#include "search/reading.hpp"
#include "search/tally.hpp"

namespace torshq::detail {

// One way of scoring one output.
struct ScorePart {
  // score: the metric itself. proxy: a divergence, which says much the same with far less noise. other: the divergence
  // of an output that the metric cannot judge.
  enum class Role { score, proxy, other };

  bool holds_labels() const { return reading.form == OutputReading::Form::labels; }

  OutputReading reading;
  Formula formula;
  Role role;
  std::optional<double> weight = {};
  std::optional<Levelling> levelling = {};
  double sample_level = 0;  // the power that louder samples are turned down to; 0 leaves that to the tally
};

// Boolean, of this shape, which has the samples first: false at padding. `real` is [samples, positions], or undefined.
Tensor real_entries(const Shape& shape, const Tensor& real, Device device);

// What a part holds a changed output against, in one batch.
class PartScorer {
 public:
  PartScorer(const MetricRule& rule, const ScorePart& part, const Batch& batch, const Tensor& real,
             std::int64_t samples, const Tensor& float_output);

  SampleScores scores(const Tensor& view) const;

  const Tensor& float_view() const { return wanted_; }
  // Boolean. For logits and vectors the last axis has extent 1.
  const Tensor& counted() const { return counted_; }
  const Tensor& target() const { return target_; }  // arranged; undefined for integer labels
  const Tensor& labels() const { return labels_; }  // the true classes, in the shape of counted()
  const Tensor& gain() const { return gain_; }      // of each squared error; undefined for 1

 private:
  void take_labels(const Shape& output_shape);
  void weigh_samples(Tensor& energies);
  Tensor values_of(const Tensor& view) const;
  SampleScores custom_scores(const Tensor& output) const;

  const MetricRule* rule_;
  const ScorePart* part_;
  Batch batch_;
  Tensor real_;
  std::int64_t samples_;
  Tensor wanted_, counted_, target_, labels_, gain_;
  std::vector<double> weights_, powers_;
  bool are_shares_ = false;
};

}  // namespace torshq::detail
