// Where a column's four bytes lie, in a section whose panels are `stride` bytes apart.
TORSHQ_INLINE std::int64_t column_place(int column, std::int64_t stride, int bytes = 4) {
  return column / kPanelRows * stride + column % kPanelRows * bytes;
}

TORSHQ_INLINE I32 span_sums(const Panels& panels, std::int64_t span, int column) {
  const PackedLayout& layout = *panels.layout;
  if (!layout.short_sums) return load_quads(panels.sums + span * kUnitBytes + column_place(column, layout.sums_stride));
  std::uint16_t shorts[kLanes];
  std::memcpy(shorts, panels.sums + span * (kUnitBytes / 2) + column_place(column, layout.sums_stride, 2),
              sizeof shorts);
  return (load(shorts) << 16) >> 16;
}

TORSHQ_INLINE F32 group_scales(const Panels& panels, std::int64_t group, int column) {
  return from_bits(load_quads(panels.scales + group * kUnitBytes + column_place(column, panels.layout->scales_stride)));
}

// ---- Tiles of rows by columns ----

template <class Route, int kRows, int kVectors>
struct IntegerTile {
  I32 sums[kRows][kVectors];

  TORSHQ_INLINE void clear() {
    TORSHQ_UNROLL
    for (int index = 0; index < kRows * kVectors; ++index) sums[index / kVectors][index % kVectors] = splat(0);
  }

  TORSHQ_INLINE void step(const std::uint8_t* const (&origins)[kRows], std::int64_t at, const std::uint8_t* weights,
                          std::int64_t stride) {
    decltype(Route::weights(weights)) codes[kVectors];
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) codes[v] = Route::weights(weights + column_place(v * kLanes, stride));
    TORSHQ_UNROLL
    for (int row = 0; row < kRows; ++row) {
      TORSHQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = Route::add(sums[row][v], Route::input(origins[row] + at, v * kLanes), codes[v]);
      }
    }
  }

  // A span's sum starts from what the activations' zero point contributes.
  template <bool kOpens, bool kFolds>
  TORSHQ_INLINE void flush(const BlockProduct& block, std::int64_t span, std::int64_t first_row, int column) const {
    const std::int64_t lift_step = block.rows.step;
    const std::int32_t* const lifts = block.rows.lifts + first_row * lift_step;
    std::int32_t* const earlier = block.sums + first_row * kBlockColumns + column;
    float* const totals = kFolds ? block.totals + first_row * kBlockColumns + column : nullptr;
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const I32 codes = kOpens ? span_sums(block.panels, span, column + v * kLanes) : splat(0);
      const F32 scales = kFolds ? group_scales(block.panels, span, column + v * kLanes) : zeros();
      TORSHQ_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const int at = row * kBlockColumns + v * kLanes;
        const I32 sum =
            Route::widened(sums[row][v]) + (kOpens ? splat(lifts[row * lift_step]) * codes : load(earlier + at));
        if constexpr (kFolds) {
          store(totals + at, load(totals + at) + to_float(sum) * scales);
        } else {
          store(earlier + at, sum);
        }
      }
    }
  }
};

template <class Route, int kRows, int kVectors>
TORSHQ_NOINLINE void multiply_integer_tile(const BlockProduct& block, std::int64_t first_row, int column) {
  constexpr bool kFlushesMidSpan = Route::kNibbleSteps < kSpanQuads;
  const std::uint8_t* origins[kRows];
  TORSHQ_UNROLL
  for (int row = 0; row < kRows; ++row) origins[row] = block.rows.origins[first_row + row];
  const std::int64_t stride = block.weights_stride;
  const std::uint8_t* weights = block.weights + column_place(column, stride);
  std::int64_t span = 0;
  for (const DepthRun* run = block.runs.begin(); run != block.runs.end(); ++run) {
    IntegerTile<Route, kRows, kVectors> tile;
    tile.clear();
    for (;; ++run) {
      std::int64_t at = run->offset + (Route::kStepBytes == 0 ? column : 0);
      for (const std::uint8_t* end = weights + std::int64_t{run->steps} * kUnitBytes; weights != end;
           weights += kUnitBytes) {
        tile.step(origins, at, weights, stride);
        at += Route::kStepBytes;
      }
      if (run->flushes) break;
    }
    const bool folds = run->closes && block.totals != nullptr;
    if (kFlushesMidSpan && !run->opens) {
      folds ? tile.template flush<false, true>(block, span, first_row, column)
            : tile.template flush<false, false>(block, span, first_row, column);
    } else {
      folds ? tile.template flush<true, true>(block, span, first_row, column)
            : tile.template flush<true, false>(block, span, first_row, column);
    }
    span += run->closes ? 1 : 0;
  }
}

