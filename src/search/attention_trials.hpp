// Each of attention's products on integers, with all else in float.
#pragma once
#include <vector>

#include "search/trials.hpp"

namespace torshq::detail {

void require_target_with_attention(const char* asker, const Recipe& recipe);

// Use it under an InferenceScope, once the index has seen the data.
class AttentionTrials {
 public:
  // A product that the recipe names is tried at that precision. The others are tried at 8 bits, or left out.
  AttentionTrials(Module& model, LayerIndex& index, const Recipe& recipe, bool tries_all);

  // Each trial runs the model whole. Returns the most that one flipped prediction added to a drop.
  double measure(const Dataset& data, const Metric& metric, ProgressReporter& progress);
  // Times each trial's product, with the softmax's share, and gives the times of the float products.
  std::vector<double> time_products(const Tensors& inputs);

  // One trial for each product.
  std::vector<LayerSensitivity> rows;

 private:
  Module& model_;
  LayerIndex& index_;
};

}  // namespace torshq::detail
