// A depthwise convolution has so little arithmetic that copying a band, and loading a pixel for each tap, would take
// most of its time. For the usual windows the source is read where it lies, once for all the taps of a row.
#pragma once
#include "cpu/float/correlation.hpp"

namespace torshq::detail::f32 {

// False, with nothing done, for a correlation that has no such loop. The bits are those of the tiles.
bool correlate_depthwise(const Routines& isa, const Correlation& correlation, const Output& output, const Team& team);

}  // namespace torshq::detail::f32
