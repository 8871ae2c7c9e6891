// A training step's layer, multiplied in integers. Its rounded operands are whole codes times scales, so the integer
// kernel gives their product too, and faster.
#pragma once
#include "formats/integer_layer.hpp"

namespace torshq::detail {

// Whether there is such a kernel, and it saves more than finding and packing the codes costs. The processor has no say,
// so that a layer takes the same way on each.
bool gains_by_integer_forward(const LayerGeometry& geometry, const InputQuantization& input, const Scheme& weights,
                              const Tensor& x, const Tensor& weight);

// geometry.apply(rounded_x, rounded_weight, bias), with the same derivative. `rounded_x` is x as `input` rounds it, and
// `rounded_weight` has the values of `codes`.
Tensor integer_forward(const LayerGeometry& geometry, const Tensor& rounded_x, const Tensor& rounded_weight,
                       const Tensor& bias, const Tensor& x, const InputQuantization& input, const WeightCodes& codes);

}  // namespace torshq::detail
