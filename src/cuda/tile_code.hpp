// Device code that multiplies tiles in shared memory.
//
// A tile's row is 128 bytes of depth, in eight swizzled chunks, and a step multiplies 32 bytes of each. Counted in
// bytes, the tensor cores want the same fragments for every type, and the plain cores keep their sums in the same
// places, so one layout and one way out serve them all.
#pragma once

namespace torshq::detail::gpu {

inline constexpr char kSwizzleCode[] = R"cuda(
extern __shared__ __align__(1024) u8 shared[];
using Chunk = Pack<u32, 4>;

// Eight consecutive rows hold a chunk in different banks.
inline u32 chunk_offset(u32 row, u32 chunk) { return row * 128 + (chunk ^ row % 8) * 16; }
inline Chunk& chunk_at(u32 tile, u32 row, u32 chunk) {
  return *reinterpret_cast<Chunk*>(shared + tile + chunk_offset(row, chunk));
}
inline u32 shared_address(u32 offset) { return u32(__cvta_generic_to_shared(shared)) + offset; }

inline Chunk load_fragments(u32 offset) {
  Chunk f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(f.at[0]), "=r"(f.at[1]), "=r"(f.at[2]), "=r"(f.at[3]) : "r"(shared_address(offset)) : "memory");
  return f;
}

// Rows of 128 swizzled bytes, in blocks of eight that lie 1024 bytes apart.
inline u64 tile_descriptor(u32 offset) {
  return shared_address(offset) >> 4 & 0x3FFF | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

// Lets the block multiply what its threads have stored, once at most kUnfinished earlier tiles are being multiplied.
template <int kUnfinished>
inline void publish() {
  if constexpr (kWarpgroups) {
    asm volatile("wgmma.wait_group.sync.aligned %0; fence.proxy.async.shared::cta;" :: "n"(kUnfinished) : "memory");
  }
  __syncthreads();
}
// Keeps the compiler from reading a sum before this point.
inline void pin(f32& sum) { asm volatile("" : "+f"(sum) :: "memory"); }
inline void pin(int& sum) { asm volatile("" : "+r"(sum) :: "memory"); }
)cuda";

// Follows kSwizzleCode.
inline constexpr char kTileCode[] = R"cuda(
constexpr int kStageBytes = (kRows + kColumns) * 128;

// A factor whose runs lie along its rows is dealt into the tile, its rows 4a + e at a + e * kLines / 4, so that
// neighbouring threads store to neighbouring lines.
template <int kLines, int kRuns>
inline u32 row_in_line(u32 line) { return kRuns == kAlongRows ? line % (kLines / 4) * 4 + line / (kLines / 4) : line; }

struct Tile {
  u32 layer, row, column;
  explicit Tile(const Arguments& p, u32 number = blockIdx.x) : layer(number) {
    column = peel(layer, p.column_tiles) * kColumns;
    row = peel(layer, p.row_tiles) * kRows;
  }

  // Asks for the tile's residuals, so that they are in the cache by the time that its sums are.
  void prefetch(const Arguments& p) const {
    constexpr u32 kLines = kColumns / 32;
    for (u32 line = threadIdx.x; p.has_residual && line < kRows * kLines; line += kThreads) {
      const u32 r = row + line / kLines, c = column + line % kLines * 32;
      if (r >= p.rows || c >= p.columns.value) continue;
      asm volatile("prefetch.global.L2 [%0];" :: "l"(p.residual + layer * p.layer_pitch + p.row_place(Index(r)) + c));
    }
  }
};

// A thread's share of the tile's results: four in each 16 x 8 block of its warp's part. With kSwapped, the
// columns run down the blocks and the rows across.
template <class T>
struct Sums {
  static constexpr int kDown = (kSwapped ? kWarpColumns : kWarpRows) / 16;
  static constexpr int kAcross = (kSwapped ? kWarpRows : kWarpColumns) / 8, kPitch = kColumns + (kSwapped ? 4 : 8);
  T at[kDown][kAcross][4] = {};

  static u32 warp_row() { return threadIdx.x / 32 / (kColumns / kWarpColumns) * kWarpRows; }
  static u32 warp_column() { return threadIdx.x / 32 % (kColumns / kWarpColumns) * kWarpColumns; }
  static u32 down(int i, int e) { return i * 16 + e / 2 * 8 + threadIdx.x % 32 / 4; }
  static u32 across(int j, int e) { return j * 8 + threadIdx.x % 4 * 2 + e % 2; }
  static u32 row(int i, int j, int e) { return warp_row() + (kSwapped ? across(j, e) : down(i, e)); }
  static u32 column(int i, int j, int e) { return warp_column() + (kSwapped ? down(i, e) : across(j, e)); }

