#include "search/layer_errors.hpp"

#include <algorithm>
#include <map>

#include "autograd/tape.hpp"
#include "base/out_of_memory.hpp"
#include "base/random.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "search/sample_cutter.hpp"

namespace torshq::detail {
namespace {

Tensor finite_f32(const Tensor& x) { return where(isfinite(x), x.to(DType::f32), 0); }

const FormPointer& form_in_use(const FormPointer& form, const std::string& use) {
  const auto own = form->uses.find(use);
  return own != form->uses.end() ? own->second : form;
}

}  // namespace

void InputNoise::add(const FormPointer& layer, const std::string& use, const Tensor& x) {
  const IntegerForm& form = *form_in_use(layer, use);
  if (form.input.mode != InputQuantization::Mode::fixed || x.numel() == 0) return;
  Tensor input = x.to(DType::f32);
  if (form.input_factors.defined()) input = input * reshape(form.input_factors, form.geometry.over_input(x.rank()));
  const Tensor squares = sum(square(finite_f32(rounded_input(form.geometry, form.input, input) - input)));
  squares_ = squares_.defined() ? squares_ + squares : squares;
  count_ += static_cast<double>(x.numel());
}

LayerErrors::LayerErrors(Module& model, LayerIndex& index, const Dataset& data, const Rubric& rubric,
                         std::int64_t samples, ProgressReporter& progress)
    : model_(model), index_(index), feed_(model, data), rule_(rubric.rule) {
  constexpr std::size_t kMostBytes = 1 << 30, kBytesAtOnce = 1 << 27;
  // The same directions every time, and none from the caller's stream.
  const RandomState callers = random_state();
  const AtExit restore([&] { set_random_state(callers); });
  set_random_state({0x5E751717E, 0});

  for (const ScorePart& part : rubric.parts) {
    if (!part.holds_labels()) parts_.push_back(part);
  }
  const SampleCutter cutter(model, data);
  const std::vector<Batch> picked = pick_samples(data, samples);
  std::size_t bytes = 0;
  for (std::size_t number = 0; number < picked.size(); ++number) {
    progress.report("probing", number, picked.size());
    const std::int64_t end = feed_.samples(picked[number]);
    for (std::int64_t first = 0; first < end && bytes < kMostBytes;) {
      const auto fitting = static_cast<std::int64_t>(kBytesAtOnce / (bytes + 1) + 1) * samples_;
      const std::int64_t count = cutter.can_cut() ? std::clamp<std::int64_t>(fitting - samples_, 1, end - first) : end;
      bytes += traces_.emplace_back(trace(cutter.cut(picked[number], first, count))).bytes;
      first += count;
      samples_ += count;
    }
  }
  progress.report("probing", picked.size(), picked.size());
}

std::vector<Batch> LayerErrors::pick_samples(const Dataset& data, std::int64_t samples) {
  constexpr std::int64_t kSpread = 8, kMostBatches = 64;
  const SampleCutter cutter(model_, data);
  const auto size = static_cast<std::int64_t>(data.size());
  const std::int64_t filled = (samples - 1) / std::max<std::int64_t>(cutter.batch_samples(), 1) + 1;
  const std::int64_t batches =
      std::min({std::max(filled, cutter.can_cut() ? std::min(samples, kSpread) : 1), kMostBatches, size});
  std::vector<Batch> picked;
  double total = 0;
  for (std::int64_t at = 0; at < size && static_cast<std::int64_t>(picked.size()) < batches; ++at) {
    const bool is_picked = at == (2 * static_cast<std::int64_t>(picked.size()) + 1) * (size - 1) / (2 * batches) ||
                           size - at <= batches - static_cast<std::int64_t>(picked.size()) || batches == size;
    if (!is_picked && !feed_.carries_state()) continue;
    Batch batch = feed_.batch(static_cast<std::size_t>(at));
    if (cutter.can_cut()) batch = cutter.cut(batch, 0, std::min(feed_.samples(batch), (samples - 1) / batches + 1));
    const Tensors outputs = model_.call(batch.inputs);
    feed_.carry(outputs);
    drain();
    if (!is_picked) continue;
    for (std::size_t output = 0; picked.empty() && output < outputs.size(); ++output) {
      if (!feed_.is_state_output(output) || !is_floating(outputs[output].dtype())) continue;
      const OutputSurvey state{output, "state", nullptr, 0, outputs[output], outputs[output]};
      parts_.push_back({OutputReading(state), Formula::divergence, ScorePart::Role::other});
    }
    energies_.resize(parts_.size());
    for (std::size_t part = 0; part < parts_.size(); ++part) {
      const PartScorer scorer = scorer_of(parts_[part], batch, outputs);
      for (const double energy : scorer.scores(scorer.float_view()).weights) energies_[part] += energy;
    }
    total += static_cast<double>(feed_.samples(batch));
    picked.push_back(std::move(batch));
  }
  for (double& energy : energies_) energy /= total;
  return picked;
}

PartScorer LayerErrors::scorer_of(const ScorePart& part, const Batch& batch, const Tensors& outputs) const {
  return {
      rule_, part, batch, feed_.real_positions(batch), feed_.samples(batch), outputs[part.reading.position].detach()};
}

Tensor LayerErrors::along_random_direction(const Batch& batch, const Tensors& outputs) const {
  Tensor total;
  for (std::size_t part = 0; part < parts_.size(); ++part) {
    const PartScorer scorer = scorer_of(parts_[part], batch, outputs);
    const Tensor view = parts_[part].reading.view(outputs[parts_[part].reading.position]);
    if (!(energies_[part] > 0) || view.numel() == 0) continue;
    Tensor direction = sign(randn(view.shape(), view.device())) / std::sqrt(energies_[part]);
    if (scorer.gain().defined()) direction = direction * sqrt(scorer.gain());
    const Tensor term = sum(where(scorer.counted(), view, 0) * direction);
    total = total.defined() ? total + term : term;
  }
  return total;
}

LayerErrors::Trace LayerErrors::trace(const Batch& batch) const {
  Trace traced{std::vector<std::vector<Call>>(index_.size())};
  {
    Tape tape;
    std::vector<Call> calls;
    Tensors results;
    const auto watch = [&](const LayerCall& call) {
      LayerSample sample(index_, call.layer, call.op.clone(), Tensors(call.inputs.begin(), call.inputs.end()));
      Tensor result = sample.run(nullptr);
      if (result.numel() == 0) return result;
      tape.watch(result);
      calls.push_back({std::move(sample), call.use(), call.x, {}, {}});
      return results.emplace_back(result);
    };
    Tensors outputs;
    {
      const LayerScope scope(index_, watch, LayerScope::Discovery::off);
      outputs = model_.call(batch.inputs);
    }
    const Tensor along = along_random_direction(batch, outputs);
    // Where no gradient can be had, divergence() falls back on each layer's own error.
    Tensors gradients;
    if (along.defined() && !results.empty()) failure_of([&] { gradients = tape.gradients(along, results); });
    tape.stop();
    for (std::size_t number = 0; number < calls.size(); ++number) {
      Call& call = calls[number];
      const std::size_t layer = call.sample.layer();
      call.gradient = finite_f32(gradients.empty() ? zeros_like(results[number]) : gradients[number]);
      call.exact = projected(layer, results[number], call.gradient);
      traced.bytes += stored_bytes(call.x) + stored_bytes(call.gradient);
      traced.calls[layer].push_back(std::move(call));
    }
  }
  drain();
  return traced;
}

Tensor LayerErrors::projected(std::size_t layer, const Tensor& result, const Tensor& gradient) const {
  const LayerGeometry& geometry = index_[layer].geometry;
  const Tensor terms = finite_f32(result) * gradient;
  if (terms.rank() < 2) return reshape(sum(terms), {1, 1});
  const Tensor rows = sum(terms, geometry.slides() ? 1 : geometry.kind == LayerKind::matmul_left ? -2 : -1);
  return reshape(rows, {rows.size(0), -1});
}

// The square of a sample's sum is right on average, but one draw, which may be near 0 by chance. The sum of its rows'
// squares is many draws, but misses an error that the rows have in common. So it takes the mean of the two.
double LayerErrors::divergence(std::size_t layer, const FormPointer& form) const {
  if (form == nullptr) return 0;
  double total = 0;
  for (const Trace& traced : traces_) {
    std::map<std::int64_t, Tensor> by_sample;  // for each extent of the first axis; repeated calls add up
    Tensor squares;
    for (const Call& call : traced.calls[layer]) {
      const Tensor rows = projected(layer, call.sample.run(form_in_use(form, call.use)), call.gradient) - call.exact;
      Tensor& sums = by_sample[rows.size(0)];
      sums = sums.defined() ? sums + sum(rows, 1) : sum(rows, 1);
      squares = squares.defined() ? squares + sum(square(rows)) : sum(square(rows));
    }
    for (const auto& entry : by_sample) squares = squares + sum(square(entry.second));
    if (squares.defined()) total += squares.item<double>() / 2;
  }
  return total > 0 ? total / static_cast<double>(samples_) : local_divergence(layer, form);
}

double LayerErrors::local_divergence(std::size_t layer, const FormPointer& form) const {
  double noise = 0, energy = 0;
  for (const Trace& traced : traces_) {
    for (const Call& call : traced.calls[layer]) {
      const Tensor exact = finite_f32(call.sample.run(nullptr));
      noise += sum(square(finite_f32(call.sample.run(form_in_use(form, call.use))) - exact)).item<double>();
      energy += sum(square(exact)).item<double>();
    }
  }
  return energy > 0 ? noise / energy : 0;
}

double LayerErrors::input_noise(std::size_t layer, const FormPointer& form) const {
  InputNoise noise;
  for (const Trace& traced : traces_) {
    for (const Call& call : traced.calls[layer]) noise.add(form, call.use, call.x);
  }
  return noise.mean();
}

}  // namespace torshq::detail