// The widest tiles first, then ever narrower ones for the columns that are left.
template <class Route, int kVectors = Route::kVectors>
void multiply_integer_columns(const BlockProduct& block, int column) {
  constexpr int kWidth = kVectors * kLanes;
  for (; column + kWidth <= block.panels.count * kPanelRows; column += kWidth) {
    std::int64_t row = 0;
    for (; row + Route::kRows <= block.rows.count; row += Route::kRows) {
      multiply_integer_tile<Route, Route::kRows, kVectors>(block, row, column);
    }
    if constexpr (Route::kRows > 4) {
      for (; row + 2 <= block.rows.count; row += 2) multiply_integer_tile<Route, 2, kVectors>(block, row, column);
    }
    for (; row < block.rows.count; ++row) multiply_integer_tile<Route, 1, kVectors>(block, row, column);
  }
  if constexpr (kWidth > kPanelRows) multiply_integer_columns<Route, kVectors / 2>(block, column);
}

template <class Route>
void multiply_integer_block(const BlockProduct& block) {
  multiply_integer_columns<Route>(block, 0);
}

inline void subtract_weight_zeros(const BlockProduct& block, const std::int32_t* row_sums, std::int64_t row_step) {
  for (int column = 0; column < block.panels.count * kPanelRows; column += kLanes) {
    const I32 zero = load(block.panels.zeros + column);
    std::int32_t* sums = block.sums + column;
    for (std::int64_t row = 0, rows = block.rows.count; row < rows; ++row, sums += kBlockColumns) {
      store(sums, load(sums) - splat(row_sums[row * row_step]) * zero);
    }
  }
}

// ---- Low-bit fields ----

inline void expand_fields(const Panels& panels, std::uint8_t* weights) {
  const int bits = panels.layout->bits;
  const I32 mask = splat_byte((1 << bits) - 1);
  // Adding 128 - offset carries out of no byte, and flipping the top bit takes the 128 off again.
  const I32 lift = splat_byte(0x80 - panels.layout->field_offset());
  const std::uint8_t* const end = panels.codes + panels.count * panels.layout->codes_stride;
  for (const std::uint8_t* unit = panels.codes; unit != end; unit += kUnitBytes) {
    prefetch_weights(unit);
    for (int shift = 0; shift < 8; shift += bits, weights += kUnitBytes) {
      TORSHQ_UNROLL
      for (int at = 0; at < kUnitBytes; at += 4 * kLanes) {
        const I32 field = (load_quads(unit + at) >> shift) & mask;
        store(reinterpret_cast<std::int32_t*>(weights + at),
              ((bits == 1 ? field + field : field) + lift) ^ splat_byte(0x80));
      }
    }
  }
}

