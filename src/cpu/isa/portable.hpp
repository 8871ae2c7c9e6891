// The vector vocabulary in plain C++. It is also the definition: every instruction set has these names and results.
#pragma once
#include <cmath>
#include <cstdint>
#include <utility>

#include "base/half.hpp"
#include "cpu/isa/isa.hpp"

#if TORSHQ_X86
#include <emmintrin.h>
#endif

namespace torshq::detail::portable {

inline constexpr Isa kIsa = Isa::portable;
inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 16;

template <class T>
struct Lanes {
  T raw[kLanes];
};
using F32 = Lanes<float>;
using I32 = Lanes<std::int32_t>;
using Mask = Lanes<std::uint32_t>;  // all ones or all zeros

// A vector whose lane i is the expression.
#define TORSHQ_LANEWISE(Vector, expression)                      \
  Vector result;                                                 \
  for (int i = 0; i < kLanes; ++i) result.raw[i] = (expression); \
  return result

TORSHQ_INLINE std::uint32_t as_unsigned(std::int32_t a) { return static_cast<std::uint32_t>(a); }
TORSHQ_INLINE std::int32_t as_signed(std::uint32_t a) { return static_cast<std::int32_t>(a); }
TORSHQ_INLINE std::uint32_t all_bits_if(bool condition) { return condition ? ~0U : 0U; }

TORSHQ_INLINE F32 splat(float a) { return {{a, a, a, a}}; }
TORSHQ_INLINE I32 splat(std::int32_t a) { return {{a, a, a, a}}; }
TORSHQ_INLINE I32 lane_numbers() { return {{0, 1, 2, 3}}; }

// Memory needs no alignment. Narrow integers are widened to I32, and stored as its low bits.
TORSHQ_INLINE F32 load(const float* from) { return {{from[0], from[1], from[2], from[3]}}; }
template <class Integer>
TORSHQ_INLINE I32 load(const Integer* from) {
  return {{from[0], from[1], from[2], from[3]}};
}
template <class T, class Lane>
TORSHQ_INLINE void store(T* to, Lanes<Lane> a) {
  for (int i = 0; i < kLanes; ++i) to[i] = static_cast<T>(a.raw[i]);
}
// These touch only the first `count` elements, from 0 to kLanes. The other lanes load as 0.
template <class T>
TORSHQ_INLINE auto load_first(const T* from, int count) {
  T lanes[kLanes] = {};
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) lanes[i] = from[i];
  }
  return load(lanes);
}
template <class T, class Lane>
TORSHQ_INLINE void store_first(T* to, Lanes<Lane> a, int count) {
  for (int i = 0; i < kLanes; ++i) {
    if (i < count) to[i] = static_cast<T>(a.raw[i]);
  }
}
TORSHQ_INLINE F32 load_f16(const std::uint16_t* from) { TORSHQ_LANEWISE(F32, f16_to_float(from[i])); }
TORSHQ_INLINE void store_f16(std::uint16_t* to, F32 a) {
  for (int i = 0; i < kLanes; ++i) to[i] = float_to_f16(a.raw[i]);
}

TORSHQ_INLINE I32 to_bits(F32 a) { return bit_cast<I32>(a); }
TORSHQ_INLINE F32 from_bits(I32 a) { return bit_cast<F32>(a); }
TORSHQ_INLINE F32 to_float(I32 a) { TORSHQ_LANEWISE(F32, static_cast<float>(a.raw[i])); }
// Truncates. The result is unspecified for NaN and beyond the range of an int32.
TORSHQ_INLINE I32 to_int(F32 a) {
  TORSHQ_LANEWISE(I32, static_cast<std::int32_t>(std::fabs(a.raw[i]) < 0x1p31F ? a.raw[i] : -0x1p31F));
}

