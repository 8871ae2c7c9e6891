// The rarer elementary functions, to the bit: each is worked out in doubles and rounded once. It is shared as
// functions.inc is. times() is a product that never contracts with a sum.
// clang-format off
TORSHQ_SHARED_TEXT(

constexpr double kHalfPi = 0x1.921fb54442d18p+0, kLn2 = 0x1.62e42fefa39efp-1;

// The sum of x^j / (first + step * j)!, as far as 13!.
inline double factorial_series(double x, int first, int step) {
  constexpr double kInverses[] = {1, 1, 1.0 / 2, 1.0 / 6, 1.0 / 24, 1.0 / 120, 1.0 / 720, 1.0 / 5040, 1.0 / 40320,
                                  1.0 / 362880, 1.0 / 3628800, 1.0 / 39916800, 1.0 / 479001600, 1.0 / 6227020800};
  double sum = 0;
  for (int place = 13 - (13 - first) % step; place >= 0; place -= step) sum = times(sum, x) + kInverses[place];
  return sum;
}

// t times the sum of x^j / (2j + 1): atan(t) for x = -t^2, and atanh(t) for x = t^2.
inline double odd_series(double t, double x) {
  constexpr double kInverses[] = {1.0 / 23, 1.0 / 21, 1.0 / 19, 1.0 / 17, 1.0 / 15, 1.0 / 13,
                                  1.0 / 11, 1.0 / 9,  1.0 / 7,  1.0 / 5,  1.0 / 3,  1};
  double sum = 0;
  for (const double inverse : kInverses) sum = times(sum, x) + inverse;
  return times(sum, t);
}

// sin(x + quarter_turns * pi / 2) for any x. The 96 bits of 2 / pi that matter at x's exponent give its quarter turns
// modulo 4, with 62 bits of fraction.
inline double wide_sine(float x, unsigned quarter_turns) {
  constexpr u64 kTwoOverPi[] = {0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB};
  const unsigned bits = bit_cast<unsigned>(x), exponent = bits >> 23 & 255;
  if (exponent == 255) return double{x * 0};
  double rest = x;
  if (exponent >= 126) {
    const unsigned first = (exponent - 120) / 32, shift = 32 - (exponent - 120) % 32;
    u64 parts[3];
    for (unsigned part = 0; part < 3; ++part) {
      const u64 window = (kTwoOverPi[first + part] << 32 | kTwoOverPi[first + part + 1]) >> shift & 0xFFFFFFFF;
      parts[part] = window * ((bits & 0x7FFFFF) | 0x800000);
    }
    const u64 size = (parts[0] << 32) + parts[1] + (parts[2] >> 32), turns = x < 0 ? 0 - size : size;
    const u64 whole = (turns + (u64{1} << 61)) >> 62;
    rest = times(static_cast<double>(static_cast<long long>(turns - (whole << 62))), kHalfPi * 0x1p-62);
    quarter_turns += static_cast<unsigned>(whole);
  }
  const double square = -times(rest, rest);
  const double size = quarter_turns % 2 == 0 ? rest * factorial_series(square, 1, 2) : factorial_series(square, 0, 2);
  return quarter_turns % 4 < 2 ? size : -size;
}

inline double wide_arctangent(double x) {
  const double size = fabs(x), t = size > 1 ? 1 / size : size, folded = t > 0.4142 ? (t - 1) / (t + 1) : t;
  const double angle = odd_series(folded, -times(folded, folded)) + (t > 0.4142 ? kHalfPi / 2 : 0);
  return copysign(size > 1 ? kHalfPi - angle : angle, x);
}

inline float tan(float x) { return static_cast<float>(wide_sine(x, 0) / wide_sine(x, 1)); }
inline float atan(float x) { return static_cast<float>(wide_arctangent(x)); }
inline float asin(float x) {
  const double sine = x;
  return static_cast<float>(wide_arctangent(sine / sqrt((1 - sine) * (1 + sine))));
}
inline float acos(float x) {
  const double cosine = x;
  return static_cast<float>(2 * wide_arctangent(sqrt((1 - cosine) / (1 + cosine))));
}

// Of a float's size. For 0 and infinity it is large enough to outweigh any exponent.
inline double wide_logarithm(double size) {
  if (size == 0 || size > 0x1p128) return size == 0 ? -1e60 : 1e60;
  const u64 root_half = 0x3FE6A09E667F3BCD, shifted = bit_cast<u64>(size) - root_half + (u64{1024} << 52);
  const double fraction = bit_cast<double>((shifted & ((u64{1} << 52) - 1)) + root_half);
  const double t = (fraction - 1) / (fraction + 1);
  return times(static_cast<int>(shifted >> 52) - 1024, kLn2) + times(2, odd_series(t, times(t, t)));
}

// With the special cases of C's pow.
inline float pow(float a, float b) {
  const double base = a, power = b;
  if (b == 2) return a * a;
  if (b == 0 || a == 1 || (a == -1 && fabs(power) > 0x1p128)) return 1;
  if (a != a || b != b) return a + b;
  const bool whole = floor(power) == power, odd = whole && floor(power / 2) != power / 2;
  if (a < 0 && base > -0x1p128 && !whole) return bit_cast<float>(0x7FC00000U);
  const double unbounded = times(power, wide_logarithm(fabs(base)));
  const double exponent = fabs(unbounded) < 200 ? unbounded : copysign(200.0, unbounded);
  const double twos = floor(times(exponent, 1 / kLn2) + 0.5);
  const double size = factorial_series(exponent - times(twos, kLn2), 0, 1) *
                      bit_cast<double>(static_cast<u64>(static_cast<int>(twos) + 1023) << 52);
  return static_cast<float>(odd ? copysign(size, base) : size);
}

)
// clang-format on
