// Roundings that a convolution leaves to other ops. A residual sum reads the bytes that it has made of its operand, and
// an activation's result takes the grid of its own.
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
  // The running layer gave y, and the activation of y is to be rounded on this grid.
  void note_result(const Tensor& y, const Grid& grid);
  // The op's result, or nothing if it reads none that was noted.
  Tensor rounded(const Op& op, Span<Tensor> inputs) const;

 private:
  struct Entry {
    std::weak_ptr<Buffer> buffer;
    std::int64_t count;
    Slot slot;
    Grid grid;

    bool is_of(const Tensor& x) const { return buffer.lock() == value_of(x).buffer && count == value_of(x).numel(); }
  };
  const Node* main_node() const;
  Tensor sum_of(const Op& op, Span<Tensor> inputs) const;

  const Graph* graph_;
  std::vector<Entry> entries_, results_;
};

bool is_smooth_activation(const Op& op);

// The same for a graph that is shipped, in nodes. `shares` says which of its layers do.
void share_inputs(Graph& graph, FunctionRef<bool(const LayerUse&)> shares);
// `grid_of` gives an empty grid for a layer whose activation is not rounded.
void round_activations(Graph& graph, FunctionRef<Grid(const LayerUse&)> grid_of);

}  // namespace torshq::detail
