// Functions of vectors, built from the vocabulary. A lane's result never depends on its neighbours.

TORSHQ_INLINE F32 zeros() { return splat(0.0F); }
TORSHQ_INLINE F32 operator-(F32 a) { return from_bits(to_bits(a) ^ splat(INT32_MIN)); }
TORSHQ_INLINE F32 abs(F32 a) { return from_bits(to_bits(a) & splat(INT32_MAX)); }
TORSHQ_INLINE F32 with_sign_of(F32 size, F32 a) { return from_bits(to_bits(size) | (to_bits(a) & splat(INT32_MIN))); }
TORSHQ_INLINE Mask is_nan(F32 a) { return a != a; }

// For float products that need not be exact: it rounds twice where rounding once would be slow.
TORSHQ_INLINE F32 loose_mul_add(F32 a, F32 b, F32 c) { return kIsa == Isa::portable ? a * b + c : mul_add(a, b, c); }

// How many lanes of a vector are in use when `left` elements remain.
TORSHQ_INLINE int lanes_for(std::int64_t left) { return left < kLanes ? static_cast<int>(left) : kLanes; }

// A whole vector, or what is left when that is less.
template <class T>
TORSHQ_INLINE auto load_up_to(const T* from, std::int64_t left) {
  return left >= kLanes ? load(from) : load_first(from, static_cast<int>(left));
}
template <class T, class Vector>
TORSHQ_INLINE void store_up_to(T* to, Vector a, std::int64_t left) {
  left >= kLanes ? store(to, a) : store_first(to, a, static_cast<int>(left));
}
// `a` in the lanes that are in use, and `padding` in the rest.
TORSHQ_INLINE F32 padded(F32 a, std::int64_t left, F32 padding) {
  return left >= kLanes ? a : select(lane_numbers() < splat(static_cast<std::int32_t>(left)), a, padding);
}

// NaN stays, in all three.
TORSHQ_INLINE F32 at_least(F32 a, float lo) { return max(splat(lo), a); }
TORSHQ_INLINE F32 at_most(F32 a, float hi) { return min(splat(hi), a); }
TORSHQ_INLINE F32 clip(F32 a, F32 lo, F32 hi) { return select(a < lo, lo, min(hi, a)); }

// ---- Quantization ----

TORSHQ_INLINE F32 unclamped_code(F32 a, F32 scale, F32 zero) { return round(a / scale) + zero; }

TORSHQ_INLINE F32 quantize(F32 a, F32 scale, F32 zero, F32 lo, F32 hi) {
  const F32 code = unclamped_code(a, scale, zero);
  return select(is_nan(code), zero, min(hi, max(lo, code)));
}

// ---- Elementary functions ----

TORSHQ_INLINE F32 power_of_two(I32 exponent) { return from_bits((exponent + splat(127)) << 23); }

// a * 2^exponent with one rounding, or 0 where it vanishes. The exponent is whole, and a is near 1.
TORSHQ_INLINE F32 scaled_unless(Mask vanishes, F32 a, F32 exponent) {
#if defined(TORSHQ_IN_AVX512)
  return {_mm512_maskz_scalef_ps((~vanishes).raw, a.raw, exponent.raw)};
#else
  const I32 whole = to_int(exponent), half = whole >> 1;
  return select(vanishes, zeros(), a * power_of_two(half) * power_of_two(whole - half));
#endif
}

#define TORSHQ_SHARED_TEXT(...) __VA_ARGS__
#include "kernels/functions.inc"
#undef TORSHQ_SHARED_TEXT
