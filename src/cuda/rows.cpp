// Softmax and normalization: a team of threads passes over a row a few times, while it is in the cache.
#include "cuda/lower.hpp"

namespace torshq::detail::gpu {
namespace {

constexpr char kRowCode[] = R"cuda(
// Every thread of the team gets the same result.
template <class T, class Merge>
inline T over_team(T value, Merge merge) {
  for (int distance = 1; distance < min(kTeam, 32); distance *= 2) {
    value = merge(value, __shfl_xor_sync(kWholeWarp, value, distance));
  }
  if (kTeam <= 32) return value;
  __shared__ T of_warp[kThreads / 32];
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < kThreads / 32; ++warp) value = merge(value, of_warp[warp]);
  return value;
}

struct Row {
  Index number, length;
  const f32* x;
  Result* y;

  // A team past the last row has an empty one, and still takes part in the shuffles.
  explicit Row(const Arguments& p)
      : number(Index(blockIdx.x) * (kThreads / kTeam) + threadIdx.x / kTeam), length(number < p.rows ? p.length : 0),
        x(p.x + number * length), y(p.y + number * length) {}

  template <class Visit>
  void each(Visit visit) const {
    #pragma unroll 4
    for (Index i = threadIdx.x % kTeam; i < length; i += kTeam) visit(i, x[i]);
  }
};
)cuda";

// The total is that of the CPU's WeightTotals.
constexpr char kSoftmaxCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Row row(p);
  // With kHeld, the row stays in registers, and so do its weights once they are known.
  f32 held[kHeld + 1];
  const auto each = [&](auto visit) {
    if (kHeld == 0) return row.each([&](Index i, f32 value) { visit(i, value); });
    #pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      if (const Index i = turn * kTeam + threadIdx.x % kTeam; i < row.length) visit(i, held[turn]);
    }
  };
  if (kHeld > 0) each([&](Index i, f32& value) { value = row.x[i]; });
  f32 peak = -infinity();
  each([&](Index, f32 value) { peak = greatest(peak, value); });
  peak = over_team(peak, [](f32 a, f32 b) { return greatest(a, b); });
  peak = peak == -infinity() ? 0.0f : peak + 0.0f;
  i64 uppers = 0, lowers = 0;
  each([&](Index, f32& value) {
    const f32 weight = exact::exp(value - peak), upper = weight + 2.0f, rest = weight - (upper - 2.0f);
    uppers += __float_as_int(upper) - __float_as_int(2.0f);
    lowers += __float_as_int(rest + 0x1.8p-21f) - __float_as_int(0x1.8p-21f);
    if (!kLogarithmic) value = weight;
  });
  const auto add = [](i64 a, i64 b) { return a + b; };
  const f64 sum = f64(over_team(uppers, add)) * 0x1p-22 + f64(over_team(lowers, add)) * 0x1p-44;
  const f64 total = !is_finite(peak) ? peak - peak : sum == 0 ? 1 : sum;
  const f32 adjustment = kLogarithmic ? exact::log(f32(total)) : f32(1 / total);
  each([&](Index i, f32 value) {
    row.y[i] = kLogarithmic ? value - peak - adjustment : (kHeld > 0 ? value : exact::exp(value - peak)) * adjustment;
  });
}
)cuda";

// Sixteen threads are the lanes of a stretch, and a team takes several stretches at once.
constexpr char kNormalizeCode[] = R"cuda(
struct Moments {
  f64 mean, square;
};

