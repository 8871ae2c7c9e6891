#include "plan/memory.hpp"
#include "plan/queue.hpp"

namespace torshq {

Pool::Pool(std::size_t bytes, Device device) {
  detail::DeviceState& home = detail::device_state(device);
  state_ = std::make_shared<detail::PoolState>(detail::PoolState{home, detail::MemoryBlock(home, bytes), bytes});
}

Pool::~Pool() = default;

void Pool::reset() {
  // Gradients and assigned values may still be waiting to read the pool's tensors.
  detail::launch_nodes(detail::nodes_to_drain(state_.get()), detail::LaunchSite::deferred_graph);
  state_->used = 0;
  ++state_->generation;
}

std::size_t Pool::capacity() const { return state_->capacity; }
std::size_t Pool::bytes_in_use() const { return state_->used; }

PoolScope::PoolScope(Pool& pool) : outer_(std::exchange(detail::graph_thread().pool, pool.state_)) {}
PoolScope::PoolScope(std::nullptr_t) : outer_(std::exchange(detail::graph_thread().pool, nullptr)) {}
PoolScope::~PoolScope() { detail::graph_thread().pool = std::move(outer_); }

}  // namespace torshq
