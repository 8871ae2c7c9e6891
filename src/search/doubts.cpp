#include "search/doubts.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "base/bytes.hpp"
#include "base/host.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "search/scoring.hpp"

namespace torshq::detail {
namespace {

constexpr const char* kCheckTheData =
    "; see that the inputs are scaled as in training, that the labels belong to them, and that the right output is "
    "scored";

std::string percentage(double share) { return fixed(100 * share, 1) + "%"; }

double counted_sum(const Tensor& values, const Tensor& counted) {
  return sum(where(counted, as_f32(values), 0)).item<double>();
}

// Heavy tails hide from fewer samples than these, and a flip that is rarer than the limit from fewer than those.
std::string doubt_of_numbers(const Measurement& measured, std::int64_t samples, const std::string& subject,
                             std::optional<double> max_drop, double confidence) {
  const double fewest = std::max<double>(kSurveyedRows, max_drop ? std::round(3 / (1 - confidence)) : 0);
  double needed = fewest;
  if (max_drop && measured.flip > 0) {
    const double flips = std::max(-std::log(1 - confidence), deviations_at(confidence) * kDeviationsAt95);
    needed = std::max(needed, std::ceil(static_cast<double>(samples) * flips * measured.flip / *max_drop));
  }
  if (static_cast<double>(samples) >= needed) {
    if (!max_drop || measured.comparison.interval) return {};
    return "the metric gives one value for all of the data, so the drop on other data cannot be known; use smaller "
           "batches";
  }
  const std::string too_few = subject + " too few to know ";
  if (!max_drop) return too_few + "the score on other data";
  return text(too_few, "at confidence ", confidence, " that the drop is at most ", *max_drop,
              std::isinf(needed) ? "; no number would do" : "; that takes " + fixed(needed, 0) + " or more");
}

// Where the first NaN or infinity is, or nothing. A mask that is added holds zeros and -inf, and is no fault.
std::string spoilt_place(const std::vector<float>& values, const std::string& tensor, std::int64_t first,
                         std::int64_t samples) {
  const auto spoilt = std::find_if(values.begin(), values.end(), [](float value) { return !std::isfinite(value); });
  const auto masks = [](float value) { return value == 0 || value == -std::numeric_limits<float>::infinity(); };
  if (spoilt == values.end() || std::all_of(values.begin(), values.end(), masks)) return {};
  const std::int64_t sample = first + (spoilt - values.begin()) * samples / static_cast<std::int64_t>(values.size());
  return text(tensor, " has ", std::isnan(*spoilt) ? "a NaN" : "an infinity", " in sample ", sample,
              ", counting from 0");
}

// An input's values, sample after sample. One that has no sample axis counts as one sample.
struct InputValues {
  InputValues(const Feed& feed, const Batch& batch, std::size_t input, std::int64_t first_sample) {
    const Tensor& given = batch.inputs[input];
    if (!given.defined() || given.numel() == 0 || feed.is_state_input(input)) return;
    const std::optional<int> axis = feed.input_sample_axis(batch, input);
    if (axis && given.size(*axis) == feed.samples(batch)) samples = given.size(*axis);
    values = (samples > 1 ? transpose(given, 0, axis.value_or(0)) : given).to_vector();
    spoilt = spoilt_place(values, text("input ", input), first_sample, samples);
  }

