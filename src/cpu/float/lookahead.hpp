// Fetching what the next stage will read or write while this one multiplies.
//
// Packing, copying and transforming are short bursts that do nothing but wait for memory, and tiles are long stretches
// that leave memory idle. So a driver lists the memory of its next burst, and tiles prefetch a few lines of the list
// every few steps. It is only a hint: what does not fit in the list, or in the time, is fetched when it is needed.
#pragma once
#include "cpu/float/ranges.hpp"
#include "cpu/isa/isa.hpp"

#if TORSHQ_X86 && defined(_MSC_VER)
#include <xmmintrin.h>
#endif

namespace torshq::detail::f32 {

// Into the second-level cache.
TORSHQ_INLINE void prefetch([[maybe_unused]] std::uintptr_t address) {
#if defined(__GNUC__) || defined(__clang__)
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
#elif TORSHQ_X86
  _mm_prefetch(reinterpret_cast<const char*>(address), _MM_HINT_T1);
#endif
}

class Lookahead {
 public:
  static constexpr Index kSteps = 16;  // of a tile, between calls of advance()

  explicit Lookahead(Scratch& scratch) : runs_(scratch.take<Run>(kMostRuns)) {}

  void clear() {
    count_ = taken_ = floats_ = pace_ = 0;
    current_ = {};
  }

  void add(const float* first, Index floats) {
    Run* const last = count_ > 0 ? runs_ + count_ - 1 : nullptr;
    if (last != nullptr && address(first) >= last->next && address(first) <= last->end) {
      const std::uintptr_t end = std::max(last->end, address(first + floats));
      floats_ += static_cast<Index>((end - last->end) / sizeof(float));
      last->end = end;
    } else if (count_ < kMostRuns) {
      runs_[count_++] = {address(first) & ~(kLineBytes - 1), address(first + floats)};
      floats_ += floats + kLineFloats / 2;
    }
  }

  void add_rows(const float* first, Index stride, Index rows, Index floats) {
    if (rows > 0 && stride <= floats + kLineFloats) return add(first, (rows - 1) * stride + floats);
    for (Index row = 0; row < rows; ++row) add(first + row * stride, floats);
  }

  // Spreads the list over this many tiles of this depth.
  void spread_over(Index tiles, Index depth) {
    const Index calls = std::max<Index>(1, tiles * divide_up(depth, kSteps));
    pace_ = std::min(divide_up(floats_, calls * kLineFloats), kFastestPace);
  }

  // Null when there is nothing to fetch.
  Lookahead* if_any() { return pace_ > 0 ? this : nullptr; }

  TORSHQ_INLINE void advance() {
    for (Index left = pace_; left > 0; --left, current_.next += kLineBytes) {
      if (current_.next >= current_.end) {
        if (taken_ == count_) return void(pace_ = 0);
        current_ = runs_[taken_++];
      }
      prefetch(current_.next);
    }
  }

 private:
  struct Run {
    std::uintptr_t next, end;
  };
  static constexpr Index kMostRuns = 1024, kFastestPace = 64;
  static constexpr std::uintptr_t kLineBytes = kLineFloats * sizeof(float);

  static std::uintptr_t address(const float* data) { return reinterpret_cast<std::uintptr_t>(data); }

  Run* runs_;
  Run current_ = {};
  Index count_ = 0, taken_ = 0, floats_ = 0, pace_ = 0;
};

}  // namespace torshq::detail::f32
