// One thread's share of a matrix product: the blocking that matmuls and convolutions have in common.
//
// A tile of 6 rows by one panel of columns lives in registers. The left operand is broadcast from where it lies. The
// right one is packed, a block at a time, to fit the second-level cache, and every strip of rows sweeps that block.
// Meanwhile the next block is prefetched (see lookahead.hpp). The epilogue follows each strip while it is still in
// cache.
//
// An element is the sum, in order, of its depth blocks, each a chain of multiply-adds in order of k. Depth blocks
// follow from the whole product's shape, so rows and columns can be dealt to threads in any way without changing a bit.
// In an exact product each block goes on with the chain of the one before, so the blocks change no bit either.
#pragma once
#include "cpu/float/filters.hpp"
#include "cpu/float/output.hpp"
#include "cpu/float/routines.hpp"

namespace torshq::detail::f32 {

inline constexpr Index kDepthBlock = 512;

struct Product {
  enum class Reading : std::uint8_t {
    pack,      // `b`, a block at a time
    in_place,  // `panels`, and `b` for a last panel whose vectors would overrun it
    packed,    // `panels` alone
    streamed,  // `panels` alone, which are not yet in cache
  };

  Left a;
  Right b;
  const Filters* halves = nullptr;  // packed in place of `b`
  Panels panels;
  Reading reading = Reading::pack;
  Index rows = 0, depth = 0, columns = 0;
  Index depth_block = kDepthBlock;
  bool lanewise = false;
  bool accumulate = false;
  bool exact = false;
  // The left operand's rows are adjacent in memory and its steps far apart, so strips of it are worth copying.
  bool pack_left = false;
  // What the caller needs next. Without it, each block of the right operand fetches the one after it.
  Lookahead* ahead = nullptr;
};

// Sums into `sums`; then, given an output, finishes them as its `region`.
void multiply(const Routines& isa, const Product& product, Rows sums, Scratch& scratch, const Output* output = nullptr,
              const Region& region = {});

// Room for a packed [depth, columns] operand.
Index panels_floats(const Routines& isa, Index depth, Index columns);
Panels panels_at(const Routines& isa, Index depth, Index columns, float* memory);
inline Panels take_panels(const Routines& isa, Index depth, Index columns, Scratch& scratch) {
  return panels_at(isa, depth, columns, scratch.take<float>(panels_floats(isa, depth, columns)));
}

// A form of a weight, which `fill` writes: once if the weight keeps its forms, and otherwise now, in scratch memory.
float* weight_form(KeptForms* kept, Span<Index> key, Index floats, Scratch& scratch, FunctionRef<void(float*)> fill);
// The first word of a key.
enum WeightForm : Index { kMatrixPanels, kFilterPanels, kWinogradPlanes, kDepthwiseTaps };
inline Index address_as_word(const void* data) { return static_cast<Index>(reinterpret_cast<std::uintptr_t>(data)); }

// The part of an operand that starts at row k and at `column`, the first of a panel.
Panels panels_from(const Routines& isa, const Panels& panels, Index k, Index column);
// A row-major matrix, read where it lies.
Panels as_panels(const Routines& isa, const float* data, Index stride);

void add_to_lookahead(const Right& operand, Index depth, Index columns, Lookahead& ahead);
inline Index tile_count(const Routines& isa, Index rows, Index columns, bool lanewise = false) {
  return divide_up(rows, kTileRows) * divide_up(columns, lanewise ? isa.width : isa.panel);
}

// The table 0, stride, 2 * stride...
const Index* progression(Index count, Index stride, Scratch& scratch);

}  // namespace torshq::detail::f32
