// Device code for weight-only layers whose weights may be rounded to 16 bits.
//
// A span is four chunks of 16 bytes of each row of codes, one for each of a row's four threads in the instruction. The
// order of the depth within it is whatever a shift and a mask give, and x is laid out to match.
#pragma once

namespace torshq::detail::gpu {

// x becomes [span, block of 8 rows, word of a chunk, thread], with zeros outside it.
inline constexpr char kSpreadRowsCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  u32 span = thread_number<u32>() / 128;
  const u32 row = peel(span, p.row_blocks) * 8 + threadIdx.x % 32 / 4, word = threadIdx.x / 32 % 4;
  Pack<u32, 2 * kPlanes> pairs;
  #pragma unroll
  for (int plane = 0; plane < kPlanes; ++plane) {
    const u32 k = ((span * 4 + threadIdx.x % 4) * kPlanes + plane) * 16 + 4 * word;
    const Pack<f32, 4> x = values_at<4>(p.x, p.x.at_row(0, row) + p.x.at_depth(0, k));
    for (int odd = 0; odd < 2; ++odd) pairs.at[2 * plane + odd] = rounded_pair(x.at[odd], x.at[odd + 2]);
  }
  static_cast<decltype(pairs)*>(p.spread)[thread_number<Index>()] = pairs;
}
)cuda";

// A thread's chunk of a span of one channel. Follows half_instructions().
inline constexpr char kSpanWeightsCode[] = R"cuda(
template <class Weights>
struct SpanWeights {
  // With its sign bit flipped, a code becomes the lowest bits of a number in which they count as ones.
  static constexpr u32 kSign = 1 << (Weights::bits - 1), kBoth = 0x10001;
  Chunk codes;
  f32 scale;

  static f32 offset_of(const Weights& w, u32 channel) { return -(kCarrierValue + int(kSign) + (w.grouped ? 0 : w.zero(channel))); }
  __forceinline__ void read(const Weights& w, u32 channel, u32 span) {
    const u32 chunk = min(4 * span + threadIdx.x % 4, u32(w.row_words) / 4 - 1);
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(codes.at[0]), "=r"(codes.at[1]), "=r"(codes.at[2]), "=r"(codes.at[3]) : "l"(w.words(channel) + 4 * chunk));
    scale = w.scale(channel, w.grouped ? min(chunk * 16 * w.planes / w.group_size, u32(w.groups) - 1) : 0);
  }
  // The instruction's first factor, from two channels that lie 8 apart: the codes, each less its channel's offset.
  __forceinline__ static Chunk raised(const SpanWeights* own, int word, int plane) {
    Chunk pairs;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(pairs.at[i])  // a & b ^ c
          : "r"(own[i % 2].codes.at[word] >> (plane * Weights::bits + i / 2 * 8)), "n"((2 * kSign - 1) * kBoth), "n"((kCarrier | kSign) * kBoth));
    }
    return pairs;
  }
  // The same of the weights.
  __forceinline__ static Chunk scaled(const SpanWeights* own, const f32* offsets, int word, int plane) {
    const auto twice = [](f32 value) { return rounded_pair(value, value); };
    Chunk pairs = raised(own, word, plane);
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs.at[i] = fused_pairs(fused_pairs(pairs.at[i], kOne * kBoth, twice(offsets[i % 2])), twice(own[i % 2].scale), 0x8000 * kBoth);
    }
    return pairs;
  }
};
)cuda";

// A block takes 16 * kTiles channels and 8 * kBlocks rows. Its warps share out the spans, and then add up in order.
// With kScalesSums a span has one scale, so its sums are scaled, and not each weight.
inline constexpr char kRoundedWeightCode[] = R"cuda(
extern __shared__ f32 of_warp[];

