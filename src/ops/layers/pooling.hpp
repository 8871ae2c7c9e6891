// Pooling and resizing of [n, c, length] or [n, c, h, w]. Pooling also takes x without its batch axis.
#pragma once
#include <cstdint>
#include <vector>

#include "ops/layers/window_sizes.hpp"
#include "tensor/tensor.hpp"

namespace torshq {

// A stride of 0 stands for the kernel's size. The gradient goes to the first of the largest, or to the first NaN.
Tensor max_pool1d(const Tensor& x, int kernel, int stride = 0, Padding1d padding = 0, int dilation = 1,
                  bool ceil_mode = false);
Tensor max_pool2d(const Tensor& x, Size2d kernel, Size2d stride = 0, Padding2d padding = 0, Size2d dilation = 1,
                  bool ceil_mode = false);

Tensor avg_pool1d(const Tensor& x, int kernel, int stride = 0, Padding1d padding = 0, bool ceil_mode = false,
                  bool count_include_pad = true);
Tensor avg_pool2d(const Tensor& x, Size2d kernel, Size2d stride = 0, Padding2d padding = 0, bool ceil_mode = false,
                  bool count_include_pad = true);

Tensor adaptive_avg_pool1d(const Tensor& x, int output_size);
Tensor adaptive_avg_pool2d(const Tensor& x, Size2d output_size);

// nearest takes element floor(i * in / out), and nearest_exact floor((i + 0.5) * in / out). bilinear is linear along
// each resized axis, however many there are.
enum class Interpolation { nearest, nearest_exact, bilinear };

// `size` has an extent for each axis after the channels. align_corners is for bilinear.
Tensor interpolate(const Tensor& x, const Shape& size, Interpolation mode = Interpolation::nearest,
                   bool align_corners = false);
// PyTorch's interpolate(scale_factor=...): each extent becomes floor(extent * factor), and positions map by the factor
// itself. One factor stands for all axes.
Tensor interpolate_by(const Tensor& x, const std::vector<double>& scale_factors,
                      Interpolation mode = Interpolation::nearest, bool align_corners = false);

}  // namespace torshq
