// Device code of float products.
#pragma once

namespace torshq::detail::gpu {

// Tiles travel through registers, where they are rounded and, if their runs lie along the rows, transposed. The next
// tile's loads are in flight while this one is multiplied. A slice of the grid takes p.slice_depth of the depth.
inline constexpr char kFloatTileCode[] = R"cuda(
enum Precision { kF32, kTf32, kBf16, kF16 };
constexpr int kTileDepth = 32;
using Four = Pack<f32, 4>;

inline u32 rounded(f32 a) {
  u32 bits = __float_as_uint(a);
  if constexpr (kPrecision == kTf32) asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(a));
  return bits;
}
inline u32 rounded(f32 low, f32 high) {
  u32 bits = 0;
  if constexpr (kPrecision == kBf16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  if constexpr (kPrecision == kF16) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
inline void put_four(u32 tile, u32 row, u32 quad, f32 a, f32 b, f32 c, f32 d) {
  if (kPrecision >= kBf16) {
    store<true>(chunk_at(tile, row, quad / 2).at + quad % 2 * 2, Pack<u32, 2>{{rounded(a, b), rounded(c, d)}});
  } else {
    chunk_at(tile, row, quad) = {{rounded(a), rounded(b), rounded(c), rounded(d)}};
  }
}

// A thread carries the same four depths of several rows.
template <int kLines, int kRuns>
struct Carrier {
  static constexpr int kPasses = kLines * 8 / kThreads;
  Spot rows[kPasses];
  Four held[kPasses];

  static u32 row(int pass) { return threadIdx.x / 8 + pass * (kThreads / 8); }
  template <class Factor>
  __forceinline__ Carrier(const Factor& factor, u32 layer, u32 first) {
    #pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) rows[pass] = factor.at_row(layer, first + row(pass));
  }
  template <class Factor>
  __forceinline__ void fetch(const Factor& factor, u32 layer, u32 k) {
    constexpr int kRun = kRuns == kAlongDepth ? 4 : 1;
    #pragma unroll
    for (int i = 0; i < 4; i += kRun) {
      const Spot depth = factor.at_depth(layer, k + threadIdx.x % 8 * 4 + i);
      #pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const auto run = values_at<kRun>(factor, rows[pass] + depth);
        for (int e = 0; e < kRun; ++e) held[pass].at[i + e] = run.at[e];
      }
    }
  }
  __forceinline__ void deliver(u32 tile) const {
    #pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const f32 (&v)[4] = held[pass].at;
      put_four(tile, row(pass), threadIdx.x % 8, v[0], v[1], v[2], v[3]);
    }
  }
};

// A thread carries blocks of four rows by four depths.
template <int kLines>
struct Carrier<kLines, kAlongRows> {
  static constexpr int kTeam = kLines / 4, kTeams = kThreads / kTeam, kPasses = (8 + kTeams - 1) / kTeams;
  Spot rows;
  Four held[kPasses][4];

  static u32 quad(int pass) { return threadIdx.x / kTeam + pass * kTeams; }
  template <class Factor>
  __forceinline__ Carrier(const Factor& factor, u32 layer, u32 first)
      : rows(factor.at_row(layer, first + threadIdx.x % kTeam * 4)) {}
  template <class Factor>
  __forceinline__ void fetch(const Factor& factor, u32 layer, u32 k) {
    if (kTeams > 8 && quad(0) >= 8) return;
    #pragma unroll
    for (int i = 0; i < 4 * kPasses; ++i) {
      held[i / 4][i % 4] = values_at<4>(factor, rows + factor.at_depth(layer, k + quad(i / 4) * 4 + i % 4));
    }
  }
  __forceinline__ void deliver(u32 tile) const {
    if (kTeams > 8 && quad(0) >= 8) return;
    #pragma unroll
    for (int i = 0; i < 4 * kPasses; ++i) {
      const Four (&v)[4] = held[i / 4];
      const int e = i % 4;
      put_four(tile, threadIdx.x % kTeam + e * kTeam, quad(i / 4), v[0].at[e], v[1].at[e], v[2].at[e], v[3].at[e]);
    }
  }
};

// The sums of a weight-only layer's finished pieces.
struct Pieces {
  Sums<f32> totals;
  u32 group = 0, done = 0;  // of that group's depth

  // After each step of 8, which has reached the depth k.
  template <class Weights>
  __forceinline__ void advance(const Arguments& p, const Weights& weights, const Tile& tile, Sums<f32>& sums, u32 k) {
    if constexpr (kPiece != 0) {
      done += 8;
      if (k - 8 >= p.depth || (done % kPiece != 0 && done != p.group_size && k < p.depth)) return;
      sums.each([&](int i, int j, int e) {
        const u32 column = min(tile.column + sums.column(i, j, e), u32(p.columns.value) - 1);
        totals.at[i][j][e] = fmaf(sums.at[i][j][e], weights.piece_scale(column, group), totals.at[i][j][e]);
        sums.at[i][j][e] = 0;
      });
      if (done == p.group_size) ++group, done = 0;
    }
  }
};

