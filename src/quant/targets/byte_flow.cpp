#include "quant/targets/byte_flow.hpp"

#include <algorithm>

#include "ops/layers/normalization_ops.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/pointwise_ops.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "quant/passes/dataflow.hpp"
#include "train/feed.hpp"

namespace torshq::detail {
namespace {

constexpr std::size_t kNoCall = Dataflow::kNoReader;

class FlowTracer {
 public:
  FlowTracer(Module& model, LayerIndex& index, const Dataset& data)
      : index_(index), flow_(model, Feed(model, data).batch(0).inputs, index), calls_(index.size()) {
    for (const std::size_t layer : flow_.layer_of) {
      if (layer != LayerIndex::kNone) ++calls_[layer];
    }
    feeds_layer_ = values_reaching([&](std::size_t call) { return flow_.layer_of[call] != LayerIndex::kNone; });
    feeds_norm_ = values_reaching([&](std::size_t call) {
      const Node& step = nodes()[call];
      return is_named(*step.op, {"batch_norm", "layer_norm", "rms_norm", "group_norm"}) && !is_folded_norm(step);
    });
  }

  // The results of the last layers stay float: they are what the user reads. With `sparingly`, so does one that no
  // kernel of torshq's would store in f32 anyway, and whatever a norm would magnify the rounding of.
  void trace(bool sparingly) {
    is_rounded_.resize(flow_.readers.size());
    for (std::size_t call = 0; call < nodes().size(); ++call) {
      if (!is_single_convolution(call)) continue;
      LayerFlow& found = index_.flow_of(flow_.layer_of[call]);
      found = {found.norm_bias};
      Slot result = past_views(nodes()[call].outputs[0]);
      found.rounds_result = feeds_layer_[result] && norm_after(result) == kNoCall &&
                            !(sparingly && (feeds_norm_[result] || is_never_stored(call, result)));
      if (!found.rounds_result) continue;
      is_rounded_[result] = true;
      if ((sparingly && moves_past_activation(call, result, found)) || narrow_to_activation(result, found))
        result = nodes()[flow_.sole_reader(result)].outputs[0];
      found.reader = layer_reading(result);
    }
    for (std::size_t call = 0; call < nodes().size(); ++call) {
      if (is_single_convolution(call))
        index_.flow_of(flow_.layer_of[call]).shares_input = is_summed_after(call, !sparingly);
    }
  }

  void fold(const Recipe& recipe) {
    for (std::size_t call = 0; call < nodes().size(); ++call) {
      if (!is_single_convolution(call)) continue;
      const Layer& layer = index_[flow_.layer_of[call]];
      const std::size_t norm = norm_after(past_views(nodes()[call].outputs[0]));
      if (norm == kNoCall || recipe.precision_of(layer.name).weights.is_float()) continue;
      const Tensor weight = flow_.sole_parameter(call, 1), bias = flow_.sole_parameter(call, 2);
      const Tensor gain = flow_.sole_parameter(norm, BatchNormOp::kWeight);
      const Tensor shift = flow_.sole_parameter(norm, BatchNormOp::kBias);
      const Tensor mean = flow_.sole_state(norm, BatchNormOp::kRunningMean);
      const Tensor variance = flow_.sole_state(norm, BatchNormOp::kRunningVariance);
      if (!weight.defined() || !gain.defined() || !shift.defined() || !mean.defined() || !variance.defined() ||
          (!bias.defined() && nodes()[call].input(2) != kNoSlot))
        continue;
      const float epsilon = nodes()[norm].op->as<BatchNormOp>()->eps;
      const Tensor factors = lasting(gain.to(DType::f32) / sqrt(variance.to(DType::f32) + epsilon));
      assign_rescaled(weight, layer.geometry.from_matrix(layer.matrix() * unsqueeze(factors, 1)));
      assign_rescaled(shift, shift + (bias.defined() ? bias - mean : -mean) * factors);
      if (bias.defined()) assign_rescaled(bias, zeros_like(bias));
      assign_rescaled(gain, ones_like(gain));
      assign_rescaled(mean, zeros_like(mean));
      assign_rescaled(variance, ones_like(variance) - epsilon);
      index_.flow_of(flow_.layer_of[call]).norm_bias = shift;
    }
  }

 private:
  const std::vector<Node>& nodes() const { return flow_.graph.nodes; }

  // One that is called again would need a range for each result.
  bool is_single_convolution(std::size_t call) const {
    const std::size_t layer = call == kNoCall ? LayerIndex::kNone : flow_.layer_of[call];
    return layer != LayerIndex::kNone && calls_[layer] == 1 && index_[layer].geometry.kind == LayerKind::convolution &&
           !index_[layer].slides_over_volume();
  }

