// Any 8-bit codes without VNNI, for products with enough rows to pay for widening both operands to 16 bits. Winograd's
// inner product (1968) halves the multiplies: a quad gives (x0 + w2)(x2 + w0) + (x1 + w3)(x3 + w1), which is the wanted
// sum plus a term of the row alone, x0 x2 + x1 x3, and the like of the column. Sums may wrap on the way; the result
// fits.
#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)

struct WideProduct : QuadProduct {
  static constexpr int kRows = 4, kVectors = kRegisters / 8;
  static constexpr int kInputBytes = 8, kWeightBytes = 2 * kUnitBytes;
  static constexpr bool kReadsPacked = false;
  struct Pairs {
    I32 first, second;
  };
  static TORSHQ_INLINE Pairs input(const std::uint8_t* from, int /*column*/) {
    return {splat_quad(from), splat_quad(from + 4)};
  }
  static TORSHQ_INLINE Pairs weights(const std::uint8_t* from) {
    return {load_quads(from), load_quads(from + kUnitBytes)};
  }
  static TORSHQ_INLINE I32 add(I32 sum, const Pairs& x, const Pairs& w) {
    return add_short_product(sum, add_shorts(x.first, w.second), add_shorts(x.second, w.first));
  }
};

// The bytes of each quad, in the high halves of two pairs of 16 bits.
TORSHQ_INLINE WideProduct::Pairs raised_pairs(I32 quads) {
  const I32 order = (lane_numbers() & splat(3)) * splat(0x04000400);
  return {shuffle_bytes(quads, order + splat(0x018000FF)), shuffle_bytes(quads, order + splat(0x038002FF))};
}

inline std::int32_t wide_row_term(const std::uint8_t* origin, Span<DepthRun> runs) {
  I32 term = splat(0);
  for (const DepthRun& run : runs) {
    const std::uint8_t* quads = origin + run.offset;
    for (int done = 0; done < run.steps; done += kLanes, quads += 4 * kLanes) {
      const int count = lanes_for(run.steps - done);
      const auto [first, second] = raised_pairs(count == kLanes ? load_quads(quads) : load_first_quads(quads, count));
      term = add_short_product(term, unsigned_high_bytes(first), unsigned_high_bytes(second));
    }
  }
  std::int32_t lanes[kLanes];
  store(lanes, term);
  std::int32_t sum = 0;
  for (const std::int32_t lane : lanes) sum += lane;
  return sum;
}

inline InputRows widen_rows(const InputRows& rows, Span<DepthRun> runs, std::int32_t* terms, Scratch& scratch) {
  const std::uint8_t* const first = rows.origins[0];
  const DepthRun& last_run = runs[runs.size() - 1];
  const std::int64_t count = rows.origins[rows.count - 1] - first + last_run.offset + 4 * std::int64_t{last_run.steps};
  auto* const wide = scratch.take<std::uint16_t>(count);
  std::int64_t at = 0;
  for (; at + 16 <= count; at += 16) {
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(wide + at), _mm256_cvtepu8_epi16(avx2::load_128_bits(first + at)));
  }
  std::copy(first + at, first + count, wide + at);
  auto* const origins = scratch.take<const std::uint8_t*>(rows.count);
  for (std::int64_t row = 0; row < rows.count; ++row) {
    origins[row] = reinterpret_cast<const std::uint8_t*>(wide + (rows.origins[row] - first));
    terms[row] = wide_row_term(rows.origins[row], runs);
  }
  return {origins, rows.scales, rows.lifts, rows.step, rows.count};
}

inline void widen_weights(const CodePanels& panels, std::uint8_t* weights, std::int32_t* terms) {
  const std::int64_t stride = panels.layout->codes_stride;
  for (int column = 0; column < panels.count * kPanelRows; column += kLanes) {
    const std::uint8_t* const codes = panels.codes + column_place(column, stride);
    std::uint8_t* const target = weights + column_place(column, 2 * stride);
    I32 term = splat(0);
    for (std::int64_t at = 0; at < stride; at += kUnitBytes) {
      prefetch_ahead(codes + at, kStreamAhead);
      const auto [high_first, high_second] = raised_pairs(load_quads(codes + at));
      const I32 first = signed_high_bytes(high_first), second = signed_high_bytes(high_second);
      store(reinterpret_cast<std::int32_t*>(target + 2 * at), first);
      store(reinterpret_cast<std::int32_t*>(target + 2 * at + kUnitBytes), second);
      term = add_short_product(term, first, second);
    }
    store(terms + column, term);
  }
}

inline void multiply_wide(const BlockProduct& block, const std::int32_t* row_terms, const std::int32_t* column_terms) {
  multiply_integer_block<WideProduct>(block);
  for (int column = 0; column < block.panels.count * kPanelRows; column += kLanes) {
    const I32 column_term = load(column_terms + column);
    std::int32_t* sums = block.sums + column;
    for (std::int64_t row = 0, rows = block.rows.count; row < rows; ++row, sums += kBlockColumns) {
      store(sums, load(sums) - splat(row_terms[row]) - column_term);
    }
  }
}

inline constexpr WideRoute kWideRoute = {widen_rows, widen_weights, multiply_wide};

#endif
