// Products of f32 activations and packed weights.

// Turns the stored bytes of a block into code - zero, as f32.
class QuadDecoder {
 public:
  TORSHQ_INLINE explicit QuadDecoder(const PackedLayout& layout)
      : flip_(splat_byte(layout.bits == 8 ? 0x80 : 0)),
        mask_(splat_byte((1 << layout.bits) - 1)),
        bits_(layout.bits),
        half_(layout.bits == 1) {}

  // At one bit the decoder gives half of code - zero, which these two allow for.
  TORSHQ_INLINE F32 centre(const Panels& panels, int column) const {
    const I32 zero = panels.zeros != nullptr ? load(panels.zeros + column) : splat(0);
    return to_float(zero + splat(1 << (bits_ - 1))) * splat(half_ ? 0.5F : 1.0F) + splat(kByteCarrier);
  }
  TORSHQ_INLINE F32 scale(const Panels& panels, std::int64_t group, int column) const {
    return from_bits(
               load_quads(panels.scales + group * kUnitBytes + column_place(column, panels.layout->scales_stride))) *
           splat(half_ ? 2.0F : 1.0F);
  }

  TORSHQ_INLINE std::int64_t place(std::int64_t quad) const { return (quad * bits_ >> 3) * kUnitBytes; }

  TORSHQ_INLINE void decode(const std::uint8_t* codes, std::int64_t quad, F32 centre, F32 (&values)[4]) const {
    const I32 fields = ((load_quads(codes + place(quad)) ^ flip_) >> static_cast<int>(quad * bits_ & 7)) & mask_;
    TORSHQ_UNROLL
    for (int index = 0; index < 4; ++index) values[index] = carried_byte(fields, index) - centre;
  }

 private:
  I32 flip_, mask_;
  int bits_;
  bool half_;
};

inline void multiply_real_row(const Panels& panels, const float* x, float* totals) {
  constexpr int kVectors = kIsa == Isa::portable ? 1 : 4;
  const PackedLayout& layout = *panels.layout;
  const QuadDecoder decoder(layout);
  const int width = panels.count * kPanelRows;
  std::fill_n(totals, width, 0.0F);
  for (int first = 0; first < width; first += kVectors * kLanes) {
    const std::uint8_t* codes[kVectors];  // past the last panel, its last vector is repeated
    F32 centres[kVectors];
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int column = std::min(first + v * kLanes, width - kLanes);
      codes[v] = panels.codes + column_place(column, layout.codes_stride);
      centres[v] = decoder.centre(panels, column);
    }
    for (std::int64_t group = 0, quad = 0; group < layout.groups; ++group) {
      F32 sums[kVectors];
      TORSHQ_UNROLL
      for (F32& sum : sums) sum = zeros();
      for (const std::int64_t end = std::min(layout.quads, quad + layout.group_quads); quad < end; ++quad) {
        TORSHQ_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          if (v * kLanes % kPanelRows == 0) prefetch_from(codes[v] + decoder.place(quad), kStreamAhead, Cache::first);
          F32 weights[4];
          decoder.decode(codes[v], quad, centres[v], weights);
          TORSHQ_UNROLL
          for (int index = 0; index < 4; ++index)
            sums[v] = mul_add(splat(x[4 * quad + index]), weights[index], sums[v]);
        }
      }
      TORSHQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const int column = first + v * kLanes;
        if (column < width)
          store(totals + column, mul_add(sums[v], decoder.scale(panels, group, column), load(totals + column)));
      }
    }
  }
}

inline void dequantize_quads(const Panels& panels, std::int64_t first, std::int64_t last, float* weights) {
  const PackedLayout& layout = *panels.layout;
  const QuadDecoder decoder(layout);
  for (int column = 0; column < panels.count * kPanelRows; column += kLanes) {
    const std::uint8_t* const codes = panels.codes + column_place(column, layout.codes_stride);
    const F32 centre = decoder.centre(panels, column);
    float* target = weights + column;
    for (std::int64_t quad = first, group = first / layout.group_quads; quad < last; ++group) {
      const F32 scale = decoder.scale(panels, group, column);
      for (const std::int64_t end = std::min(last, (group + 1) * layout.group_quads); quad < end; ++quad) {
        F32 values[4];
        decoder.decode(codes, quad, centre, values);
        TORSHQ_UNROLL
        for (int index = 0; index < 4; ++index, target += kBlockColumns) store(target, values[index] * scale);
      }
    }
  }
}

template <int kRows, int kVectors>
TORSHQ_NOINLINE void add_real_tile(const float* x, std::int64_t stride, const float* weights, std::int64_t depth,
                                   float* totals) {
  F32 sums[kRows * kVectors];
  TORSHQ_UNROLL
  for (F32& sum : sums) sum = zeros();
  for (const float* const end = x + depth; x != end; ++x, weights += kBlockColumns) {
    TORSHQ_UNROLL
    for (int index = 0; index < kRows * kVectors; ++index) {
      sums[index] =
          mul_add(splat(x[index / kVectors * stride]), load(weights + index % kVectors * kLanes), sums[index]);
    }
  }
  TORSHQ_UNROLL
  for (int index = 0; index < kRows * kVectors; ++index) {
    float* const total = totals + index / kVectors * kBlockColumns + index % kVectors * kLanes;
    store(total, load(total) + sums[index]);
  }
}

inline void add_real_products(const float* x, std::int64_t stride, std::int64_t rows, const float* weights,
                              std::int64_t depth, int width, float* totals) {
  constexpr int kRows = kIsa == Isa::portable ? 4 : 6, kVectors = kRegisters / 8;
  for (int column = 0; column < width; column += kVectors * kLanes) {
    for (std::int64_t row = 0; row < rows;) {
      const std::int64_t left = rows - row;
      const auto add_tile = left >= kRows ? add_real_tile<kRows, kVectors>
                            : left >= 2   ? add_real_tile<2, kVectors>
                                          : add_real_tile<1, kVectors>;
      add_tile(x + row * stride, stride, weights + column, depth, totals + row * kBlockColumns + column);
      row += left >= kRows ? kRows : std::min<std::int64_t>(left, 2);
    }
  }
}

inline constexpr WeightOnlyKernels kWeightOnlyKernels = {multiply_real_row, dequantize_quads, add_real_products};
