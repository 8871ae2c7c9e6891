// The routines that generated code calls. They have the bits of kernels/functions.inc, kernels/wide_functions.inc and
// cpu/rows.inc, which tests/codegen checks. A blank line ends each, and each comes after those that it calls.
#include <algorithm>
#include <set>

#include "codegen/c_steps.hpp"

namespace torshq::detail::c {
namespace {

constexpr char kPreamble[] = R"c(
/* Each float operation below rounds by itself, whatever the flags. */
#if defined(__FAST_MATH__) || defined(_M_FP_FAST) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || \
    (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "this model needs IEEE arithmetic: compile its file with -fno-fast-math (MSVC: /fp:precise)"
#elif defined(__FLT_EVAL_METHOD__) && (__FLT_EVAL_METHOD__ == 1 || __FLT_EVAL_METHOD__ == 2)
#error "this model needs IEEE arithmetic: compile its file with -msse2 -mfpmath=sse"
#elif defined(__clang__)
#pragma STDC FP_CONTRACT OFF
#elif defined(__GNUC__)
#pragma GCC optimize("fp-contract=off", "no-trapping-math")
#elif defined(_MSC_VER)
#pragma fp_contract(off)
#else
#pragma STDC FP_CONTRACT OFF
#endif

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__GNUC__) && !defined(__OPTIMIZE_SIZE__)
#define TQ_INLINE static inline __attribute__((always_inline, unused))
#elif defined(__GNUC__)
#define TQ_INLINE static inline __attribute__((unused))
#else
#define TQ_INLINE static inline
#endif
#if defined(__GNUC__)
#define TQ_STEP static __attribute__((noinline))
#else
#define TQ_STEP static
#endif
/* Clang makes worse vectors of a step that it has inlined. */
#if defined(__GNUC__) && !defined(__clang__) && !defined(__OPTIMIZE_SIZE__)
#define TQ_SMALL_STEP TQ_INLINE
#else
#define TQ_SMALL_STEP TQ_STEP
#endif
#if defined(__GNUC__) && defined(__AVX__)
#define TQ_ALIGNED __attribute__((aligned(64)))
#else
#define TQ_ALIGNED
#endif
/* GCC would unroll a short loop before it tries to make vectors of it. */
#if defined(__GNUC__) && __GNUC__ >= 8 && !defined(__clang__)
#define TQ_LANES _Pragma("GCC unroll 1")
#define TQ_UNROLLED _Pragma("GCC unroll 8")
#else
#define TQ_LANES
#define TQ_UNROLLED
#endif
#if defined(__GNUC__) && (defined(__FP_FAST_FMAF) || defined(__FMA__) || defined(__ARM_FEATURE_FMA) || \
                          defined(__riscv_flen) || defined(__powerpc__))
#define TQ_FUSES
#endif
)c";

constexpr char kArithmetic[] = R"c(
TQ_INLINE uint32_t tq_bits(float a) {
  const union { float real; uint32_t bits; } both = {a};
  return both.bits;
}

TQ_INLINE float tq_float(uint32_t a) {
  const union { uint32_t bits; float real; } both = {a};
  return both.real;
}

TQ_INLINE uint64_t tq_wide_bits(double a) {
  const union { double real; uint64_t bits; } both = {a};
  return both.bits;
}

TQ_INLINE double tq_double(uint64_t a) {
  const union { uint64_t bits; double real; } both = {a};
  return both.real;
}

/* Clang's -ffp-contract=fast overrides the pragma, so there a product is a sum with a -0 that it cannot see. */
#if defined(__clang__) && defined(TQ_FUSES)
TQ_INLINE float tq_mul(float a, float b) {
  uint32_t minus_zero = 0x80000000;
  __asm__("" : "+r"(minus_zero));
  return __builtin_fmaf(a, b, tq_float(minus_zero));
}
#else
TQ_INLINE float tq_mul(float a, float b) { return a * b; }
#endif

/* A division by a power of two may become a product. */
TQ_INLINE float tq_div(float a, float b) { return tq_mul(a / b, 1.0f); }

/* a * b + c, rounded once. Without the instruction, an inexact sum in doubles is rounded to odd first. */
#ifdef TQ_FUSES
TQ_INLINE float tq_fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#else
static float tq_fma(float a, float b, float c) {
  const double product = (double)a * (double)b, term = (double)c, sum = product + term;
  const double taken = sum - product, lost = (product - (sum - taken)) + (term - taken);
  if (!(lost < 0 || lost > 0)) return (float)sum;
  return (float)tq_double((tq_wide_bits(sum) - (uint64_t)((lost < 0) != (sum < 0))) | 1);
}
#endif

