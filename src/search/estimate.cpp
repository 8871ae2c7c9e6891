// Sensitivity from gradients.
//
// Take a random direction v at the model's output whose covariance is the curvature of the divergence there, and let g
// be the gradient of v . output by a layer's result. If the layer errs by e, the mean of (g . e)^2 is the divergence
// that e causes, to second order. One backward pass gives g for every layer. How much of the metric a divergence costs
// is read off the float outputs, by adding noise of several strengths to them.
//
// A classifier's accuracy turns on the margin between its two largest logits. With v along that margin, g . e is how
// far each sample's margin moves, so the very samples that change class can be told.
//
// Each divergence in the rubric takes a pass of its own, since the worst of them counts and not their sum.
#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <utility>

#include "autograd/tape.hpp"
#include "base/host.hpp"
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
  void add(const ReferenceBatch& reference, const Tensors& views, std::uint64_t draw) {
    Tensors noises;
    for (std::size_t part = 0; part < views.size(); ++part) {
      const Tensor view = as_f32(views[part]), &counted = reference.scorer(part).counted();
      const Tensor kept = unmasked_entries(view, counted.defined() ? counted : isfinite(view));
      const auto mean_of = [&](const Tensor& terms) { return sum(where(kept, terms, 0)) / sum(as_f32(kept)); };
      const Tensor spread = sqrt(mean_of(square(view - mean_of(view))));
      noises.push_back(private_noise(view, draw) * where(spread > 0, spread, 1));
    }
    float strength = kWeakest;
    for (MeasurementTally& tally : tallies_) {
      // With both signs, what is linear in the noise cancels.
      for (const float factor : {strength, -strength}) {
        Tensors noisy;
        for (std::size_t part = 0; part < views.size(); ++part) noisy.push_back(views[part] + noises[part] * factor);
        tally.add_views(reference, noisy);
      }
      strength *= 4;
    }
  }

  // Strengths whose drop is lost in the sampling noise are left out, so the curve is a line up to the first other.
  void finish() {
    constexpr double kClearErrors = 4;
    for (const MeasurementTally& tally : tallies_) {
      const Measurement measured = tally.measurement();
      const Comparison& change = measured.comparison;
      const bool clear = change.drop > kClearErrors * standard_error(change.drop, change.interval);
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

// A forward pass over one batch, and a backward pass for one part of the rubric.
class GradientTrace {
 public:
  GradientTrace(Module& model, LayerIndex& index, const Tensors& inputs) {
    const auto trace = [&](const LayerCall& call) {
      LayerSample sample(index, call.layer, call.op.clone(), Tensors(call.inputs.begin(), call.inputs.end()));
      Tensor result = sample.run(nullptr);
      if (result.numel() == 0) return result;
      tape_.watch(result);
      samples_.push_back(std::move(sample));
      return results_.emplace_back(result);
    };
    const LayerScope scope(index, trace);
    outputs_ = model.call(inputs);
    calls.resize(index.size());
  }

  Tensors outputs() const {
    Tensors detached;
    for (const Tensor& output : outputs_) detached.push_back(output.defined() ? output.detach() : output);
    return detached;
  }

  void differentiate(const ScorePart& part, const PartScorer& scorer, bool by_margin, std::uint64_t draw) {
    const Tensor& view = scorer.float_view();
    const auto by_sample = [&](const Tensor& result) { return result.rank() > 1 && result.size(0) == view.size(0); };
    if (by_margin && view.rank() == 2 && std::all_of(results_.begin(), results_.end(), by_sample)) find_margin(view);
    if (results_.empty() || view.numel() == 0) return tape_.stop();
    Tensor direction = margin.defined() ? margin : sign(private_noise(view, draw));
    if (part.reading.has_logits() && !margin.defined()) {  // its covariance is (diag(p) - p p^T) / 2
      const Tensor p = softmax(view), scaled = sqrt(p / 2) * direction;
      direction = scaled - p * sum(scaled, -1, true);
    }
    if (scorer.gain().defined()) direction = direction * sqrt(scorer.gain());
    const Tensor counted = logical_and(scorer.counted(), isfinite(view));
    const Tensor traced = where(counted, part.reading.view(outputs_[part.reading.position]), 0);
    const Tensors gradients = tape_.gradients(sum(traced * where(counted, direction, 0)), results_);
    for (std::size_t call = 0; call < samples_.size(); ++call) {
      calls[samples_[call].layer()].push_back({samples_[call], results_[call], gradients[call]});
    }
  }

  double divergence_sum(const ProjectedErrors& errors) const {
    double total = 0;
    for (const auto& entry : errors) {
      const Tensor squares = square(entry.second);
      total += sum(margin.defined() ? squares * margin_curvature_ : squares).item<double>();
    }
    return total;
  }

  Tensor moved_along_margin(const Tensor& logits, const ProjectedErrors& errors) const {
    return errors.empty() ? logits : logits + margin * errors.begin()->second / 2;
  }

  Tensor margin;                               // undefined for a random direction
  std::vector<std::vector<TracedCall>> calls;  // by layer

 private:
  void find_margin(const Tensor& logits) {
    const Tensor classes = arange(logits.size(1), logits.device());
    const Tensor first = classes == argmax(logits, 1, true);
    const Tensor second = classes == argmax(where(first, -std::numeric_limits<float>::infinity(), logits), 1, true);
    margin = first.to(DType::f32) - second.to(DType::f32);
    const Tensor p = softmax(logits);
    const Tensor p1 = sum(where(first, p, 0), 1, true), p2 = sum(where(second, p, 0), 1, true);
    margin_curvature_ = p1 * p2 / (2 * (p1 + p2));
  }

  Tape tape_;
  std::vector<LayerSample> samples_;
  Tensors results_, outputs_;
  Tensor margin_curvature_;
};

struct TrialEstimate {
  std::vector<double> divergences;  // summed over the samples, for each part of the rubric
  MeasurementTally moved;           // along the margins
  bool has_gradient = false;        // in this batch
};

}  // namespace

void TrialSet::estimate_at(const Dataset& data, const Metric& metric, const std::vector<double>& sample_levels) {
  const auto measure_instead = [&](const char* cause) {
    warn(text("estimate: no gradient passes ", cause, ", so the trials are measured instead"));
    measure(data, metric);
  };
  if (data.carries_state()) return measure_instead("from one call's state to the next");
  begin(SensitivityResults::Method::estimated, metric);
  Judge judge(model_, data, metric);
  judge.level_samples(sample_levels);
  MeasurementTally unchanged;
  DropByDivergence exchange;
  std::vector<std::vector<TrialEstimate>> estimates;
  for (const std::vector<FormPointer>& forms : forms_) estimates.emplace_back(forms.size());
  const auto for_each_trial = [&](FunctionRef<void(std::size_t, std::size_t, TrialEstimate&)> visit) {
    for (std::size_t layer = 0; layer < estimates.size(); ++layer) {
      for (std::size_t number = 0; number < estimates[layer].size(); ++number) {
        attempt(results_.layers[layer].trials[number], [&] { visit(layer, number, estimates[layer][number]); });
      }
    }
  };
  const Formula formula = rule_of(metric).formula;
  const bool is_divergence = formula == Formula::divergence || formula == Formula::kl_divergence;
  bool by_margin = rule_of(metric).by_top_class();

  for (std::size_t index = 0; index < data.size(); ++index) {
    const Batch batch = judge.batch(index);
    std::optional<GradientTrace> trace(std::in_place, model_, index_, batch.inputs);
    const Tensors outputs = trace->outputs();
    const ReferenceBatch reference = judge.reference(batch, outputs);
    const std::vector<ScorePart>& parts = reference.rubric().parts;
    if (std::any_of(parts.begin(), parts.end(), [](const ScorePart& part) { return part.holds_labels(); })) {
      trace.reset();
      return measure_instead("an output of integers");
    }
    const auto is_traced = [&](std::size_t part) {
      return is_divergence || parts[part].role != ScorePart::Role::score;
    };
    const Tensors views = reference.views(outputs);
    by_margin = by_margin && parts.size() == 2;
    add_uncalibrated_layers();
    std::vector<bool> called(estimates.size());
    for (std::size_t part = 0; part < parts.size(); ++part) {
      if (!is_traced(part)) continue;
      if (!trace) trace.emplace(model_, index_, batch.inputs);
      trace->differentiate(parts[part], reference.scorer(part), by_margin, 2 * index);
      drain();
      by_margin = by_margin && trace->margin.defined();
      for (std::size_t layer = 0; layer < estimates.size(); ++layer) {
        if (trace->calls[layer].empty()) continue;
        called[layer] = true;
        measure_snr(trace->calls[layer].front().sample);
      }
      for_each_trial([&](std::size_t layer, std::size_t number, TrialEstimate& own) {
        const ProjectedErrors errors = projected_errors(trace->calls[layer], forms_[layer][number]);
        const double error = trace->divergence_sum(errors);
        own.divergences.resize(parts.size());
        own.divergences[part] += error;
        if (error == 0 && called[layer] && forms_[layer][number] != nullptr) return;
        own.has_gradient = true;
        if (by_margin) own.moved.add_views(reference, Tensors(2, trace->moved_along_margin(views[0], errors)));
      });
      trace.reset();
    }
    // No gradient passes a detach(), an assign() or a read, but the error does.
    for_each_trial([&](std::size_t layer, std::size_t number, TrialEstimate& own) {
      if (std::exchange(own.has_gradient, false)) return;
      const Tensors changed =
          reference.views(run_whole_with(model_, index_, layer, forms_[layer][number], batch.inputs));
      for (std::size_t part = 0; part < parts.size(); ++part) {
        if (!is_traced(part)) continue;
        const std::vector<double> sums = reference.scorer(part).scores(changed[part]).sums;
        own.divergences[part] = std::accumulate(sums.begin(), sums.end(), own.divergences[part]);
      }
      if (by_margin) own.moved.add_views(reference, changed);
    });
    unchanged.add_unchanged(reference);
    if (!is_divergence) exchange.add(reference, views, 2 * index + 1);
    progress_.report("estimating", index + 1, data.size());
  }

  const Measurement baseline = unchanged.measurement();
  // Only a whole pass tells which samples are loud.
  if (sample_levels.empty() && !baseline.sample_levels.empty())
    return estimate_at(data, metric, baseline.sample_levels);
  finish(baseline);
  if (!is_divergence) exchange.finish();
  for_each_trial([&](std::size_t layer, std::size_t number, TrialEstimate& own) {
    Trial& trial = results_.layers[layer].trials[number];
    const Measurement expected = unchanged.measurement_with(own.divergences);
    trial.divergence = expected.divergence;
    trial.other_outputs = expected.other_outputs;
    trial.drop = is_divergence ? expected.divergence
                 : by_margin   ? own.moved.measurement().comparison.drop
                               : exchange.drop_at(expected.divergence);
    if (!expected.is_finite()) mark_failed(trial, "the layer's output or its gradient is NaN or infinite");
  });
}

}  // namespace torshq::detail
