// Device code for attention on the tensor cores.
//
// In each of the three kernels a warp keeps 16 rows of one side in registers, while tiles of 64 rows of the other side
// pass through shared memory. Scores are made and used in registers. Every result has one owner, so nothing is added
// atomically, and each run gives the same bits.
#pragma once

namespace torshq::detail::gpu {

// Follows the instruction, mma() or wgmma<transposed>(), and kSwizzleCode.
inline constexpr char kAttentionTileCode[] = R"cuda(
constexpr int kTile = 64, kOwnRows = kThreads / 2, kPanelBytes = kTile * 128;
constexpr int steps_in(int width) { return (width + 15) / 16; }
constexpr int panels_in(int width) { return (width + 63) / 64; }
// A stage has a tile as wide as a key, one as wide as a value, and for the gradient 16 bytes for each row.
constexpr int kSecondAt = panels_in(kKeyWidth) * kPanelBytes, kNotesAt = kSecondAt + panels_in(kValueWidth) * kPanelBytes;

// Over the four threads that share a row.
template <class Merge>
inline f32 over_row(f32 a, Merge merge) {
  a = merge(a, __shfl_xor_sync(kWholeWarp, a, 1));
  return merge(a, __shfl_xor_sync(kWholeWarp, a, 2));
}
inline f32 row_sum(f32 a) { return over_row(a, [](f32 b, f32 c) { return b + c; }); }

// A block's matrix and first row. The longest blocks start first, among as many matrices as stay in the cache.
struct Block {
  u32 layer, first;
  int group_first;  // of the 64 rows that this thread's four warps have

  Block(const Arguments& p, bool later_is_longer) {
    const u32 before = blockIdx.x / u32(p.tiles * p.layers_at_once) * p.layers_at_once;
    const u32 layers = min(u32(p.layers_at_once), u32(p.layers) - before), number = blockIdx.x - before * p.tiles;
    layer = before + number % layers;
    first = (later_is_longer ? p.tiles - 1 - number / layers : number / layers) * kOwnRows;
    group_first = first + __shfl_sync(kWholeWarp, threadIdx.x / 128, 0) * 64;
  }
  u32 row(int half) const { return first + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
  template <class Rows>
  auto* line(const Rows& rows, u32 row) const { return rows.first + rows.layers(Index(layer)) + row * Index(rows.row_stride); }
};

// A warp's 16 rows, as the instruction's first factor.
template <int kWidth>
struct Fragments {
  Chunk steps[steps_in(kWidth)];

  Fragments() = default;
  template <class Rows>
  __forceinline__ Fragments(const Block& block, const Rows& rows) {
    #pragma unroll
    for (int i = 0; i < 4 * steps_in(kWidth); ++i) {
      const u32 row = block.row(i % 2);
      const u32* const pairs = reinterpret_cast<const u32*>(block.line(rows, row));
      steps[i / 4].at[i % 4] = i / 2 * 8 < kWidth && row < rows.rows ? pairs[i / 2 * 4 + threadIdx.x % 4] : 0;
    }
  }
};

// A warp's 16 rows, as the instruction's sums.
template <int kWidth>
struct Table {
  static constexpr int kBlocks = kWarpgroups ? 8 * panels_in(kWidth) : 2 * steps_in(kWidth);
  f32 at[kBlocks][4] = {};

  // visit(value, which of the thread's two rows, column)
  template <class Visit>
  __forceinline__ void each(Visit visit) {
    #pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) visit(at[i / 4][i % 4], i % 4 / 2, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
  }
  __forceinline__ void pin_all() {
    #pragma unroll
    for (int i = 0; i < 4 * kBlocks; ++i) {
      if (kWarpgroups) pin(at[i / 4][i % 4]);
    }
  }
  __forceinline__ Fragments<kWidth> rounded() const {
    Fragments<kWidth> fragments;
    #pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      u32& pair = fragments.steps[i / 4].at[i % 4] = rounded_pair(at[i / 2][i % 2 * 2], at[i / 2][i % 2 * 2 + 1]);
      if (kWarpgroups) pin(reinterpret_cast<int&>(pair));
    }
    return fragments;
  }
  template <class T, int kAxes>
  __forceinline__ void write(const Writer& writer, const Block& block, const Matrix<T, kAxes>& rows, f32 upper, f32 lower) const {
    #pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (block.row(half) >= rows.rows) continue;
      T* const line = const_cast<T*>(block.line(rows, block.row(half))) + threadIdx.x % 4 * 2;
      #pragma unroll
      for (int j = 0; j < kWidth / 8; ++j) {
        Pack<T, 2> pair;
        const f32 factor = half == 0 ? upper : lower;
        writer(pair, {at[j][2 * half] * factor, at[j][2 * half + 1] * factor});
        store<true>(line + 8 * j, pair);
      }
    }
  }
};

