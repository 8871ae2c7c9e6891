// Convolutions. The batch axis of x may be left out.
#pragma once
#include "ops/layers/window_sizes.hpp"
#include "tensor/tensor.hpp"

namespace torshq {

// x [n, in, length], weight [out, in / groups, k], bias [out].
Tensor conv1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, int stride = 1, Padding1d padding = 0,
              int dilation = 1, int groups = 1);
// x [n, in, h, w], weight [out, in / groups, kh, kw], bias [out].
Tensor conv2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, Size2d stride = 1, Padding2d padding = 0,
              Size2d dilation = 1, int groups = 1);

// The weight is [in, out / groups, k] or [in, out / groups, kh, kw]. Groups come before dilation, as in PyTorch.
Tensor conv_transpose1d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, int stride = 1,
                        Padding1d padding = 0, int output_padding = 0, int groups = 1, int dilation = 1);
Tensor conv_transpose2d(const Tensor& x, const Tensor& weight, const Tensor& bias = {}, Size2d stride = 1,
                        Padding2d padding = 0, Size2d output_padding = 0, int groups = 1, Size2d dilation = 1);

}  // namespace torshq