// Integers wrap.
TORSHQ_INLINE I32 operator+(I32 a, I32 b) {
  TORSHQ_LANEWISE(I32, as_signed(as_unsigned(a.raw[i]) + as_unsigned(b.raw[i])));
}
TORSHQ_INLINE I32 operator-(I32 a, I32 b) {
  TORSHQ_LANEWISE(I32, as_signed(as_unsigned(a.raw[i]) - as_unsigned(b.raw[i])));
}
TORSHQ_INLINE I32 operator*(I32 a, I32 b) {
  TORSHQ_LANEWISE(I32, as_signed(as_unsigned(a.raw[i]) * as_unsigned(b.raw[i])));
}
TORSHQ_INLINE I32 operator&(I32 a, I32 b) { TORSHQ_LANEWISE(I32, a.raw[i] & b.raw[i]); }
TORSHQ_INLINE I32 operator|(I32 a, I32 b) { TORSHQ_LANEWISE(I32, a.raw[i] | b.raw[i]); }
TORSHQ_INLINE I32 operator^(I32 a, I32 b) { TORSHQ_LANEWISE(I32, a.raw[i] ^ b.raw[i]); }
TORSHQ_INLINE I32 operator<<(I32 a, int count) { TORSHQ_LANEWISE(I32, as_signed(as_unsigned(a.raw[i]) << count)); }
TORSHQ_INLINE I32 operator>>(I32 a, int count) { TORSHQ_LANEWISE(I32, a.raw[i] >> count); }
TORSHQ_INLINE I32 shift_right_unsigned(I32 a, int count) {
  TORSHQ_LANEWISE(I32, as_signed(as_unsigned(a.raw[i]) >> count));
}

TORSHQ_INLINE F32 operator+(F32 a, F32 b) { TORSHQ_LANEWISE(F32, a.raw[i] + b.raw[i]); }
TORSHQ_INLINE F32 operator-(F32 a, F32 b) { TORSHQ_LANEWISE(F32, a.raw[i] - b.raw[i]); }
TORSHQ_INLINE F32 operator/(F32 a, F32 b) { TORSHQ_LANEWISE(F32, a.raw[i] / b.raw[i]); }
// Always rounds: it never contracts with a following addition, whatever the compiler's flags.
TORSHQ_INLINE F32 operator*(F32 a, F32 b) {
  F32 product;
  for (int i = 0; i < kLanes; ++i) product.raw[i] = a.raw[i] * b.raw[i];
  TORSHQ_KEEP_ROUNDED(product);
  return product;
}

// Always rounds once. It is never left to the compiler, which could choose anew in each kernel.
#if defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(__ARM_FEATURE_FMA)
TORSHQ_INLINE F32 mul_add(F32 a, F32 b, F32 c) { TORSHQ_LANEWISE(F32, std::fma(a.raw[i], b.raw[i], c.raw[i])); }
#else
// The product is exact as a double. A sum that is not is rounded to odd, so that narrowing it rounds as if once.
TORSHQ_NOINLINE inline F32 mul_add_through_odd(F32 a, F32 b, F32 c) {
  F32 result;
  for (int i = 0; i < kLanes; ++i) {
    const double product = double{a.raw[i]} * double{b.raw[i]}, term = c.raw[i], sum = product + term;
    const double taken = sum - product, lost = (product - (sum - taken)) + (term - taken);
    auto bits = bit_cast<std::uint64_t>(sum);
    if (lost < 0 || lost > 0) bits = (bits - ((lost < 0) != (sum < 0) ? 1 : 0)) | 1U;
    result.raw[i] = static_cast<float>(bit_cast<double>(bits));
  }
  return result;
}
// Rounding twice can only go wrong where the double is inexact and halfway between two floats, and so ends in 28 zeros.
// Compilers do not vectorize the test, so it is also written in SSE2, which every x86-64 has.
TORSHQ_INLINE F32 mul_add(F32 a, F32 b, F32 c) {
  F32 result;
#if TORSHQ_X86
  __m128 x = _mm_loadu_ps(a.raw), y = _mm_loadu_ps(b.raw), z = _mm_loadu_ps(c.raw), halves[2];
  __m128d doubts = _mm_setzero_pd();
  TORSHQ_UNROLL
  for (__m128& half : halves) {
    const __m128d product = _mm_mul_pd(_mm_cvtps_pd(x), _mm_cvtps_pd(y)), term = _mm_cvtps_pd(z);
    const __m128d sum = _mm_add_pd(product, term);
    const __m128d inexact =
        _mm_or_pd(_mm_cmpneq_pd(_mm_sub_pd(sum, product), term), _mm_cmpneq_pd(_mm_sub_pd(sum, term), product));
    const __m128i ends_in_zeros = _mm_cmpeq_epi32(_mm_slli_epi32(_mm_castpd_si128(sum), 4), _mm_setzero_si128());
    doubts = _mm_or_pd(doubts, _mm_and_pd(inexact, _mm_castsi128_pd(ends_in_zeros)));
    half = _mm_cvtpd_ps(sum);
    x = _mm_movehl_ps(x, x);
    y = _mm_movehl_ps(y, y);
    z = _mm_movehl_ps(z, z);
  }
  _mm_storeu_ps(result.raw, _mm_movelh_ps(halves[0], halves[1]));
  const int doubt = _mm_movemask_ps(_mm_castpd_ps(doubts)) & 0b0101;  // the doubles' lower words
#else
  std::uint32_t doubt = 0;
  for (int i = 0; i < kLanes; ++i) {
    const double product = double{a.raw[i]} * double{b.raw[i]}, term = c.raw[i], sum = product + term;
    result.raw[i] = static_cast<float>(sum);
    doubt |= (all_bits_if(sum - product != term) | all_bits_if(sum - term != product)) &
             all_bits_if((bit_cast<std::uint64_t>(sum) & 0xFFFFFFFU) == 0);
  }
#endif
  return doubt != 0 ? mul_add_through_odd(a, b, c) : result;
}
#endif
TORSHQ_INLINE F32 sqrt(F32 a) { TORSHQ_LANEWISE(F32, std::sqrt(a.raw[i])); }
TORSHQ_INLINE F32 floor(F32 a) { TORSHQ_LANEWISE(F32, std::floor(a.raw[i])); }
TORSHQ_INLINE F32 ceil(F32 a) { TORSHQ_LANEWISE(F32, std::ceil(a.raw[i])); }