inline Moments moments_about(const Arguments& p, const Row& row, f32 centre) {
  constexpr int kStretches = kTeam / 16;
  __shared__ Pack<f32, 2> of_stretch[kThreads / 16];
  Moments moments = {};
  for (Index first = 0; first < p.length; first += kStretches * kStretch) {
    const Index own = first + threadIdx.x % kTeam / 16 * kStretch + threadIdx.x % 16;
    f32 sum = 0, squares = 0;
    #pragma unroll 4
    for (Index i = own; i < min(own + kStretch, row.length); i += 16) {
      const f32 deviation = row.x[i] - centre;
      sum += deviation;
      squares = fmaf(deviation, deviation, squares);
    }
    for (int half = 8; half > 0; half /= 2) {
      sum += __shfl_xor_sync(kWholeWarp, sum, half);
      squares += __shfl_xor_sync(kWholeWarp, squares, half);
    }
    __syncthreads();
    if (threadIdx.x % 16 == 0) of_stretch[threadIdx.x / 16] = {{sum, squares}};
    __syncthreads();
    for (int stretch = 0; stretch < kStretches; ++stretch) {
      const Pack<f32, 2> sums = of_stretch[threadIdx.x / kTeam * kStretches + stretch];
      moments = {moments.mean + sums.at[0], moments.square + sums.at[1]};
    }
  }
  return {moments.mean / p.length, moments.square / p.length};
}

__forceinline__ void run(const Arguments& p) {
  const Row row(p);
  const f32 centre = kCentered ? f32(moments_about(p, row, 0).mean) : 0.0f;
  const Moments about = moments_about(p, row, centre);
  const f32 residue = kCentered ? f32(about.mean) : 0.0f;
  const f64 variance = about.square - f64(residue) * residue;
  const f32 inverse = 1 / sqrt((variance < 0 ? 0 : variance) + p.epsilon);
  const Writer writer(p);
  row.each([&](Index i, f32 value) {
    value = (value - centre - residue) * inverse;
    if (p.has_weight) value *= p.weight[i];
    if (p.has_bias) value += p.bias[i];
    writer(reinterpret_cast<Pack<Result, 1>&>(row.y[i]), {value});
  });
  if (threadIdx.x % kTeam != 0 || row.number >= p.rows) return;
  if (p.has_mean) p.mean[row.number] = centre + residue;
  if (p.has_inverse_deviation) p.inverse_deviation[row.number] = inverse;
}
)cuda";

// The same for a row that 16 threads can hold, which is then read once.
constexpr char kShortNormalizeCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  constexpr int kHeld = (kLength + 15) / 16;
  const Row row(p);
  const u32 lane = threadIdx.x % 16;
  const auto has = [&](int i) { return 16 * i + 15 < kLength || 16 * i + lane < kLength; };
  const f32* const x = p.x + min(row.number, p.rows - 1) * kLength + lane;
  f32 held[kHeld];
  #pragma unroll
  for (int i = 0; i < kHeld; ++i) held[i] = has(i) ? x[16 * i] : 0.0f;
  f64 mean, square;
  const auto take_moments = [&](f32 centre) {
    mean = square = 0;
    #pragma unroll
    for (int first = 0; first < kHeld; first += kStretch / 16) {
      f32 sum = 0, squares = 0;
      #pragma unroll
      for (int i = first; i < first + kStretch / 16; ++i) {
        if (i >= kHeld || !has(i)) continue;
        const f32 deviation = held[i] - centre;
        sum += deviation;
        squares = fmaf(deviation, deviation, squares);
      }
      for (int half = 8; half > 0; half /= 2) {
        sum += __shfl_xor_sync(kWholeWarp, sum, half);
        squares += __shfl_xor_sync(kWholeWarp, squares, half);
      }
      mean += sum;
      square += squares;
    }
    mean /= kLength;
    square /= kLength;
  };
  if (kCentered) take_moments(0);
  const f32 centre = kCentered ? f32(mean) : 0.0f;
  take_moments(centre);
  const f32 residue = kCentered ? f32(mean) : 0.0f;
  const f64 variance = square - f64(residue) * residue;
  const f32 inverse = 1 / sqrt((variance < 0 ? 0 : variance) + p.epsilon);
  if (row.number >= p.rows) return;
  #pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    held[i] = (held[i] - centre - residue) * inverse;
    if (p.has_weight && has(i)) held[i] *= p.weight[16 * i + lane];
    if (p.has_bias && has(i)) held[i] += p.bias[16 * i + lane];
  }
  const Writer writer(p);
  #pragma unroll
  for (int first = 0; first < kHeld; first += 4) {
    const auto at = [&](int i) { return first + i < kHeld ? held[first + i] : 0.0f; };
    Pack<Result, 4> results;
    writer(results, {at(0), at(1), at(2), at(3)});
    #pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (has(first + i)) row.y[16 * (first + i) + lane] = results.at[i];
    }
  }
  if (p.has_mean && lane == 0) p.mean[row.number] = centre + residue;
  if (p.has_inverse_deviation && lane == 0) p.inverse_deviation[row.number] = inverse;
}
)cuda";

