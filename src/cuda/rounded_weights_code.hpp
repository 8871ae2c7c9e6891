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

// A block takes 16 * kTiles channels and 8 * kBlocks rows. Its warps share out the spans, and then add up in order.
inline constexpr char kRoundedWeightCode[] = R"cuda(
extern __shared__ f32 of_warp[];

__forceinline__ void run(const Arguments& p) {
  const auto& w = p.weights;
  constexpr int kBits = decltype(p.weights)::bits, kPlanes = 8 / kBits, kWarps = kThreads / 32;
  constexpr int kChannels = 16 * kTiles, kPitch = kChannels + 4;
  const u32 lane = threadIdx.x % 32, first = blockIdx.x * kChannels;
  const auto channel_of = [&](int i) { return min(first + 8 * i + lane / 4, u32(w.rows) - 1); };
  // With its sign bit flipped, a code becomes the lowest bits of a number in which they count as ones.
  constexpr u32 kSign = 1 << (kBits - 1), kBoth = 0x10001;
  u32 offsets[2 * kTiles];
  #pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const f32 offset = -(kCarrierValue + int(kSign) + (w.grouped ? 0 : w.zero(channel_of(i))));
    offsets[i] = rounded_pair(offset, offset);
  }

  f32 sums[kTiles][kBlocks][4] = {};
  #pragma unroll 1
  for (u32 span = threadIdx.x / 32; span < p.spans; span += kWarps) {
    const u32 chunk = min(4 * span + lane % 4, u32(w.row_words) / 4 - 1);
    const u32 group = w.grouped ? min(chunk * 16 * kPlanes / w.group_size, u32(w.groups) - 1) : 0;
    Chunk codes[2 * kTiles];
    u32 scales[2 * kTiles];
    #pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(codes[i].at[0]), "=r"(codes[i].at[1]), "=r"(codes[i].at[2]), "=r"(codes[i].at[3])
                   : "l"(w.words(channel_of(i)) + 4 * chunk));
    }
    #pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const f32 scale = w.scale(channel_of(i), group);
      scales[i] = rounded_pair(scale, scale);
    }
    const auto* const spread = static_cast<const Pack<u32, 2 * kPlanes>*>(p.spread) +
                               (Index(span) * gridDim.y + blockIdx.y) * (kBlocks * 128) + lane;
    #pragma unroll
    for (int word = 0; word < 4; ++word) {
      Pack<u32, 2 * kPlanes> x[kBlocks];
      #pragma unroll
      for (int block = 0; block < kBlocks; ++block) x[block] = spread[block * 128 + word * 32];
      #pragma unroll
      for (int step = 0; step < kTiles * kPlanes; ++step) {
        const int tile = step % kTiles, plane = step / kTiles;
        Chunk weights;
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int own = 2 * tile + i % 2;
          u32 raised;
          asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(raised)  // a & b ^ c
              : "r"(codes[own].at[word] >> (plane * kBits + i / 2 * 8)), "n"((2 * kSign - 1) * kBoth), "n"((kCarrier | kSign) * kBoth));
          weights.at[i] = fused_pairs(fused_pairs(raised, kOne * kBoth, offsets[own]), scales[own], 0x8000 * kBoth);
        }
        #pragma unroll
        for (int block = 0; block < kBlocks; ++block) mma(sums[tile][block], weights, x[block].at[2 * plane], x[block].at[2 * plane + 1]);
      }
    }
  }

  #pragma unroll
  for (int i = 0; i < kTiles * kBlocks * 4; ++i) {
    const int tile = i / 4 / kBlocks, block = i / 4 % kBlocks, e = i % 4;
    const u32 row = 8 * block + lane % 4 * 2 + e % 2;
    of_warp[(threadIdx.x / 32 * 8 * kBlocks + row) * kPitch + 16 * tile + e / 2 * 8 + lane / 4] = sums[tile][block][e];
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

// A thread for each run of 8 weights, which share a scale.
inline constexpr char kWidenWeightsCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const auto& w = p.weights;
  Index row = thread_number<Index>();
  const u32 run = peel(row, p.row_runs);
  if (row >= w.rows) return;
  const f32 scale = w.scale(row, w.grouped ? 8 * run / w.group_size : 0);
  const int zero = w.grouped ? 0 : w.zero(row);
  Chunk pairs;
  #pragma unroll
  for (int i = 0; i < 4; ++i) {
    const u32 codes = w.quad(row, 2 * run + i / 2) >> i % 2 * 16;
    pairs.at[i] = rounded_pair(((i8(codes) >> w.raise) - zero) * scale, ((i8(codes >> 8) >> w.raise) - zero) * scale);
  }
  static_cast<Chunk*>(p.widened)[thread_number<Index>()] = pairs;
}
)cuda";

}  // namespace torshq::detail::gpu
