// All that a kernel text builds on, for every instruction set: the vocabulary (see portable.hpp), and the arithmetic
// that must give the same bits in every kernel (see math.inc).
#pragma once
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#include "cpu/isa/avx2.hpp"
#include "cpu/isa/avx512.hpp"
#include "cpu/isa/portable.hpp"

namespace torshq::detail {

inline constexpr int kMostLanes = 16;
inline constexpr float kInfiniteFloat = std::numeric_limits<float>::infinity();

}  // namespace torshq::detail

#define TORSHQ_KERNEL_TEXT "cpu/isa/math.inc"
#include "cpu/isa/each.inc"
