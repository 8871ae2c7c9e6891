// Device code that every kernel starts with. It includes no header, which keeps each compilation short.
#pragma once

namespace torshq::detail::gpu {

inline constexpr char kPrelude[] = R"cuda(
using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using i32 = int;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

constexpr u32 kWholeWarp = 0xFFFFFFFFu;
inline f32 infinity() { return __int_as_float(0x7F800000); }
inline bool is_finite(f32 a) { return fabsf(a) < infinity(); }

// In a graph, a launch may start once all blocks of the one before it have admitted it, or ended. It then waits for
// that one's results.
#if __CUDA_ARCH__ >= 900
inline void admit_next() { asm volatile("griddepcontrol.launch_dependents;"); }
inline void await_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
inline void admit_next() {}
inline void await_previous() {}
#endif

struct alignas(64) TensorMap { u64 words[16]; };

// Elements widen to the lane that holds them in registers, and narrow back.
inline f32 widen(f32 a) { return a; }
inline f32 widen(i8 a) { return a; }
inline f32 widen(u8 a) { return a; }
inline i64 widen(i32 a) { return a; }
inline i64 widen(i64 a) { return a; }
inline f32 widen(bf16 a) { return __uint_as_float(u32(a.bits) << 16); }
inline f32 widen(f16 a) {
  f32 wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(a.bits));
  return wide;
}
template <class T, class Lane> inline void narrow(T& to, Lane a) { to = T(a); }
inline void narrow(f16& to, f32 a) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(a)); }
inline void narrow(bf16& to, f32 a) {
  const u32 bits = __float_as_uint(a);
  to.bits = a != a ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

// Neighbouring elements, moved in one access where their address allows it.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];
};
template <int kCount, bool kAligned, class T>
inline Pack<T, kCount> load(const T* first) {
  if (kAligned) return *reinterpret_cast<const Pack<T, kCount>*>(first);
  Pack<T, kCount> pack;
  for (int i = 0; i < kCount; ++i) pack.at[i] = first[i];
  return pack;
}
template <bool kAligned, class T, int kCount>
inline void store(T* first, const Pack<T, kCount>& pack) {
  if (kAligned) {
    *reinterpret_cast<Pack<T, kCount>*>(first) = pack;
  } else {
    for (int i = 0; i < kCount; ++i) first[i] = pack.at[i];
  }
}

struct Divisor {
  u32 multiplier, shift;
  u64 value;
};
inline u32 operator/(u32 n, const Divisor& d) { return (__umulhi(n, d.multiplier) + n) >> d.shift; }
inline u64 operator/(u64 n, const Divisor& d) { return n / d.value; }
// Returns the remainder, and leaves the quotient in n.
template <class Index>
inline Index peel(Index& n, const Divisor& d) {
  const Index whole = n;
  n = whole / d;
  return whole - n * Index(d.value);
}

template <int kOuterAxes>
struct Walk {
  i64 step;
  struct { Divisor span; i64 correction; } axes[kOuterAxes];
  template <class Index>
  Index operator()(Index position) const {
    Index offset = position * Index(step);
    for (int i = 0; i < kOuterAxes; ++i) offset += position / axes[i].span * Index(axes[i].correction);
    return offset;
  }
};
template <>
struct Walk<0> {
  i64 step;
  template <class Index> Index operator()(Index position) const { return position * Index(step); }
};

template <int kSize, int kStride, int kPadding, int kDilation>
struct Axis {
  static constexpr int size = kSize, stride = kStride, padding = kPadding, dilation = kDilation;
};

template <class Index> inline Index thread_number() { return Index(blockIdx.x) * blockDim.x + threadIdx.x; }

// The arithmetic that pointwise programs and epilogues share, so that fusing changes no bits.
template <class T> inline T least(T a, T b) { return a < b || a != a ? a : b; }
template <class T> inline T greatest(T a, T b) { return a > b || a != a ? a : b; }
inline f32 clip(f32 a, f32 lo, f32 hi) { return a < lo ? lo : a > hi ? hi : a; }
inline f32 unclamped_code(f32 a, f32 scale, f32 zero) { return rintf(a / scale) + zero; }
inline f32 quantize(f32 a, f32 scale, f32 zero, f32 lo, f32 hi) {
  const f32 code = unclamped_code(a, scale, zero);
  return code != code ? zero : clip(code, lo, hi);
}

// quantize() without its division. A product with the inverse is within 2^-21 of the quotient, so only near a tie is
// the code in doubt.
struct Coder {
  static constexpr f32 kRounder = 0x1.8p23f;  // adding it leaves an integer in the lowest bits
  f32 scale, zero, lo, hi, inverse;

  Coder() = default;
  Coder(f32 step, f32 middle, f32 least, f32 most) : scale(step), zero(middle), lo(least), hi(most), inverse(1.0f / step) {}

