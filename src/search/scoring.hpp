// Scores sample by sample, and their sums over any amount of data in fixed memory.
#pragma once
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "quant/layer_index.hpp"
#include "search/metric.hpp"

namespace torshq::detail {

// A score is the sum of the sums over the sum of the weights. A sequence's weight is the number of its labels.
struct SampleScores {
  std::vector<double> sums, weights;
};

struct MetricRule {
  enum class Output { values, logits };
  enum class Scale { plain, share, exponential };

  std::string name;
  Metric::Better better;
  // `reference` is the float model's output. It is defined at least if needs_reference.
  std::function<SampleScores(const Tensor& output, const Tensor& reference, const Batch& batch)> scores;
  Output output = Output::values;
  Scale scale = Scale::plain;
  bool needs_reference = false;
  bool by_top_class = false;  // it depends only on which logit is the largest
};

// What Trial::divergence is measured with under this metric.
Metric divergence_for(const Metric& metric);

// Compares two runs on the same samples. The weights are the first run's.
class PairedTally {
 public:
  void add(const SampleScores& baseline, const SampleScores& changed);
  // Throws if nothing counted.
  Comparison comparison(const MetricRule& rule) const;

 private:
  double count_ = 0, weight_ = 0, baseline_ = 0, changed_ = 0;
  double weight_squares_ = 0, difference_squares_ = 0, difference_times_weight_ = 0;
};

// A changed model beside the float one: the drop, and the divergence, which says much the same with far less noise.
struct Measurement {
  Comparison comparison;
  double divergence = 0;

  bool is_finite() const;
};
double standard_error(const std::optional<ConfidenceInterval>& interval);  // 0 without one

// The float model's output for one batch, which others are held against.
class ReferenceBatch {
 public:
  ReferenceBatch(const Metric& metric, Batch batch, Tensor output);

 private:
  friend class MeasurementTally;
  Metric metric_, divergence_;
  Batch batch_;
  Tensor output_;
  SampleScores scores_;
};

class MeasurementTally {
 public:
  void add(const ReferenceBatch& reference, const Tensor& output);
  Measurement measurement(const Metric& metric) const;
  // The divergence whose sum over the samples added so far is `total`.
  double divergence_of(double total) const { return divergence_weight_ > 0 ? total / divergence_weight_ : total; }

 private:
  PairedTally metric_;
  double divergence_ = 0, divergence_weight_ = 0;
};

// While it lives, this thread's models run as in eval(), deferred, and unseen by the caller's tapes and pools.
class InferenceScope : Pinned {
 public:
  [[nodiscard]] InferenceScope() {}

 private:
  AsideScope aside_;
  TrainingOverride in_eval_{false};
};

void require_batches(const char* asker, const Dataset& data);
// On the model's device, and computed.
Batch batch_for(const Module& model, const Dataset& data, std::size_t index);

using Forward = FunctionRef<Tensor(const Tensors& inputs)>;
Measurement measure_against(Module& original, Forward changed, const Dataset& data, const Metric& metric);

// The median time that the pending results of `run` take to issue and compute, over about `milliseconds` of runs.
double median_milliseconds(FunctionRef<Tensors()> run, Device device, double milliseconds);

}  // namespace torshq::detail
