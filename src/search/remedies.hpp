// Int8 for every layer, and a remedy for the few that it harms.
#pragma once
#include <cstddef>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "quant/model_state.hpp"
#include "runtime/state_loader.hpp"
#include "search/layer_errors.hpp"
#include "search/progress.hpp"
#include "search/search.hpp"

namespace torshq::detail {

// Outputs that are nearer their noise than this are poor.
inline constexpr double kPoorDecibels = 20;

// A model this much nearer to float than it need be is left alone.
inline constexpr double kSpareDivergence = 2.5;  // 4 dB

// Int8 as it suits the target.
Recipe plain_recipe(std::optional<Target> target);

// Use it under an InferenceScope.
class RemedySearch : Pinned {
 public:
  // Ranges and repairs come from `calibration` alone. It starts at `plain`, which names no layer.
  RemedySearch(Module& model, const Dataset& calibration, Recipe plain, ProgressReporter& progress);

  // The model under recipe(). It notes how much each static range loses.
  Tensors run(const Tensors& inputs);
  // Estimates what each layer loses, on a few samples of `scored`.
  void probe(const Dataset& scored, const Rubric& rubric);
  // After run() has given the divergence `measured` on all of those, treats the most harmful layer again and again,
  // until the divergence is predicted to be small enough or nothing helps. Says whether it changed any.
  bool treat(double measured, double allowed);

  const Recipe& recipe() const { return recipe_; }
  std::vector<LayerChange> changes() const;
  std::set<std::string> layers_run() const;

 private:
  struct Patient {
    FormPointer form;
    double plain_error = 0, error = 0;  // the divergence that it causes alone
    std::size_t remedy = 0;             // counted from 1, in the table
    std::size_t tried = 0;
    InputNoise noise = {};
    bool has_run = false;
  };

  double predicted() const;
  void correct(double measured);
  std::size_t most_urgent(double allowed) const;
  double urgency(std::size_t layer) const;
  bool next_remedy_is_slow(std::size_t layer) const;
  bool try_next_remedy(std::size_t layer);
  bool affords(const Recipe& recipe, double gain) const;

  Module& model_;
  StateRestorer state_;
  Recipe recipe_;
  LayerIndex index_;
  ProgressReporter& progress_;
  std::vector<LayerStatistics> statistics_;
  std::int64_t calibration_samples_;
  std::optional<LayerErrors> errors_;
  std::vector<Patient> patients_;  // by layer
  std::size_t float_bytes_ = 0, int8_bytes_ = 0;
  double correction_ = 1;  // of the sum of the layers' errors
  bool was_corrected_ = false;
};

}  // namespace torshq::detail