  std::vector<float> values;
  std::int64_t samples = 1;
  std::string spoilt;
};

}  // namespace

void require_finite_inputs(const char* name, Module& model, const Dataset& data) {
  const InferenceScope inference;
  const Feed feed(model, data);
  std::int64_t samples = 0;
  for (std::size_t index = 0; index < data.size(); ++index) {
    Batch batch = data[index];
    for (std::size_t input = 0; input < batch.inputs.size(); ++input) {
      const std::string spoilt = InputValues(feed, batch, input, samples).spoilt;
      if (spoilt.empty()) continue;
      // An infinity may saturate and leave no trace in the outputs, and still ruin a range. A NaN in its place does.
      // Many that are all negative are a mask.
      Tensor& given = batch.inputs[input];
      const Tensor negative = logical_and(isinf(given), given < 0);
      given = where(logical_or(isfinite(given), logical_and(negative, sum(negative) > 1)), given, std::nanf(""));
      bool mended = !data.carries_state();
      for (const Tensor& output : mended ? model.call(batch.to(model.device()).inputs) : Tensors()) {
        mended = mended && (!output.defined() || (is_floating(output.dtype()) && !any(isnan(output)).item<bool>()));
      }
      if (mended) return;
      fail(name, " cannot be used: ", spoilt);
    }
    samples += feed.samples(batch);
  }
}

bool has_labels(const Dataset& data) {
  for (std::size_t index = 0; index < data.size(); ++index) {
    const Tensor target = data[index].target;
    if (!target.defined() || any(as_f32(target) != kIgnoredLabel).item<bool>()) return true;
  }
  return false;
}

void DataEvidence::add_inputs(const Feed& feed, const Batch& batch) {
  constexpr std::size_t kMostFingerprints = 4096;
  const std::int64_t samples = feed.samples(batch);
  std::vector<std::uint64_t> prints(fingerprints_.size() < kMostFingerprints ? static_cast<std::size_t>(samples) : 0);
  for (std::size_t input = 0; input < batch.inputs.size(); ++input) {
    const InputValues given(feed, batch, input, samples_);
    const std::vector<float>& values = given.values;
    if (values.empty()) continue;
    if (spoilt_sample_.empty()) spoilt_sample_ = given.spoilt;
    const auto [least, most] = std::minmax_element(values.begin(), values.end());
    looks_like_bytes_ |= is_floating(batch.inputs[input].dtype()) && *least >= 0 && *most > 64 && *most <= 255;
    const std::size_t each = values.size() / static_cast<std::size_t>(given.samples);
    for (std::size_t first = 0; is_floating(batch.inputs[input].dtype()) && first < values.size(); first += each) {
      double energy = 0;
      for (std::size_t place = first; place < first + each; ++place) energy += double{values[place]} * values[place];
      input_powers_[input].add(energy / static_cast<double>(each));
    }
    for (std::size_t sample = 0; sample < prints.size(); ++sample) {
      for (std::size_t place = 0; place < each; ++place) {
        std::uint32_t bits = 0;
        std::memcpy(&bits, &values[(given.samples > 1 ? sample * each : 0) + place], sizeof bits);
        prints[sample] = (prints[sample] ^ (prints[sample] >> 29U) ^ bits) * 0x9E3779B97F4A7C15ULL + 1;
      }
    }
  }
  if (spoilt_sample_.empty() && batch.target.defined() && is_floating(batch.target.dtype())) {
    spoilt_sample_ = spoilt_place(batch.target.to_vector(), "the target", samples_, samples);
  }
  fingerprints_.insert(prints.begin(), prints.end());
  fingerprinted_ += static_cast<std::int64_t>(prints.size());
  samples_ += samples;
}

std::int64_t DataEvidence::distinct_samples() const {
  return static_cast<std::int64_t>(fingerprints_.size()) + samples_ - fingerprinted_;
}

double DataEvidence::input_spread() const {
  double widest = 1;
  for (const auto& entry : input_powers_) widest = std::max(widest, entry.second.spread());
  return widest;
}

void DataEvidence::add_labels(const ScorePart& part, const PartScorer& scorer) {
  constexpr std::size_t kMostLabels = 4096;  // a background is among the first that are met
  const auto labels = scorer.float_view().to_vector<std::int64_t>();
  const std::vector<float> counts = scorer.counted().to_vector();
  LabelCounts& own = labels_[part.reading.position];
  for (std::size_t place = 0; place < labels.size(); ++place) {
    if (counts[place] == 0) continue;
    ++own.all;
    if (own.first_seen.size() == kMostLabels && own.first_seen.count(labels[place]) == 0) continue;
    own.commonest = std::max(own.commonest, ++own.first_seen[labels[place]]);
  }
}

double DataEvidence::background(const ScorePart& part) const {
  const auto found = labels_.find(part.reading.position);
  return found == labels_.end() || found->second.all == 0 ? 0 : found->second.commonest / found->second.all;
}

void DataEvidence::add_classes(const ScorePart& part, const PartScorer& scorer) {
  const Tensor &output = scorer.float_view(), &counted = scorer.counted();
  const Tensor best = part.reading.ranks > 0 ? narrow(output, -1, 0, 1)
                      : part.holds_labels()  ? output
                                             : argmax(output, -1, true);
  const auto predicted = best.to_vector<std::int64_t>(), labels = scorer.labels().to_vector<std::int64_t>();
  const std::vector<float> counts = counted.to_vector();
  double rows = 0;
  for (std::size_t row = 0; row < counts.size(); ++row) {
    if (counts[row] == 0) continue;
    ++rows;
    ++classes_[predicted[row]].predicted;
    ++classes_[labels[row]].labelled;
    hits_ += predicted[row] == labels[row] ? 1 : 0;
  }
  counted_ += rows;
  if (part.holds_labels()) return;
  const Tensor own = gather(output, -1, scorer.labels());
  log_loss_ += counted_sum(logsumexp(output, -1, true) - own, logical_and(counted, own > -9000));
  uniform_loss_ += rows * std::log(static_cast<double>(output.size(-1)));
  if (!looks_like_bytes_) return;
  const Tensor rest = where(arange(output.size(-1), output.device()) == best, -1e30F, output);
  margins_ += counted_sum(clamp_max(amax(output, -1, true) - amax(rest, -1, true), 100), counted);
}

void DataEvidence::add_outputs(const ScorePart& part, const PartScorer& scorer) {
  if (scorer.float_view().numel() == 0) return;
  if (part.formula >= Formula::accuracy && part.formula <= Formula::kl_divergence) return add_classes(part, scorer);
  if (!scorer.target().defined()) return;
  const Tensor &target = scorer.target(), &counted = scorer.counted();
  if (counted_ == 0) first_target_ = narrow(flatten(target), 0, 0, 1).item<double>();  // keeps the sums' digits
  counted_ += counted_sum(counted, counted);
  targets_ += counted_sum(target - first_target_, counted);
  target_squares_ += counted_sum(square(target - first_target_), counted);
  error_squares_ += counted_sum(square(target - scorer.float_view()), counted);
  targets_are_labels_ = targets_are_labels_ && (all(target * target == target).item<bool>() ||
                                                (target.rank() > 1 && is_distribution(target, -1)));
  outputs_are_shares_ = outputs_are_shares_ && all(abs(scorer.float_view() - 0.5) < 1.5).item<bool>();
}

std::string DataEvidence::doubt_of_classes(const MetricRule& rule) const {
  constexpr double kLeastSkill = 0.1, kSaturatedMargin = 30;
  double chance = 0, predicted_classes = 0, labelled_classes = 0;
  for (const auto& entry : classes_) {
    chance += entry.second.predicted / counted_ * (entry.second.labelled / counted_);
    predicted_classes += entry.second.predicted > 0 ? 1 : 0;
    labelled_classes += entry.second.labelled > 0 ? 1 : 0;
  }
  const double accuracy = hits_ / counted_, noise = 2 * std::sqrt(std::max(0.0, chance * (1 - chance)) / counted_);
  if (!rule.needs_reference() && labelled_classes == 1 && accuracy > 0.5) {
    return "the labels are all of one class, so the score says nothing of the others";
  }
  if (predicted_classes == 1) return text("the float model predicts the same class for all of the data", kCheckTheData);
  if (!rule.needs_reference() && accuracy - chance < std::max(noise, kLeastSkill * (1 - chance))) {
    return text("the float model scores at or near chance on this data: it is right ", percentage(accuracy),
                " of the time, and guessing ", percentage(chance), kCheckTheData);
  }
  if (log_loss_ > 2 * uniform_loss_) {
    return text("the float model is sure of wrong answers on this data: its cross-entropy is ",
                fixed(log_loss_ / counted_, 1), ", and that of guessing ", fixed(uniform_loss_ / counted_, 1),
                kCheckTheData);
  }
  if (margins_ > kSaturatedMargin * counted_) {
    return text(
        "the inputs run from 0 to about 255, and the float model's logits are far larger than training leaves them",
        kCheckTheData);
  }
  return {};
}

std::string DataEvidence::doubt_of_values(const MetricRule& rule) const {
  const double variation = target_squares_ - targets_ * targets_ / counted_;
  if (targets_are_labels_ && !outputs_are_shares_ && variation > 0) {
    return text("the targets look like labels and the output like logits, which ", rule.name,
                " does not fit; use accuracy or cross_entropy");
  }
  if (!(error_squares_ > variation)) return {};
  return text("the float model scores no better than chance on this data: its mean squared error is ",
              error_squares_ / counted_, ", and that of one constant ", variation / counted_, kCheckTheData);
}

std::vector<std::string> DataEvidence::doubts(const MetricRule& rule) const {
  std::vector<std::string> doubts;
  if (!spoilt_sample_.empty()) doubts.push_back(spoilt_sample_);
  if (samples_ > 1 && distinct_samples() == 1) {
    doubts.push_back(
        text("the data is constant: its ", samples_, " samples are all the same, and say nothing of others"));
  } else if (counted_ >= kSurveyedRows) {
    const std::string doubt = rule.of_classes() ? doubt_of_classes(rule) : doubt_of_values(rule);
    if (!doubt.empty()) doubts.push_back(doubt);
  }
  return doubts;
}

std::vector<std::string> doubts_about(const Measurement& measured, std::optional<double> max_drop, double confidence) {
  const Rubric& rubric = *measured.rubric;
  std::vector<std::string> doubts = rubric.evidence.doubts(rubric.rule);
  const std::int64_t samples = rubric.evidence.samples(), distinct = rubric.evidence.distinct_samples();
  if (distinct > 1 || samples == 1) {
    // A few repeats are natural. Many are copies, which tell nothing new.
    const bool copies = 2 * distinct <= samples;
    Measurement own = measured;
    const std::int64_t labelled = measured.labelled_samples.value_or(samples);
    const std::int64_t counted = std::min(labelled, copies ? distinct : samples);
    own.flip *= static_cast<double>(std::min(labelled, samples)) / static_cast<double>(counted);
    const std::string subject =
        counted == labelled && labelled < samples
            ? text("the data has labels for only ", labelled, " of its ", samples, " samples, which is")
            : text(copies ? "the data repeats itself, and its " : "", counted,
                   counted == 1 ? " sample is" : " samples are");
    const std::string doubt = doubt_of_numbers(own, counted, subject, max_drop, confidence);
    if (!doubt.empty()) doubts.push_back(doubt);
  }
  const auto is_blank = [&](const ScorePart& part) { return rubric.evidence.background(part) == 1; };
  if (distinct > 1 && std::all_of(rubric.parts.begin(), rubric.parts.end(), is_blank)) {
    doubts.emplace_back(
        "the float model gives one label throughout this data, so the score says nothing of the others");
  }
  for (const std::string& assumption : rubric.assumptions()) doubts.push_back(assumption);
  if (measured.other_outputs > kOtherOutputsLimit) {
    doubts.push_back(text(rubric.rule.name, " does not judge the output ", excerpt(measured.worst_other_output),
                          ", which is more than 1% in error against the float model's"));
  }
  return doubts;
}

void warn_of(const std::vector<std::string>& doubts) {
  for (const std::string& doubt : doubts) warn(doubt);
}

}  // namespace torshq::detail
