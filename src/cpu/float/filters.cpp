#include "cpu/float/filters.hpp"

#include <numeric>

#include "cpu/float/product.hpp"
#include "cpu/map/loops.hpp"

namespace torshq::detail::f32 {
namespace {

constexpr Index kHalfPieceDepth = 256;

// One vector of columns, for a depth of at most kHalfPieceDepth.
void pack_half_piece(const Routines& isa, const Filters& from, const Panels& to, Index depth, Index columns,
                     const Index* adjacent_steps) {
  alignas(64) float wide[kLineFloats * kHalfPieceDepth];
  std::uint16_t gathered[kLineFloats * kHalfPieceDepth];
  const MapLoop widen = load_loop(from.type);
  const auto* const halves = static_cast<const std::uint16_t*>(from.data);
  Index adjacent = 1;
  while (adjacent < depth && from.steps[adjacent] == from.steps[0] + adjacent) ++adjacent;
  if (adjacent == depth && depth >= kLineFloats) {
    for (Index column = 0; column < columns; ++column) {
      widen(wide + column * kHalfPieceDepth, halves + from.steps[0] + column * from.column_stride, nullptr, nullptr,
            static_cast<int>(depth), {});
    }
    return isa.pack({wide, adjacent_steps, kHalfPieceDepth}, to, depth, columns);
  }
  std::uint16_t* row = gathered;
  for (Index k = 0; k < depth; ++k, row += isa.width) {
    for (Index column = 0; column < columns; ++column)
      row[column] = halves[from.steps[k] + column * from.column_stride];
    std::fill(row + columns, row + isa.width, std::uint16_t{0});
  }
  widen(wide, gathered, nullptr, nullptr, static_cast<int>(depth * isa.width), {});
  isa.copy(wide, isa.width, {to.data, to.step}, depth, isa.width);
}

}  // namespace

void pack_filters(const Routines& isa, const Filters& from, const Panels& to, Index depth, Index columns) {
  if (from.type == DType::f32) return isa.pack(from.floats(), to, depth, columns);
  Index adjacent_steps[kHalfPieceDepth];
  std::iota(std::begin(adjacent_steps), std::end(adjacent_steps), Index{0});
  for (Index column = 0; column < columns; column += isa.width) {
    for (Index k = 0; k < depth; k += kHalfPieceDepth) {
      Panels place = panels_from(isa, to, k, column);
      place.data += column % isa.panel;
      pack_half_piece(isa, from.from(k, column), place, std::min(kHalfPieceDepth, depth - k),
                      std::min(isa.width, columns - column), adjacent_steps);
    }
  }
}

void add_to_lookahead(const Filters& filters, Index depth, Index columns, Lookahead& ahead) {
  if (filters.type == DType::f32) return add_to_lookahead(filters.floats(), depth, columns, ahead);
  const Index extent = depth == 0 ? 0 : filters.steps[depth - 1] - filters.steps[0] + 1;
  if (extent <= 0 || extent > std::min(filters.column_stride, 2 * depth)) return;
  for (Index column = 0; column < columns; ++column) {  // it counts in floats, and never reads them
    const void* const first = filters.moved(filters.steps[0] + column * filters.column_stride).data;
    ahead.add(static_cast<const float*>(first), divide_up(extent, 2));
  }
}

}  // namespace torshq::detail::f32
