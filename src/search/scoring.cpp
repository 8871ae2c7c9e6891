#include "search/scoring.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "plan/devices.hpp"
#include "quant/reference_model.hpp"

namespace torshq {
namespace detail {
namespace {

Tensors inputs_on(Device device, const Tensors& inputs) { return Batch{inputs, {}}.to(device).inputs; }

struct PartResult {
  const ScorePart* part;
  Comparison comparison;
};

// A NaN is worse than any number.
void keep_worse(Comparison& worst, const Comparison& other) {
  std::optional<ConfidenceInterval> both = worst.interval ? worst.interval : other.interval;
  if (both && other.interval) both = {std::max(both->lo, other.interval->lo), std::max(both->hi, other.interval->hi)};
  if (other.drop > worst.drop || std::isnan(other.drop)) worst = other;
  if (both) both->hi = std::max(both->hi, worst.drop);
  worst.interval = both;
}

// For each output, the worst of those of its parts that are wanted.
std::vector<PartResult> by_output(const std::vector<PartResult>& results, FunctionRef<bool(const ScorePart&)> wanted) {
  std::vector<PartResult> outputs;
  for (const PartResult& result : results) {
    if (!wanted(*result.part)) continue;
    if (outputs.empty() || outputs.back().part->reading.position != result.part->reading.position) {
      outputs.push_back(result);
    } else {
      keep_worse(outputs.back().comparison, result.comparison);
    }
  }
  return outputs;
}

// The worst, or the weighted mean. The mean's interval takes the outputs to err together, which is the widest.
Comparison over_outputs(const std::vector<PartResult>& outputs) {
  if (outputs.empty()) return {};
  Comparison worst = outputs[0].comparison, mean{0, 0, 0, ConfidenceInterval()};
  double weights = 0;
  bool weighted = false;
  for (const PartResult& output : outputs) {
    keep_worse(worst, output.comparison);
    weights += output.part->weight.value_or(1);
    weighted = weighted || output.part->weight;
  }
  if (!weighted) return worst;
  for (const auto& [part, own] : outputs) {
    const double share = part->weight.value_or(1) / weights;
    mean.baseline += share * own.baseline;
    mean.score += share * own.score;
    mean.drop += share * own.drop;
    if (!own.interval) mean.interval.reset();
    if (!own.interval || !mean.interval) continue;
    mean.interval = {mean.interval->lo + share * own.interval->lo, mean.interval->hi + share * own.interval->hi};
  }
  return mean;
}

// What one flip that the samples did not show would add to a part's sum.
double unseen_flip(const Rubric& rubric, const ScorePart& part, const PairedTally& tally) {
  if (part.role != ScorePart::Role::score) return 0;
  if (part.formula == Formula::custom) return tally.counts_hits() ? 1 : tally.differs() ? 0 : tally.typical_sum();
  if (rubric.rule.is_share()) return 1;
  // Beside float outputs, integers that never changed are likely lengths or masks, which no layer touches.
  const auto is_smooth = [](const ScorePart& other) {
    return other.role == ScorePart::Role::score && !other.holds_labels();
  };
  return part.holds_labels() && (tally.differs() || std::none_of(rubric.parts.begin(), rubric.parts.end(), is_smooth))
             ? 1
             : 0;
}

// Flips count against the entries that are not background. This many times the share of all entries is about that where
// the background is most of them, and stays the plain share while no label has over half.
double sparseness(double background, const PairedTally& tally) {
  if (background == 1) return tally.differs() ? tally.weight() : 1;
  return std::max(1.0, background / (1 - background));
}

}  // namespace

bool Measurement::is_finite() const {
  return std::isfinite(comparison.drop) && std::isfinite(divergence) && std::isfinite(other_outputs);
}

Tensors ReferenceBatch::views(const Tensors& outputs) const {
  Tensors views;
  for (const ScorePart& part : rubric_->parts) {
    const std::size_t position = part.reading.position;
    const bool is_there = position < outputs.size() && outputs[position].defined();
    if (!is_there && part.role == ScorePart::Role::score) {
      fail(rubric_->rule.name, ": the other model gives no output ", position, "; choose with Metric::with_output()");
    }
    views.push_back(is_there ? part.reading.view(outputs[position]) : Tensor());
  }
  return views;
}

Judge::Judge(Module& model, const Dataset& data, const Metric& metric, Purpose purpose)
    : model_(model), data_(data), metric_(metric), purpose_(purpose), feed_(model, data) {}

Batch Judge::batch(std::size_t index) const {
  Batch batch = feed_.batch(index);
  drain();
  return batch;
}

ReferenceBatch Judge::reference(const Batch& batch, const Tensors& outputs) {
  drain();  // the model's plan then does not depend on what is asked of its outputs
  feed_.carry(outputs);
  const bool compares = purpose_ == Purpose::comparing;
  if (rubric_ == nullptr) {
    rubric_ = std::make_shared<Rubric>(metric_, model_, data_, batch, outputs, compares);
    rubric_->level_samples(sample_levels_);
  }
  DataEvidence& evidence = rubric_->evidence;
  if (compares) evidence.add_inputs(feed_, batch);
  ReferenceBatch reference;
  reference.rubric_ = rubric_;
  const Tensor real = feed_.real_positions(batch);
  for (const ScorePart& part : rubric_->parts) {
    const std::size_t position = part.reading.position;
    if (position >= outputs.size() || !outputs[position].defined()) {
      fail(metric_.name(), ": the model gives output ", position, " for some batches only");
    }
    const PartScorer& scorer =
        reference.scorers_.emplace_back(rubric_->rule, part, batch, real, feed_.samples(batch), outputs[position]);
    reference.scores_.push_back(scorer.scores(scorer.float_view()));
    if (part.formula == Formula::divergence && part.holds_labels()) evidence.add_labels(part, scorer);
  }
  if (compares) evidence.add_outputs(rubric_->parts[0], reference.scorers_[0]);
  drain();
  return reference;
}

void MeasurementTally::add_part(const ReferenceBatch& reference, std::size_t part, const SampleScores& changed) {
  rubric_ = reference.rubric_;
  parts_.resize(reference.scores_.size());
  by_loudness_.resize(parts_.size());
  parts_[part].add(reference.scores_[part], changed);
  by_loudness_[part].add(reference.scores_[part], changed);
}

void MeasurementTally::add_views(const ReferenceBatch& reference, const Tensors& views) {
  for (std::size_t part = 0; part < views.size(); ++part)
    add_part(reference, part, reference.scorers_[part].scores(views[part]));
}

void MeasurementTally::add_unchanged(const ReferenceBatch& reference) {
  for (std::size_t part = 0; part < reference.scores_.size(); ++part)
    add_part(reference, part, reference.scores_[part]);
}

Measurement MeasurementTally::measurement_with(const std::vector<double>& added) const {
  if (rubric_ == nullptr) fail("there is nothing to score: the data has no batches");
  const MetricRule& rule = rubric_->rule;
  Measurement measured;
  measured.rubric = rubric_;
  std::vector<PartResult> results;
  bool is_smooth = true;
  for (std::size_t number = 0; number < parts_.size(); ++number) {
    const ScorePart& part = rubric_->parts[number];
    const PairedTally& tally = parts_[number];
    if (tally.weight() == 0) {
      // An output of zeros has no energy, so any error is all of it.
      if (tally.differs() && part.formula == Formula::divergence) results.push_back({&part, {0, 1, 1, {}}});
      continue;
    }
    const double flip = unseen_flip(*rubric_, part, tally);
    const double scale = sparseness(rubric_->evidence.background(part), tally);
    measured.flip = std::max(measured.flip, scale * flip / tally.weight());
    is_smooth = is_smooth && !(flip > 0 && part.holds_labels());
    Comparison own =
        tally.comparison(part.formula, part.role == ScorePart::Role::score ? rule.better : Metric::Better::lower, flip);
    own.score *= scale;
    own.drop *= scale;
    if (own.interval) own.interval = {scale * own.interval->lo, scale * own.interval->hi};
    if (number < added.size()) {
      own.score = own.drop = added[number] / tally.weight();
    } else if (const double level = by_loudness_[number].level(rubric_->evidence.input_spread()); level > 0) {
      keep_worse(own, by_loudness_[number].turned_down_to(level).comparison(part.formula, Metric::Better::lower, 0));
      measured.sample_levels.resize(parts_.size());
      measured.sample_levels[number] = level;
    }
    results.push_back({&part, own});
  }
  const auto judged = by_output(results, [](const ScorePart& part) { return part.role == ScorePart::Role::score; });
  if (judged.empty()) {
    fail(rule.name, ": there is nothing to score: ",
         rule.needs_reference() ? "the float outputs are empty or all zero"
                                : "no samples, or only labels that are -100");
  }
  measured.comparison = over_outputs(judged);
  if (!rule.needs_reference() && rule.formula != Formula::custom && parts_[0].count() > 0) {
    measured.labelled_samples = static_cast<std::int64_t>(parts_[0].count());
  }
  const auto divergences = by_output(results, [&](const ScorePart& part) { return rubric_->is_divergence(part); });
  const double divergence = over_outputs(divergences).drop;
  measured.divergence = is_smooth || std::isnan(divergence) ? divergence : 0;
  for (const auto& [part, own] : judged) {
    measured.comparison.outputs.push_back({part->reading.name, rule.name, own.score, own.drop});
  }
  for (const auto& [part, own] :
       by_output(results, [](const ScorePart& other) { return other.role == ScorePart::Role::other; })) {
    measured.comparison.outputs.push_back({part->reading.name, "divergence", own.score, own.drop});
    const double error = own.drop / (part->holds_labels() ? kFlipsPerDivergence : 1);
    if (error <= measured.other_outputs || std::isnan(measured.other_outputs)) continue;
    measured.other_outputs = error;
    measured.worst_other_output = part->reading.name;
  }
  return measured;
}

void require_batches(const char* asker, const Dataset& data) {
  if (data.empty()) fail(asker, ": the dataset has no batches");
}

Measurement measure_against(Module& original, Forward changed, const Dataset& data, const Metric& metric) {
  const InferenceScope inference;
  Judge judge(original, data, metric);
  Feed feed(original, data);
  MeasurementTally tally;
  for (std::size_t index = 0; index < data.size(); ++index) {
    const Batch batch = judge.batch(index);
    const ReferenceBatch reference = judge.reference(batch, original.call(batch.inputs));
    const Tensors outputs = changed(feed.batch(index, batch).inputs);
    drain();
    feed.carry(outputs);
    tally.add(reference, outputs);
  }
  return tally.measurement();
}

double median_milliseconds(FunctionRef<Tensors()> run, Device device, double milliseconds) {
  constexpr std::size_t kWarmUps = 2, kFewestRuns = 5, kMostRuns = 1001;
  const auto time_one = [&] {
    const auto start = std::chrono::steady_clock::now();
    const Tensors results = run();
    drain();
    device_state(device).backend.synchronize();
    return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  };
  for (std::size_t count = 0; count < kWarmUps; ++count) time_one();
  std::vector<double> times;
  for (double spent = 0; times.size() < kFewestRuns || (spent < milliseconds && times.size() < kMostRuns);) {
    spent += times.emplace_back(time_one());
  }
  std::sort(times.begin(), times.end());
  return times[times.size() / 2];
}

}  // namespace detail

double evaluate(Module& model, const Dataset& data, const Metric& metric) {
  detail::require_batches("evaluate", data);
  if (metric.needs_float_model())
    return compare(detail::reference_model_of(model, "evaluate: " + metric.name()), model, data, metric).score;
  const detail::InferenceScope inference;
  detail::Judge judge(model, data, metric, detail::Judge::Purpose::scoring);
  detail::MeasurementTally tally;
  for (std::size_t index = 0; index < data.size(); ++index) {
    const Batch batch = judge.batch(index);
    tally.add_unchanged(judge.reference(batch, model.call(batch.inputs)));
  }
  const detail::Measurement measured = tally.measurement();
  detail::warn_of(measured.rubric->assumptions());
  return measured.comparison.score;
}

void check_metric(Module& model, const Dataset& data, const Metric& metric) {
  detail::require_batches("check_metric", data);
  const detail::InferenceScope inference;
  detail::Judge judge(model, data, metric, detail::Judge::Purpose::scoring);
  const Batch batch = judge.batch(0);
  judge.reference(batch, model.call(batch.inputs));
}

Comparison compare(Module& original, Module& changed, const Dataset& data, const Metric& metric) {
  detail::require_batches("compare", data);
  const auto forward = [&](const Tensors& inputs) {
    return detail::inputs_on(original.device(), changed.call(detail::inputs_on(changed.device(), inputs)));
  };
  detail::Measurement measured = detail::measure_against(original, forward, data, metric);
  measured.comparison.doubts = detail::doubts_about(measured);
  detail::warn_of(measured.comparison.doubts);
  return measured.comparison;
}

double measure_latency(Module& model, const Tensors& inputs) {
  constexpr double kMilliseconds = 50;
  const detail::InferenceScope inference;
  const Tensors placed = detail::inputs_on(model.device(), inputs);
  return detail::median_milliseconds([&] { return model.call(placed); }, model.device(), kMilliseconds);
}

}  // namespace torshq
