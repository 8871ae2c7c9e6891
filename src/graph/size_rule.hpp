// How a number follows the extents that a function read.
#pragma once
#include <optional>

#include "graph/graph.hpp"

namespace torshq::detail {

using Series = std::vector<double>;  // one number, as it was in each of several captures

// (basis * rise + offset) / run, where the basis is some extents joined by one op.
struct SizeRule {
  // One that fits, from the extents whose series are not empty. It is a proposal, and proves nothing of other sizes.
  static std::optional<SizeRule> fitting(const Series& wanted, const std::vector<Series>& extents);

  double value_for(const std::vector<double>& extents) const;
  // Appends the nodes that compute it from the slots of the extents.
  Slot write(Graph& graph, const std::vector<Slot>& extents) const;

  const char* op = "Mul";  // or Add, or Sub
  std::vector<std::size_t> terms;
  double rise = 1, offset = 0, run = 1;
};

}  // namespace torshq::detail
