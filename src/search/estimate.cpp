// Sensitivity from gradients.
//
// Take a random direction v at the model's output whose covariance is the curvature of the divergence there, and let g
// be the gradient of v . output by a layer's result. If the layer errs by e, the mean of (g . e)^2 is the divergence
// that e causes, to second order. One backward pass gives g for every layer. How much of the metric a divergence costs
// is read off the float outputs, by adding noise of several strengths to them.
//
// A classifier's accuracy turns on the margin between its two largest logits. With v along that margin, g . e is how
// far each sample's margin moves, so the very samples that change class can be told.
#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

#include "autograd/tape.hpp"
#include "base/random.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "search/trials.hpp"

namespace torshq::detail {
namespace {

// The same draws every time, and none from the caller's stream.
Tensor private_noise(const Tensor& like, std::uint64_t draw) {
  const RandomState callers = random_state();
  const AtExit restore([&] { set_random_state(callers); });
  set_random_state({0x5E751717E, draw});
  return randn(like.shape(), like.device());
}

class DropByDivergence {
 public:
  void add(const ReferenceBatch& reference, const Tensor& output, std::uint64_t draw) {
    const Tensor spread = stddev(where(isfinite(output), output, 0));
    const Tensor noise = private_noise(output, draw) * where(spread > 0, spread, 1);
    float strength = kWeakest;
    for (MeasurementTally& tally : tallies_) {
      // With both signs, what is linear in the noise cancels.
      for (const float factor : {strength, -strength}) tally.add(reference, output + noise * factor);
      strength *= 4;
    }
  }

  // Strengths whose drop is lost in the sampling noise are left out, so the curve is a line up to the first other.
  void finish(const Metric& metric) {
    constexpr double kClearErrors = 4;
    for (const MeasurementTally& tally : tallies_) {
      const Measurement measured = tally.measurement(metric);
      const Comparison& change = measured.comparison;
      const bool clear = change.drop > kClearErrors * standard_error(change.interval);
      const bool last_chance = curve_.size() == 1 && &tally == &tallies_[kStrengths - 1];
      if (measured.is_finite() && (clear || last_chance) && change.drop > curve_.back().drop &&
          measured.divergence > curve_.back().divergence) {
        curve_.push_back({measured.divergence, change.drop});
      }
    }
  }

  double drop_at(double divergence) const {
    for (std::size_t next = 1; next < curve_.size(); ++next) {
      const Point &below = curve_[next - 1], &above = curve_[next];
      if (divergence > above.divergence) continue;
      return below.drop +
             (above.drop - below.drop) * (divergence - below.divergence) / (above.divergence - below.divergence);
    }
    return curve_.back().drop;
  }

 private:
  static constexpr std::size_t kStrengths = 5;
  static constexpr float kWeakest = 1.0F / 64;  // of the outputs' standard deviation
  struct Point {
    double divergence = 0, drop = 0;
  };

  MeasurementTally tallies_[kStrengths];
  std::vector<Point> curve_{Point()};
};

struct TracedCall {
  LayerSample sample;
  Tensor result, gradient;
};

// g . e for each sample, by the extent of the calls' first axis. A sample's errors in repeated calls add up.
using ProjectedErrors = std::map<std::int64_t, Tensor>;

ProjectedErrors projected_errors(const std::vector<TracedCall>& calls, const FormPointer& form) {
  ProjectedErrors by_samples;
  for (const TracedCall& call : calls) {
    const Tensor terms = ((call.sample.run(form) - call.result) * call.gradient).to(DType::f32);
    const std::int64_t samples = terms.rank() < 2 ? 1 : terms.size(0);
    const Tensor sums = sum(reshape(terms, {samples, -1}), 1, true);
    Tensor& total = by_samples[samples];
    total = total.defined() ? total + sums : sums;
  }
  return by_samples;
}

double summed_divergence(const Metric& metric, const Tensor& output, const Tensor& reference, const Batch& batch) {
  const SampleScores scores = rule_of(divergence_for(metric)).scores(output, reference, batch);
  return std::accumulate(scores.sums.begin(), scores.sums.end(), 0.0);
}

// A forward and a backward pass over one batch.
struct GradientTrace {
  GradientTrace(Module& model, LayerIndex& index, const Tensors& inputs, const MetricRule& metric, std::uint64_t draw) {
    Tape tape;
    std::vector<LayerSample> samples;
    Tensors results;
    const auto trace = [&](const LayerCall& call) {
      LayerSample sample(index, call.layer, call.op.clone(), Tensors(call.inputs.begin(), call.inputs.end()));
      Tensor result = sample.run(nullptr);
      if (result.numel() == 0) return result;
      tape.watch(result);
      samples.push_back(std::move(sample));
      return results.emplace_back(result);
    };
    Tensor traced;
    {
      const LayerScope scope(index, trace);
      traced = model(inputs).to(DType::f32);
    }
    output = traced.detach();
    calls.resize(index.size());
    if (results.empty()) return;
    const auto by_sample = [&](const Tensor& result) { return result.rank() > 1 && result.size(0) == output.size(0); };
    if (metric.by_top_class && output.rank() == 2 && std::all_of(results.begin(), results.end(), by_sample)) {
      find_margin();
    }
    const Tensor direction = margin.defined() ? margin : random_direction(metric, draw);
    const Tensors gradients = tape.gradients(sum(where(isfinite(output), traced, 0) * direction), results);
    for (std::size_t call = 0; call < samples.size(); ++call) {
      calls[samples[call].layer()].push_back({samples[call], results[call], gradients[call]});
    }
  }

