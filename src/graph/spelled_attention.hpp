// The attributes of an ":attention" node, which keep how its file spelled it.
#pragma once
#include <optional>

#include "graph/graph.hpp"

namespace torshq::detail {

// What an ":attention" node does to its scaled scores before the softmax: it adds a bias, puts a number in their place
// where a condition holds or where it does not, or reshapes them. Its attribute "masking" has a letter for each step.
struct MaskingStep {
  static constexpr char kAdd = '+', kFillWhere = 'w', kFillUnless = 'u';
  static constexpr char kReshape = 'r', kReshapeAllowingZero = 'z';

  bool reshapes() const { return kind == kReshape || kind == kReshapeAllowingZero; }
  bool fills() const { return kind != kAdd && !reshapes(); }

  char kind = kAdd;
  std::size_t input = 0;  // the position of the bias, of the shape, or of the condition, which the number follows
};
std::vector<MaskingStep> masking_steps_of(const Node& node);

// The shape of an operand that broadcasts to `scores`, once their batch axes are split into those of `finer`. Nothing
// unless it does broadcast so, and the two differ only by such a split. The operand's last two extents stay.
std::optional<Shape> with_batch_split(const Shape& operand, const Shape& scores, const Shape& finer);

// How to permute the last axes of an Einsum's operands and of their matrix product. Empty where they stay as they are.
struct ProductOrders {
  Integers left, right, result;
};
// Nothing unless it is a batch of matrix products. The scores or the weights among its terms are never permuted.
std::optional<ProductOrders> product_orders_of(const std::string& equation, bool gives_scores);

}  // namespace torshq::detail
