// The vector vocabulary for AVX2. portable.hpp says what each name means.
#pragma once
#include <cstdint>
#include <cstring>

#include "cpu/isa/isa.hpp"

#if TORSHQ_X86
TORSHQ_BEGIN_INTRINSICS
#include <immintrin.h>
// For these targets Clang declares only what the flags enable. Each of its own headers needs those before it.
#if defined(__clang__) && (defined(_MSC_VER) || defined(__SCE__))
// clang-format off
#include <pmmintrin.h>
#include <tmmintrin.h>
#include <smmintrin.h>
#include <avxintrin.h>
#include <avx2intrin.h>
#include <f16cintrin.h>
#include <fmaintrin.h>
#include <avx512fintrin.h>
#include <avx512vlintrin.h>
#include <avx512bwintrin.h>
#include <avx512dqintrin.h>
#include <avx512vlbwintrin.h>
#include <avx512vldqintrin.h>
// clang-format on
#endif
TORSHQ_END_INTRINSICS

TORSHQ_BEGIN_AVX2
namespace torshq::detail::avx2 {

inline constexpr Isa kIsa = Isa::avx2;
inline constexpr int kLanes = 8;
inline constexpr int kRegisters = 16;

struct F32 {
  __m256 raw;
};
struct I32 {
  __m256i raw;
};
struct Mask {
  __m256 raw;
};

TORSHQ_INLINE F32 splat(float a) { return {_mm256_set1_ps(a)}; }
TORSHQ_INLINE I32 splat(std::int32_t a) { return {_mm256_set1_epi32(a)}; }
TORSHQ_INLINE I32 lane_numbers() { return {_mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)}; }
TORSHQ_INLINE __m256i first_lanes(int count) { return _mm256_cmpgt_epi32(splat(count).raw, lane_numbers().raw); }

TORSHQ_INLINE __m128i load_64_bits(const void* from) { return _mm_loadl_epi64(static_cast<const __m128i*>(from)); }
TORSHQ_INLINE __m128i load_128_bits(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
TORSHQ_INLINE F32 load(const float* from) { return {_mm256_loadu_ps(from)}; }
TORSHQ_INLINE I32 load(const std::int32_t* from) {
  return {_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from))};
}
TORSHQ_INLINE I32 load(const std::uint16_t* from) { return {_mm256_cvtepu16_epi32(load_128_bits(from))}; }
TORSHQ_INLINE I32 load(const std::uint8_t* from) { return {_mm256_cvtepu8_epi32(load_64_bits(from))}; }
TORSHQ_INLINE I32 load(const std::int8_t* from) { return {_mm256_cvtepi8_epi32(load_64_bits(from))}; }
TORSHQ_INLINE F32 load_f16(const std::uint16_t* from) { return {_mm256_cvtph_ps(load_128_bits(from))}; }

