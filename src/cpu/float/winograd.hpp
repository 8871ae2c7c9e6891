// 3x3 windows at stride 1 by Winograd's F(2x2, 3x3): 16 multiplications for a 2x2 tile of outputs instead of 36.
//
// Tiles of the input and the weight are each spread over 16 planes, plane meets plane in an ordinary product over
// channels, and the 16 results fold into a tile. The weight's gradient is the transposed algorithm: the product runs
// over tiles, and folds into 3x3 taps. All coefficients are 1 or 1/2, so the error stays that of a direct sum; larger
// tiles would save more and lose a digit. The weight is spread anew in each call: once for all threads, or, when it is
// too large for cache or the image too small to read it twice, block by block straight into cache.
#pragma once
#include "cpu/float/correlation.hpp"

namespace torshq::detail::f32 {

// The window fits, and there are enough channels and tiles to pay for the transforms.
bool winograd_pays(const Correlation& correlation);

// The same source, with a position for each 2x2 tile and the 4x4 window under it.
Correlation winograd_tiles(const Correlation& correlation);

void correlate_winograd(const Routines& isa, const Correlation& correlation, const Output& output, const Team& team);

// The sum over some boxes of tiles of a block of the weight's gradient, as rows [tap, input] of outputs. Channels are
// those of the source and of dy.
void winograd_weight_gradient(const Routines& isa, const Correlation& correlation, const float* dy, const Boxes& boxes,
                              IndexRange slice, IndexRange inputs, IndexRange outputs, Rows sums, Scratch& scratch);

}  // namespace torshq::detail::f32
