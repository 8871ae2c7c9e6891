// The two recipes, and loading what they give.
#pragma once
#include "model.hpp"

namespace gpt2 {

// A few channels of GPT-2's activations are far larger than the rest, so ranges are taken for each token, after
// smoothing. The head and the token table are one matrix, which is stored once, at 8 bits.
inline torshq::Recipe recipe_for(int block_bits) {
  torshq::Precision bytes;
  bytes.dynamic = true;
  torshq::Recipe recipe{bytes, {{"wte", bytes}, {"wpe", bytes}, {"lm_head", bytes}}};
  recipe.repairs.smoothing = true;
  recipe.repairs.rounding = true;
  if (block_bits < 8) recipe.others.weights = torshq::Scheme::per_group(block_bits, 96);
  return recipe;
}

// All that the blocks' layers store, scales and repairs included, over the number of their weights.
inline double bits_per_block_weight(const torshq::QuantizedModel& model) {
  double bits = 0;
  double weights = 0;
  for (const torshq::QuantizedLayerInfo& layer : model.layers()) {
    if (layer.name.compare(0, 2, "h.") != 0) continue;
    bits += 8 * static_cast<double>(layer.bytes);
    weights += static_cast<double>(layer.weight_shape.numel());
  }
  return bits / weights;
}

// The float weights never exist.
inline std::shared_ptr<torshq::QuantizedModel> load_quantized(const Config& config, const std::string& path) {
  auto model = std::make_shared<torshq::QuantizedModel>(empty_model(config));
  model->load(path);
  return model;
}

}  // namespace gpt2
