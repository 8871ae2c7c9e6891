// Normalization layers. Weights start as ones and biases as zeros; without `affine` there are neither.
#pragma once
#include <cstdint>

#include "nn/layers.hpp"

namespace torshq::detail::bases {

// Buffers: running_mean, running_var.
class BatchNorm : public WeightedLayer {
 public:
  Tensor running_mean() const { return running_mean_; }
  Tensor running_var() const { return running_var_; }

 protected:
  BatchNorm(int spatial_axes, std::int64_t channels, float eps, float momentum, bool affine);
  Tensor forward(const Tensor& x) override;

 private:
  int spatial_axes_;
  float eps_, momentum_;
  Tensor running_mean_, running_var_;
};

}  // namespace torshq::detail::bases

namespace torshq::nn {

class BatchNorm1d : public detail::bases::BatchNorm {  // [n, c] or [n, c, length]
 public:
  explicit BatchNorm1d(std::int64_t channels, float eps = 1e-5F, float momentum = 0.1F, bool affine = true)
      : BatchNorm(1, channels, eps, momentum, affine) {}
};

class BatchNorm2d : public detail::bases::BatchNorm {  // [n, c, h, w]
 public:
  explicit BatchNorm2d(std::int64_t channels, float eps = 1e-5F, float momentum = 0.1F, bool affine = true)
      : BatchNorm(2, channels, eps, momentum, affine) {}
};

class LayerNorm : public detail::bases::WeightedLayer {
 public:
  // The size of the last axis, or a Shape for several.
  explicit LayerNorm(std::int64_t width, float eps = 1e-5F, bool affine = true, bool bias = true)
      : LayerNorm(Shape{width}, eps, affine, bias) {}
  explicit LayerNorm(const Shape& normalized_shape, float eps = 1e-5F, bool affine = true, bool bias = true);
  LayerNorm(LayerNorm&) = delete;  // were it const, GCC would find LayerNorm({4, 5}) ambiguous

 protected:
  Tensor forward(const Tensor& x) override;

 private:
  Shape normalized_shape_;
  float eps_;
};

class RMSNorm : public detail::bases::WeightedLayer {
 public:
  explicit RMSNorm(std::int64_t width, float eps = 0x1p-23F, bool affine = true) : RMSNorm(Shape{width}, eps, affine) {}
  explicit RMSNorm(const Shape& normalized_shape, float eps = 0x1p-23F, bool affine = true);
  RMSNorm(RMSNorm&) = delete;  // as in LayerNorm

 protected:
  Tensor forward(const Tensor& x) override;

 private:
  Shape normalized_shape_;
  float eps_;
};

class GroupNorm : public detail::bases::WeightedLayer {
 public:
  GroupNorm(std::int64_t groups, std::int64_t channels, float eps = 1e-5F, bool affine = true);

 protected:
  Tensor forward(const Tensor& x) override;

 private:
  std::int64_t groups_;
  float eps_;
};

}  // namespace torshq::nn
