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
  f32* y;

  // A team past the last row has an empty one, and still takes part in the shuffles.
  explicit Row(const Arguments& p)
      : number(Index(blockIdx.x) * (kThreads / kTeam) + threadIdx.x / kTeam), length(number < p.rows ? p.length : 0),
        x(p.x + number * length), y(p.y + number * length) {}

  template <class Visit>
  void each(Visit visit) const {
    #pragma unroll 4
    for (Index i = threadIdx.x % kTeam; i < length; i += kTeam) visit(i, x[i]);
  }
  template <class Term>
  f64 sum(Term term) const {
    f64 total = 0;
    each([&](Index, f32 value) { total += term(value); });
    return over_team(total, [](f64 a, f64 b) { return a + b; });
  }
};
)cuda";

constexpr char kSoftmaxCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Row row(p);
  f32 peak = -infinity();
  row.each([&](Index, f32 value) { peak = greatest(peak, value); });
  peak = over_team(peak, [](f32 a, f32 b) { return greatest(a, b); });
  const bool masked = peak == -infinity();
  if (masked) peak = 0;
  const f32 sum = row.sum([&](f32 value) { return expf(value - peak); });
  const f32 total = masked ? 1.0f : sum, adjustment = kLogarithmic ? logf(total) : 1.0f / total;
  row.each([&](Index i, f32 value) {
    row.y[i] = kLogarithmic ? value - peak - adjustment : expf(value - peak) * adjustment;
  });
}
)cuda";

constexpr char kNormalizeCode[] = R"cuda(
__forceinline__ void run(const Arguments& p) {
  const Row row(p);
  const f64 exact_mean = kCentered ? row.sum([](f32 value) { return value; }) / p.length : 0.0;
  const f32 mean = exact_mean, excess = exact_mean - mean;
  const auto centered = [&](f32 value) { return value - mean - excess; };
  const f64 variance = row.sum([&](f32 value) { return f64(centered(value)) * centered(value); }) / p.length;
  const f32 inverse = rsqrt(variance + p.epsilon);
  row.each([&](Index i, f32 value) {
    value = centered(value) * inverse;
    if (p.has_weight) value *= p.weight[i];
    if (p.has_bias) value += p.bias[i];
    row.y[i] = value;
  });
  if (threadIdx.x % kTeam != 0 || row.number >= p.rows) return;
  if (p.has_mean) p.mean[row.number] = mean;
  if (p.has_inverse_deviation) p.inverse_deviation[row.number] = inverse;
}
)cuda";

template <class Declare>
void lower_rows(const char* name, const char* code, KernelLowering& lowering, Declare declare) {
  const View& x = lowering.inputs[0];
  const std::int64_t length = x.layout.rank() == 0 ? 1 : x.extent(-1);
  const std::int64_t rows = x.layout.rank() == 0 ? 1 : sub_shape(x.layout.shape, 0, x.layout.rank() - 1).numel();
  const int team = length <= 16 ? 8 : length <= 512 ? 32 : length <= 8192 ? kBlockThreads : 1024;
  LaunchList draft = lowering.draft(name, team > kBlockThreads ? team : kBlockThreads);
  draft.fixed("kTeam", team);
  draft.index("rows", rows);
  draft.index("length", length);
  draft.pointer("x", x);
  draft.pointer("y", lowering.outputs[0]);
  declare(draft);
  draft.code(kRowCode);
  draft.code(code);
  lowering.add(draft.finish_for(rows * team));
}

}  // namespace

void lower(const Softmax& softmax, KernelLowering& lowering) {
  lower_rows("softmax", kSoftmaxCode, lowering,
             [&](LaunchList& draft) { draft.fixed("kLogarithmic", softmax.logarithmic); });
}

void lower(const Normalize& normalize, KernelLowering& lowering) {
  lower_rows("normalize", kNormalizeCode, lowering, [&](LaunchList& draft) {
    draft.fixed("kCentered", normalize.centered);
    draft.real("epsilon", normalize.epsilon);
    draft.pointer("weight", lowering.inputs[Normalize::kWeight]);
    draft.pointer("bias", lowering.inputs[Normalize::kBias]);
    draft.pointer("mean", lowering.outputs[Normalize::kMean]);
    draft.pointer("inverse_deviation", lowering.outputs[Normalize::kInverseDeviation]);
  });
}

}  // namespace torshq::detail::gpu
