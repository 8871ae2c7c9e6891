// The multiply-add loops. 6 rows by 4 vectors fill 32 registers, and 6 by 2 fill 16.
constexpr int kPanelVectors = kRegisters >= 32 ? 4 : 2;
constexpr int kPanelColumns = kPanelVectors * kLanes;

TORSHQ_INLINE float* panel_column(const f32::Panels& panels, f32::Index column) {
  const auto at = static_cast<std::uint64_t>(column);
  return panels.data + static_cast<f32::Index>(at / kPanelColumns) * panels.panel_stride + at % kPanelColumns;
}

// A tile whose last vector is not full goes through memory, which keeps the tiles' own code small.
TORSHQ_NOINLINE inline void store_edge_tile(f32::Rows tile, f32::Rows to, f32::Index rows, f32::Index columns,
                                            bool accumulate) {
  for (f32::Index row = 0; row < rows; ++row) {
    for (f32::Index column = 0; column < columns; column += kLanes) {
      float* const target = to.data + row * to.stride + column;
      const int count = lanes_for(columns - column);
      const F32 sum = load(tile.from(row, column).data);
      store_first(target, accumulate ? sum + load_first(target, count) : sum, count);
    }
  }
}

// The same on the way in. The tile is whole vectors wide.
TORSHQ_NOINLINE inline void load_edge_tile(f32::Rows tile, f32::Rows from, f32::Index rows, f32::Index columns) {
  for (f32::Index row = 0; row < rows; ++row) {
    for (f32::Index column = 0; column < tile.stride; column += kLanes) {
      store(tile.from(row, column).data,
            column < columns ? load_up_to(from.from(row, column).data, columns - column) : zeros());
    }
  }
}

// The lines that a tile will store to.
TORSHQ_INLINE void prefetch_tile(f32::Rows tile, f32::Index first_row, int rows, int columns) {
  auto line = reinterpret_cast<std::uintptr_t>(tile.data) +
              static_cast<std::uintptr_t>(first_row * tile.stride) * sizeof(float);
  for (int row = 0; row < rows; ++row, line += static_cast<std::uintptr_t>(tile.stride) * sizeof(float)) {
    TORSHQ_UNROLL
    for (int at = 0; at < columns; at += f32::kLineFloats)
      f32::prefetch(line + static_cast<unsigned>(at) * sizeof(float));
  }
}

// On rows of kVectors each.
template <int kVectors, int kCount>
TORSHQ_INLINE void run_tile_stages(const f32::TileStages& stages, f32::Index column, F32 (&sums)[kCount]) {
  if (stages.bias == nullptr) return;
  const F32 lo = splat(stages.lo), hi = splat(stages.hi);
  TORSHQ_UNROLL
  for (int at = 0; at < kCount; ++at)
    sums[at] = min(hi, max(lo, sums[at] + load(stages.bias + column + at % kVectors * kLanes)));
  if (!stages.hardswish) return;
  TORSHQ_UNROLL
  for (int at = 0; at < kCount; ++at) sums[at] = hardswish(sums[at]);
}

// Only the portable set has tiles that are not fused.
constexpr bool kAlwaysFused = kIsa != Isa::portable;

// Where a tile's sums lie in memory: in the result, or in `edge` if its last vector is not full.
template <int kRows, int kColumns>
struct TilePlace {
  TORSHQ_INLINE TilePlace(const f32::Block& block, f32::Index row, f32::Index column, float* edge)
      : rows(std::min<f32::Index>(kRows, block.rows - row)),
        columns(std::min<f32::Index>(kColumns, block.columns - column)),
        target(block.c.from(row, column)),
        own(is_whole() ? target : f32::Rows{edge, kColumns}) {
    lines[0] = own.data;
    TORSHQ_UNROLL
    for (int i = 1; i < kRows; ++i) lines[i] = lines[i - 1] + (i < rows ? own.stride : 0);
  }
  TORSHQ_INLINE bool is_whole() const { return columns == kColumns; }
  TORSHQ_INLINE float* vector(int at) const { return lines[at * kLanes / kColumns] + at * kLanes % kColumns; }

  f32::Index rows, columns;
  f32::Rows target, own;
  float* lines[kRows];
};

// With 16 registers, the loop's own instructions are a sixth of a step, which shows when two threads share a core.
constexpr bool kTakesFours = kLanes == 8;

// In an unrolled loop GCC would pass the sums from register to register, and run out of those.
TORSHQ_INLINE F32 mul_add_in_place(F32 a, F32 b, F32 sum) {
#if defined(TORSHQ_IN_AVX2) && defined(__GNUC__) && !defined(__clang__)
  __asm__ volatile("vfmadd231ps {%2, %1, %0|%0, %1, %2}" : "+x"(sum.raw) : "x"(a.raw), "x"(b.raw));
  return sum;
#else
  return mul_add(a, b, sum);
#endif
}

