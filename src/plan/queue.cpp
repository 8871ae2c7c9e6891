#include "plan/queue.hpp"

#include <algorithm>
#include <atomic>

#include "plan/launch.hpp"

namespace torshq::detail {
namespace {

constexpr std::size_t kLongestQueue = 32768;

// Gathers nodes with all that they wait for.
class NodeWalk {
 public:
  NodeWalk() : mark_(++graph_thread().walks) {}

  void add(const std::shared_ptr<QueuedTask>& node) {
    if (node->visit == mark_) return;
    node->visit = mark_;
    nodes_.push_back(node);
  }
  void add_producer(const Buffer& buffer) {
    if (buffer.is(Buffer::State::pending)) add(buffer.producer);
  }

  QueuedTasks finish() {
    for (std::size_t next = 0; next < nodes_.size(); ++next) {
      for (const Value& input : nodes_[next]->task.inputs) {
        if (input.present()) add_producer(*input.buffer);
      }
    }
    const auto earlier = [](const auto& a, const auto& b) { return a->sequence < b->sequence; };
    if (!std::is_sorted(nodes_.begin(), nodes_.end(), earlier)) std::sort(nodes_.begin(), nodes_.end(), earlier);
    return std::move(nodes_);
  }

 private:
  std::uint64_t mark_;
  QueuedTasks nodes_;
};

bool is_drained(const QueuedTask& node, const PoolState* except) {
  if (node.failed) return false;
  if (node.pool == nullptr) return true;
  return node.pool != except && std::any_of(node.results.begin(), node.results.end(), [](const auto& result) {
           const std::shared_ptr<Buffer> buffer = result.lock();
           return buffer != nullptr && !buffer->pool_was_reset();
         });
}

void prune_queue(GraphThread& thread) {
  auto& queue = thread.queue;
  queue.erase(std::remove_if(queue.begin(), queue.end(), [](const auto& entry) { return entry.expired(); }),
              queue.end());
  thread.prune_at = queue.size() + queue.size() / 4 + 256;
}

}  // namespace

GraphThread::GraphThread() {
  static std::atomic<std::uint64_t> threads_seen{0};
  token = ++threads_seen;
}

QueuedTasks nodes_behind(Span<Buffer*> buffers) {
  NodeWalk walk;
  for (const Buffer* buffer : buffers) walk.add_producer(*buffer);
  return walk.finish();
}

QueuedTasks nodes_to_drain(const PoolState* pool) {
  NodeWalk walk;
  for (const std::weak_ptr<QueuedTask>& entry : graph_thread().queue) {
    const std::shared_ptr<QueuedTask> node = entry.lock();
    if (node != nullptr && is_drained(*node, pool)) walk.add(node);
  }
  return walk.finish();
}

std::vector<QueuedTasks> split_by_device(QueuedTasks nodes) {
  std::vector<QueuedTasks> groups;
  while (!nodes.empty()) {
    const DeviceState* device = nodes.front()->task.device;
    QueuedTasks others;
    for (std::shared_ptr<QueuedTask>& node : nodes) {
      if (node->task.device != device) others.push_back(std::move(node));
    }
    nodes.erase(std::remove(nodes.begin(), nodes.end(), nullptr), nodes.end());
    groups.push_back(std::exchange(nodes, std::move(others)));
  }
  return groups;
}

void launch_nodes(QueuedTasks nodes, LaunchSite site) {
  for (QueuedTasks& group : split_by_device(std::move(nodes))) launch_on_one_device(std::move(group), site);
  auto& queue = graph_thread().queue;
  while (!queue.empty() && queue.back().expired()) queue.pop_back();
}

void compute(Span<Buffer*> buffers, LaunchSite site) {
  if (std::any_of(buffers.begin(), buffers.end(), [](Buffer* buffer) { return buffer->is(Buffer::State::pending); })) {
    launch_nodes(nodes_behind(buffers), site);
  }
}

void drain_if_overlong(GraphThread& thread) {
  if (thread.queue.size() < thread.prune_at) return;
  prune_queue(thread);
  if (thread.queue.size() < kLongestQueue) return;
  drain();
  prune_queue(thread);
}

}  // namespace torshq::detail
