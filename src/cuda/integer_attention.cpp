// Attention on integers, with the CPU's bits and without holding its scores.
//
// The first kernel codes the keys and values, in tiles of 32 whose words lie as the threads want them. So in the second
// a warp takes 16 queries through them straight from the cache, and waits for no other warp. Its time goes into the
// exponentials, and not into the products.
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

struct alignas(16) Note {
  f32 key_scale;
  int key_sum;
  f32 value_scale, value_log;
};
struct CodedTile {
  Pack<u32, kKeyWords> keys[4][32];  // by block of 8 keys, and thread
  Chunk values[kValueWords][32];     // by block of 16 columns, and thread
  Note notes[32];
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
template <int kWords>
struct Token {
  Pack<f32, 4> runs[kWords];
  f32 below = 0, above = 0;  // how far its finite elements reach from 0

  template <class Rows>
  __forceinline__ Token(const Rows& rows, u32 layer, u32 row, f32 factor) {
    #pragma unroll
    for (int word = 0; word < kWords; ++word) {
      runs[word] = values_at<4>(rows, rows.at_row(layer, row) + rows.at_depth(layer, 16 * word + threadIdx.x % 4 * 4));
      for (f32& x : runs[word].at) {
        x *= factor;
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
  u32 layer = blockIdx.x;
  const u32 own = threadIdx.x / 4, row = peel(layer, p.tiles) * 32 + own;
  CodedTile& tile = static_cast<CodedTile*>(p.coded)[blockIdx.x];
  const Token<kKeyWords> key(p.key, layer, row, 1);
  const Token<kValueWords> value(p.value, layer, row, 1);
  Note note = {usable(fmaxf(key.below, key.above) / kKeyLimit), 0, bounded(fmaxf(value.below, value.above) / kValueLimit)};
  note.value_log = exact::log(note.value_scale);

  Pack<u32, kKeyWords> words;
  #pragma unroll
  for (int word = 0; word < kKeyWords; ++word) {
    words.at[word] = key.codes(word, Coder(note.key_scale, 0, -kKeyLimit, kKeyLimit));
    note.key_sum = dot_codes(0x01010101, words.at[word], note.key_sum);
  }
  tile.keys[threadIdx.x / 32][threadIdx.x % 32] = words;
  note.key_sum = sum_of_lanes<4>(note.key_sum);
  if (threadIdx.x % 4 == 0) tile.notes[own] = note;

  #pragma unroll
  for (int word = 0; word < kValueWords; ++word) {
    const u32 codes = value.codes(word, Coder(note.value_scale, 0, -kValueLimit, kValueLimit));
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

// Follows mma(). The total is that of the CPU's WeightTotal.
constexpr char kIntegerAttentionCode[] = R"cuda(
// exact::exp() for x <= 0, in fewer instructions. At -104 that is 0 already, and the scaling rounds once, as there.
inline f32 weight_of(f32 x) {
  f32 exponent;
  const f32 fraction = 1.0f + exact::exp_fraction(fmaxf(x, -104.0f), -0.0f, exponent);
  return __uint_as_float(__float_as_uint(fraction) + (__float_as_uint(exponent + (kRounder + 64)) << 23)) * 0x1p-64f;
}

__forceinline__ void run(const Arguments& p) {
  const int lane = threadIdx.x % 32, queries = p.query.rows, keys = p.keys;
  u32 later = blockIdx.x;  // under a causal mask the last queries take longest, so they start first
  const u32 layer = peel(later, p.layers);
  const int first_row = (p.row_tiles - 1 - later) * (kThreads / 2) + threadIdx.x / 32 * 16;
  if (first_row >= queries) return;
  const int rows[2] = {first_row + lane / 4, first_row + lane / 4 + 8};
  const auto keys_of = [&](int query) { return kCausal ? min(keys, query + 1 + keys - queries) : keys; };
  const CodedTile* const tiles = static_cast<const CodedTile*>(p.coded) + p.first_tile(Index(layer));

  Chunk query[kKeyWords / 2];
  f32 scales[2];
  int zeros[2];
  #pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Token<kKeyWords> token(p.query, layer, rows[half], p.scale);
    const f32 width = token.above + token.below;
    scales[half] = usable(width < infinity() ? width / 255 : token.above / 255 + token.below / 255);
    const f32 zero = clip(rintf(token.below / scales[half]), 0, 255);
    zeros[half] = zero;
    #pragma unroll
    for (int word = 0; word < kKeyWords; ++word) query[word / 2].at[word % 2 * 2 + half] = token.codes(word, Coder(scales[half], zero, 0, 255));
  }

  // visit(tile, scores, notes) for each tile. A sum stays within 2^22, so it is added to the bits of a float.
  const auto each_tile = [&](auto visit) {
    const auto take = [&](int first, bool at_edge) {
      const CodedTile& tile = tiles[first / 32];
      f32 scores[4][4];
      Note notes[4][2];
      const auto key_at = [&](int j, int e) { return first + 8 * j + lane % 4 * 2 + e % 2; };
      #pragma unroll
      for (int j = 0; j < 4; ++j) {
        const Pack<u32, kKeyWords> words = tile.keys[j][lane];
        for (int e = 0; e < 2; ++e) notes[j][e] = tile.notes[8 * j + lane % 4 * 2 + e];
        int sums[4];
        for (int e = 0; e < 4; ++e) sums[e] = __float_as_int(kRounder) - zeros[e / 2] * notes[j][e % 2].key_sum;
        #pragma unroll
        for (int step = 0; step < kKeyWords / 2; ++step) mma(sums, query[step], words.at[2 * step], words.at[2 * step + 1]);
        #pragma unroll
        for (int e = 0; e < 4; ++e) {
          f32& x = scores[j][e] = (__int_as_float(sums[e]) - kRounder) * (scales[e / 2] * notes[j][e % 2].key_scale);
          if (!kMasked) continue;
          const f32 entry = values_at<1>(p.mask, p.mask.at_row(layer, rows[e / 2]) + p.mask.at_depth(layer, key_at(j, e))).at[0];
          x = !kBoolean ? x + entry : entry != 0 ? x : -infinity();
        }
      }
      if (at_edge) {
        #pragma unroll
        for (int i = 0; i < 16; ++i) {
          if (key_at(i / 4, i % 4) >= keys_of(rows[i % 4 / 2])) scores[i / 4][i % 4] = -infinity();
        }
      }
      visit(tile, scores, notes);
    };
    int first = 0;
    #pragma unroll 1
    for (; first + 32 <= keys_of(first_row); first += 32) take(first, false);
    #pragma unroll 1
    for (; first < keys_of(first_row + 15); first += 32) take(first, true);
  };

  f32 peaks[2] = {-infinity(), -infinity()}, tops[2] = {-infinity(), -infinity()}, steps[2], inverse_steps[2];
  each_tile([&](const CodedTile&, const f32 (&scores)[4][4], const Note (&notes)[4][2]) {
    #pragma unroll
    for (int i = 0; i < 16; ++i) {
      peaks[i % 4 / 2] = larger(peaks[i % 4 / 2], scores[i / 4][i % 4]);
      tops[i % 4 / 2] = larger(tops[i % 4 / 2], scores[i / 4][i % 4] + notes[i / 4][i % 2].value_log);
    }
  });
  for (int half = 0; half < 2; ++half) {
    const f32 peak = row_peak(peaks[half]);
    peaks[half] = peak == -infinity() ? 0.0f : peak;
    steps[half] = bounded(exact::exp(row_peak(tops[half]) - peaks[half]) / 255);
    inverse_steps[half] = 1 / steps[half];
  }

  int sums[2 * kValueWords][4] = {};
  i64 totals[2] = {};  // in units of 2^-44
  each_tile([&](const CodedTile& tile, const f32 (&scores)[4][4], const Note (&notes)[4][2]) {
    u32 codes[4][4], uppers[2] = {}, lowers[2] = {};
    #pragma unroll
    for (int i = 0; i < 16; ++i) {
      const int half = i % 4 / 2;
      const f32 weight = weight_of(scores[i / 4][i % 4] - peaks[half]), upper = weight + 2.0f;
      uppers[half] += __float_as_uint(upper) - __float_as_uint(2.0f);
      lowers[half] += __float_as_uint(weight - (upper - 2.0f) + 0x1.8p-21f) - __float_as_uint(0x1.8p-21f);
      codes[i / 4][i % 4] = __float_as_uint(fminf(weight * notes[i / 4][i % 2].value_scale * inverse_steps[half], 255) + kRounder);
    }
    for (int half = 0; half < 2; ++half) totals[half] += i64(uppers[half]) * (1 << 22) + int(lowers[half]);
    Chunk weights;
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto pair = [&](int j) { return __byte_perm(codes[j][i % 2 * 2], codes[j][i % 2 * 2 + 1], 0x40); };
      weights.at[i] = __byte_perm(pair(i / 2 * 2), pair(i / 2 * 2 + 1), 0x5410);
    }
    #pragma unroll
    for (int word = 0; word < kValueWords; ++word) {
      const Chunk values = tile.values[word][lane];
      mma(sums[2 * word], weights, values.at[0], values.at[1]);
      mma(sums[2 * word + 1], weights, values.at[2], values.at[3]);
    }
  });

  const Writer writer(p);
  #pragma unroll
  for (int half = 0; half < 2; ++half) {
    const f64 total = f64(sum_of_lanes<4>(totals[half])) * 0x1p-44;
    const f32 factor = is_finite(peaks[half]) ? steps[half] * f32(1 / (total == 0 ? 1 : total)) : peaks[half] - peaks[half];
    auto* const line = p.y + (Index(layer) * queries + rows[half]) * kValueWidth + lane % 4 * 2;
    #pragma unroll
    for (int j = 0; j < kValueWidth / 8; ++j) {
      Pack<Result, 2> pair;
      writer(pair, {sums[j][2 * half] * factor, sums[j][2 * half + 1] * factor});
      if (rows[half] < queries) store<kAligned>(line + 8 * j, pair);
    }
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
  constexpr int kThreads = 128, kTileKeys = 32;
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
      kTileKeys * (std::max(1 << log2_up(key.extent(-1)), 32) + round_up(value.extent(-1), 16) + 16);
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

  LaunchList coding = start("attention_codes");
  add_matrix(coding, "key", in_runs(key));
  add_matrix(coding, "value", in_runs(value));
  coding.fixed("kKeyLimit", (1 << (attention.key_bits - 1)) - 1);
  coding.fixed("kValueLimit", (1 << (attention.value_bits - 1)) - 1);
  coding.divisor("tiles", tiles);
  coding.code(kTokenCodingCode);
  lowering.add(coding.finish(coded_batch.numel() * tiles));

  LaunchList draft = start("integer_attention");
  const std::int64_t row_tiles = divide_up(query.extent(-2), kThreads / 2);
  Layout first_tiles = Layout::dense(coded_batch).broadcast_to(batch);
  for (int axis = 0; axis < batch_rank; ++axis) first_tiles.strides[axis] *= tiles;
  add_matrix(draft, "query", in_runs(query));
  add_matrix(draft, "mask", mask.present() ? mask : query);
  draft.fixed("kCausal", attention.causal);
  draft.fixed("kMasked", mask.present());
  draft.fixed("kBoolean", mask.dtype == DType::boolean);
  draft.fixed("kAligned", is_aligned(lowering.outputs[0], 2));
  draft.real("scale", attention.scale);
  draft.index("keys", key.extent(-2));
  draft.index("row_tiles", row_tiles);
  draft.divisor("layers", batch.numel());
  draft.walk("first_tile", first_tiles);
  draft.alias("Result", device_type(lowering.outputs[0].dtype));
  declare_writer(attention.coded, draft, lowering);
  draft.pointer("y", lowering.outputs[0]);
  draft.code(warp_instruction(Tiling::Operands::codes, lowering.target) + kIntegerAttentionCode);
  lowering.add(draft.finish(row_tiles * batch.numel(), 1, 0, std::max(key.extent(-1), value.extent(-1)) > 64 ? 2 : 4));
}

}  // namespace torshq::detail::gpu
