// Device code for a ring of stages in shared memory, which the copy engine fills while warpgroups multiply.
#pragma once

namespace torshq::detail::gpu {

// Follows kSwizzleCode. It needs kStages, and kBarriersAt, where it takes 16 bytes for each stage.
inline constexpr char kRingCode[] = R"cuda(
// Its phases end each time that a number of arrivals, and all the bytes that they announced, have come.
struct Barrier {
  u32 address;

  explicit Barrier(u32 number) : address(shared_address(kBarriersAt + 8 * number)) {}
  void start(u32 arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address), "r"(arrivals) : "memory");
  }
  void announce(u32 bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address), "r"(bytes) : "memory");
  }
  // Once for the warp.
  void arrive() const {
    asm volatile("{ .reg .pred first; setp.eq.u32 first, %1, 0; @first mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                 :: "r"(address), "r"(threadIdx.x % 32) : "memory");
  }
  // For the present phase or the one before it, which counts as ended at the start.
  void await(u32 phase) const {
    asm volatile("{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }"
                 :: "r"(address), "r"(phase & 1) : "memory");
  }
};

// One use of a stage.
struct Turn {
  u32 stage, lap;

  explicit Turn(u32 number) : stage(number % kStages), lap(number / kStages) {}
  void await_filled() const { Barrier(stage).await(lap); }
  void release() const { Barrier(kStages + stage).arrive(); }
  // For the thread that fills it. Gives the barrier that its copies are to name.
  u32 claim(u32 bytes) const {
    Barrier(kStages + stage).await(lap - 1);
    Barrier(stage).announce(bytes);
    return Barrier(stage).address;
  }
};

// So many warps read each turn.
inline void start_ring(u32 readers) {
  if (threadIdx.x < 2 * kStages) Barrier(threadIdx.x).start(threadIdx.x < kStages ? 1 : readers);
  publish<0>();
}
)cuda";

// Follows kRingCode, for an 8-bit layer with many tiles.
// A block stays on its multiprocessor and takes one tile after another. Two teams of eight warps take them in turns, so
// that one multiplies while the other writes, and one more thread starts the copies.
inline constexpr char kIntegerStreamCode[] = R"cuda(
inline void copy_tile(u32 offset, const TensorMap& map, u32 row, u32 k, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :: "r"(shared_address(offset)), "l"(&map), "r"(k), "r"(row), "r"(barrier) : "memory");
}

// The address and the length are multiples of 16.
inline void prefetch_bytes(const void* first, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(__cvta_generic_to_global(first)), "r"(bytes));
}

__forceinline__ void feed(const Arguments& p) {
  u32 number = 0;
  for (u32 place = blockIdx.x; place < p.tiles; place += gridDim.x) {
    const Tile tile(p, place);
    for (u32 k = 0; k < p.depth; k += 128) {
      const Turn turn(number++);
      const u32 barrier = turn.claim(kStageBytes);
      copy_tile(turn.stage * kStageBytes, p.x_tiles, tile.row, k, barrier);
      copy_tile(turn.stage * kStageBytes + kRows * 128, p.code_tiles, tile.column, k, barrier);
    }
  }
}

// sum(x - zero) of the warp's rows, each in its own lane. Only weights with zero points need it.
inline int centered_sum(const Arguments& p, u32 first_row) {
  const u32 lane = threadIdx.x % 32;
  int own = 0;
  #pragma unroll 1
  for (u32 r = 0; r < 16; ++r) {
    const u32* const quads = reinterpret_cast<const u32*>(p.a.address(p.a.at_row(0, min(first_row + r, u32(p.rows) - 1))));
    int sum = 0;
    for (u32 quad = lane; quad < p.depth / 4; quad += 32) sum = dot_codes(quads[quad], kOnes, sum);
    sum = sum_of_lanes<32>(sum);
    if (lane == r) own = sum - u32(p.depth) * x_zero(p, first_row + r);
  }
  return own;
}