  template <class Visit>
  __forceinline__ static void each(Visit visit) {
    #pragma unroll
    for (int i = 0; i < kDown; ++i) {
      #pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        #pragma unroll
        for (int e = 0; e < 4; ++e) visit(i, j, e);
      }
    }
  }
  __forceinline__ void pin_all() { each([&](int i, int j, int e) { pin(at[i][j][e]); }); }

  // Through shared memory, so that a thread writes neighbouring channels and loads their parameters once.
  // prepare(channel) gives the function (row in the tile, sums) -> products.
  template <class Prepare>
  __forceinline__ void write(const Arguments& p, const Tile& tile, Index origin, Prepare prepare) {
    T* const table = reinterpret_cast<T*>(shared);
    publish<0>();
    pin_all();
    each([&](int i, int j, int e) {
      T* const cell = table + row_in_line<kRows, kRunsOfA>(row(i, j, e)) * kPitch +
                      row_in_line<kColumns, kRunsOfB>(column(i, j, e));
      if (kSwapped || kRunsOfB == kAlongRows) {
        *cell = at[i][j][e];
      } else if (e % 2 == 0) {
        store<true>(cell, Pack<T, 2>{{at[i][j][e], at[i][j][e + 1]}});
      }
    });
    __syncthreads();
    constexpr u32 kTeam = kColumns / kWidth;
    const u32 own = threadIdx.x % kTeam * kWidth, rows = min(u32(p.rows) - tile.row, u32(kRows));
    if (tile.column + own >= p.columns.value) return;
    const Index channel = tile.layer * p.layer_channels + tile.column + own;
    const Epilogue epilogue(p, channel);
    const auto product = prepare(channel);
    origin += tile.layer * p.layer_pitch + tile.column + own;
    // Several rows are loaded before any is stored, or each would wait for memory in turn.
    constexpr u32 kStep = kThreads / kTeam, kAtOnce = kRows / kStep < 4 ? 1 : 4;
    #pragma unroll 1
    for (u32 first = threadIdx.x / kTeam; first < rows; first += kAtOnce * kStep) {
      Index places[kAtOnce];
      Pack<f32, kWidth> products[kAtOnce], residuals[kAtOnce];
      #pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const u32 r = min(first + i * kStep, rows - 1);
        places[i] = origin + p.row_place(Index(tile.row + r));
        residuals[i] = Epilogue::residual_at(p, places[i]);
        products[i] = product(r, load<kWidth, true>(table + r * kPitch + own));
      }
      epilogue.write_rows(p, places, products, residuals, (rows - first + kStep - 1) / kStep);
    }
  }
};
)cuda";

inline constexpr char kPlainCoreCode[] = R"cuda(
constexpr int kStepsUnrolled = 1;

template <class T>
__forceinline__ void multiply(Sums<T>& sums, u32 stage, int step) {
  #pragma unroll
  for (int half = 0; half < 2; ++half) {
    sums.each([&](int i, int j, int e) {
      const Chunk a = chunk_at(stage, sums.row(i, j, e), 2 * step + half);
      const Chunk b = chunk_at(stage + kRows * 128, sums.column(i, j, e), 2 * step + half);
      T& sum = sums.at[i][j][e];
      for (int word = 0; word < 4; ++word) sum = fmaf(__uint_as_float(a.at[word]), __uint_as_float(b.at[word]), sum);
    });
  }
}
)cuda";

// Follows mma(), the instruction for one type.
inline constexpr char kWarpCoreCode[] = R"cuda(
constexpr int kStepsUnrolled = 4;

template <class T>
__forceinline__ void multiply(Sums<T>& sums, u32 stage, int step) {
  const u32 lane = threadIdx.x % 32;
  Chunk a[Sums<T>::kDown];
  #pragma unroll
  for (int i = 0; i < Sums<T>::kDown; ++i) {
    a[i] = load_fragments(stage + chunk_offset(sums.warp_row() + i * 16 + lane % 16, 2 * step + lane / 16));
  }
  #pragma unroll
  for (int j = 0; j < Sums<T>::kAcross; j += 2) {
    const u32 column = sums.warp_column() + j * 8 + lane % 8 + lane / 16 * 8;
    const Chunk b = load_fragments(stage + kRows * 128 + chunk_offset(column, 2 * step + lane / 8 % 2));
    #pragma unroll
    for (int i = 0; i < Sums<T>::kDown; ++i) {
      mma(sums.at[i][j], a[i], b.at[0], b.at[1]);
      mma(sums.at[i][j + 1], a[i], b.at[2], b.at[3]);
    }
  }
}
)cuda";

// Follows wgmma(). Four warps multiply 64 rows by all the columns, straight from shared memory, and do not wait.
inline constexpr char kWarpgroupCoreCode[] = R"cuda(
constexpr int kStepsUnrolled = 4;

template <class T>
__forceinline__ void multiply(Sums<T>& sums, u32 stage, int step) {
  if (step == 0) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  wgmma(sums.at[0], tile_descriptor(stage + threadIdx.x / 128 * 64 * 128) + 2 * step,
        tile_descriptor(stage + kRows * 128) + 2 * step);
  if (step == kSteps - 1) asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
)cuda";

}  // namespace torshq::detail::gpu
