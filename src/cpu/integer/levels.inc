// The numbers of levels, to the bytes that they stand for.

// One run of a vector of rows.
template <int kBits>
class LevelRun {
 public:
  static constexpr int kQuads = kLevelRun / 4, kBytes = kBits * kUnitBytes;

  TORSHQ_INLINE LevelRun(const std::uint8_t* units, const std::int8_t* multiples, bool has_offsets)
      : has_offsets_(has_offsets),
        multiples_(spread_multiples(multiples)),
        offsets_(has_offsets ? in_all_bytes(multiples + kPanelRows) : splat(0)) {
    TORSHQ_UNROLL
    for (int unit = 0; unit < kBits; ++unit) units_[unit] = load_quads(units + unit * kUnitBytes);
  }

  TORSHQ_INLINE I32 quad(int number) const {
    const I32 unit = units_[number * kLowBits / 8];
    const int shift = number * kLowBits % 8;
    const I32 values =
        multiplied(levels((shift == 0 ? unit : unit >> shift) & splat_byte((1 << kLowBits) - 1), number));
    return has_offsets_ ? plus_offsets(values) : values;
  }

 private:
  static constexpr int kLowBits = level_field_bits(kBits);

  static TORSHQ_INLINE I32 in_all_bytes(const std::int8_t* from) {
    const I32 each = load(from) & splat(0xFF), twice = each | (each << 8);
    return twice | (twice << 16);
  }

  // No carry leaves a byte.
  TORSHQ_INLINE I32 plus_offsets(I32 values) const {
    const I32 low = splat_byte(0x7F);
    return ((values & low) + (offsets_ & low)) ^ ((values ^ offsets_) & splat_byte(0x80));
  }

#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)
  // Four times each lane's multiple, in both of its halves.
  static TORSHQ_INLINE I32 spread_multiples(const std::int8_t* from) {
    const I32 each = load(from);
    return ((each << 2) & splat(0xFFFF)) | (each << 18);
  }

  // A shuffle looks up the low bits, and each bit above them chooses between two halves of the list. A shuffle may
  // read 16 levels, as longer lists follow the shorter ones.
  template <int kListBits = kBits, int kFirst = 0>
  TORSHQ_INLINE I32 levels(I32 low, int number) const {
    if constexpr (kListBits == kLowBits) {
      const __m128i list = _mm_loadu_si128(reinterpret_cast<const __m128i*>(uneven_levels(kBits) + kFirst));
#if defined(TORSHQ_IN_AVX512)
      return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(list), low.raw)};
#else
      return {_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(list), low.raw)};
#endif
    } else {
      const I32 lower = levels<kListBits - 1, kFirst>(low, number), plane = units_[kListBits - 1];
      const I32 upper = levels<kListBits - 1, kFirst + (1 << (kListBits - 1))>(low, number);
#if defined(TORSHQ_IN_AVX512)
      return {
          _mm512_mask_blend_epi8(_mm512_test_epi8_mask(plane.raw, splat_byte(1 << number).raw), lower.raw, upper.raw)};
#else
      return {_mm256_blendv_epi8(lower.raw, upper.raw, (plane << (7 - number)).raw)};
#endif
    }
  }

  // The multiply gives (256 * level * 4 * multiple + 2^14) >> 15.
  TORSHQ_INLINE I32 multiplied(I32 bytes) const {
#if defined(TORSHQ_IN_AVX512)
    const __m512i even = _mm512_mulhrs_epi16(_mm512_slli_epi16(bytes.raw, 8), multiples_.raw);
    const __m512i odd = _mm512_mulhrs_epi16((bytes & splat(~0x00FF00FF)).raw, multiples_.raw);
    return (I32{even} & splat(0x00FF00FF)) | I32{_mm512_slli_epi16(odd, 8)};
#else
    const __m256i even = _mm256_mulhrs_epi16(_mm256_slli_epi16(bytes.raw, 8), multiples_.raw);
    const __m256i odd = _mm256_mulhrs_epi16((bytes & splat(~0x00FF00FF)).raw, multiples_.raw);
    return (I32{even} & splat(0x00FF00FF)) | I32{_mm256_slli_epi16(odd, 8)};
#endif
  }