template <int kVectors, bool kLanewise, bool kFused, int kRows>
TORSHQ_INLINE void add_terms(F32* sums, const float* const (&a)[kRows], f32::Index offset, const float* b) {
  F32 right[kVectors];
  TORSHQ_UNROLL
  for (int j = 0; j < kVectors; ++j) right[j] = load(b + j * kLanes);
  TORSHQ_UNROLL
  for (int i = 0; i < kRows; ++i) {
    const F32 shared = splat(a[i][offset]);
    TORSHQ_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const F32 left = kLanewise ? load(a[i] + offset + j * kLanes) : shared;
      F32& sum = sums[i * kVectors + j];
      sum = kFused ? mul_add_in_place(left, right[j], sum) : loose_mul_add(left, right[j], sum);
    }
  }
}

template <int kRows, int kVectors, bool kLanewise, bool kFused>
TORSHQ_INLINE void multiply_tile(const f32::Block& block, const float* const (&a)[kRows], f32::Index row,
                                 f32::Index column) {
  alignas(64) float edge[kRows * kVectors * kLanes];
  F32 sums[kRows * kVectors];
  TORSHQ_UNROLL
  for (int at = 0; at < kRows * kVectors; ++at) sums[at] = splat(0.0F);
  if (kFused && block.exact && block.accumulate) {
    const TilePlace<kRows, kVectors * kLanes> place(block, row, column, edge);
    if (!place.is_whole()) load_edge_tile(place.own, place.target, place.rows, place.columns);
    TORSHQ_UNROLL
    for (int at = 0; at < kRows * kVectors; ++at) sums[at] = load(place.vector(at));
  }

  const float* b = panel_column(block.b, column);
  const f32::Index b_step = block.b.step;
  const f32::Index *step = block.a.steps, *const end = step + block.depth;
  f32::Lookahead* const ahead = block.ahead;
  if constexpr (kTakesFours && kVectors == kPanelVectors && kRows > 1 && !kLanewise) {
    constexpr f32::Index kSteps = f32::Lookahead::kSteps;
    for (const f32::Index* const last = end - (block.in_fours ? block.depth % kSteps : block.depth); step != last;) {
      if (ahead != nullptr) ahead->advance();
      for (const f32::Index* const pause = step + kSteps; step != pause; step += 4, b += 4 * kPanelColumns) {
        TORSHQ_UNROLL
        for (int k = 0; k < 4; ++k) add_terms<kVectors, false, kFused>(sums, a, *step + k, b + k * kPanelColumns);
      }
    }
  }
  while (step != end) {
    const f32::Index* pause = end;
    if (ahead != nullptr) {
      ahead->advance();
      pause = step + std::min<f32::Index>(end - step, f32::Lookahead::kSteps);
    }
    do {
      add_terms<kVectors, kLanewise, kFused>(sums, a, kLanewise ? *step + column : *step, b);
      b += b_step;
    } while (++step != pause);
  }

  const TilePlace<kRows, kVectors * kLanes> place(block, row, column, edge);
  if (kFused && block.exact) {
    TORSHQ_UNROLL
    for (F32& sum : sums) sum = sum + zeros();  // a sum that underflowed to -0 would show whether zeros followed
  } else if (place.is_whole() && block.accumulate) {
    TORSHQ_UNROLL
    for (int at = 0; at < kRows * kVectors; ++at) sums[at] = sums[at] + load(place.vector(at));
  }
  run_tile_stages<kVectors>(block.stages, column, sums);
  TORSHQ_UNROLL
  for (int at = 0; at < kRows * kVectors; ++at) store(place.vector(at), sums[at]);
  if (!place.is_whole())
    store_edge_tile(place.own, place.target, place.rows, place.columns, block.accumulate && !block.exact);
}

// Rows past the block's end repeat its last, and store the same values over it.
template <int kRows, int kVectors, bool kLanewise = false, bool kFused = kAlwaysFused>
TORSHQ_NOINLINE void multiply_tiles(const f32::Block& block, f32::IndexRange rows, f32::IndexRange columns) {
  for (f32::Index row = rows.first; row < rows.end(); row += kRows) {
    const float* a[kRows];
    TORSHQ_UNROLL
    for (int i = 0; i < kRows; ++i) a[i] = block.a.data + block.a.rows[std::min(row + i, block.rows - 1)];
    for (f32::Index column = columns.first; column < columns.end(); column += kVectors * kLanes) {
      // A shallow tile ends before its own lines would arrive, so it fetches those of the tile below.
      prefetch_tile({block.c.data + column, block.c.stride}, block.depth >= 64 ? row : row + 2 * kRows, kRows,
                    kVectors * kLanes);
      multiply_tile<kRows, kVectors, kLanewise, kFused>(block, a, row, column);
    }
  }
}

