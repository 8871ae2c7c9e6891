// The vector vocabulary for AVX-512. portable.hpp says what each name means.
#pragma once
#include <cstdint>

#include "cpu/isa/avx2.hpp"

#if TORSHQ_X86
TORSHQ_BEGIN_INTRINSICS
TORSHQ_BEGIN_AVX512
namespace torshq::detail::avx512 {

inline constexpr Isa kIsa = Isa::avx512_bw;
inline constexpr int kLanes = 16;
inline constexpr int kRegisters = 32;

struct F32 {
  __m512 raw;
};
struct I32 {
  __m512i raw;
};
struct Mask {
  __mmask16 raw;
};

TORSHQ_INLINE F32 splat(float a) { return {_mm512_set1_ps(a)}; }
TORSHQ_INLINE I32 splat(std::int32_t a) { return {_mm512_set1_epi32(a)}; }
TORSHQ_INLINE I32 lane_numbers() { return {_mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0)}; }
TORSHQ_INLINE __mmask16 first_lanes(int count) { return static_cast<__mmask16>((1U << count) - 1); }

TORSHQ_INLINE __m256i load_256_bits(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
TORSHQ_INLINE F32 load(const float* from) { return {_mm512_loadu_ps(from)}; }
TORSHQ_INLINE I32 load(const std::int32_t* from) { return {_mm512_loadu_si512(from)}; }
TORSHQ_INLINE I32 load(const std::uint16_t* from) { return {_mm512_cvtepu16_epi32(load_256_bits(from))}; }
TORSHQ_INLINE I32 load(const std::uint8_t* from) { return {_mm512_cvtepu8_epi32(avx2::load_128_bits(from))}; }
TORSHQ_INLINE I32 load(const std::int8_t* from) { return {_mm512_cvtepi8_epi32(avx2::load_128_bits(from))}; }
TORSHQ_INLINE F32 load_f16(const std::uint16_t* from) { return {_mm512_cvtph_ps(load_256_bits(from))}; }

TORSHQ_INLINE void store(float* to, F32 a) { _mm512_storeu_ps(to, a.raw); }
TORSHQ_INLINE void store(std::int32_t* to, I32 a) { _mm512_storeu_si512(to, a.raw); }
TORSHQ_INLINE void store(std::uint16_t* to, I32 a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtepi32_epi16(a.raw));
}
TORSHQ_INLINE void store(std::uint8_t* to, I32 a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm512_cvtepi32_epi8(a.raw));
}
TORSHQ_INLINE void store_f16(std::uint16_t* to, F32 a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(first_lanes(kLanes), a.raw, _MM_FROUND_TO_NEAREST_INT));
}

TORSHQ_INLINE F32 load_first(const float* from, int count) { return {_mm512_maskz_loadu_ps(first_lanes(count), from)}; }
TORSHQ_INLINE I32 load_first(const std::int32_t* from, int count) {
  return {_mm512_maskz_loadu_epi32(first_lanes(count), from)};
}
TORSHQ_INLINE I32 load_first(const std::uint8_t* from, int count) {
  return {_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8(first_lanes(count), from))};
}
TORSHQ_INLINE I32 load_first(const std::int8_t* from, int count) {
  return {_mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(first_lanes(count), from))};
}
TORSHQ_INLINE void store_first(float* to, F32 a, int count) { _mm512_mask_storeu_ps(to, first_lanes(count), a.raw); }
TORSHQ_INLINE void store_first(std::int32_t* to, I32 a, int count) {
  _mm512_mask_storeu_epi32(to, first_lanes(count), a.raw);
}
TORSHQ_INLINE void store_first(std::uint8_t* to, I32 a, int count) {
  _mm_mask_storeu_epi8(to, first_lanes(count), _mm512_cvtepi32_epi8(a.raw));
}

TORSHQ_INLINE I32 to_bits(F32 a) { return {_mm512_castps_si512(a.raw)}; }
TORSHQ_INLINE F32 from_bits(I32 a) { return {_mm512_castsi512_ps(a.raw)}; }
TORSHQ_INLINE F32 to_float(I32 a) { return {_mm512_cvtepi32_ps(a.raw)}; }
TORSHQ_INLINE I32 to_int(F32 a) { return {_mm512_cvttps_epi32(a.raw)}; }

