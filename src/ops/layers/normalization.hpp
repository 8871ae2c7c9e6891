// Normalization and softmax. Every weight and bias is optional.
#pragma once
#include <cstdint>

#include "tensor/tensor.hpp"

namespace torshq {

// x is [n, c, ...]. In training it uses the batch's statistics, and assigns the running ones if they are defined, with
// the unbiased variance. Otherwise it is x * a[c] + b[c], from the running ones. Those get no gradient.
Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight = {},
                  const Tensor& bias = {}, bool training = false, float momentum = 0.1F, float eps = 1e-5F);
// Over the last axes, which must be `normalized_shape`.
Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {}, const Tensor& bias = {},
                  float eps = 1e-5F);
// The default eps is f32's, as in PyTorch.
Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight = {}, float eps = 0x1p-23F);
// x is [n, c, ...]; the weight and the bias are [c]. With c groups it is instance normalization.
Tensor group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight = {}, const Tensor& bias = {},
                  float eps = 1e-5F);

// Where every element along the axis is -infinity, softmax gives zeros and log_softmax -infinity.
Tensor softmax(const Tensor& x, int axis = -1);
Tensor log_softmax(const Tensor& x, int axis = -1);

}  // namespace torshq
