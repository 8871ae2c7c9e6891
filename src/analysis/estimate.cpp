// Sensitivity from gradients.
//
// Take a random direction v at the model's output whose covariance is the curvature of the divergence there, and let g
// be the gradient of v . output by a layer's result. If the layer errs by e, the mean of (g . e)^2 is the divergence
// that e causes, to second order. One backward pass gives g for every layer. How much of the metric a divergence costs
// is read off the float outputs, by adding noise of several strengths to them.
#include <cmath>
#include <map>
#include <numeric>

#include "analysis/trials.hpp"
#include "autograd/tape.hpp"
#include "base/random.hpp"
#include "ops/creation.hpp"
#include "ops/normalization.hpp"
#include "ops/pointwise.hpp"
#include "ops/reductions.hpp"
#include "ops/views.hpp"

namespace torshq::detail {
namespace {

// The same draws every time, and none from the caller's stream.
Tensor private_noise(const Tensor& like, std::uint64_t draw) {
  const RandomState callers = random_state();
  const AtExit restore([&] { set_random_state(callers); });
  set_random_state({0x5E751717E, draw});
  return randn(like.shape(), like.device());
}

double total_of(const Tensor& values) { return sum(values).item<double>(); }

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

// The sum over samples of (g . e)^2. A sample's errors in repeated calls add up before they are squared.
double projected_error(const std::vector<TracedCall>& calls, const FormPointer& form) {
  std::map<std::int64_t, Tensor> by_samples;
  for (const TracedCall& call : calls) {
    const Tensor terms = ((call.sample.run(form) - call.result) * call.gradient).to(DType::f32);
    const std::int64_t samples = terms.rank() < 2 ? 1 : terms.size(0);
    const Tensor sums = sum(reshape(terms, {samples, -1}), 1);
    Tensor& total = by_samples[samples];
    total = total.defined() ? total + sums : sums;
  }
  double error = 0;
  for (const auto& entry : by_samples) error += total_of(square(entry.second));
  return error;
}

double summed_divergence(const Metric& metric, const Tensor& output, const Tensor& reference, const Batch& batch) {
  const SampleScores scores = divergence_for(metric).rule().scores(output, reference, batch);
  return std::accumulate(scores.sums.begin(), scores.sums.end(), 0.0);
}

// A forward and a backward pass over one batch.
struct GradientTrace {
  GradientTrace(Module& model, LayerIndex& index, const Tensors& inputs, bool logits, std::uint64_t draw) {
    Tape tape;
    std::vector<LayerSample> samples;
    Tensors results;
    const auto trace = [&](const LayerCall& call) {
      LayerSample sample(index, call.layer, call.op.clone(), Tensors(call.inputs.begin(), call.inputs.end()));
      const Tensor result = sample.run(nullptr);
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
    const Tensor finite = isfinite(output);
    const Tensors gradients = tape.gradients(sum(where(finite, traced, 0) * direction(logits, draw)), results);
    for (std::size_t call = 0; call < samples.size(); ++call) {
      calls[samples[call].layer()].push_back({samples[call], results[call], gradients[call]});
    }
  }

  // For logits its covariance is (diag(p) - p p^T) / 2.
  Tensor direction(bool logits, std::uint64_t draw) const {
    Tensor signs = sign(private_noise(output, draw));
    if (!logits) return signs;
    const Tensor p = softmax(output), scaled = sqrt(p / 2) * signs;
    return scaled - p * sum(scaled, -1, true);
  }

  Tensor output;
  std::vector<std::vector<TracedCall>> calls;  // by layer
};

}  // namespace

void TrialSet::estimate(const Dataset& data, const Metric& metric) {
  begin(SensitivityResults::Method::estimated, metric);
  const bool logits = metric.rule().output == MetricRule::Output::logits;
  MeasurementTally unchanged;
  DropByDivergence exchange;
  for (std::size_t index = 0; index < data.size(); ++index) {
    const Batch batch = batch_for(model_, data, index);
    const GradientTrace trace(model_, index_, batch.inputs, logits, 2 * index);
    drain();
    const ReferenceBatch reference(metric, batch, trace.output);
    unchanged.add(reference, trace.output);
    exchange.add(reference, trace.output, 2 * index + 1);
    add_uncalibrated_layers();
    for (std::size_t layer = 0; layer < forms_.size(); ++layer) {
      const std::vector<TracedCall>& calls = trace.calls[layer];
      if (!calls.empty()) measure_snr(calls.front().sample);
      for (std::size_t number = 0; number < forms_[layer].size(); ++number) {
        Trial& trial = results_.layers[layer].trials[number];
        attempt(trial, [&] {
          double error = projected_error(calls, forms_[layer][number]);
          // No gradient passes a detach(), an assign() or a read, but the error does.
          if (error == 0 && !calls.empty() && forms_[layer][number] != nullptr) {
            std::vector<FormPointer> alone(forms_.size());
            alone[layer] = forms_[layer][number];
            error = summed_divergence(metric, run(alone, batch.inputs), trace.output, batch);
          }
          trial.divergence = trial.divergence.value_or(0) + error;
        });
      }
    }
    results_.samples += batch.samples();
    progress_.report("estimating", index + 1, data.size());
  }

  finish(unchanged.measurement(metric).comparison);
  exchange.finish(metric);
  for (LayerSensitivity& layer : results_.layers) {
    for (Trial& trial : layer.trials) {
      if (trial.failed()) continue;
      const double divergence = unchanged.divergence_of(trial.divergence.value_or(0));
      trial.divergence = divergence;
      trial.drop = exchange.drop_at(divergence);
      if (!std::isfinite(divergence)) mark_failed(trial, "the layer's output or its gradient is NaN or infinite");
    }
  }
}

}  // namespace torshq::detail
