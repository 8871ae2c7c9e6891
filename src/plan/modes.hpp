// When ops run, and what has run so far. Modes and counters belong to the calling thread.
#pragma once
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

#include "base/scoped.hpp"

namespace torshq {

// eager: an op runs at once. deferred: it waits for a read or a drain, and is then fused with its neighbours.
// checked: it is queued and then drained, so that a fault shows where it arises. All three give the same bits.
enum class Mode { eager, deferred, checked };

class ModeScope : detail::Pinned {
 public:
  [[nodiscard]] explicit ModeScope(Mode mode);
  ~ModeScope();  // what is pending stays pending

 private:
  Mode outer_;
};
Mode current_mode();  // eager outside any scope

// Computes this thread's pending tensors that are still held, except those that failed.
void drain();

struct LaunchStats {
  std::map<std::string, std::int64_t> by_site;  // "op", "deferred graph", "graph backward"
  std::int64_t last_nodes = 0;                  // ops in the last launch, before fusion, views not counted
  std::int64_t epoch = 0;                       // successful drains so far; never reset
  std::int64_t uploads = 0, downloads = 0;
  std::int64_t last_kernels = 0;  // in the last launch, after fusion
  std::int64_t plans_built = 0;   // launches that found no plan in the cache
};
LaunchStats launch_stats();
void reset_launch_stats();

// Tensors computed inside take no memory and have no values, until a load fills them.
class ShapesOnlyScope : detail::Pinned {
 public:
  [[nodiscard]] ShapesOnlyScope();
  ~ShapesOnlyScope();

 private:
  bool outer_;
};

// Float sums and products that are issued inside keep to one order, so that every op has the same bits on every device
// and in any batch. A quantized model holds one by itself, except while it trains. With false, it changes nothing.
class ExactScope : detail::Pinned {
 public:
  [[nodiscard]] explicit ExactScope(bool wanted = true);
  ~ExactScope();

 private:
  bool outer_;
};

namespace detail {

// Turns eager mode into deferred mode, and leaves the other two as they are. The library's own loops hold one.
class DeferScope : Pinned {
 public:
  [[nodiscard]] DeferScope();
  // Drains if the caller is eager, and so expects computed results. Drop intermediate tensors first.
  void finish() const;

 private:
  bool caller_is_eager_;
  ModeScope mode_;
};

}  // namespace detail
}  // namespace torshq