  // Shifts a bit into `sure` for each value: 0 if its code is in doubt. A value may be off by `relative` times its size,
  // plus `absolute`.
  template <int kCount>
  __forceinline__ Pack<u8, kCount> guess(const f32 (&values)[kCount], u32& sure, f32 relative = 0, f32 absolute = 0) const {
    const f32 slope = fabsf(inverse) * (0x1p-21f + relative), limit = 0.499999f - fabsf(inverse) * absolute;
    Pack<u8, kCount> codes;
    #pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const f32 raised = fmaf(values[i], inverse, kRounder);
      const f32 excess = fmaf(fabsf(values[i]), slope, fabsf(fmaf(values[i], inverse, kRounder - raised)) - limit);
      sure = __funnelshift_l(__float_as_uint(excess), sure, 1);  // the card's NaN has no sign
      codes.at[i] = __float_as_uint(fminf(fmaxf(raised + zero, lo + kRounder), hi + kRounder));
    }
    return codes;
  }
  // Mends the guesses for all these values, from exact(value). That is rare, so one copy of its code serves them all.
  template <int kRows, int kCount, class Exact>
  __forceinline__ void settle(Pack<u8, kCount> (&codes)[kRows], const f32 (*values)[kCount], u32 sure, Exact exact) const {
    constexpr int kAll = kRows * kCount;
    #pragma unroll 1
    for (u32 doubts = ~sure; doubts != 0; doubts &= doubts - 1) {
      const int place = kAll - __ffs(doubts);
      f32 value = 0;
      #pragma unroll
      for (int i = 0; i < kAll; ++i) value = i == place ? values[i / kCount][i % kCount] : value;
      const u8 code = int(quantize(exact(value), scale, zero, lo, hi));
      #pragma unroll
      for (int i = 0; i < kAll; ++i) codes[i / kCount].at[i % kCount] = i == place ? code : codes[i / kCount].at[i % kCount];
    }
  }
  template <int kCount>
  __forceinline__ Pack<u8, kCount> codes_of(const f32 (&values)[kCount]) const {
    u32 sure = ~0u;
    Pack<u8, kCount> codes[1] = {guess(values, sure)};
    settle(codes, &values, sure, [](f32 value) { return value; });
    return codes[0];
  }
};

// Estimates of the activations from the card's own approximations, which only settle codes that are not in doubt.
// Over all floats, the worst is off by half of kEstimateError times one more than its size.
constexpr f32 kEstimateError = 0x1p-21f, kLog2E = 1.4426950409f;
inline f32 rough_exp2(f32 a) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
inline f32 rough_inverse(f32 a) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(a));
  return a;
}
inline f32 rough_silu(f32 x) { return x * rough_inverse(1 + rough_exp2(x * -kLog2E)); }
inline f32 rough_gelu_tanh(f32 x) {
  return x * rough_inverse(1 + rough_exp2(x * fmaf(x * x, -0.10294324f, -2.3022082f)));
}
inline f32 rough_gelu(f32 x) {
  constexpr f32 kFit[] = {0.584000527f, -0.604719442f, 0.540704832f, -0.0471343883f, 0.119202809f};
  const f32 t = rough_inverse(fmaf(fabsf(x), 0.25f, 1));
  f32 tail = -0.0920527858f;
  for (const f32 coefficient : kFit) tail = fmaf(tail, t, coefficient);
  return fmaf(-fabsf(x) * t, tail * rough_exp2(x * x * (-0.5f * kLog2E)), fmaxf(x, 0));
}
)cuda";

// The CPU's own texts of the elementary functions, over a vocabulary of single floats.
#define TORSHQ_SHARED_TEXT(...) #__VA_ARGS__
inline constexpr char kFunctionCode[] = R"cuda(
#define TORSHQ_INLINE inline
#define TORSHQ_UNROLL
namespace exact {
using F32 = f32;
using I32 = i32;
using Mask = bool;
#define kInfiniteFloat infinity()
#define kNanFloat __int_as_float(0x7FC00000)
template <class T> inline T splat(T a) { return a; }
inline f32 select(bool where, f32 yes, f32 no) { return where ? yes : no; }
inline f32 zeros() { return 0; }
inline i32 to_bits(f32 a) { return __float_as_int(a); }
inline f32 from_bits(i32 a) { return __int_as_float(a); }
// The texts round and convert only small numbers, for which an addition is faster than the card's conversions.
inline f32 round(f32 a) { return a + Coder::kRounder - Coder::kRounder; }
inline i32 to_int(f32 a) { return to_bits(a + Coder::kRounder) - to_bits(Coder::kRounder); }
inline f32 to_float(i32 a) { return a; }
inline f32 mul_add(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
inline f32 abs(f32 a) { return fabsf(a); }
inline f32 with_sign_of(f32 size, f32 a) { return from_bits(to_bits(size) | (to_bits(a) & 0x80000000)); }
inline bool is_nan(f32 a) { return a != a; }
inline f32 at_least(f32 a, f32 lo) { return lo > a ? lo : a; }
inline f32 at_most(f32 a, f32 hi) { return hi < a ? hi : a; }
inline f32 power_of_two(i32 exponent) { return from_bits(u32(exponent + 127) << 23); }
inline f32 scaled_unless(bool vanishes, f32 a, f32 exponent) {
  const i32 whole = to_int(exponent), half = whole >> 1;
  return a * power_of_two(half) * power_of_two(vanishes ? -127 : whole - half);  // which is 0, with no branch
}
inline f64 times(f64 a, f64 b) { return a * b; }
template <class To, class From>
inline To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}
)cuda"
#include "kernels/functions.inc"
#include "kernels/wide_functions.inc"
                                        R"cuda(
inline f32 sine(f32 a, int turns) { return abs(a) > kLargestReducedAngle ? wide_sine(a, turns) : turned_sine(a, turns); }
inline f32 sin(f32 a) { return sine(a, 0); }
inline f32 cos(f32 a) { return sine(a, 1); }
}
)cuda";
#undef TORSHQ_SHARED_TEXT

}  // namespace torshq::detail::gpu