// A field is below 128, so it passes for a signed code. Alternate fields go to separate sums, which keeps more
// multiplies in flight, and halves what each sum must hold.
template <class Route, int kBits, int kVectors>
TORSHQ_INLINE void add_field_products(const std::uint8_t* x, const std::uint8_t* const (&codes)[kVectors],
                                      std::int64_t first, std::int64_t last, I32 (&sums)[kVectors]) {
  I32 partial[2][kVectors];
  TORSHQ_UNROLL
  for (int v = 0; v < kVectors; ++v) partial[0][v] = partial[1][v] = splat(0);
  for (std::int64_t unit = first; unit < last; ++unit) {
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      if (v * kLanes % kPanelRows == 0) prefetch_weights(codes[v] + unit * kUnitBytes);
      const I32 fields = load_quads(codes[v] + unit * kUnitBytes);
      TORSHQ_UNROLL
      for (int field = 0; field < 8 / kBits; ++field) {
        const I32 w = (field == 0 ? fields : fields >> (field * kBits)) & splat_byte((1 << kBits) - 1);
        partial[field % 2][v] =
            Route::add(partial[field % 2][v], Route::input(x + (unit * (8 / kBits) + field) * 4, 0), w);
      }
    }
  }
  TORSHQ_UNROLL
  for (int v = 0; v < kVectors; ++v) sums[v] = sums[v] + Route::widened(partial[0][v]) + Route::widened(partial[1][v]);
}

template <class Route, int kBits>
TORSHQ_NOINLINE void multiply_fields_of(const BlockProduct& block, const std::int32_t* row_sums) {
  constexpr int kVectors = kIsa == Isa::portable ? 1 : 4;
  constexpr std::int64_t kMostUnits = Route::kNibbleSteps * 2 / kBits;  // in 16 bits, 4 * 2 * 255 * 15 < 2^15
  const Panels panels = block.panels;
  const PackedLayout& layout = *panels.layout;
  const std::int64_t groups = layout.groups, units = layout.units,
                     group_units = pieces_of(layout.group_quads, 8 / kBits);
  const std::uint8_t* const x = block.rows.origins[0];
  const I32 lift = splat(block.rows.lifts[0]);
  const int width = panels.count * kPanelRows;
  for (int first = 0; first < width; first += kVectors * kLanes) {
    int columns[kVectors];  // past the last panel, its last vector is repeated
    const std::uint8_t* codes[kVectors];
    I32 sums[kVectors];
    F32 totals[kVectors];
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      columns[v] = std::min(first + v * kLanes, width - kLanes);
      codes[v] = panels.codes + column_place(columns[v], layout.codes_stride);
      sums[v] = splat(0);
      totals[v] = zeros();
    }
    for (std::int64_t group = 0; group < groups; ++group) {
      TORSHQ_UNROLL
      for (I32& sum : sums) sum = splat(0);
      for (std::int64_t unit = group * group_units, end = std::min(units, unit + group_units); unit < end;
           unit += kMostUnits) {
        add_field_products<Route, kBits>(x, codes, unit, std::min(end, unit + kMostUnits), sums);
      }
      const I32 offsets = splat(row_sums[group] * (1 << (kBits - 1)));
      TORSHQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        sums[v] = (kBits == 1 ? sums[v] + sums[v] : sums[v]) - offsets + lift * span_sums(panels, group, columns[v]);
        totals[v] = totals[v] + to_float(sums[v]) * group_scales(panels, group, columns[v]);
      }
    }
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      block.totals != nullptr ? store(block.totals + columns[v], totals[v]) : store(block.sums + columns[v], sums[v]);
    }
  }
}

template <class Route>
void multiply_packed_fields(const BlockProduct& block, const std::int32_t* row_sums) {
  switch (block.panels.layout->bits) {
    case 1: return multiply_fields_of<Route, 1>(block, row_sums);
    case 2: return multiply_fields_of<Route, 2>(block, row_sums);
    default: return multiply_fields_of<Route, 4>(block, row_sums);
  }
}

template <class Route>
inline constexpr BlockRoute kBlockRoute = {multiply_integer_block<Route>, Route::kNibbleSteps};

template <class Any, class Safe, class Low>
inline constexpr IntegerKernels kIntegerKernelsOf = {Any::kNeutral,
                                                     kBlockRoute<Any>,
                                                     kBlockRoute<Safe>,
                                                     kBlockRoute<Low>,
                                                     kBlockRoute<ChannelProduct<Any::kNeutral>>,
                                                     expand_fields,
                                                     multiply_packed_fields<Low>,
                                                     subtract_weight_zeros,
                                                     finish_integer_block};

inline constexpr IntegerKernels kIntegerKernels = kIntegerKernelsOf<AnyCodes, PairSafe, LowBit>;
