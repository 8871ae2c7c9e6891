// The vector kernels of integer layers. Each works on a block of up to 64 output channels (columns).
#pragma once
#include <cstdint>

#include "base/half.hpp"
#include "cpu/epilogue.hpp"
#include "cpu/integer/layer_input.hpp"
#include "cpu/integer/packed_weights.hpp"
#include "cpu/integer/winograd_route.hpp"

namespace torshq::detail {

inline constexpr int kBlockPanels = 4;
inline constexpr int kBlockColumns = kBlockPanels * kPanelRows;
inline constexpr int kSumStripRows = 12;  // a multiple of every tile's height

// Stops the compiler from working out, ahead of a loop, every address that derives from this one.
template <class T>
TORSHQ_INLINE T kept_in_a_register(T value) {
  TORSHQ_OPAQUE("+r", value);
  return value;
}

// Sums of (x - x_zero) * code for some rows. Weight zero points enter only through the panels' own sums.
struct BlockProduct {
  CodePanels panels;
  const std::uint8_t* weights;  // one unit for each step: a quad of signed codes, or a tap of i32
  std::int64_t weights_stride;  // between panels
  Span<DepthRun> runs;
  InputRows rows;
  std::int32_t* sums;        // [rows][kBlockColumns]
  float* totals;             // the same shape. If not null, each span's f32(sum) * scale is added here instead
  std::int64_t rows_before;  // that this task has already multiplied by these weights
  bool fetches_next;         // the next block's weights follow these in memory, and will be wanted
};

// A way to multiply, and how many steps it may sum in registers before a flush.
struct BlockRoute {
  void (*multiply)(const BlockProduct& block);
  std::int64_t nibble_steps;  // at four bits; twice as many for each bit less
};

// A faster way for any codes, where both operands are worth widening first. Rows must have one span.
struct WideRoute {
  InputRows (*widen_rows)(const InputRows& rows, Span<DepthRun> runs, std::int32_t* row_terms, Scratch& scratch);
  void (*widen_weights)(const CodePanels& panels, std::uint8_t* weights, std::int32_t* column_terms);
  void (*multiply)(const BlockProduct& block, const std::int32_t* row_terms, const std::int32_t* column_terms);
};

// A depthwise convolution, four taps at a time, for weights with no groups and no zero points. It reads kBlockColumns
// bytes at each tap, and has runs for whole quads. Its weights are [vector of panels][quad][4][panel][16 bytes].
struct ChannelQuadRoute {
  void (*multiply)(const BlockProduct& block) = nullptr;  // null where there is none
  int panels_in_vector = 0;
  bool takes_any_codes = false;  // or only pair-safe ones
};

struct IntegerKernels {
  std::uint8_t neutral;  // the activation byte that the multiply-add takes for zero
  BlockRoute any_codes, pair_safe, low_bit, depthwise;
  ChannelQuadRoute channel_quads;
  WinogradRoute winograd;
  // Low-bit fields to a unit of signed codes for each quad.
  void (*expand)(const CodePanels& panels, std::uint8_t* weights);
  // block.weights to a unit of i32 for each tap, with the zero points taken off.
  void (*spread_taps)(const BlockProduct& block, std::int32_t* taps);
  // One row, of whole units, against fields as they are packed. Groups must be whole units too. `row_sums` has the
  // sum of (x - neutral) over each group. Only block.panels, rows, sums and totals are used.
  void (*multiply_fields)(const BlockProduct& block, const std::int32_t* row_sums);
  // sums[r][c] -= row_sums[r * row_step] * zero[c]
  void (*subtract_zeros)(const BlockProduct& block, const std::int32_t* row_sums, std::int64_t row_step);
  // Levels to their bytes, a unit for each quad; and one row against levels as they are packed, into block.sums.
  void (*expand_levels)(const CodePanels& panels, std::uint8_t* weights);
  void (*multiply_levels)(const BlockProduct& block);
  const WideRoute* wide;                          // null where any_codes is as fast
  std::int64_t least_strip_rows = kSumStripRows;  // that the routes should be given at a time
};

IntegerKernels active_integer_kernels();
void run_integer_layer(const IntegerLayer& layer, const KernelCall& call, const IntegerKernels& kernels);

// The same kernels, but that all products of quads go through a matrix instruction.
IntegerKernels with_matrix_route(IntegerKernels kernels, void (*multiply)(const BlockProduct&),
                                 std::int64_t strip_rows);
inline constexpr int kAmxStripRows = 4 * kSumStripRows;  // three of its tiles

// The panels with plain bytes, in scratch memory, if they hold levels.
CodePanels with_levels_expanded(CodePanels panels, Scratch& scratch);

// A stretch of the weights as f32: one piece of a long group, or several short groups. Both are kBlockColumns wide.
struct WidePieces {
  float* codes;   // [depth], less their zero points
  float* scales;  // one row for each piece
  std::int64_t depth, piece_depth;
};

// Weight-only quantization. Activations have whole quads, in the stored order; weights and totals are kBlockColumns
// wide.
struct WeightOnlyKernels {
  // totals = x . weights, decoding as it goes.
  void (*multiply_row)(const CodePanels& panels, const float* x, float* totals);
  // Fills the pieces, which start at the quad `first`.
  void (*widen)(const CodePanels& panels, std::int64_t first, const WidePieces& pieces);
  // totals += x * pieces, over `width` columns or more.
  void (*add_products)(const float* x, std::int64_t stride, std::int64_t rows, const WidePieces& pieces, int width,
                       float* totals);
};

WeightOnlyKernels active_weight_only_kernels();

// False, with nothing done, for a layer that it cannot run or would not run faster. `weights` are all of the panels.
bool run_winograd_layer(const IntegerLayer& layer, const KernelCall& call, const LayerInput& input,
                        const CodePanels& weights, const WinogradRoute& route);

// A linear layer on f32 activations.
void run_weight_only_layer(const IntegerLayer& layer, const KernelCall& call);

// How a product of `rows` by `blocks` column blocks is cut into tasks.
class BlockGrid {
 public:
  // A task has about `most_rows` at most, which is kSumStripRows or more. `block_cost` is the cost of one row of one
  // block, in multiply-adds of bytes.
  BlockGrid(std::int64_t rows, std::int64_t blocks, std::int64_t most_rows, std::int64_t block_cost, int threads);

  struct Task {
    std::int64_t first_row, rows, first_block, end_block;
  };
  std::int64_t size() const { return row_parts_ * column_parts_; }
  Task operator[](std::int64_t index) const;

 private:
  std::int64_t rows_, blocks_, row_parts_, column_parts_;
};

}  // namespace torshq::detail
