// Showing that one capture stands for a function at other sizes, and guarding it against the rest.
#pragma once
#include "graph/capture.hpp"
#include "graph/size_rule.hpp"

namespace torshq::detail {

struct DynamicAxis {
  std::string name;
  std::vector<std::pair<std::size_t, int>> places;  // each an input and its axis
  std::int64_t example = 0;
  std::optional<std::pair<std::int64_t, std::int64_t>> range = {};  // to check, if the user gave one
};

struct SizeProof {
  Graph graph;
  std::vector<std::vector<ValueType>> tried;  // inputs at which the function ran
  bool admits_other_axes = true;              // whether its guards hold when undeclared axes change as well
};

// `others_vary`: axes that are not listed may change too. Throws for an axis that cannot be dynamic.
SizeProof prove_sizes(CapturedFunction function, const std::vector<ValueType>& examples, Device device,
                      const std::vector<DynamicAxis>& axes, bool others_vary, std::int64_t most_sizes);

}  // namespace torshq::detail