__forceinline__ void work(const Arguments& p) {
  const u32 lane = threadIdx.x % 32, warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), team = warp / 8;
  const u32 turns = (u32(p.depth) + 127) / 128, last_row = p.rows - 1;
  const bool has_zeros = p.b.has_zeros();
  for (u32 round = team; blockIdx.x + round * gridDim.x < p.tiles; round += 2) {
    const Tile tile(p, blockIdx.x + round * gridDim.x);
    const u32 first_row = tile.row + warp % 8 * 16, channel = min(tile.column + 4 * lane, u32(p.columns.value) - 4);
    if (p.has_residual && lane < 16 && first_row + lane <= last_row) {
      prefetch_bytes(p.residual + p.row_place(Index(first_row + lane)) + tile.column, 4 * min(u32(p.columns.value) - tile.column, u32(kColumns)));
    }
    const int own_sum = has_zeros ? centered_sum(p, first_row) : 0;

    Sums<int> sums;
    sums.pin_all();
    // A barrier tells only two phases apart, so a team waits until the other has seen its last turn.
    Barrier(2 * kStages + team).await((round + 1) / 2 - 1);
    #pragma unroll 1
    for (u32 number = round * turns; number < (round + 1) * turns; ++number) {
      const Turn turn(number);
      const u32 stage = turn.stage * kStageBytes;
      const u64 x = tile_descriptor(stage + warp / 4 % 2 * 64 * 128), codes = tile_descriptor(stage + kRows * 128);
      turn.await_filled();
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
      #pragma unroll
      for (int step = 0; step < 4; ++step) wgmma(sums.at[0], x + 2 * step, codes + 2 * step);
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (number > round * turns) Turn(number - 1).release();
    }
    Barrier(2 * kStages + 1 - team).arrive();
    const auto groups = load<4, true>(&p.b.group(channel, 0));
    const f32 own_scale = x_scale(p, first_row + lane % 16);
    const int own_zero = x_zero(p, first_row + lane % 16);
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    sums.pin_all();
    Turn((round + 1) * turns - 1).release();
    const Epilogue epilogue(p, channel);

    // Eight rows at a time pass through the warp's own table, so that a thread writes four neighbouring channels.
    int* const table = reinterpret_cast<int*>(shared + kStages * kStageBytes) + warp * 8 * kColumns;
    #pragma unroll
    for (int half = 0; half < 2; ++half) {
      __syncwarp();
      #pragma unroll
      for (int j = 0; j < kColumns / 8; ++j) {
        store<true>(table + lane / 4 * kColumns + (j ^ lane / 4 % 4) * 8 + lane % 4 * 2,
                    Pack<int, 2>{{sums.at[0][j][2 * half], sums.at[0][j][2 * half + 1]}});
      }
      __syncwarp();
      #pragma unroll 1
      for (u32 first = 8 * half; first < 8 * half + 8; first += 4) {
        Index places[4];
        Pack<f32, 4> products[4], residuals[4];
        Pack<int, 4> raw[4];
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
          places[i] = p.row_place(Index(min(first_row + first + i, last_row))) + channel;
          residuals[i] = Epilogue::residual_at(p, places[i]);
          raw[i] = load<4, true>(table + (first % 8 + i) * kColumns + (lane ^ 2 * i) * 4);
        }
        if (has_zeros) {
          const auto zeros = load<4, true>(&p.b.zero(channel));
          #pragma unroll
          for (int i = 0; i < 4; ++i) {
            const int sum = __shfl_sync(kWholeWarp, own_sum, first + i);
            for (int c = 0; c < 4; ++c) raw[i].at[c] -= sum * zeros.at[c];
          }
        }
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
          const f32 scale = kPerSample ? __shfl_sync(kWholeWarp, own_scale, first + i) : own_scale;
          const int zero = kPerSample ? __shfl_sync(kWholeWarp, own_zero, first + i) : own_zero;
          for (int c = 0; c < 4; ++c) products[i].at[c] = f32(raw[i].at[c] - zero * groups.at[c].sum) * (scale * groups.at[c].scale);
        }
        if (channel == tile.column + 4 * lane) epilogue.write_rows(p, places, products, residuals, last_row + 1 - min(first_row + first, last_row + 1));
      }
    }
  }
}

__forceinline__ void run(const Arguments& p) {
  if (threadIdx.x < 2) Barrier(2 * kStages + threadIdx.x).start(8);
  start_ring(8);
  if (threadIdx.x >= 512) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 32;");
    if (threadIdx.x == 512) feed(p);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 112;");
    work(p);
  }
}
)cuda";

}  // namespace torshq::detail::gpu
