// Arithmetic, comparisons and mathematical functions, element by element.
//
// Operands broadcast as in NumPy, and dtypes promote as in PyTorch: boolean, then integers, then floats, the wider
// winning. Division and the mathematical functions make integers f32.
#pragma once
#include <type_traits>
#include <utility>

#include "tensor/tensor.hpp"

namespace torshq {

// An operand that may be either. At least one operand of a call is a tensor.
class TensorOrScalar {
 public:
  TensorOrScalar(Tensor value) : tensor_(std::move(value)) {}
  TensorOrScalar(Scalar value) : scalar_(value), is_scalar_(true) {}
  template <class Number, std::enable_if_t<std::is_arithmetic_v<Number>, int> = 0>
  TensorOrScalar(Number value) : TensorOrScalar(Scalar(value)) {}

  bool is_scalar() const { return is_scalar_; }
  const Tensor& tensor() const { return tensor_; }
  Scalar scalar() const { return scalar_; }

 private:
  Tensor tensor_;
  Scalar scalar_ = 0;
  bool is_scalar_ = false;
};

Tensor add(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor sub(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor mul(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor div(const TensorOrScalar& a, const TensorOrScalar& b);
// Of integers these three give integers, and 0 where b is 0.
Tensor trunc_divide(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor fmod(const TensorOrScalar& a, const TensorOrScalar& b);       // has the sign of a
Tensor remainder(const TensorOrScalar& a, const TensorOrScalar& b);  // has the sign of b
// Two integer tensors give exact integers, with a negative power truncated. So does an integer tensor by a non-negative
// integer. Other integers give f32.
Tensor pow(const TensorOrScalar& base, const TensorOrScalar& exponent);
Tensor minimum(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor maximum(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor atan2(const TensorOrScalar& y, const TensorOrScalar& x);
Tensor clamp(const Tensor& x, const TensorOrScalar& lo, const TensorOrScalar& hi);
Tensor clamp_min(const Tensor& x, const TensorOrScalar& lo);
Tensor clamp_max(const Tensor& x, const TensorOrScalar& hi);
Tensor where(const Tensor& condition, const TensorOrScalar& a, const TensorOrScalar& b);
Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value);

// These give boolean tensors.
Tensor eq(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor ne(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor lt(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor le(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor gt(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor ge(const TensorOrScalar& a, const TensorOrScalar& b);
Tensor logical_and(const Tensor& a, const Tensor& b);
Tensor logical_or(const Tensor& a, const Tensor& b);
Tensor logical_xor(const Tensor& a, const Tensor& b);
Tensor logical_not(const Tensor& x);
Tensor isnan(const Tensor& x);
Tensor isinf(const Tensor& x);
Tensor isfinite(const Tensor& x);

Tensor neg(const Tensor& x);
Tensor abs(const Tensor& x);
Tensor sign(const Tensor& x);
Tensor floor(const Tensor& x);
Tensor ceil(const Tensor& x);
Tensor round(const Tensor& x);  // half to even
Tensor trunc(const Tensor& x);
Tensor square(const Tensor& x);
Tensor reciprocal(const Tensor& x);
Tensor sqrt(const Tensor& x);
Tensor rsqrt(const Tensor& x);
Tensor exp(const Tensor& x);
Tensor expm1(const Tensor& x);
Tensor log(const Tensor& x);
Tensor log1p(const Tensor& x);
Tensor log2(const Tensor& x);
Tensor log10(const Tensor& x);
Tensor sin(const Tensor& x);
Tensor cos(const Tensor& x);
Tensor tan(const Tensor& x);
Tensor asin(const Tensor& x);
Tensor acos(const Tensor& x);
Tensor atan(const Tensor& x);
Tensor sinh(const Tensor& x);
Tensor cosh(const Tensor& x);
Tensor tanh(const Tensor& x);
Tensor erf(const Tensor& x);

#define TORSHQ_OPERATOR(symbol, function)                                                           \
  TORSHQ_INLINE Tensor operator symbol(const Tensor& a, const Tensor& b) { return function(a, b); } \
  TORSHQ_INLINE Tensor operator symbol(const Tensor& a, Scalar b) { return function(a, b); }        \
  TORSHQ_INLINE Tensor operator symbol(Scalar a, const Tensor& b) { return function(a, b); }
TORSHQ_OPERATOR(+, add)
TORSHQ_OPERATOR(-, sub)
TORSHQ_OPERATOR(*, mul)
TORSHQ_OPERATOR(/, div)
TORSHQ_OPERATOR(==, eq)
TORSHQ_OPERATOR(!=, ne)
TORSHQ_OPERATOR(<, lt)
TORSHQ_OPERATOR(<=, le)
TORSHQ_OPERATOR(>, gt)
TORSHQ_OPERATOR(>=, ge)
#undef TORSHQ_OPERATOR
TORSHQ_INLINE Tensor operator-(const Tensor& x) { return neg(x); }

}  // namespace torshq
