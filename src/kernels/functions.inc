// The elementary functions, to the bit and within a few ulp. The CPU compiles this text over vectors
// (cpu/isa/math.inc), and the GPU takes it as a string and compiles it over single floats (cuda/prelude.hpp). So it
// holds no directive and nothing from std. mul_add() rounds once, and every other operator rounds by itself.
// clang-format off
TORSHQ_SHARED_TEXT(

// The coefficients run from the constant up.
template <unsigned kCount>
TORSHQ_INLINE F32 polynomial(F32 x, const float (&coefficients)[kCount]) {
  F32 sum = splat(coefficients[kCount - 1]);
  TORSHQ_UNROLL
  for (unsigned power = kCount - 1; power > 0; --power) sum = mul_add(sum, x, splat(coefficients[power - 1]));
  return sum;
}

// ln 2 in two parts, the first so short that its product with an exponent is exact.
inline constexpr float kLn2High = 0x1.62e4p-1F, kLn2Low = 0x1.7f7d1cp-20F;

// e^(x + correction) = 2^exponent * (1 + the result).
TORSHQ_INLINE F32 exp_fraction(F32 x, F32 correction, F32& exponent) {
  constexpr float kSeries[] = {1.0F / 2, 1.0F / 6, 1.0F / 24, 1.0F / 120, 1.0F / 720, 1.0F / 5040};
  exponent = round((x + correction) * splat(1.44269504F));
  const F32 rest = mul_add(exponent, splat(-kLn2High), x) + mul_add(exponent, splat(-kLn2Low), correction);
  return mul_add(rest * rest, polynomial(rest, kSeries), rest);
}

// e^(x + correction), where the correction is small, and would be lost by adding it to x.
TORSHQ_INLINE F32 exp_corrected(F32 x, F32 correction) {
  const Mask vanishes = x < splat(-104.0F);  // kept from underflowing, which is very slow on some processors
  F32 exponent = x;
  const F32 fraction = splat(1.0F) + exp_fraction(select(vanishes, zeros(), at_most(x, 89.0F)), correction, exponent);
  return scaled_unless(vanishes, fraction, exponent);
}

// Adding -0 changes nothing, so the compiler drops it.
TORSHQ_INLINE F32 exp(F32 x) { return exp_corrected(x, splat(-0.0F)); }

// For |x| up to 88.
TORSHQ_INLINE F32 moderate_expm1(F32 x) {
  F32 exponent = x;
  const F32 fraction = exp_fraction(x, splat(-0.0F), exponent);
  const F32 power = power_of_two(to_int(exponent));
  return mul_add(power, fraction, power - splat(1.0F));
}

TORSHQ_INLINE F32 expm1(F32 x) {
  const F32 moderate = moderate_expm1(at_least(at_most(x, 20.0F), -20.0F));
  return select(splat(20.0F) < x, exp(x), select(x == zeros(), x, moderate));
}

// With x = 2^e * (1 + f) and s = f / (2 + f), log(1 + f) = 2 atanh(s).
TORSHQ_INLINE F32 log(F32 x) {
  constexpr float kSeries[] = {2.0F / 3, 2.0F / 5, 2.0F / 7, 2.0F / 9};
  const I32 root_half = to_bits(splat(0.70710678F));
  const Mask subnormal = x < splat(0x1p-126F);
  const I32 shifted = to_bits(select(subnormal, x * splat(0x1p23F), x)) - root_half;
  const F32 exponent = to_float(shifted >> 23) - select(subnormal, splat(23.0F), zeros());
  const F32 f = from_bits((shifted & splat(0x7FFFFF)) + root_half) - splat(1.0F);
  const F32 s = f / (splat(2.0F) + f), square = s * s;
  const F32 small = mul_add(s, square * polynomial(square, kSeries) - f, exponent * splat(kLn2Low));
  const F32 ordinary = mul_add(exponent, splat(kLn2High), f + small);
  const F32 special = select(x < zeros(), splat(kNanFloat), select(x == zeros(), splat(-kInfiniteFloat), x));
  return select((zeros() < x) & (x < splat(kInfiniteFloat)), ordinary, special);
}

TORSHQ_INLINE F32 log1p(F32 x) {
  const F32 sum = splat(1.0F) + x;
  const F32 lost = (x - (sum - splat(1.0F))) / sum;
  return select(sum == splat(1.0F), x, log(sum) + select(is_nan(lost), zeros(), lost));
}

TORSHQ_INLINE F32 tanh(F32 x) {
  const F32 size = at_most(abs(x), 10.0F);
  const F32 growth = moderate_expm1(size + size);
  return with_sign_of(growth / (growth + splat(2.0F)), x);
}

TORSHQ_INLINE F32 sigmoid(F32 x) {
  const F32 decay = exp(-abs(x));
  return select(x < zeros(), decay, splat(1.0F)) / (splat(1.0F) + decay);
}

// The standard normal probability above x >= 0. The polynomial interpolates tail * e^(x^2 / 2) / t at Chebyshev nodes.
TORSHQ_INLINE F32 normal_tail(F32 x) {
  constexpr float kFit[] = {0.188821286F,  0.303948313F,   0.387136668F,   0.373046011F,  0.241625875F,
                            0.0602177046F, -0.0563771836F, -0.0502180383F, 0.0124673182F, 0.0157418437F};
  x = at_most(x, 14.5F);
  const F32 t = splat(1.0F) / mul_add(x, splat(0.25F), splat(1.0F));
  const F32 head = from_bits(to_bits(x) & splat(-4096));  // 12 bits, so its square is exact
  const F32 density = exp_corrected(head * head * splat(-0.5F), (head - x) * (head + x) * splat(0.5F));
  return polynomial(t - splat(0.5F), kFit) * t * density;
}

// Below 1, the polynomial interpolates erf(x) / x - 1 in x^2 at Chebyshev nodes.
TORSHQ_INLINE F32 erf(F32 x) {
  constexpr float kFit[] = {0.128379166F,   -0.37612626F,    0.112835944F,   -0.0268542115F,
                            0.00518908724F, -0.00080168643F, 7.87587487e-05F};
  const F32 size = abs(x);
  const F32 central = mul_add(size, polynomial(size * size, kFit), size);
  const F32 outer = mul_add(normal_tail(at_most(size, 5.0F) * splat(1.41421356F)), splat(-2.0F), splat(1.0F));
  return with_sign_of(select(size < splat(1.0F), central, outer), x);
}

// Beyond this, pi / 2 in three parts is too short.
inline constexpr float kLargestReducedAngle = 100;

// sin(x + quarter_turns * pi / 2), for |x| up to kLargestReducedAngle. Each part's product with `turns` is exact.
TORSHQ_INLINE F32 turned_sine(F32 x, int quarter_turns) {
  constexpr float kSine[] = {-1.0F / 6, 1.0F / 120, -1.0F / 5040, 1.0F / 362880};
  constexpr float kCosine[] = {1, -1.0F / 2, 1.0F / 24, -1.0F / 720, 1.0F / 40320, -1.0F / 3628800};
  constexpr float kQuarterTurn[] = {0x1.922p+0F, -0x1.2aefp-18F, 0x1.68c234p-39F};
  const F32 turns = round(x * splat(0.636619772F));
  F32 rest = x;
  for (const float part : kQuarterTurn) rest = mul_add(turns, splat(-part), rest);
  const I32 quadrant = to_int(turns) + splat(quarter_turns);
  const F32 square = rest * rest;
  const F32 sine = select(square == zeros(), x, mul_add(rest * square, polynomial(square, kSine), rest));
  const F32 size = select((quadrant & splat(1)) == splat(0), sine, polynomial(square, kCosine));
  return from_bits(to_bits(size) ^ ((quadrant & splat(2)) << 30));
}

// ---- Activations: x times a gate. Bounding x keeps a closed gate at -infinity from giving NaN. ----

TORSHQ_INLINE F32 gated(F32 x, F32 gate) { return at_least(x, -128.0F) * gate; }

TORSHQ_INLINE F32 silu(F32 x) { return gated(x, sigmoid(x)); }

TORSHQ_INLINE F32 hardswish(F32 x) { return x * (at_most(at_least(x + splat(3.0F), 0.0F), 6.0F) / splat(6.0F)); }

TORSHQ_INLINE F32 gelu(F32 x) {
  const F32 tail = normal_tail(abs(x));
  return gated(x, select(x < zeros(), tail, splat(1.0F) - tail));
}

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel.
TORSHQ_INLINE F32 gelu_tanh(F32 x) {
  constexpr double kSlope = 1.5957691216057308;  // 2 sqrt(2 / pi)
  constexpr float kCubic[] = {static_cast<float>(kSlope), static_cast<float>(kSlope * 0.044715)};
  return gated(x, sigmoid(x * polynomial(x * x, kCubic)));
}

)
// clang-format on
