// A thread's pending work, and the settings under which it issues more.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/instances.hpp"
#include "plan/inspect.hpp"
#include "plan/modes.hpp"
#include "plan/task.hpp"

namespace torshq::detail {

enum class LaunchSite { op, deferred_graph, graph_backward };

using QueuedTasks = std::vector<std::shared_ptr<QueuedTask>>;

struct GraphThread : Pinned {
  GraphThread();

  // The tasks submitted from here on belong to another op.
  void begin_op(const char* name) {
    op = name;
    ++op_serial;
  }
  void count_launch(LaunchSite site, std::int64_t ops, std::int64_t kernels) {
    ++launches[static_cast<int>(site)];
    stats.last_nodes = ops;
    stats.last_kernels = kernels;
    if (site != LaunchSite::op) ++stats.epoch;
  }

  Mode mode = Mode::eager;
  bool shapes_only = false;
  bool exact = false;  // within an ExactScope
  std::shared_ptr<PoolState> pool;
  std::vector<Profiler::Row>* profile = nullptr;

  std::uint64_t token;  // unique in the process
  const char* op = "op";
  std::uint64_t op_serial = 0;
  std::uint64_t counted_op = 0;  // the last eager op that was counted as a launch

  std::vector<std::weak_ptr<QueuedTask>>
      queue;  // in the order of issue; an entry expires when it has run or is dropped
  std::size_t prune_at = 0;
  std::uint64_t nodes_issued = 0, walks = 0;
  std::uint64_t host_reads = 0;  // of values, which may have steered what was issued next

  std::int64_t launches[3] = {};  // by site
  LaunchStats stats;              // but for by_site
};

inline GraphThread& graph_thread() { return thread_instance<GraphThread>(); }

// Computes those of the buffers that are pending, and what they need, in one launch for each device. They are usable.
void compute(Span<Buffer*> buffers, LaunchSite site = LaunchSite::deferred_graph);
// Drains a queue that has grown far longer than any training step. Called between ops.
void drain_if_overlong(GraphThread& thread);

// The nodes that the buffers wait for, in the order of issue.
QueuedTasks nodes_behind(Span<Buffer*> buffers);
// The nodes that drain() would run, less those that only fill `pool`.
QueuedTasks nodes_to_drain(const PoolState* pool = nullptr);
// Tasks of different devices never depend on each other, since a transfer computes its source.
std::vector<QueuedTasks> split_by_device(QueuedTasks nodes);
void launch_nodes(QueuedTasks nodes, LaunchSite site);

}  // namespace torshq::detail
