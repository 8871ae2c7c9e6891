// Keeps a device's freed blocks for reuse, since fresh memory is slow on a GPU and, page by page, on a CPU too.
#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

#include "plan/devices.hpp"
#include "plan/lock.hpp"

namespace torshq::detail {

class BlockCache : Pinned {
 public:
  BlockCache(Device device, Backend& backend);

  // Fills in the block's memory and capacity, for its bytes and use.
  void acquire(MemoryBlock& block);
  void give_back(const MemoryBlock& block) noexcept;

  MemoryStats stats();
  void reset_peak();
  void release_idle();

 private:
  struct Idle {
    std::byte* data;
    std::size_t capacity;
    std::uint64_t since;
  };
  // The oldest block comes first. `idle` has room for all that are lent, so that giving one back cannot fail.
  struct Shelf {
    std::vector<Idle> idle;
    std::size_t lent = 0;
  };

  Shelf& shelf_for(const MemoryBlock& block);
  // These let go of the mutex around each call to the back end. The host's allocator may be waiting for a fork(), which
  // in its turn waits for the mutex.
  std::byte* allocate(std::size_t capacity);
  void release_oldest(Shelf& shelf);
  void shrink_to(std::size_t bytes_cached);

  Device device_;
  Backend& backend_;
  GraphMutex mutex_;
  std::vector<Shelf> size_classes_;
  Shelf arenas_;
  MemoryStats stats_;
  std::size_t most_ever_in_use_ = 0;
  std::uint64_t clock_ = 0;
};

}  // namespace torshq::detail
