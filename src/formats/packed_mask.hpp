// A mask as it waits for the backward pass.
#pragma once
#include "tensor/lowering.hpp"

namespace torshq::detail {

// On a GPU a large boolean mask becomes bits, in u8. Any other is returned as it is.
Value packed_mask(const Value& mask);
Tensor unpacked_mask(const Tensor& packed, const Shape& shape);

}  // namespace torshq::detail
