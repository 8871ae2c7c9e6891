// A function's ops as a graph. Its own branches and loops are fixed as they ran, and assign() is not an op.
#pragma once
#include "graph/graph.hpp"

namespace torshq::detail {

using CapturedFunction = FunctionRef<Tensors(const Tensors& inputs)>;

// Calls `function` once, and gives a graph for these shapes alone: the library's plainest ops, with every value kept.
// In deferred mode, work whose results are dropped costs nothing.
Graph capture(CapturedFunction function, const Tensors& inputs);

// A capture that may serve other sizes too. Each extent that it needs is the result of a Shape node.
struct Trace {
  struct Extent {
    std::size_t node;
    std::int64_t value;
    bool was_read;  // by the function, which may have done anything with it
  };

  // The extents begin with `of_inputs`: pairs of an input and an axis.
  Trace(CapturedFunction function, const Tensors& inputs, const std::vector<std::pair<std::size_t, int>>& of_inputs);

  Graph graph;
  std::vector<Extent> extents;
};

}  // namespace torshq::detail
