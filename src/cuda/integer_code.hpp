// Device code for packed weights and integer layers.
#pragma once

namespace torshq::detail::gpu {

// A word of codes holds 8 / kBits quads: byte b has code b of each, the first quad in the lowest bits.
inline constexpr char kPackedCode[] = R"cuda(
template <int kBits, bool kGrouped>
struct Packed {
  u8* first;
  u64 rows, layer_rows, depth, row_words, groups, codes_at, scales_at, zeros_at, sums_at;
  Divisor group_size;
  static constexpr u32 kQuads = 8 / kBits, kOnes = 0x01010101;
  static constexpr int bits = kBits;
  static constexpr bool grouped = kGrouped;

  u32& has_zeros() const { return *reinterpret_cast<u32*>(first); }
  u32* words(u32 row) const { return reinterpret_cast<u32*>(first + codes_at) + row * row_words; }
  f32& scale(u32 row, u32 group) const { return reinterpret_cast<f32*>(first + scales_at)[group * rows + row]; }
  int& zero(u32 row) const { return reinterpret_cast<int*>(first + zeros_at)[row]; }
  // Of the group's codes.
  int& sum(u32 row, u32 group) const { return reinterpret_cast<int*>(first + sums_at)[group * rows + row]; }

  static u32 encoded(int code, u32 place) {
    return (kBits == 1 ? code < 0 : code & ((1 << kBits) - 1)) << (place % 4 * 8 + place / 4 * kBits);
  }
  // Four codes as signed bytes.
  u32 quad(u32 row, u32 number) const {
    const u32 fields = words(row)[number / kQuads] >> (number % kQuads * kBits) & ((1u << kBits) - 1) * kOnes;
    if (kBits == 1) return fields * 254 + kOnes;
    return fields | (fields & kOnes << (kBits - 1)) * ((256 >> (kBits - 1)) - 2);
  }
  int code(u32 row, u32 k) const { return i8(quad(row, k / 4) >> (k % 4 * 8)); }
  f32 value(u32 row, u32 k, int code) const {
    return kGrouped ? code * scale(row, k / group_size) : (code - zero(row)) * scale(row, 0);
  }

  // As a factor.
  Spot at_row(u32 layer, u32 row) const { return {0, row < layer_rows ? int(layer * layer_rows + row) : -1, 0}; }
  Spot at_depth(u32, u32 k) const { return {0, 0, int(k)}; }
  bool holds(Spot spot) const { return spot.y >= 0 && u32(spot.x) < u32(depth); }
};

// A run lies within one group.
template <int kCount, int kBits, bool kGrouped>
inline Pack<f32, kCount> values_at(const Packed<kBits, kGrouped>& weights, Spot spot) {
  Pack<f32, kCount> values = {};
  if (weights.holds(spot)) {
    const u32 row = spot.y, k = spot.x, codes = weights.quad(row, k / 4) >> (kCount == 4 ? 0 : k % 4 * 8);
    for (int i = 0; i < kCount; ++i) values.at[i] = weights.value(row, k, i8(codes >> 8 * i));
  }
  return values;
}
)cuda";

// A warp for each row.
inline constexpr char kPackCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const auto& w = p.weights;
  const u32 row = blockIdx.x * (kThreads / 32) + threadIdx.x / 32, lane = threadIdx.x % 32, per_word = 32 / w.bits;
  if (row >= w.rows) return;
  const i8* codes = p.codes + row * w.depth;
  for (u32 word = lane; word < w.row_words; word += 32) {
    u32 bits = 0;
    for (u32 place = 0; place < per_word && word * per_word + place < w.depth; ++place) {
      bits |= w.encoded(codes[word * per_word + place], place);
    }
    w.words(row)[word] = bits;
  }
  for (u32 group = 0; group < w.groups; ++group) {
    int sum = 0;
    const u64 first = group * w.group_size.value, last = min(first + w.group_size.value, w.depth);
    for (u64 k = first + lane; k < last; k += 32) sum += codes[k];
    for (int distance = 1; distance < 32; distance *= 2) sum += __shfl_xor_sync(kWholeWarp, sum, distance);
    if (lane != 0) continue;
    w.sum(row, group) = sum;
    w.scale(row, group) = p.scales[row * w.groups + group];
  }
  if (lane == 0) w.zero(row) = p.has_zeros ? int(p.zeros[row]) : 0;
  if (lane == 0 && row == 0) w.has_zeros() = p.has_zeros;
}
)cuda";