TORSHQ_INLINE I32 operator+(I32 a, I32 b) { return {_mm512_add_epi32(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator-(I32 a, I32 b) { return {_mm512_sub_epi32(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator*(I32 a, I32 b) { return {_mm512_mullo_epi32(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator&(I32 a, I32 b) { return {_mm512_and_si512(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator|(I32 a, I32 b) { return {_mm512_or_si512(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator^(I32 a, I32 b) { return {_mm512_xor_si512(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator<<(I32 a, int count) { return {_mm512_sllv_epi32(a.raw, splat(count).raw)}; }
TORSHQ_INLINE I32 operator>>(I32 a, int count) { return {_mm512_srav_epi32(a.raw, splat(count).raw)}; }
TORSHQ_INLINE I32 shift_right_unsigned(I32 a, int count) { return {_mm512_srlv_epi32(a.raw, splat(count).raw)}; }
TORSHQ_INLINE I32 min(I32 a, I32 b) { return {_mm512_min_epi32(a.raw, b.raw)}; }
TORSHQ_INLINE I32 max(I32 a, I32 b) { return {_mm512_max_epi32(a.raw, b.raw)}; }

TORSHQ_INLINE F32 operator+(F32 a, F32 b) { return {_mm512_add_ps(a.raw, b.raw)}; }
TORSHQ_INLINE F32 operator-(F32 a, F32 b) { return {_mm512_sub_ps(a.raw, b.raw)}; }
TORSHQ_INLINE F32 operator/(F32 a, F32 b) { return {_mm512_div_ps(a.raw, b.raw)}; }
TORSHQ_INLINE F32 operator*(F32 a, F32 b) {
  __m512 product = _mm512_mul_ps(a.raw, b.raw);
  TORSHQ_OPAQUE("+v", product);
  return {product};
}
TORSHQ_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return {_mm512_fmadd_ps(a.raw, b.raw, c.raw)}; }
TORSHQ_INLINE F32 sqrt(F32 a) { return {_mm512_sqrt_ps(a.raw)}; }
TORSHQ_INLINE F32 floor(F32 a) { return {_mm512_floor_ps(a.raw)}; }
TORSHQ_INLINE F32 ceil(F32 a) { return {_mm512_ceil_ps(a.raw)}; }
// Unoptimized, GCC's macro for this intrinsic converts its own mask's sign.
#if defined(__GNUC__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wsign-conversion"
#endif
TORSHQ_INLINE F32 round(F32 a) { return {_mm512_roundscale_ps(a.raw, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC)}; }
#if defined(__GNUC__)
#pragma GCC diagnostic pop
#endif
TORSHQ_INLINE F32 min(F32 a, F32 b) { return {_mm512_min_ps(a.raw, b.raw)}; }
TORSHQ_INLINE F32 max(F32 a, F32 b) { return {_mm512_max_ps(a.raw, b.raw)}; }

TORSHQ_INLINE Mask operator==(F32 a, F32 b) { return {_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_EQ_OQ)}; }
TORSHQ_INLINE Mask operator!=(F32 a, F32 b) { return {_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_NEQ_UQ)}; }
TORSHQ_INLINE Mask operator<(F32 a, F32 b) { return {_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_LT_OQ)}; }
TORSHQ_INLINE Mask operator<=(F32 a, F32 b) { return {_mm512_cmp_ps_mask(a.raw, b.raw, _CMP_LE_OQ)}; }
TORSHQ_INLINE Mask operator==(I32 a, I32 b) { return {_mm512_cmpeq_epi32_mask(a.raw, b.raw)}; }
TORSHQ_INLINE Mask operator<(I32 a, I32 b) { return {_mm512_cmpgt_epi32_mask(b.raw, a.raw)}; }
TORSHQ_INLINE Mask operator&(Mask a, Mask b) { return {_kand_mask16(a.raw, b.raw)}; }
TORSHQ_INLINE Mask operator|(Mask a, Mask b) { return {_kor_mask16(a.raw, b.raw)}; }
TORSHQ_INLINE Mask operator~(Mask a) { return {_knot_mask16(a.raw)}; }
TORSHQ_INLINE bool any(Mask a) { return a.raw != 0; }
// The compiler must not fold a load into the blend: on Zen 5, a masked load that misses the cache takes twice as long.
TORSHQ_INLINE F32 select(Mask where, F32 yes, F32 no) {
  __m512 chosen = yes.raw;
  TORSHQ_OPAQUE("+v", chosen);
  return {_mm512_mask_blend_ps(where.raw, no.raw, chosen)};
}
TORSHQ_INLINE I32 select(Mask where, I32 yes, I32 no) { return to_bits(select(where, from_bits(yes), from_bits(no))); }

TORSHQ_INLINE float first_lane(F32 a) { return _mm512_cvtss_f32(a.raw); }
TORSHQ_INLINE F32 swap_lanes(F32 a, int distance) {
  return {_mm512_permutexvar_ps((lane_numbers() ^ splat(distance)).raw, a.raw)};
}
TORSHQ_INLINE float sum_lanes(F32 a) {
  return avx2::sum_lanes({_mm256_add_ps(_mm512_castps512_ps256(a.raw), _mm512_extractf32x8_ps(a.raw, 1))});
}

// Interleaving row i with row i + 8 rotates the bits of an element's number by one; four times swaps row and column.
TORSHQ_INLINE void transpose(F32 (&rows)[kLanes]) {
  const I32 low = (lane_numbers() >> 1) | ((lane_numbers() & splat(1)) << 4), high = low + splat(8);
  TORSHQ_UNROLL
  for (int pass = 0; pass < 4; ++pass) {
    __m512 mixed[kLanes];
    TORSHQ_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      mixed[row] = _mm512_permutex2var_ps(rows[row / 2].raw, row % 2 == 0 ? low.raw : high.raw, rows[row / 2 + 8].raw);
    }
    TORSHQ_UNROLL
    for (int row = 0; row < kLanes; ++row) rows[row].raw = mixed[row];
  }
}

}  // namespace torshq::detail::avx512
TORSHQ_END_TARGET
TORSHQ_END_INTRINSICS
#endif
