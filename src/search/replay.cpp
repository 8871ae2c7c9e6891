#include "search/replay.hpp"

#include <algorithm>

#include "graph/node_call.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {

LayerSample::LayerSample(const LayerIndex& index, std::size_t layer, std::shared_ptr<const Op> op, Tensors inputs)
    : geometry_(&index[layer].geometry),
      layer_(layer),
      op_(std::move(op)),
      inputs_(std::move(inputs)),
      flow_(index[layer].flow) {
  if (flow_.norm_bias.defined()) inputs_ = {inputs_[0], inputs_[1], flow_.norm_bias};
}

Tensor LayerSample::run(const FormPointer& form) const {
  if (form == nullptr) return apply_one(*op_, inputs_);
  const FormPointer own = own_part_of(form, flow_);
  Tensor y = run_layer(own, *op_, inputs_);
  // The activation is not at hand. Where it lets values through, rounding before it on the same steps is as harmful.
  return own == form ? y : round(y / form->result.scale) * form->result.scale;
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

Tensors run_whole_with(Module& model, LayerIndex& index, std::size_t layer, const FormPointer& form,
                       const Tensors& inputs) {
  const auto replace = [&](const LayerCall& call) {
    drain();
    return call.layer == layer && form != nullptr ? run_layer(form, call) : Tensor();
  };
  const ExactScope exact(form != nullptr);
  const LayerScope scope(index, replace, LayerScope::Discovery::off);
  Tensors outputs = model.call(inputs);
  drain();
  return outputs;
}

BatchReplay::BatchReplay(Module& model, LayerIndex& index, const Tensors& inputs)
    : model_(model), index_(index), inputs_(inputs) {
  {
    // A forward that reads a result may branch on it, or make constants of it, which a replay would get wrong.
    const ModeScope deferred(Mode::deferred);
    const std::int64_t launches = launch_stats().epoch;
    graph_ = capture([&](const Tensors& given) { return model.call(given); }, inputs);
    replayable_ = launch_stats().epoch == launches;
  }
  find_tails();
  values_ = graph_.constants;
  for (std::size_t input = 0; input < inputs.size(); ++input) values_[graph_.input_slots[input]].tensor = inputs[input];
  {
    std::vector<GraphValue> floats = values_;
    run_nodes(graph_, graph_.nodes, floats, graph_.device);
    outputs_ = outputs_among(floats);
  }
  const ExactScope exact;  // as in the quantized model that a trial stands for, and unlike the float one
  run_nodes(graph_, graph_.nodes, values_, graph_.device);
  const std::vector<bool> kept = tail_inputs();
  for (Slot slot = 0; slot < values_.size(); ++slot) {
    if (!kept[slot]) values_[slot] = {};
  }
  drain();
}

Tensors BatchReplay::outputs_among(const std::vector<GraphValue>& values) const {
  Tensors outputs;
  for (const Slot slot : graph_.output_slots) outputs.push_back(values[slot].tensor);
  return outputs;
}

void BatchReplay::find_tails() {
  layer_of_node_ = index_.discover(graph_);
  last_reader_.resize(graph_.constants.size());
  for (std::size_t number = 0; number < graph_.nodes.size(); ++number) {
    for (const Slot slot : graph_.nodes[number].inputs) last_reader_[slot] = number;
  }
  for (const Slot slot : graph_.output_slots) last_reader_[slot] = graph_.nodes.size();
  tails_.resize(index_.size());
  for (std::size_t layer = 0; layer < tails_.size(); ++layer) {
    std::vector<bool> changed(graph_.constants.size());
    for (std::size_t number = 0; number < graph_.nodes.size(); ++number) {
      const Node& node = graph_.nodes[number];
      const bool is_own = layer_of_node_[number] == layer;
      if (!is_own && std::none_of(node.inputs.begin(), node.inputs.end(), [&](Slot slot) { return changed[slot]; }))
        continue;
      for (const Slot slot : node.outputs) changed[slot] = true;
      tails_[layer].nodes.push_back(number);
      tails_[layer].layer_calls += is_own ? 1 : 0;
    }
  }
}

std::vector<bool> BatchReplay::tail_inputs() const {
  std::vector<bool> needed(graph_.constants.size());
  for (const Slot slot : graph_.output_slots) needed[slot] = true;
  for (const Tail& tail : tails_) {
    std::vector<bool> produced(needed.size());
    for (const std::size_t number : tail.nodes) {
      for (const Slot slot : graph_.nodes[number].inputs) needed[slot] = needed[slot] || !produced[slot];
      for (const Slot slot : graph_.nodes[number].outputs) produced[slot] = true;
    }
  }
  return needed;
}

LayerSample BatchReplay::first_call(std::size_t layer) const {
  const Node& node = graph_.nodes[tails_[layer].nodes.front()];
  Tensors inputs;
  for (const Slot slot : node.inputs) inputs.push_back(values_[slot].tensor);
  return {index_, layer, node.op, std::move(inputs)};
}

Tensors BatchReplay::outputs_with(std::size_t layer, const FormPointer& form) const {
  if (form == nullptr) return outputs();
  // The recorded nodes know nothing of what a layer takes over from its neighbours, or leaves to them.
  const LayerFlow& flow = index_[layer].flow;
  if (!replayable_ || flow.norm_bias.defined() || flow.rounds_activation || flow.shares_input)
    return run_whole_with(model_, index_, layer, form, inputs_);
  if (calls_of(layer) == 0) return outputs_among(values_);
  const ExactScope exact;
  std::vector<GraphValue> values = values_;
  std::size_t calls = 0;
  for (const std::size_t number : tails_[layer].nodes) {
    if (layer_of_node_[number] < tails_.size()) drain();
    std::optional<Node> quantized;
    if (layer_of_node_[number] == layer) {
      Node& node = quantized.emplace(graph_.nodes[number]);
      node.layers = {index_[layer].use_of(form, use_name(node.label.empty() ? nullptr : &node, calls++))};
    }
    NodeCall(graph_, quantized ? *quantized : graph_.nodes[number], values, graph_.device).run();
    for (const Slot slot : graph_.nodes[number].inputs) {
      if (last_reader_[slot] == number) values[slot] = {};
    }
  }
  drain();
  return outputs_among(values);
}

}  // namespace torshq::detail