// Products start in compare() and weigh(). This waits for all but the last kRunning of them.
template <int kRunning = 0, class... Tables>
__forceinline__ void finish(Tables&... tables) {
  if constexpr (kWarpgroups) asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(kRunning) : "memory");
  (tables.pin_all(), ...);
}

// scores, which are new, become `own` times the transpose of the tile.
template <int kWidth>
__forceinline__ void compare(Table<kTile>& scores, const Fragments<kWidth>& own, u32 tile) {
  if constexpr (kWarpgroups) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  #pragma unroll
  for (int step = 0; step < steps_in(kWidth); ++step) {
    const u32 panel = tile + step / 4 * kPanelBytes, lane = threadIdx.x % 32;
    if constexpr (kWarpgroups) {
      wgmma<false>(scores.at, own.steps[step], tile_descriptor(panel) + step % 4 * 2, step > 0);
    } else {
      #pragma unroll
      for (int j = 0; j < 8; j += 2) {
        const Chunk b = load_fragments(panel + chunk_offset(lane % 8 + lane / 16 * 8, step % 4 * 2 + lane / 8 % 2) + j * 1024);
        mma(scores.at[j], own.steps[step], b.at[0], b.at[1]);
        mma(scores.at[j + 1], own.steps[step], b.at[2], b.at[3]);
      }
    }
  }
  if constexpr (kWarpgroups) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// sums += weights times the tile.
template <int kWidth>
__forceinline__ void weigh(Table<kWidth>& sums, const Fragments<kTile>& weights, u32 tile) {
  if constexpr (kWarpgroups) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  #pragma unroll
  for (int step = 0; step < kTile / 16; ++step) {
    #pragma unroll
    for (int j = 0; j < Table<kWidth>::kBlocks; j += kWarpgroups ? 8 : 2) {
      const u32 rows = tile + j / 8 * kPanelBytes + step * 16 * 128, lane = threadIdx.x % 32;
      if constexpr (kWarpgroups) {
        wgmma<true>(sums.at + j, weights.steps[step], tile_descriptor(rows), true);
      } else {
        Chunk b;
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(b.at[0]), "=r"(b.at[1]), "=r"(b.at[2]), "=r"(b.at[3])
                     : "r"(shared_address(rows + chunk_offset(lane % 16, j % 8 + lane / 16))) : "memory");
        mma(sums.at[j], weights.steps[step], b.at[0], b.at[1]);
        mma(sums.at[j + 1], weights.steps[step], b.at[2], b.at[3]);
      }
    }
  }
  if constexpr (kWarpgroups) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

inline void copy_chunk(u32 offset, const void* source, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :: "r"(shared_address(offset)), "l"(__cvta_generic_to_global(source)), "r"(real ? 16 : 0) : "memory");
}

// What lies outside the matrix is 0.
template <int kWidth>
struct TileSource {
  const Half* own;  // this thread's first chunk of the first tile
  Index stride;
  u32 rows;

  template <class Rows>
  TileSource(const Block& block, const Rows& of)
      : own(block.line(of, threadIdx.x / 8) + threadIdx.x % 8 * 8), stride(of.row_stride), rows(of.rows) {}

  __forceinline__ void copy(u32 tile, u32 first) const {
    #pragma unroll
    for (int panel = 0; panel < panels_in(kWidth); ++panel) {
      #pragma unroll
      for (int further = 0; further < kTile; further += kThreads / 8) {
        copy_chunk(tile + panel * kPanelBytes + further * 128 + chunk_offset(threadIdx.x / 8, threadIdx.x % 8),
                   own + (first + further) * stride + 64 * panel,
                   first + further + threadIdx.x / 8 < rows && (kWidth % 64 == 0 || 64 * panel + threadIdx.x % 8 * 8 < kWidth));
      }
    }
  }
};

