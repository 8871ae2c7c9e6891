// Every layer of a model in every candidate precision, ready to run.
#pragma once
#include <cstddef>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "plan/plan_cache.hpp"
#include "quant/calibration.hpp"
#include "quant/layer_owners.hpp"
#include "runtime/state_loader.hpp"
#include "search/progress.hpp"
#include "search/replay.hpp"
#include "search/scoring.hpp"

namespace torshq::detail {

using Trial = LayerSensitivity::Trial;

void mark_failed(Trial& trial, const std::string& message);
void record_measurement(Trial& trial, const Measurement& measured);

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
  // `dynamic_layers` try each candidate with a dynamic range. With `owners`, other ranks' layers count as failed.
  TrialSet(Module& model, const Dataset& calibration, const Recipe& recipe, const std::vector<Precision>& candidates,
           ProgressReporter& progress, std::set<std::string> dynamic_layers = {}, LayerOwners* owners = nullptr);

  // Either one fills in the results.
  void measure(const Dataset& data, const Metric& metric);
  void estimate(const Dataset& data, const Metric& metric) { estimate_at(data, metric, {}); }
  // Times every trial's layer alone, and gives the times of the float layers.
  std::vector<double> time_layers(const Tensors& inputs);

  // While the set lives, the model's norms may be folded. For the action they are not.
  void with_model_as_given(FunctionRef<void()> action) const { state_.while_restored(action); }

  LayerIndex& index() { return index_; }
  const LayerIndex& index() const { return index_; }
  const SensitivityResults& results() const { return results_; }
  // The most that one flipped prediction added to a trial's drop, as in Measurement.
  double flip() const { return flip_; }
  // What calibrate() gives each layer under a recipe of tried precisions, unless it equalizes.
  std::vector<FormPointer> forms_under(const Recipe& recipe);
  Measurement measure_under(const Recipe& recipe, const Dataset& data, const Metric& metric);
  // The trial of this number for all these layers at once. Tied layers' errors do not add up, so it is measured anew.
  Trial together(const std::vector<std::size_t>& layers, std::size_t number, const Dataset& data, const Metric& metric);
  // The model's outputs with these forms, one for each layer, and with the recipe's attention.
  Tensors run(const std::vector<FormPointer>& forms, const Recipe& recipe, const Tensors& inputs);

 private:
  struct Fitted {
    std::vector<Precision> precisions;  // of the tied_layers()
    FormPointer form;
  };

  void estimate_at(const Dataset& data, const Metric& metric, const std::vector<double>& sample_levels);
  std::vector<Trial> trials_for(const Layer& layer) const;
  Recipe recipe_with(const Layer& layer, const Precision& precision) const;  // and all others float
  FormPointer form_under(const Recipe& recipe, std::size_t layer);
  void add_layer();
  void add_uncalibrated_layers();
  void measure_snr(const LayerSample& call);
  std::vector<std::vector<MeasurementTally>> tallies_by_trial() const;
  void begin(SensitivityResults::Method method, const Metric& metric);
  void finish(const Measurement& unchanged);

  RoomyPlanCache plans_;
  Module& model_;
  StateRestorer state_;
  LayerIndex index_;
  Recipe recipe_;
  std::vector<Precision> candidates_;
  std::set<std::string> dynamic_layers_;
  ProgressReporter& progress_;
  LayerOwners* owners_;
  std::vector<LayerStatistics> statistics_;      // once the trials are made, those of tied layers alone
  std::multimap<std::size_t, Fitted> fitted_;    // by layer
  std::vector<std::vector<FormPointer>> forms_;  // by layer and trial
  std::vector<bool> reached_;                    // by the data that is scored
  SensitivityResults results_;
  double flip_ = 0;
};

}  // namespace torshq::detail
