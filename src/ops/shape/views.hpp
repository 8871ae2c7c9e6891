// Other arrangements of a tensor's elements. They copy nothing unless a comment says so.
#pragma once
#include <cstdint>
#include <limits>
#include <vector>

#include "tensor/tensor.hpp"

namespace torshq {

// One extent may be -1. These three copy when strides cannot express the result.
Tensor reshape(const Tensor& x, const Shape& shape);
Tensor flatten(const Tensor& x, int from_axis = 0, int to_axis = -1);
Tensor unflatten(const Tensor& x, int axis, const Shape& extents);
Tensor squeeze(const Tensor& x);
Tensor squeeze(const Tensor& x, int axis);  // an axis whose extent is not 1 stays
Tensor unsqueeze(const Tensor& x, int axis);
Tensor transpose(const Tensor& x, int axis_a, int axis_b);
Tensor permute(const Tensor& x, const Axes& order);
// Broadcasts. An extent of -1 keeps x's.
Tensor expand(const Tensor& x, const Shape& shape);
// A dense, row-major copy. No op needs one; it frees a small view from the large tensor behind it.
Tensor contiguous(const Tensor& x);

// As Python's x[start:end:step]: negative positions count from the end, and both are clamped. The step is positive.
Tensor slice(const Tensor& x, int axis, std::int64_t start, std::int64_t end = std::numeric_limits<std::int64_t>::max(),
             std::int64_t step = 1);
// Throws unless the whole range is there.
Tensor narrow(const Tensor& x, int axis, std::int64_t start, std::int64_t length);
// Removes the axis.
Tensor select(const Tensor& x, int axis, std::int64_t index);
Tensors split(const Tensor& x, std::int64_t size, int axis = 0);  // the last piece may be shorter
Tensors split_with_sizes(const Tensor& x, const std::vector<std::int64_t>& sizes, int axis = 0);
Tensors chunk(const Tensor& x, std::int64_t chunks, int axis = 0);
Tensors unbind(const Tensor& x, int axis = 0);

// These copy.
Tensor concat(const Tensors& pieces, int axis);
Tensor stack(const Tensors& pieces, int axis = 0);
Tensor repeat(const Tensor& x, const Shape& repeats);
// x with `update` in place of the slice that begins at `start`.
Tensor slice_update(const Tensor& x, const Tensor& update, int axis, std::int64_t start, std::int64_t step = 1);
// The same at an offset that is data (one i32 or i64), so that one plan serves every position of a key-value cache. In
// deferred mode x's memory is reused, if x is no longer held when the work is launched.
Tensor slice_update(const Tensor& x, const Tensor& update, int axis, const Tensor& offset);

}  // namespace torshq
