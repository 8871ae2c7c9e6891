// Rows of floats as bytes, each on the dynamic affine 8-bit grid of its own finite values.
#pragma once
#include <cstdint>

#include "cpu/bundle.hpp"

namespace torshq::detail {

struct RowCodes {
  std::uint8_t* codes;
  std::int64_t stride;
  float *scales, *zeros;
};

// A few rows at a time, so that the second pass finds them in the nearest cache.
void quantize_each_row(const FloatRows& rows, const RowCodes& results);

}  // namespace torshq::detail
