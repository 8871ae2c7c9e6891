#include "search/formulas.hpp"

#include "base/bytes.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

std::vector<double> sums_by_sample(const Tensor& values, const Tensor& counted) {
  if (values.numel() == 0) return {};
  const Tensor terms = where(counted, as_f32(values), 0);
  return sum(reshape(terms, {terms.size(0), -1}), 1).to_vector<double>();
}

Shape as_column(const Shape& shape) { return joined(sub_shape(shape, 0, shape.rank() - 1), {1}); }

// Of equal logits the first class wins, as in argmax. A row with a NaN is wrong.
Tensor is_among_top(int top, const Tensor& logits, const Tensor& labels) {
  const Tensor own = gather(logits, -1, labels), earlier = arange(logits.size(-1), logits.device()) < labels;
  const Tensor ahead = logical_or(logits > own, logical_and(logits == own, earlier));
  return sum(where(isnan(logits), top, as_f32(ahead)), -1, true) < top;
}

// p log(p / q) + q - p has the same sum as p log(p / q), and no negative terms to cancel when q is close to p.
Tensor kl_of_rows(const Tensor& logits, const Tensor& wanted) {
  const Tensor log_q = log_softmax(logits), log_p = log_softmax(wanted);
  const Tensor p = exp(log_p), gap = log_q - log_p;
  return sum(where(abs(gap) < 1, p * (expm1(gap) - gap), exp(log_q) - p - where(p > 0, p * gap, 0)), -1, true);
}

// One less the cosine, from the difference of the unit vectors, which keeps its digits when it is small.
Tensor cosine_distance(const Tensor& got, const Tensor& wanted) {
  const Tensor length = norm(got, -1, true);
  return where(length == 0, 1, sum(square(got / length - wanted / norm(wanted, -1, true)), -1, true) / 2);
}

}  // namespace

Tensor real_entries(const Shape& shape, const Tensor& real, Device device) {
  for (int axis = 1; real.defined() && axis < shape.rank() && shape[0] == real.size(0); ++axis) {
    if (shape[axis] != real.size(1)) continue;
    Shape spread;
    for (int place = 0; place < shape.rank(); ++place) spread.push_back(place == 0 || place == axis ? shape[place] : 1);
    return expand(reshape(real, spread), shape);
  }
  return expand(full({}, 1, DType::boolean, device), shape);
}

PartScorer::PartScorer(const MetricRule& rule, const ScorePart& part, const Batch& batch, const Tensor& real,
                       std::int64_t samples, const Tensor& float_output)
    : rule_(&rule),
      part_(&part),
      batch_(batch),
      real_(real),
      samples_(samples),
      wanted_(part.reading.view(float_output)) {
  constexpr float kMaskedRow = -9000;
  const OutputReading& reading = part.reading;
  if (part.formula == Formula::custom) return;
  const bool by_rows = reading.has_logits() || reading.class_axis;
  counted_ = real_entries(by_rows ? as_column(wanted_.shape()) : wanted_.shape(), real, wanted_.device());
  if (wanted_.numel() == 0) return;
  if (reading.form == OutputReading::Form::probabilities && any(logical_and(counted_, wanted_ > 1e-3F)).item<bool>()) {
    fail(rule.name, ": the output ", excerpt(reading.name),
         " was taken for probabilities, but does not stay between 0 ",
         "and 1; say what it holds with --output-kind or Metric::with_output_kind()");
  }
  Tensor weights = ones_like(as_f32(counted_));
  if (part.formula < Formula::agreement) {
    if (!batch.target.defined()) fail(rule.name, ": a batch has no targets");
    take_labels(float_output.shape());
  } else if (reading.has_logits()) {
    counted_ = logical_and(counted_, logical_not(amax(wanted_, -1, true) < kMaskedRow));
    labels_ = argmax(wanted_, -1, true);
  } else if (part.holds_labels()) {
    labels_ = wanted_;
  } else if (part.formula == Formula::cosine) {
    counted_ = logical_and(counted_, any(wanted_ != 0, -1, true));
  } else {
    counted_ = unmasked_entries(wanted_, counted_);
    weights = square(wanted_);
    if (part.levelling && part.levelling->fits(wanted_.shape())) {
      gain_ = part.levelling->gain;
      weights = square(wanted_ - part.levelling->centre) * gain_;
    } else if (part.levelling) {
      counted_ = zeros_like(counted_);
    }
    if (part.role != ScorePart::Role::proxy) weigh_samples(weights);
  }
  weights_ = sums_by_sample(weights, counted_);
}

void PartScorer::weigh_samples(Tensor& energies) {
  const auto by_sample = [&](const Tensor& terms) { return sum(reshape(terms, {terms.size(0), -1}), 1); };
  const Tensor powers = by_sample(where(counted_, energies, 0)) / clamp_min(by_sample(as_f32(counted_)), 1);
  if (part_->sample_level == 0) {
    powers_ = powers.to_vector<double>();
    are_shares_ = all(logical_and(wanted_ >= 0, wanted_ <= 1)).item<bool>();
    return;
  }
  Shape column{wanted_.size(0)};
  while (column.rank() < wanted_.rank()) column.push_back(1);
  const Tensor gains = reshape(part_->sample_level / clamp_min(powers, part_->sample_level), column);
  gain_ = gain_.defined() ? gain_ * gains : gains;
  energies = energies * gains;
}