__forceinline__ void run(const Arguments& p) {
  const auto& w = p.weights;
  using Own = SpanWeights<decltype(p.weights)>;
  constexpr int kPlanes = decltype(p.weights)::planes, kWarps = kThreads / 32, kChannels = 16 * kTiles, kPitch = kChannels + 4;
  const u32 lane = threadIdx.x % 32, first = blockIdx.x * kChannels;
  const auto channel_of = [&](int i) { return min(first + 8 * i + lane / 4, u32(w.rows) - 1); };
  f32 offsets[2 * kTiles];
  #pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) offsets[i] = Own::offset_of(w, channel_of(i));

  // visit(tile, block, element, the warp's total)
  const auto each_total = [&](auto visit) {
    f32* const own = of_warp + (threadIdx.x / 32 * 8 * kBlocks + lane % 4 * 2) * kPitch + lane / 4;
    #pragma unroll
    for (int i = 0; i < kTiles * kBlocks * 4; ++i) {
      const int tile = i / 4 / kBlocks, block = i / 4 % kBlocks, e = i % 4;
      visit(tile, block, e, own[(8 * block + e % 2) * kPitch + 16 * tile + e / 2 * 8]);
    }
  };
  each_total([](int, int, int, f32& total) { total = 0; });

  #pragma unroll 1
  for (u32 span = threadIdx.x / 32; span < p.spans; span += kWarps) {
    Own own[2 * kTiles];
    #pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) own[i].read(w, channel_of(i), span);
    if (span + kWarps >= p.spans) admit_next();
    const auto* const spread = static_cast<const Pack<u32, 2 * kPlanes>*>(p.spread) +
                               (Index(span) * gridDim.y + blockIdx.y) * (kBlocks * 128) + lane;
    f32 sums[kTiles][kBlocks][4] = {}, x_sums[kBlocks][4] = {};
    #pragma unroll
    for (int word = 0; word < 4; ++word) {
      Pack<u32, 2 * kPlanes> x[kBlocks];
      #pragma unroll
      for (int block = 0; block < kBlocks; ++block) x[block] = spread[block * 128 + word * 32];
      #pragma unroll
      for (int step = 0; step < kTiles * kPlanes; ++step) {
        const int tile = step % kTiles, plane = step / kTiles;
        const auto add = [&](f32 (&to)[kBlocks][4], const Chunk& factor) {
          #pragma unroll
          for (int block = 0; block < kBlocks; ++block) mma(to[block], factor, x[block].at[2 * plane], x[block].at[2 * plane + 1]);
        };
        constexpr u32 kOnePair = kOne * Own::kBoth;
        if (kScalesSums && tile == 0) add(x_sums, {{kOnePair, kOnePair, kOnePair, kOnePair}});
        add(sums[tile], kScalesSums ? Own::raised(own + 2 * tile, word, plane) : Own::scaled(own + 2 * tile, offsets + 2 * tile, word, plane));
      }
    }
    each_total([&](int tile, int block, int e, f32& total) {
      const int i = 2 * tile + e / 2;
      const f32 sum = sums[tile][block][e];
      total = kScalesSums ? fmaf(fmaf(offsets[i], x_sums[block][e % 2], sum), own[i].scale, total) : total + sum;
    });
  }

  __syncthreads();
  for (u32 cell = threadIdx.x; cell < 8 * kBlocks * kChannels; cell += kThreads) {
    const u32 row = blockIdx.y * 8 * kBlocks + cell / kChannels, channel = first + cell % kChannels;
    if (row >= p.rows || channel >= w.rows) continue;
    f32 sum = 0;
    #pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += of_warp[(warp * 8 * kBlocks + cell / kChannels) * kPitch + cell % kChannels];
    Epilogue(p, channel).write(p, row * Index(w.rows) + channel, {{sum}});
  }
}
)cuda";