TQ_INLINE int tq_is_nan(float a) { return a != a; }

TQ_INLINE float tq_unless_nan(float value, float a) { return tq_is_nan(a) ? a : value; }

TQ_INLINE float tq_abs(float a) { return tq_float(tq_bits(a) & 0x7FFFFFFF); }

TQ_INLINE float tq_with_sign_of(float size, float a) { return tq_float(tq_bits(size) | (tq_bits(a) & 0x80000000)); }

TQ_INLINE float tq_at_least(float a, float lo) { return lo > a ? lo : a; }

TQ_INLINE float tq_at_most(float a, float hi) { return hi < a ? hi : a; }

TQ_INLINE float tq_clip(float a, float lo, float hi) {
  const float bounded = tq_at_most(a, hi);
  return a < lo ? lo : bounded;
}

TQ_INLINE float tq_min(float a, float b) { return (tq_is_nan(a) | (a < b)) ? a : b; }

TQ_INLINE float tq_max(float a, float b) { return (tq_is_nan(a) | (a > b)) ? a : b; }

/* Halves go to the even neighbour. */
TQ_INLINE float tq_round(float a) {
#if defined(__GNUC__) && defined(__OPTIMIZE__) && (defined(__SSE4_1__) || defined(__aarch64__))
  return __builtin_rintf(a);
#else
  const float size = tq_abs(a), whole = tq_with_sign_of((size + 0x1p23f) - 0x1p23f, a);
  return size < 0x1p23f ? whole : a;
#endif
}

TQ_INLINE float tq_floor(float a) {
  const float nearest = tq_round(a), below = nearest - 1;
  return nearest > a ? below : nearest;
}

TQ_INLINE float tq_ceil(float a) { return -tq_floor(-a); }

TQ_INLINE float tq_ceil_pow2(float a) {
  return tq_float((tq_bits(a > 0x1p-126f ? tq_at_most(a, 0x1p127f) : 0x1p-126f) + 0x7FFFFF) & 0x7F800000);
}

TQ_INLINE float tq_quantize(float a, float scale, float zero, float lo, float hi) {
  const float code = tq_round(a / scale) + zero, bounded = tq_at_most(tq_at_least(code, lo), hi);
  return tq_is_nan(code) ? zero : bounded;
}

TQ_INLINE float tq_fake_quantize(float a, float scale, float zero, float lo, float hi) {
  return tq_mul(tq_at_most(tq_at_least(tq_round(a / scale) + zero, lo), hi) - zero, scale);
}

TQ_INLINE float tq_in_code_range(float a, float scale, float zero, float lo, float hi) {
  const float code = tq_round(a / scale) + zero;
  return lo <= code && code <= hi ? 1.0f : 0.0f;
}

TQ_INLINE int64_t tq_truncate(float a) {
  return tq_abs(a) < 0x1p63f ? (int64_t)a : a > 0 ? INT64_MAX : a < 0 ? INT64_MIN : 0;
}

TQ_INLINE int64_t tq_quotient(int64_t a, int64_t b) { return b == 0 ? 0 : b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b; }

TQ_INLINE int64_t tq_remainder(int64_t a, int64_t b) { return b == 0 || b == -1 ? 0 : a % b; }

TQ_INLINE int64_t tq_least(int64_t a, int64_t b) { return a < b ? a : b; }

TQ_INLINE int64_t tq_most(int64_t a, int64_t b) { return a > b ? a : b; }

TQ_INLINE float tq_from_bf16(uint16_t a) { return tq_float((uint32_t)a << 16); }

