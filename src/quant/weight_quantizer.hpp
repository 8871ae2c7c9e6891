// Scales and codes for a layer's matrix of weights.
#pragma once
#include "formats/blocks.hpp"
#include "quant/layer_settings.hpp"

namespace torshq::detail {

// Tensors called `blocked` come from blocks().split() of an f32 matrix, and grids broadcast over those.
class WeightQuantizer {
 public:
  WeightQuantizer(const LayerGeometry& geometry, const LayerSettings& settings);

  const Blocks& blocks() const { return blocks_; }
  const CodeRange& codes() const { return codes_; }
  Shape scales_shape() const;  // as in WeightCodes

  // By the settings' range method, and pair-safe. It may read the weights.
  Grid choose(const Tensor& matrix) const;
  // For a training step, on the device: the min-max grid, the binary one, or a ternary one nearer the best than
  // `earlier`.
  Grid follow(const Tensor& blocked, const Grid& earlier = {}) const;
  // With scales raised where the settings ask for it. Differentiable in the scale.
  Grid pair_safe(const Tensor& blocked, const Grid& grid) const;

  WeightCodes encode(const Tensor& blocked, const Grid& grid) const;
  // What encode() was given.
  QParams qparams(const WeightCodes& encoded) const;

 private:
  Grid least_error_grid(const Tensor& blocked) const;
  Grid grid_from_host(const Tensor& matrix) const;
  // Stored codes are signed: stored = code * stretch - shift.
  float stretch() const { return codes_.affine && scheme_.bits() == 1 ? 2 : 1; }
  float shift() const { return codes_.affine ? static_cast<float>(1 << (scheme_.bits() - 1)) : 0; }

  Scheme scheme_;
  Range range_;
  float percentile_;
  bool pair_safe_;
  Shape matrix_shape_;
  Blocks blocks_;
  CodeRange codes_;
};

}  // namespace torshq::detail
