#include "ops/pointwise/reductions.hpp"

#include <algorithm>
#include <limits>

#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reduction_ops.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "plan/queue.hpp"
#include "tensor/lowering.hpp"

namespace torshq {
namespace detail {
namespace {

using ReduceKind = ReduceOp::Kind;

Shape reduced_shape(const Shape& shape, AxisMask axes, bool keepdim) {
  Shape result;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const bool is_reduced = (axes >> axis & 1U) != 0;
    if (keepdim || !is_reduced) result.push_back(is_reduced ? 1 : shape[axis]);
  }
  return result;
}

std::int64_t reduced_count(const Shape& shape, AxisMask axes) { return reduced_shape(shape, ~axes, false).numel(); }

// Folds in the same positions as the op, keeping the axes, and in f32 or i64 where it adds or multiplies.
class AxisFolder {
 public:
  AxisFolder(AxisMask axes, const Shape& shape) : axes_(axes), count_(reduced_count(shape, axes)) {}

  Tensor operator()(const Tensor& x, Fold kind) const {
    const Value& value = value_of(x);
    MapBuilder map({&value}, axes_);
    Tensor result = TensorAccess::make(map.fold(map.load(value), kind));
    map.submit();
    return result;
  }
  Tensor sum(const Tensor& x) const { return (*this)(x, Fold::sum); }
  Tensor mean(const Tensor& x) const { return sum(x) / count_; }
  std::int64_t freedom(int correction) const { return std::max<std::int64_t>(count_ - correction, 0); }

  // Which of two zeros wins depends on the order, so an exact extreme is never -0.
  Tensor extreme(const Tensor& x, Fold kind) const {
    const Tensor found = (*this)(x, kind);
    return graph_thread().exact && is_floating(found.dtype()) ? found + 0 : found;
  }

  // The second term takes back the error of the rounded mean.
  Tensor variance(const Tensor& x, int correction) const {
    const Tensor centered = x - mean(x);
    const Tensor squares = sum(square(centered));
    return clamp_min(squares - square(sum(centered)) / count_, 0) / freedom(correction);
  }

  Tensor logsumexp(const Tensor& x) const {
    const Tensor largest = (*this)(x, Fold::max);
    const Tensor shift = where(isfinite(largest), largest, 0);
    return log(sum(exp(x - shift))) + shift;
  }

  Tensor place_of(const Tensor& x, Fold kind) const {
    const Tensor wins = logical_or(x == (*this)(x, kind), isnan(x));
    const Tensor places = reshape(arange(count_, x.device()), reduced_shape(x.shape(), ~axes_, true));
    Tensor first = (*this)(where(wins, places, count_), Fold::min);
    value_of(first).buffer->bounds = IntegerBounds{0, count_ - 1};
    return first;
  }

 private:
  AxisMask axes_;
  std::int64_t count_;
};

Tensor reduce_keeping_axes(const ReduceOp& op, const Tensor& x) {
  const AxisFolder fold(op.axes, x.shape());
  switch (op.kind) {
    case ReduceKind::sum: return fold.sum(x);
    case ReduceKind::prod: return fold(x, Fold::product);
    case ReduceKind::mean: return fold.mean(x);
    case ReduceKind::variance: return fold.variance(x, op.correction);
    case ReduceKind::stddev: return sqrt(fold.variance(x, op.correction));
    case ReduceKind::norm: return sqrt(fold.sum(square(x.to(DType::f32))));
    case ReduceKind::logsumexp: return fold.logsumexp(x.to(DType::f32));
    case ReduceKind::amax: return fold.extreme(x, Fold::max);
    case ReduceKind::amin: return fold.extreme(x, Fold::min);
    case ReduceKind::argmax: return fold.place_of(x, Fold::max);
    case ReduceKind::argmin: return fold.place_of(x, Fold::min);
    case ReduceKind::any: return fold(x.to(DType::boolean), Fold::max);
    case ReduceKind::all: break;
  }
  return fold(x.to(DType::boolean), Fold::min);
}

// The derivative of the result by each element, for the kinds that save x.
Tensor reduction_slope(const ReduceOp& op, const Tensor& x, const Tensor& y) {
  const auto reduce = [&](ReduceKind kind, const Tensor& terms) {
    ReduceOp other;
    other.kind = kind;
    other.axes = op.axes;
    other.keepdim = true;
    return apply_one(other, {terms});
  };
  const std::int64_t freedom = AxisFolder(op.axes, x.shape()).freedom(op.correction);
  switch (op.kind) {
    case ReduceKind::prod: {  // dividing the product by the element would fail at zeros
      const Tensor is_zero = x == 0;
      const Tensor nonzero = where(is_zero, 1, x);
      return where(reduce(ReduceKind::sum, is_zero) == is_zero, reduce(ReduceKind::prod, nonzero) / nonzero, 0);
    }
    case ReduceKind::variance: return (x - reduce(ReduceKind::mean, x)) * 2 / freedom;
    case ReduceKind::stddev: return where(y == 0, 0, (x - reduce(ReduceKind::mean, x)) / (y * freedom));
    case ReduceKind::norm: return where(y == 0, 0, x / y);
    case ReduceKind::logsumexp: return where(x == -std::numeric_limits<float>::infinity(), 0, exp(x - y));
    default: {
      const Tensor wins = logical_or(x == y, isnan(x)).to(DType::f32);
      return wins / reduce(ReduceKind::sum, wins);
    }
  }
}

Tensor apply_reduction(ReduceKind kind, const Tensor& x, const Axes* axes, bool keepdim, int correction = 0) {
  ReduceOp op;
  op.kind = kind;
  op.keepdim = keepdim;
  op.correction = correction;
  const Shape& shape = value_of(x, op.name()).shape();
  if (axes == nullptr) op.axes = (1U << shape.size()) - 1;
  for (std::size_t place = 0; axes != nullptr && place < axes->list().size(); ++place) {
    const int axis = checked_axis(op.name(), axes->list()[place], shape);
    if ((op.axes >> axis & 1U) != 0) fail(op.name(), ": axis ", axis, " of shape ", shape, " is named twice");
    op.axes |= 1U << axis;
  }
  return apply_one(op, {&x, 1});
}

void require_comparable(const char* op, const Tensor& a, const Tensor& b) {
  if (value_of(a, op).device().device != value_of(b, op).device().device) {
    fail(op, ": the tensors are on different devices, ", a.device(), " and ", b.device());
  }
}

}  // namespace

const char* ReduceOp::name() const {
  static constexpr const char* kNames[] = {"sum",  "prod", "mean",   "variance", "stddev", "norm", "logsumexp",
                                           "amax", "amin", "argmax", "argmin",   "any",    "all"};
  return kNames[static_cast<int>(kind)];
}

void ReduceOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  if (axes >> x.rank() != 0) fail(call.op, ": shape ", x.shape(), " lacks an axis that is to be reduced");
  if (kind >= Kind::mean && kind <= Kind::logsumexp) require_floating(call.op, "the input", x);
  if (kind >= Kind::amax && kind <= Kind::argmin && reduced_count(x.shape(), axes) == 0) {
    fail(call.op, ": there are no elements to choose from in shape ", x.shape());
  }
  Value result = value_of(reduce_keeping_axes(*this, call.inputs[0]));
  if (is_floating(result.dtype)) result = converted(result, x.dtype);
  call.give(keepdim ? result : reshaped(result, reduced_shape(x.shape(), axes, false)));
}

