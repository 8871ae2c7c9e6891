// The rest of an integer product: zero points, depthwise and low-bit weights, and the table of it all.

inline void subtract_weight_zeros(const BlockProduct& block, const std::int32_t* row_sums, std::int64_t row_step) {
  for (int column = 0; column < block.panels.count * kPanelRows; column += kLanes) {
    const I32 zero = load(block.panels.zeros + column);
    std::int32_t* sums = block.sums + column;
    for (std::int64_t row = 0, rows = block.rows.count; row < rows; ++row, sums += kBlockColumns) {
      store(sums, load(sums) - splat(row_sums[row * row_step]) * zero);
    }
  }
}

inline void spread_taps(const BlockProduct& block, std::int32_t* taps) {
  const PackedLayout& layout = *block.panels.layout;
  for (int column = 0; column < block.panels.count * kPanelRows; column += kLanes) {
    const I32 zero = layout.grouped ? splat(0) : load(block.panels.zeros + column);
    const std::uint8_t* quads = block.weights + column_place(column, block.weights_stride);
    std::int32_t* target = taps + column_place(column, layout.depth * kPanelRows, 1);
    for (std::int64_t group = 0; group < layout.groups; ++group, quads += layout.group_quads * kUnitBytes) {
      for (std::int64_t tap = 0; tap < layout.depth_of(group); ++tap, target += kPanelRows) {
        const I32 raised = load_quads(quads + tap / 4 * kUnitBytes) ^ splat_byte(0x80);
        store(target, to_int(carried_byte(raised, static_cast<int>(tap % 4)) - splat(kByteCarrier + 128)) - zero);
      }
    }
  }
}

// ---- Low-bit fields ----

inline void expand_fields(const CodePanels& panels, std::uint8_t* weights) {
  const int bits = panels.layout->bits;
  const I32 mask = splat_byte((1 << bits) - 1);
  // Adding 128 - offset carries out of no byte, and flipping the top bit takes the 128 off again.
  const I32 lift = splat_byte(0x80 - panels.layout->field_offset());
  const std::uint8_t* const end = panels.codes + panels.count * panels.layout->codes_stride;
  for (const std::uint8_t* unit = panels.codes; unit != end; unit += kUnitBytes) {
    prefetch_ahead(unit, kStreamAhead);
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
TORSHQ_INLINE void add_field_products(const std::uint8_t* x, const std::uint8_t* codes, std::int64_t stride,
                                      std::int64_t units, I32 (&sums)[kVectors]) {
  I32 partial[2][kVectors];
  TORSHQ_UNROLL
  for (int v = 0; v < kVectors; ++v) partial[0][v] = partial[1][v] = splat(0);
  for (; units > 0; --units, codes += kUnitBytes, x += 32 / kBits) {
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const std::uint8_t* const unit = codes + column_place(v * kLanes, stride);
      if (v * kLanes % kPanelRows == 0) prefetch_ahead(unit, stream_lead(stride));
      const I32 fields = load_quads(unit);
      TORSHQ_UNROLL
      for (int field = 0; field < 8 / kBits; ++field) {
        const I32 w = (field == 0 ? fields : fields >> (field * kBits)) & splat_byte((1 << kBits) - 1);
        partial[field % 2][v] = Route::add(partial[field % 2][v], Route::input(x + 4 * field, 0), w);
      }
    }
  }
  TORSHQ_UNROLL
  for (int v = 0; v < kVectors; ++v) sums[v] = sums[v] + Route::widened(partial[0][v]) + Route::widened(partial[1][v]);
}

template <class Route, int kBits, int kVectors = kStreamVectors>
TORSHQ_NOINLINE void multiply_fields_of(const BlockProduct& block, const std::int32_t* row_sums, int column = 0) {
  constexpr std::int64_t kMostUnits = Route::kNibbleSteps * 2 / kBits;  // in 16 bits, 4 * 2 * 255 * 15 < 2^15
  const PackedLayout& layout = *block.panels.layout;
  const std::int64_t groups = layout.groups, units = layout.units,
                     group_units = divide_up(layout.group_quads, 8 / kBits);
  const std::uint8_t* const x = block.rows.origins[0];
  const I32 lift = splat(block.rows.lifts[0]);
  for (; column + kVectors * kLanes <= block.panels.count * kPanelRows; column += kVectors * kLanes) {
    const std::uint8_t* const codes = block.panels.codes + column_place(column, layout.codes_stride);
    SpanFacts facts(block.panels, column);
    I32 sums[kVectors];
    F32 totals[kVectors];
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      sums[v] = splat(0);
      totals[v] = zeros();
    }
    for (std::int64_t group = 0, unit = 0; group < groups; ++group, facts.advance()) {
      TORSHQ_UNROLL
      for (I32& sum : sums) sum = splat(0);
      for (const std::int64_t end = std::min(units, unit + group_units); unit < end;) {
        const std::int64_t count = std::min(end - unit, kMostUnits);
        add_field_products<Route, kBits>(x + unit * (32 / kBits), codes + unit * kUnitBytes, layout.codes_stride, count,
                                         sums);
        unit += count;
      }
      const I32 offsets = splat(row_sums[group] * (1 << (kBits - 1)));
      TORSHQ_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        facts.prefetch_next_block(v);
        sums[v] = (kBits == 1 ? sums[v] + sums[v] : sums[v]) - offsets + lift * facts.sums(v);
        totals[v] = totals[v] + to_float(sums[v]) * facts.scales(v);
      }
    }
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int at = column + v * kLanes;
      block.totals != nullptr ? store(block.totals + at, totals[v]) : store(block.sums + at, sums[v]);
    }
  }
  if constexpr (kVectors * kLanes > kPanelRows)
    multiply_fields_of<Route, kBits, kPanelRows / kLanes>(block, row_sums, column);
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

template <class Any, class Safe, class Low, const WideRoute* kWide = nullptr>
inline constexpr IntegerKernels kIntegerKernelsOf = {
    Any::kNeutral,
    kBlockRoute<Any>,
    kBlockRoute<Safe>,
    kBlockRoute<Low>,
    kBlockRoute<ChannelProduct<Any::kNeutral, typename Any::ShortRoute>>,
    kChannelQuadRoute<Any, Safe>,
    kWinogradRoute<typename Any::ShortRoute>,
    expand_fields,
    spread_taps,
    multiply_packed_fields<Low>,
    subtract_weight_zeros,
    expand_levels,
    multiply_levels<Any>,
    kWide};

#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)
inline constexpr IntegerKernels kIntegerKernels = kIntegerKernelsOf<AnyCodes, PairSafe, LowBit, &kWideRoute>;
#else
inline constexpr IntegerKernels kIntegerKernels = kIntegerKernelsOf<AnyCodes, PairSafe, LowBit>;
#endif