// For warpgroups, x becomes swizzled tiles [tile of rows, span, plane], in which each word of a chunk is a step.
inline constexpr char kSpreadTilesCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  Index row = thread_number<Index>() / 4;
  const u32 word = threadIdx.x % 4, turn = peel(row, p.turns), line = row % kRows;
  Chunk pairs[2];
  #pragma unroll
  for (int chunk = 0; chunk < 4; ++chunk) {
    const u32 k = ((turn / kPlanes * 4 + chunk) * kPlanes + turn % kPlanes) * 16 + 4 * word;
    const Pack<f32, 4> x = values_at<4>(p.x, p.x.at_row(0, row) + p.x.at_depth(0, k));
    for (int odd = 0; odd < 2; ++odd) pairs[odd].at[chunk] = rounded_pair(x.at[odd], x.at[odd + 2]);
  }
  Chunk* const chunks = static_cast<Chunk*>(p.spread) + ((row / kRows * p.turns.value + turn) * kRows + line) * 8;
  for (int odd = 0; odd < 2; ++odd) chunks[(2 * word + odd) ^ line % 8] = pairs[odd];
}
)cuda";

// Two warpgroups take 64 channels each, so one widens its codes in registers while the other multiplies.
inline constexpr char kRoundedTileCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const auto& w = p.b;
  using Own = SpanWeights<decltype(p.b)>;
  constexpr int kPlanes = decltype(p.b)::planes, kTurnBytes = kRows * 128, kAhead = kStages - 2;
  const Tile tile(p);
  const u32 turns = p.spans * kPlanes;
  const u8* const x = static_cast<const u8*>(p.spread) + u64(tile.row) * turns * 128;
  const auto fill = [&](u32 number) {
    if (threadIdx.x == 0 && number < turns) {
      const Turn turn(number);
      asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                   :: "r"(shared_address(turn.stage * kTurnBytes)), "l"(x + u64(number) * kTurnBytes), "n"(kTurnBytes),
                      "r"(turn.claim(kTurnBytes)) : "memory");
    }
    __syncwarp();
  };
  start_ring(kThreads / 32);
  for (u32 number = 0; number < kAhead; ++number) fill(number);

  Sums<f32> sums;
  u32 channels[2];
  f32 offsets[2];
  Own next[2];
  for (int i = 0; i < 2; ++i) {
    channels[i] = min(tile.column + sums.column(0, 0, 2 * i), u32(w.rows) - 1);
    offsets[i] = Own::offset_of(w, channels[i]);
    next[i].read(w, channels[i], 0);
  }
  tile.prefetch(p);
  #pragma unroll 1
  for (u32 span = 0; span < p.spans; ++span) {
    const Own own[2] = {next[0], next[1]};
    for (int i = 0; i < 2; ++i) next[i].read(w, channels[i], span + 1);
    #pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) {
      Chunk steps[4];
      #pragma unroll
      for (int word = 0; word < 4; ++word) {
        steps[word] = Own::scaled(own, offsets, word, plane);
        for (u32& pair : steps[word].at) pin(reinterpret_cast<int&>(pair));
      }
      const Turn turn(span * kPlanes + plane);
      turn.await_filled();
      sums.pin_all();
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
      #pragma unroll
      for (int word = 0; word < 4; ++word) wgmma(sums.at[0], steps[word], tile_descriptor(turn.stage * kTurnBytes) + 2 * word);
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      fill(span * kPlanes + plane + kAhead);
      asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
      sums.pin_all();
      turn.release();
    }
  }
  sums.write(p, tile, 0, [](Index) { return [](u32, Pack<f32, kWidth> product) { return product; }; });
}
)cuda";

// A thread for each run of 8 weights, which share a scale.
inline constexpr char kWidenWeightsCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const auto& w = p.weights;
  Index row = thread_number<Index>();
  const u32 run = peel(row, p.row_runs);
  if (row >= w.rows) return;
  const auto value_at = [&](int i) { return w.value(row, 8 * run, w.code(row, 8 * run + i)); };
  Chunk pairs;
  #pragma unroll
  for (int i = 0; i < 4; ++i) pairs.at[i] = rounded_pair(value_at(2 * i), value_at(2 * i + 1));
  static_cast<Chunk*>(p.widened)[thread_number<Index>()] = pairs;
}
)cuda";

}  // namespace torshq::detail::gpu
