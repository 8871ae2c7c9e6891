// Scales and zero points, as users see them.
#pragma once
#include <cstdint>
#include <vector>

#include "base/shape.hpp"
#include "formats/scheme.hpp"

namespace torshq {

// Plain host data: valid on every device.
struct QParams {
  std::vector<float> scale;  // one for each block, in row-major order
  std::vector<std::int32_t> zero_point;
  std::int32_t qmin = 0, qmax = 255;
  // Empty: one scale for all. Else the extent, on each axis, of the values that share a scale; 0 is the whole axis,
  // however long.
  Shape block = {};
  bool binary = false;  // the code is the sign, -1 or 1, and never 0

  bool operator==(const QParams& other) const;
  bool operator!=(const QParams& other) const { return !(*this == other); }
};

}  // namespace torshq