TQ_INLINE uint16_t tq_to_bf16(float a) {
  const uint32_t bits = tq_bits(a);
  return (uint16_t)(tq_is_nan(a) ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static float tq_integer_as_bf16(int64_t a) {
  uint64_t size = a < 0 ? 0 - (uint64_t)a : (uint64_t)a;
  float scale = a < 0 ? -1.0f : 1.0f;
  for (; size >> 24 != 0; size = size >> 1 | (size & 1)) scale *= 2;
  return tq_from_bf16(tq_to_bf16((float)size * scale));
}

TQ_INLINE float tq_from_f16(uint16_t a) {
  const uint32_t rest = a & 0x7FFFu, small = tq_bits((float)rest * 0x1p-24f);
  const uint32_t size = rest >= 0x7C00 ? 0x7F800000 | rest << 13 : rest >= 0x400 ? (rest << 13) + 0x38000000 : small;
  return tq_float((uint32_t)(a & 0x8000u) << 16 | size);
}

TQ_INLINE uint16_t tq_to_f16(float a) {
  const uint32_t rest = tq_bits(a) & 0x7FFFFFFF, small = tq_bits(tq_float(rest) + 0.5f) - 0x3F000000;
  const uint32_t normal = (rest - 0x38000000 + 0xFFF + (rest >> 13 & 1)) >> 13;
  const uint32_t size = rest > 0x7F800000 ? 0x7E00 : rest >= 0x477FF000 ? 0x7C00 : rest >= 0x38800000 ? normal : small;
  return (uint16_t)((tq_bits(a) >> 16 & 0x8000) | size);
}
)c";

constexpr char kFunctions[] = R"c(
/* The coefficients run from the constant up. */
TQ_INLINE float tq_polynomial(float x, const float* coefficients, int count) {
  float sum = coefficients[count - 1];
#if defined(__GNUC__) && __GNUC__ >= 8 && !defined(__OPTIMIZE_SIZE__)
#pragma GCC unroll 10
#endif
  for (int power = count - 2; power >= 0; --power) sum = tq_fma(sum, x, coefficients[power]);
  return sum;
}

/* A small whole number, in two's complement. */
TQ_INLINE uint32_t tq_whole(float a) { return tq_bits(a + 0x1.8p23f) - 0x4B400000; }

TQ_INLINE float tq_power_of_two(uint32_t exponent) { return tq_float((exponent + 127) << 23); }

/* e^(x + correction) = 2^exponent * (1 + the result) */
TQ_INLINE float tq_exp_fraction(float x, float correction, float exponent) {
  static const float series[] = {1.0f / 2, 1.0f / 6, 1.0f / 24, 1.0f / 120, 1.0f / 720, 1.0f / 5040};
  const float rest = tq_fma(exponent, -0x1.62e4p-1f, x) + tq_fma(exponent, -0x1.7f7d1cp-20f, correction);
  return tq_fma(rest * rest, tq_polynomial(rest, series, 6), rest);
}

TQ_INLINE float tq_exp_corrected(float x, float correction) {
  const float high = tq_at_most(x, 89.0f), bounded = x < -104.0f ? 0.0f : high;
  const float exponent = tq_round(tq_mul(bounded + correction, 1.44269504f));
  const uint32_t whole = tq_whole(exponent), half = (uint32_t)((int32_t)whole >> 1);
  const float fraction = 1.0f + tq_exp_fraction(bounded, correction, exponent);
  const float result = tq_mul(fraction * tq_power_of_two(half), tq_power_of_two(whole - half));
  return x < -104.0f ? 0.0f : result;
}

TQ_INLINE float tq_exp(float x) { return tq_exp_corrected(x, -0.0f); }

TQ_INLINE float tq_moderate_expm1(float x) {
  const float exponent = tq_round(tq_mul(x, 1.44269504f)), power = tq_power_of_two(tq_whole(exponent));
  return tq_fma(power, tq_exp_fraction(x, -0.0f, exponent), power - 1.0f);
}

TQ_INLINE float tq_expm1(float x) {
  const float moderate = tq_moderate_expm1(tq_at_least(tq_at_most(x, 20.0f), -20.0f)), large = tq_exp(x);
  return 20.0f < x ? large : x == 0 ? x : moderate;
}

TQ_INLINE float tq_log(float x) {
  static const float series[] = {2.0f / 3, 2.0f / 5, 2.0f / 7, 2.0f / 9};
  const float raised = x * 0x1p23f;
  const uint32_t root_half = tq_bits(0.70710678f), shifted = tq_bits(x < 0x1p-126f ? raised : x) - root_half;
  const float exponent = (float)((int32_t)shifted >> 23) - (x < 0x1p-126f ? 23.0f : 0.0f);
  const float f = tq_float((shifted & 0x7FFFFF) + root_half) - 1.0f, s = f / (2.0f + f), square = s * s;
  const float rest = tq_fma(s, tq_mul(square, tq_polynomial(square, series, 4)) - f, exponent * 0x1.7f7d1cp-20f);
  const float ordinary = tq_fma(exponent, 0x1.62e4p-1f, f + rest), special = x < 0 ? NAN : x == 0 ? -INFINITY : x;
  return ((0 < x) & (x < INFINITY)) ? ordinary : special;
}

TQ_INLINE float tq_log1p(float x) {
  const float sum = 1.0f + x, lost = (x - (sum - 1.0f)) / sum, result = tq_log(sum) + (tq_is_nan(lost) ? 0.0f : lost);
  return sum == 1.0f ? x : result;
}

/* A NaN gives `most`. Compilers make one instruction of this, but several of the same in floats. */
TQ_INLINE float tq_size_up_to(float x, float most) {
  const uint32_t size = tq_bits(x) & 0x7FFFFFFF;
  return tq_float(size < tq_bits(most) ? size : tq_bits(most));
}

/* A recurrent cell waits for these two, so they are kept short: one sum rounds the exponent and gives its bits. */
TQ_INLINE float tq_tanh(float x) {
  const float size = tq_size_up_to(x, 10.0f), shifted = tq_mul(size, 2 * 1.44269504f) + 0x1.8p23f;
  const float power = tq_power_of_two(tq_bits(shifted));
  const float growth = tq_fma(power, tq_exp_fraction(size + size, -0.0f, shifted - 0x1.8p23f), power - 1.0f);
  return tq_with_sign_of(growth, x) / (growth + tq_unless_nan(2.0f, x));
}

/* The exponential is raised by 2^63, so that it rounds to a subnormal only once. An odd shift would move ties. */
TQ_INLINE float tq_sigmoid(float x) {
  const float size = tq_size_up_to(x, 104.0f), shift = 0x1.8p23f + 127 + 63;
  const float shifted = tq_mul(size, -1.44269504f) + shift, power = tq_float(tq_bits(shifted) << 23);
  const float raised = tq_fma(power, tq_exp_fraction(-size, -0.0f, shifted - shift), power), decay = raised * 0x1p-63f;
  return (x < 0 ? decay : tq_unless_nan(1.0f, x)) / tq_fma(raised, 0x1p-63f, 1.0f);
}

TQ_INLINE float tq_normal_tail(float size) {
  static const float fit[] = {0.188821286f,  0.303948313f,   0.387136668f,   0.373046011f,  0.241625875f,
                              0.0602177046f, -0.0563771836f, -0.0502180383f, 0.0124673182f, 0.0157418437f};
  const float x = tq_at_most(size, 14.5f), t = 1.0f / tq_fma(x, 0.25f, 1.0f), head = tq_float(tq_bits(x) & 0xFFFFF000);
  const float density = tq_exp_corrected(tq_mul(head * head, -0.5f), tq_mul((head - x) * (head + x), 0.5f));
  return tq_mul(tq_polynomial(t - 0.5f, fit, 10) * t, density);
}

TQ_INLINE float tq_erf(float x) {
  static const float fit[] = {0.128379166f,   -0.37612626f,    0.112835944f,   -0.0268542115f,
                              0.00518908724f, -0.00080168643f, 7.87587487e-05f};
  const float size = tq_abs(x), central = tq_fma(size, tq_polynomial(size * size, fit, 7), size);
  const float outer = tq_fma(tq_normal_tail(tq_mul(tq_at_most(size, 5.0f), 1.41421356f)), -2.0f, 1.0f);
  return tq_with_sign_of(size < 1.0f ? central : outer, x);
}

TQ_INLINE float tq_gated(float x, float gate) { return tq_mul(tq_at_least(x, -128.0f), gate); }

TQ_INLINE float tq_hardswish(float x) { return tq_mul(x, tq_div(tq_at_most(tq_at_least(x + 3.0f, 0.0f), 6.0f), 6.0f)); }

TQ_INLINE float tq_silu(float x) { return tq_gated(x, tq_sigmoid(x)); }

TQ_INLINE float tq_gelu(float x) {
  const float tail = tq_normal_tail(tq_abs(x)), rest = 1.0f - tail;
  return tq_gated(x, x < 0 ? tail : rest);
}

TQ_INLINE float tq_gelu_tanh(float x) {
  const float slope = tq_fma((float)(1.5957691216057308 * 0.044715), x * x, (float)1.5957691216057308);
  return tq_gated(x, tq_sigmoid(tq_mul(x, slope)));
}

/* The rarer functions are series in doubles, rounded once. */
static double tq_times(double a, double b) {
  const volatile double product = a * b;
  return product;
}

static double tq_factorial_series(double x, int first, int step) {
  static const double inverses[] = {1, 1, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720, 1.0 / 5040, 1.0 / 40320,
                                    1.0 / 362880, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800};
  double sum = 0;
  for (int place = 13 - (13 - first) % step; place >= 0; place -= step) sum = tq_times(sum, x) + inverses[place];
  return sum;
}

static double tq_odd_series(double t, double x) {
  double sum = 0;
  for (int odd = 23; odd > 0; odd -= 2) sum = tq_times(sum, x) + 1.0 / odd;
  return tq_times(sum, t);
}

static double tq_wide_sine(float x, unsigned quarter_turns) {
  static const uint64_t two_over_pi[] = {0,          0xA2F9836E, 0x4E441529, 0xFC2757D1,
                                         0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB};
  const uint32_t bits = tq_bits(x), exponent = bits >> 23 & 255;
  double rest = (double)x;
  if (exponent == 255) return (double)(x * 0);
  if (exponent >= 126) {
    const uint32_t first = (exponent - 120) / 32, shift = 32 - (exponent - 120) % 32;
    uint64_t parts[3];
    for (uint32_t part = 0; part < 3; ++part) {
      const uint64_t window = (two_over_pi[first + part] << 32 | two_over_pi[first + part + 1]) >> shift & 0xFFFFFFFF;
      parts[part] = window * ((bits & 0x7FFFFF) | 0x800000);
    }
    const uint64_t size = (parts[0] << 32) + parts[1] + (parts[2] >> 32), turns = x < 0 ? 0 - size : size;
    const uint64_t whole = (turns + ((uint64_t)1 << 61)) >> 62;
    rest = tq_times((double)(int64_t)(turns - (whole << 62)), 0x1.921fb54442d18p-62);
    quarter_turns += (unsigned)whole;
  }
  const double square = -tq_times(rest, rest);
  const double size = quarter_turns % 2 ? tq_factorial_series(square, 0, 2) : rest * tq_factorial_series(square, 1, 2);
  return quarter_turns % 4 < 2 ? size : -size;
}

static float tq_turned_sine(float x, unsigned quarter_turns) {
  static const float sines[] = {-1.0f / 6, 1.0f / 120, -1.0f / 5040, 1.0f / 362880};
  static const float cosines[] = {1, -1.0f / 2, 1.0f / 24, -1.0f / 720, 1.0f / 40320, -1.0f / 3628800};
  if (tq_abs(x) > 100) return (float)tq_wide_sine(x, quarter_turns);
  const float turns = tq_round(tq_mul(x, 0.636619772f));
  const float rest = tq_fma(turns, -0x1.68c234p-39f, tq_fma(turns, 0x1.2aefp-18f, tq_fma(turns, -0x1.922p+0f, x)));
  const uint32_t quadrant = tq_whole(turns) + quarter_turns;
  const float square = rest * rest;
  const float sine = square == 0 ? x : tq_fma(rest * square, tq_polynomial(square, sines, 4), rest);
  return tq_float(tq_bits((quadrant & 1) ? tq_polynomial(square, cosines, 6) : sine) ^ (quadrant & 2) << 30);
}

TQ_INLINE float tq_sin(float x) { return tq_turned_sine(x, 0); }

TQ_INLINE float tq_cos(float x) { return tq_turned_sine(x, 1); }

static float tq_tan(float x) { return (float)(tq_wide_sine(x, 0) / tq_wide_sine(x, 1)); }

static double tq_wide_arctangent(double x) {
  const double half_pi = 0x1.921fb54442d18p+0, size = fabs(x), t = size > 1 ? 1 / size : size;
  const double folded = t > 0.4142 ? (t - 1) / (t + 1) : t;
  const double angle = tq_odd_series(folded, -tq_times(folded, folded)) + (t > 0.4142 ? half_pi / 2 : 0);
  return copysign(size > 1 ? half_pi - angle : angle, x);
}

static float tq_atan(float x) { return (float)tq_wide_arctangent((double)x); }

static float tq_asin(float x) { return (float)tq_wide_arctangent((double)x / sqrt((1 - (double)x) * (1 + (double)x))); }

static float tq_acos(float x) { return (float)(2 * tq_wide_arctangent(sqrt((1 - (double)x) / (1 + (double)x)))); }

static double tq_wide_logarithm(double size) {
  if (size == 0 || size > 0x1p128) return size == 0 ? -1e60 : 1e60;
  const uint64_t root_half = 0x3FE6A09E667F3BCD, shifted = tq_wide_bits(size) - root_half + ((uint64_t)1024 << 52);
  const double fraction = tq_double((shifted & 0xFFFFFFFFFFFFF) + root_half), t = (fraction - 1) / (fraction + 1);
  return tq_times((int)(shifted >> 52) - 1024, 0x1.62e42fefa39efp-1) + tq_times(2, tq_odd_series(t, tq_times(t, t)));
}

static float tq_wide_pow(float a, float b) {
  const double base = (double)a, power = (double)b, ln2 = 0x1.62e42fefa39efp-1;
  if (b == 0 || a == 1 || (a == -1 && fabs(power) > 0x1p128)) return 1;
  if (a != a || b != b) return a + b;
  const int whole = floor(power) == power, odd = whole && floor(power / 2) != power / 2;
  if (a < 0 && base > -0x1p128 && !whole) return NAN;
  const double unbounded = tq_times(power, tq_wide_logarithm(fabs(base)));
  const double exponent = fabs(unbounded) < 200 ? unbounded : copysign(200.0, unbounded);
  const double twos = floor(tq_times(exponent, 1 / ln2) + 0.5);
  const double size =
      tq_factorial_series(exponent - tq_times(twos, ln2), 0, 1) * tq_double((uint64_t)((int)twos + 1023) << 52);
  return (float)(odd ? copysign(size, base) : size);
}

TQ_INLINE float tq_pow(float a, float b) { return b == 2 ? tq_mul(a, a) : tq_wide_pow(a, b); }
)c";

