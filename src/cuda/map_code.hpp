// Device code for pointwise programs and reductions.
#pragma once

namespace torshq::detail::gpu {

inline constexpr char kOpcodeCode[] = R"cuda(
inline f32 add(f32 a, f32 b) { return a + b; }
inline f32 sub(f32 a, f32 b) { return a - b; }
inline f32 mul(f32 a, f32 b) { return a * b; }
inline f32 neg(f32 a) { return -a; }
inline f32 magnitude(f32 a) { return fabsf(a); }
inline f32 divide(f32 a, f32 b) { return a / b; }
inline f32 modulo(f32 a, f32 b) { return fmodf(a, b); }
inline i64 add(i64 a, i64 b) { return u64(a) + u64(b); }
inline i64 sub(i64 a, i64 b) { return u64(a) - u64(b); }
inline i64 mul(i64 a, i64 b) { return u64(a) * u64(b); }
inline i64 neg(i64 a) { return 0 - u64(a); }
inline i64 magnitude(i64 a) { return a < 0 ? neg(a) : a; }
inline i64 divide(i64 a, i64 b) { return b == 0 ? 0 : b == -1 ? neg(a) : a / b; }
inline i64 modulo(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }
template <class T> inline T sign(T a) { return a > 0 ? 1 : a < 0 ? -1 : 0; }

inline i64 truncated(f32 a) { return a != a ? 0 : __float2ll_rz(a); }
inline i64 truncated(i64 a) { return a; }
template <class Half>
inline f32 rounded_to(f32 a) {
  Half half;
  narrow(half, a);
  return widen(half);
}

inline f32 ceil_pow2(f32 a) {
  return __uint_as_float((__float_as_uint(fminf(fmaxf(a, 0x1p-126f), 0x1p127f)) + 0x7FFFFF) & 0x7F800000);
}
inline f32 fake_quantize(f32 a, f32 scale, f32 zero, f32 lo, f32 hi) {
  return (clip(unclamped_code(a, scale, zero), lo, hi) - zero) * scale;
}
inline bool in_code_range(f32 a, f32 scale, f32 zero, f32 lo, f32 hi) {
  const f32 code = unclamped_code(a, scale, zero);
  return lo <= code && code <= hi;
}

// random_uniform of base/random.hpp.
inline f32 uniform(u64 key, u64 position) {
  constexpr u32 kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const u32 keys[] = {u32(key), u32(key >> 32), 0x1BD11BDAu ^ u32(key) ^ u32(key >> 32)};
  u32 a = u32(position) + keys[0], b = u32(position >> 32) + keys[1];
  #pragma unroll
  for (u32 round = 0; round < 13; ++round) {
    a += b;
    b = __funnelshift_l(b, b, kRotations[round % 8]) ^ a;
    if (round % 4 == 3) {
      a += keys[(round / 4 + 1) % 3];
      b += keys[(round / 4 + 2) % 3] + round / 4 + 1;
    }
  }
  return f32(a >> 8) * 0x1p-24f;
}

// The ways of reading kWidth positions of an input that is not made of aligned runs.
template <class T>
inline Pack<T, kWidth> repeated(T value) {
  Pack<T, kWidth> pack;
  for (int i = 0; i < kWidth; ++i) pack.at[i] = value;
  return pack;
}
template <class T, class Offsets>
inline Pack<T, kWidth> gathered(const T* first, const Offsets& walk, Index position) {
  Pack<T, kWidth> pack;
  for (int i = 0; i < kWidth; ++i) pack.at[i] = first[walk(Index(position + i))];
  return pack;
}
)cuda";

// Follows Inputs, read() and evaluate(). Loads are issued together, before anything is stored.
inline constexpr char kPointwiseCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  constexpr Index kStep = kThreads * kWidth;
  const Index first = Index(blockIdx.x) * (kUnroll * kStep) + threadIdx.x * kWidth;
  Inputs inputs[kUnroll];
  #pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    if (first + u * kStep < p.count) read(p, first + u * kStep, inputs[u]);
  }
  #pragma unroll
  for (int u = 0; u < kUnroll; ++u) {
    if (first + u * kStep < p.count) evaluate(p, first + u * kStep, inputs[u], nullptr);
  }
}
)cuda";

// Follows Totals.
inline constexpr char kShuffleCode[] = R"cuda(
// A team is `columns` x rows threads, both powers of two. Its first row gets the totals of each column.
inline void merge_rows(Totals& totals, u32 columns, u32 team) {
  for (u32 distance = columns; distance < min(team, 32u); distance *= 2) totals.merge(totals.of_lane(distance));
  if (team <= 32) return;
  __shared__ Totals of_thread[kThreads];
  __syncthreads();
  of_thread[threadIdx.x] = totals;
  __syncthreads();
  if ((threadIdx.x & (team - 1)) >= columns) return;
  for (u32 other = 32; other < team; other += 32) totals.merge(of_thread[threadIdx.x + other]);
}
)cuda";

// A block's threads are (item, row, column), with powers of two of each, and its slice takes every gridDim.y-th turn
// of rows. An item is some columns of one outer position. Vectors run along the columns, unless there is only one.
inline constexpr char kFoldCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  constexpr int kKept = kAcross ? kWidth : 1, kRowsAtOnce = kWidth / kKept;
  const u32 columns = 1u << p.column_bits, rows = 1u << p.row_bits, team = columns * rows;
  // Neighbours merge first, so with the bits of 16 rows reversed they are folded by halves.
  const u32 seat = threadIdx.x >> p.column_bits & (rows - 1), row = kExact ? __brev(seat) >> 28 : seat;
  const u32 team_bits = p.column_bits + p.row_bits;
  Index outer = Index(blockIdx.x) * (kThreads >> team_bits) + (threadIdx.x >> team_bits);
  const Index column = (peel(outer, p.column_tiles) * columns + (threadIdx.x & (columns - 1))) * kKept;
  const bool live = outer < p.outer && column < p.inner;

  Totals totals[kKept];
  for (Totals& each : totals) each.clear();
  const Index step = gridDim.y * rows * kRowsAtOnce, origin = outer * p.reduced * p.inner + column;
  for (Index r = (blockIdx.y * rows + row) * kRowsAtOnce; live && r < p.reduced; r += kUnroll * step) {
    Inputs inputs[kUnroll];
    #pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (r + u * step < p.reduced) read(p, origin + (r + u * step) * p.inner, inputs[u]);
    }
    #pragma unroll
    for (int u = 0; u < kUnroll; ++u) {
      if (r + u * step < p.reduced) evaluate(p, origin + (r + u * step) * p.inner, inputs[u], totals);
    }
  }

  #pragma unroll
  for (int kept = 0; kept < kKept; ++kept) {
    Totals& own = totals[kept];
    merge_rows(own, columns, team);
    if (!live || row != 0) continue;
    const Index place = outer * p.inner + column + kept;
    if (gridDim.y == 1) {
      own.write(p, place);
    } else {
      static_cast<Totals*>(p.partials)[place * gridDim.y + blockIdx.y] = own;
    }
  }
}
)cuda";

// A block merges the slices of one result.
inline constexpr char kMergeCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Totals* partials = static_cast<const Totals*>(p.partials) + blockIdx.x * p.slices;
  Totals totals;
  totals.clear();
  for (Index slice = threadIdx.x; slice < p.slices; slice += kThreads) {
    const Totals partial = partials[slice];
    totals.merge(partial);
  }
  merge_rows(totals, 1, kThreads);
  if (threadIdx.x == 0) totals.write(p, blockIdx.x);
}
)cuda";

}  // namespace torshq::detail::gpu
