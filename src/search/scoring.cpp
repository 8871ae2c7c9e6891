#include "search/scoring.hpp"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <numeric>

#include "plan/devices.hpp"
#include "quant/reference_model.hpp"

namespace torshq {
namespace detail {
namespace {

constexpr double kDeviationsAt95 = 1.959964;

Tensors inputs_on(Device device, const Tensors& inputs) { return Batch{inputs, {}}.to(device).inputs; }

}  // namespace

Metric divergence_for(const Metric& metric) {
  return rule_of(metric).output == MetricRule::Output::logits ? Metric::kl_divergence() : Metric::divergence();
}

void PairedTally::add(const SampleScores& baseline, const SampleScores& changed) {
  if (changed.sums.size() != baseline.sums.size()) {
    fail("a metric gave values for ", baseline.sums.size(), " samples of a batch, and then for ", changed.sums.size());
  }
  for (std::size_t sample = 0; sample < baseline.sums.size(); ++sample) {
    const double weight = baseline.weights[sample];
    const double difference = changed.sums[sample] - baseline.sums[sample];
    count_ += weight > 0 ? 1 : 0;
    weight_ += weight;
    baseline_ += baseline.sums[sample];
    changed_ += changed.sums[sample];
    weight_squares_ += weight * weight;
    difference_squares_ += difference * difference;
    difference_times_weight_ += difference * weight;
  }
}

// The interval is that of a ratio estimator, by the delta method.
Comparison PairedTally::comparison(const MetricRule& rule) const {
  if (weight_ == 0) {
    fail(rule.name, ": there is nothing to score: ",
         rule.needs_reference ? "the float outputs are empty or all zero" : "no samples, or only labels that are -100");
  }
  const auto finished = [&](double mean) {
    return rule.scale == MetricRule::Scale::exponential ? std::exp(mean) : mean;
  };
  const double baseline = finished(baseline_ / weight_);
  const auto drop_at = [&](double mean) {
    return rule.better == Metric::Better::higher ? baseline - finished(mean) : finished(mean) - baseline;
  };
  const double mean = changed_ / weight_;
  Comparison result{baseline, finished(mean), drop_at(mean), {}};
  if (count_ < 2) return result;

  const double shift = (changed_ - baseline_) / weight_;
  const double residuals = difference_squares_ - 2 * shift * difference_times_weight_ + shift * shift * weight_squares_;
  const double reach = kDeviationsAt95 * std::sqrt(std::max(0.0, residuals) * count_ / (count_ - 1)) / weight_;
  const double below = drop_at(mean - reach), above = drop_at(mean + reach);
  result.interval = ConfidenceInterval{std::min(below, above), std::max(below, above)};
  return result;
}

bool Measurement::is_finite() const { return std::isfinite(comparison.drop) && std::isfinite(divergence); }

double standard_error(const std::optional<ConfidenceInterval>& interval) {
  return interval ? (interval->hi - interval->lo) / (2 * kDeviationsAt95) : 0;
}

ReferenceBatch::ReferenceBatch(const Metric& metric, Batch batch, Tensor output)
    : metric_(metric),
      divergence_(divergence_for(metric)),
      batch_(std::move(batch)),
      output_(std::move(output)),
      scores_(rule_of(metric).scores(output_, output_, batch_)) {}

void MeasurementTally::add(const ReferenceBatch& reference, const Tensor& output) {
  metric_.add(reference.scores_, rule_of(reference.metric_).scores(output, reference.output_, reference.batch_));
  const SampleScores divergence = rule_of(reference.divergence_).scores(output, reference.output_, reference.batch_);
  divergence_ = std::accumulate(divergence.sums.begin(), divergence.sums.end(), divergence_);
  divergence_weight_ = std::accumulate(divergence.weights.begin(), divergence.weights.end(), divergence_weight_);
}

Measurement MeasurementTally::measurement(const Metric& metric) const {
  return {metric_.comparison(rule_of(metric)), divergence_of(divergence_)};
}

void require_batches(const char* asker, const Dataset& data) {
  if (data.empty()) fail(asker, ": the dataset has no batches");
}

Batch batch_for(const Module& model, const Dataset& data, std::size_t index) {
  Batch batch = data[index].to(model.device());
  drain();
  return batch;
}

Measurement measure_against(Module& original, Forward changed, const Dataset& data, const Metric& metric) {
  const InferenceScope inference;
  MeasurementTally tally;
  for (std::size_t index = 0; index < data.size(); ++index) {
    const Batch batch = batch_for(original, data, index);
    const ReferenceBatch reference(metric, batch, original(batch.inputs));
    const Tensor output = changed(batch.inputs);
    tally.add(reference, output);
  }
  return tally.measurement(metric);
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
  detail::PairedTally tally;
  for (std::size_t index = 0; index < data.size(); ++index) {
    const Batch batch = detail::batch_for(model, data, index);
    const Tensor output = model(batch.inputs);
    const detail::SampleScores scores = detail::rule_of(metric).scores(output, {}, batch);
    tally.add(scores, scores);
  }
  return tally.comparison(detail::rule_of(metric)).score;
}

Comparison compare(Module& original, Module& changed, const Dataset& data, const Metric& metric) {
  detail::require_batches("compare", data);
  const auto forward = [&](const Tensors& inputs) {
    const Tensor output = changed(detail::inputs_on(changed.device(), inputs));
    return changed.device() == original.device() ? output : output.to(original.device());
  };
  return detail::measure_against(original, forward, data, metric).comparison;
}

double measure_latency(Module& model, const Tensors& inputs) {
  constexpr double kMilliseconds = 50;
  const detail::InferenceScope inference;
  const Tensors placed = detail::inputs_on(model.device(), inputs);
  return detail::median_milliseconds([&] { return model.call(placed); }, model.device(), kMilliseconds);
}

}  // namespace torshq
