// Reductions over a whole tensor or over axes.
#pragma once
#include "tensor/tensor.hpp"

namespace torshq {

// Sums and products of integers are i64.
Tensor sum(const Tensor& x);
Tensor sum(const Tensor& x, const Axes& axes, bool keepdim = false);
Tensor prod(const Tensor& x);
Tensor prod(const Tensor& x, const Axes& axes, bool keepdim = false);
Tensor mean(const Tensor& x);
Tensor mean(const Tensor& x, const Axes& axes, bool keepdim = false);
// Both divide by n - correction. PyTorch's var() and std() have a correction of 1.
Tensor variance(const Tensor& x);
Tensor variance(const Tensor& x, const Axes& axes, bool keepdim = false, int correction = 0);
Tensor stddev(const Tensor& x);
Tensor stddev(const Tensor& x, const Axes& axes, bool keepdim = false, int correction = 0);
// The Euclidean norm.
Tensor norm(const Tensor& x);
Tensor norm(const Tensor& x, const Axes& axes, bool keepdim = false);
Tensor logsumexp(const Tensor& x);
Tensor logsumexp(const Tensor& x, const Axes& axes, bool keepdim = false);

// NaN if any element is. Equal extremes share the gradient.
Tensor amax(const Tensor& x);
Tensor amax(const Tensor& x, const Axes& axes, bool keepdim = false);
Tensor amin(const Tensor& x);
Tensor amin(const Tensor& x, const Axes& axes, bool keepdim = false);
// i64: the first NaN, else the first of the extremes.
Tensor argmax(const Tensor& x);
Tensor argmax(const Tensor& x, int axis, bool keepdim = false);
Tensor argmin(const Tensor& x);
Tensor argmin(const Tensor& x, int axis, bool keepdim = false);

Tensor any(const Tensor& x);
Tensor any(const Tensor& x, const Axes& axes, bool keepdim = false);
Tensor all(const Tensor& x);
Tensor all(const Tensor& x, const Axes& axes, bool keepdim = false);

// These read their operands. Shapes must match, and NaN equals nothing.
bool equal(const Tensor& a, const Tensor& b);
bool allclose(const Tensor& a, const Tensor& b, double rtol = 1e-5, double atol = 1e-8);

}  // namespace torshq