__forceinline__ void run(const Arguments& p) {
  const Tile tile(p);
  const u32 first = blockIdx.y * p.slice_depth, last = min(first + u32(p.slice_depth), u32(p.depth));
  Carrier<kRows, kRunsOfA> a(p.a, tile.layer, tile.row);
  Carrier<kColumns, kRunsOfB> b(p.b, tile.layer, tile.column);
  Sums<f32> sums;
  Pieces pieces;
  a.fetch(p.a, tile.layer, first);
  b.fetch(p.b, tile.layer, first);
  u32 stage = 0, k = first;
  #pragma unroll 1
  do {
    k += kTileDepth;
    a.deliver(stage);
    b.deliver(stage + kRows * 128);
    const auto fetch_next = [&] {
      if (k >= last) return;
      a.fetch(p.a, tile.layer, k);
      b.fetch(p.b, tile.layer, k);
    };
    if (!kWarpgroups) fetch_next();
    publish<0>();
    #pragma unroll kStepsUnrolled
    for (int step = 0; step < kSteps; ++step) {
      multiply(sums, stage, step);
      pieces.advance(p, p.b, tile, sums, k - kTileDepth + 8 * (step + 1));
    }
    if (kWarpgroups) fetch_next();
    stage = kStageBytes - stage;
  } while (k < last);
  if (kExact) sums.each([&](int i, int j, int e) {
    sums.at[i][j][e] = kPiece != 0 ? pieces.totals.at[i][j][e] : sums.at[i][j][e] + 0.0f;
  });
  sums.write(p, tile, blockIdx.y * p.count, [](Index) { return [](u32, Pack<f32, kWidth> sum) { return sum; }; });
}
)cuda";

// A warp takes four depths a thread, whether or not it can load them at once, so alignment changes no bits.
inline constexpr char kFloatCellCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  constexpr int kShare = kLanes > 1 ? 4 : 1, kRun = kRunsOfA == kAlongDepth && kRunsOfB == kAlongDepth ? kShare : 1;
  const Cell cell(p);
  if (cell.row >= p.rows) return;
  const Spot row = p.a.at_row(cell.layer, cell.row), column = p.b.at_row(cell.layer, cell.column);
  const u32 first = kShortDepth > 0 ? 0 : blockIdx.y * p.slice_depth;
  const u32 last = kShortDepth > 0 ? kShortDepth : min(first + u32(p.slice_depth), u32(p.depth));
  constexpr int kUnrolled = kShortDepth > 0 ? kShortDepth : 4;
  f32 sum = 0;
  #pragma unroll kUnrolled
  for (u32 k = first + cell.lane * kShare; k < last; k += kLanes * kShare) {
    for (int run = 0; run < kShare; run += kRun) {
      const auto a = values_at<kRun>(p.a, row + p.a.at_depth(cell.layer, k + run));
      const auto b = values_at<kRun>(p.b, column + p.b.at_depth(cell.layer, k + run));
      for (int i = 0; i < kRun; ++i) sum = fmaf(a.at[i], b.at[i], sum);
    }
  }
  sum = kExact ? sum + 0.0f : sum_of_lanes<kLanes>(sum);
  if (cell.lane == 0) Epilogue(p, cell.channel).write(p, blockIdx.y * p.count + cell.place, {{sum}});
}
)cuda";

// Adds up the slices of a product, kLanes threads to a result, and applies the epilogue.
inline constexpr char kFinishCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  constexpr int kTeam = kThreads / kLanes;
  const Index place = (Index(blockIdx.x) * kTeam + threadIdx.x % kTeam) * kWidth, lane = threadIdx.x / kTeam;
  Index row = place;
  const Index channel = peel(row, p.channels);
  const Index input = channel / kTaps, tap = channel % kTaps;
  const Index source = place - channel + (input / kBlock * kTaps + tap) * kBlock + input % kBlock;
  Pack<f32, kWidth> sum;
  for (f32& each : sum.at) each = -0.0f;
  const auto add = [&](const Pack<f32, kWidth>& term) {
    for (int i = 0; i < kWidth; ++i) sum.at[i] += term.at[i];
  };
  if (place < p.count) {
    #pragma unroll 8
    for (Index slice = lane; slice < p.slices; slice += kLanes) {
      add(load<kWidth, true>(p.partials + slice * p.count + source));
    }
  }
  if (kLanes > 1) {
    __shared__ Pack<f32, kWidth> of_thread[kThreads];
    of_thread[threadIdx.x] = sum;
    __syncthreads();
    for (int other = 1; lane == 0 && other < kLanes; ++other) add(of_thread[threadIdx.x + other * kTeam]);
  }
  if (lane == 0 && place < p.count) Epilogue(p, channel).write(p, place, sum);
}
)cuda";

}  // namespace torshq::detail::gpu
