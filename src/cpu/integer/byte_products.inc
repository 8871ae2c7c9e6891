// The ways to multiply bytes. In each, a lane holds a quad: four unsigned activations, or four signed codes.
//   add(sum, x, w)   adds the lane's four products to a partial sum, which starts at 0
//   widened(sum)     gives that partial sum as an int32
// kRows by kVectors is the tile of sums that fits the registers.

TORSHQ_INLINE I32 load_quads(const std::uint8_t* from) {
#if defined(TORSHQ_IN_PORTABLE)
  I32 quads;
  std::memcpy(&quads, from, sizeof quads);
  return quads;
#else
  return load(reinterpret_cast<const std::int32_t*>(from));
#endif
}

TORSHQ_INLINE I32 splat_quad(const std::uint8_t* from) {
  std::int32_t quad = 0;
  std::memcpy(&quad, from, sizeof quad);
  return splat(quad);
}

TORSHQ_INLINE I32 splat_byte(int byte) {
  return splat(static_cast<std::int32_t>(static_cast<unsigned>(byte) * 0x01010101U));
}

// Each lane's byte at this place in memory, unsigned.
TORSHQ_INLINE I32 byte_of(I32 quads, int place) {
#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)
  const I32 order = ((lane_numbers() & splat(3)) << 2) + splat(place - 256);  // -1 selects a zero
#endif
#if defined(TORSHQ_IN_AVX512)
  return {_mm512_shuffle_epi8(quads.raw, order.raw)};
#elif defined(TORSHQ_IN_AVX2)
  return {_mm256_shuffle_epi8(quads.raw, order.raw)};
#elif defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
  return (quads >> (24 - 8 * place)) & splat(0xFF);
#else
  return (quads >> (8 * place)) & splat(0xFF);
#endif
}

// Weights that are read once come from far away, so they are asked for this many bytes early.
TORSHQ_INLINE void prefetch_weights([[maybe_unused]] const std::uint8_t* in_use) {
  [[maybe_unused]] constexpr std::uintptr_t kAhead = 1024;
#if defined(__GNUC__) || defined(__clang__)
  __builtin_prefetch(bit_cast<const void*>(bit_cast<std::uintptr_t>(in_use) + kAhead));
#endif
}

struct QuadProduct {
  static constexpr std::int64_t kNibbleSteps = kSpanQuads;
  static constexpr std::uint8_t kNeutral = 0;
  static constexpr int kStepBytes = 4;
  static TORSHQ_INLINE I32 input(const std::uint8_t* from, int /*column*/) { return splat_quad(from); }
  static TORSHQ_INLINE I32 weights(const std::uint8_t* from) { return load_quads(from); }
  static TORSHQ_INLINE I32 widened(I32 sum) { return sum; }
};

#if defined(TORSHQ_IN_AVX512)

struct AnyCodes : QuadProduct {
  static constexpr int kRows = 6, kVectors = 4;
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) {
#if defined(__GNUC__) && !defined(__clang__)
    __asm__("vpdpbusd {%2, %1, %0|%0, %1, %2}"
            : "+v"(sum.raw)
            : "v"(x.raw), "v"(w.raw));  // GCC would copy each sum twice
    return sum;
#else
    return {_mm512_dpbusd_epi32(sum.raw, x.raw, w.raw)};
#endif
  }
};
using PairSafe = AnyCodes;
using LowBit = AnyCodes;

TORSHQ_INLINE I32 add_short_product(I32 sum, I32 x, I32 w) { return sum + I32{_mm512_madd_epi16(x.raw, w.raw)}; }

#elif defined(TORSHQ_IN_AVX2)

// Keeps the compiler from regrouping a chain of sums, which would spill.
TORSHQ_INLINE I32 pinned(__m256i sum) {
  TORSHQ_OPAQUE("+x", sum);
  return {sum};
}
TORSHQ_INLINE I32 add_short_product(I32 sum, I32 x, I32 w) {
  return pinned(_mm256_add_epi32(sum.raw, _mm256_madd_epi16(x.raw, w.raw)));
}

// The byte multiply-add saturates at 16 bits, which pair-safe codes never reach: 255 * 128 < 2^15.
struct PairSafe : QuadProduct {
  static constexpr int kRows = 4, kVectors = 2;
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) {
    return add_short_product(sum, {_mm256_maddubs_epi16(x.raw, w.raw)}, splat(0x00010001));
  }
};

