// The attributes of an ":attention" node, which keep how its file spelled it.
#pragma once
#include <optional>

#include "graph/graph.hpp"

namespace torshq::detail {

// What an ":attention" node does to its scaled scores before the softmax: it adds a bias, or puts a number in their
// place where a condition holds, or where it does not. Its attribute "masking" has a letter for each step.
struct MaskingStep {
  static constexpr char kAdd = '+', kFillWhere = 'w', kFillUnless = 'u';

  char kind = kAdd;
  std::size_t input = 0;  // the position of the bias, or of the condition, which the number follows
};
std::vector<MaskingStep> masking_steps_of(const Node& node);

// How to permute the last axes of an Einsum's operands and of their matrix product. Empty where they stay as they are.
struct ProductOrders {
  Integers left, right, result;
};
// Nothing unless it is a batch of matrix products. The scores or the weights among its terms are never permuted.
std::optional<ProductOrders> product_orders_of(const std::string& equation, bool gives_scores);

}  // namespace torshq::detail
