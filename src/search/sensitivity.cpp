#include "search/sensitivity.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <tuple>

#include "base/bytes.hpp"
#include "search/attention_trials.hpp"
#include "search/shared_trials.hpp"
#include "train/ranks.hpp"

namespace torshq {
namespace detail {
namespace {

// Without bytes, the bits and the number of scales stand in for them.
auto size_order_of(const Trial& trial) {
  const Scheme& weights = trial.precision.weights;
  return std::make_tuple(trial.bytes, weights.bits(), weights.granularity(), -weights.group_size(),
                         trial.precision.activations.bits(), trial.drop);
}

using TrialMethod = void (TrialSet::*)(const Dataset&, const Metric&);

SensitivityResults run_trials(const char* asker, TrialMethod method, Module& model, const Dataset& data,
                              const Metric& metric, const SensitivityOptions& options) {
  require_batches(asker, data);
  if (options.attention) require_target_with_attention(asker, options.recipe);
  const CandidateList candidates(asker, options);
  require_finite_inputs("the data", model, data);
  if (options.calibration) require_finite_inputs("the calibration data", model, *options.calibration);
  Recipe recipe = options.recipe;
  recipe.layers.clear();
  const InferenceScope inference;
  ProgressReporter progress(options.progress, options.on_progress);
  std::optional<LayerOwners> owners;
  if (options.ranks != nullptr) {
    require_same_job(asker, *options.ranks, text(data.size(), " batches and the recipe ", recipe.json()));
    owners.emplace(*options.ranks);
  }
  TrialSet trials(model, options.calibration.value_or(data), recipe, candidates.precisions, progress, {},
                  owners ? &*owners : nullptr);
  (trials.*method)(data, metric);
  SensitivityResults results = trials.results();
  if (owners) exchange_trials(*owners, trials.index(), results);
  AttentionTrials attention(model, trials.index(), {}, options.attention);
  attention.measure(data, metric, progress);
  results.layers.insert(results.layers.end(), attention.rows.begin(), attention.rows.end());
  recommend_precisions(results, candidates.whole, options.max_drop);
  warn_of(results.doubts);
  return results;
}

Trial guess_from_name(const std::string& given) {
  const std::string name = lower_case(given);
  const auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
  const Precision per_tensor{Scheme::per_tensor_symmetric()}, per_channel{Scheme::per_channel_symmetric()};
  const Precision int4{Scheme::per_channel_symmetric(4)};
  if (has("embedding")) return {per_tensor, {}, 0.08};
  if (has("attention") || has("self_attn")) return {per_channel, {}, 0.06};
  if (has("output") || has("classifier")) return {per_tensor, {}, 0.05};
  if (has("layer_norm") || has("batch_norm")) return {int4, {}, 0.02};
  if (has("conv")) return has("1x1") ? Trial{int4, {}, 0.01} : Trial{per_channel, {}, 0.03};
  if (has("linear") || has("dense")) return {per_tensor, {}, 0.025};
  return {per_tensor, {}, 0.03};
}

}  // namespace

CandidateList::CandidateList(const char* asker, const SensitivityOptions& options) : precisions(options.candidates) {
  if (std::isnan(options.max_drop)) fail(asker, ": max_drop is NaN");
  if (precisions.empty()) {
    for (const Scheme& weights :
         {Scheme::per_tensor_affine(), Scheme::per_tensor_symmetric(), Scheme::per_channel_affine(),
          Scheme::per_channel_symmetric(), Scheme::per_tensor_symmetric(4), Scheme::per_channel_symmetric(4),
          Scheme::ternary(), Scheme::binary()}) {
      precisions.push_back({weights});
    }
  }
  whole = precisions.size();
  if (!options.apart) return;
  const auto add = [&](const Precision& part) {
    if (!part.is_float() && std::find(precisions.begin(), precisions.end(), part) == precisions.end()) {
      precisions.push_back(part);
    }
  };
  for (std::size_t number = 0; number < whole; ++number) {
    Precision weights_alone = Precision::weight_only(precisions[number].weights);
    weights_alone.pair_safe = precisions[number].pair_safe;
    add(weights_alone);
  }
  for (std::size_t number = 0; number < whole; ++number) {
    add({Scheme::float32(), precisions[number].activations, precisions[number].dynamic});
  }
}

void recommend_precisions(SensitivityResults& results, std::size_t whole_candidates, double max_drop) {
  for (LayerSensitivity& layer : results.layers) {
    const Trial* smallest = nullptr;
    for (std::size_t number = 0; number < std::min(whole_candidates, layer.trials.size()); ++number) {
      const Trial& trial = layer.trials[number];
      if (trial.failed() || trial.drop > max_drop || trial.other_outputs > kOtherOutputsLimit) continue;
      if (smallest == nullptr || size_order_of(trial) < size_order_of(*smallest)) smallest = &trial;
    }
    layer.recommended = smallest != nullptr ? smallest->precision : Precision::float32();
  }
}

}  // namespace detail

double LayerSensitivity::mean_drop() const {
  double total = 0, count = 0;
  for (const Trial& trial : trials) {
    if (trial.failed()) continue;
    total += trial.drop;
    ++count;
  }
  return count > 0 ? total / count : std::numeric_limits<double>::infinity();
}

std::vector<std::string> SensitivityResults::most_sensitive(std::size_t count) const {
  std::vector<std::pair<double, std::size_t>> ranked;
  for (const LayerSensitivity& layer : layers) ranked.emplace_back(-layer.mean_drop(), ranked.size());
  std::sort(ranked.begin(), ranked.end());
  ranked.resize(std::min(count, ranked.size()));
  std::vector<std::string> names;
  for (const auto& entry : ranked) names.push_back(layers[entry.second].layer);
  return names;
}

SensitivityAnalyzer::SensitivityAnalyzer(Dataset data, Metric metric, const SensitivityOptions& options)
    : data_(std::move(data)), metric_(std::move(metric)), options_(options) {}

SensitivityResults SensitivityAnalyzer::analyze(Module& model) const {
  return detail::run_trials("analyze", &detail::TrialSet::measure, model, data_, metric_, options_);
}

SensitivityResults SensitivityAnalyzer::estimate(Module& model) const {
  return detail::run_trials("estimate", &detail::TrialSet::estimate, model, data_, metric_, options_);
}

SensitivityResults analyze_layers(const std::vector<std::string>& layers, double baseline,
                                  const std::function<double(const std::string& layer, const Precision&)>& score,
                                  const SensitivityOptions& options) {
  if (!std::isfinite(baseline)) detail::fail("analyze_layers: the baseline must be finite, but is ", baseline);
  if (options.ranks != nullptr) detail::fail("analyze_layers: it takes no ranks; give each rank some of the layers");
  if (!score) detail::fail("analyze_layers: the score function is empty");
  const detail::CandidateList candidates("analyze_layers", options);
  detail::ProgressReporter progress(options.progress, options.on_progress);
  SensitivityResults results{SensitivityResults::Method::measured, baseline, {}, "score"};
  for (const std::string& name : layers) {
    LayerSensitivity& layer = results.layers.emplace_back(LayerSensitivity{name});
    for (const Precision& precision : candidates.precisions) {
      detail::Trial& trial = layer.trials.emplace_back(detail::Trial{precision});
      detail::attempt(trial, [&] {
        const double value = score(name, precision);
        trial.score = value;
        trial.drop = baseline - value;
        if (!std::isfinite(value)) detail::mark_failed(trial, "the score is NaN or infinite");
      });
    }
    progress.report("measuring", results.layers.size(), layers.size());
  }
  detail::recommend_precisions(results, candidates.whole, options.max_drop);
  return results;
}

SensitivityResults guess_sensitivity(const std::vector<std::string>& layers) {
  SensitivityResults results{SensitivityResults::Method::guessed};
  for (const std::string& name : layers) {
    const detail::Trial guess = detail::guess_from_name(name);
    results.layers.push_back({name, {guess}, guess.precision});
  }
  return results;
}

}  // namespace torshq
