// Picking and moving elements. Indices are i32 or i64, and one that is negative or too large throws.
#pragma once
#include <cstdint>
#include <vector>

#include "tensor/tensor.hpp"

namespace torshq {

// Along axis 1, y[i][j][k] = x[i][indices[i][j][k]][k]. On the other axes the indices are no larger than x.
Tensor gather(const Tensor& x, int axis, const Tensor& indices);
// The axes of the indices, however many, take the place of `axis`.
Tensor index_select(const Tensor& x, int axis, const Tensor& indices);
// Rows of weight [rows, width]. The row `padding_index`, unless that is -1, gets no gradient.
Tensor embedding(const Tensor& indices, const Tensor& weight, std::int64_t padding_index = -1);
// Along axis 1, y = x and then y[i][indices[i][j][k]][k] += source[i][j][k], in the same order on every device.
Tensor scatter_add(const Tensor& x, int axis, const Tensor& indices, const Tensor& source);
// Adds a last axis.
Tensor one_hot(const Tensor& indices, std::int64_t classes, DType dtype = DType::i64);

enum class PadMode { constant, reflect, replicate, circular };
// Amounts come in pairs, before and after, starting from the last axis. A negative one cuts.
Tensor pad(const Tensor& x, const std::vector<std::int64_t>& amounts, PadMode mode = PadMode::constant,
           Scalar value = 0);

Tensor flip(const Tensor& x, const Axes& axes);
// Element i moves to i + shift, and what falls off one end comes back at the other.
Tensor roll(const Tensor& x, std::int64_t shift, int axis);
// On the last two axes: zeros above, or below, a diagonal. A positive one lies above the main diagonal.
Tensor tril(const Tensor& x, std::int64_t diagonal = 0);
Tensor triu(const Tensor& x, std::int64_t diagonal = 0);
// Of integers it is i64.
Tensor cumsum(const Tensor& x, int axis);

}  // namespace torshq
