// Layers with no parameters: activations, pooling, reshaping and dropout. Each calls the op of the same name.
#pragma once
#include <functional>

#include "ops/layers/normalization.hpp"
#include "ops/layers/pooling.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/views.hpp"
#include "runtime/module.hpp"

namespace torshq::nn {

// Any function of one tensor, as a layer.
class Lambda : public Module {
 public:
  explicit Lambda(std::function<Tensor(const Tensor&)> function);

 protected:
  Tensor forward(const Tensor& x) override { return function_(x); }

 private:
  detail::ModuleEntry entry_of_one_input() const final { return detail::ModuleEntry::forward_many; }

  std::function<Tensor(const Tensor&)> function_;
};

class Dropout : public Module {
 public:
  explicit Dropout(float probability = 0.5F);

 protected:
  Tensor forward(const Tensor& x) override { return dropout(x, probability_, is_training()); }

 private:
  detail::ModuleEntry entry_of_one_input() const final { return detail::ModuleEntry::forward_many; }

  float probability_;
};

// Were the deleted copy's argument const, GCC would find MaxPool2d({2, 3}) ambiguous.
#define TORSHQ_LAYER(Name, parameters, result)                                              \
  class Name : public Lambda {                                                              \
   public:                                                                                  \
    explicit Name parameters : Lambda([=](const Tensor& x) -> Tensor { return result; }) {} \
    Name(Name&) = delete;                                                                   \
  }

TORSHQ_LAYER(Identity, (), x);
TORSHQ_LAYER(Flatten, (int from_axis = 1, int to_axis = -1), flatten(x, from_axis, to_axis));
TORSHQ_LAYER(Unflatten, (int axis, const Shape& extents), unflatten(x, axis, extents));

TORSHQ_LAYER(ReLU, (), relu(x));
TORSHQ_LAYER(ReLU6, (), relu6(x));
TORSHQ_LAYER(LeakyReLU, (float negative_slope = 0.01F), leaky_relu(x, negative_slope));
TORSHQ_LAYER(ELU, (float alpha = 1), elu(x, alpha));
TORSHQ_LAYER(SELU, (), selu(x));
TORSHQ_LAYER(GELU, (GeluForm form = GeluForm::exact), gelu(x, form));
TORSHQ_LAYER(SiLU, (), silu(x));
TORSHQ_LAYER(Mish, (), mish(x));
TORSHQ_LAYER(Sigmoid, (), sigmoid(x));
TORSHQ_LAYER(LogSigmoid, (), logsigmoid(x));
TORSHQ_LAYER(Tanh, (), tanh(x));
TORSHQ_LAYER(Hardtanh, (float lo = -1, float hi = 1), hardtanh(x, lo, hi));
TORSHQ_LAYER(Hardsigmoid, (), hardsigmoid(x));
TORSHQ_LAYER(Hardswish, (), hardswish(x));
TORSHQ_LAYER(Softplus, (), softplus(x));
TORSHQ_LAYER(Softsign, (), softsign(x));
TORSHQ_LAYER(GLU, (int axis = -1), glu(x, axis));
TORSHQ_LAYER(Softmax, (int axis = -1), softmax(x, axis));
TORSHQ_LAYER(LogSoftmax, (int axis = -1), log_softmax(x, axis));

// A stride of 0 stands for the kernel's size.
TORSHQ_LAYER(MaxPool1d, (int kernel, int stride = 0, Padding1d padding = 0, int dilation = 1, bool ceil_mode = false),
             max_pool1d(x, kernel, stride, padding, dilation, ceil_mode));
TORSHQ_LAYER(MaxPool2d,
             (Size2d kernel, Size2d stride = 0, Padding2d padding = 0, Size2d dilation = 1, bool ceil_mode = false),
             max_pool2d(x, kernel, stride, padding, dilation, ceil_mode));
TORSHQ_LAYER(AvgPool1d,
             (int kernel, int stride = 0, Padding1d padding = 0, bool ceil_mode = false, bool count_include_pad = true),
             avg_pool1d(x, kernel, stride, padding, ceil_mode, count_include_pad));
TORSHQ_LAYER(AvgPool2d,
             (Size2d kernel, Size2d stride = 0, Padding2d padding = 0, bool ceil_mode = false,
              bool count_include_pad = true),
             avg_pool2d(x, kernel, stride, padding, ceil_mode, count_include_pad));
TORSHQ_LAYER(AdaptiveAvgPool1d, (int output_size), adaptive_avg_pool1d(x, output_size));
TORSHQ_LAYER(AdaptiveAvgPool2d, (Size2d output_size), adaptive_avg_pool2d(x, output_size));
TORSHQ_LAYER(Upsample, (double scale_factor, Interpolation mode = Interpolation::nearest, bool align_corners = false),
             interpolate_by(x, {scale_factor}, mode, align_corners));
#undef TORSHQ_LAYER

}  // namespace torshq::nn
