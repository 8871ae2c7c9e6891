// Every layer of a model in every candidate precision, ready to run.
#pragma once
#include <cstddef>
#include <string>
#include <vector>

#include "quant/calibration.hpp"
#include "runtime/state_loader.hpp"
#include "search/progress.hpp"
#include "search/replay.hpp"
#include "search/scoring.hpp"

namespace torshq::detail {

using Trial = LayerSensitivity::Trial;

void mark_failed(Trial& trial, const std::string& message);

// Runs `action` unless the trial has failed, and records what it throws as the trial's failure.
void attempt(Trial& trial, FunctionRef<void()> action);

// The candidates, or the defaults, and then their parts if they are to be tried apart.
struct CandidateList {
  CandidateList(const char* asker, const SensitivityOptions& options);

  std::vector<Precision> precisions;
  std::size_t whole = 0;  // how many of the first may be recommended
};
void recommend_precisions(SensitivityResults& results, std::size_t whole_candidates, double max_drop);

// Use it under an InferenceScope.
class TrialSet : Pinned {
 public:
  // `recipe` gives the range methods and repairs. A layer that it names is tried at that precision alone.
  TrialSet(Module& model, const Dataset& calibration, const Recipe& recipe, const std::vector<Precision>& candidates,
           ProgressReporter& progress);

  // Either one fills in the results.
  void measure(const Dataset& data, const Metric& metric);
  void estimate(const Dataset& data, const Metric& metric);
  // Times every trial's layer alone, and gives the times of the float layers.
  std::vector<double> time_layers(const Tensors& inputs);

  const LayerIndex& index() const { return index_; }
  const SensitivityResults& results() const { return results_; }
  const FormPointer& form(std::size_t layer, std::size_t trial) const { return forms_[layer][trial]; }
  // The model's output with these forms, one for each layer.
  Tensor run(const std::vector<FormPointer>& forms, const Tensors& inputs);

 private:
  std::vector<Trial> trials_for(const Layer& layer) const;
  LayerSettings settings_for(const Layer& layer, const Precision& precision) const;
  void add_layer(const LayerStatistics* statistics);
  void add_uncalibrated_layers();
  void measure_snr(const LayerSample& call);
  std::vector<std::vector<MeasurementTally>> tallies_by_trial() const;
  void begin(SensitivityResults::Method method, const Metric& metric);
  void finish(const Comparison& unchanged);

  Module& model_;
  StateRestorer buffers_;  // a forward may assign them even in eval()
  LayerIndex index_;
  Recipe recipe_;
  std::vector<Precision> candidates_;
  ProgressReporter& progress_;
  std::vector<std::vector<FormPointer>> forms_;
  std::vector<bool> reached_;  // by the data that is scored
  SensitivityResults results_;
};

}  // namespace torshq::detail
