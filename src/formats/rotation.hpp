// Hadamard rotation. It mixes each run of a layer's input channels, and its weights' columns alike. The product stays
// as it was, while a loud channel or weight is spread over its run.
#pragma once
#include "formats/geometry.hpp"

namespace torshq::detail {

// The channels in a run: the greatest power of 2, up to 32, that divides them. 0 if the layer has no rotation.
int rotation_size(const LayerGeometry& geometry);
// Orthogonal, f32 [size, size]. Undefined for 0.
Tensor hadamard_rotation(int size, Device device);

// Each run along the last axis, times the rotation. Both give x itself if that is undefined.
Tensor rotated_runs(const Tensor& x, const Tensor& rotation);
Tensor rotated_input(const LayerGeometry& geometry, const Tensor& x, const Tensor& rotation);

}  // namespace torshq::detail
