#include "embedding/heap.hpp"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <new>

#include "base/host.hpp"

namespace torshq::testing {
namespace {

std::atomic<std::int64_t> requests{0}, blocks{0}, still_granted{0};
std::atomic<bool> armed{false};
std::atomic<Heap> failing_heap{Heap::operator_new};

void* allocate(Heap heap, std::size_t bytes, std::size_t alignment) noexcept {
  ++requests;
  if (armed && heap == failing_heap) {
    const std::int64_t left = still_granted--;
    if (left == 0 || (left < 0 && (heap == Heap::allocator || std::uncaught_exceptions() > 0))) return nullptr;
  }
  void* memory = nullptr;
  if (posix_memalign(&memory, std::max(alignment, sizeof memory), std::max<std::size_t>(bytes, 1)) != 0) return nullptr;
  ++blocks;
  return memory;
}

void* allocate_or_throw(std::size_t bytes, std::size_t alignment) {
  void* memory = allocate(Heap::operator_new, bytes, alignment);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}

void release(void* memory) noexcept {
  if (memory != nullptr) --blocks;
  std::free(memory);
}

}  // namespace

CountedTensorMemory::CountedTensorMemory() {
  set_allocator({[](std::size_t bytes, std::size_t alignment) { return allocate(Heap::allocator, bytes, alignment); },
                 [](void* memory, std::size_t /*bytes*/) { release(memory); }});
}
CountedTensorMemory::~CountedTensorMemory() { set_allocator({}); }

std::int64_t allocations_so_far() { return requests; }
std::int64_t live_blocks() { return blocks; }

AllocationFault::AllocationFault(Heap heap, std::int64_t granted) {
  failing_heap = heap;
  still_granted = granted;
  armed = true;
}
AllocationFault::~AllocationFault() { armed = false; }

bool fault_struck() { return still_granted < 0; }

}  // namespace torshq::testing

using torshq::testing::allocate_or_throw;
using torshq::testing::release;

// The forms for arrays call these.
void* operator new(std::size_t bytes) { return allocate_or_throw(bytes, alignof(std::max_align_t)); }
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return allocate_or_throw(bytes, static_cast<std::size_t>(alignment));
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return torshq::testing::allocate(torshq::testing::Heap::operator_new, bytes, alignof(std::max_align_t));
}
void operator delete(void* memory) noexcept { release(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { release(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { release(memory); }
void operator delete(void* memory, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept { release(memory); }
