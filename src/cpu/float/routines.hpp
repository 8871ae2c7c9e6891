// The few vector loops that every f32 product is built from. They exist once for each ISA; the code that plans, blocks
// and threads a product is plain C++, compiled once, and reaches them through a table.
#pragma once
#include "cpu/float/lookahead.hpp"

namespace torshq::detail::f32 {

inline constexpr Index kTileRows = 6;
inline constexpr Index kVectorDepth = 8;  // a block of one row has its own loop at this depth

// Element (row, column) is data[row * stride + column].
struct Rows {
  float* data = nullptr;
  Index stride = 0;

  Rows from(Index row, Index column) const { return {data + row * stride + column, stride}; }
};

// A left operand. Element (row, k) is data[rows[row] + steps[k]]: two tables describe a matrix with any strides, and
// equally the patches of a convolution, so neither has to be copied.
struct Left {
  const float* data = nullptr;
  const Index* rows = nullptr;
  const Index* steps = nullptr;

  Left from(Index row, Index k) const { return {data, rows + row, steps + k}; }
};

// A right operand as it was given. Element (k, column) is data[steps[k] + column * column_stride].
struct Right {
  const float* data = nullptr;
  const Index* steps = nullptr;
  Index column_stride = 0;

  Right from(Index k, Index column) const { return {data + column * column_stride, steps + k, column_stride}; }
};

// A right operand as tiles read it, in whole vectors. With Routines::panel as p, element (k, column) is
// data[k * step + column / p * panel_stride + column % p].
struct Panels {
  float* data = nullptr;
  Index step = 0, panel_stride = 0;
};

// Stages that a tile can run before its sums leave their registers: c = clip(c + bias[column], lo, hi).
struct TileStages {
  const float* bias = nullptr;  // null: there are none
  float lo = 0, hi = 0;
  bool hardswish = false;  // after the clip
};

// c (+)= a b, with each element summed in order of k.
struct Block {
  Left a;
  Panels b;
  Rows c;
  Index rows = 0, depth = 0, columns = 0;
  bool accumulate = false;
  // Each column has a left operand of its own, one float further on: a depthwise convolution. Read in whole vectors.
  bool lanewise = false;
  bool exact = false;     // always fused, and accumulating goes on with the chain that c holds
  bool in_fours = false;  // the left operand's steps are adjacent, four at a time, and b's step is a panel
  Lookahead* ahead = nullptr;
  TileStages stages = {};  // for whole vectors of columns
};

// c = a b^T, for operands that are both contiguous along k.
struct Dots {
  const float *a = nullptr, *b = nullptr;
  Index a_stride = 0, b_stride = 0;
  Rows c;
  Index rows = 0, depth = 0, columns = 0;
  bool exact = false;
};

// One row of a depthwise convolution's positions, with each element summed in order of its taps.
inline constexpr Index kSlidingPositions = 8;
struct SlidingRow {
  const float* const* pixels = nullptr;  // [taps_down][reach], for whole groups of kSlidingPositions
  const float* weights = nullptr;        // [taps_down][taps across][weight_stride]
  Index reach = 0, weight_stride = 0, taps_down = 0;
  Index positions = 0, channels = 0;  // a vector of channels at least
  Rows sums;
  bool exact = false;
  TileStages stages = {};
};
using SlidingLoop = void (*)(const SlidingRow& row);

// Small square matrices, with a run of channels at each position. Position (i, j) of one starts at
// data[index * item + i * row + j * column].
struct Patches {
  float* data = nullptr;
  Index item = 0, row = 0, column = 0;
};

// Maps each of `count` patches to another, reading and writing channels in whole vectors.
using Transform = void (*)(const Patches& from, const Patches& to, Index count, Index channels);

struct Routines {
  Index width;         // floats in a vector
  Index panel;         // columns of a full tile
  Index block_floats;  // how much of a right operand stays in the second-level cache
  bool takes_fours;    // its tiles make use of Block::in_fours

  void (*multiply)(const Block& block);
  void (*dots)(const Dots& dots);
  SlidingLoop (*sliding_loop)(Index taps_across, Index stride);  // or null
  // Fills the last vector of each row with zeros.
  void (*pack)(const Right& from, const Panels& to, Index depth, Index columns);
  void (*copy)(const float* from, Index from_stride, Rows to, Index rows, Index columns);
  void (*add)(const float* from, Index from_stride, Rows to, Index rows, Index columns);  // whole vectors

  // Winograd's F(2x2, 3x3): y = A^T [(G w G^T) * (B^T x B)] A, and the transposed maps for the weight's gradient.
  Transform spread_input;     // B^T x B
  Transform spread_weight;    // G w G^T
  Transform spread_gradient;  // A dy A^T
  Transform fold_output;      // A^T m A
  Transform fold_weight;      // G^T m G
};

// Those of the ISA in use.
const Routines& routines();

}  // namespace torshq::detail::f32
