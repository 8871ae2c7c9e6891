// Products of f32 activations and packed weights, in the order that IntegerLayer defines.

// Turns stored bytes into code - zero, as f32. At one bit it gives half of that, which scale_factor() allows for.
class QuadDecoder {
 public:
  TORSHQ_INLINE explicit QuadDecoder(const PackedLayout& layout)
      : flip_(splat_byte(layout.bits == 8 ? 0x80 : 0)), mask_(splat_byte((1 << layout.bits) - 1)), bits_(layout.bits) {}

  TORSHQ_INLINE F32 centre(const CodePanels& panels, int column) const {
    const I32 zero = panels.zeros != nullptr ? load(panels.zeros + column) : splat(0);
    return to_float(zero + splat(1 << (bits_ - 1))) * splat(bits_ == 1 ? 0.5F : 1.0F) + splat(kByteCarrier);
  }
  TORSHQ_INLINE F32 scale_factor() const { return splat(bits_ == 1 ? 2.0F : 1.0F); }

  TORSHQ_INLINE void decode(I32 unit, int shift, F32 centre, F32 (&values)[4]) const {
    const I32 fields = ((unit ^ flip_) >> shift) & mask_;
    TORSHQ_UNROLL
    for (int index = 0; index < 4; ++index) values[index] = carried_byte(fields, index) - centre;
  }

 protected:
  I32 flip_, mask_;
  int bits_;
};

#if defined(TORSHQ_IN_AVX512)
// Low-bit fields with no zero point: a register holds the value of every four bits.
class TableDecoder : public QuadDecoder {
 public:
  TORSHQ_INLINE explicit TableDecoder(const PackedLayout& layout)
      : QuadDecoder(layout),
        table_(to_float(lane_numbers() & mask_) - splat(static_cast<float>(1 << (bits_ - 1))) / scale_factor()) {}

  TORSHQ_INLINE void decode(I32 unit, int shift, F32 /*centre*/, F32 (&values)[4]) const {
    const I32 fields = unit >> shift;
    TORSHQ_UNROLL
    for (int index = 0; index < 4; ++index) {
      values[index] = {_mm512_permutexvar_ps((index == 0 ? fields : fields >> (8 * index)).raw, table_.raw)};
    }
  }

 private:
  F32 table_;
};
#endif

template <class Decoder, int kVectors = kStreamVectors>
TORSHQ_NOINLINE void multiply_decoded(const CodePanels& panels, const float* row, float* totals, int column = 0) {
  const PackedLayout& layout = *panels.layout;
  const Decoder decoder(layout);
  const std::int64_t stride = layout.codes_stride, group_depth = 4 * layout.group_quads;
  const int bits = layout.bits;
  for (; column + kVectors * kLanes <= panels.count * kPanelRows; column += kVectors * kLanes) {
    const std::uint8_t* unit = panels.codes + column_place(column, stride);
    SpanFacts facts(panels, column);
    F32 centres[kVectors];
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) centres[v] = decoder.centre(panels, column + v * kLanes);
    std::fill_n(totals + column, kVectors * kLanes, 0.0F);
    int shift = 0;
    const float* const row_end = row + 4 * layout.quads;
    std::int64_t group_left = group_depth;
    for (const float* x = row; x != row_end;) {
      F32 sums[kVectors];
      TORSHQ_UNROLL
      for (F32& sum : sums) sum = zeros();
      const std::int64_t piece = std::min<std::int64_t>(group_left, IntegerLayer::kPiece);
      for (const float* const end = x + std::min<std::int64_t>(row_end - x, piece); x != end; x += 4) {
        TORSHQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const std::uint8_t* const codes = unit + column_place(v * kLanes, stride);
          if (v * kLanes % kPanelRows == 0) prefetch_ahead(codes, stream_lead(stride));
          F32 w[4];
          decoder.decode(load_quads(codes), shift, centres[v], w);
          sums[v] =
              mul_add(splat(x[3]), w[3],
                      mul_add(splat(x[2]), w[2], mul_add(splat(x[1]), w[1], mul_add(splat(x[0]), w[0], sums[v]))));
        }
        unit += ((shift + bits) >> 3) * kUnitBytes;
        shift = (shift + bits) & 7;
      }
      TORSHQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        facts.prefetch_next_block(v);
        float* const total = totals + column + v * kLanes;
        store(total, mul_add(sums[v], facts.scales(v) * decoder.scale_factor(), load(total)));
      }
      group_left -= piece;
      if (group_left > 0) continue;
      group_left = group_depth;
      facts.advance();
    }
  }
  if constexpr (kVectors * kLanes > kPanelRows)
    multiply_decoded<Decoder, kPanelRows / kLanes>(panels, row, totals, column);
}

