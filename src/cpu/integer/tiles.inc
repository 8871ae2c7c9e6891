// Tiles of sums, kept in registers along the depth.

// Where a column's bytes lie, in a section whose panels are `stride` bytes apart.
TORSHQ_INLINE std::int64_t column_place(int column, std::int64_t stride, std::int64_t bytes = 4) {
  return (column >> 4) * stride + (column & (kPanelRows - 1)) * bytes;
}

// The sums of codes and the scales of some columns, a span after another. Vectors count from the first column.
class SpanFacts {
 public:
  TORSHQ_INLINE SpanFacts(const CodePanels& panels, int column)
      : sum_bytes_(panels.layout->short_sums ? 2 : 4),
        sums_stride_(panels.layout->sums_stride),
        scales_stride_(panels.layout->scales_stride),
        sums_(panels.sums + column_place(column, sums_stride_, sum_bytes_)),
        scales_(panels.scales + column_place(column, scales_stride_)) {}

  TORSHQ_INLINE I32 sums(int vector) const {
    if (sum_bytes_ == 4) return load_quads(sums_ + column_place(vector * kLanes, sums_stride_));
    return load_shorts(sums_ + column_place(vector * kLanes, sums_stride_, 2));
  }
  TORSHQ_INLINE F32 scales(int vector) const {
    return from_bits(load_quads(scales_ + column_place(vector * kLanes, scales_stride_)));
  }
  TORSHQ_INLINE void prefetch_next_block(int vector) const {
    if (vector * kLanes % kPanelRows != 0) return;
    const int column = kBlockColumns + vector * kLanes;
    prefetch_far_ahead(sums_, column_place(column, sums_stride_));
    prefetch_far_ahead(scales_, column_place(column, scales_stride_));
  }
  TORSHQ_INLINE void advance(std::int64_t spans = 1) {
    sums_ = kept_in_a_register(sums_ + spans * sum_bytes_ * kPanelRows);
    scales_ = kept_in_a_register(scales_ + spans * kUnitBytes);
  }

 private:
  std::int64_t sum_bytes_, sums_stride_, scales_stride_;
  const std::uint8_t *sums_, *scales_;
};

// Where the sums of a span go, for one vector of columns, from a matrix instruction that added no lifts to them.
class SpanEnd {
 public:
  TORSHQ_INLINE SpanEnd(const BlockProduct& block, std::int64_t span, int column)
      : lifts_(block.rows.lifts), step_(block.rows.step), column_(column), sums_(block.sums), totals_(block.totals) {
    SpanFacts facts(block.panels, column);
    facts.advance(span);
    codes_ = facts.sums(0);
    if (totals_ != nullptr) scales_ = facts.scales(0);
  }

  TORSHQ_INLINE void take(std::int64_t row, I32 products) const {
    const std::int64_t at = row * kBlockColumns + column_;
    const I32 sum = products + splat(lifts_[row * step_]) * codes_;
    totals_ != nullptr ? store(totals_ + at, load(totals_ + at) + to_float(sum) * scales_) : store(sums_ + at, sum);
  }

 private:
  I32 codes_{};
  F32 scales_{};
  const std::int32_t* lifts_;
  std::int64_t step_, column_;
  std::int32_t* sums_;
  float* totals_;
};

template <class Route, int kRows, int kVectors>
class IntegerTile {
 public:
  TORSHQ_INLINE void clear() {
    TORSHQ_UNROLL
    for (I32& sum : sums_) sum = splat(0);
  }