// Sums stay in 16 bits for eight steps: 8 * 2 * 255 * 8 < 2^15.
struct LowBit : QuadProduct {
  static constexpr int kRows = 6, kVectors = 2;
  static constexpr std::int64_t kNibbleSteps = 8;
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) {
    return pinned(_mm256_add_epi16(sum.raw, _mm256_maddubs_epi16(x.raw, w.raw)));
  }
  static TORSHQ_INLINE I32 widened(I32 sum) { return {_mm256_madd_epi16(sum.raw, splat(0x00010001).raw)}; }
};

// The even bytes and the odd ones, each in 16 bits.
struct AnyCodes : QuadProduct {
  static constexpr int kRows = 4, kVectors = 2;
  struct Halves {
    I32 even, odd;
  };
  static TORSHQ_INLINE Halves input(const std::uint8_t* from, int /*column*/) {
    const I32 x = splat_quad(from);
    return {x & splat(0x00FF00FF), {_mm256_srli_epi16(x.raw, 8)}};
  }
  static TORSHQ_INLINE Halves weights(const std::uint8_t* from) {
    const __m256i w = load_quads(from).raw;
    return {{_mm256_srai_epi16(_mm256_slli_epi16(w, 8), 8)}, {_mm256_srai_epi16(w, 8)}};
  }
  static TORSHQ_INLINE I32 add(I32 sum, const Halves& x, const Halves& w) {
    return add_short_product(add_short_product(sum, x.even, w.even), x.odd, w.odd);
  }
};

#if TORSHQ_AVX_VNNI
// In assembly, so that it can be inlined into code that is compiled for AVX2 alone.
struct VexDotProduct : QuadProduct {
  static constexpr int kRows = 6, kVectors = 2;
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) {
#if defined(__GNUC__) || defined(__clang__)
    __asm__("%{vex%} vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+x"(sum.raw) : "x"(x.raw), "x"(w.raw));
    return sum;
#else
    return {_mm256_dpbusd_avx_epi32(sum.raw, x.raw, w.raw)};
#endif
  }
};
#endif

#else

TORSHQ_INLINE I32 add_short_product(I32 sum, I32 x, I32 w) { return sum + x * w; }

// One byte's product fits in 16 bits, where every vector unit can multiply; compilers turn these loops into that.
struct AnyCodes : QuadProduct {
  static constexpr int kRows = 2, kVectors = 2;
  struct Shorts {
    std::int16_t lanes[2 * kLanes];
  };
  static TORSHQ_INLINE I32 low_byte_products(I32 x, I32 w) {
    Shorts product = bit_cast<Shorts>(x);
    const auto factor = bit_cast<Shorts>(w);
    for (int i = 0; i < 2 * kLanes; ++i)
      product.lanes[i] = static_cast<std::int16_t>(product.lanes[i] * factor.lanes[i]);
    const auto both = bit_cast<I32>(product);
    return (both >> 16) + ((both << 16) >> 16);
  }
  static TORSHQ_INLINE I32 signed_high_bytes(I32 w) {
    auto shorts = bit_cast<Shorts>(w);
    for (std::int16_t& lane : shorts.lanes) lane = static_cast<std::int16_t>(lane >> 8);
    return bit_cast<I32>(shorts);
  }
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) {
    const I32 low = splat(0x00FF00FF);
    return sum + low_byte_products(x & low, signed_high_bytes(w << 8)) +
           low_byte_products((x >> 8) & low, signed_high_bytes(w));
  }
};
using PairSafe = AnyCodes;
using LowBit = AnyCodes;

#endif

// A depthwise convolution's step: each lane has its own activation, and one code less its zero point.
template <int kNeutralByte>
struct ChannelProduct : QuadProduct {
  static constexpr int kRows = 4, kVectors = std::min(kPanelRows / kLanes, 2);
  static constexpr std::int64_t kNibbleSteps = 4 * kSpanQuads;
  static constexpr int kStepBytes = 0;
  static TORSHQ_INLINE I32 input(const std::uint8_t* from, int column) {
    return load(from + column) - splat(kNeutralByte);
  }
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) { return add_short_product(sum, x, w); }
};
