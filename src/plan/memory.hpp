// Tensor memory: what is in use, and pools.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>

#include "base/device.hpp"
#include "base/scoped.hpp"

namespace torshq {
namespace detail {
struct PoolState;
}  // namespace detail

// For all threads together. Wrapped memory, mapped files and CPU tensors of up to 64 bytes are not counted.
struct MemoryStats {
  std::size_t bytes_in_use = 0;  // tensors, pools, and the temporaries of launches that are running
  std::size_t bytes_peak = 0;    // the most in use since reset_peak_memory()
  std::size_t bytes_cached = 0;  // free, and kept for reuse
  std::int64_t allocations = 0;  // blocks asked of the system so far
};
MemoryStats memory_stats(Device device = Device::cpu());
void reset_peak_memory(Device device = Device::cpu());
// Returns the cached blocks to the system. For the CPU it also drops the plans, and the weights packed for them.
void release_cached_memory(Device device = Device::cpu());

// Waits until the device has done all that was launched. Reading a tensor waits by itself.
void synchronize(Device device);

// A fixed arena for the results of one pass. Parameters, gradients and assigned values never live in it.
class Pool : detail::Pinned {
 public:
  explicit Pool(std::size_t bytes, Device device = Device::cpu());
  ~Pool();  // its memory stays until its last tensor goes

  // Using one of its tensors afterwards throws. Pending tensors outside the pool are computed first.
  void reset();
  std::size_t capacity() const;
  std::size_t bytes_in_use() const;

 private:
  friend class PoolScope;
  std::shared_ptr<detail::PoolState> state_;
};

class PoolScope : detail::Pinned {
 public:
  [[nodiscard]] explicit PoolScope(Pool& pool);
  // Results go outside any pool.
  [[nodiscard]] explicit PoolScope(std::nullptr_t);
  ~PoolScope();

 private:
  std::shared_ptr<detail::PoolState> outer_;
};

}  // namespace torshq