constexpr char kRows[] = R"c(
/* The upper half of the 16 lanes joins the lower, until one is left. */
static float tq_fold_by_halves(float* lanes, int multiplies) {
  for (int half = 8; half > 0; half /= 2)
    for (int j = 0; j < half; ++j) lanes[j] = multiplies ? lanes[j] * lanes[j + half] : lanes[j] + lanes[j + half];
  return lanes[0];
}

static float tq_join_lanes(const double* wide, int multiplies) {
  float lanes[16];
  for (int j = 0; j < 16; ++j) lanes[j] = (float)wide[j];
  return tq_fold_by_halves(lanes, multiplies);
}

static float tq_peak(const float* x, ptrdiff_t count) {
  float peak = -INFINITY;
  for (ptrdiff_t i = 0; i < count; ++i) peak = x[i] > peak ? x[i] : peak;
  return peak == -INFINITY ? 0.0f : peak + 0.0f;
}

/* Gives the total of the weights, each rounded to a multiple of 2^-44, which is exact. */
static double tq_weigh(float* weights, const float* x, float peak, ptrdiff_t count) {
  int64_t uppers = 0, lowers = 0;
  int undefined = 0;
  for (ptrdiff_t i = 0; i < count; ++i) weights[i] = tq_exp(x[i] - peak);
  for (ptrdiff_t i = 0; i < count; ++i) {
    const float upper = weights[i] + 2.0f, lower = (weights[i] - (upper - 2.0f)) + 0x1.8p-21f;
    uppers += (int32_t)(tq_bits(upper) - tq_bits(2.0f));
    lowers += (int32_t)(tq_bits(lower) - tq_bits(0x1.8p-21f));
    undefined |= tq_is_nan(weights[i]);
  }
  const double total = (double)uppers * 0x1p-22 + (double)lowers * 0x1p-44;
  return undefined ? (double)NAN : total == 0 ? 1 : total;
}