// The columns are whole panels of kVectors, or one narrower panel.
template <int kVectors>
void multiply_panels(const f32::Block& block, f32::IndexRange columns) {
  if constexpr (kVectors > 1) {
    if (columns.count <= (kVectors - 1) * kLanes) return multiply_panels<kVectors - 1>(block, columns);
  }
  // A tile of one or two rows waits on its own sums, so the last 7 or 8 rows go as two tiles of 4.
  const f32::Index odd = block.rows % f32::kTileRows;
  const f32::Index rest = odd == 5 ? 0 : odd > 2 || odd == 0 || block.rows == odd ? odd : odd + f32::kTileRows;
  if (block.rows > rest) multiply_tiles<f32::kTileRows, kVectors>(block, {0, block.rows - rest}, columns);
  if (rest > 1) {
    multiply_tiles<4, kVectors>(block, {block.rows - rest, rest}, columns);
  } else if (rest == 1) {
    multiply_tiles<1, kVectors>(block, {0, rest}, columns);
  }
}

// A tile's arithmetic for one short row, which stays in registers while whole panels stream past.
inline void multiply_vector(const f32::Block block, f32::Index columns) {
  F32 left[f32::kVectorDepth];
  TORSHQ_UNROLL
  for (int k = 0; k < f32::kVectorDepth; ++k) left[k] = splat(block.a.data[block.a.rows[0] + block.a.steps[k]]);
  for (f32::Index column = 0; column < columns; column += kLanes) {
    const float* const b = panel_column(block.b, column);
    float* const c = block.c.data + column;
    F32 sum = block.accumulate && block.exact ? load(c) : zeros();
    TORSHQ_UNROLL
    for (int k = 0; k < f32::kVectorDepth; ++k) sum = loose_mul_add(left[k], load(b + k * block.b.step), sum);
    store(c, block.exact ? sum + zeros() : block.accumulate ? sum + load(c) : sum);
  }
}

inline void multiply_block(const f32::Block& block) {
#if defined(TORSHQ_IN_PORTABLE)
  // Fusing in software takes so long that larger tiles would gain nothing.
  if (block.exact) {
    const auto tiles =
        block.lanewise ? multiply_tiles<2, 1, true, true> : multiply_tiles<1, kPanelVectors, false, true>;
    const f32::Index whole = block.lanewise ? block.columns : block.columns - block.columns % kPanelColumns;
    tiles(block, {0, block.rows}, {0, whole});
    return multiply_tiles<1, 1, false, true>(block, {0, block.rows}, {whole, block.columns - whole});
  }
#endif
  const f32::Index whole = block.columns - block.columns % kPanelColumns;
  if (block.lanewise) {
    if (whole > 0) multiply_tiles<4, kPanelVectors, true>(block, {0, block.rows}, {0, whole});
    if (whole < block.columns) multiply_tiles<8, 1, true>(block, {0, block.rows}, {whole, block.columns - whole});
    return;
  }
  if (block.rows == 1 && block.depth == f32::kVectorDepth && block.stages.bias == nullptr) {
    multiply_vector(block, whole);
  } else if (whole > 0) {
    multiply_panels<kPanelVectors>(block, {0, whole});
  }
  if (whole < block.columns) multiply_panels<kPanelVectors>(block, {whole, block.columns - whole});
}

// Dot products of a few rows of `thin` with each row of `wide`, which is read from memory once.
struct DotOperands {
  const float *thin, *wide;
  f32::Index thin_stride, wide_stride;
  f32::Index thin_count, wide_count;
  f32::Index thin_step, wide_step;  // in the result
};
constexpr f32::Index kDotDepth = 256 * kLanes;  // longer chains of additions would lose precision
constexpr int kDotColumns = 4;
constexpr int kDotRows = kRegisters >= 32 ? 4 : 3;

template <int kRows, bool kWhole>
TORSHQ_INLINE void add_dot_terms(F32 (&sums)[kRows * kDotColumns], const float* const (&thin)[kRows],
                                 const float* const (&wide)[kDotColumns], f32::Index k, int count) {
  F32 left[kRows];
  TORSHQ_UNROLL
  for (int i = 0; i < kRows; ++i) left[i] = kWhole ? load(thin[i] + k) : load_first(thin[i] + k, count);
  TORSHQ_UNROLL
  for (int j = 0; j < kDotColumns; ++j) {
    const F32 right = kWhole ? load(wide[j] + k) : load_first(wide[j] + k, count);
    TORSHQ_UNROLL
    for (int i = 0; i < kRows; ++i)
      sums[i * kDotColumns + j] = loose_mul_add(left[i], right, sums[i * kDotColumns + j]);
  }
}

