inline constexpr int kWays = kIsa == Isa::portable ? 1 : kMostWays;
inline constexpr int kBundleLanes = kWays * kLanes;

using SingleF32 = F32;
using SingleI32 = I32;
using SingleMask = Mask;
template <class Number>
TORSHQ_INLINE auto splat_single(Number a) {
  return splat(a);
}
template <class T>
TORSHQ_INLINE auto load_single(const T* from) {
  return load(from);
}

#define TORSHQ_EACH_WAY \
  TORSHQ_UNROLL         \
  for (int way = 0; way < kWays; ++way)

// The part of the vocabulary that functions.inc needs.
namespace bundled {

struct F32 {
  SingleF32 ways[kWays];
};
struct I32 {
  SingleI32 ways[kWays];
};
struct Mask {
  SingleMask ways[kWays];
};

// Defines a function whose result has the expression in each way.
#define TORSHQ_BUNDLED(Result, signature, expression) \
  TORSHQ_INLINE Result signature {                    \
    Result result;                                    \
    TORSHQ_EACH_WAY result.ways[way] = expression;    \
    return result;                                    \
  }
#define TORSHQ_BUNDLED_OF_ONE(Result, name, Operand) TORSHQ_BUNDLED(Result, name(const Operand& a), name(a.ways[way]))
#define TORSHQ_BUNDLED_OF_TWO(Result, name, Operand) \
  TORSHQ_BUNDLED(Result, name(const Operand& a, const Operand& b), name(a.ways[way], b.ways[way]))

// clang-format off
TORSHQ_BUNDLED(F32, repeated(SingleF32 a), a)
TORSHQ_BUNDLED(F32, splat(float a), splat_single(a))
TORSHQ_BUNDLED(I32, splat(std::int32_t a), splat_single(a))
TORSHQ_BUNDLED(F32, zeros(), splat_single(0.0F))
TORSHQ_BUNDLED(F32, load(const float* from), load_single(from + way * kLanes))
TORSHQ_BUNDLED_OF_ONE(F32, operator-, F32)
TORSHQ_BUNDLED_OF_ONE(F32, abs, F32)
TORSHQ_BUNDLED_OF_ONE(F32, round, F32)
TORSHQ_BUNDLED_OF_ONE(F32, to_float, I32)
TORSHQ_BUNDLED_OF_ONE(F32, from_bits, I32)
TORSHQ_BUNDLED_OF_ONE(F32, power_of_two, I32)
TORSHQ_BUNDLED_OF_ONE(I32, to_int, F32)
TORSHQ_BUNDLED_OF_ONE(I32, to_bits, F32)
TORSHQ_BUNDLED_OF_ONE(Mask, is_nan, F32)
TORSHQ_BUNDLED_OF_TWO(F32, operator+, F32)
TORSHQ_BUNDLED_OF_TWO(F32, operator-, F32)
TORSHQ_BUNDLED_OF_TWO(F32, operator*, F32)
TORSHQ_BUNDLED_OF_TWO(F32, operator/, F32)
TORSHQ_BUNDLED_OF_TWO(F32, max, F32)
TORSHQ_BUNDLED_OF_TWO(F32, with_sign_of, F32)
TORSHQ_BUNDLED_OF_TWO(I32, operator+, I32)
TORSHQ_BUNDLED_OF_TWO(I32, operator-, I32)
TORSHQ_BUNDLED_OF_TWO(I32, operator&, I32)
TORSHQ_BUNDLED_OF_TWO(I32, operator^, I32)
TORSHQ_BUNDLED_OF_TWO(Mask, operator<, F32)
TORSHQ_BUNDLED_OF_TWO(Mask, operator==, F32)
TORSHQ_BUNDLED_OF_TWO(Mask, operator==, I32)
TORSHQ_BUNDLED_OF_TWO(Mask, operator&, Mask)
TORSHQ_BUNDLED(I32, operator<<(const I32& a, int count), a.ways[way] << count)
TORSHQ_BUNDLED(I32, operator>>(const I32& a, int count), a.ways[way] >> count)
TORSHQ_BUNDLED(F32, at_least(const F32& a, float lo), at_least(a.ways[way], lo))
TORSHQ_BUNDLED(F32, at_most(const F32& a, float hi), at_most(a.ways[way], hi))
TORSHQ_BUNDLED(F32, clip(const F32& a, SingleF32 lo, SingleF32 hi), clip(a.ways[way], lo, hi))
TORSHQ_BUNDLED(F32, mul_add(const F32& a, const F32& b, const F32& c), mul_add(a.ways[way], b.ways[way], c.ways[way]))
TORSHQ_BUNDLED(F32, select(const Mask& a, const F32& b, const F32& c), select(a.ways[way], b.ways[way], c.ways[way]))
TORSHQ_BUNDLED(F32, scaled_unless(const Mask& a, const F32& b, const F32& c),
               scaled_unless(a.ways[way], b.ways[way], c.ways[way]))
// clang-format on
#undef TORSHQ_BUNDLED_OF_TWO
#undef TORSHQ_BUNDLED_OF_ONE
#undef TORSHQ_BUNDLED

TORSHQ_INLINE void store(float* to, const F32& a) { TORSHQ_EACH_WAY store(to + way * kLanes, a.ways[way]); }

#define TORSHQ_SHARED_TEXT(...) __VA_ARGS__
#include "kernels/functions.inc"
#undef TORSHQ_SHARED_TEXT

}  // namespace bundled