  // Adds what the activations' zero point contributes to a span.
  TORSHQ_INLINE void lift(const SpanFacts& facts, const InputRows& rows, std::int64_t first_row) {
    I32 codes[kVectors];
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) codes[v] = facts.sums(v);
    const std::int32_t* const lifts = kept_in_a_register(rows.lifts + first_row * rows.step);
    if (rows.step == 0) {
      TORSHQ_UNROLL
      for (int index = 0; index < kCount; ++index)
        sums_[index] = sums_[index] + splat(*lifts) * codes[index % kVectors];
    } else {
      TORSHQ_UNROLL
      for (int index = 0; index < kCount; ++index)
        sums_[index] = sums_[index] + splat(lifts[index / kVectors]) * codes[index % kVectors];
    }
  }

  TORSHQ_INLINE void step(const std::uint8_t* const (&origins)[kRows], std::int64_t at, const std::uint8_t* weights,
                          std::int64_t stride) {
    decltype(Route::weights(weights)) codes[kVectors];
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) codes[v] = Route::weights(weights + column_place(v * kLanes, stride));
    TORSHQ_UNROLL
    for (int index = 0; index < kCount; ++index) {
      const int v = index % kVectors;
      sums_[index] = Route::add(sums_[index], Route::input(origins[index / kVectors] + at, v * kLanes), codes[v]);
    }
  }

  TORSHQ_INLINE void widen() {
    TORSHQ_UNROLL
    for (I32& sum : sums_) sum = Route::widened(sum);
  }

  TORSHQ_INLINE void add(const std::int32_t* earlier) {
    TORSHQ_UNROLL
    for (int index = 0; index < kCount; ++index) sums_[index] = sums_[index] + load(earlier + place(index));
  }

  TORSHQ_INLINE void write(std::int32_t* target) const {
    TORSHQ_UNROLL
    for (int index = 0; index < kCount; ++index) store(target + place(index), sums_[index]);
  }

  TORSHQ_INLINE void fold(const SpanFacts& facts, float* totals) {
    F32 scales[kVectors];
    TORSHQ_UNROLL
    for (int v = 0; v < kVectors; ++v) scales[v] = facts.scales(v);
    TORSHQ_UNROLL
    for (int index = 0; index < kCount; ++index) {
      const F32 term = to_float(sums_[index]) * scales[index % kVectors];
      if constexpr (Route::kKeepsTotals) {
        totals_[index] = totals_[index] + term;
      } else {
        store(totals + place(index), load(totals + place(index)) + term);
      }
    }
  }

  TORSHQ_INLINE void clear_totals() {
    TORSHQ_UNROLL
    for (F32& total : totals_) total = zeros();
  }

  TORSHQ_INLINE void write_totals(float* target) const {
    TORSHQ_UNROLL
    for (int index = 0; index < kCount; ++index) store(target + place(index), totals_[index]);
  }

 private:
  static constexpr int kCount = kRows * kVectors;
  static constexpr int place(int index) { return index / kVectors * kBlockColumns + index % kVectors * kLanes; }

  I32 sums_[kCount];
  F32 totals_[Route::kKeepsTotals ? kCount : 1];
};

