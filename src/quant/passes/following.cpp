// The repair that follows the error through the network. Every batch goes through the float model and the quantized one
// side by side, and all stop at the next layer. That layer is fitted by least squares to give the float outputs from
// the quantized model's inputs, and is then rounded with compensation. Only the values that are live there are held.
#include <algorithm>
#include <cstring>

#include "base/bytes.hpp"
#include "base/host.hpp"
#include "graph/capture.hpp"
#include "graph/node_call.hpp"
#include "ops/layers/products.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/pointwise_ops.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "quant/model_state.hpp"
#include "quant/passes/repairs.hpp"
#include "train/feed.hpp"

namespace torshq::detail {
namespace {

// What a layer meets in the quantized model, and what its float weights then miss of the float outputs.
struct FollowedVectors {
  Tensor inputs, misses;  // [groups, vectors, depth] and [groups, vectors, rows of a group]
};

// A few vectors, as a language model's first token, can be a thousand times as loud as the rest, and would be all that
// is fitted. This gives each a factor that brings it within a few times the typical norm.
Tensor quieting_factors(const Tensor& vectors) {
  constexpr double kLoudest = 8;
  const Tensor norms = norm(vectors, {0, 2}, true), counts = (norms > 0).to(DType::f32);
  const Tensor most = exp(sum(log(norms + (1 - counts))) / clamp_min(sum(counts), 1)) * kLoudest;
  return where(norms > most, most / norms, 1);
}

// The sums that least squares needs.
class FollowedMoments {
 public:
  void add(const FollowedVectors& vectors) {
    const Tensor& x = vectors.inputs;
    Tensors terms = {matmul(transpose(x, 1, 2), vectors.misses), mean(x, 1) * x.size(1)};
    for (const Tensor& panel : gram_panels(x)) terms.push_back(panel);
    for (std::size_t at = 0; at < sums_.size(); ++at) terms[at] = terms[at] + sums_[at];
    sums_ = std::move(terms);
    for (Tensor& part : sums_) part = lasting(part);
    count_ += x.size(1);
  }
  bool empty() const { return count_ == 0; }

  // About 0 and not about the mean, since a layer may have no bias.
  std::vector<InputFactor> factors() const {
    return input_factors_from({sums_.begin() + 2, sums_.end()}, zeros_like(sums_[1]), sums_[1] / count_, count_);
  }

  // [groups, depth, rows of a group]: the change of the weights that explains most of the misses.
  Tensor correction(const std::vector<InputFactor>& inputs) const {
    std::vector<float> solved = sums_[0].to_vector();
    const std::size_t each = solved.size() / inputs.size();
    for (std::size_t group = 0; group < inputs.size(); ++group)
      inputs[group].solve(&solved[group * each], static_cast<std::size_t>(sums_[0].size(2)));
    return tensor(solved, sums_[0].shape(), sums_[0].device());
  }

 private:
  Tensors sums_;  // of inputs times misses, of the inputs, and then the panels of their Gram matrix
  std::int64_t count_ = 0;
};

// One batch, on its way through both models.
class FollowedBatch {
 public:
  FollowedBatch(QuantizedLayers& layers, Graph graph, const Tensors& inputs, Tensor mask)
      : layers_(&layers), graph_(std::move(graph)), mask_(std::move(mask)) {
    layer_of_node_ = layers.index.discover(graph_);
    readers_.resize(graph_.constants.size());
    for (std::size_t number = 0; number < graph_.nodes.size(); ++number) {
      for (const Slot slot : graph_.nodes[number].inputs) readers_[slot].push_back(number);
    }
    place_.exact.resize(graph_.constants.size());
    for (std::size_t input = 0; input < inputs.size(); ++input)
      place_.exact[graph_.input_slots[input]].tensor = inputs[input];
    place_.rounded = place_.exact;
  }

  // Stops before the layer's first call. Its other calls are reached by a copy, in which it and those after it are
  // float.
  std::vector<FollowedVectors> vectors_of(std::size_t layer, const Tensor& matrix, std::size_t turn,
                                          std::size_t batches) {
    std::vector<FollowedVectors> found;
    std::optional<Place> ahead;
    for (std::size_t number = place_.node; number < layer_of_node_.size(); ++number) {
      if (layer_of_node_[number] != layer) continue;
      if (!found.empty() && !ahead) ahead = place_;
      Place& place = ahead ? *ahead : place_;
      advance(place, number, layer);
      found.push_back(vectors_at(place, matrix, turn, batches));
    }
    return found;
  }

