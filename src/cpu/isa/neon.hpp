// The vector vocabulary for 64-bit Arm, where every processor has NEON. portable.hpp says what each name means.
#pragma once
#include <cstdint>
#include <cstring>

#include "cpu/isa/isa.hpp"

#if TORSHQ_NEON
#include <arm_neon.h>

namespace torshq::detail::neon {

inline constexpr Isa kIsa = Isa::neon;
inline constexpr int kLanes = 4;
inline constexpr int kRegisters = 32;

struct F32 {
  float32x4_t raw;
};
struct I32 {
  int32x4_t raw;
};
struct Mask {
  uint32x4_t raw;
};

TORSHQ_INLINE uint32x4_t as_unsigned(I32 a) { return vreinterpretq_u32_s32(a.raw); }
TORSHQ_INLINE I32 as_signed(uint32x4_t a) { return {vreinterpretq_s32_u32(a)}; }

TORSHQ_INLINE F32 splat(float a) { return {vdupq_n_f32(a)}; }
TORSHQ_INLINE I32 splat(std::int32_t a) { return {vdupq_n_s32(a)}; }
TORSHQ_INLINE I32 lane_numbers() { return {vcombine_s32(vcreate_s32(0x100000000U), vcreate_s32(0x300000002U))}; }

TORSHQ_INLINE uint8x8_t load_32_bits(const void* from) {
  std::uint32_t word = 0;
  std::memcpy(&word, from, sizeof word);
  return vreinterpret_u8_u32(vdup_n_u32(word));
}
// Whole vectors move as bytes, which may alias anything, as on x86.
TORSHQ_INLINE uint8x16_t load_128_bits(const void* from) { return vld1q_u8(static_cast<const std::uint8_t*>(from)); }
TORSHQ_INLINE F32 load(const float* from) { return {vreinterpretq_f32_u8(load_128_bits(from))}; }
TORSHQ_INLINE I32 load(const std::int32_t* from) { return {vreinterpretq_s32_u8(load_128_bits(from))}; }
TORSHQ_INLINE I32 load(const std::uint16_t* from) { return as_signed(vmovl_u16(vld1_u16(from))); }
TORSHQ_INLINE I32 load(const std::uint8_t* from) {
  return as_signed(vmovl_u16(vget_low_u16(vmovl_u8(load_32_bits(from)))));
}
TORSHQ_INLINE I32 load(const std::int8_t* from) {
  return {vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(load_32_bits(from)))))};
}
TORSHQ_INLINE F32 load_f16(const std::uint16_t* from) { return {vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)))}; }

TORSHQ_INLINE void store(float* to, F32 a) {
  vst1q_u8(reinterpret_cast<std::uint8_t*>(to), vreinterpretq_u8_f32(a.raw));
}
TORSHQ_INLINE void store(std::int32_t* to, I32 a) {
  vst1q_u8(reinterpret_cast<std::uint8_t*>(to), vreinterpretq_u8_s32(a.raw));
}
TORSHQ_INLINE void store(std::uint16_t* to, I32 a) { vst1_u16(to, vmovn_u32(as_unsigned(a))); }
TORSHQ_INLINE void store(std::uint8_t* to, I32 a) {
  const uint16x4_t shorts = vmovn_u32(as_unsigned(a));
  const std::uint32_t word = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(shorts, shorts))), 0);
  std::memcpy(to, &word, sizeof word);
}
TORSHQ_INLINE void store_f16(std::uint16_t* to, F32 a) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(a.raw))); }

template <class T>
TORSHQ_INLINE auto load_first(const T* from, int count) {
  if (count == kLanes) return load(from);
  T lanes[kLanes] = {};
  if ((count & 2) != 0) std::memcpy(lanes, from, 2 * sizeof(T));
  if ((count & 1) != 0) std::memcpy(lanes + (count & 2), from + (count & 2), sizeof(T));
  return load(lanes);
}
template <class T, class Vector>
TORSHQ_INLINE void store_first(T* to, Vector a, int count) {
  if (count == kLanes) return store(to, a);
  T lanes[kLanes];
  store(lanes, a);
  if ((count & 2) != 0) std::memcpy(to, lanes, 2 * sizeof(T));
  if ((count & 1) != 0) std::memcpy(to + (count & 2), lanes + (count & 2), sizeof(T));
}

