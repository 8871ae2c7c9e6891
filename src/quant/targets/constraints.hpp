// What each runtime can do with a layer.
#pragma once
#include <vector>

#include "quant/layer_index.hpp"

namespace torshq::detail {

struct TargetPrecision {
  Precision precision;
  // Why it is not what was asked for. Empty if it only says the same in the runtime's own terms.
  std::vector<const char*> reasons = {};
};
// The nearest precision that the runtime computes as torshq does.
TargetPrecision precision_for(Target target, const Precision& asked, const Layer& layer);

// Warns of the layers that do not get what the recipe gives them.
void warn_of_constraints(const Recipe& recipe, const LayerIndex& index);

}  // namespace torshq::detail
