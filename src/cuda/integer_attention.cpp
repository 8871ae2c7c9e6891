// Attention on integers, with the CPU's bits and without holding its scores.
//
// The first kernel codes the keys and values, in tiles of 32 whose words lie as the threads want them. In the second,
// each warp takes 16 queries through them twice. Its time goes into the exponentials, and not into the products.
#include <algorithm>

#include "base/error.hpp"
#include "cuda/lower.hpp"
#include "cuda/product.hpp"
#include "cuda/product_code.hpp"

namespace torshq::detail::gpu {
namespace {

constexpr char kTokenCode[] = R"cuda(
using Chunk = Pack<u32, 4>;
constexpr int kKeyWords = kKeyWidth <= 32 ? 2 : kKeyWidth <= 64 ? 4 : 8, kValueWords = (kValueWidth + 15) / 16;
constexpr f32 kRounder = Coder::kRounder;

// One for each key, in the order in which a thread holds their scores.
template <class T>
struct Notes {
  Pack<T, 4> at[2][4];
  T& of_key(u32 key) { return at[key / 16][key % 8 / 2].at[key / 8 % 2 * 2 + key % 2]; }
  // Of the thread's two keys in a block of 8.
  T own(int block, int which) const {
    const Pack<T, 4> four = at[block / 2][threadIdx.x % 4];
    return four.at[block % 2 * 2 + which];
  }
};
struct CodedTile {
  Pack<u32, kKeyWords> keys[4][32];  // by block of 8 keys, and thread
  Chunk values[kValueWords][32];     // by block of 16 columns, and thread
  Notes<int> key_sums;
  Notes<f32> key_scales, value_scales, value_logs;
  f32 largest_value_scales[4];  // by block of 8 keys
};
static_assert(sizeof(CodedTile) == kTileBytes);

inline f32 larger(f32 a, f32 b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
inline f32 row_peak(f32 a) {
  a = larger(a, __shfl_xor_sync(kWholeWarp, a, 1));
  return larger(a, __shfl_xor_sync(kWholeWarp, a, 2));
}
inline f32 bounded(f32 scale) { return clip(scale, 0x1p-126f, 0x1p126f); }
inline f32 usable(f32 scale) { return scale == 0 ? 1.0f : bounded(scale); }

// Four threads share a token, and each has every fourth run of four elements. Outside the matrix they are 0.
template <int kWords, int kWidth>
struct Token {
  Pack<f32, 4> runs[kWords];
  f32 below = 0, above = 0;  // how far its finite elements reach from 0

  template <class Rows>
  __forceinline__ Token(const Rows& rows, u32 layer, u32 row, f32 factor, f32 scale) {
    #pragma unroll
    for (int word = 0; word < kWords; ++word) {
      runs[word] = values_at<4>(rows, rows.at_row(layer, row) + rows.at_depth(layer, 16 * word + threadIdx.x % 4 * 4));
      const bool inside = 16 * word + threadIdx.x % 4 * 4 < kWidth;
      for (f32& x : runs[word].at) {
        x = inside ? x * factor * scale : 0.0f;
        if (is_finite(x)) below = fmaxf(below, -x), above = fmaxf(above, x);
      }
    }
    below = row_peak(below);
    above = row_peak(above);
  }
  __forceinline__ u32 codes(int word, const Coder& coder) const {
    const Pack<u8, 4> bytes = coder.codes_of(runs[word].at);
    return reinterpret_cast<const u32&>(bytes);
  }
};
)cuda";

// A block for each tile. The values are transposed, with the keys in the order in which a thread holds their scores.
constexpr char kTokenCodingCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  __shared__ Chunk transposed[kValueWords * 32];
  const u32 number = gridDim.x - 1 - blockIdx.x;  // what was written last is still in the cache
  u32 layer = number;
  const u32 own = threadIdx.x / 4, row = peel(layer, p.tiles) * 32 + own;
  CodedTile& tile = static_cast<CodedTile*>(p.coded)[number];
  const Token<kKeyWords, kKeyWidth> key(p.key, layer, row, p.has_key_factor ? *p.key_factor : 1.0f, 1);
  const Token<kValueWords, kValueWidth> value(p.value, layer, row, 1, 1);
  const f32 key_scale = usable(fmaxf(key.below, key.above) / kKeyLimit);
  const f32 value_scale = bounded(fmaxf(value.below, value.above) / kValueLimit);

