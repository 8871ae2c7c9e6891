// Quantizing a graph: its nodes stay, and take their layers' integer forms.
#include <algorithm>

#include "graph/layer_site.hpp"
#include "ops/layers/normalization_ops.hpp"
#include "quant/model_graph.hpp"
#include "tensor/conversion_ops.hpp"

namespace torshq::detail {
namespace {

bool issues_layers(const Node& node) {
  if (node.op != nullptr) return layer_kind_of(*node.op) || node.op->form() == Op::Form::compound;
  for (const char* name : {":linear", "Gemm", "MatMul", "Conv", "ConvTranspose", "Gather", "RNN", "GRU", "LSTM",
                           "Einsum", ":attention", "Attention"}) {
    if (node.is(name)) return true;
  }
  return false;
}

// Each folded norm hands its bias to its layer, and does nothing.
void drop_folded_norms(Graph& graph, const LayerIndex& index) {
  for (std::size_t layer = 0; layer < index.size(); ++layer) {
    const Tensor& bias = index[layer].flow.norm_bias;
    if (!bias.defined()) continue;
    Slot slot = kNoSlot;
    graph.visit_nodes([&](Node& node) {
      const bool is_norm =
          node.is("BatchNormalization") || (node.op != nullptr && node.op->as<BatchNormOp>() != nullptr);
      if (!is_norm || !graph.constants[node.input(BatchNormOp::kBias)].tensor.is_same(bias)) return;
      slot = node.input(BatchNormOp::kBias);
      Node same = standard_node("Identity", {node.inputs[0]}, {node.outputs[0]});
      if (node.op != nullptr) same = {IdentityOp().clone(), nullptr, same.inputs, same.outputs};
      same.last_uses = node.last_uses;
      node = std::move(same);
    });
    graph.visit_nodes([&](Node& node) {
      if (node.layers.empty() || node.layers[0].name != index[layer].name) return;
      node.inputs.resize(3);
      node.inputs[2] = slot;
    });
  }
}

}  // namespace

// A node may get a layer that it never issues, which does no harm: a form runs only for its own view of its weight.
Graph with_layers(const GraphModel& floats, const OwnTensorTable& own, QuantizedLayers& layers, Device device) {
  Graph graph = graph_in(floats);
  const auto replace = [&](Tensor& tensor) {
    if (const auto found = own.find(TensorAccess::identity(tensor)); found != own.end()) tensor = found->second;
  };
  for (auto& entry : graph.state) replace(entry.second);
  std::unordered_map<const Handle*, std::vector<std::size_t>> layers_of;
  for (const LayerIndex::Parameter& parameter : layers.index.parameters())
    layers_of[TensorAccess::identity(parameter.tensor)] = parameter.layers;
  std::vector<std::vector<std::size_t>> reaching(graph.constants.size());  // the layers of what a slot may be a view of
  for (Slot slot = 0; slot < reaching.size(); ++slot) {
    replace(graph.constants[slot].tensor);
    const auto found = layers_of.find(TensorAccess::identity(graph.constants[slot].tensor));
    if (found != layers_of.end()) reaching[slot] = found->second;
  }
  graph.visit_nodes([&](Node& node) {
    for (LayerUse& use : node.layers) replace(use.weight);
    if (is_attention(node) && !attention_bits_of(node).any()) {
      const Module* issuer = node.module != nullptr ? node.module : &floats;
      AttentionBits bits = attention_bits_at(layers.recipe, layers.index.attention_site(issuer, &node));
      if (node.op != nullptr && node.input(3) == kNoSlot) bits.values = 0;
      if (bits.any()) set_attention_bits(node, bits);
    }
    std::vector<std::size_t> found;
    for (std::size_t position = 0; issues_layers(node) && position < node.inputs.size(); ++position) {
      for (const std::size_t layer : reaching[node.inputs[position]]) {
        const bool is_own = layers.index[layer].module == (node.module != nullptr ? node.module : &floats);
        if (is_own && std::count(found.begin(), found.end(), layer) == 0) found.push_back(layer);
      }
    }
    for (const std::size_t layer : found) {
      if (!layers.slot(layer).settings.precision.is_float())
        node.layers.push_back(
            layers.index[layer].use_of(own_part_of(layers.form(layer), layers.index[layer].flow), use_name(&node)));
    }
    const bool picks = node.is("Gather") || node.is("Einsum");  // which may give a view, or be a layer
    if ((issues_layers(node) && !picks) || (picks && node.path) || node.is("Shape") || node.is("Size")) return;
    const std::vector<std::size_t> viewed = reaching[node.input(0)];
    for (const Slot slot : node.outputs) {
      if (slot != kNoSlot) reaching[slot].insert(reaching[slot].end(), viewed.begin(), viewed.end());
    }
  });
  drop_folded_norms(graph, layers.index);
  share_inputs(graph, [&](const LayerUse& use) {
    const std::size_t layer = layers.index.find(use.name);
    return layer != LayerIndex::kNone && layers.index[layer].flow.shares_input;
  });
  round_activations(graph, [&](const LayerUse& use) {
    const std::size_t layer = layers.index.find(use.name);
    return layer != LayerIndex::kNone && layers.index[layer].flow.rounds_activation ? layers.form(layer)->result
                                                                                    : Grid();
  });
  graph.move_to(device);
  return graph;
}

void drop_float_weights(Graph& graph, const QuantizedLayers& layers) {
  std::unordered_map<const Handle*, Tensor> shapes;
  for (std::size_t parameter = 0; parameter < layers.index.parameters().size(); ++parameter) {
    if (stays_float(layers.index, layers.recipe, parameter)) continue;
    const Value& weight = value_of(layers.index.parameters()[parameter].tensor);
    shapes[TensorAccess::identity(layers.index.parameters()[parameter].tensor)] =
        as_tensor(placeholder(weight.shape(), weight.dtype, weight.device()));
  }
  const auto drop = [&](Tensor& tensor) {
    if (const auto found = shapes.find(TensorAccess::identity(tensor)); found != shapes.end()) tensor = found->second;
  };
  for (GraphValue& constant : graph.constants) drop(constant.tensor);
  graph.visit_nodes([&](Node& node) {
    for (LayerUse& use : node.layers) drop(use.weight);
  });
}

}  // namespace torshq::detail
