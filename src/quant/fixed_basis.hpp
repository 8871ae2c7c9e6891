// Telling constants that were worked out from weights that were learned. A file does not say which are which.
#pragma once
#include "tensor/tensor.hpp"

namespace torshq::detail {

// "a Fourier basis" and the like, or null for anything that may have been learned. Such a constant's small outputs
// matter as much as its large ones, and so does each digit of a frequency, so no rounding of it is harmless.
const char* fixed_basis_kind(const Tensor& weight);

}  // namespace torshq::detail
