// The formats whose groups have signed scales, between their files and their kernels.
#pragma once
#include <cstdint>
#include <vector>

#include "formats/integer_layer.hpp"
#include "formats/number_format.hpp"

namespace torshq::detail {

// A matrix as a file holds it, on the host, a byte to each field.
struct StoredCodes {
  // With its vectors at their sizes.
  StoredCodes(const Scheme& format, std::int64_t row_count, std::int64_t row_length);
  explicit StoredCodes(const WeightCodes& widened);  // which has a `stored` scheme

  // The same values as plain codes, which any back end's kernels take.
  WeightCodes widened(Device device) const;

  std::int64_t groups() const { return divide_up(depth, scheme.group_size()); }
  Shape scales_shape() const { return {rows, is_nested(scheme) ? 1 : groups()}; }

  Scheme scheme;
  std::int64_t rows, depth;
  std::vector<std::int8_t> codes;      // [rows, depth], from qmin() to qmax()
  std::vector<float> scales;           // an f16 value for each group, or with multiples an f32 for each row
  std::vector<std::int8_t> multiples;  // [rows, groups], for nested groups alone
  std::vector<std::int8_t> offsets;    // likewise, if they have any
};

}  // namespace torshq::detail