static void tq_softmax(float* y, const float* x, ptrdiff_t count) {
  const float factor = (float)(1 / tq_weigh(y, x, tq_peak(x, count), count));
  for (ptrdiff_t i = 0; i < count; ++i) y[i] *= factor;
}

static void tq_log_softmax(float* y, const float* x, ptrdiff_t count) {
  const float peak = tq_peak(x, count), offset = tq_log((float)tq_weigh(y, x, peak, count));
  for (ptrdiff_t i = 0; i < count; ++i) y[i] = x[i] - peak - offset;
}

/* The mean of x - centre, or of its square: in 16 lanes over stretches of 256, and those in doubles. */
static double tq_mean_about(const float* x, ptrdiff_t count, float centre, int squares) {
  double total = 0;
  for (ptrdiff_t first = 0; first < count; first += 256) {
    float lanes[16] = {0};
    for (ptrdiff_t i = first; i < count && i < first + 256; i += 16) {
      for (ptrdiff_t j = 0; j < (count - i < 16 ? count - i : 16); ++j) {
        const float d = x[i + j] - centre;
        lanes[j] = squares ? tq_fma(d, d, lanes[j]) : lanes[j] + d;
      }
    }
    total += (double)tq_fold_by_halves(lanes, 0);
  }
  return total / (double)count;
}

