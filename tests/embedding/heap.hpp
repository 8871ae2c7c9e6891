// This program's operator new and an Allocator, which count their blocks and fail on request.
#pragma once
#include <cstdint>

#include "base/scoped.hpp"

namespace torshq::testing {

enum class Heap { operator_new, allocator };

// While it lives, tensor memory comes from the counting Allocator.
class CountedTensorMemory : detail::Pinned {
 public:
  [[nodiscard]] CountedTensorMemory();
  ~CountedTensorMemory();
};

std::int64_t allocations_so_far();  // from both heaps, on all threads
std::int64_t live_blocks();

// While it lives, the heap grants so many requests and refuses the next. Operator new then recovers, which shows up
// code that swallows the failure, but refuses destructors that unwind. The Allocator stays empty, as a cache retries.
class AllocationFault : detail::Pinned {
 public:
  [[nodiscard]] AllocationFault(Heap heap, std::int64_t granted);
  ~AllocationFault();
};
bool fault_struck();  // the last one

}  // namespace torshq::testing