#else
  static TORSHQ_INLINE I32 spread_multiples(const std::int8_t* from) { return in_all_bytes(from); }

  TORSHQ_INLINE I32 levels(I32 numbers, int number) const {
    for (int bit = kLowBits; bit < kBits; ++bit) numbers = numbers | (((units_[bit] >> number) & splat_byte(1)) << bit);
    const std::int8_t* const list = uneven_levels(kBits);
#if defined(TORSHQ_IN_NEON)
    const uint8x16_t places = vreinterpretq_u8_s32(numbers.raw);
    if constexpr (kBits <= 4) return {vreinterpretq_s32_s8(vqtbl1q_s8(vld1q_s8(list), places))};
    const int8x16x4_t all = {{vld1q_s8(list), vld1q_s8(list + 16), vld1q_s8(list + 32), vld1q_s8(list + 48)}};
    return {vreinterpretq_s32_s8(vqtbl4q_s8(all, places))};
#else
    auto bytes = bit_cast<std::array<std::int8_t, sizeof(I32)>>(numbers);
    for (std::int8_t& byte : bytes) byte = list[byte];
    return bit_cast<I32>(bytes);
#endif
  }

  TORSHQ_INLINE I32 multiplied(I32 bytes) const {
#if defined(TORSHQ_IN_NEON)
    const int8x16_t each = vreinterpretq_s8_s32(bytes.raw), times = vreinterpretq_s8_s32(multiples_.raw);
    return {vreinterpretq_s32_s8(vcombine_s8(vrshrn_n_s16(vmull_s8(vget_low_s8(each), vget_low_s8(times)), 5),
                                             vrshrn_n_s16(vmull_s8(vget_high_s8(each), vget_high_s8(times)), 5)))};
#else
    auto each = bit_cast<std::array<std::int8_t, sizeof(I32)>>(bytes);
    const auto times = bit_cast<std::array<std::int8_t, sizeof(I32)>>(multiples_);
    for (std::size_t at = 0; at < each.size(); ++at) each[at] = multiplied_level(each[at], times[at]);
    return bit_cast<I32>(each);
#endif
  }
#endif

  bool has_offsets_;
  I32 multiples_, offsets_, units_[static_cast<std::size_t>(kBits)];
};

template <int kBits>
TORSHQ_INLINE void prefetch_level_run(const std::uint8_t* units, const std::int8_t* multiples) {
  prefetch_ahead(multiples, kStreamAhead / 2);
  TORSHQ_UNROLL
  for (int unit = 0; unit < kBits; ++unit) prefetch_ahead(units + unit * kUnitBytes, 4 * kStreamAhead);
}

template <int kBits>
void expand_levels_of(const CodePanels& panels, std::uint8_t* weights) {
  using Run = LevelRun<kBits>;
  const bool has_offsets = panels.layout->level_offsets;
  const std::int64_t step = panels.layout->multiples_step();
  const std::uint8_t* const end = panels.codes + panels.count * panels.layout->stored_stride;
  const std::int8_t* multiples = panels.multiples;
  for (const std::uint8_t* units = panels.codes; units != end;
       units += Run::kBytes, multiples += step, weights += Run::kQuads * kUnitBytes) {
    prefetch_level_run<kBits>(units, multiples);
    for (int lane = 0; lane < kPanelRows; lane += kLanes) {
      const Run run(units + 4 * lane, multiples + lane, has_offsets);
      TORSHQ_UNROLL
      for (int quad = 0; quad < Run::kQuads; ++quad)
        store(reinterpret_cast<std::int32_t*>(weights + quad * kUnitBytes) + lane, run.quad(quad));
    }
  }
}

inline void expand_levels(const CodePanels& panels, std::uint8_t* weights) {
  static constexpr decltype(&expand_levels) kByBits[] = {expand_levels_of<2>, expand_levels_of<3>, expand_levels_of<4>,
                                                         expand_levels_of<5>, expand_levels_of<6>};
  kByBits[panels.layout->level_bits - 2](panels, weights);
}

// One row, a panel at a time, so that the weights are one stream.
template <class Route, int kBits>
void multiply_levels_of(const BlockProduct& block) {
  using Run = LevelRun<kBits>;
  constexpr int kVectors = kPanelRows / kLanes;
  const PackedLayout& layout = *block.panels.layout;
  const bool has_offsets = layout.level_offsets;
  const std::int64_t step = layout.multiples_step(), depth = layout.depth;
  const std::uint8_t* units = block.panels.codes;
  const std::int8_t* multiples = block.panels.multiples;
  for (int column = 0; column < block.panels.count * kPanelRows; column += kPanelRows) {
    I32 sums[2][kVectors];
    for (int v = 0; v < kVectors; ++v) sums[0][v] = sums[1][v] = splat(0);
    const std::uint8_t* x = block.rows.origins[0];
    for (const std::uint8_t* const end = x + depth; x != end; x += kLevelRun, units += Run::kBytes, multiples += step) {
      prefetch_level_run<kBits>(units, multiples);
      for (int v = 0; v < kVectors; ++v) {
        const Run run(units + 4 * v * kLanes, multiples + v * kLanes, has_offsets);
        TORSHQ_UNROLL
        for (int quad = 0; quad < Run::kQuads; ++quad) {
          const I32 values = run.quad(quad);
          sums[quad % 2][v] = Route::add(sums[quad % 2][v], Route::input(x + 4 * quad, 0),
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

template <class Route>
void multiply_levels(const BlockProduct& block) {
  static constexpr void (*kByBits[])(const BlockProduct&) = {multiply_levels_of<Route, 2>, multiply_levels_of<Route, 3>,
                                                             multiply_levels_of<Route, 4>, multiply_levels_of<Route, 5>,
                                                             multiply_levels_of<Route, 6>};
  kByBits[block.panels.layout->level_bits - 2](block);
}