typedef struct { float centre, residue, inverse; } tq_moments;
static tq_moments tq_moments_of(const float* x, ptrdiff_t count, int centered, float epsilon) {
  tq_moments m = {0, 0, 0};
  if (centered) m.centre = (float)tq_mean_about(x, count, 0, 0);
  if (centered) m.residue = (float)tq_mean_about(x, count, m.centre, 0);
  const volatile double square = tq_mean_about(x, count, m.centre, 1);
  const double variance = square - (double)m.residue * (double)m.residue;
  m.inverse = (float)(1 / sqrt((variance < 0 ? 0 : variance) + (double)epsilon));
  return m;
}

/* Moves each place on by one frame of its ring. */
TQ_INLINE void tq_advance(int32_t* places, int count, int32_t length) {
  for (int i = 0; i < count; ++i) places[i] = places[i] + 1 == length ? 0 : places[i] + 1;
}

/* Codes are one stream of two's complement fields, from the lowest bit up. One bit is -1 or +1. */
TQ_INLINE void tq_unpack(int8_t* restrict codes, const uint8_t* restrict stream, ptrdiff_t first, ptrdiff_t count,
                         int bits) {
  const int sign = 1 << (bits - 1);
  ptrdiff_t i = 0;
  for (; bits == 4 && first % 2 == 0 && i + 2 <= count; i += 2) {
    const int pair = stream[(first + i) / 2];
    codes[i] = (int8_t)(((pair & 15) ^ 8) - 8);
    codes[i + 1] = (int8_t)(((pair >> 4) ^ 8) - 8);
  }
  for (; i < count; ++i) {
    const size_t at = (size_t)(first + i) * (size_t)bits;
    const int field = (stream[at / 8] | stream[at / 8 + 1] << 8) >> at % 8 & (2 * sign - 1);
    codes[i] = (int8_t)(bits == 1 ? 2 * field - 1 : (field ^ sign) - sign);
  }
}