  Pack<u32, kKeyWords> words;
  int key_sum = 0;
  #pragma unroll
  for (int word = 0; word < kKeyWords; ++word) {
    words.at[word] = key.codes(word, Coder(key_scale, 0, -kKeyLimit, kKeyLimit));
    key_sum = dot_codes(0x01010101, words.at[word], key_sum);
  }
  tile.keys[threadIdx.x / 32][threadIdx.x % 32] = words;
  key_sum = sum_of_lanes<4>(key_sum);
  if (threadIdx.x % 4 == 0) {
    tile.key_sums.of_key(own) = key_sum;
    tile.key_scales.of_key(own) = key_scale;
    tile.value_scales.of_key(own) = value_scale;
    tile.value_logs.of_key(own) = exact::log(value_scale);
  }
  tile.largest_value_scales[threadIdx.x / 32] = __uint_as_float(__reduce_max_sync(kWholeWarp, __float_as_uint(value_scale)));

  #pragma unroll
  for (int word = 0; word < kValueWords; ++word) {
    const u32 codes = value.codes(word, Coder(value_scale, 0, -kValueLimit, kValueLimit));
    for (int i = 0; i < 4; ++i) {
      const u32 column = threadIdx.x % 4 * 4 + i;
      u8* const bytes = reinterpret_cast<u8*>(&transposed[word * 32 + column % 8 * 4 + own % 8 / 2]);
      bytes[column / 8 * 8 + own / 8 * 2 + own % 2] = codes >> 8 * i;
    }
  }
  __syncthreads();
  for (u32 at = threadIdx.x; at < kValueWords * 32; at += kThreads) tile.values[at / 32][at % 32] = transposed[at];
}
)cuda";

// Follows mma(). Tiles come into shared memory four at a time, in two stages. With kSplit, a block's warps have the
// same queries, and each takes one tile of the four.
//
// With kEstimates only the result's codes are wanted. The card's own exponential then settles those that it leaves in
// no doubt, of the weights and of the result. The exact one is taken for the few tiles and rows that remain.
constexpr char kIntegerAttentionCode[] = R"cuda(
extern __shared__ CodedTile staged[];

// exact::exp() for x <= 0, in fewer instructions. At -104 that is 0 already, and the scaling rounds once, as there.
inline f32 weight_of(f32 x) {
  x = fmaxf(x, -104.0f);
  f32 exponent;
  const f32 fraction = exact::exp_fraction(x, -0.0f, exponent);
  const f32 power = __uint_as_float((__float_as_uint(x * 1.44269504f + kRounder) << 23) + ((127 + 64) << 23));
  return fmaf(fraction, power, power) * 0x1p-64f;
}

// The CPU's WeightTotals, for up to 512 weights.
struct Total {
  static constexpr f32 kLower = 0x1.8p-21f;
  u32 uppers = 0, lowers = 0;

  void add(f32 weight) {
    const f32 upper = weight + 2.0f;
    uppers += __float_as_uint(upper) - __float_as_uint(2.0f);
    lowers += __float_as_uint(weight - (upper - (2.0f + kLower))) - __float_as_uint(kLower);
  }
  i64 units() const { return i64(uppers) * (1 << 22) + int(lowers); }
};

inline f32 score_of(const Arguments& p, int sum, f32 scale, u32 layer, int row, int key) {
  const f32 x = f32(sum) * scale;
  if (!kMasked) return x;
  const f32 entry = values_at<1>(p.mask, p.mask.at_row(layer, row) + p.mask.at_depth(layer, key)).at[0];
  return !kBoolean ? x + entry : entry != 0 ? x : -infinity();
}

