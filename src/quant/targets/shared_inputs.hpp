// A residual sum reads the bytes that a convolution has made of its operand.
#pragma once
#include <memory>
#include <vector>

#include "graph/graph.hpp"

namespace torshq::detail {

// In one forward. `graph` is the model's, if it is one: then only its own slots count, as in share_inputs().
class SharedInputs {
 public:
  explicit SharedInputs(const Graph* graph) : graph_(graph) {}

  // The running layer rounds x to bytes on this grid.
  void note(const Tensor& x, const Grid& grid);
  // The op's result on rounded operands, or nothing if it is no sum of one that was noted.
  Tensor sum_of(const Op& op, Span<Tensor> inputs) const;

 private:
  struct Entry {
    std::weak_ptr<Buffer> buffer;
    std::int64_t count;
    Slot slot;
    Grid grid;
  };
  const Node* main_node() const;

  const Graph* graph_;
  std::vector<Entry> entries_;
};

// The same for a graph that is shipped, in nodes. `shares` says which of its layers do.
void share_inputs(Graph& graph, FunctionRef<bool(const LayerUse&)> shares);

}  // namespace torshq::detail