// visit(stage, first row) for the tiles of the other side's rows [begin, end), each copied kStages - 1 turns before.
template <class First, class Second, class Visit>
__forceinline__ void each_tile(const Block& block, const First& first, const Second& second, const Chunk* notes,
                               int begin, int end, Visit visit) {
  const TileSource<kKeyWidth> firsts(block, first);
  const TileSource<kValueWidth> seconds(block, second);
  const auto start = [&](u32 stage, int row) {
    if (row < end) {
      firsts.copy(stage, row);
      seconds.copy(stage + kSecondAt, row);
      if (kNoted && threadIdx.x < kTile) {
        copy_chunk(stage + kNotesAt + 16 * threadIdx.x, notes + row + threadIdx.x, row + threadIdx.x < first.rows);
      }
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };
  #pragma unroll
  for (int turn = 0; turn < kStages - 1; ++turn) start(turn * kStageBytes, begin + turn * kTile);
  u32 stage = 0, spare = (kStages - 1) * kStageBytes;
  #pragma unroll 1
  for (int row = begin; row < end; row += kTile) {
    asm volatile("cp.async.wait_group %0;" :: "n"(kStages - 2) : "memory");
    if constexpr (kWarpgroups) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    start(spare, row + (kStages - 1) * kTile);
    visit(stage, row);
    spare = stage;
    stage = stage == (kStages - 1) * kStageBytes ? 0 : stage + kStageBytes;
  }
}

// Which keys each query sees, and what the mask does to their scores.
struct Sight {
  const Arguments& p;
  int queries, keys;
  decltype(Arguments::mask.first) mask;

  Sight(const Arguments& all, const Block& block)
      : p(all), queries(all.query.rows), keys(all.key.rows), mask(block.line(all.mask, 0)) {}

  int keys_of(int query) const { return kCausal ? min(keys, query + 1 + keys - queries) : keys; }
  int first_query_of(int key) const { return kCausal ? key + queries - keys : 0; }

  f32 score(f32 product, u32 query, u32 key) const {
    if (!kMasked) return product * p.scale;
    const f32 entry = widen(mask[min(query, queries - 1) * Index(p.mask.row_stride) + min(key, keys - 1) * Index(p.mask.depth_stride)]);
    return !kBoolean ? fmaf(product, p.scale, entry) : entry != 0 ? product * p.scale : -infinity();
  }
};

// What the gradient knows of a query.
struct alignas(16) Note {
  f32 offset, overlap, peak, log_total;  // the offset joins the last two; the overlap is y times its gradient

  // A mask can make scores so large that they must be taken from the peak before anything else is.
  f32 weight(const Sight& sight, f32 product, u32 query, u32 key) const {
    return rough_exp2(kMasked ? fmaf(sight.score(product, query, key) - peak, kLog2E, -log_total)
                                : fmaf(product, sight.p.scale * kLog2E, -offset));
  }
};
)cuda";

// The weights are taken from the greatest score so far, and what has been summed is scaled down when that grows.
inline constexpr char kAttentionForwardCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Block block(p, true);
  const Sight sight(p, block);
  const Fragments<kKeyWidth> query(block, p.query);
  Table<kValueWidth> y;
  f32 peaks[2] = {-infinity(), -infinity()}, totals[2] = {};
  const auto base_of = [](f32 peak) { return peak == -infinity() ? 0.0f : peak; };
  each_tile(block, p.key, p.value, nullptr, 0, sight.keys_of(block.first + kOwnRows - 1), [&](u32 stage, int first) {
    if (first >= sight.keys_of(block.group_first + 63) || block.group_first >= sight.queries) return;
    Table<kTile> scores;
    compare(scores, query, stage);
    finish(scores);
    scores.each([&](f32& s, int half, u32 key) { s = sight.score(s, block.row(half), first + key); });
    if (first + kTile > sight.keys_of(block.group_first)) {
      scores.each([&](f32& s, int half, int key) { s = first + key < sight.keys_of(block.row(half)) ? s : -infinity(); });
    }
    f32 bases[2] = {peaks[0], peaks[1]}, shrinks[2];
    scores.each([&](f32& s, int half, u32) { bases[half] = fmaxf(bases[half], s); });
    for (int half = 0; half < 2; ++half) {
      const f32 peak = over_row(bases[half], [](f32 a, f32 b) { return fmaxf(a, b); });
      bases[half] = base_of(peak);
      shrinks[half] = rough_exp2((peaks[half] - bases[half]) * kLog2E);
      peaks[half] = peak;
      totals[half] *= shrinks[half];
    }
    scores.each([&](f32& s, int half, u32) {
      s = rough_exp2(kMasked ? (s - bases[half]) * kLog2E : fmaf(s, kLog2E, bases[half] * -kLog2E));
      totals[half] += s;
    });
    y.each([&](f32& sum, int half, u32) { sum *= shrinks[half]; });
    y.pin_all();
    weigh(y, scores.rounded(), stage + kSecondAt);
    finish(y);
  });
  for (int half = 0; half < 2; ++half) {
    const f32 total = row_sum(totals[half]);
    totals[half] = total == 0 ? 1.0f : total;
    if (!p.has_statistics || threadIdx.x % 4 != 0 || block.row(half) >= sight.queries) continue;
    store<true>(p.statistics + 2 * (Index(block.layer) * sight.queries + block.row(half)),
                Pack<f32, 2>{{base_of(peaks[half]), __log2f(totals[half])}});
  }
  y.write(Writer(p), block, p.y, 1 / totals[0], 1 / totals[1]);
}
)cuda";