// Each rounded, and at most 255.
inline u32 bytes_of(f32 a, f32 b, f32 c, f32 d) {
  u32 upper, all;
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, 0;" : "=r"(upper) : "r"(__float2int_rn(d)), "r"(__float2int_rn(c)));
  asm("cvt.pack.sat.u8.s32.b32 %0, %1, %2, %3;" : "=r"(all) : "r"(__float2int_rn(b)), "r"(__float2int_rn(a)), "r"(upper));
  return all;
}

// Merges what the same lane of each warp holds, through `room`.
template <class T, int kCount, class Merge>
__forceinline__ void merge_warps(T* own, T (*room)[kCount][32], Merge merge) {
  #pragma unroll
  for (int i = 0; i < kCount; ++i) room[threadIdx.x / 32][i][threadIdx.x % 32] = own[i];
  __syncthreads();
  #pragma unroll
  for (int i = 0; i < kCount; ++i) {
    for (int other = 1; other < 4; ++other) own[i] = merge(own[i], room[threadIdx.x / 32 ^ other][i][threadIdx.x % 32]);
  }
}

__forceinline__ void run(const Arguments& p) {
  constexpr int kBlockRows = kSplit ? 16 : 64;
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kWholeWarp, threadIdx.x / 32, 0), queries = p.query.rows, keys = p.keys;
  u32 later = blockIdx.x;  // under a causal mask the last queries take longest, so they start first
  const u32 layer = peel(later, p.layers);
  const int block_row = (p.row_tiles - 1 - later) * kBlockRows, first_row = block_row + (kSplit ? 0 : warp * 16);
  const int rows[2] = {first_row + lane / 4, first_row + lane / 4 + 8};
  const auto keys_of = [&](int query) { return kCausal ? min(keys, query + 1 + keys - queries) : keys; };
  const CodedTile* const tiles = static_cast<const CodedTile*>(p.coded) + p.first_tile(Index(layer));
  const int tile_count = (max(keys_of(block_row + kBlockRows - 1), 0) + 31) / 32, stages = (tile_count + 3) / 4;
  const int own_keys = first_row < queries ? keys_of(first_row + 15) : 0;

  const auto fetch = [&](int stage) {
    constexpr int kChunks = sizeof(CodedTile) / 16;
    const int count = min(tile_count - 4 * stage, 4) * kChunks - threadIdx.x;
    const u64 source = __cvta_generic_to_global(tiles + 4 * stage) + 16 * threadIdx.x;
    const u32 target = __cvta_generic_to_shared(staged + stage % 2 * 4) + 16 * threadIdx.x;
    #pragma unroll
    for (int at = 0; at < 4 * kChunks; at += kThreads) {
      if (at < count) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(target + 16 * at), "l"(source + 16 * at) : "memory");
    }
  };
  const auto await = [] {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
  };
  fetch(0);

  Chunk query[kKeyWords / 2];
  f32 scales[2];
  int offsets[2];  // minus the zero points
  #pragma unroll
  for (int half = 0; half < 2 && first_row < queries; ++half) {
    const Token<kKeyWords, kKeyWidth> token(p.query, layer, rows[half], p.has_query_factor ? *p.query_factor : 1.0f, p.scale);
    const f32 width = token.above + token.below;
    scales[half] = usable(width < infinity() ? width / 255 : token.above / 255 + token.below / 255);
    const f32 zero = clip(rintf(token.below / scales[half]), 0, 255);
    offsets[half] = -zero;
    const Coder coder(scales[half], zero, 0, 255);
    #pragma unroll
    for (int word = 0; word < kKeyWords; ++word) query[word / 2].at[word % 2 * 2 + half] = token.codes(word, coder);
  }

  // visit(tile, scores) for the warp's tiles of a stage.
  const auto each_tile = [&](int stage, auto visit) {
    #pragma unroll 1
    for (int number = 4 * stage + (kSplit ? warp : 0); number < 4 * stage + 4 && 32 * number < own_keys; number += kSplit ? 4 : 1) {
      const CodedTile& tile = staged[number & 7];
      f32 scores[4][4];
      const auto key_at = [&](int j, int e) { return 32 * number + 8 * j + lane % 4 * 2 + e % 2; };
      #pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Pack<u32, kKeyWords> words = tile.keys[j][lane];
        int sums[4] = {};
        #pragma unroll
        for (int step = 0; step < kKeyWords / 2; ++step) mma(sums, query[step], words.at[2 * step], words.at[2 * step + 1]);
        #pragma unroll
        for (int e = 0; e < 4; ++e) {
          const int sum = sums[e] + offsets[e / 2] * tile.key_sums.own(j, e % 2);
          scores[j][e] = score_of(p, sum, scales[e / 2] * tile.key_scales.own(j, e % 2), layer, rows[e / 2], key_at(j, e));
        }
      }
      if (32 * number + 32 > keys_of(first_row)) {
        asm volatile("");  // so that it stays a branch
        #pragma unroll
        for (int i = 0; i < 16; ++i) {
          if (key_at(i / 4, i % 4) >= keys_of(rows[i % 4 / 2])) scores[i / 4][i % 4] = -infinity();
        }
      }
      visit(tile, scores);
    }
  };

  f32 largest[5] = {-infinity(), -infinity(), -infinity(), -infinity(), 0};  // the two rows' peaks and tops, and a value's scale
  #pragma unroll 1
  for (int stage = 0; stage < stages; ++stage) {
    await();
    fetch(stage + 1);
    each_tile(stage, [&](const CodedTile& tile, const f32 (&scores)[4][4]) {
      largest[4] = larger(largest[4], tile.largest_value_scales[lane % 4]);
      #pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int half = i % 4 / 2;
        largest[half] = larger(largest[half], scores[i / 4][i % 4]);
        largest[2 + half] = larger(largest[2 + half], scores[i / 4][i % 4] + tile.value_logs.own(i / 4, i % 2));
      }
    });
  }
  if constexpr (kSplit) {
    __shared__ f32 room[4][5][32];
    merge_warps(largest, room, [](f32 a, f32 b) { return larger(a, b); });
  }
  f32 peaks[2], steps[2], inverse_steps[2], slopes[2];
  for (int half = 0; half < 2; ++half) {
    const f32 peak = row_peak(largest[half]);
    peaks[half] = peak == -infinity() ? 0.0f : peak;
    steps[half] = bounded(exact::exp(row_peak(largest[2 + half]) - peaks[half]) / 255);
    inverse_steps[half] = 1 / steps[half];
    // In units of 2^-24, an estimate of a code c for the exponent x is off by c (12 + 1.25 |x|) at most, and
    // c <= 255 e^(x + spread). Beyond these limits c might pass 255, or its weight underflow.
    const f32 spread = __logf(fmaxf(row_peak(largest[4]) * inverse_steps[half] / 255, 1));
    slopes[half] = spread < 40 && fabsf(peaks[half]) < 1024 ? (12.5f + 1.25f * spread) * 0x1p-24f * inverse_steps[half] : infinity();
  }

  // These sums have no order, so this pass runs backwards, from the two stages that are still there.
  int sums[2 * kValueWords][4] = {};
  i64 totals[2] = {};  // in units of 2^-44
  #pragma unroll 1
  for (int stage = stages - 1; stage >= 0; --stage) {
    if (stage < stages - 1 && stages > 2) await();
    if (stage < stages - 1 && stage > 0) fetch(stage - 1);
    Total exact_totals[2];
    f32 rough_totals[2] = {};
    each_tile(stage, [&](const CodedTile& tile, f32 (&scores)[4][4]) {
      // The 4 scores in word i of the instruction's first factor are of row i % 2.
      const auto each_word = [&](auto code_of, auto join) {
        Chunk words;
        #pragma unroll
        for (int i = 0; i < 4; ++i) {
          const auto code = [&](int j, int e) { return code_of(scores[j][i % 2 * 2 + e], tile.value_scales.own(j, e), i % 2); };
          words.at[i] = join(code(i / 2 * 2, 0), code(i / 2 * 2, 1), code(i / 2 * 2 + 1, 0), code(i / 2 * 2 + 1, 1));
        }
        return words;
      };
      #pragma unroll
      for (int i = 0; i < 16; ++i) scores[i / 4][i % 4] -= peaks[i % 4 / 2];
      Chunk weights;
      f32 doubts[2] = {}, of_tile[2] = {-0.0f, -0.0f};
      if (kEstimates) {
        weights = each_word([&](f32 x, f32 value_scale, int half) {
          const f32 weight = rough_exp2(x * kLog2E), scaled = weight * value_scale, raised = fmaf(scaled, inverse_steps[half], kRounder);
          of_tile[half] += weight;
          doubts[half] = larger(doubts[half], fmaf(scaled, slopes[half], fabsf(fmaf(scaled, inverse_steps[half], kRounder - raised))));
          return __float_as_uint(raised);
        }, [](u32 a, u32 b, u32 c, u32 d) { return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410); });
        for (int half = 0; half < 2; ++half) rough_totals[half] += of_tile[half];
      }
      if (!kEstimates || __any_sync(kWholeWarp, !(larger(doubts[0], doubts[1]) < 0.49999f))) {
        weights = each_word([&](f32 x, f32 value_scale, int half) {
          const f32 weight = weight_of(x);
          if (!kEstimates) exact_totals[half].add(weight);
          return weight * value_scale * inverse_steps[half];
        }, [](f32 a, f32 b, f32 c, f32 d) { return bytes_of(a, b, c, d); });
      }
      #pragma unroll
      for (int word = 0; word < kValueWords; ++word) {
        const Chunk values = tile.values[word][lane];
        mma(sums[2 * word], weights, values.at[0], values.at[1]);
        mma(sums[2 * word + 1], weights, values.at[2], values.at[3]);
      }
    });
    for (int half = 0; half < 2; ++half) totals[half] += kEstimates ? i64(rough_totals[half] * 0x1p44f) : exact_totals[half].units();
  }
  if constexpr (kSplit) {
    __shared__ i64 room[4][2][32];
    const auto add = [](auto a, auto b) { return a + b; };
    merge_warps(totals, room, add);  // after which no warp reads the tiles
    merge_warps(&sums[0][0], reinterpret_cast<int (*)[8 * kValueWords][32]>(staged), add);
  }
  if (first_row >= queries) return;

  // The exact total of the row that `owner` and the next three threads have. Each thread takes a key of each tile.
  const auto total_of = [&](int half, int owner) {
    const int row = __shfl_sync(kWholeWarp, rows[half], owner), offset = __shfl_sync(kWholeWarp, offsets[half], owner);
    const f32 scale = __shfl_sync(kWholeWarp, scales[half], owner), peak = __shfl_sync(kWholeWarp, peaks[half], owner);
    u32 own_query[4][kKeyWords];
    #pragma unroll
    for (int i = 0; i < 4 * kKeyWords; ++i) own_query[i % 4][i / 4] = __shfl_sync(kWholeWarp, query[i / 8].at[i / 4 % 2 * 2 + half], owner + i % 4);
    i64 total = 0;
    #pragma unroll 2
    for (int key = lane; key < keys_of(row); key += 32) {
      CodedTile& tile = const_cast<CodedTile&>(tiles[key / 32]);
      int sum = offset * tile.key_sums.of_key(lane);
      #pragma unroll
      for (int part = 0; part < 4; ++part) {
        const Pack<u32, kKeyWords> words = tile.keys[lane / 8][lane % 8 * 4 + part];
        for (int word = 0; word < kKeyWords; ++word) sum = dot_codes(own_query[part][word], words.at[word], sum);
      }
      Total one;
      one.add(weight_of(score_of(p, sum, scale * tile.key_scales.of_key(lane), layer, row, key) - peak));
      total += one.units();
    }
    return sum_of_lanes<32>(total);
  };

  const Writer writer(p);
  #pragma unroll
  for (int half = 0; half < 2; ++half) {
    constexpr int kPairs = kValueWidth / 8;
    const auto factor_of = [&](i64 total) {
      return is_finite(peaks[half]) ? steps[half] * f32(1 / (total == 0 ? 1 : f64(total) * 0x1p-44)) : peaks[half] - peaks[half];
    };
    const auto each_pair = [&](f32 factor, auto visit) {
      #pragma unroll
      for (int j = 0; j < kPairs; ++j) {
        const f32 pair[2] = {sums[j][2 * half] * factor, sums[j][2 * half + 1] * factor};
        if (!kSplit || j % 4 == warp) visit(j, pair);
      }
    };
    i64 total = sum_of_lanes<4>(totals[half]);
    Pack<Result, 2> results[kPairs];
    bool in_doubt = true;
    if constexpr (kEstimates) {
      // In units of 2^-24: 7 for the two exponentials, 1.25 ln(keys) for their exponents, 10 for the sum, 6 for the factor.
      const f32 error = (24 + 1.25f * __logf(keys)) * 0x1p-24f, factor = factor_of(total);
      u32 sure = ~0u;
      each_pair(factor, [&](int j, const f32 (&pair)[2]) { reinterpret_cast<Pack<u8, 2>&>(results[j]) = writer.coder.guess(pair, sure, error); });
      in_doubt = rows[half] < queries && (sure != ~0u || !(slopes[half] < infinity() && factor >= 0x1p-126f));
      #pragma unroll 1
      for (u32 doubtful = __ballot_sync(kWholeWarp, in_doubt); doubtful != 0;) {
        const int owner = (__ffs(doubtful) - 1) / 4 * 4;
        const i64 exact_total = total_of(half, owner);
        if (lane / 4 == owner / 4) total = exact_total;
        doubtful &= ~(15u << owner);
      }
    }
    if (in_doubt) each_pair(factor_of(total), [&](int j, const f32 (&pair)[2]) { writer(results[j], pair); });
    auto* const line = p.y + p.row_place(Index(layer) * queries + rows[half]) + lane % 4 * 2;
    each_pair(0, [&](int j, const f32 (&)[2]) {
      if (rows[half] < queries) store<kAligned>(line + 8 * j, results[j]);
    });
  }
}
)cuda";

}  // namespace