static int32_t tq_total(const uint8_t* x, ptrdiff_t count) {
  int32_t total = 0;
  for (ptrdiff_t i = 0; i < count; ++i) total += x[i];
  return total;
}

/* sums[r][c] is row r of x times channel c of w, which is [depth / 4][width][4]. Up to 8 rows and 16 channels. */
#if defined(__GNUC__) && defined(__AVX512VNNI__)
#include <immintrin.h>
#define TQ_ROWS_AT_ONCE 8
TQ_INLINE void tq_dot_rows(int32_t (*sums)[16], const uint8_t* x, ptrdiff_t stride, int rows, const int8_t* w,
                           ptrdiff_t width, ptrdiff_t depth) {
  __m512i totals[8];
  TQ_UNROLLED
  for (int r = 0; r < rows; ++r) totals[r] = _mm512_setzero_si512();
  for (ptrdiff_t k = 0; k < depth; k += 4) {
    const __m512i codes = _mm512_maskz_loadu_epi32((__mmask16)((1 << width) - 1), w + k * width);
    TQ_UNROLLED
    for (int r = 0; r < rows; ++r) {
      int32_t quad;
      memcpy(&quad, x + r * stride + k, 4);
      totals[r] = _mm512_dpbusd_epi32(totals[r], _mm512_set1_epi32(quad), codes);
    }
  }
  TQ_UNROLLED
  for (int r = 0; r < rows; ++r) _mm512_storeu_si512(sums[r], totals[r]);
}
#elif defined(__GNUC__) && defined(__AVX2__)
#include <immintrin.h>
#define TQ_ROWS_AT_ONCE 8
TQ_INLINE void tq_dot_rows(int32_t (*sums)[16], const uint8_t* x, ptrdiff_t stride, int rows, const int8_t* w,
                           ptrdiff_t width, ptrdiff_t depth) {
  for (ptrdiff_t c = 0; c < width; c += 8) {
    const __m256i used = _mm256_cmpgt_epi32(_mm256_set1_epi32((int)(width - c)), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
    __m256i totals[8];
    TQ_UNROLLED
    for (int r = 0; r < rows; ++r) totals[r] = _mm256_setzero_si256();
    for (ptrdiff_t k = 0; k < depth; k += 4) {
      const __m256i codes = _mm256_maskload_epi32((const int*)(const void*)(w + k * width + 4 * c), used);
      const __m256i even = _mm256_srai_epi16(_mm256_slli_epi16(codes, 8), 8), odd = _mm256_srai_epi16(codes, 8);
      TQ_UNROLLED
      for (int r = 0; r < rows; ++r) {
        int32_t quad;
        memcpy(&quad, x + r * stride + k, 4);
        const __m256i all = _mm256_set1_epi32(quad);
        const __m256i first = _mm256_madd_epi16(_mm256_and_si256(all, _mm256_set1_epi16(255)), even);
        totals[r] = _mm256_add_epi32(totals[r], _mm256_add_epi32(first, _mm256_madd_epi16(_mm256_srli_epi16(all, 8), odd)));
      }
    }
    TQ_UNROLLED
    for (int r = 0; r < rows; ++r) memcpy(sums[r] + c, totals + r, 32);
  }
}
#else
#define TQ_ROWS_AT_ONCE 1
TQ_INLINE void tq_dot_rows(int32_t (*restrict sums)[16], const uint8_t* restrict x, ptrdiff_t stride, int rows,
                           const int8_t* restrict w, ptrdiff_t width, ptrdiff_t depth) {
  for (int r = 0; r < rows; ++r, x += stride) {
    memset(sums[r], 0, sizeof sums[r]);
    for (ptrdiff_t k = 0; k < depth; k += 4) {
      const int32_t x0 = x[k], x1 = x[k + 1], x2 = x[k + 2], x3 = x[k + 3];
      const int8_t* const q = w + k * width;
      for (ptrdiff_t c = 0; c < width; ++c)
        sums[r][c] += x0 * q[4 * c] + x1 * q[4 * c + 1] + x2 * q[4 * c + 2] + x3 * q[4 * c + 3];
    }
  }
}
#endif
TQ_STEP void tq_dot(int32_t (*sums)[16], const uint8_t* x, ptrdiff_t stride, ptrdiff_t rows, const int8_t* w,
                    ptrdiff_t width, ptrdiff_t depth) {
  if (TQ_ROWS_AT_ONCE == 8 && rows == 8) tq_dot_rows(sums, x, stride, 8, w, width, depth);
  else for (ptrdiff_t r = 0; r < rows; ++r) tq_dot_rows(sums + r, x + r * stride, stride, 1, w, width, depth);
}
)c";

