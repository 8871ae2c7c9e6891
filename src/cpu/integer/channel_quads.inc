// A depthwise convolution as a product of quads: four taps of a channel share a lane, as its packed weights do.
//
// Interleaving works within each 16 bytes. So of four vectors, number j holds channels 4j to 4j + 3 of every panel. The
// weights are put in that order beforehand, and the sums are put back at the end.
#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)

inline constexpr int kPanelsInVector = kLanes / 4;

TORSHQ_INLINE void interleave_taps(I32 a, I32 b, I32 c, I32 d, I32 (&quads)[4]) {
#if defined(TORSHQ_IN_AVX512)
  const __m512i first = _mm512_unpacklo_epi8(a.raw, b.raw), second = _mm512_unpackhi_epi8(a.raw, b.raw);
  const __m512i third = _mm512_unpacklo_epi8(c.raw, d.raw), fourth = _mm512_unpackhi_epi8(c.raw, d.raw);
  quads[0].raw = _mm512_unpacklo_epi16(first, third), quads[1].raw = _mm512_unpackhi_epi16(first, third);
  quads[2].raw = _mm512_unpacklo_epi16(second, fourth), quads[3].raw = _mm512_unpackhi_epi16(second, fourth);
#else
  const __m256i first = _mm256_unpacklo_epi8(a.raw, b.raw), second = _mm256_unpackhi_epi8(a.raw, b.raw);
  const __m256i third = _mm256_unpacklo_epi8(c.raw, d.raw), fourth = _mm256_unpackhi_epi8(c.raw, d.raw);
  quads[0].raw = _mm256_unpacklo_epi16(first, third), quads[1].raw = _mm256_unpackhi_epi16(first, third);
  quads[2].raw = _mm256_unpacklo_epi16(second, fourth), quads[3].raw = _mm256_unpackhi_epi16(second, fourth);
#endif
}

TORSHQ_INLINE void put_in_channel_order(I32 (&sums)[4]) {
#if defined(TORSHQ_IN_AVX512)
  const __m512i a = _mm512_maskz_shuffle_i32x4(0xFFFF, sums[0].raw, sums[1].raw, 0x44),
                b = _mm512_maskz_shuffle_i32x4(0xFFFF, sums[0].raw, sums[1].raw, 0xEE);
  const __m512i c = _mm512_maskz_shuffle_i32x4(0xFFFF, sums[2].raw, sums[3].raw, 0x44),
                d = _mm512_maskz_shuffle_i32x4(0xFFFF, sums[2].raw, sums[3].raw, 0xEE);
  sums[0].raw = _mm512_maskz_shuffle_i32x4(0xFFFF, a, c, 0x88),
  sums[1].raw = _mm512_maskz_shuffle_i32x4(0xFFFF, a, c, 0xDD);
  sums[2].raw = _mm512_maskz_shuffle_i32x4(0xFFFF, b, d, 0x88),
  sums[3].raw = _mm512_maskz_shuffle_i32x4(0xFFFF, b, d, 0xDD);
#else
  const __m256i a = sums[0].raw, b = sums[1].raw, c = sums[2].raw, d = sums[3].raw;
  sums[0].raw = _mm256_permute2x128_si256(a, b, 0x20), sums[1].raw = _mm256_permute2x128_si256(c, d, 0x20);
  sums[2].raw = _mm256_permute2x128_si256(a, b, 0x31), sums[3].raw = _mm256_permute2x128_si256(c, d, 0x31);
#endif
}

template <class Route>
void multiply_channel_quads(const BlockProduct& block) {
  constexpr int kRows = 2, kColumns = 4 * kLanes;
  const std::int64_t taps = block.panels.layout->depth, rows = block.rows.count;
  const DepthRun* const runs = block.runs.begin();
  const int columns = block.panels.count * kPanelRows;
  for (int column = 0; column < columns; column += kColumns) {
    const SpanFacts facts(block.panels, column);
    I32 code_sums[4];
    TORSHQ_UNROLL
    for (int v = 0; v < 4; ++v) code_sums[v] = column + v * kLanes < columns ? facts.sums(v) : splat(0);
    for (std::int64_t first = 0; first < rows; first += kRows) {
      const std::int64_t numbers[kRows] = {first, std::min(first + 1, rows - 1)};
      const std::uint8_t* const origins[kRows] = {block.rows.origins[numbers[0]] + column,
                                                  block.rows.origins[numbers[1]] + column};
      const std::uint8_t* weights = block.weights + column / kPanelRows * block.weights_stride;
      I32 sums[kRows][4];
      TORSHQ_UNROLL
      for (int at = 0; at < 4 * kRows; ++at) sums[at / 4][at % 4] = splat(0);
      for (std::int64_t tap = 0; tap < taps; tap += 4, weights += 4 * kColumns) {
        // Taps past the last have weights of 0.
        const std::int64_t a = runs[tap].offset, b = runs[tap + 1].offset, c = runs[tap + 2].offset,
                           d = runs[tap + 3].offset;
        TORSHQ_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const std::uint8_t* const x = origins[row];
          I32 quads[4];
          interleave_taps(load_quads(x + a), load_quads(x + b), load_quads(x + c), load_quads(x + d), quads);
          TORSHQ_UNROLL
          for (int v = 0; v < 4; ++v)
            sums[row][v] = Route::add(sums[row][v], quads[v], load_quads(weights + v * kColumns));
        }
      }
      TORSHQ_UNROLL
      for (int row = 0; row < kRows; ++row) {
        put_in_channel_order(sums[row]);
        const I32 lift = splat(block.rows.lifts[numbers[row] * block.rows.step]);
        TORSHQ_UNROLL
        for (int v = 0; v < 4; ++v)
          store(block.sums + numbers[row] * kBlockColumns + column + v * kLanes, sums[row][v] + lift * code_sums[v]);
      }
    }
  }
}

template <class Any, class Safe>
inline constexpr ChannelQuadRoute kChannelQuadRoute = {multiply_channel_quads<Safe>, kPanelsInVector,
                                                       std::is_same_v<Any, Safe>};

#else

template <class Any, class Safe>
inline constexpr ChannelQuadRoute kChannelQuadRoute = {};

#endif
