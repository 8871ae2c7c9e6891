// A valid model may compute an index or a shape from a tensor of any size. Running out of memory is then the answer.
#pragma once
#include <cstdlib>

#include "base/host.hpp"

namespace torshq::detail::properties {

inline void refuse_large_allocations() {
  const auto allocate = [](std::size_t bytes, std::size_t alignment) {
    return bytes > (16U << 20U) ? nullptr : std::aligned_alloc(alignment, aligned_size(bytes));
  };
  set_allocator({allocate, [](void* memory, std::size_t /*bytes*/) { std::free(memory); }});
}

}  // namespace torshq::detail::properties
