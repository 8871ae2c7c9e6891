// A changed model's outputs, held against the float model's over one pass through the data.
#pragma once
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "quant/layer_index.hpp"
#include "search/rubric.hpp"

namespace torshq::detail {

// The divergence, 20 dB, that is tolerated in an output which the metric cannot judge.
inline constexpr double kOtherOutputsLimit = 0.01;

inline constexpr double kFlipsPerDivergence = 10;  // at 20 dB about a tenth of close calls flip

struct Measurement {
  Comparison comparison;  // its doubts are left to doubts_about()
  // It says much the same as the drop with far less noise. 0 where an output holds only labels, and so has none.
  double divergence = 0;
  double other_outputs = 0;  // the worst divergence among the outputs that the metric cannot judge
  std::string worst_other_output = {};
  double flip = 0;  // what one flipped prediction adds to the drop; 0 where the score changes smoothly
  std::shared_ptr<const Rubric> rubric = {};
  std::optional<std::int64_t> labelled_samples = {};  // for a metric that takes targets
  std::vector<double> sample_levels = {};             // LoudnessTally::level() of each part; empty where all are 0

  bool is_finite() const;
};

// The float model's outputs for one batch, which others are held against.
class ReferenceBatch {
 public:
  const Rubric& rubric() const { return *rubric_; }
  const PartScorer& scorer(std::size_t part) const { return scorers_[part]; }
  Tensors views(const Tensors& outputs) const;  // one for each of the rubric's parts

 private:
  friend class Judge;
  friend class MeasurementTally;
  std::shared_ptr<const Rubric> rubric_;
  std::vector<PartScorer> scorers_;
  std::vector<SampleScores> scores_;
};

// Leads the float model through the data, once: take batch(index), run the model on it, and give reference() the
// outputs.
class Judge {
 public:
  // scoring: no second model will be held against this one.
  enum class Purpose { scoring, comparing };
  Judge(Module& model, const Dataset& data, const Metric& metric, Purpose purpose = Purpose::comparing);

  void level_samples(std::vector<double> levels) { sample_levels_ = std::move(levels); }  // see Rubric; call it first
  Batch batch(std::size_t index) const;  // on the model's device, and computed
  ReferenceBatch reference(const Batch& batch, const Tensors& outputs);

 private:
  Module& model_;
  Dataset data_;
  Metric metric_;
  Purpose purpose_;
  Feed feed_;
  std::shared_ptr<Rubric> rubric_;
  std::vector<double> sample_levels_;
};

class MeasurementTally {
 public:
  void add(const ReferenceBatch& reference, const Tensors& outputs) { add_views(reference, reference.views(outputs)); }
  void add_views(const ReferenceBatch& reference, const Tensors& views);
  void add_unchanged(const ReferenceBatch& reference);
  // For the unchanged model's tally: as if these parts' sums were larger by this much.
  Measurement measurement_with(const std::vector<double>& added) const;
  Measurement measurement() const { return measurement_with({}); }  // throws if nothing counted

 private:
  void add_part(const ReferenceBatch& reference, std::size_t part, const SampleScores& changed);

  std::shared_ptr<const Rubric> rubric_;
  std::vector<PairedTally> parts_;
  std::vector<LoudnessTally> by_loudness_;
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

// `changed` gives every output, and goes on from its own recurrent state. It warns of nothing.
using Forward = FunctionRef<Tensors(const Tensors& inputs)>;
Measurement measure_against(Module& original, Forward changed, const Dataset& data, const Metric& metric);

// The median time that the pending results of `run` take to issue and compute, over about `milliseconds` of runs.
double median_milliseconds(FunctionRef<Tensors()> run, Device device, double milliseconds);

}  // namespace torshq::detail
