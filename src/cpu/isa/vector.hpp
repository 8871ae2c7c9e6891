// All that a kernel text builds on, for every instruction set: the vocabulary (see portable.hpp), and the arithmetic
// that must give the same bits in every kernel (see math.inc).
#pragma once
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "base/half.hpp"
#include "cpu/isa/avx2.hpp"
#include "cpu/isa/avx512.hpp"
#include "cpu/isa/neon.hpp"
#include "cpu/isa/portable.hpp"

namespace torshq::detail {

inline constexpr int kMostLanes = 16;
inline constexpr float kInfiniteFloat = std::numeric_limits<float>::infinity();
inline constexpr float kNanFloat = std::numeric_limits<float>::quiet_NaN();

inline constexpr std::int64_t kCacheLine = 64;

// Starts to load the cache line that lies `bytes` further on. It is only a hint, so that may be past the end.
TORSHQ_INLINE void prefetch_ahead(const void* data, std::int64_t bytes) {
  [[maybe_unused]] const auto* line =
      reinterpret_cast<const char*>(reinterpret_cast<std::uintptr_t>(data) + static_cast<std::uintptr_t>(bytes));
#if defined(__GNUC__) || defined(__clang__)
  __builtin_prefetch(line);
#elif TORSHQ_X86
  _mm_prefetch(line, _MM_HINT_T0);
#endif
}

// As prefetch_ahead, for what is wanted so much later that it should stay out of the nearest cache.
TORSHQ_INLINE void prefetch_far_ahead(const void* data, std::int64_t bytes) {
#if defined(__GNUC__) || defined(__clang__)
  __builtin_prefetch(bit_cast<const void*>(bit_cast<std::uintptr_t>(data) + static_cast<std::uintptr_t>(bytes)), 0, 2);
#else
  prefetch_ahead(data, bytes);
#endif
}

}  // namespace torshq::detail

#define TORSHQ_KERNEL_TEXT "cpu/isa/math.inc"
#include "cpu/isa/each.inc"
