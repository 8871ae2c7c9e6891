// Cross-layer equalization: between two layers joined only by ops that commute with a positive factor on each channel,
// that factor can be moved from one to the other.
#include <algorithm>
#include <optional>

#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/views.hpp"
#include "quant/model_state.hpp"
#include "quant/passes/dataflow.hpp"
#include "quant/passes/repairs.hpp"
#include "quant/targets/byte_flow.hpp"
#include "train/feed.hpp"

namespace torshq::detail {
namespace {

struct EqualizedPair {
  const Layer *first = nullptr, *second = nullptr;
  // What makes the channels: the first layer's rows and bias, or the weight and bias of a batch norm after it.
  Tensor norm_weight, bias;
};

class PairFinder {
 public:
  PairFinder(const Dataflow& flow, const LayerIndex& index, const Recipe& recipe)
      : flow_(flow), graph_(flow.graph), index_(index), recipe_(recipe) {}

  std::optional<EqualizedPair> pair_from(std::size_t start) const {
    EqualizedPair pair{rescalable_layer(start), nullptr, {}, flow_.sole_parameter(start, 2)};
    if (pair.first == nullptr) return std::nullopt;
    bool movable = pair.bias.defined() || graph_.nodes[start].inputs[2] == kNoSlot;
    const std::int64_t channels = pair.first->geometry.rows();
    std::size_t tensor = graph_.nodes[start].outputs[0];
    // Channels lie on axis 1, each perhaps over several neighbouring places, unless they are a linear layer's last.
    const bool on_second_axis =
        pair.first->geometry.kind == LayerKind::convolution || flow_.shape_of(tensor).rank() == 2;
    for (std::size_t call = flow_.sole_reader(tensor); call != Dataflow::kNoReader; call = flow_.sole_reader(tensor)) {
      const Node& step = graph_.nodes[call];
      if (step.inputs[0] != tensor) break;
      if (flow_.layer_of[call] != LayerIndex::kNone) {
        pair.second = rescalable_layer(call);
        if (pair.second == nullptr || !movable) break;
        const bool reads_second_axis =
            pair.second->geometry.kind == LayerKind::convolution || flow_.shape_of(tensor).rank() == 2;
        if (reads_second_axis == on_second_axis) return pair;
        break;
      }
      if (is_named(*step.op, {"batch_norm"}) && on_second_axis && flow_.shape_of(tensor)[1] == channels) {
        pair.norm_weight = flow_.sole_parameter(call, 1);
        pair.bias = flow_.sole_parameter(call, 2);
        movable = pair.norm_weight.defined() && pair.bias.defined();
      } else if (!keeps_channels(step, on_second_axis, channels)) {
        break;
      }
      tensor = step.outputs[0];
    }
    return std::nullopt;
  }

 private:
  const Layer* rescalable_layer(std::size_t call) const {
    if (flow_.layer_of[call] == LayerIndex::kNone) return nullptr;
    const Layer& layer = index_[flow_.layer_of[call]];
    const bool fits = layer.geometry.kind == LayerKind::linear || layer.geometry.kind == LayerKind::convolution;
    return fits && LayerSettings::of(recipe_, layer).repairs.equalization && flow_.sole_parameter(call, 1).defined()
               ? &layer
               : nullptr;
  }

  bool keeps_channels(const Node& step, bool on_second_axis, std::int64_t channels) const {
    if (is_named(*step.op, {"relu", "leaky_relu", "contiguous"})) return true;
    const Shape& before = flow_.shape_of(step.inputs[0]);
    const Shape& after = flow_.shape_of(step.outputs[0]);
    const bool pools = is_named(*step.op, {"max_pool1d", "max_pool2d", "avg_pool1d", "avg_pool2d",
                                           "adaptive_avg_pool1d", "adaptive_avg_pool2d"});
    if (pools) return on_second_axis && before.rank() == 4;
    return on_second_axis && is_reshape(*step.op) && after.rank() > 1 && after[0] == before[0] &&
           after[1] % channels == 0;
  }

