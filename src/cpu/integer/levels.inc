// Nibbles that number levels, to the bytes that they stand for.

class LevelDecoder {
 public:
  TORSHQ_INLINE explicit LevelDecoder(const PackedLayout& layout) : levels_(uneven_levels(layout.level_bits)) {}

#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)
  // Four times each lane's multiple, in both of its halves.
  static TORSHQ_INLINE I32 multiples(const std::int8_t* from) {
    const I32 each = load(from);
    return ((each << 2) & splat(0xFFFF)) | (each << 18);
  }
  // The multiply gives (256 * level * 4 * multiple + 2^14) >> 15.
  TORSHQ_INLINE I32 values(I32 numbers, I32 multiples) const {
#if defined(TORSHQ_IN_AVX512)
    const __m512i levels = _mm512_shuffle_epi8(_mm512_broadcast_i32x4(table_), numbers.raw);
    const __m512i even = _mm512_mulhrs_epi16(_mm512_slli_epi16(levels, 8), multiples.raw);
    const __m512i odd = _mm512_mulhrs_epi16((I32{levels} & splat(~0x00FF00FF)).raw, multiples.raw);
    return (I32{even} & splat(0x00FF00FF)) | I32{_mm512_slli_epi16(odd, 8)};
#else
    const __m256i levels = _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(table_), numbers.raw);
    const __m256i even = _mm256_mulhrs_epi16(_mm256_slli_epi16(levels, 8), multiples.raw);
    const __m256i odd = _mm256_mulhrs_epi16((I32{levels} & splat(~0x00FF00FF)).raw, multiples.raw);
    return (I32{even} & splat(0x00FF00FF)) | I32{_mm256_slli_epi16(odd, 8)};
#endif
  }
#else
  // Each lane's multiple, in all of its bytes.
  static TORSHQ_INLINE I32 multiples(const std::int8_t* from) {
    const I32 each = load(from) & splat(0xFF), twice = each | (each << 8);
    return twice | (twice << 16);
  }
  TORSHQ_INLINE I32 values(I32 numbers, I32 multiples) const {
#if defined(TORSHQ_IN_NEON)
    const int8x16_t levels = vqtbl1q_s8(vld1q_s8(levels_), vreinterpretq_u8_s32(numbers.raw));
    const int8x16_t times = vreinterpretq_s8_s32(multiples.raw);
    return {vreinterpretq_s32_s8(vcombine_s8(vrshrn_n_s16(vmull_s8(vget_low_s8(levels), vget_low_s8(times)), 5),
                                             vrshrn_n_s16(vmull_s8(vget_high_s8(levels), vget_high_s8(times)), 5)))};
#else
    auto bytes = bit_cast<std::array<std::int8_t, sizeof(I32)>>(numbers);
    const auto times = bit_cast<std::array<std::int8_t, sizeof(I32)>>(multiples);
    for (std::size_t at = 0; at < bytes.size(); ++at) bytes[at] = multiplied_level(levels_[bytes[at]], times[at]);
    return bit_cast<I32>(bytes);
#endif
  }
#endif

  // Of a unit's first quad or its second.
  TORSHQ_INLINE I32 quad(I32 unit, int which, I32 multiples) const {
    return values((which == 0 ? unit : unit >> 4) & splat_byte(0x0F), multiples);
  }

 private:
  const std::int8_t* levels_;  // 16 may be read, as longer lists follow the shorter ones
#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)
  __m128i table_ = _mm_loadu_si128(reinterpret_cast<const __m128i*>(levels_));
#endif
};

inline void expand_levels(const CodePanels& panels, std::uint8_t* weights) {
  const PackedLayout& layout = *panels.layout;
  const LevelDecoder decoder(layout);
  const std::int64_t units = layout.level_group / 8;
  const std::uint8_t* unit = panels.codes;
  const std::uint8_t* const end = unit + panels.count * layout.stored_stride;
  for (const std::int8_t* multiples = panels.multiples; unit != end; multiples += kPanelRows) {
    for (std::int64_t left = units; left > 0; --left, unit += kUnitBytes, weights += 2 * kUnitBytes) {
      prefetch_ahead(unit, kStreamAhead);
      TORSHQ_UNROLL
      for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        const I32 numbers = load_quads(unit + 4 * lane), times = LevelDecoder::multiples(multiples + lane);
        store(reinterpret_cast<std::int32_t*>(weights) + lane, decoder.quad(numbers, 0, times));
        store(reinterpret_cast<std::int32_t*>(weights + kUnitBytes) + lane, decoder.quad(numbers, 1, times));
      }
    }
  }
}

// One row, a panel at a time, so that the weights are one stream.
template <class Route>
void multiply_levels(const BlockProduct& block) {
  constexpr int kVectors = kPanelRows / kLanes;
  const PackedLayout& layout = *block.panels.layout;
  const LevelDecoder decoder(layout);
  const std::int64_t group_depth = layout.level_group, depth = layout.depth;
  const std::uint8_t* unit = block.panels.codes;
  const std::int8_t* multiples = block.panels.multiples;
  for (int column = 0; column < block.panels.count * kPanelRows; column += kPanelRows) {
    I32 sums[2][kVectors];
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[0][v] = sums[1][v] = splat(0);
    const std::uint8_t* x = block.rows.origins[0];
    for (const std::uint8_t* const row_end = x + depth; x != row_end; multiples += kPanelRows) {
      I32 times[kVectors];
      TORSHQ_UNROLL
      for (int v = 0; v < kVectors; ++v) times[v] = LevelDecoder::multiples(multiples + v * kLanes);
      prefetch_ahead(multiples, kStreamAhead / 2);
      for (const std::uint8_t* const end = x + group_depth; x != end; x += 8, unit += kUnitBytes) {
        prefetch_ahead(unit, 4 * kStreamAhead);
        TORSHQ_UNROLL
        for (int index = 0; index < 2 * kVectors; ++index) {
          const int v = index / 2, which = index % 2;
          const I32 values = decoder.quad(load_quads(unit + 4 * v * kLanes), which, times[v]);
          sums[which][v] = Route::add(sums[which][v], Route::input(x + 4 * which, 0),
                                      Route::weights(reinterpret_cast<const std::uint8_t*>(&values)));
        }
      }
    }
    const SpanFacts facts(block.panels, column);
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v)
      store(block.sums + column + v * kLanes, sums[0][v] + sums[1][v] + splat(block.rows.lifts[0]) * facts.sums(v));
  }
}