TORSHQ_INLINE void store(float* to, F32 a) { _mm256_storeu_ps(to, a.raw); }
TORSHQ_INLINE void store(std::int32_t* to, I32 a) { _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), a.raw); }
TORSHQ_INLINE void store(std::uint16_t* to, I32 a) {
  const __m256i low = _mm256_and_si256(a.raw, _mm256_set1_epi32(0xFFFF));
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
TORSHQ_INLINE void store(std::uint8_t* to, I32 a) {
  const __m256i low = _mm256_shuffle_epi8(a.raw, _mm256_set1_epi32(0x0C080400));
  _mm_storel_epi64(reinterpret_cast<__m128i*>(to),
                   _mm_unpacklo_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
}
TORSHQ_INLINE void store_f16(std::uint16_t* to, F32 a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(a.raw, _MM_FROUND_TO_NEAREST_INT));
}

TORSHQ_INLINE F32 load_first(const float* from, int count) { return {_mm256_maskload_ps(from, first_lanes(count))}; }
template <class Integer>
TORSHQ_INLINE I32 load_first(const Integer* from, int count) {
  if (count == kLanes) return load(from);
  Integer lanes[kLanes] = {};
  for (int lane = 0; lane < count && lane < kLanes; ++lane) lanes[lane] = from[lane];
  return load(lanes);
}
// A masked store is slower than this on AMD's processors.
template <class T, class Vector>
TORSHQ_INLINE void store_first(T* to, Vector a, int count) {
  if (count == kLanes) return store(to, a);
  T lanes[kLanes];
  store(lanes, a);
  if ((count & 4) != 0) std::memcpy(to, lanes, 4 * sizeof(T));
  if ((count & 2) != 0) std::memcpy(to + (count & 4), lanes + (count & 4), 2 * sizeof(T));
  if ((count & 1) != 0) to[count & 6] = lanes[count & 6];
}

TORSHQ_INLINE I32 to_bits(F32 a) { return {_mm256_castps_si256(a.raw)}; }
TORSHQ_INLINE F32 from_bits(I32 a) { return {_mm256_castsi256_ps(a.raw)}; }
TORSHQ_INLINE F32 to_float(I32 a) { return {_mm256_cvtepi32_ps(a.raw)}; }
TORSHQ_INLINE I32 to_int(F32 a) { return {_mm256_cvttps_epi32(a.raw)}; }

TORSHQ_INLINE I32 operator+(I32 a, I32 b) { return {_mm256_add_epi32(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator-(I32 a, I32 b) { return {_mm256_sub_epi32(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator*(I32 a, I32 b) { return {_mm256_mullo_epi32(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator&(I32 a, I32 b) { return {_mm256_and_si256(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator|(I32 a, I32 b) { return {_mm256_or_si256(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator^(I32 a, I32 b) { return {_mm256_xor_si256(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator<<(I32 a, int count) { return {_mm256_slli_epi32(a.raw, count)}; }
TORSHQ_INLINE I32 operator>>(I32 a, int count) { return {_mm256_srai_epi32(a.raw, count)}; }
TORSHQ_INLINE I32 shift_right_unsigned(I32 a, int count) { return {_mm256_srli_epi32(a.raw, count)}; }
TORSHQ_INLINE I32 min(I32 a, I32 b) { return {_mm256_min_epi32(a.raw, b.raw)}; }
TORSHQ_INLINE I32 max(I32 a, I32 b) { return {_mm256_max_epi32(a.raw, b.raw)}; }

TORSHQ_INLINE F32 operator+(F32 a, F32 b) { return {_mm256_add_ps(a.raw, b.raw)}; }
TORSHQ_INLINE F32 operator-(F32 a, F32 b) { return {_mm256_sub_ps(a.raw, b.raw)}; }
TORSHQ_INLINE F32 operator/(F32 a, F32 b) { return {_mm256_div_ps(a.raw, b.raw)}; }
TORSHQ_INLINE F32 operator*(F32 a, F32 b) {
  __m256 product = _mm256_mul_ps(a.raw, b.raw);
  TORSHQ_OPAQUE("+x", product);
  return {product};
}
TORSHQ_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return {_mm256_fmadd_ps(a.raw, b.raw, c.raw)}; }
TORSHQ_INLINE F32 sqrt(F32 a) { return {_mm256_sqrt_ps(a.raw)}; }
TORSHQ_INLINE F32 floor(F32 a) { return {_mm256_round_ps(a.raw, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)}; }
TORSHQ_INLINE F32 ceil(F32 a) { return {_mm256_round_ps(a.raw, _MM_FROUND_TO_POS_INF | _MM_FROUND_NO_EXC)}; }
TORSHQ_INLINE F32 round(F32 a) { return {_mm256_round_ps(a.raw, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)}; }
TORSHQ_INLINE F32 min(F32 a, F32 b) { return {_mm256_min_ps(a.raw, b.raw)}; }
TORSHQ_INLINE F32 max(F32 a, F32 b) { return {_mm256_max_ps(a.raw, b.raw)}; }

TORSHQ_INLINE Mask operator==(F32 a, F32 b) { return {_mm256_cmp_ps(a.raw, b.raw, _CMP_EQ_OQ)}; }
TORSHQ_INLINE Mask operator!=(F32 a, F32 b) { return {_mm256_cmp_ps(a.raw, b.raw, _CMP_NEQ_UQ)}; }
TORSHQ_INLINE Mask operator<(F32 a, F32 b) { return {_mm256_cmp_ps(a.raw, b.raw, _CMP_LT_OQ)}; }
TORSHQ_INLINE Mask operator<=(F32 a, F32 b) { return {_mm256_cmp_ps(a.raw, b.raw, _CMP_LE_OQ)}; }
TORSHQ_INLINE Mask operator==(I32 a, I32 b) { return {_mm256_castsi256_ps(_mm256_cmpeq_epi32(a.raw, b.raw))}; }
TORSHQ_INLINE Mask operator<(I32 a, I32 b) { return {_mm256_castsi256_ps(_mm256_cmpgt_epi32(b.raw, a.raw))}; }
TORSHQ_INLINE Mask operator&(Mask a, Mask b) { return {_mm256_and_ps(a.raw, b.raw)}; }
TORSHQ_INLINE Mask operator|(Mask a, Mask b) { return {_mm256_or_ps(a.raw, b.raw)}; }
TORSHQ_INLINE Mask operator~(Mask a) { return {_mm256_xor_ps(a.raw, from_bits(splat(-1)).raw)}; }
TORSHQ_INLINE bool any(Mask a) { return _mm256_movemask_ps(a.raw) != 0; }
TORSHQ_INLINE F32 select(Mask where, F32 yes, F32 no) { return {_mm256_blendv_ps(no.raw, yes.raw, where.raw)}; }
TORSHQ_INLINE I32 select(Mask where, I32 yes, I32 no) { return to_bits(select(where, from_bits(yes), from_bits(no))); }

TORSHQ_INLINE float first_lane(F32 a) { return _mm256_cvtss_f32(a.raw); }
TORSHQ_INLINE F32 swap_lanes(F32 a, int distance) {
  return {_mm256_permutevar8x32_ps(a.raw, (lane_numbers() ^ splat(distance)).raw)};
}
TORSHQ_INLINE float sum_lanes(F32 a) {
  const __m128 four = _mm_add_ps(_mm256_castps256_ps128(a.raw), _mm256_extractf128_ps(a.raw, 1));
  const __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
  return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

TORSHQ_INLINE void transpose(F32 (&rows)[kLanes]) {
  __m256 quads[kLanes];
  TORSHQ_UNROLL
  for (int row = 0; row < kLanes; row += 4) {
    const __m256 low01 = _mm256_unpacklo_ps(rows[row].raw, rows[row + 1].raw);
    const __m256 high01 = _mm256_unpackhi_ps(rows[row].raw, rows[row + 1].raw);
    const __m256 low23 = _mm256_unpacklo_ps(rows[row + 2].raw, rows[row + 3].raw);
    const __m256 high23 = _mm256_unpackhi_ps(rows[row + 2].raw, rows[row + 3].raw);
    quads[row] = _mm256_shuffle_ps(low01, low23, 0x44);
    quads[row + 1] = _mm256_shuffle_ps(low01, low23, 0xEE);
    quads[row + 2] = _mm256_shuffle_ps(high01, high23, 0x44);
    quads[row + 3] = _mm256_shuffle_ps(high01, high23, 0xEE);
  }
  TORSHQ_UNROLL
  for (int row = 0; row < 4; ++row) {
    rows[row].raw = _mm256_permute2f128_ps(quads[row], quads[row + 4], 0x20);
    rows[row + 4].raw = _mm256_permute2f128_ps(quads[row], quads[row + 4], 0x31);
  }
}

}  // namespace torshq::detail::avx2
TORSHQ_END_TARGET
#endif