// It also writes each query's Note, for the kernel after it.
inline constexpr char kAttentionQueryGradientCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Block block(p, true);
  const Sight sight(p, block);
  const Fragments<kKeyWidth> query(block, p.query);
  const Fragments<kValueWidth> y(block, p.y), by_y(block, p.by_y);
  Note notes[2] = {};
  #pragma unroll
  for (int i = 0; i < 4 * steps_in(kValueWidth); ++i) {
    const u32 a = y.steps[i / 4].at[i % 4], b = by_y.steps[i / 4].at[i % 4];
    for (int shift = 0; shift < 32; shift += 16) {
      notes[i % 2].overlap = fmaf(widen(Half{u16(a >> shift)}), widen(Half{u16(b >> shift)}), notes[i % 2].overlap);
    }
  }
  for (int half = 0; half < 2; ++half) {
    const f32 overlap = row_sum(notes[half].overlap);
    const Index place = Index(block.layer) * sight.queries + min(block.row(half), sight.queries - 1);
    const f32 peak = p.statistics[2 * place], log_total = p.statistics[2 * place + 1];
    notes[half] = {peak * kLog2E + log_total, overlap, peak, log_total};
    if (threadIdx.x % 4 == 0 && block.row(half) < sight.queries) static_cast<Note*>(p.notes)[place] = notes[half];
  }
  Table<kKeyWidth> by_query;
  each_tile(block, p.key, p.value, nullptr, 0, sight.keys_of(block.first + kOwnRows - 1), [&](u32 stage, int first) {
    if (first >= sight.keys_of(block.group_first + 63) || block.group_first >= sight.queries) return;
    Table<kTile> scores, by_weights;
    compare(scores, query, stage);
    compare(by_weights, by_y, stage + kSecondAt);
    finish<1>(scores);
    scores.each([&](f32& s, int half, u32 key) { s = notes[half].weight(sight, s, block.row(half), first + key); });
    if (first + kTile > sight.keys_of(block.group_first)) {
      scores.each([&](f32& s, int half, int key) { s = first + key < sight.keys_of(block.row(half)) ? s : 0.0f; });
    }
    scores.pin_all();
    finish(by_weights);
    int i = 0;
    scores.each([&](f32& s, int half, u32) {
      s *= by_weights.at[i / 4][i % 4] - notes[half].overlap;
      ++i;
    });
    weigh(by_query, scores.rounded(), stage);
    finish(by_query);
  });
  by_query.write(Writer(p), block, p.by_query, p.scale, p.scale);
}
)cuda";

// Here the rows are keys, and the scores are transposed.
inline constexpr char kAttentionKeyGradientCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Block block(p, false);
  const Sight sight(p, block);
  const Fragments<kKeyWidth> key(block, p.key);
  const Fragments<kValueWidth> value(block, p.value);
  Table<kKeyWidth> by_key;
  Table<kValueWidth> by_value;
  const Chunk* const all_notes = static_cast<const Chunk*>(p.notes) + Index(block.layer) * sight.queries;
  each_tile(block, p.query, p.by_y, all_notes, max(sight.first_query_of(block.first), 0), sight.queries, [&](u32 stage, int first) {
    const Note* const notes = reinterpret_cast<const Note*>(shared + stage + kNotesAt);
    Table<kTile> weights, by_scores;
    compare(weights, key, stage);
    compare(by_scores, value, stage + kSecondAt);
    finish<1>(weights);
    weights.each([&](f32& s, int half, u32 query) { s = notes[query].weight(sight, s, first + query, block.row(half)); });
    if (first < sight.first_query_of(block.group_first + 63) || first + kTile > sight.queries) {
      weights.each([&](f32& s, int half, int query) {
        s = first + query >= sight.first_query_of(block.row(half)) && first + query < sight.queries ? s : 0.0f;
      });
    }
    weigh(by_value, weights.rounded(), stage + kSecondAt);
    finish<1>(by_scores);
    int i = 0;
    by_scores.each([&](f32& s, int, u32 query) {
      s = weights.at[i / 4][i % 4] * (s - notes[query].overlap);
      ++i;
    });
    weigh(by_key, by_scores.rounded(), stage);
    finish(by_value, by_key);
  });
  by_key.write(Writer(p), block, p.by_key, p.scale, p.scale);
  by_value.write(Writer(p), block, p.by_value, 1, 1);
}
)cuda";

}  // namespace torshq::detail::gpu