  // For logits its covariance is (diag(p) - p p^T) / 2.
  Tensor random_direction(const MetricRule& metric, std::uint64_t draw) const {
    Tensor signs = sign(private_noise(output, draw));
    if (metric.output == MetricRule::Output::values) return signs;
    const Tensor p = softmax(output), scaled = sqrt(p / 2) * signs;
    return scaled - p * sum(scaled, -1, true);
  }

  void find_margin() {
    const Tensor classes = arange(output.size(1), output.device());
    const Tensor first = classes == argmax(output, 1, true);
    const Tensor second = classes == argmax(where(first, -std::numeric_limits<float>::infinity(), output), 1, true);
    margin = first.to(DType::f32) - second.to(DType::f32);
    const Tensor p = softmax(output);
    const Tensor p1 = sum(where(first, p, 0), 1, true), p2 = sum(where(second, p, 0), 1, true);
    margin_curvature = p1 * p2 / (2 * (p1 + p2));
  }

  double divergence_sum(const ProjectedErrors& errors) const {
    double total = 0;
    for (const auto& entry : errors) {
      const Tensor squares = square(entry.second);
      total += sum(margin.defined() ? squares * margin_curvature : squares).item<double>();
    }
    return total;
  }

  Tensor moved_along_margin(const ProjectedErrors& errors) const {
    return errors.empty() ? output : output + margin * errors.begin()->second / 2;
  }

  Tensor output;
  Tensor margin, margin_curvature;             // undefined for a random direction
  std::vector<std::vector<TracedCall>> calls;  // by layer
};

}  // namespace

void TrialSet::estimate(const Dataset& data, const Metric& metric) {
  begin(SensitivityResults::Method::estimated, metric);
  MeasurementTally unchanged;
  DropByDivergence exchange;
  std::vector<std::vector<MeasurementTally>> moved = tallies_by_trial();
  bool all_by_margin = true;
  for (std::size_t index = 0; index < data.size(); ++index) {
    const Batch batch = batch_for(model_, data, index);
    const GradientTrace trace(model_, index_, batch.inputs, rule_of(metric), 2 * index);
    drain();
    const ReferenceBatch reference(metric, batch, trace.output);
    unchanged.add(reference, trace.output);
    exchange.add(reference, trace.output, 2 * index + 1);
    all_by_margin = all_by_margin && trace.margin.defined();
    add_uncalibrated_layers();
    for (std::size_t layer = 0; layer < moved.size(); ++layer) {
      const std::vector<TracedCall>& calls = trace.calls[layer];
      if (!calls.empty()) measure_snr(calls.front().sample);
      for (std::size_t number = 0; number < moved[layer].size(); ++number) {
        Trial& trial = results_.layers[layer].trials[number];
        attempt(trial, [&] {
          const ProjectedErrors errors = projected_errors(calls, forms_[layer][number]);
          double error = trace.divergence_sum(errors);
          Tensor output = all_by_margin ? trace.moved_along_margin(errors) : Tensor();
          // No gradient passes a detach(), an assign() or a read, but the error does.
          if (error == 0 && !calls.empty() && forms_[layer][number] != nullptr) {
            std::vector<FormPointer> alone(forms_.size());
            alone[layer] = forms_[layer][number];
            output = run(alone, batch.inputs);
            error = summed_divergence(metric, output, trace.output, batch);
          }
          trial.divergence = trial.divergence.value_or(0) + error;
          if (all_by_margin) moved[layer][number].add(reference, output);
        });
      }
    }
    results_.samples += batch.samples();
    progress_.report("estimating", index + 1, data.size());
  }

  finish(unchanged.measurement(metric).comparison);
  exchange.finish(metric);
  for (std::size_t layer = 0; layer < moved.size(); ++layer) {
    for (std::size_t number = 0; number < moved[layer].size(); ++number) {
      Trial& trial = results_.layers[layer].trials[number];
      if (trial.failed()) continue;
      const double divergence = unchanged.divergence_of(trial.divergence.value_or(0));
      trial.divergence = divergence;
      trial.drop =
          all_by_margin ? moved[layer][number].measurement(metric).comparison.drop : exchange.drop_at(divergence);
      if (!std::isfinite(divergence)) mark_failed(trial, "the layer's output or its gradient is NaN or infinite");
    }
  }
}

}  // namespace torshq::detail
