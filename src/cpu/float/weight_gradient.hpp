// The gradient of a convolution's weight: patches^T dy, a small result with a very long sum.
//
// Tasks are blocks of input and output channels. Where those are too few to share out, the positions are cut into
// slices too, whose partial sums are added in order afterwards. Blocks and slices follow from the shape alone.
#pragma once
#include "cpu/float/correlation.hpp"

namespace torshq::detail::f32 {

// `correlation` is the forward pass. `gradient` is dense [groups * outputs, inputs, taps].
void weight_gradient(const Routines& isa, const Correlation& correlation, const float* dy, float* gradient,
                     const Team& team);

}  // namespace torshq::detail::f32
