// Activation functions and dropout.
#pragma once
#include "tensor/tensor.hpp"

namespace torshq {

enum class GeluForm { exact, tanh };

Tensor relu(const Tensor& x);
Tensor relu6(const Tensor& x);
Tensor hardtanh(const Tensor& x, float lo = -1, float hi = 1);
Tensor leaky_relu(const Tensor& x, float negative_slope = 0.01F);
Tensor elu(const Tensor& x, float alpha = 1);
Tensor selu(const Tensor& x);
Tensor gelu(const Tensor& x, GeluForm form = GeluForm::exact);
Tensor silu(const Tensor& x);
Tensor mish(const Tensor& x);
Tensor sigmoid(const Tensor& x);
Tensor logsigmoid(const Tensor& x);
Tensor hardsigmoid(const Tensor& x);
Tensor hardswish(const Tensor& x);
Tensor softplus(const Tensor& x);
Tensor softsign(const Tensor& x);
// The first half along the axis, times the sigmoid of the second.
Tensor glu(const Tensor& x, int axis = -1);

Tensor dropout(const Tensor& x, float probability, bool training);

}  // namespace torshq