void PartScorer::take_labels(const Shape& output_shape) {
  const OutputReading& reading = part_->reading;
  const std::string& metric = rule_->name;
  Tensor given = batch_.target;
  if (reading.soft_target && part_->holds_labels()) {
    given = where(any(given != 0, -1), argmax(given, -1), kIgnoredLabel);
  }
  Shape shape = output_shape;
  if (reading.class_axis && !reading.soft_target) shape[*reading.class_axis] = 1;
  if (!same_but_for_unit_axes(given.shape(), shape)) {
    fail(metric, ": the output has shape ", output_shape, ", but the target has ", batch_.target.shape());
  }
  given = reading.arranged(reshape(given, shape));
  if (reading.form == OutputReading::Form::values) {
    target_ = as_f32(given);
    return;
  }
  if (reading.soft_target && reading.has_logits()) {
    target_ = as_f32(given);
    if (!reading.class_axis) {
      counted_ = logical_and(counted_, unsqueeze(target_ != kIgnoredLabel, -1));
      target_ = stack({1 - target_, target_}, -1);
    }
    target_ = where(counted_, target_, 0);
    counted_ = any(target_ != 0, -1, true);
    if (any(counted_).item<bool>() && !is_distribution(target_, -1)) {
      fail(metric, reading.class_axis ? ": the first labels add up to 1 over the classes, but later ones do not"
                                      : ": the output has one score for two classes, so labels must lie from 0 to 1");
    }
    labels_ = argmax(target_, -1, true);
    return;
  }
  if (is_floating(given.dtype()) && any(logical_and(counted_, given != round(given))).item<bool>()) {
    fail(metric, ": the target was taken for class labels, but not all of them are whole numbers");
  }
  given = given.to(DType::i64);
  counted_ = logical_and(counted_, given != kIgnoredLabel);
  labels_ = where(counted_, given, 0);
  if (part_->holds_labels()) return;
  for (const std::int64_t label : labels_.to_vector<std::int64_t>()) {
    if (label >= 0 && label < wanted_.size(-1)) continue;
    fail(metric, ": the label ", label, " is not one of the output's ", wanted_.size(-1), " classes");
  }
}

Tensor PartScorer::values_of(const Tensor& view) const {
  if (part_->reading.ranks > 0) return any(view == labels_, -1, true);
  if (part_->holds_labels()) return part_->formula == Formula::divergence ? view != labels_ : view == labels_;
  switch (part_->formula) {
    case Formula::squared_error: return square(view - target_);
    case Formula::absolute_error: return abs(view - target_);
    case Formula::accuracy:
    case Formula::agreement: return is_among_top(rule_->top, view, labels_);
    case Formula::cross_entropy:
    case Formula::perplexity:
      if (!target_.defined()) return logsumexp(view, -1, true) - gather(view, -1, labels_);
      return -sum(where(target_ > 0, target_ * log_softmax(view), 0), -1, true);
    case Formula::kl_divergence: return kl_of_rows(view, wanted_);
    case Formula::cosine: return cosine_distance(view, wanted_);
    default: return gain_.defined() ? square(view - wanted_) * gain_ : square(view - wanted_);
  }
}

SampleScores PartScorer::custom_scores(const Tensor& output) const {
  const auto samples = static_cast<double>(samples_);
  if (samples_ == 0) return {};
  if (rule_->batch_value) return {{rule_->batch_value(output, batch_) * samples}, {samples}};
  const Tensor values = rule_->sample_values(output, batch_);
  // One value for the whole batch has the weight of all its samples.
  if (values.rank() == 0) return {{values.item<double>() * samples}, {samples}};
  const Tensor counted = real_entries(values.shape(), real_, values.device());
  return {sums_by_sample(values, counted), sums_by_sample(counted, counted)};
}

SampleScores PartScorer::scores(const Tensor& view) const {
  if (part_->formula == Formula::custom) return custom_scores(view);
  if (!view.defined() || view.shape() != wanted_.shape()) {
    // A later output's shape may follow the values, as a list of detections does. Then all of it is taken as lost.
    if (part_->formula == Formula::divergence && part_->reading.position > 0) return {weights_, weights_};
    fail(rule_->name, ": the output ", excerpt(part_->reading.name), " has shape ", wanted_.shape(),
         " in the float model, but ", view.defined() ? view.shape().str() : "is missing", " in the other");
  }
  if (view.numel() == 0) return {};
  SampleScores scores{sums_by_sample(values_of(view), counted_), weights_, powers_, are_shares_};
  if (part_->formula == Formula::cosine && !part_->holds_labels()) {
    for (std::size_t sample = 0; sample < weights_.size(); ++sample) {
      scores.sums[sample] = weights_[sample] - scores.sums[sample];
    }
  }
  return scores;
}

}  // namespace torshq::detail
