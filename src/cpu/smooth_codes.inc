// The codes of a smooth activation, by way of its stand-in (smooth_fit.hpp).
#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)

TORSHQ_INLINE F32 term_of_piece(const float* terms, I32 piece) {
#if defined(TORSHQ_IN_AVX512)
  return {_mm512_maskz_permutexvar_ps(first_lanes(kLanes), piece.raw, load(terms).raw)};
#else
  return {_mm256_permutevar8x32_ps(load(terms).raw, piece.raw)};
#endif
}

// NaN stays.
TORSHQ_INLINE F32 stand_in(const SmoothFit& fit, F32 x) {
  constexpr int kTerms = SmoothFit::terms_for(kLanes), kLowBits = kLanes == 16 ? 21 : 22;
  const F32 t = at_most(mul_add(abs(x), splat(fit.stretch), splat(1.0F)), SmoothFit::kLastPlace);
  const I32 piece = to_bits(t) >> kLowBits;
  const F32 rest = t - from_bits(to_bits(t) & splat(-(1 << kLowBits)));
  F32 dip = term_of_piece(fit.terms[kTerms - 1], piece);
  TORSHQ_UNROLL
  for (int power = kTerms - 2; power >= 0; --power) dip = mul_add(dip, rest, term_of_piece(fit.terms[power], piece));
  return at_least(x, 0) - dip;
}

inline bool apply_stand_in(Epilogue::Activation activation, float* values, std::int64_t count) {
  const SmoothFit& fit = smooth_fit(activation, kLanes);
  for (std::int64_t at = 0; at < count; at += kLanes) store(values + at, stand_in(fit, load(values + at)));
  return true;
}

TORSHQ_NOINLINE inline void store_exact_codes(std::uint8_t* codes, const BoundEpilogue& stages, float* values) {
  instruction_loop(activation_of(stages), DType::f32)(values, values, nullptr, nullptr, kBundleLanes, {});
  store_codes(codes, stages.quantizer, bundled::load(values));
}

// A code is found with 16 bits after its point. What is too large for that converts to a fraction of 0, as NaN does.
class SmoothCodeStore {
 public:
  // On a finer grid most codes would be in doubt.
  static TORSHQ_INLINE bool suits(const ByteQuantizer& grid) { return grid.reciprocal_below < 0x1p10F; }

  TORSHQ_INLINE explicit SmoothCodeStore(const BoundEpilogue& stages)
      : stages_(stages),
        fit_(smooth_fit(stages.activation, kLanes)),
        units_(0x1p16F / stages.quantizer.scale),
        least_code_(stages.quantizer.least_code),
        greatest_code_(stages.quantizer.greatest_code) {
    // A quotient that is not clipped is below 257. Five more roundings touch it, and the conversion truncates.
    const float doubt = SmoothFit::kError * units_ + 257 * 0x1p16F * (SmoothFit::kRelativeError + 5 * 0x1p-24F) + 2;
    offset_ = (stages.quantizer.zero + 0.5F) * 0x1p16F + doubt;
    least_sure_ = static_cast<std::int32_t>(2 * doubt) + 1;
  }

  TORSHQ_INLINE void operator()(std::uint8_t* codes, const Bundle& v) const {
    bundled::I32 fixed;
    TORSHQ_EACH_WAY fixed.ways[way] = to_int(mul_add(stand_in(fit_, v.ways[way]), splat(units_), splat(offset_)));
    I32 least = fixed.ways[0] & splat(0xFFFF);
    TORSHQ_EACH_WAY least = min(least, fixed.ways[way] & splat(0xFFFF));
    if (!any(least < splat(least_sure_))) return store_limited(codes, fixed >> 16, least_code_, greatest_code_);
    float values[kBundleLanes];
    store(values, v);
    store_exact_codes(codes, stages_, values);
  }

 private:
  const BoundEpilogue& stages_;
  const SmoothFit& fit_;
  float units_, offset_ = 0;
  std::int32_t least_code_, greatest_code_, least_sure_ = 0;
};

#else

class SmoothCodeStore;

inline bool apply_stand_in(Epilogue::Activation /*activation*/, float* /*values*/, std::int64_t /*count*/) {
  return false;
}

#endif
