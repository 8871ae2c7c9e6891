#include "nn/layers.hpp"

#include "nn/layer_support.hpp"
#include "ops/layers/convolution.hpp"
#include "ops/layers/products.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail::bases {

void WeightedLayer::add_weights(const Tensor& weight, const Tensor& bias) {
  if (weight.defined()) weight_ = add_parameter("weight", weight);
  if (bias.defined()) bias_ = add_parameter("bias", bias);
}

void WeightedLayer::add_random_weights(const Shape& weight_shape, std::int64_t bias_size) {
  check_extents("a layer's weight", weight_shape);
  const std::int64_t fan_in = weight_shape.numel() / weight_shape[0];
  const Tensor initial = uniform_for_fan_in(fan_in, weight_shape);
  add_weights(initial, bias_size > 0 ? uniform_for_fan_in(fan_in, {bias_size}) : Tensor());
}

}  // namespace torshq::detail::bases

namespace torshq::nn {
namespace {

void require_convolution_sizes(const char* layer, std::int64_t in, std::int64_t out, int groups, Size2d kernel,
                               Size2d stride, Size2d dilation) {
  detail::positive_size(layer, "the input channels", in);
  detail::positive_size(layer, "the output channels", out);
  detail::positive_size(layer, "the groups", groups);
  for (const int size : {kernel.height, kernel.width}) detail::positive_size(layer, "the kernel size", size);
  for (const int size : {stride.height, stride.width}) detail::positive_size(layer, "the stride", size);
  for (const int size : {dilation.height, dilation.width}) detail::positive_size(layer, "the dilation", size);
  if (in % groups != 0 || out % groups != 0) {
    detail::fail(layer, ": ", in, " input and ", out, " output channels do not divide into ", groups, " groups");
  }
}

void require_weight_matrix(const char* layer, const Tensor& weight) {
  if (!weight.defined()) detail::fail(layer, ": the weight is undefined");
  if (weight.rank() != 2) detail::fail(layer, ": the weight must have 2 axes, but has shape ", weight.shape());
}

void require_padding_row(std::int64_t padding_index, std::int64_t rows) {
  if (padding_index < -1 || padding_index >= rows) {
    detail::fail("Embedding: the padding index ", padding_index, " is not one of ", rows, " rows");
  }
}

Tensor initial_embedding(std::int64_t rows, std::int64_t width, std::int64_t padding_index) {
  require_padding_row(padding_index, detail::positive_size("Embedding", "the rows", rows));
  const Tensor table = randn({rows, detail::positive_size("Embedding", "the width", width)});
  return padding_index < 0 ? table : slice_update(table, zeros({1, width}), 0, padding_index);
}

}  // namespace

Linear::Linear(std::int64_t in, std::int64_t out, bool bias) {
  add_random_weights(
      {detail::positive_size("Linear", "the outputs", out), detail::positive_size("Linear", "the inputs", in)},
      bias ? out : 0);
}

Linear::Linear(const Tensor& weight, const Tensor& bias) {
  require_weight_matrix("Linear", weight);
  if (bias.defined() && bias.shape() != Shape{weight.size(0)}) {
    detail::fail("Linear: a weight of shape ", weight.shape(), " cannot have a bias of shape ", bias.shape());
  }
  add_weights(weight, bias);
}

Tensor Linear::forward(const Tensor& x) { return linear(x, weight(), bias()); }

Conv1d::Conv1d(std::int64_t in, std::int64_t out, int kernel, int stride, Padding1d padding, int dilation, int groups,
               bool bias)
    : stride_(stride), padding_(padding), dilation_(dilation), groups_(groups) {
  require_convolution_sizes("Conv1d", in, out, groups, kernel, stride, dilation);
  add_random_weights({out, in / groups, kernel}, bias ? out : 0);
}

Tensor Conv1d::forward(const Tensor& x) { return conv1d(x, weight(), bias(), stride_, padding_, dilation_, groups_); }

Conv2d::Conv2d(std::int64_t in, std::int64_t out, Size2d kernel, Size2d stride, Padding2d padding, Size2d dilation,
               int groups, bool bias)
    : stride_(stride), padding_(padding), dilation_(dilation), groups_(groups) {
  require_convolution_sizes("Conv2d", in, out, groups, kernel, stride, dilation);
  add_random_weights({out, in / groups, kernel.height, kernel.width}, bias ? out : 0);
}

Tensor Conv2d::forward(const Tensor& x) { return conv2d(x, weight(), bias(), stride_, padding_, dilation_, groups_); }

ConvTranspose2d::ConvTranspose2d(std::int64_t in, std::int64_t out, Size2d kernel, Size2d stride, Padding2d padding,
                                 Size2d output_padding, int groups, bool bias, Size2d dilation)
    : stride_(stride), padding_(padding), output_padding_(output_padding), dilation_(dilation), groups_(groups) {
  require_convolution_sizes("ConvTranspose2d", in, out, groups, kernel, stride, dilation);
  add_random_weights({in, out / groups, kernel.height, kernel.width}, bias ? out : 0);
}

Tensor ConvTranspose2d::forward(const Tensor& x) {
  return conv_transpose2d(x, weight(), bias(), stride_, padding_, output_padding_, groups_, dilation_);
}

Embedding::Embedding(std::int64_t rows, std::int64_t width, std::int64_t padding_index)
    : Embedding(initial_embedding(rows, width, padding_index), padding_index) {}

Embedding::Embedding(const Tensor& weight, std::int64_t padding_index) : padding_index_(padding_index) {
  require_weight_matrix("Embedding", weight);
  require_padding_row(padding_index, weight.size(0));
  add_weights(weight, {});
}

Tensor Embedding::forward(const Tensor& indices) { return embedding(indices, weight(), padding_index_); }

}  // namespace torshq::nn
