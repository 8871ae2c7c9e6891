// Rotary position embedding.
#pragma once
#include <cstdint>

#include "tensor/tensor.hpp"

namespace torshq {

// [width / 2]: the angle by which each pair turns from one position to the next, base^(-2i / width).
Tensor rotary_frequencies(std::int64_t width, double base = 10000, Device device = Device::cpu());

// Turns the pairs of x [..., time, width] by angles whose cosines and sines broadcast to [..., time, pairs]. Pair i is
// elements i and i + pairs, or, if `interleaved`, 2i and 2i + 1. Elements from 2 * pairs on stay as they are.
Tensor rotary_embedding(const Tensor& x, const Tensor& cosines, const Tensor& sines, bool interleaved = false);

}  // namespace torshq