inline void multiply_real_row(const CodePanels& panels, const float* x, float* totals) {
#if defined(TORSHQ_IN_AVX512)
  if (panels.layout->bits < 8 && !panels.any_has(PackedLayout::kHasZeros))
    return multiply_decoded<TableDecoder>(panels, x, totals);
#endif
  multiply_decoded<QuadDecoder>(panels, x, totals);
}

inline void widen_pieces(const CodePanels& panels, std::int64_t first, const WidePieces& pieces) {
  const PackedLayout& layout = *panels.layout;
  const QuadDecoder decoder(layout);
  const std::int64_t last = first + pieces.depth / 4, count = divide_up(pieces.depth, pieces.piece_depth);
  for (int column = 0; column < panels.count * kPanelRows; column += kLanes) {
    const std::uint8_t* const codes = panels.codes + column_place(column, layout.codes_stride);
    const F32 centre = decoder.centre(panels, column);
    float* target = pieces.codes + column;
    for (std::int64_t quad = first; quad < last; ++quad) {
      F32 values[4];
      const std::int64_t bit = quad * layout.bits;
      decoder.decode(load_quads(codes + (bit >> 3) * kUnitBytes), static_cast<int>(bit & 7), centre, values);
      TORSHQ_UNROLL
      for (int index = 0; index < 4; ++index, target += kBlockColumns) store(target, values[index]);
    }
    SpanFacts facts(panels, column);
    facts.advance(first / layout.group_quads);
    for (std::int64_t piece = 0; piece < count; ++piece, facts.advance())
      store(pieces.scales + piece * kBlockColumns + column, facts.scales(0) * decoder.scale_factor());
  }
}

template <int kRows, int kVectors>
TORSHQ_NOINLINE void add_real_tile(const float* x, std::int64_t stride, const WidePieces& pieces, int column,
                                   float* totals) {
  const float *codes = pieces.codes + column, *scales = pieces.scales + column;
  const std::int64_t piece_depth = pieces.piece_depth;
  for (const float* const last = x + pieces.depth; x != last; scales += kBlockColumns) {
    F32 sums[kRows * kVectors];
    TORSHQ_UNROLL
    for (F32& sum : sums) sum = zeros();
    for (const float* const end = x + std::min<std::int64_t>(last - x, piece_depth); x != end;
         ++x, codes += kBlockColumns) {
      TORSHQ_UNROLL
      for (int index = 0; index < kRows * kVectors; ++index) {
        sums[index] =
            mul_add(splat(x[index / kVectors * stride]), load(codes + index % kVectors * kLanes), sums[index]);
      }
    }
    TORSHQ_UNROLL
    for (int index = 0; index < kRows * kVectors; ++index) {
      float* const total = totals + index / kVectors * kBlockColumns + index % kVectors * kLanes;
      store(total, mul_add(sums[index], load(scales + index % kVectors * kLanes), load(total)));
    }
  }
}

inline void add_real_products(const float* x, std::int64_t stride, std::int64_t rows, const WidePieces& pieces,
                              int width, float* totals) {
  constexpr int kRows = kIsa == Isa::portable ? 2 : 6, kVectors = kRegisters / 8;
  for (int column = 0; column < width; column += kVectors * kLanes) {
    for (std::int64_t row = 0; row < rows;) {
      const std::int64_t left = rows - row;
      const auto add_tile = left >= kRows ? add_real_tile<kRows, kVectors>
                            : left >= 2   ? add_real_tile<2, kVectors>
                                          : add_real_tile<1, kVectors>;
      add_tile(x + row * stride, stride, pieces, column, totals + row * kBlockColumns + column);
      row += left >= kRows ? kRows : std::min<std::int64_t>(left, 2);
    }
  }
}

inline constexpr WeightOnlyKernels kWeightOnlyKernels = {multiply_real_row, widen_pieces, add_real_products};
