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

// The other lanes are 0.
TORSHQ_INLINE I32 load_first_quads(const std::uint8_t* from, int count) {
#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)
  return to_bits(load_first(reinterpret_cast<const float*>(from), count));
#else
  std::int32_t quads[kLanes] = {};
  std::memcpy(quads, from, 4 * static_cast<std::size_t>(count));
  return load(quads);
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

// 2^15 + each lane's unsigned byte at this place in memory: the byte is dropped into that float's fraction.
inline constexpr float kByteCarrier = 0x1p15F;
TORSHQ_INLINE F32 carried_byte(I32 quads, int place) {
  const I32 carrier = to_bits(splat(kByteCarrier));
#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)
  const I32 order = ((lane_numbers() & splat(3)) << 10) + splat(place * 256 + ~0xFF00);  // 0xFF selects a zero
#endif
#if defined(TORSHQ_IN_AVX512)
  return from_bits(carrier | I32{_mm512_shuffle_epi8(quads.raw, order.raw)});
#elif defined(TORSHQ_IN_AVX2)
  return from_bits(carrier | I32{_mm256_shuffle_epi8(quads.raw, order.raw)});
#else
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
  place = 3 - place;
#endif
  return from_bits(carrier | ((place == 0 ? quads << 8 : quads >> (8 * place - 8)) & splat(0xFF00)));
#endif
}

TORSHQ_INLINE I32 load_shorts(const std::uint8_t* from) {
#if defined(TORSHQ_IN_AVX512)
  return {_mm512_cvtepi16_epi32(load_256_bits(from))};
#elif defined(TORSHQ_IN_AVX2)
  return {_mm256_cvtepi16_epi32(load_128_bits(from))};
#else
  std::uint16_t shorts[kLanes];
  std::memcpy(shorts, from, sizeof shorts);
  return (load(shorts) << 16) >> 16;
#endif
}

// A matrix-vector product reads its weights once, this many vectors side by side.
inline constexpr int kStreamVectors = kIsa == Isa::portable ? 2 : 4;
inline constexpr std::int64_t kStreamAhead = 1024;  // bytes

// Short panels end before the processor has noticed a stream, so there the same place in the next block is asked for.
TORSHQ_INLINE std::int64_t stream_lead(std::int64_t panel_bytes) {
  return panel_bytes <= 12 * kStreamAhead ? kBlockPanels * panel_bytes : kStreamAhead;
}

#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)

#if defined(TORSHQ_IN_AVX512)
#define TORSHQ_X86_INTRINSIC(name) _mm512_##name
#else
#define TORSHQ_X86_INTRINSIC(name) _mm256_##name
#endif
// A lane as two shorts. The products of unsigned and signed bytes are added in pairs, and saturate.
TORSHQ_INLINE I32 byte_pair_products(I32 x, I32 w) { return {TORSHQ_X86_INTRINSIC(maddubs_epi16)(x.raw, w.raw)}; }
TORSHQ_INLINE I32 short_pair_products(I32 x, I32 w) { return {TORSHQ_X86_INTRINSIC(madd_epi16)(x.raw, w.raw)}; }
TORSHQ_INLINE I32 add_shorts(I32 a, I32 b) { return {TORSHQ_X86_INTRINSIC(add_epi16)(a.raw, b.raw)}; }
TORSHQ_INLINE I32 subtract_shorts(I32 a, I32 b) { return {TORSHQ_X86_INTRINSIC(sub_epi16)(a.raw, b.raw)}; }
TORSHQ_INLINE I32 quadruple_shorts(I32 a) { return {TORSHQ_X86_INTRINSIC(slli_epi16)(a.raw, 2)}; }
TORSHQ_INLINE I32 raise_low_bytes(I32 a) { return {TORSHQ_X86_INTRINSIC(slli_epi16)(a.raw, 8)}; }
TORSHQ_INLINE I32 unsigned_high_bytes(I32 a) { return {TORSHQ_X86_INTRINSIC(srli_epi16)(a.raw, 8)}; }
TORSHQ_INLINE I32 signed_high_bytes(I32 a) { return {TORSHQ_X86_INTRINSIC(srai_epi16)(a.raw, 8)}; }
TORSHQ_INLINE I32 shuffle_bytes(I32 a, I32 order) { return {TORSHQ_X86_INTRINSIC(shuffle_epi8)(a.raw, order.raw)}; }
#undef TORSHQ_X86_INTRINSIC

// GCC would regroup a chain of additions, or copy each sum once a step, so it is told which register to add to.
#if defined(__GNUC__) && !defined(__clang__)
TORSHQ_INLINE I32 add_in_place(I32 sum, I32 term) {
  __asm__("vpaddd {%1, %0, %0|%0, %0, %1}" : "+v"(sum.raw) : "v"(term.raw));
  return sum;
}
TORSHQ_INLINE I32 add_shorts_in_place(I32 sum, I32 term) {
  __asm__("vpaddw {%1, %0, %0|%0, %0, %1}" : "+v"(sum.raw) : "v"(term.raw));
  return sum;
}
#else
TORSHQ_INLINE I32 add_in_place(I32 sum, I32 term) { return sum + term; }
TORSHQ_INLINE I32 add_shorts_in_place(I32 sum, I32 term) { return add_shorts(sum, term); }
#endif

TORSHQ_INLINE I32 add_short_product(I32 sum, I32 x, I32 w) { return add_in_place(sum, short_pair_products(x, w)); }

#else

TORSHQ_INLINE I32 add_short_product(I32 sum, I32 x, I32 w) { return sum + x * w; }

#endif

struct ShortProduct {
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) { return add_short_product(sum, x, w); }
};