using Bundle = bundled::F32;

// In every lane.
TORSHQ_INLINE F32 largest_lane(F32 a) {
  TORSHQ_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) a = max(a, swap_lanes(a, half));
  return a;
}

TORSHQ_INLINE Bundle largest_lanes(Bundle a) {
  TORSHQ_EACH_WAY a.ways[way] = largest_lane(a.ways[way]);
  return a;
}

TORSHQ_INLINE Bundle finite_part(const Bundle& a) {
  return select(abs(a) < bundled::splat(kInfiniteFloat), a, bundled::zeros());
}

TORSHQ_INLINE Bundle bounded_scale(const Bundle& scale) { return clip(scale, splat(0x1p-126F), splat(0x1p126F)); }

// A row in each way, from row `first` on. Rows past the end repeat the last.
struct BundledRows {
  TORSHQ_INLINE BundledRows(const FloatRows& all, std::int64_t first) : length(all.length) {
    TORSHQ_EACH_WAY {
      numbers[way] = std::min(first + way, all.count - 1);
      data[way] = all.data + numbers[way] * all.stride;
    }
  }

  TORSHQ_INLINE Bundle load_at(std::int64_t at, float padding) const {
    Bundle result;
    if (at + kLanes <= length) {
      TORSHQ_EACH_WAY result.ways[way] = load(data[way] + at);
    } else {
      const int left = static_cast<int>(length - at);
      TORSHQ_EACH_WAY result.ways[way] = padded(load_first(data[way] + at, left), left, splat(padding));
    }
    return result;
  }
  // Into the same rows of a dense matrix.
  TORSHQ_INLINE void store_at(float* matrix, std::int64_t at, const Bundle& a) const {
    if (at + kLanes <= length) {
      TORSHQ_EACH_WAY store(matrix + numbers[way] * length + at, a.ways[way]);
    } else {
      TORSHQ_EACH_WAY store_first(matrix + numbers[way] * length + at, a.ways[way], static_cast<int>(length - at));
    }
  }

  std::int64_t length, numbers[kWays];
  const float* data[kWays];
};

// Whole numbers, each limited to [least, greatest] within a byte, as kBundleLanes bytes.
TORSHQ_INLINE void store_limited(std::uint8_t* to, const bundled::I32& a, std::int32_t least, std::int32_t greatest) {
  [[maybe_unused]] const auto lo = static_cast<char>(least), hi = static_cast<char>(greatest);
#if defined(TORSHQ_IN_AVX512)
  const __m512i bytes = _mm512_packus_epi16(_mm512_packs_epi32(a.ways[0].raw, a.ways[1].raw),
                                            _mm512_packs_epi32(a.ways[2].raw, a.ways[3].raw));
  const __m512i order = _mm512_set_epi32(15, 11, 7, 3, 14, 10, 6, 2, 13, 9, 5, 1, 12, 8, 4, 0);
  const __m512i limited = _mm512_min_epu8(_mm512_max_epu8(bytes, _mm512_set1_epi8(lo)), _mm512_set1_epi8(hi));
  _mm512_storeu_si512(to, _mm512_maskz_permutexvar_epi32(first_lanes(kLanes), order, limited));
#elif defined(TORSHQ_IN_AVX2)
  const __m256i bytes = _mm256_packus_epi16(_mm256_packs_epi32(a.ways[0].raw, a.ways[1].raw),
                                            _mm256_packs_epi32(a.ways[2].raw, a.ways[3].raw));
  const __m256i limited = _mm256_min_epu8(_mm256_max_epu8(bytes, _mm256_set1_epi8(lo)), _mm256_set1_epi8(hi));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm256_permutevar8x32_epi32(limited, _mm256_set_epi32(7, 3, 6, 2, 5, 1, 4, 0)));
#else
  TORSHQ_EACH_WAY store(to + way * kLanes, min(splat(greatest), max(splat(least), a.ways[way])));
#endif
}

// Writes kBundleLanes codes. It holds no call, which would push the caller's constants out of their registers.
TORSHQ_INLINE void store_codes(std::uint8_t* codes, const ByteQuantizer& grid, const Bundle& v) {
  if constexpr (kIsa != Isa::portable) {
    const Bundle carrier = bundled::splat(ByteQuantizer::kRounder + grid.zero);
    const Bundle below = mul_add(v, bundled::splat(grid.reciprocal_below), carrier);
    const bundled::I32 gaps = to_bits(mul_add(v, bundled::splat(grid.reciprocal_above), carrier) - below);
    I32 all = gaps.ways[0];
    TORSHQ_EACH_WAY all = all | gaps.ways[way];
    if (!any(~(all == splat(0)))) {
      const bundled::I32 whole = to_bits(below) - to_bits(bundled::splat(ByteQuantizer::kRounder));
      return store_limited(codes, whole, grid.least_code, grid.greatest_code);
    }
  }
  float values[kBundleLanes];
  store(values, v);
  TORSHQ_UNROLL_BY(1)
  for (int at = 0; at < kBundleLanes; at += kLanes) {
    const F32 clipped = clip(load(values + at), splat(grid.least_value), splat(grid.greatest_value));
    store(codes + at, to_int(quantize(clipped, splat(grid.scale), splat(grid.zero), splat(grid.lo), splat(grid.hi))));
  }
}
