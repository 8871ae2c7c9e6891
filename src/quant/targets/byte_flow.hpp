// ONNX Runtime has an integer convolution only from bytes to bytes, and a recipe's byte_activations asks for the like.
// These find what that means for each layer.
#pragma once
#include "quant/layer_index.hpp"
#include "train/dataset.hpp"

namespace torshq::detail {

inline bool passes_bytes(const Recipe& recipe) {
  return recipe.byte_activations || target_of(recipe) == Target::onnxruntime;
}

// Gives each layer of the index its LayerFlow, from the first batch. It does nothing for another recipe.
void trace_flows(Module& model, LayerIndex& index, const Recipe& recipe, const Dataset& data);

// Moves each batch norm that follows a convolution into its weights and into the norm's own bias, which the layer then
// adds. The model's function stays as it is. It does nothing for another recipe.
void fold_norms(Module& model, LayerIndex& index, const Recipe& recipe, const Dataset& data);

// What a forward may assign even in eval(), and what fold_norms() may.
Tensors changeable_state(Module& model, const Recipe& recipe);

// The form, with its result rounded as `reader` rounds it anyway, if that is to bytes. Either may be null.
std::shared_ptr<const IntegerForm> rounding_for(std::shared_ptr<const IntegerForm> form, const IntegerForm* reader);
// The same for every layer of the index.
void join_roundings(const LayerIndex& index, std::vector<std::shared_ptr<const IntegerForm>>& forms);

}  // namespace torshq::detail
