// Reductions, and running totals.
#include <algorithm>
#include <cmath>

#include "graph/node_call.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

using AxesReduction = Tensor (*)(const Tensor&, const Axes&, bool);
Tensor sum_of_magnitudes(const Tensor& x, const Axes& axes, bool keep) { return sum(torshq::abs(x), axes, keep); }
Tensor sum_of_squares(const Tensor& x, const Axes& axes, bool keep) { return sum(square(x), axes, keep); }
Tensor log_of_sum(const Tensor& x, const Axes& axes, bool keep) { return torshq::log(sum(x, axes, keep)); }

Tensor mean_of_any_dtype(const Tensor& x, const Axes& axes, bool keep) {
  if (is_floating(x.dtype())) return mean(x, axes, keep);
  const Tensor total = sum(x, axes, keep);
  return trunc_divide(total, x.numel() / std::max<std::int64_t>(total.numel(), 1));
}

// Of no elements it is the other end of the dtype's range.
template <bool kGreatest>
Tensor extreme_of_any_count(const Tensor& x, const Axes& axes, bool keep) {
  if (x.numel() != 0) return kGreatest ? amax(x, axes, keep) : amin(x, axes, keep);
  const std::int64_t top = x.dtype() == DType::boolean ? 1
                           : x.dtype() == DType::u8    ? 255
                                                       : INT64_MAX >> (64 - 8 * dtype_size(x.dtype()));
  const Scalar whole = !kGreatest ? top : top == 1 || top == 255 ? 0 : -top - 1;
  const Scalar end = is_floating(x.dtype()) ? Scalar(kGreatest ? -HUGE_VAL : HUGE_VAL) : whole;
  return full(sum(x, axes, keep).shape(), end, x.dtype(), x.device());
}

void give_reduced(NodeCall& call, AxesReduction fold) {
  const Tensor x = call.input(0);
  std::vector<int> axes = axes_among(call.list_or_input("axes", 1), x.rank());
  if (axes.empty() && call.integer("noop_with_empty_axes") == 0) {
    for (int axis = 0; axis < x.rank(); ++axis) axes.push_back(axis);
  }
  call.give(in_dtype(fold(x, axes, call.integer("keepdims", 1) != 0), x.dtype()));
}

template <AxesReduction kFold>
void run_reduce(NodeCall& call) {
  give_reduced(call, kFold);
}

// It counts the elements of a shape.
void run_reduce_prod(NodeCall& call) {
  const Numbers* x = call.known(0);
  if (x == nullptr || x->dtype != DType::i64 || x->shape.rank() != 1 || call.integer("noop_with_empty_axes") != 0) {
    return give_reduced(call, prod);
  }
  axes_among(call.list_or_input("axes", 1), 1);
  std::uint64_t product = 1;
  for (const Scalar value : x->values) product *= static_cast<std::uint64_t>(value.integer());
  call.give(Numbers{DType::i64, call.integer("keepdims", 1) != 0 ? Shape{1} : Shape{}, {held_as(DType::i64, product)}});
}

template <Tensor (*kFind)(const Tensor&, int, bool)>
void run_arg_extreme(NodeCall& call) {
  const Tensor x = call.input(0);
  const int axis = call.axis(0);
  const bool keep = call.integer("keepdims", 1) != 0;
  call.give(call.integer("select_last_index") != 0 ? x.size(axis) - 1 - kFind(flip(x, axis), axis, keep)
                                                   : kFind(x, axis, keep));
}

// Each step combines every element with the one twice as far behind it.
Tensor scanned_by_doubling(Tensor x, int axis, FunctionRef<Tensor(const Tensor&, const Tensor&)> combine) {
  for (std::int64_t gap = 1; gap < x.size(axis); gap *= 2)
    x = concat({slice(x, axis, 0, gap), combine(slice(x, axis, 0, -gap), slice(x, axis, gap))}, axis);
  return x;
}

template <bool kProduct>
void run_cumulative(NodeCall& call) {
  Tensor x = call.input(0);
  const int axis = axis_among(call.number(1).integer(), x.rank());
  const bool reversed = call.integer("reverse") != 0;
  if (reversed) x = flip(x, axis);
  if (call.integer("exclusive") != 0 && x.size(axis) > 0) {
    x = concat({full_like(slice(x, axis, 0, 1), kProduct ? 1 : 0), slice(x, axis, 0, -1)}, axis);
  }
  const auto times = [](const Tensor& a, const Tensor& b) { return a * b; };
  x = in_dtype(kProduct ? scanned_by_doubling(x, axis, times) : cumsum(x, axis), x.dtype());
  call.give(reversed ? flip(x, axis) : x);
}

void run_log_cum_sum_exp(NodeCall& call) {
  const auto combine = [](const Tensor& a, const Tensor& b) {
    return maximum(a, b) + torshq::log1p(torshq::exp(where(a == b, 0, -torshq::abs(a - b))));
  };
  call.give(in_dtype(scanned_by_doubling(in_dtype(call.input(0), DType::f32), call.axis(0), combine), call.dtype(0)));
}

constexpr const char* kReduceAttributes = "axes:I keepdims noop_with_empty_axes";
constexpr const char* kArgAttributes = "axis keepdims select_last_index";

constexpr StandardOp kReductionStandardOps[] = {
    {"ReduceSum", run_reduce<sum>, 1, 2, kReduceAttributes},
    {"ReduceMean", run_reduce<mean_of_any_dtype>, 1, 2, kReduceAttributes},
    {"ReduceMax", run_reduce<extreme_of_any_count<true>>, 1, 2, kReduceAttributes},
    {"ReduceMin", run_reduce<extreme_of_any_count<false>>, 1, 2, kReduceAttributes},
    {"ReduceProd", run_reduce_prod, 1, 2, kReduceAttributes},
    {"ReduceL1", run_reduce<sum_of_magnitudes>, 1, 2, kReduceAttributes},
    {"ReduceL2", run_reduce<torshq::norm>, 1, 2, kReduceAttributes},
    {"ReduceSumSquare", run_reduce<sum_of_squares>, 1, 2, kReduceAttributes},
    {"ReduceLogSum", run_reduce<log_of_sum>, 1, 2, kReduceAttributes},
    {"ReduceLogSumExp", run_reduce<logsumexp>, 1, 2, kReduceAttributes},
    {"ArgMax", run_arg_extreme<argmax>, 1, 1, kArgAttributes},
    {"ArgMin", run_arg_extreme<argmin>, 1, 1, kArgAttributes},
    {"CumSum", run_cumulative<false>, 2, 2, "exclusive reverse"},
    {"CumProd", run_cumulative<true>, 2, 2, "exclusive reverse"},
    {"LogCumSumExp", run_log_cum_sum_exp, 1, 1, "axis"},
};

}  // namespace

Span<StandardOp> reduction_standard_ops() { return {kReductionStandardOps, std::size(kReductionStandardOps)}; }

}  // namespace torshq::detail