void ReduceOp::derive(Derivation& step) const {
  const Shape& shape = step.shape(0);
  const auto with_axes = [&](const Tensor& reduced) {
    return keepdim || !reduced.defined() ? reduced : reshape(reduced, reduced_shape(shape, axes, true));
  };
  const Tensor grad = with_axes(step.grad());
  if (kind == Kind::sum) return step.add(0, expand(grad, shape));
  if (kind == Kind::mean) return step.add(0, expand(grad / reduced_count(shape, axes), shape));
  step.add(0, reduction_slope(*this, step.input(0), with_axes(step.result(0))) * grad);
}

Tensor sum_to_shape(const Tensor& x, const Shape& shape) {
  const Shape& from = value_of(x).shape();
  ReduceOp op;
  for (int axis = -from.rank(); axis < 0; ++axis) {
    if (from[axis] != (axis < -shape.rank() ? 1 : shape[axis])) op.axes |= 1U << (axis + from.rank());
  }
  const Tensor summed = op.axes == 0 ? x : apply_one(op, {&x, 1});
  return value_of(summed).shape() == shape ? summed : reshape(summed, shape);
}

}  // namespace detail

#define TORSHQ_REDUCTION(function)                                                   \
  Tensor function(const Tensor& x) {                                                 \
    return detail::apply_reduction(detail::ReduceKind::function, x, nullptr, false); \
  }                                                                                  \
  Tensor function(const Tensor& x, const Axes& axes, bool keepdim) {                 \
    return detail::apply_reduction(detail::ReduceKind::function, x, &axes, keepdim); \
  }
TORSHQ_REDUCTION(sum)
TORSHQ_REDUCTION(prod)
TORSHQ_REDUCTION(mean)
TORSHQ_REDUCTION(norm)
TORSHQ_REDUCTION(logsumexp)
TORSHQ_REDUCTION(amax)
TORSHQ_REDUCTION(amin)
TORSHQ_REDUCTION(any)
TORSHQ_REDUCTION(all)
#undef TORSHQ_REDUCTION

Tensor variance(const Tensor& x) { return detail::apply_reduction(detail::ReduceKind::variance, x, nullptr, false); }
Tensor variance(const Tensor& x, const Axes& axes, bool keepdim, int correction) {
  return detail::apply_reduction(detail::ReduceKind::variance, x, &axes, keepdim, correction);
}
Tensor stddev(const Tensor& x) { return detail::apply_reduction(detail::ReduceKind::stddev, x, nullptr, false); }
Tensor stddev(const Tensor& x, const Axes& axes, bool keepdim, int correction) {
  return detail::apply_reduction(detail::ReduceKind::stddev, x, &axes, keepdim, correction);
}

Tensor argmax(const Tensor& x) { return argmax(flatten(x), 0); }
Tensor argmax(const Tensor& x, int axis, bool keepdim) {
  const Axes axes(axis);
  return detail::apply_reduction(detail::ReduceKind::argmax, x, &axes, keepdim);
}
Tensor argmin(const Tensor& x) { return argmin(flatten(x), 0); }
Tensor argmin(const Tensor& x, int axis, bool keepdim) {
  const Axes axes(axis);
  return detail::apply_reduction(detail::ReduceKind::argmin, x, &axes, keepdim);
}

bool equal(const Tensor& a, const Tensor& b) {
  detail::require_comparable("equal", a, b);
  return a.shape() == b.shape() && all(a == b).item<bool>();
}

bool allclose(const Tensor& a, const Tensor& b, double rtol, double atol) {
  detail::require_comparable("allclose", a, b);
  if (a.shape() != b.shape()) return false;
  const Tensor first = a.detach().to(DType::f32);
  const Tensor second = b.detach().to(DType::f32);
  const Tensor is_close = logical_and(abs(first - second) <= abs(second) * rtol + atol, isfinite(second));
  return all(logical_or(first == second, is_close)).item<bool>();
}

}  // namespace torshq
