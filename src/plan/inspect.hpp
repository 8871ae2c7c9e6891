// Looking into the deferred graph: its shape, its memory and its time.
#pragma once
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "base/scoped.hpp"

namespace torshq {

// Graphviz text of what drain() would run now. Runs nothing.
enum class Fusion { before, after };
std::string pending_graph_dot(Fusion fusion = Fusion::after);

struct MemoryEstimate {
  std::size_t bytes_inputs = 0;       // computed tensors that are read: parameters, optimizer state, the batch
  std::size_t bytes_results = 0;      // tensors that are still held, less those written over the value they replace
  std::size_t bytes_temporaries = 0;  // the arena
  std::size_t bytes_total = 0;
};
// The memory that drain() would need now, taken from its plan. Runs nothing.
MemoryEstimate pending_memory();

// Times every kernel that this thread launches while it lives. A device is waited for after each one.
class Profiler : detail::Pinned {
 public:
  struct Row {
    std::string ops;     // the ops fused into the kernel, such as "conv2d+relu"
    std::string kernel;  // its kind and the shape of its first result
    std::int64_t calls = 0;
    double milliseconds = 0;
  };

  [[nodiscard]] Profiler();
  ~Profiler();
  std::vector<Row> rows() const;  // the slowest first
  std::string str() const;

 private:
  std::vector<Row> rows_;
  std::vector<Row>* outer_;
};

namespace detail {

// As pending_memory(), for a caller that keeps snapshots of the values which the pending work replaces, in order to
// restore them: the estimate is that of a run without the snapshots.
MemoryEstimate pending_memory_without_snapshots();

}  // namespace detail
}  // namespace torshq