struct QuadProduct {
  using ShortRoute = ShortProduct;  // add_short_product, as fast as it goes on a processor that has this route
  static constexpr std::int64_t kNibbleSteps = kSpanQuads;
  static constexpr std::uint8_t kNeutral = 0;
  static constexpr int kInputBytes = 4, kWeightBytes = kUnitBytes;  // of one step
  static constexpr bool kReadsPacked = true, kKeepsTotals = false;
  static constexpr bool kMayKeepTotals = false;  // worth its code only where a step is one instruction
  static TORSHQ_INLINE I32 input(const std::uint8_t* from, int /*column*/) { return splat_quad(from); }
  static TORSHQ_INLINE I32 weights(const std::uint8_t* from) { return load_quads(from); }
  static TORSHQ_INLINE I32 widened(I32 sum) { return sum; }
};

#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)

// The byte multiply-add saturates at 16 bits, which pair-safe codes never reach: 255 * 128 < 2^15.
struct PairSafe : QuadProduct {
  static constexpr int kRows = 4, kVectors = kRegisters / 8;
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) {
    return add_short_product(sum, byte_pair_products(x, w), splat(0x00010001));
  }
};

// Sums stay in 16 bits for eight steps: 8 * 2 * 255 * 8 < 2^15.
struct LowBit : QuadProduct {
  static constexpr int kRows = kRegisters == 32 ? 4 : 6, kVectors = kRegisters / 8;
  static constexpr std::int64_t kNibbleSteps = 8;
  static constexpr bool kReadsPacked = false;
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) { return add_shorts_in_place(sum, byte_pair_products(x, w)); }
  static TORSHQ_INLINE I32 widened(I32 sum) { return short_pair_products(sum, splat(0x00010001)); }
};

// The even bytes and the odd ones, each in 16 bits.
struct AnyCodes : QuadProduct {
  static constexpr int kRows = 4, kVectors = kRegisters / 8;
  struct Halves {
    I32 even, odd;
  };
  static TORSHQ_INLINE Halves input(const std::uint8_t* from, int /*column*/) {
    const I32 x = splat_quad(from);
    return {x & splat(0x00FF00FF), unsigned_high_bytes(x)};
  }
  static TORSHQ_INLINE Halves weights(const std::uint8_t* from) {
    const I32 w = load_quads(from);
    return {signed_high_bytes(raise_low_bytes(w)), signed_high_bytes(w)};
  }
  static TORSHQ_INLINE I32 add(I32 sum, const Halves& x, const Halves& w) {
    return add_short_product(add_short_product(sum, x.even, w.even), x.odd, w.odd);
  }
};

// VNNI is in assembly, so that it can be inlined into code that is compiled without it. Only templates of these routes
// may use it: CI looks for their names on every function that holds one of its instructions.
#if defined(TORSHQ_IN_AVX512)
struct EvexShortDotProduct {
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) {
#if defined(__GNUC__) || defined(__clang__)
    __asm__("vpdpwssd {%2, %1, %0|%0, %1, %2}" : "+v"(sum.raw) : "v"(x.raw), "v"(w.raw));
    return sum;
#else
    return {_mm512_dpwssd_epi32(sum.raw, x.raw, w.raw)};
#endif
  }
};