constexpr std::int64_t kShortRow = 1024;

std::int64_t row_length(const KernelLowering& lowering) {
  const View& x = lowering.inputs[0];
  return x.layout.rank() == 0 ? 1 : x.extent(-1);
}

int softmax_team(std::int64_t length) {
  return length <= 16 ? 8 : length <= kShortRow ? 32 : length <= 8192 ? kBlockThreads : 1024;
}

int normalize_team(std::int64_t length) {
  if (length <= kShortRow) return kSumLanes;
  return kSumLanes << std::min(log2_up(divide_up(length, Normalize::kStretch)), log2_up(kBlockThreads / kSumLanes));
}

template <class Declare>
void lower_rows(const char* name, const char* code, int (*team_for)(std::int64_t), KernelLowering& lowering,
                Declare declare) {
  const View& x = lowering.inputs[0];
  const std::int64_t length = row_length(lowering);
  const std::int64_t rows = x.layout.rank() == 0 ? 1 : sub_shape(x.layout.shape, 0, x.layout.rank() - 1).numel();
  const int team = team_for(length);
  LaunchList draft = lowering.draft(name, team > kBlockThreads ? team : kBlockThreads);
  draft.fixed("kTeam", team);
  draft.index("rows", rows);
  draft.index("length", length);
  draft.pointer("x", x);
  draft.alias("Result", device_type(lowering.outputs[0].dtype));
  draft.pointer("y", lowering.outputs[0]);
  declare(draft);
  draft.code(kRowCode);
  draft.code(code);
  lowering.add(draft.finish_for(rows * team));
}

}  // namespace

void lower(const Softmax& softmax, KernelLowering& lowering) {
  lower_rows("softmax", kSoftmaxCode, softmax_team, lowering, [&](LaunchList& draft) {
    const std::int64_t turns = divide_up(row_length(lowering), softmax_team(row_length(lowering)));
    draft.fixed("kLogarithmic", softmax.logarithmic);
    draft.fixed("kHeld", turns <= 8 ? 8 : turns <= 32 ? 32 : 0);
  });
}

void lower(const Normalize& normalize, KernelLowering& lowering) {
  const std::int64_t length = row_length(lowering);
  const bool is_short = length > 0 && length <= kShortRow;
  lower_rows("normalize", is_short ? kShortNormalizeCode : kNormalizeCode, normalize_team, lowering,
             [&](LaunchList& draft) {
               if (is_short) draft.fixed("kLength", length);
               declare_writer(normalize.coded, draft, lowering);
               draft.fixed("kCentered", normalize.centered);
               draft.fixed("kStretch", Normalize::kStretch);
               draft.real("epsilon", normalize.epsilon);
               draft.pointer("weight", lowering.inputs[Normalize::kWeight]);
               draft.pointer("bias", lowering.inputs[Normalize::kBias]);
               draft.pointer("mean", lowering.outputs[Normalize::kMean]);
               draft.pointer("inverse_deviation", lowering.outputs[Normalize::kInverseDeviation]);
             });
}

}  // namespace torshq::detail::gpu
