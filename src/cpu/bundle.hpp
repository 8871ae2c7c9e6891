// Several vectors that go through each step together, and quantizing them, for every instruction set.
//
// An elementary function is one long chain of dependent steps. A processor cannot look far enough ahead to overlap the
// chains of successive vectors, so they are interleaved in the code. Each lane's bits are those of a single vector.
#pragma once
#include "base/threads.hpp"
#include "cpu/isa/vector.hpp"

namespace torshq::detail {

inline constexpr int kMostWays = 4;

struct FloatRows {
  const float* data;
  std::int64_t stride, count, length;
};

// Deals the rows to the team in whole bundles. `first` is the number of a share's first row among all.
void share_rows(const Team& team, const FloatRows& rows, std::int64_t row_cost,
                FunctionRef<void(const FloatRows& share, std::int64_t first)> task);

// What quantize(clip(v)) needs to find bytes without dividing. v / scale lies between v times each of two reciprocals,
// so where both products round to the same whole number, that is the code. Elsewhere the division decides.
struct ByteQuantizer {
  static constexpr float kRounder = 0x1.8p23F;  // adding it rounds to even, into the low bits

  ByteQuantizer(float step, float zero_code, float lo_code, float hi_code, float clip_lo = -kInfiniteFloat,
                float clip_hi = kInfiniteFloat);

  float scale, zero, lo, hi, least_value, greatest_value;
  // NaN for a grid that has no such shortcut. The two products then never agree.
  float reciprocal_below = kNanFloat, reciprocal_above = kNanFloat;
  std::int32_t least_code = 0, greatest_code = 0;  // of the clip's ends
};

}  // namespace torshq::detail

#define TORSHQ_KERNEL_TEXT "cpu/bundle.inc"
#include "cpu/isa/each.inc"