TORSHQ_INLINE I32 to_bits(F32 a) { return {vreinterpretq_s32_f32(a.raw)}; }
TORSHQ_INLINE F32 from_bits(I32 a) { return {vreinterpretq_f32_s32(a.raw)}; }
TORSHQ_INLINE F32 to_float(I32 a) { return {vcvtq_f32_s32(a.raw)}; }
TORSHQ_INLINE I32 to_int(F32 a) { return {vcvtq_s32_f32(a.raw)}; }

TORSHQ_INLINE I32 operator+(I32 a, I32 b) { return as_signed(vaddq_u32(as_unsigned(a), as_unsigned(b))); }
TORSHQ_INLINE I32 operator-(I32 a, I32 b) { return as_signed(vsubq_u32(as_unsigned(a), as_unsigned(b))); }
TORSHQ_INLINE I32 operator*(I32 a, I32 b) { return as_signed(vmulq_u32(as_unsigned(a), as_unsigned(b))); }
TORSHQ_INLINE I32 operator&(I32 a, I32 b) { return {vandq_s32(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator|(I32 a, I32 b) { return {vorrq_s32(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator^(I32 a, I32 b) { return {veorq_s32(a.raw, b.raw)}; }
TORSHQ_INLINE I32 operator<<(I32 a, int count) { return {vshlq_s32(a.raw, vdupq_n_s32(count))}; }
TORSHQ_INLINE I32 operator>>(I32 a, int count) { return a << -count; }
TORSHQ_INLINE I32 shift_right_unsigned(I32 a, int count) {
  return as_signed(vshlq_u32(as_unsigned(a), vdupq_n_s32(-count)));
}
TORSHQ_INLINE I32 min(I32 a, I32 b) { return {vminq_s32(a.raw, b.raw)}; }
TORSHQ_INLINE I32 max(I32 a, I32 b) { return {vmaxq_s32(a.raw, b.raw)}; }

TORSHQ_INLINE F32 operator+(F32 a, F32 b) { return {vaddq_f32(a.raw, b.raw)}; }
TORSHQ_INLINE F32 operator-(F32 a, F32 b) { return {vsubq_f32(a.raw, b.raw)}; }
TORSHQ_INLINE F32 operator/(F32 a, F32 b) { return {vdivq_f32(a.raw, b.raw)}; }
TORSHQ_INLINE F32 operator*(F32 a, F32 b) {
  float32x4_t product = vmulq_f32(a.raw, b.raw);
  TORSHQ_OPAQUE("+w", product);
  return {product};
}
TORSHQ_INLINE F32 mul_add(F32 a, F32 b, F32 c) { return {vfmaq_f32(c.raw, a.raw, b.raw)}; }
TORSHQ_INLINE F32 sqrt(F32 a) { return {vsqrtq_f32(a.raw)}; }
TORSHQ_INLINE F32 floor(F32 a) { return {vrndmq_f32(a.raw)}; }
TORSHQ_INLINE F32 ceil(F32 a) { return {vrndpq_f32(a.raw)}; }
TORSHQ_INLINE F32 round(F32 a) { return {vrndnq_f32(a.raw)}; }

TORSHQ_INLINE Mask operator==(F32 a, F32 b) { return {vceqq_f32(a.raw, b.raw)}; }
TORSHQ_INLINE Mask operator!=(F32 a, F32 b) { return {vmvnq_u32(vceqq_f32(a.raw, b.raw))}; }
TORSHQ_INLINE Mask operator<(F32 a, F32 b) { return {vcltq_f32(a.raw, b.raw)}; }
TORSHQ_INLINE Mask operator<=(F32 a, F32 b) { return {vcleq_f32(a.raw, b.raw)}; }
TORSHQ_INLINE Mask operator==(I32 a, I32 b) { return {vceqq_s32(a.raw, b.raw)}; }
TORSHQ_INLINE Mask operator<(I32 a, I32 b) { return {vcltq_s32(a.raw, b.raw)}; }
TORSHQ_INLINE Mask operator&(Mask a, Mask b) { return {vandq_u32(a.raw, b.raw)}; }
TORSHQ_INLINE Mask operator|(Mask a, Mask b) { return {vorrq_u32(a.raw, b.raw)}; }
TORSHQ_INLINE Mask operator~(Mask a) { return {vmvnq_u32(a.raw)}; }
TORSHQ_INLINE bool any(Mask a) { return vmaxvq_u32(a.raw) != 0; }
TORSHQ_INLINE F32 select(Mask where, F32 yes, F32 no) { return {vbslq_f32(where.raw, yes.raw, no.raw)}; }
TORSHQ_INLINE I32 select(Mask where, I32 yes, I32 no) { return {vbslq_s32(where.raw, yes.raw, no.raw)}; }

// NEON's own treat NaN and the two zeros differently.
TORSHQ_INLINE F32 min(F32 a, F32 b) { return select(a < b, a, b); }
TORSHQ_INLINE F32 max(F32 a, F32 b) { return select(b < a, a, b); }

TORSHQ_INLINE float first_lane(F32 a) { return vgetq_lane_f32(a.raw, 0); }
TORSHQ_INLINE F32 swap_lanes(F32 a, int distance) {
  return {distance == 1 ? vrev64q_f32(a.raw) : vextq_f32(a.raw, a.raw, 2)};
}
TORSHQ_INLINE float sum_lanes(F32 a) { return vaddv_f32(vadd_f32(vget_low_f32(a.raw), vget_high_f32(a.raw))); }

TORSHQ_INLINE void transpose(F32 (&rows)[kLanes]) {
  const float32x4x2_t even = vzipq_f32(rows[0].raw, rows[2].raw), odd = vzipq_f32(rows[1].raw, rows[3].raw);
  rows[0].raw = vzip1q_f32(even.val[0], odd.val[0]);
  rows[1].raw = vzip2q_f32(even.val[0], odd.val[0]);
  rows[2].raw = vzip1q_f32(even.val[1], odd.val[1]);
  rows[3].raw = vzip2q_f32(even.val[1], odd.val[1]);
}

// Unless the flags allow an instruction, neither the compiler nor the assembler takes it, so it is encoded here from
// its registers' numbers.
template <int kOpcode>
TORSHQ_INLINE I32 add_by_opcode(I32 sum, I32 a, I32 b) {
  __asm__(
      ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
      ".set .Ltorshq_v\\n, \\n\n"
      ".endr\n"
      ".inst %c3 | .Ltorshq_%0 | (.Ltorshq_%1 << 5) | (.Ltorshq_%2 << 16)"
      : "+w"(sum.raw)
      : "w"(a.raw), "w"(b.raw), "i"(kOpcode));
  return sum;
}

// SDOT adds the four products of each lane's signed bytes. Only from Isa::neon_dot on.
TORSHQ_INLINE I32 add_byte_products(I32 sum, I32 a, I32 b) {
#if defined(__ARM_FEATURE_DOTPROD)
  return {vdotq_s32(sum.raw, vreinterpretq_s8_s32(a.raw), vreinterpretq_s8_s32(b.raw))};
#else
  return add_by_opcode<0x4E809400>(sum, a, b);
#endif
}

// SMMLA adds to lane 2i + j the eight products of the signed bytes in a's half i and b's half j. Only for
// Isa::neon_i8mm.
TORSHQ_INLINE I32 add_byte_matrix_product(I32 sum, I32 a, I32 b) { return add_by_opcode<0x4E80A400>(sum, a, b); }

}  // namespace torshq::detail::neon
#endif