// Calls `found` with each name that begins with tq_, and whether its line begins a definition.
void for_each_routine_name(const Text& code, FunctionRef<void(Text name, bool is_defined)> found) {
  for (std::size_t at = code.find("tq_"), end = 0; at != Text::npos; at = code.find("tq_", end)) {
    end = code.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_", at);
    const std::size_t line = code.rfind('\n', at) + 1;
    found(code.substr(at, end - at), code[line] != ' ' && code.find('(', line) == end);
  }
}

}  // namespace

Text routines_for(const Text& code) {
  const Text library = Text("\n") + kArithmetic + kFunctions + kRows;
  std::set<Text> called;
  const auto note_calls = [&](Text name, bool /*is_defined*/) { called.insert(std::move(name)); };
  for_each_routine_name(code, note_calls);
  Text kept;
  for (std::size_t end = library.size() - 1, start = 0; end > 0; end = start) {
    start = library.rfind("\n\n", end - 1);
    const Text routine = library.substr(start + 1, end - start);
    bool is_called = false;
    for_each_routine_name(routine, [&](const Text& name, bool is_defined) {
      is_called = is_called || (is_defined && called.count(name) != 0);
    });
    if (!is_called) continue;
    for_each_routine_name(routine, note_calls);
    kept.insert(0, routine);
  }
  return kPreamble + kept;
}

}  // namespace torshq::detail::c
