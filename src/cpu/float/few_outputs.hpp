// A correlation with so few outputs that they would leave most lanes idle: the gradient of an RGB image, or a network's
// last layer. Lanes run along the inputs instead, and are added up once for each output element.
#pragma once
#include "cpu/float/correlation.hpp"

namespace torshq::detail::f32 {

bool has_few_outputs(const Routines& isa, const Correlation& correlation);
void correlate_few_outputs(const Routines& isa, const Correlation& correlation, const Output& output, const Team& team);

}  // namespace torshq::detail::f32