// Takes whole tiles from `row` on, and returns the first row that is left.
template <class Route, int kRows, int kVectors>
TORSHQ_NOINLINE std::int64_t multiply_integer_tiles(const BlockProduct& block, std::int64_t row, int column) {
  constexpr bool kNarrow = Route::kNibbleSteps < kSpanQuads;
  constexpr int kPanels = std::max(1, kVectors * kLanes / kPanelRows);
  const std::int64_t stride = block.weights_stride;
  const SpanFacts first_span(block.panels, column);
  for (; row + kRows <= block.rows.count; row += kRows) {
    const std::uint8_t* origins[kRows];
    TORSHQ_UNROLL
    for (int index = 0; index < kRows; ++index) origins[index] = block.rows.origins[row + index];
    const std::uint8_t* weights = block.weights + column_place(column, stride);
    // Each of the first tiles fetches one panel of the next block, so that no tile ever waits for memory.
    const std::int64_t number = (block.rows_before + row) / kRows;
    const std::int64_t ahead = block.fetches_next && number < kPanels ? (kBlockPanels + number) * stride : 0;
    const std::int64_t corner = row * kBlockColumns + column;
    SpanFacts facts = first_span;
    IntegerTile<Route, kRows, kVectors> tile;
    tile.clear_totals();
    for (const DepthRun* run = block.runs.begin(); run != block.runs.end(); ++run) {
      tile.clear();
      if (!kNarrow) tile.lift(facts, block.rows, row);
      for (;; ++run) {
        if constexpr (Route::kInputBytes == 0) {
          if (run->steps == 0) break;
          tile.step(origins, run->offset + column, std::exchange(weights, weights + Route::kWeightBytes), stride);
        } else {
          std::int64_t at = run->offset * (Route::kInputBytes / 4);
          const std::int64_t end = at + std::int64_t{run->steps} * Route::kInputBytes;
          // Fewer instructions, which shows when two threads share a core.
          if constexpr (kLanes == 8 && Route::kReadsPacked && kRows >= 4) {
            for (const std::int64_t last = end - run->steps % 4 * 4; ahead == 0 && at != last;) {
              TORSHQ_UNROLL
              for (int step = 0; step < 4; ++step)
                tile.step(origins, at + 4 * step, weights + step * kUnitBytes, stride);
              weights += 4 * kUnitBytes;
              at = kept_in_a_register(at + 16);
            }
          }
          while (at != end) {
            if (Route::kReadsPacked) prefetch_far_ahead(weights, ahead);
            tile.step(origins, at, weights, stride);
            weights += Route::kWeightBytes;
            at = kept_in_a_register(at + Route::kInputBytes);
          }
        }
        if (run->flushes) break;
      }
      if constexpr (kNarrow) {
        tile.widen();
        run->opens ? tile.lift(facts, block.rows, row) : tile.add(kept_in_a_register(block.sums + corner));
      }
      if (Route::kKeepsTotals || (run->closes && block.totals != nullptr)) {
        tile.fold(facts, kept_in_a_register(block.totals + corner));
      } else {
        tile.write(kept_in_a_register(block.sums + corner));
      }
      if (!kNarrow || run->closes) facts.advance();
    }
    if constexpr (Route::kKeepsTotals) tile.write_totals(kept_in_a_register(block.totals + corner));
  }
  return row;
}

// The widest tiles first, then ever narrower ones for the columns that are left.
template <class Route, int kVectors = Route::kVectors>
void multiply_integer_columns(const BlockProduct& block, int column) {
  constexpr int kWidth = kVectors * kLanes;
  const std::int64_t rows = block.rows.count;
  for (; column + kWidth <= block.panels.count * kPanelRows; column += kWidth) {
    std::int64_t row =
        rows >= Route::kRows ? multiply_integer_tiles<Route, Route::kRows, kVectors>(block, 0, column) : 0;
    if constexpr (Route::kRows > 4) {
      if (row + 2 <= rows) row = multiply_integer_tiles<Route, 2, kVectors>(block, row, column);
    }
    if (row < rows) multiply_integer_tiles<Route, 1, kVectors>(block, row, column);
  }
  if constexpr (kWidth > kPanelRows) multiply_integer_columns<Route, kVectors / 2>(block, column);
}

template <class Route>
void multiply_integer_block(const BlockProduct& block) {
  constexpr bool kIsDot = Route::kInputBytes == 4 && Route::kReadsPacked;
  if constexpr (Route::kMayKeepTotals) {
    if (block.totals != nullptr && block.rows.count > 2)
      return multiply_integer_columns<KeepingTotals<Route>>(block, 0);
  }
  if constexpr (kIsDot && kLanes == 8) {  // one row needs a wider tile to keep the multipliers and the memory busy
    if (block.rows.count == 1 && block.panels.count == kBlockPanels) {
      multiply_integer_tiles<Route, 1, kBlockColumns / kLanes>(block, 0, 0);
      return;
    }
  }
  multiply_integer_columns<Route>(block, 0);
}