template <int kRows>
TORSHQ_INLINE void dot_tile(const DotOperands& operands, const float* const (&wide)[kDotColumns], f32::Index row,
                            f32::IndexRange depth, float* result, f32::Index columns) {
  const float* thin[kRows];
  F32 sums[kRows * kDotColumns];
  TORSHQ_UNROLL
  for (int i = 0; i < kRows; ++i) thin[i] = operands.thin + (row + i) * operands.thin_stride;
  TORSHQ_UNROLL
  for (int at = 0; at < kRows * kDotColumns; ++at) sums[at] = splat(0.0F);
  f32::Index k = depth.first;
  for (; k + kLanes <= depth.end(); k += kLanes) add_dot_terms<kRows, true>(sums, thin, wide, k, kLanes);
  if (k < depth.end()) add_dot_terms<kRows, false>(sums, thin, wide, k, static_cast<int>(depth.end() - k));
  float totals[kRows * kDotColumns];
  TORSHQ_UNROLL
  for (int at = 0; at < kRows * kDotColumns; ++at) totals[at] = sum_lanes(sums[at]);
  for (f32::Index j = 0; j < columns; ++j) {
    TORSHQ_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float& target = result[(row + i) * operands.thin_step + j * operands.wide_step];
      target = depth.first > 0 ? target + totals[i * kDotColumns + j] : totals[i * kDotColumns + j];
    }
  }
}

// Exact dot products of a few rows. Each lane is the chain of one column, so squares of b are transposed on the way.
TORSHQ_NOINLINE inline void multiply_chains(const f32::Dots dots) {
  constexpr int kSquares = kLanes < 16 ? 2 : 1, kColumns = kSquares * kLanes;  // one chain would wait on itself
  const f32::Index whole = dots.depth - dots.depth % kLanes;
  for (f32::Index first = 0; first < dots.columns; first += kColumns) {
    const float* b[kColumns];
    for (int at = 0; at < kColumns; ++at) b[at] = dots.b + std::min(first + at, dots.columns - 1) * dots.b_stride;
    for (f32::Index row = 0; row < dots.rows; ++row) {
      const float* const a = dots.a + row * dots.a_stride;
      F32 sums[kSquares];
      for (F32& sum : sums) sum = zeros();
      for (f32::Index k = 0; k < whole; k += kLanes) {
        TORSHQ_UNROLL
        for (int part = 0; part < kSquares; ++part) {
          F32 square[kLanes];
          TORSHQ_UNROLL
          for (int at = 0; at < kLanes; ++at) square[at] = load(b[part * kLanes + at] + k);
          transpose(square);
          TORSHQ_UNROLL
          for (int at = 0; at < kLanes; ++at) sums[part] = mul_add(splat(a[k + at]), square[at], sums[part]);
        }
      }
      TORSHQ_UNROLL
      for (int part = 0; part < kSquares; ++part) {
        for (f32::Index k = whole; k < dots.depth; ++k) {
          float terms[kLanes];
          for (int at = 0; at < kLanes; ++at) terms[at] = b[part * kLanes + at][k];
          sums[part] = mul_add(splat(a[k]), load(terms), sums[part]);
        }
        const f32::Index column = first + part * kLanes;
        if (column < dots.columns)
          store_up_to(dots.c.from(row, column).data, sums[part] + zeros(), dots.columns - column);
      }
    }
  }
}

inline void multiply_dots(const f32::Dots& dots) {
  if (dots.exact) return multiply_chains(dots);
  const DotOperands operands =
      dots.rows <= dots.columns
          ? DotOperands{dots.a, dots.b, dots.a_stride, dots.b_stride, dots.rows, dots.columns, dots.c.stride, 1}
          : DotOperands{dots.b, dots.a, dots.b_stride, dots.a_stride, dots.columns, dots.rows, 1, dots.c.stride};
  for (f32::Index column = 0; column < operands.wide_count; column += kDotColumns) {
    const f32::Index columns = std::min<f32::Index>(kDotColumns, operands.wide_count - column);
    const float* wide[kDotColumns];
    TORSHQ_UNROLL
    for (int j = 0; j < kDotColumns; ++j) {
      wide[j] = operands.wide + (column + std::min<f32::Index>(j, columns - 1)) * operands.wide_stride;
    }
    float* const result = dots.c.data + column * operands.wide_step;
    for (f32::Index k = 0; k < dots.depth; k += kDotDepth) {
      const f32::IndexRange depth{k, std::min(kDotDepth, dots.depth - k)};
      f32::Index row = 0;
      for (; row + kDotRows <= operands.thin_count; row += kDotRows) {
        dot_tile<kDotRows>(operands, wide, row, depth, result, columns);
      }
      for (; row < operands.thin_count; ++row) dot_tile<1>(operands, wide, row, depth, result, columns);
    }
  }
}
