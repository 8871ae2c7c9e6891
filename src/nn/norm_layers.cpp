#include "nn/norm_layers.hpp"

#include "nn/layer_support.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/shape/creation.hpp"

namespace torshq::detail::bases {

BatchNorm::BatchNorm(int spatial_axes, std::int64_t channels, float eps, float momentum, bool affine)
    : spatial_axes_(spatial_axes), eps_(eps), momentum_(momentum) {
  const Shape shape = {positive_size("BatchNorm", "the channels", channels)};
  if (affine) add_weights(ones(shape), zeros(shape));
  running_mean_ = add_buffer("running_mean", zeros(shape));
  running_var_ = add_buffer("running_var", ones(shape));
}

Tensor BatchNorm::forward(const Tensor& x) {
  if (spatial_axes_ == 1 && x.rank() != 2 && x.rank() != 3) {
    fail(running_layer("BatchNorm1d"), ": it takes [n, c] or [n, c, length], not ", x.shape());
  }
  if (spatial_axes_ == 2 && x.rank() != 4) {
    fail(running_layer("BatchNorm2d"), ": it takes [n, c, h, w], not ", x.shape());
  }
  return batch_norm(x, running_mean_, running_var_, weight(), bias(), learns_statistics(*this), momentum_, eps_);
}

}  // namespace torshq::detail::bases

namespace torshq::nn {
namespace {

const Shape& checked_normalized_shape(const char* layer, const Shape& shape) {
  if (shape.empty()) detail::fail(layer, ": the normalized shape has no axis");
  for (const std::int64_t extent : shape) detail::positive_size(layer, "each normalized extent", extent);
  return shape;
}

}  // namespace

LayerNorm::LayerNorm(const Shape& normalized_shape, float eps, bool affine, bool bias)
    : normalized_shape_(checked_normalized_shape("LayerNorm", normalized_shape)), eps_(eps) {
  if (affine) add_weights(ones(normalized_shape), bias ? zeros(normalized_shape) : Tensor());
}

Tensor LayerNorm::forward(const Tensor& x) { return layer_norm(x, normalized_shape_, weight(), bias(), eps_); }

RMSNorm::RMSNorm(const Shape& normalized_shape, float eps, bool affine)
    : normalized_shape_(checked_normalized_shape("RMSNorm", normalized_shape)), eps_(eps) {
  if (affine) add_weights(ones(normalized_shape), {});
}

Tensor RMSNorm::forward(const Tensor& x) { return rms_norm(x, normalized_shape_, weight(), eps_); }

GroupNorm::GroupNorm(std::int64_t groups, std::int64_t channels, float eps, bool affine)
    : groups_(detail::positive_size("GroupNorm", "the groups", groups)), eps_(eps) {
  if (detail::positive_size("GroupNorm", "the channels", channels) % groups != 0) {
    detail::fail("GroupNorm: ", channels, " channels do not divide into ", groups, " groups");
  }
  if (affine) add_weights(ones({channels}), zeros({channels}));
}

Tensor GroupNorm::forward(const Tensor& x) { return group_norm(x, groups_, weight(), bias(), eps_); }

}  // namespace torshq::nn
