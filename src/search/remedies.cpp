#include "search/remedies.hpp"

#include <algorithm>
#include <cmath>

#include "quant/targets/byte_flow.hpp"
#include "quant/targets/constraints.hpp"
#include "search/sample_cutter.hpp"

namespace torshq::detail {
namespace {

struct Remedy {
  enum class Input { fixed, dynamic, none };
  Input input;
  bool smoothing, float_weights;
  double cost;  // how reluctantly it is tried
  const char *name, *cause;

  Precision precision() const {
    if (float_weights) return Precision::float32();
    Precision result;
    result.dynamic = input == Input::dynamic;
    if (input == Input::none) {
      result.activations = Scheme::float32();
      result.pair_safe = false;  // which only an integer product needs
    }
    return result;
  }
};

// In the order in which a layer tries them, which is that of their cost at run time.
constexpr Remedy kRemedies[] = {
    {Remedy::Input::fixed, true, false, 1, "smoothing", "some input channels are far louder than the rest"},
    {Remedy::Input::dynamic, false, false, 1, "a dynamic range", "no one range suits all of its inputs"},
    {Remedy::Input::dynamic, true, false, 1, "a dynamic range, smoothing", "its input has loud rows and loud channels"},
    {Remedy::Input::none, false, false, 3, "a float input", "its input needs more than 8 bits"},
    {Remedy::Input::none, true, false, 3, "a float input, smoothing", "loud channels magnify its weights' rounding"},
    {Remedy::Input::none, false, true, 6, "float", "its weights need more than 8 bits"}};

Recipe with_remedy(Recipe recipe, const std::string& layer, const Remedy& remedy) {
  recipe.layers.erase(layer);
  recipe.layer_repairs.erase(layer);
  if (remedy.precision() != recipe.others) recipe.layers[layer] = remedy.precision();
  if (remedy.smoothing) (recipe.layer_repairs[layer] = recipe.repairs).smoothing = true;
  return recipe;
}

bool remedy_suits(const Remedy& remedy, const Layer& layer, Target target) {
  if (!precision_for(target, remedy.precision(), layer).reasons.empty()) return false;
  if (layer.geometry.kind == LayerKind::embedding) return remedy.float_weights;
  return !layer.slides_over_volume() || (!remedy.smoothing && remedy.input != Remedy::Input::dynamic);
}

std::vector<LayerStatistics> statistics_for_remedies(Module& model, LayerIndex& index, const Dataset& calibration,
                                                     const Recipe& plain, ProgressReporter& progress) {
  fold_norms(model, index, plain, calibration);
  trace_flows(model, index, plain, calibration);
  const auto wanted = [&](const Layer& layer) {
    StatisticsWanted all = StatisticsWanted::by(LayerSettings::of(plain, layer));
    for (const Remedy& remedy : kRemedies)
      all |= StatisticsWanted::by(LayerSettings::of(with_remedy(plain, layer.name, remedy), layer));
    return all;
  };
  return gather_statistics(model, index, progress.reading("calibrating", calibration), wanted);
}

}  // namespace

// Another runtime has fewer remedies to offer, and rounds more values, so it starts with what is free as it runs.
Recipe plain_recipe(std::optional<Target> target) {
  Recipe recipe;
  recipe.target = target;
  if (target_of(recipe) == Target::torshq) return recipe;
  recipe.activation_range = Range::mse;
  recipe.repairs = {true, true};
  return recipe;
}

RemedySearch::RemedySearch(Module& model, const Dataset& calibration, Recipe plain, ProgressReporter& progress)
    : model_(model),
      state_(changeable_state(model, plain)),
      recipe_(std::move(plain)),
      index_(model),
      progress_(progress),
      statistics_(statistics_for_remedies(model, index_, calibration, recipe_, progress)),
      calibration_samples_(SampleCutter(model, calibration).rough_samples()),
      float_bytes_(model_bytes(index_, {Precision::float32()})),
      int8_bytes_(model_bytes(index_, recipe_)) {
  progress.report("calibrating", calibration.size(), calibration.size());
  QuantizedLayers fitted(recipe_, index_);
  fitted.fit(statistics_);
  for (std::size_t layer = 0; layer < index_.size(); ++layer) {
    patients_.push_back({fitted.quantizer(layer).form()});
    progress_.report("quantizing", layer + 1, index_.size());
  }
}

void RemedySearch::probe(const Dataset& scored, const Rubric& rubric) {
  // A probed sample costs about eight forward passes. Plain int8 has one for each sample that calibrates and two for
  // each that is scored, so this adds about half to that.
  const std::int64_t samples = (calibration_samples_ + 2 * rubric.evidence.samples()) / 16 + 1;
  errors_.emplace(model_, index_, scored, rubric, samples, progress_);
  for (std::size_t layer = 0; layer < patients_.size(); ++layer) {
    Patient& patient = patients_[layer];
    patient.plain_error = patient.error = errors_->divergence(layer, patient.form);
  }
}

double RemedySearch::predicted() const {
  double total = 0;
  for (const Patient& patient : patients_) total += patient.error;
  return total * correction_;
}

double RemedySearch::urgency(std::size_t layer) const {
  constexpr double kCostOfDoubling = 100;  // the model's bytes
  const Patient& patient = patients_[layer];
  if (patient.tried == std::size(kRemedies)) return 0;
  const Remedy& next = kRemedies[patient.tried];
  const double growth = static_cast<double>(float_weight_bytes(index_[layer])) / static_cast<double>(int8_bytes_);
  return patient.error / (next.cost + (next.float_weights ? kCostOfDoubling * growth : 0));
}

// The model stays over three times smaller than in float, unless that leaves it poor. It never ends as large.
bool RemedySearch::affords(const Recipe& recipe, double gain) const {
  constexpr double kLeastShrinkage = 3.1, kSlightGrowth = 1.03, kTellingShare = 0.1;
  const std::size_t bytes = model_bytes(index_, recipe);
  const double most =
      std::max(static_cast<double>(float_bytes_) / kLeastShrinkage, static_cast<double>(int8_bytes_) * kSlightGrowth);
  if (static_cast<double>(bytes) <= most || bytes <= model_bytes(index_, recipe_)) return true;
  return bytes < float_bytes_ && decibels_of(predicted()) < kPoorDecibels && gain >= kTellingShare * predicted();
}

bool RemedySearch::try_next_remedy(std::size_t layer) {
  constexpr double kMostLeft = 0.7;  // of the layer's error, by a remedy that is worth its cost
  Patient& patient = patients_[layer];
  const Remedy& remedy = kRemedies[patient.tried++];
  if (!remedy_suits(remedy, index_[layer], target_of(recipe_))) return false;
  Recipe treated = with_remedy(recipe_, index_[layer].name, remedy);

  const std::vector<std::size_t> tied = tied_layers(index_, layer);
  Recipe part = recipe_;
  part.others = Precision::float32();
  part.layers.clear();
  part.layer_repairs.clear();
  for (const std::size_t other : tied) {
    const std::string& name = index_[other].name;
    part.layers[name] = treated.precision_of(name);
    part.layer_repairs[name] = treated.repairs_of(name);
  }
  QuantizedLayers fitted(std::move(part), index_);
  fitted.fit(statistics_);
  const auto form_of = [&](std::size_t at) {
    return fitted.slot(at).settings.precision.is_float() ? nullptr : fitted.form(at);
  };
  const double error = errors_->divergence(layer, form_of(layer));
  if (!(error <= kMostLeft * patient.error) || !affords(treated, (patient.error - error) * correction_)) return false;

  recipe_ = std::move(treated);
  patient.remedy = patient.tried;
  for (const std::size_t other : tied) {
    patients_[other].form = form_of(other);
    patients_[other].error = other == layer ? error : errors_->divergence(other, form_of(other));
  }
  return true;
}

// In another runtime, a layer that leaves the integer kernels, or the chain of bytes, takes several times as long.
bool RemedySearch::next_remedy_is_slow(std::size_t layer) const {
  if (target_of(recipe_) == Target::torshq) return false;
  return kRemedies[patients_[layer].tried].cost > 1 || index_[layer].geometry.slides();
}

// Beyond the aim, only a layer that has most of the error is still treated, and only with the cheap remedies.
std::size_t RemedySearch::most_urgent(double allowed) const {
  // For another runtime the fast remedies go 3 dB beyond the aim, and the slow ones stop 5 dB short of it.
  const double slow_allowed = allowed * 3.2, spare = allowed / kSpareDivergence;
  if (target_of(recipe_) != Target::torshq) allowed /= 2;
  const double total = predicted();
  const bool is_met = total <= allowed;
  // A layer is harmless if it takes under half of its share of what is allowed.
  const double harmless = (is_met ? total : allowed / static_cast<double>(patients_.size())) / 2 / correction_;
  std::size_t worst = LayerIndex::kNone;
  double most = 0;
  for (std::size_t layer = 0; total > spare && layer < patients_.size(); ++layer) {
    const Patient& patient = patients_[layer];
    if (patient.error <= harmless || urgency(layer) <= most || (is_met && kRemedies[patient.tried].cost > 1)) continue;
    if (total <= slow_allowed && next_remedy_is_slow(layer)) continue;
    worst = layer;
    most = urgency(layer);
  }
  return worst;
}

bool RemedySearch::treat(double measured, double allowed) {
  correct(measured);
  bool changed = false;
  std::size_t steps = 0;
  for (std::size_t layer = 0; (layer = most_urgent(allowed)) != LayerIndex::kNone; ++steps) {
    progress_.report("trying remedies", steps, std::max(steps + 1, patients_.size()));
    changed = try_next_remedy(layer) || changed;
  }
  if (steps > 0) progress_.report("trying remedies", steps, steps);
  return changed;
}

Tensors RemedySearch::run(const Tensors& inputs) {
  std::vector<FormPointer> forms;
  for (const Patient& patient : patients_) forms.push_back(patient.form);
  join_roundings(index_, forms);
  const auto replace = [&](const LayerCall& call) {
    Patient& patient = patients_[call.layer];
    patient.has_run = true;
    if (patient.form == nullptr) return Tensor();
    patient.noise.add(patient.form, call.use(), call.x);
    return run_layer(forms[call.layer], call);
  };
  const ExactScope exact;  // as in the model that is shipped
  const LayerScope scope(index_, replace, LayerScope::Discovery::off);
  return model_.call(inputs);
}

void RemedySearch::correct(double measured) {
  constexpr double kMostTrusted = 2;
  for (std::size_t layer = 0; layer < patients_.size(); ++layer) {
    Patient& patient = patients_[layer];
    const double noise = std::exchange(patient.noise, {}).mean();
    const double probed = noise > 0 ? errors_->input_noise(layer, patient.form) : 0;
    if (probed > 0 && noise > 2 * probed) {  // other samples overflow its range
      patient.error *= noise / probed;
      patient.plain_error = std::max(patient.plain_error, std::min(patient.error, measured));
      patient.tried = 1;  // the few samples cannot judge another static range
    }
  }
  if (!(predicted() > 0)) return;
  correction_ *= measured / predicted();
  // The worst part counts, and not their sum. Any greater gap at plain int8 may be one layer's, and go with it.
  const auto parts = static_cast<double>(std::max<std::size_t>(errors_->parts(), 1));
  if (!std::exchange(was_corrected_, true)) correction_ = std::clamp(correction_, 1 / parts, kMostTrusted);
}

std::set<std::string> RemedySearch::layers_run() const {
  std::set<std::string> names;
  for (std::size_t layer = 0; layer < patients_.size(); ++layer) {
    if (patients_[layer].has_run) names.insert(index_[layer].name);
  }
  return names;
}

std::vector<LayerChange> RemedySearch::changes() const {
  std::vector<LayerChange> all;
  for (std::size_t layer = 0; layer < patients_.size(); ++layer) {
    const Patient& patient = patients_[layer];
    if (patient.remedy == 0) continue;
    const Remedy& remedy = kRemedies[patient.remedy - 1];
    all.push_back(
        {index_[layer].name, remedy.name, remedy.cause, decibels_of(patient.plain_error), decibels_of(patient.error)});
  }
  return all;
}

}  // namespace torshq::detail