// Both give b when the two compare equal, or when either is NaN.
template <class T>
TORSHQ_INLINE Lanes<T> min(Lanes<T> a, Lanes<T> b) {
  TORSHQ_LANEWISE(Lanes<T>, a.raw[i] < b.raw[i] ? a.raw[i] : b.raw[i]);
}
template <class T>
TORSHQ_INLINE Lanes<T> max(Lanes<T> a, Lanes<T> b) {
  TORSHQ_LANEWISE(Lanes<T>, a.raw[i] > b.raw[i] ? a.raw[i] : b.raw[i]);
}

template <class T>
TORSHQ_INLINE Mask operator==(Lanes<T> a, Lanes<T> b) {
  TORSHQ_LANEWISE(Mask, all_bits_if(a.raw[i] == b.raw[i]));
}
template <class T>
TORSHQ_INLINE Mask operator<(Lanes<T> a, Lanes<T> b) {
  TORSHQ_LANEWISE(Mask, all_bits_if(a.raw[i] < b.raw[i]));
}
TORSHQ_INLINE Mask operator!=(F32 a, F32 b) { TORSHQ_LANEWISE(Mask, all_bits_if(a.raw[i] != b.raw[i])); }
TORSHQ_INLINE Mask operator<=(F32 a, F32 b) { TORSHQ_LANEWISE(Mask, all_bits_if(a.raw[i] <= b.raw[i])); }
TORSHQ_INLINE Mask operator&(Mask a, Mask b) { TORSHQ_LANEWISE(Mask, a.raw[i] & b.raw[i]); }
TORSHQ_INLINE Mask operator|(Mask a, Mask b) { TORSHQ_LANEWISE(Mask, a.raw[i] | b.raw[i]); }
TORSHQ_INLINE Mask operator~(Mask a) { TORSHQ_LANEWISE(Mask, ~a.raw[i]); }
TORSHQ_INLINE bool any(Mask a) { return (a.raw[0] | a.raw[1] | a.raw[2] | a.raw[3]) != 0; }

template <class T>
TORSHQ_INLINE Lanes<T> select(Mask where, Lanes<T> yes, Lanes<T> no) {
  return bit_cast<Lanes<T>>((where & bit_cast<Mask>(yes)) | (~where & bit_cast<Mask>(no)));
}

// Half to even. Floats from 2^23 up have no fraction, so adding that much rounds it away.
TORSHQ_INLINE F32 round(F32 a) {
  const I32 sign = to_bits(a) & splat(INT32_MIN);
  const F32 size = from_bits(to_bits(a) ^ sign), whole = splat(0x1p23F);
  return select(size < whole, from_bits(to_bits(size + whole - whole) | sign), a);
}

TORSHQ_INLINE float first_lane(F32 a) { return a.raw[0]; }
// Lane i takes lane i ^ distance, for a power of two below kLanes.
TORSHQ_INLINE F32 swap_lanes(F32 a, int distance) { TORSHQ_LANEWISE(F32, a.raw[i ^ distance]); }
TORSHQ_INLINE float sum_lanes(F32 a) { return (a.raw[0] + a.raw[2]) + (a.raw[1] + a.raw[3]); }

TORSHQ_INLINE void transpose(F32 (&rows)[kLanes]) {
  for (int row = 1; row < kLanes; ++row) {
    for (int column = 0; column < row; ++column) std::swap(rows[row].raw[column], rows[column].raw[row]);
  }
}

#undef TORSHQ_LANEWISE

}  // namespace torshq::detail::portable