inline constexpr char kUnpackCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const auto& w = p.weights;
  Index line = thread_number<Index>();
  const Index k = peel(line, p.line_length);
  if (line >= p.lines) return;
  const u64 row = p.has_chosen ? i64(p.chosen[line]) : line;
  const bool real = row < w.rows;
  if (p.has_codes && k < w.depth) p.codes[line * w.depth + k] = real ? w.code(row, k) : 0;
  if (p.has_values && k < w.depth) p.values[line * w.depth + k] = real ? w.value(row, k, w.code(row, k)) : 0.0f;
  if (p.has_scales && k < w.groups) p.scales[line * w.groups + k] = real ? w.scale(row, k) : 0.0f;
  if (p.has_zeros && k == 0) p.zeros[line] = real ? w.zero(row) : 0;
}
)cuda";

// The scale and zero point of a row of x.
inline constexpr char kSampleCode[] = R"cuda(
inline u32 sample_of(const Arguments& p, u32 row) { return kPerSample ? min(row, u32(p.rows) - 1) / p.sample_rows : 0; }
inline f32 x_scale(const Arguments& p, u32 row) { return p.x_scale[sample_of(p, row) * p.x_scale_stride]; }
inline int x_zero(const Arguments& p, u32 row) {
  return p.has_x_zero ? int(p.x_zero[sample_of(p, row) * p.x_zero_stride]) : 0;
}
)cuda";

// The definition itself, for what the tiles do not cover.
inline constexpr char kIntegerCellCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Cell cell(p);
  if (cell.row >= p.rows) return;
  const Spot row = p.a.at_row(cell.layer, cell.row);
  const int zero = x_zero(p, cell.row), weight_zero = p.b.zero(cell.channel);
  const auto sum_of = [&](u32 group) {
    i64 sum = 0;
    const u32 first = group * p.b.group_size.value, last = min(u64(p.depth), first + p.b.group_size.value);
    for (u32 k = first; k < last; ++k) {
      const Spot spot = row + p.a.at_depth(cell.layer, k);
      if (p.a.holds(spot)) sum += (*p.a.address(spot) - zero) * (p.b.code(cell.channel, k) - weight_zero);
    }
    return f32(sum);
  };
  f32 product = 0;
  if (p.b.grouped) {
    for (u32 group = 0; group < p.b.groups; ++group) product += sum_of(group) * p.b.scale(cell.channel, group);
    product *= x_scale(p, cell.row);
  } else {
    product = sum_of(0) * (x_scale(p, cell.row) * p.b.scale(cell.channel, 0));
  }
  Epilogue(p, cell.channel).write(p, cell.place, {{product}});
}
)cuda";

// For a few rows of x: a warp for each result, whose threads share the runs of 16 codes, or the groups.
inline constexpr char kIntegerDotCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Cell cell(p);
  if (cell.row >= p.rows) return;
  const u8* x = p.a.address(p.a.at_row(0, cell.row));
  const int zero = x_zero(p, cell.row), weight_zero = p.b.grouped ? 0 : p.b.zero(cell.channel);
  const auto sum_of = [&](u32 first, u32 last, u32 step) {
    u32 sum = 0;
    #pragma unroll 4
    for (u32 k = first; k < last; k += step) {
      const auto quads = load<4, true>(reinterpret_cast<const u32*>(x + k));
      int products = 0, x_sum = -16 * zero;
      for (int i = 0; i < 4; ++i) {
        products = dot_codes(quads.at[i], p.b.quad(cell.channel, k / 16 * 4 + i), products);
        x_sum = dot_codes(quads.at[i], 0x01010101, x_sum);
      }
      sum += products - weight_zero * x_sum;
    }
    return sum;
  };
  f32 product = 0;
  if (p.b.grouped) {
    const u32 groups = p.b.groups, size = p.b.group_size.value;
    for (u32 first = 0; first < groups; first += kLanes) {
      const u32 group = min(first + cell.lane, groups - 1);
      const u32 last = min((group + 1) * size, u32(p.depth));
      const int sum = sum_of(group * size, last, 16) - zero * p.b.sum(cell.channel, group);
      const f32 term = f32(sum) * p.b.scale(cell.channel, group);
      for (u32 lane = 0; lane < kLanes; ++lane) {
        const f32 next = __shfl_sync(kWholeWarp, term, lane);
        if (first + lane < groups) product += next;
      }
    }
    product *= x_scale(p, cell.row);
  } else {
    const int sum = sum_of_lanes(sum_of(cell.lane * 16, p.depth, kLanes * 16)) - zero * p.b.sum(cell.channel, 0);
    product = f32(sum) * (x_scale(p, cell.row) * p.b.scale(cell.channel, 0));
  }
  if (cell.lane == 0) Epilogue(p, cell.channel).write(p, cell.place, {{product}});
}
)cuda";

