// A convolution's weight as it is stored, in f32, f16 or bf16, and packing it for the tiles.
#pragma once
#include "base/dtype.hpp"
#include "cpu/float/routines.hpp"

namespace torshq::detail::f32 {

// As a Right, of any float type.
struct Filters {
  const void* data = nullptr;
  DType type = DType::f32;
  const Index* steps = nullptr;
  Index column_stride = 0;

  Filters moved(Index elements) const {
    const auto size = static_cast<Index>(dtype_size(type));
    return {static_cast<const std::byte*>(data) + elements * size, type, steps, column_stride};
  }
  Filters from(Index k, Index column) const {
    return {moved(column * column_stride).data, type, steps + k, column_stride};
  }
  Right floats() const { return {static_cast<const float*>(data), steps, column_stride}; }  // for f32 alone
};

// As Routines::pack. Halves are widened on the way, a piece at a time.
void pack_filters(const Routines& isa, const Filters& from, const Panels& to, Index depth, Index columns);
void add_to_lookahead(const Filters& filters, Index depth, Index columns, Lookahead& ahead);

}  // namespace torshq::detail::f32
