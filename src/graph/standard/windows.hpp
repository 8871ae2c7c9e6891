// Sliding windows over any number of axes, taken tap by tap. It is for what the pooling kernels lack.
#pragma once
#include "graph/node_call.hpp"

namespace torshq::detail {

// A node's window along one of the axes that follow the batch and the channels.
struct AxisWindow {
  // One for each extent, from the node's strides, dilations and padding.
  static std::vector<AxisWindow> of(const NodeCall& call, const Shape& extents, const Integers& sizes);
  // For each tap, the elements that it meets. `filler` stands in the padding.
  Tensors taps(const Tensor& x, Scalar filler) const;

  int axis;
  std::int64_t extent, size, stride, dilation, before, after, count;
};

Tensor dilated_window_means(const NodeCall& call);
// The second output of a MaxPool.
Tensor places_of_window_maxima(const NodeCall& call);

}  // namespace torshq::detail