// The cores multiply the codes as they are, and the zero points are taken out afterwards:
//   sum((x - zx) (w - zw)) = sum(x w) - zx sum(w) - zw (sum(x) - depth zx)
// Tiles are copied kAhead turns before they are multiplied.
inline constexpr char kIntegerTileCode[] = R"cuda(
constexpr int kTileDepth = 128, kAhead = kStages - (kWarpgroups ? 2 : 1);

inline void copy_chunk(u32 tile, u32 row, const void* source) {
  if constexpr (kAsynchronous) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :: "r"(shared_address(tile + chunk_offset(row, threadIdx.x % 8))), "l"(__cvta_generic_to_global(source))
                 : "memory");
  } else {
    chunk_at(tile, row, threadIdx.x % 8) = *static_cast<const Chunk*>(source);
  }
}

// A thread copies the same chunk of several rows of each factor.
struct Copier {
  static constexpr int kPassesOfA = kRows * 8 / kThreads, kPassesOfB = kColumns * 8 / kThreads;
  Spot rows[kPassesOfA];
  u32 zeros[kPassesOfA];

  static u32 line(int pass) { return threadIdx.x / 8 + pass * (kThreads / 8); }
  __forceinline__ Copier(const Arguments& p, const Tile& tile) {
    #pragma unroll
    for (int pass = 0; pass < kPassesOfA; ++pass) {
      rows[pass] = p.a.at_row(tile.layer, tile.row + line(pass));
      zeros[pass] = kPadded ? x_zero(p, tile.row + line(pass)) : 0;
    }
  }

  // Padding is the zero point, and what lies past the depth is 0.
  __forceinline__ void copy_x(const Arguments& p, const Tile& tile, u32 stage, u32 k) const {
    if (kRunsOfA == kAlongDepth) {
      const Spot depth = p.a.at_depth(tile.layer, k);
      #pragma unroll
      for (int pass = 0; pass < kPassesOfA; ++pass) {
        const u32 fill = k < p.depth ? zeros[pass] * 0x01010101 : 0;
        if (p.a.holds(rows[pass] + depth)) {
          copy_chunk(stage, line(pass), p.a.address(rows[pass] + depth));
        } else {
          chunk_at(stage, line(pass), threadIdx.x % 8) = {{fill, fill, fill, fill}};
        }
      }
      return;
    }
    // Byte by byte, with neighbouring threads on neighbouring words, since a short depth would idle most of them.
    #pragma unroll 1
    for (u32 word = threadIdx.x % 8; word < 32; word += 8) {
      const u32 first = k - threadIdx.x % 8 * 16 + word * 4;
      u32 quads[kPassesOfA] = {};
      #pragma unroll
      for (int byte = 0; byte < 4; ++byte) {
        if (first + byte >= p.depth) break;
        const Spot depth = p.a.at_depth(tile.layer, first + byte);
        #pragma unroll
        for (int pass = 0; pass < kPassesOfA; ++pass) {
          quads[pass] |= (p.a.holds(rows[pass] + depth) ? *p.a.address(rows[pass] + depth) : zeros[pass]) << 8 * byte;
        }
      }
      #pragma unroll
      for (int pass = 0; pass < kPassesOfA; ++pass) chunk_at(stage, line(pass), word / 4).at[word % 4] = quads[pass];
    }
  }

  // Past the last column or the depth, any codes will do: their results are dropped, or x is 0.
  __forceinline__ void copy_weights(const Arguments& p, const Tile& tile, u32 stage, u32 k) const {
    if (k >= p.depth) k = 0;
    const u32 first = tile.layer * p.layer_channels + tile.column, last = u32(p.columns.value) - 1 - tile.column;
    Chunk unpacked[kPassesOfB];
    #pragma unroll
    for (int pass = 0; pass < kPassesOfB; ++pass) {
      const u32 row = first + min(line(pass), last);
      if (p.b.bits == 8) copy_chunk(stage, line(pass), p.b.words(row) + k / 4);
      for (int i = 0; p.b.bits < 8 && i < 4; ++i) unpacked[pass].at[i] = p.b.quad(row, k / 16 * 4 + i);
    }
    #pragma unroll
    for (int pass = 0; p.b.bits < 8 && pass < kPassesOfB; ++pass) {
      chunk_at(stage, line(pass), threadIdx.x % 8) = unpacked[pass];
    }
  }

