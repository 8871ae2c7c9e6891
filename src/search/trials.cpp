#include "search/trials.hpp"

#include <algorithm>
#include <cmath>
#include <exception>
#include <limits>
#include <new>

#include "base/out_of_memory.hpp"
#include "quant/model_state.hpp"
#include "quant/targets/byte_flow.hpp"
#include "quant/targets/constraints.hpp"

namespace torshq::detail {
namespace {

Module& required_float_model(Module& model) {
  if (&float_model_of(model) != &model) fail("sensitivity: it takes a float model, but this one is quantized already");
  return model;
}

}  // namespace

void record_measurement(Trial& trial, const Measurement& measured) {
  trial.score = measured.comparison.score;
  trial.drop = measured.comparison.drop;
  trial.interval = measured.comparison.interval;
  trial.divergence = measured.divergence;
  trial.other_outputs = measured.other_outputs;
  if (!measured.is_finite()) mark_failed(trial, "the model's output or its score is NaN or infinite");
}

void mark_failed(Trial& trial, const std::string& message) {
  trial = {trial.precision, {}, std::numeric_limits<double>::infinity(), message.empty() ? "it failed" : message};
}

void attempt(Trial& trial, FunctionRef<void()> action) {
  if (trial.failed()) return;
  // A lack of memory is thrown on: a recipe must not depend on how much was free.
  if (const auto failure = failure_of(action)) mark_failed(trial, *failure);
}

TrialSet::TrialSet(Module& model, const Dataset& calibration, const Recipe& recipe,
                   const std::vector<Precision>& candidates, ProgressReporter& progress,
                   std::set<std::string> dynamic_layers, LayerOwners* owners)
    : model_(required_float_model(model)),
      state_(changeable_state(model, recipe)),
      index_(model, recipe),
      recipe_(recipe),
      candidates_(candidates),
      dynamic_layers_(std::move(dynamic_layers)),
      progress_(progress),
      owners_(owners) {
  require_batches("calibration", calibration);
  const auto wanted = [&](const Layer& layer) {
    StatisticsWanted all;
    if (owners_ != nullptr && !owners_->owns(layer)) return all;
    all.range = all.histogram = true;
    for (Trial& trial : trials_for(layer)) {
      attempt(trial, [&] {
        const LayerSettings settings = LayerSettings::of(recipe_with(layer, trial.precision), layer);
        all |= StatisticsWanted::by(settings);
        all.channel_histograms = all.channel_histograms || settings.repairs.smoothing;
      });
    }
    return all;
  };
  Recipe all_tried = recipe;
  all_tried.others = {};
  fold_norms(model, index_, all_tried, calibration);
  trace_flows(model, index_, recipe, calibration);
  statistics_ = gather_statistics(model, index_, progress_.reading("calibrating", calibration), wanted);
  progress_.report("calibrating", calibration.size(), calibration.size());

  for (const auto& entry : recipe.layers) index_.require_layer(entry.first, "the recipe");
  for (const auto& entry : recipe.layer_repairs) index_.require_layer(entry.first, "the recipe");
  for (std::size_t layer = 0; layer < statistics_.size(); ++layer) {
    add_layer();
    if (tied_layers(index_, layer).size() == 1) statistics_[layer] = {};
    progress_.report("quantizing", layer + 1, statistics_.size());
  }
}

std::vector<Trial> TrialSet::trials_for(const Layer& layer) const {
  if (gives_precision(recipe_, layer.name)) return {Trial{recipe_.precision_of(layer.name)}};
  std::vector<Trial> trials;
  for (Precision precision : candidates_) {
    if (dynamic_layers_.count(layer.name) > 0 && !precision.activations.is_float()) precision.dynamic = true;
    const TargetPrecision allowed = precision_for(target_of(recipe_), precision, layer);
    trials.push_back({allowed.reasons.empty() ? precision : allowed.precision});
  }
  return trials;
}

Recipe TrialSet::recipe_with(const Layer& layer, const Precision& precision) const {
  Recipe recipe = recipe_;
  recipe.others = Precision::float32();
  recipe.layers = {{layer.name, precision}};
  return recipe;
}

FormPointer TrialSet::form_under(const Recipe& recipe, std::size_t layer) {
  if (recipe.precision_of(index_[layer].name).is_float()) return nullptr;
  const std::vector<std::size_t> tied = tied_layers(index_, layer);
  Recipe part = recipe_with(index_[layer], {});
  std::vector<Precision> precisions;
  for (const std::size_t other : tied) {
    precisions.push_back(part.layers[index_[other].name] = recipe.precision_of(index_[other].name));
  }
  for (auto [known, end] = fitted_.equal_range(layer); known != end; ++known) {
    if (known->second.precisions == precisions) return known->second.form;
  }
  QuantizedLayers layers(std::move(part), index_);
  layers.fit(statistics_);
  for (const std::size_t other : tied) {
    if (!layers.slot(other).settings.precision.is_float()) fitted_.insert({other, {precisions, layers.form(other)}});
  }
  return layers.slot(layer).state.form;
}

std::vector<FormPointer> TrialSet::forms_under(const Recipe& recipe) {
  std::vector<FormPointer> forms;
  for (std::size_t layer = 0; layer < index_.size(); ++layer) forms.push_back(form_under(recipe, layer));
  join_roundings(index_, forms);
  return forms;
}

void TrialSet::add_layer() {
  const std::size_t place = results_.layers.size();
  const Layer& layer = index_[place];
  const LayerStatistics* statistics = place < statistics_.size() ? &statistics_[place] : nullptr;
  LayerSensitivity entry{layer.name, trials_for(layer)};
  entry.float_bytes = float_weight_bytes(layer);
  if (statistics != nullptr && statistics->input != nullptr) {
    InputHistogram histogram = input_histogram(*statistics);
    entry.input = {histogram.first, histogram.width, std::move(histogram.counts)};
  }
  std::vector<FormPointer> forms(entry.trials.size());
  for (std::size_t number = 0; number < forms.size(); ++number) {
    Trial& trial = entry.trials[number];
    if (statistics == nullptr) mark_failed(trial, "the calibration data never reaches this layer");
    if (owners_ != nullptr && !owners_->owns(layer)) mark_failed(trial, "another rank tries this layer");
    attempt(trial, [&] {
      const Recipe recipe = recipe_with(layer, trial.precision);
      forms[number] = form_under(recipe, place);
      trial.bytes = added_bytes(index_, recipe, place) + (trial.precision.weights.is_float() ? entry.float_bytes : 0);
      if (forms[number] == nullptr || forms[number]->input.mode != InputQuantization::Mode::fixed) return;
      const InputClipping clipping = input_clipping(*statistics, *forms[number]);
      trial.clipping = Trial::Clipping{clipping.lo, clipping.hi, clipping.share};
    });
  }
  forms_.push_back(std::move(forms));
  reached_.push_back(false);
  results_.layers.push_back(std::move(entry));
}

void TrialSet::add_uncalibrated_layers() {
  while (results_.layers.size() < index_.size()) add_layer();
}

void TrialSet::measure_snr(const LayerSample& call) {
  constexpr std::int64_t kResults = 1 << 16;
  const std::size_t layer = call.layer();
  if (reached_[layer]) return;
  const LayerSample sample = call.first_samples(kResults);
  const Tensor exact = sample.run(nullptr);
  if (exact.numel() == 0) return;
  reached_[layer] = true;
  for (std::size_t number = 0; number < forms_[layer].size(); ++number) {
    Trial& trial = results_.layers[layer].trials[number];
    attempt(trial, [&] { trial.snr_db = snr_db(exact, sample.run(forms_[layer][number])); });
  }
}

std::vector<std::vector<MeasurementTally>> TrialSet::tallies_by_trial() const {
  std::vector<std::vector<MeasurementTally>> tallies;
  for (const std::vector<FormPointer>& forms : forms_) tallies.emplace_back(forms.size());
  return tallies;
}

void TrialSet::begin(SensitivityResults::Method method, const Metric& metric) {
  results_.method = method;
  results_.metric = metric.name();
  results_.metric_is_share = rule_of(metric).is_share();
}

void TrialSet::finish(const Measurement& unchanged) {
  const double baseline = unchanged.comparison.baseline;
  const DataEvidence& evidence = unchanged.rubric->evidence;
  if (!unchanged.is_finite()) {
    fail("sensitivity: the float model's own ", results_.metric, " is ", baseline, ": its outputs or the targets are ",
         "NaN or infinite", evidence.spoilt_sample().empty() ? "" : "; ", evidence.spoilt_sample());
  }
  results_.baseline = baseline;
  results_.samples = evidence.samples();
  results_.doubts = doubts_about(unchanged);
  for (std::size_t layer = 0; layer < reached_.size(); ++layer) {
    for (Trial& trial : results_.layers[layer].trials) {
      if (!reached_[layer] && !trial.failed()) mark_failed(trial, "the data that is scored never reaches this layer");
    }
  }
}

void TrialSet::measure(const Dataset& data, const Metric& metric) {
  begin(SensitivityResults::Method::measured, metric);
  MeasurementTally unchanged;
  std::vector<std::vector<MeasurementTally>> tallies = tallies_by_trial();
  Judge judge(model_, data, metric);
  // A trial that goes on from its own recurrent state shares no values with the float pass, and runs whole.
  std::vector<std::vector<Feed>> feeds;
  for (std::size_t layer = 0; layer < tallies.size() && data.carries_state(); ++layer) {
    feeds.emplace_back(tallies[layer].size(), Feed(model_, data));
  }

  for (std::size_t index = 0; index < data.size(); ++index) {
    const Batch batch = judge.batch(index);
    const BatchReplay replay(model_, index_, batch.inputs);
    const ReferenceBatch reference = judge.reference(batch, replay.outputs());
    unchanged.add_unchanged(reference);
    add_uncalibrated_layers();
    for (std::size_t layer = 0; layer < tallies.size(); ++layer) {
      if (replay.calls_of(layer) > 0) measure_snr(replay.first_call(layer));
      for (std::size_t number = 0; number < tallies[layer].size(); ++number) {
        attempt(results_.layers[layer].trials[number], [&] {
          MeasurementTally& tally = tallies[layer][number];
          if (feeds.empty()) return tally.add(reference, replay.outputs_with(layer, forms_[layer][number]));
          Feed& feed = feeds[layer][number];
          const Tensors outputs =
              run_whole_with(model_, index_, layer, forms_[layer][number], feed.batch(index, batch).inputs);
          feed.carry(outputs);
          tally.add(reference, outputs);
        });
      }
    }
    progress_.report("measuring", index + 1, data.size());
  }

  finish(unchanged.measurement());
  for (std::size_t layer = 0; layer < tallies.size(); ++layer) {
    for (std::size_t number = 0; number < tallies[layer].size(); ++number) {
      Trial& trial = results_.layers[layer].trials[number];
      if (trial.failed()) continue;
      const Measurement measured = tallies[layer][number].measurement();
      record_measurement(trial, measured);
      flip_ = std::max(flip_, measured.flip);
    }
  }
}

Measurement TrialSet::measure_under(const Recipe& recipe, const Dataset& data, const Metric& metric) {
  const std::vector<FormPointer> forms = forms_under(recipe);
  return measure_against(
      model_, [&](const Tensors& inputs) { return run(forms, recipe, inputs); }, data, metric);
}

Trial TrialSet::together(const std::vector<std::size_t>& layers, std::size_t number, const Dataset& data,
                         const Metric& metric) {
  if (layers.size() == 1) return results_.layers[layers[0]].trials[number];
  Trial joint{results_.layers[layers[0]].trials[number].precision};
  Recipe recipe{Precision::float32()};
  for (const std::size_t layer : layers) {
    const Trial& alone = results_.layers[layer].trials[number];
    if (alone.failed()) return alone;
    recipe.layers[index_[layer].name] = joint.precision;
    joint.bytes += alone.bytes;
    joint.milliseconds = joint.milliseconds.value_or(0) + alone.milliseconds.value_or(0);
  }
  attempt(joint, [&] { record_measurement(joint, measure_under(recipe, data, metric)); });
  return joint;
}

std::vector<double> TrialSet::time_layers(const Tensors& inputs) {
  constexpr double kMillisecondsEach = 3;
  const BatchReplay replay(model_, index_, inputs);
  add_uncalibrated_layers();
  std::vector<double> float_times;
  for (std::size_t layer = 0; layer < forms_.size(); ++layer) {
    const auto time_of = [&](const FormPointer& form) {
      if (replay.calls_of(layer) == 0) return 0.0;
      const LayerSample call = replay.first_call(layer);
      return static_cast<double>(replay.calls_of(layer)) *
             median_milliseconds([&] { return Tensors{call.run(form)}; }, model_.device(), kMillisecondsEach);
    };
    float_times.push_back(time_of(nullptr));
    for (std::size_t number = 0; number < forms_[layer].size(); ++number) {
      Trial& trial = results_.layers[layer].trials[number];
      attempt(trial, [&] { trial.milliseconds = time_of(forms_[layer][number]); });
    }
    progress_.report("timing", layer + 1, forms_.size());
  }
  return float_times;
}

Tensors TrialSet::run(const std::vector<FormPointer>& forms, const Recipe& recipe, const Tensors& inputs) {
  const ExactScope exact(
      index_.attention().quantizes_any(recipe) ||
      std::any_of(forms.begin(), forms.end(), [](const FormPointer& form) { return form != nullptr; }));
  const auto replace = [&](const LayerCall& call) {
    return forms[call.layer] != nullptr ? run_layer(forms[call.layer], call) : Tensor();
  };
  const LayerScope scope(index_, replace, LayerScope::Discovery::off, &recipe);
  return model_.call(inputs);
}

}  // namespace torshq::detail
