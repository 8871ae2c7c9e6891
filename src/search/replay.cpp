#include "search/replay.hpp"

#include <algorithm>

#include "ops/shape/views.hpp"

namespace torshq::detail {

LayerSample::LayerSample(const LayerIndex& index, std::size_t layer, std::shared_ptr<const Op> op, Tensors inputs)
    : geometry_(&index[layer].geometry), layer_(layer), op_(std::move(op)), inputs_(std::move(inputs)) {}

Tensor LayerSample::run(const FormPointer& form) const {
  if (form == nullptr) return apply_one(*op_, inputs_);
  return run_layer(form, {layer_, *op_, inputs_, inputs_[geometry_->input_position()],
                          inputs_[geometry_->weight_position()], inputs_.size() > 2 ? inputs_[2] : Tensor()});
}

LayerSample LayerSample::first_samples(std::int64_t results) const {
  LayerSample sample = *this;
  Tensor& x = sample.inputs_[geometry_->input_position()];
  const bool starts_with_samples =
      geometry_->kind != LayerKind::matmul_left && !(geometry_->is_matmul() && geometry_->groups() > 1);
  if (!starts_with_samples || x.rank() < 2 || x.numel() == 0) return sample;
  const std::int64_t results_per_sample = std::max<std::int64_t>(1, run(nullptr).numel() / x.size(0));
  x = slice(x, 0, 0, std::max<std::int64_t>(1, results / results_per_sample));
  return sample;
}

BatchReplay::BatchReplay(Module& model, LayerIndex& index, const Tensors& inputs)
    : model_(model), index_(index), inputs_(inputs) {
  {
    // A forward that reads a result may branch on it, or make constants of it, which a replay would get wrong.
    const ModeScope deferred(Mode::deferred);
    const std::int64_t launches = launch_stats().epoch;
    capture_ = capture([&](const Tensors& given) { return Tensors{model(given)}; }, inputs);
    replayable_ = launch_stats().epoch == launches;
  }
  if (capture_.outputs[0] == Capture::kAbsent) fail("sensitivity: the model's first output is undefined");
  find_tails();

  values_ = capture_.start(inputs);
  for (std::size_t call = 0; call < capture_.calls.size(); ++call) capture_.run(call, values_);
  const std::vector<bool> kept = tail_inputs();
  for (std::size_t number = 0; number < values_.size(); ++number) {
    if (!kept[number]) values_[number] = {};
  }
  drain();
}

void BatchReplay::find_tails() {
  const std::vector<std::size_t> layer_of_call = index_.discover(capture_);
  tails_.resize(index_.size());
  for (std::size_t layer = 0; layer < tails_.size(); ++layer) {
    std::vector<bool> marked(layer_of_call.size());
    for (std::size_t call = 0; call < marked.size(); ++call) marked[call] = layer_of_call[call] == layer;
    tails_[layer].layer_calls = static_cast<std::size_t>(std::count(marked.begin(), marked.end(), true));
    marked = capture_.downstream(std::move(marked));
    for (std::size_t call = 0; call < marked.size(); ++call) {
      if (marked[call]) tails_[layer].calls.push_back(call);
    }
  }
}

std::vector<bool> BatchReplay::tail_inputs() const {
  std::vector<bool> needed(capture_.tensors.size());
  needed[capture_.outputs[0]] = true;
  for (const Tail& tail : tails_) {
    std::vector<bool> produced(needed.size());
    for (const std::size_t call : tail.calls) {
      for (const std::size_t input : capture_.calls[call].inputs) {
        if (input != Capture::kAbsent && !produced[input]) needed[input] = true;
      }
      for (const std::size_t result : capture_.calls[call].results) produced[result] = true;
    }
  }
  return needed;
}

LayerSample BatchReplay::first_call(std::size_t layer) const {
  const Capture::Call& call = capture_.calls[tails_[layer].calls.front()];
  Tensors inputs;
  for (const std::size_t input : call.inputs) inputs.push_back(input == Capture::kAbsent ? Tensor() : values_[input]);
  return {index_, layer, call.op, std::move(inputs)};
}

Tensor BatchReplay::output_with(std::size_t layer, const FormPointer& form) const {
  if (form == nullptr || calls_of(layer) == 0) return output();
  const auto replace = [&](const LayerCall& call) { return call.layer == layer ? run_layer(form, call) : Tensor(); };
  const LayerScope scope(index_, replace, LayerScope::Discovery::off);
  if (!replayable_) return model_(inputs_);
  Tensors values = values_;
  for (const std::size_t call : tails_[layer].calls) capture_.run(call, values);
  return values[capture_.outputs[0]];
}

}  // namespace torshq::detail