  const Dataflow& flow_;
  const Graph& graph_;
  const LayerIndex& index_;
  const Recipe& recipe_;
};

// How large each channel is where it is made. A bias counts too, or a channel that has little else would be blown up.
Tensor made_magnitudes(const EqualizedPair& pair) {
  const Tensor bias = pair.bias.defined() ? pair.bias.to(DType::f32) : Tensor();
  if (pair.norm_weight.defined()) return sqrt(square(pair.norm_weight.to(DType::f32)) + square(bias));
  const Tensor peaks = amax(abs(pair.first->matrix()), 1);
  return bias.defined() ? maximum(peaks, abs(bias) / pair.first->geometry.depth()) : peaks;
}

void equalize_pair(const EqualizedPair& pair, float share) {
  constexpr float kLargestMove = 5;  // as a logarithm
  const LayerGeometry& second = pair.second->geometry;
  const std::int64_t channels = pair.first->geometry.rows();
  const std::int64_t places = second.input_channels() / channels;
  const Tensor columns =
      reshape(pair.second->matrix(), {second.groups(), -1, second.input_channels() / second.groups()});
  const Tensor used = amax(reshape(amax(abs(columns), 1), {channels, places}), 1);

  const Tensor ratios = log(made_magnitudes(pair) / used) / 2;
  const Tensor alive = isfinite(ratios);
  const Tensor center = sum(where(alive, ratios, 0)) / clamp_min(sum(alive), 1);
  const Tensor factors = lasting(exp(where(alive, clamp(ratios - center, -kLargestMove, kLargestMove) * share, 0)));

  if (pair.norm_weight.defined()) {
    assign_rescaled(pair.norm_weight, pair.norm_weight / factors);
  } else {
    assign_rescaled(pair.first->source, pair.first->geometry.from_matrix(pair.first->matrix() / unsqueeze(factors, 1)));
  }
  if (pair.bias.defined()) assign_rescaled(pair.bias, pair.bias / factors);
  const Tensor by_input = expand(unsqueeze(factors, 1), {channels, places});
  assign_rescaled(pair.second->source, second.from_matrix(second.columns_times(pair.second->matrix(), by_input)));
}

// Of the model under the recipe without its repairs, calibrated on one batch and run on another. Each output counts
// against its own energy.
double plain_error(Module& model, const LayerIndex& index, Recipe recipe, const Dataset& data) {
  recipe.repairs = {};
  recipe.layer_repairs.clear();
  QuantizedLayers layers(std::move(recipe), index);
  trace_flows(model, layers.index, layers.recipe, data);
  layers.fit(gather_statistics(model, layers.index, data.take(1), [&](const Layer& layer) {
    return StatisticsWanted::by(LayerSettings::of(layers.recipe, layer));
  }));
  const Tensors inputs = Feed(model, data).batch(data.size() - 1).inputs, exact = model.call(inputs);
  const auto replace = [&](const LayerCall& call) {
    return layers.is_ready(call.layer) ? layers.run(call, false) : Tensor();
  };
  const LayerScope scope(layers.index, replace, LayerScope::Discovery::off);
  const Tensors rounded = model.call(inputs);
  double error = 0;
  for (std::size_t output = 0; output < exact.size(); ++output) {
    if (!exact[output].defined() || !is_floating(exact[output].dtype())) continue;
    const Tensor wanted = exact[output].to(DType::f32), counts = isfinite(wanted);
    const auto energy = sum(square(where(counts, wanted, 0))).item<double>();
    if (energy > 0) error += sum(square(where(counts, rounded[output] - wanted, 0))).item<double>() / energy;
  }
  return error;
}

}  // namespace

void equalize_layers(Module& model, LayerIndex& index, const Recipe& recipe, const Dataset& data) {
  const AsideScope aside;
  const TrainingOverride in_eval(false);
  const Dataflow flow(model, Feed(model, data).batch(0).inputs, index);
  const PairFinder finder(flow, index, recipe);
  std::vector<EqualizedPair> pairs;
  for (std::size_t call = 0; call < flow.graph.nodes.size(); ++call) {
    if (const std::optional<EqualizedPair> pair = finder.pair_from(call)) pairs.push_back(*pair);
  }
  if (pairs.empty()) return;
  const Tensors parameters = model.parameters();
  const auto values_now = [&] {
    Tensors values;
    for (const Tensor& parameter : parameters) values.push_back(snapshot(parameter));
    return values;
  };
  Tensors best = values_now();
  double least = plain_error(model, index, recipe, data);
  // Half of the way, and then all. A layer in two pairs is moved by both, so chains take several sweeps to settle.
  for (const auto& [sweeps, share] : {std::pair(1, 0.5F), std::pair(8, 1.0F)}) {
    for (int sweep = 0; sweep < sweeps; ++sweep) {
      for (const EqualizedPair& pair : pairs) equalize_pair(pair, share);
    }
    const double error = plain_error(model, index, recipe, data);
    if (!(error <= least)) continue;
    least = error;
    best = values_now();
  }
  for (std::size_t number = 0; number < parameters.size(); ++number) rebind(parameters[number], best[number]);
}

}  // namespace torshq::detail
