#include "search/trials.hpp"
#include "quant/quantized_model.hpp"

#include <algorithm>
#include <cmath>
#include <exception>
#include <limits>
#include <new>

#include "base/out_of_memory.hpp"

namespace torshq::detail {
namespace {

Module& required_float_model(Module& model) {
  if (&float_model_of(model) != &model) fail("sensitivity: it takes a float model, but this one is quantized already");
  return model;
}

}  // namespace

void mark_failed(Trial& trial, const std::string& message) {
  trial = {trial.precision, {}, std::numeric_limits<double>::infinity(), message.empty() ? "it failed" : message};
}

void attempt(Trial& trial, FunctionRef<void()> action) {
  if (trial.failed()) return;
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  try {
    action();
  } catch (const std::bad_alloc&) {
    throw;  // a recipe must not depend on how much memory was free
  } catch (const OutOfMemory&) {
    throw;
  } catch (const std::exception& error) {
    mark_failed(trial, error.what());
  }
#else
  action();
#endif
}

TrialSet::TrialSet(Module& model, const Dataset& calibration, const Recipe& recipe,
                   const std::vector<Precision>& candidates, ProgressReporter& progress)
    : model_(required_float_model(model)),
      buffers_(model.buffers()),
      index_(model),
      recipe_(recipe),
      candidates_(candidates),
      progress_(progress) {
  require_batches("calibration", calibration);
  const auto wanted = [&](const Layer& layer) {
    StatisticsWanted all;
    all.range = all.histogram = true;
    for (Trial& trial : trials_for(layer)) {
      attempt(trial, [&] {
        const LayerSettings settings = settings_for(layer, trial.precision);
        all |= StatisticsWanted::by(settings);
        all.channel_histograms = all.channel_histograms || settings.repairs.smoothing;
      });
    }
    return all;
  };
  const Dataset reported(calibration.size(), [&](std::size_t batch) {
    progress_.report("calibrating", batch, calibration.size());
    return calibration[batch];
  });
  std::vector<LayerStatistics> statistics = gather_statistics(model, index_, reported, wanted);
  progress_.report("calibrating", calibration.size(), calibration.size());

  for (const auto& entry : recipe.layers) index_.require_layer(entry.first, "the recipe");
  for (const auto& entry : recipe.layer_repairs) index_.require_layer(entry.first, "the recipe");
  for (std::size_t layer = 0; layer < statistics.size(); ++layer) {
    add_layer(&statistics[layer]);
    statistics[layer] = {};
    progress_.report("quantizing", layer + 1, statistics.size());
  }
}

std::vector<Trial> TrialSet::trials_for(const Layer& layer) const {
  const auto named = recipe_.layers.find(layer.name);
  if (named != recipe_.layers.end()) return {Trial{named->second}};
  std::vector<Trial> trials;
  for (const Precision& precision : candidates_) trials.push_back({precision});
  return trials;
}

LayerSettings TrialSet::settings_for(const Layer& layer, const Precision& precision) const {
  Recipe recipe = recipe_;
  recipe.layers[layer.name] = precision;
  return LayerSettings::of(recipe, layer);
}

void TrialSet::add_layer(const LayerStatistics* statistics) {
  const Layer& layer = index_[results_.layers.size()];
  LayerSensitivity entry{layer.name, trials_for(layer)};
  entry.float_bytes = layer_bytes(layer, settings_for(layer, Precision::float32()));
  if (statistics != nullptr && statistics->input != nullptr) {
    InputHistogram histogram = input_histogram(*statistics);
    entry.input = {histogram.first, histogram.width, std::move(histogram.counts)};
  }
  std::vector<FormPointer> forms(entry.trials.size());
  for (std::size_t number = 0; number < forms.size(); ++number) {
    Trial& trial = entry.trials[number];
    if (statistics == nullptr) mark_failed(trial, "the calibration data never reaches this layer");
    attempt(trial, [&] {
      const LayerSettings settings = settings_for(layer, trial.precision);
      forms[number] = quantize_layer(layer, *statistics, settings);
      trial.bytes = layer_bytes(layer, settings);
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
  while (results_.layers.size() < index_.size()) add_layer(nullptr);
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
  results_.metric_is_share = rule_of(metric).scale == MetricRule::Scale::share;
}

void TrialSet::finish(const Comparison& unchanged) {
  if (!std::isfinite(unchanged.baseline)) {
    fail("sensitivity: the float model's own ", results_.metric, " is ", unchanged.baseline);
  }
  results_.baseline = unchanged.baseline;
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

  for (std::size_t index = 0; index < data.size(); ++index) {
    const Batch batch = batch_for(model_, data, index);
    const BatchReplay replay(model_, index_, batch.inputs);
    const ReferenceBatch reference(metric, batch, replay.output());
    unchanged.add(reference, replay.output());
    add_uncalibrated_layers();
    for (std::size_t layer = 0; layer < tallies.size(); ++layer) {
      if (replay.calls_of(layer) > 0) measure_snr(replay.first_call(layer));
      for (std::size_t number = 0; number < tallies[layer].size(); ++number) {
        attempt(results_.layers[layer].trials[number],
                [&] { tallies[layer][number].add(reference, replay.output_with(layer, forms_[layer][number])); });
      }
    }
    results_.samples += batch.samples();
    progress_.report("measuring", index + 1, data.size());
  }

  finish(unchanged.measurement(metric).comparison);
  for (std::size_t layer = 0; layer < tallies.size(); ++layer) {
    for (std::size_t number = 0; number < tallies[layer].size(); ++number) {
      Trial& trial = results_.layers[layer].trials[number];
      if (trial.failed()) continue;
      const Measurement measured = tallies[layer][number].measurement(metric);
      trial.score = measured.comparison.score;
      trial.drop = measured.comparison.drop;
      trial.interval = measured.comparison.interval;
      trial.divergence = measured.divergence;
      if (!measured.is_finite()) mark_failed(trial, "the model's output or its score is NaN or infinite");
    }
  }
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

Tensor TrialSet::run(const std::vector<FormPointer>& forms, const Tensors& inputs) {
  const auto replace = [&](const LayerCall& call) {
    return forms[call.layer] != nullptr ? run_layer(forms[call.layer], call) : Tensor();
  };
  const LayerScope scope(index_, replace, LayerScope::Discovery::off);
  return model_(inputs);
}

}  // namespace torshq::detail