struct EvexDotProduct : QuadProduct {
  using ShortRoute = EvexShortDotProduct;
  static constexpr int kRows = 6, kVectors = 4;
  static constexpr bool kMayKeepTotals = true;
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) {
#if defined(__GNUC__) || defined(__clang__)
    __asm__("vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+v"(sum.raw) : "v"(x.raw), "v"(w.raw));
    return sum;
#else
    return {_mm512_dpbusd_epi32(sum.raw, x.raw, w.raw)};
#endif
  }
};
#elif TORSHQ_AVX_VNNI
struct VexShortDotProduct {
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) {
#if defined(__GNUC__) || defined(__clang__)
    __asm__("%{vex%} vpdpwssd {%2, %1, %0|%0, %1, %2}" : "+x"(sum.raw) : "x"(x.raw), "x"(w.raw));
    return sum;
#else
    return {_mm256_dpwssd_avx_epi32(sum.raw, x.raw, w.raw)};
#endif
  }
};

struct VexDotProduct : QuadProduct {
  using ShortRoute = VexShortDotProduct;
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

struct AnyCodes : QuadProduct {
  static constexpr int kRows = 3, kVectors = 2;
#if defined(__GNUC__) || defined(__clang__)
  // One byte's product fits in 16 bits, where every vector unit can multiply.
  using Shorts = std::int16_t __attribute__((vector_size(sizeof(I32))));
  using Words = std::uint32_t __attribute__((vector_size(sizeof(I32))));
  using Ints = std::int32_t __attribute__((vector_size(sizeof(I32))));
  static TORSHQ_INLINE Words pair_sums(Shorts products) {
    return bit_cast<Words>((bit_cast<Ints>(products) >> 16) + (bit_cast<Ints>(bit_cast<Words>(products) << 16) >> 16));
  }
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) {
    const auto bytes = bit_cast<Shorts>(x);
    const Shorts even = (bytes & 0xFF) * (bit_cast<Shorts>(bit_cast<Words>(w) << 8) >> 8);
    const Shorts odd = ((bytes >> 8) & 0xFF) * (bit_cast<Shorts>(w) >> 8);
    return bit_cast<I32>(bit_cast<Words>(sum) + pair_sums(even) + pair_sums(odd));
  }
#else
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) {
    for (int shift = 0; shift < 32; shift += 8) sum = sum + ((x >> shift) & splat(0xFF)) * ((w << (24 - shift)) >> 24);
    return sum;
  }
#endif
};
using PairSafe = AnyCodes;
using LowBit = AnyCodes;

#if defined(TORSHQ_IN_NEON)
// The instruction takes signed bytes alone, so 128 comes off each activation and goes into its row's lift.
struct SignedDotProduct : QuadProduct {
  static constexpr int kRows = 4, kVectors = 4;
  static constexpr std::uint8_t kNeutral = 0x80;
  static constexpr bool kMayKeepTotals = true;
  static TORSHQ_INLINE I32 input(const std::uint8_t* from, int /*column*/) {
    return splat_quad(from) ^ splat_byte(kNeutral);
  }
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) { return add_byte_products(sum, x, w); }
};
#endif

#endif

// A depthwise convolution's step: each lane has its own activation, and one code less its zero point.
template <int kNeutralByte, class Shorts>
struct ChannelProduct : QuadProduct {
  static constexpr int kRows = 4, kVectors = kRegisters / 8;
  static constexpr std::int64_t kNibbleSteps = 4 * kSpanQuads;
  static constexpr int kInputBytes = 0;
  static TORSHQ_INLINE I32 input(const std::uint8_t* from, int column) {
    return load(from + column) - splat(kNeutralByte);
  }
  static TORSHQ_INLINE I32 add(I32 sum, I32 x, I32 w) { return Shorts::add(sum, x, w); }
};

// Where there are registers enough, a tile of half the width keeps the totals of its groups in them too.
template <class Route>
struct KeepingTotals : Route {
  static constexpr int kVectors = Route::kVectors / 2;
  static constexpr bool kKeepsTotals = true;
};
