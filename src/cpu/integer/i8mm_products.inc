// A block's product by Arm's matrix instruction, which multiplies two rows by two columns over two quads. Zipping a
// vector of each of two units gives its columns. Activations lose 128, as for SignedDotProduct.

class I8mmTile {
 public:
  static constexpr int kRows = 6;  // by one panel

  TORSHQ_INLINE I8mmTile() {
    TORSHQ_UNROLL
    for (I32& sum : sums_) sum = splat(0);
  }

  // One quad or two.
  template <int kQuads>
  TORSHQ_INLINE void step(const std::uint8_t* const (&origins)[kRows], std::int64_t at, const std::uint8_t* weights) {
    I32 rows[kRows / 2];
    TORSHQ_UNROLL
    for (int row = 0; row < kRows; row += 2) {
      const uint8x16_t both = vcombine_u8(quads<kQuads>(origins[row] + at), quads<kQuads>(origins[row + 1] + at));
      rows[row / 2] = I32{vreinterpretq_s32_u8(both)} ^ splat_byte(SignedDotProduct::kNeutral);
    }
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const std::uint8_t* const codes = weights + v * 4 * kLanes;
      const int32x4_t first = load_quads(codes).raw,
                      second = (kQuads == 2 ? load_quads(codes + kUnitBytes) : splat(0)).raw;
      TORSHQ_UNROLL
      for (int half = 0; half < 2; ++half) {
        const I32 columns{half == 0 ? vzip1q_s32(first, second) : vzip2q_s32(first, second)};
        TORSHQ_UNROLL
        for (int pair = 0; pair < kRows / 2; ++pair) {
          I32& sum = sums_[place(pair, v) + half];
          sum = add_byte_matrix_product(sum, rows[pair], columns);
        }
      }
    }
  }

  TORSHQ_INLINE void end_span(const BlockProduct& block, std::int64_t span, std::int64_t row, int column) const {
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const SpanEnd end(block, span, column + v * kLanes);
      TORSHQ_UNROLL
      for (int pair = 0; pair < kRows / 2; ++pair) {
        const int32x4_t left = sums_[place(pair, v)].raw, right = sums_[place(pair, v) + 1].raw;
        end.take(row + 2 * pair, {vcombine_s32(vget_low_s32(left), vget_low_s32(right))});
        end.take(row + 2 * pair + 1, {vcombine_s32(vget_high_s32(left), vget_high_s32(right))});
      }
    }
  }

 private:
  static constexpr int kVectors = kPanelRows / kLanes;
  static constexpr int place(int pair, int vector) { return 2 * (pair * kVectors + vector); }

  template <int kQuads>
  static TORSHQ_INLINE uint8x8_t quads(const std::uint8_t* from) {
    return kQuads == 2 ? vld1_u8(from) : load_32_bits(from);
  }

  I32 sums_[kRows * kVectors];  // each is two rows of two columns
};

TORSHQ_NOINLINE inline void multiply_i8mm_tile(const BlockProduct& block, std::int64_t row, int column) {
  const std::uint8_t* origins[I8mmTile::kRows];
  TORSHQ_UNROLL
  for (int index = 0; index < I8mmTile::kRows; ++index) origins[index] = block.rows.origins[row + index];
  const std::uint8_t* weights = block.weights + column_place(column, block.weights_stride);
  const std::int64_t ahead =
      block.fetches_next && block.rows_before + row == 0 ? kBlockPanels * block.weights_stride : 0;
  std::int64_t span = 0;
  for (const DepthRun* run = block.runs.begin(); run != block.runs.end(); ++run) {
    I8mmTile tile;
    for (;; ++run) {
      std::int64_t at = run->offset;
      for (const std::int64_t end = at + std::int64_t{run->steps / 2} * 8; at != end; at = kept_in_a_register(at + 8)) {
        prefetch_far_ahead(weights, ahead);
        prefetch_far_ahead(weights + kUnitBytes, ahead);
        tile.step<2>(origins, at, std::exchange(weights, weights + 2 * kUnitBytes));
      }
      if (run->steps % 2 != 0) tile.step<1>(origins, at, std::exchange(weights, weights + kUnitBytes));
      if (run->closes) break;
    }
    tile.end_span(block, span++, row, column);
  }
}

// The rows that are left over go through the dot product.
inline void multiply_i8mm_block(const BlockProduct& block) {
  const std::int64_t whole = block.rows.count - block.rows.count % I8mmTile::kRows;
  for (int column = 0; column < block.panels.count * kPanelRows; column += kPanelRows) {
    for (std::int64_t row = 0; row < whole; row += I8mmTile::kRows) multiply_i8mm_tile(block, row, column);
  }
  if (whole == block.rows.count) return;
  BlockProduct rest = block;
  rest.rows = block.rows.from(whole, block.rows.count - whole);
  rest.rows_before += whole;
  rest.sums += whole * kBlockColumns;
  if (rest.totals != nullptr) rest.totals += whole * kBlockColumns;
  multiply_integer_block<SignedDotProduct>(rest);
}
