// The two recipes.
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

}  // namespace gpt2