  bool is_folded_norm(const Node& step) const {
    return index_.has_folded(*step.op, flow_.graph.constants[step.input(BatchNormOp::kBias)].tensor);
  }

  // The values that reach such a call with no layer between.
  std::vector<bool> values_reaching(FunctionRef<bool(std::size_t)> is_goal) const {
    std::vector<bool> reaches(flow_.readers.size());
    for (std::size_t call = nodes().size(); call-- > 0;) {
      const Node& step = nodes()[call];
      const bool passes_on =
          flow_.layer_of[call] == LayerIndex::kNone &&
          std::any_of(step.outputs.begin(), step.outputs.end(), [&](Slot slot) { return reaches[slot]; });
      if (!passes_on && !is_goal(call)) continue;
      for (const Slot input : step.inputs) reaches[input] = true;
    }
    return reaches;
  }

  // Past a folded norm too, and as far as the channels stay where they are.
  Slot past_views(Slot value) const {
    for (std::size_t call = 0; (call = flow_.sole_reader(value)) != kNoCall; value = nodes()[call].outputs[0]) {
      const Node& step = nodes()[call];
      const Shape &before = flow_.shape_of(value), &after = flow_.shape_of(step.outputs[0]);
      const bool keeps_channels =
          is_reshape(*step.op) && after.rank() > 1 && after[0] == before[0] && after[1] == before[1];
      if (!keeps_channels && !is_named(*step.op, {"identity"}) && !is_folded_norm(step)) break;
    }
    return value;
  }

  std::size_t norm_after(Slot value) const {
    const std::size_t call = flow_.sole_reader(value);
    return call != kNoCall && nodes()[call].op->as<BatchNormOp>() != nullptr ? call : kNoCall;
  }

  // One rounding after a smooth activation serves all its readers, and loses less than one before it.
  bool moves_past_activation(std::size_t convolution, Slot result, LayerFlow& found) const {
    const std::size_t call = flow_.sole_reader(result);
    found.rounds_activation = call != kNoCall && is_smooth_activation(*nodes()[call].op) &&
                              index_[flow_.layer_of[convolution]].source.dtype() == DType::f32;
    if (found.rounds_activation) found.activation = nodes()[call].op;
    return found.rounds_activation;
  }

  // Codes are wasted where the activation that follows is flat. True if it only clips.
  bool narrow_to_activation(Slot result, LayerFlow& found) const {
    const std::size_t call = flow_.sole_reader(result);
    const PointwiseOp* op = call != kNoCall ? nodes()[call].op->as<PointwiseOp>() : nullptr;
    if (op == nullptr) return false;
    const auto bound = [&](std::size_t position, float otherwise) {
      return op->scalars[position] ? static_cast<float>(op->scalars[position]->real()) : otherwise;
    };
    if (is_named(*op, {"relu", "hardtanh", "clamp", "clamp_min"})) {
      found.lo = is_named(*op, {"relu"}) ? 0 : std::min(bound(1, found.lo), 0.0F);
      found.hi = std::max(bound(2, found.hi), 0.0F);
      return true;
    }
    // With room for a zero point to round. The smooth ones are within 1e-4 of their limits there.
    if (is_named(*op, {"hardswish", "hardsigmoid"})) found.lo = -3.25F;
    if (is_named(*op, {"hardsigmoid"})) found.hi = 3.25F;
    if (is_named(*op, {"gelu", "gelu_tanh", "tanh"})) found.lo = -5;
    if (is_named(*op, {"tanh"})) found.hi = 5;
    if (is_named(*op, {"silu"})) found.lo = -12;
    return false;
  }

  // A layer whose input range suits all that read the value.
  std::size_t layer_reading(Slot value) const {
    for (const std::size_t call : flow_.readers[value]) {
      if (call == kNoCall) continue;
      const Node& step = nodes()[call];
      if (const std::size_t layer = flow_.layer_of[call]; layer != LayerIndex::kNone) {
        if (calls_[layer] == 1 && step.inputs[index_[layer].geometry.input_position()] == value) return layer;
        continue;
      }
      // Rounding commutes with the last two, but their results' range is not the value's.
      const bool keeps_values = is_reshape(*step.op) ||
                                is_named(*step.op, {"permute", "transpose", "contiguous", "identity"}) ||
                                (flow_.sole_reader(value) == call && is_named(*step.op, {"max_pool1d", "max_pool2d"}));
      const std::size_t layer = keeps_values ? layer_reading(step.outputs[0]) : LayerIndex::kNone;
      if (layer != LayerIndex::kNone) return layer;
    }
    return LayerIndex::kNone;
  }