  __forceinline__ void start(const Arguments& p, const Tile& tile, u32 turn) const {
    if (turn * kTileDepth < p.depth) {
      const u32 stage = turn % kStages * kStageBytes, k = turn * kTileDepth + threadIdx.x % 8 * 16;
      copy_x(p, tile, stage, k);
      copy_weights(p, tile, stage + kRows * 128, k);
    }
    if constexpr (kAsynchronous) asm volatile("cp.async.commit_group;" ::: "memory");
  }
  static void await() {
    if constexpr (kAsynchronous) asm volatile("cp.async.wait_group %0;" :: "n"(kAhead - 1) : "memory");
    publish<1>();
  }
};

// after_step(stage, step, depth so far) follows each step.
template <class AfterStep>
__forceinline__ void multiply_all(const Arguments& p, const Tile& tile, Sums<int>& sums, AfterStep after_step) {
  const Copier copier(p, tile);
  #pragma unroll 1
  for (u32 turn = 0; turn < kAhead; ++turn) copier.start(p, tile, turn);
  u32 turn = 0;
  #pragma unroll 1
  do {
    copier.await();
    copier.start(p, tile, turn + kAhead);
    constexpr int kUnrolled = decltype(p.b)::grouped ? 1 : kStepsUnrolled;
    #pragma unroll kUnrolled
    for (int step = 0; step < kSteps; ++step) {
      multiply(sums, turn % kStages * kStageBytes, step);
      after_step(turn % kStages * kStageBytes, step, turn * kTileDepth + 32 * (step + 1));
    }
  } while (++turn * kTileDepth < p.depth);
}
)cuda";

inline constexpr char kWholeRowsCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Tile tile(p);
  const bool sums_x = p.b.has_zeros() && threadIdx.x < kRows;
  int x_sum = 0;
  Sums<int> sums;
  multiply_all(p, tile, sums, [&](u32 stage, int step, u32) {
    if (step != kSteps - 1 || !sums_x) return;
    for (int chunk = 0; chunk < 8; ++chunk) {
      const Chunk codes = chunk_at(stage, threadIdx.x, chunk);
      for (const u32 quad : codes.at) x_sum = dot_codes(quad, 0x01010101, x_sum);
    }
  });

  struct alignas(16) Row {
    f32 scale;
    u32 zero, centered_sum;
  };
  Row* const rows = reinterpret_cast<Row*>(shared + kRowsAt);
  if (threadIdx.x < kRows) {
    const u32 zero = x_zero(p, tile.row + threadIdx.x);
    rows[threadIdx.x] = {x_scale(p, tile.row + threadIdx.x), zero, x_sum - u32(p.depth) * zero};
  }
  sums.write(p, tile, 0, [&](Index channel) {
    const auto scales = load<kWidth, true>(&p.b.scale(channel, 0));
    const auto zeros = load<kWidth, true>(&p.b.zero(channel)), code_sums = load<kWidth, true>(&p.b.sum(channel, 0));
    return [=](u32 r, Pack<int, kWidth> raw) {
      const Row row = rows[r];
      Pack<f32, kWidth> product;
      for (int i = 0; i < kWidth; ++i) {
        const int sum = raw.at[i] - row.zero * code_sums.at[i] - row.centered_sum * zeros.at[i];
        product.at[i] = f32(sum) * (row.scale * scales.at[i]);
      }
      return product;
    };
  });
}
)cuda";

// Groups are whole steps long.
inline constexpr char kGroupedRowsCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Tile tile(p);
  Sums<int> sums;
  Sums<f32> totals;
  int zeros[Sums<int>::kDown][2];
  sums.each([&](int i, int j, int e) {
    if (j == 0 && e % 2 == 0) zeros[i][e / 2] = x_zero(p, tile.row + sums.row(i, e));
  });
  u32 group = 0;
  multiply_all(p, tile, sums, [&](u32, int, u32 done) {
    if (group == p.b.groups || (done < p.depth && done < (group + 1) * u32(p.b.group_size.value))) return;
    sums.each([&](int i, int j, int e) {
      const u32 column = min(tile.column + sums.column(j, e), u32(p.columns.value) - 1);
      const u32 channel = tile.layer * p.layer_channels + column;
      const int sum = sums.at[i][j][e] - zeros[i][e / 2] * p.b.sum(channel, group);
      totals.at[i][j][e] += f32(sum) * p.b.scale(channel, group);
      sums.at[i][j][e] = 0;
    });
    ++group;
  });
  totals.write(p, tile, 0, [&](Index) {
    return [&](u32 r, Pack<f32, kWidth> product) {
      for (f32& each : product.at) each *= x_scale(p, tile.row + r);
      return product;
    };
  });
}
)cuda";

}  // namespace torshq::detail::gpu
