// Each device's back end, and the cache of its memory blocks.
#pragma once
#include <cstddef>
#include <utility>

#include "base/device.hpp"
#include "kernels/backend.hpp"
#include "plan/memory.hpp"

namespace torshq::detail {

class BlockCache;

// One for each device in use. Never destroyed.
struct DeviceState {
  Device device;
  Backend& backend;
  BlockCache& cache;

  bool is_host() const { return device.is_cpu(); }
};

DeviceState& device_state(Device device);
// A new device, for a back end that is never destroyed.
Device register_backend(Backend& backend);

// Device memory, which goes back to the cache.
class MemoryBlock {
 public:
  MemoryBlock() = default;
  // An arena is the temporaries of one launch: any idle arena that is large enough serves. Throws when out of memory.
  enum class Use { tensor, arena };
  MemoryBlock(DeviceState& device, std::size_t bytes, Use use = Use::tensor);
  MemoryBlock(MemoryBlock&& other) noexcept { swap(other); }
  MemoryBlock& operator=(MemoryBlock other) noexcept {
    swap(other);
    return *this;
  }
  ~MemoryBlock() {
    if (data_ != nullptr) give_back();
  }

  std::byte* data() const { return data_; }

 private:
  friend class BlockCache;
  void give_back() noexcept;
  void swap(MemoryBlock& other) noexcept {
    std::swap(cache_, other.cache_);
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    std::swap(capacity_, other.capacity_);
    std::swap(use_, other.use_);
  }

  BlockCache* cache_ = nullptr;
  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0, capacity_ = 0;
  Use use_ = Use::tensor;
};

}  // namespace torshq::detail