  // The convolution's own kernel adds an earlier value, applies an activation, and rounds for the layers that follow.
  bool is_never_stored(std::size_t convolution, Slot result) const {
    const std::size_t call = flow_.sole_reader(result);
    if (call == kNoCall || nodes()[call].op->as<PointwiseOp>() == nullptr) return is_read_as_bytes(result);
    const Node& next = nodes()[call];
    if (is_named(*next.op, {"relu", "hardtanh", "clamp", "clamp_min"}) || is_smooth_activation(*next.op))
      return is_read_as_bytes(next.outputs[0]);
    const Slot other = next.input(next.inputs[0] == result ? 1 : 0);
    const auto comes_later = [&](const Node& node) { return node.outputs[0] == other; };
    return is_named(*next.op, {"add"}) &&
           std::none_of(nodes().begin() + static_cast<std::ptrdiff_t>(convolution), nodes().end(), comes_later);
  }

  // By layers, and by sums that share a convolution's bytes.
  bool is_read_as_bytes(Slot value) const {
    const std::size_t sole = flow_.sole_reader(value);
    if (sole != kNoCall &&
        (is_reshape(*nodes()[sole].op) ||
         is_named(*nodes()[sole].op, {"identity", "contiguous", "concat", "max_pool1d", "max_pool2d"})))
      return is_read_as_bytes(nodes()[sole].outputs[0]);
    bool is_shared = false;
    for (const std::size_t call : flow_.readers[value]) {
      if (call == kNoCall) return false;
      if (flow_.layer_of[call] == LayerIndex::kNone && !(is_shared && is_named(*nodes()[call].op, {"add"})))
        return false;
      is_shared = is_shared || is_single_convolution(call);
    }
    return true;
  }

  // Whether a later sum reads the convolution's input.
  bool is_summed_after(std::size_t convolution, bool with_rounded_result) const {
    Slot x = nodes()[convolution].inputs[0];
    if (convolution > 0 && is_reshape(*nodes()[convolution - 1].op) && nodes()[convolution - 1].outputs[0] == x)
      x = nodes()[convolution - 1].inputs[0];
    return std::any_of(flow_.readers[x].begin(), flow_.readers[x].end(), [&](std::size_t call) {
      return call != kNoCall && call > convolution && is_named(*nodes()[call].op, {"add"}) &&
             (with_rounded_result ? is_rounded_[nodes()[call].inputs[nodes()[call].inputs[0] == x ? 1 : 0]]
                                  : feeds_layer_[nodes()[call].outputs[0]] && !feeds_norm_[nodes()[call].outputs[0]]);
    });
  }

  LayerIndex& index_;
  Dataflow flow_;
  std::vector<std::size_t> calls_;  // of each layer
  std::vector<bool> feeds_layer_, feeds_norm_, is_rounded_;
};

}  // namespace

void trace_flows(Module& model, LayerIndex& index, const Recipe& recipe, const Dataset& data) {
  if (!passes_bytes(recipe) || data.empty()) return;
  const AsideScope aside;
  const TrainingOverride in_eval(false);
  FlowTracer(model, index, data).trace(recipe.byte_activations);
}

void fold_norms(Module& model, LayerIndex& index, const Recipe& recipe, const Dataset& data) {
  if (!passes_bytes(recipe) || data.empty() || model.buffers().empty()) return;
  const AsideScope aside;
  const TrainingOverride in_eval(false);
  FlowTracer(model, index, data).fold(recipe);
}

Tensors changeable_state(Module& model, const Recipe& recipe) {
  Tensors state = model.buffers();
  for (const Tensor& parameter : passes_bytes(recipe) ? model.parameters() : Tensors()) state.push_back(parameter);
  return state;
}

std::shared_ptr<const IntegerForm> rounding_for(std::shared_ptr<const IntegerForm> form, const IntegerForm* reader) {
  if (form == nullptr || !form->result.scale.defined() || reader == nullptr || !reader->reads_bytes() ||
      form->result.scale.is_same(reader->input.grid.scale))
    return form;
  const auto joined = std::make_shared<IntegerForm>(*form);
  joined->result = reader->input.grid;
  return joined;
}

void join_roundings(const LayerIndex& index, std::vector<std::shared_ptr<const IntegerForm>>& forms) {
  for (std::size_t layer = 0; layer < forms.size(); ++layer) {
    const std::size_t reader = index[layer].flow.reader;
    if (reader < forms.size()) forms[layer] = rounding_for(forms[layer], forms[reader].get());
  }
}

}  // namespace torshq::detail