 private:
  struct Place {
    std::size_t node = 0;
    std::vector<GraphValue> exact, rounded;
  };

  Tensor value_in(const std::vector<GraphValue>& values, Slot slot) const {
    return tensor_on(graph_.device, values[slot].present() ? values[slot] : graph_.constants[slot]);
  }

  // The work is only queued, so what no later layer reads is never done.
  void advance(Place& place, std::size_t end, std::size_t first_float) {
    for (; place.node < end; ++place.node) {
      const Node& node = graph_.nodes[place.node];
      const std::size_t layer = layer_of_node_[place.node];
      NodeCall(graph_, node, place.exact, graph_.device).run();
      const bool differs = std::any_of(node.inputs.begin(), node.inputs.end(), [&](Slot slot) {
        return !place.rounded[slot].tensor.is_same(place.exact[slot].tensor);
      });
      if (layer < first_float && !layers_->slot(layer).settings.precision.is_float()) {
        Tensors inputs;
        for (const Slot slot : node.inputs) inputs.push_back(value_in(place.rounded, slot));
        const LayerFlow& flow = layers_->index[layer].flow;
        const auto form = std::make_shared<IntegerForm>(*own_part_of(layers_->form(layer), flow));
        if (flow.norm_bias.defined()) form->result = {};  // here the norm still adds its bias
        place.rounded[node.outputs[0]] = {run_layer(form, *node.op, inputs)};
      } else if (differs) {
        NodeCall(graph_, node, place.rounded, graph_.device).run();
      } else {
        for (const Slot slot : node.outputs) place.rounded[slot] = place.exact[slot];
      }
      for (const std::vector<Slot>* slots : {&node.inputs, &node.outputs}) {
        for (const Slot slot : *slots) {
          if (readers_[slot].empty() || readers_[slot].back() == place.node)
            place.exact[slot] = place.rounded[slot] = {};
        }
      }
    }
  }

  // The value that the result is added to, perhaps after a bias, if that is all that becomes of it.
  Slot residual_of(const Place& place) const {
    for (Slot result = graph_.nodes[place.node].outputs[0]; readers_[result].size() == 1;) {
      const Node& reader = graph_.nodes[readers_[result][0]];
      if (std::strcmp(reader.op->name(), "add") != 0) break;
      const Slot other = reader.input(reader.input(0) == result ? 1 : 0);
      if (!graph_.constants[other].present()) return place.exact[other].tensor.defined() ? other : kNoSlot;
      result = reader.outputs[0];
    }
    return kNoSlot;
  }

  FollowedVectors vectors_at(const Place& place, const Tensor& matrix, std::size_t turn, std::size_t batches) const {
    const Node& node = graph_.nodes[place.node];
    const LayerGeometry geometry = layers_->index[layer_of_node_[place.node]].geometry.with_window_of(*node.op);
    const Slot slot = node.inputs[geometry.input_position()];
    const Tensor x = value_in(place.rounded, slot).to(DType::f32);
    if (x.numel() == 0) return {};
    const Tensor real = mask_.defined() ? mask_over(geometry, x.shape(), mask_) : Tensor();
    const auto vectors = [&](const LayerGeometry& of, const Tensor& values) {
      return transpose(layer_vectors(of, values, real, static_cast<std::int64_t>(turn), batches), 0, 1);
    };
    const Tensor inputs = vectors(geometry, x);
    if (inputs.size(1) == 0) return {};
    Tensor misses = matmul(vectors(geometry, value_in(place.exact, slot) - x),
                           transpose(unflatten(matrix, 0, {geometry.groups(), -1}), 1, 2));
    // The sum is what later layers see, so the layer also makes up for what the other term has lost.
    const bool gives_rows = geometry.groups() == 1 && !geometry.slides() && geometry.kind != LayerKind::matmul_left;
    if (const Slot residual = gives_rows ? residual_of(place) : kNoSlot; residual != kNoSlot) {
      const Tensor lost = place.exact[residual].tensor - place.rounded[residual].tensor;
      if (!lost.shape().empty() && lost.shape() == geometry.result_shape(x.shape(), {}) && lost.rank() == x.rank())
        misses = misses + vectors({LayerKind::linear, {1, geometry.rows()}}, lost);
    }
    const Tensor factors = minimum(quieting_factors(inputs), quieting_factors(misses));
    return {inputs * factors, misses * factors};
  }

