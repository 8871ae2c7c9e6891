#include "plan/block_cache.hpp"

#include <algorithm>

#include "base/host.hpp"
#include "base/out_of_memory.hpp"

namespace torshq::detail {
namespace {

// Sizes are rounded up to one of eight classes in each doubling, which wastes at most an eighth.
struct SizeClass {
  static constexpr std::size_t kPerDoubling = 8;
  static constexpr std::size_t kCount = kPerDoubling * 64;

  explicit SizeClass(std::size_t bytes) {
    std::size_t units = std::max<std::size_t>(bytes, 1) - 1;
    std::size_t unit = kAlignment;
    for (units /= kAlignment; units >= 2 * kPerDoubling; units /= 2) {
      unit *= 2;
      index += kPerDoubling;
    }
    index += units;
    capacity = (units + 1) * unit;
  }

  std::size_t index = 0, capacity = 0;
};

}  // namespace

BlockCache::BlockCache(Device device, Backend& backend)
    : device_(device), backend_(backend), size_classes_(SizeClass::kCount) {}

BlockCache::Shelf& BlockCache::shelf_for(const MemoryBlock& block) {
  return block.use_ == MemoryBlock::Use::arena ? arenas_ : size_classes_[SizeClass(block.bytes_).index];
}

void BlockCache::acquire(MemoryBlock& block) {
  if (block.bytes_ > ~std::size_t{0} / 4)
    fail_for_memory("out of memory on ", device_, ": ", byte_count(block.bytes_), " needed");
  const GraphLock lock(mutex_);
  Shelf& shelf = shelf_for(block);
  const auto fits = [&](const Idle& idle) { return idle.capacity >= block.bytes_; };
  const auto found = std::find_if(shelf.idle.rbegin(), shelf.idle.rend(), fits);
  if (found != shelf.idle.rend()) {
    block.data_ = found->data;
    block.capacity_ = found->capacity;
    stats_.bytes_cached -= found->capacity;
    shelf.idle.erase(std::next(found).base());
  } else {
    while (!shelf.idle.empty()) release_oldest(shelf);  // arenas that were outgrown
    if (shelf.idle.capacity() <= shelf.lent) shelf.idle.reserve(2 * shelf.lent + 1);
    block.capacity_ = SizeClass(block.bytes_).capacity;
    ++shelf.lent;  // holds its room on the shelf meanwhile
    const AtExit uncount([&] { --shelf.lent; });
    block.data_ = allocate(block.capacity_);
  }
  ++shelf.lent;
  stats_.bytes_in_use += block.bytes_;
  stats_.bytes_peak = std::max(stats_.bytes_peak, stats_.bytes_in_use);
  most_ever_in_use_ = std::max(most_ever_in_use_, stats_.bytes_in_use);
}

// Only a miss trims the cache, so a loop that has stopped missing keeps all that it needs.
std::byte* BlockCache::allocate(std::size_t capacity) {
  constexpr std::size_t kAlwaysKept = std::size_t{16} << 20U;
  const std::size_t wanted = stats_.bytes_in_use + capacity;
  shrink_to(2 * std::max(most_ever_in_use_, wanted) - wanted + kAlwaysKept);
  const auto ask = [&] {
    const GraphUnlock unlocked(mutex_);
    return backend_.allocate(capacity);
  };
  void* memory = ask();
  if (memory == nullptr && stats_.bytes_cached > 0) {
    shrink_to(0);
    memory = ask();
  }
  if (memory == nullptr) {
    fail_for_memory("out of memory on ", device_, ": ", byte_count(capacity), " needed, with ",
                    byte_count(stats_.bytes_in_use), " in use");
  }
  ++stats_.allocations;
  return static_cast<std::byte*>(memory);
}

void BlockCache::give_back(const MemoryBlock& block) noexcept {
  const GraphLock lock(mutex_);
  Shelf& shelf = shelf_for(block);
  shelf.idle.push_back({block.data_, block.capacity_, ++clock_});
  --shelf.lent;
  stats_.bytes_in_use -= block.bytes_;
  stats_.bytes_cached += block.capacity_;
}

void BlockCache::release_oldest(Shelf& shelf) {
  const Idle oldest = shelf.idle.front();
  stats_.bytes_cached -= oldest.capacity;
  shelf.idle.erase(shelf.idle.begin());
  const GraphUnlock unlocked(mutex_);
  backend_.release(oldest.data);
}

void BlockCache::shrink_to(std::size_t bytes_cached) {
  while (stats_.bytes_cached > bytes_cached) {
    Shelf* oldest = &arenas_;
    for (Shelf& shelf : size_classes_) {
      if (shelf.idle.empty()) continue;
      if (oldest->idle.empty() || shelf.idle.front().since < oldest->idle.front().since) oldest = &shelf;
    }
    release_oldest(*oldest);
  }
}

MemoryStats BlockCache::stats() {
  const GraphLock lock(mutex_);
  return stats_;
}

void BlockCache::reset_peak() {
  const GraphLock lock(mutex_);
  stats_.bytes_peak = stats_.bytes_in_use;
}

void BlockCache::release_idle() {
  const GraphLock lock(mutex_);
  shrink_to(0);
  const auto release_list = [](Shelf& shelf) {
    if (shelf.lent == 0) shelf = Shelf();
  };
  std::for_each(size_classes_.begin(), size_classes_.end(), release_list);
  release_list(arenas_);
}

MemoryBlock::MemoryBlock(DeviceState& device, std::size_t bytes, Use use)
    : cache_(&device.cache), bytes_(bytes), use_(use) {
  cache_->acquire(*this);
}

void MemoryBlock::give_back() noexcept { cache_->give_back(*this); }

}  // namespace torshq::detail
