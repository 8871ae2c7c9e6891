// Runs a loaded model's graph without issuing its ops again, at the shapes that it has seen.
//
// The first call at some shapes runs the graph, and watches whether that reads a value on the host or draws a random
// number. If not, the second call records it, and from then on the plan is replayed. Plans live in the plan cache.
#pragma once
#include <atomic>
#include <vector>

#include "graph/graph.hpp"

namespace torshq::detail {

class GraphReplays : Pinned {
 public:
  ~GraphReplays();

  // As graph.run(inputs). The graph's modules are not training.
  Tensors run(const Graph& graph, const Tensors& inputs);
  void forget();

 private:
  std::int64_t owner() const { return static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(this)); }
  std::vector<std::int64_t> key_for(const std::vector<Value>& inputs) const;

  // A model that branches on a scalar input, such as a sample rate, has a plan for each value of it.
  std::atomic<bool> by_scalars_{false};
  std::atomic<bool> has_run_{false};  // until then there may be no cache, and a destructor must not make one
};

}  // namespace torshq::detail