  QuantizedLayers* layers_;
  Graph graph_;
  Tensor mask_;
  std::vector<std::size_t> layer_of_node_;
  std::vector<std::vector<std::size_t>> readers_;  // by slot: the numbers of nodes, in order
  Place place_;
};

// A least-squares fit also fits noise. This is the share of it that does best on vectors that it has not seen.
double share_that_helps(const Tensor& correction, const std::vector<FollowedVectors>& held_out) {
  double explained = 0, moved = 0;
  for (const FollowedVectors& vectors : held_out) {
    const Tensor change = matmul(vectors.inputs, correction);
    explained += sum(change * vectors.misses).item<double>();
    moved += sum(square(change)).item<double>();
  }
  return explained > 0 && moved > 0 ? std::min(explained / moved, 1.0) : 0;
}

// False if no batch reaches the layer.
bool follow_layer(QuantizedLayers& layers, std::size_t layer, std::vector<FollowedBatch>& batches) {
  constexpr std::int64_t kHeldShare = 8;
  const Tensor matrix = lasting(layers.index[layer].matrix());
  const auto count = static_cast<std::int64_t>(batches.size());
  FollowedMoments moments;
  std::vector<FollowedVectors> held_out;
  for (std::size_t batch = 0; batch < batches.size(); ++batch) {
    for (const FollowedVectors& all : batches[batch].vectors_of(layer, matrix, batch, batches.size())) {
      if (!all.inputs.defined()) continue;
      // Neighbours are alike, so whole batches are held out where there are enough.
      const std::int64_t size = all.inputs.size(1);
      const bool is_late = static_cast<std::int64_t>(batch) >= count - count / kHeldShare;
      const std::int64_t kept = count < kHeldShare && size >= kHeldShare ? size - size / kHeldShare
                                : is_late                                ? 0
                                                                         : size;
      if (kept > 0) moments.add({slice(all.inputs, 1, 0, kept), slice(all.misses, 1, 0, kept)});
      if (kept < size) held_out.push_back({lasting(slice(all.inputs, 1, kept)), lasting(slice(all.misses, 1, kept))});
    }
  }
  const auto finite_factors = [&] {
    std::vector<InputFactor> inputs = moments.factors();
    require_finite_inputs(layers.index[layer], inputs);
    return inputs;
  };
  const double share =
      moments.empty() || held_out.empty() ? 0 : share_that_helps(moments.correction(finite_factors()), held_out);
  for (const FollowedVectors& vectors : std::exchange(held_out, {})) moments.add(vectors);
  if (moments.empty()) return false;
  const std::vector<InputFactor> inputs = finite_factors();
  const Tensor target =
      share > 0 ? matrix + reshape(transpose(moments.correction(inputs), 1, 2), matrix.shape()) * share : matrix;
  layers.quantizer(layer).round_towards(target, inputs);
  return true;
}

// An embedding has run on these codes already.
bool shares_codes(QuantizedLayers& layers, std::size_t layer) {
  const std::vector<std::size_t> tied = tied_layers(layers.index, layer);
  return std::any_of(tied.begin(), tied.end(), [&](std::size_t other) {
    return other != layer && layers.slot(other).state.weight == layers.slot(layer).state.weight;
  });
}

}  // namespace

void follow_error(Module& model, QuantizedLayers& layers, const Dataset& data) {
  const AsideScope aside;
  const TrainingOverride in_eval(false);
  std::vector<FollowedBatch> batches;
  Feed feed(model, data);
  for (std::size_t number = 0; number < data.size(); ++number) {
    const Batch batch = feed.batch(number);
    const auto forward = [&](const Tensors& inputs) {
      Tensors outputs = model.call(inputs);
      feed.carry(outputs);
      return outputs;
    };
    batches.emplace_back(layers, capture(forward, batch.inputs), batch.inputs, feed.real_positions(batch));
  }
  std::vector<std::string> passed;
  for (std::size_t layer = 0; layer < layers.index.size(); ++layer) {
    const LayerSlot& slot = layers.slot(layer);
    if (!slot.settings.repairs.following || !slot.calibrated || shares_codes(layers, layer)) continue;
    if (!follow_layer(layers, layer, batches)) passed.push_back(layers.index[layer].name);
  }
  if (!passed.empty())
    warn("calibrate: no data reached these layers in their turn, so they do not follow the error: " +
         quoted_list(passed));
}

}  // namespace torshq::detail