bool fuses(const IntegerAttention& attention, std::int64_t width, std::int64_t out, const Target& target) {
  constexpr std::int64_t kWidest = 128;  // whose sums stay within 2^22
  const auto fits = [](std::int64_t extent) { return extent > 0 && extent % 8 == 0 && extent <= kWidest; };
  return target.has_tensor_cores() && attention.key_bits != 0 && attention.value_bits != 0 && fits(width) && fits(out);
}

void lower(const IntegerAttention& attention, KernelLowering& lowering) {
  constexpr int kThreads = 128, kTileKeys = 32, kKeysWorthEstimates = 512;
  View key = lowering.inputs[Attention::kKey], value = lowering.inputs[Attention::kValue];
  const View &query = lowering.inputs[Attention::kQuery], &mask = lowering.inputs[Attention::kMask];
  if (!value.present() || !fuses(attention, key.extent(-1), value.extent(-1), lowering.target))
    fail("cuda: this integer attention runs in steps, but was given as the fused kernel");
  // Heads that share their keys and values share the codes too.
  const int batch_rank = key.layout.rank() - 2;
  const Shape batch = sub_shape(key.layout.shape, 0, batch_rank);
  for (int axis = 0; axis < batch_rank; ++axis) {
    if (key.stride(axis) == 0 && value.stride(axis) == 0) key.layout.shape[axis] = value.layout.shape[axis] = 1;
  }
  const std::int64_t tiles = divide_up(key.extent(-2), kTileKeys);
  const Shape coded_batch = sub_shape(key.layout.shape, 0, batch_rank);
  const std::int64_t tile_bytes =
      kTileKeys * (std::max(1 << log2_up(key.extent(-1)), 32) + round_up(value.extent(-1), 16) + 16) + 16;
  const View coded = lowering.temporary(DType::u8, {coded_batch.numel(), tiles, tile_bytes});

  const auto start = [&](const char* name) {
    LaunchList draft = lowering.draft(name, kThreads);
    draft.types(kFactorCode);
    draft.fixed("kKeyWidth", key.extent(-1));
    draft.fixed("kValueWidth", value.extent(-1));
    draft.fixed("kTileBytes", tile_bytes);
    draft.pointer("coded", coded, "void");
    draft.code(kTokenCode);
    return draft;
  };
  const auto in_runs = [&](const View& view) {
    return has_runs(view, -1, kFloatRun) ? view : copied_as(view, DType::f32, lowering);
  };
  const std::size_t given = lowering.inputs.size() - (lowering.outputs[0].dtype == DType::u8 ? 2 : 0);
  const auto factor = [&](std::size_t operand) {
    return given > Attention::kInputs ? lowering.inputs[Attention::kInputs + operand] : View{};
  };

  LaunchList coding = start("attention_codes");
  add_matrix(coding, "key", in_runs(key));
  add_matrix(coding, "value", in_runs(value));
  coding.pointer("key_factor", factor(Attention::kKey));
  coding.fixed("kKeyLimit", (1 << (attention.key_bits - 1)) - 1);
  coding.fixed("kValueLimit", (1 << (attention.value_bits - 1)) - 1);
  coding.divisor("tiles", tiles);
  coding.code(kTokenCodingCode);
  lowering.add(coding.finish(coded_batch.numel() * tiles));

  LaunchList draft = start("integer_attention");
  const bool split =
      divide_up(query.extent(-2), 64) * batch.numel() < lowering.target.multiprocessors || query.extent(-2) <= 16;
  const std::int64_t row_tiles = divide_up(query.extent(-2), split ? 16 : 64);
  const Layout& y = lowering.outputs[0].layout;
  Layout first_tiles = Layout::dense(coded_batch).broadcast_to(batch);
  for (int axis = 0; axis < batch_rank; ++axis) first_tiles.strides[axis] *= tiles;
  add_matrix(draft, "query", in_runs(query));
  add_matrix(draft, "mask", mask.present() ? mask : query);
  draft.pointer("query_factor", factor(Attention::kQuery));
  draft.fixed("kSplit", split);
  draft.fixed("kEstimates", lowering.outputs[0].dtype == DType::u8 && key.extent(-2) >= kKeysWorthEstimates);
  draft.fixed("kCausal", attention.causal);
  draft.fixed("kMasked", mask.present());
  draft.fixed("kBoolean", mask.dtype == DType::boolean);
  draft.fixed("kAligned", is_aligned(lowering.outputs[0], 2));
  draft.real("scale", attention.scale);
  draft.index("keys", key.extent(-2));
  draft.index("row_tiles", row_tiles);
  draft.divisor("layers", batch.numel());
  draft.walk("first_tile", first_tiles);
  draft.walk("row_place", {sub_shape(y.shape, 0, y.rank() - 1), sub_shape(y.strides, 0, y.rank() - 1)});
  draft.alias("Result", device_type(lowering.outputs[0].dtype));
  declare_writer(attention.coded, draft, lowering);
  draft.pointer("y", lowering.outputs[0]);
  draft.code(warp_instruction(Tiling::Operands::codes, lowering.target) + kIntegerAttentionCode);
  lowering.add(draft.finish(row_tiles * batch.numel(), 1, static_cast<std::size_t>(8 * tile_bytes),
                            std::max(key.extent(-1), value.extent(-1)) > 64 ? 2 : 4));
}

}  // namespace torshq::detail::gpu
