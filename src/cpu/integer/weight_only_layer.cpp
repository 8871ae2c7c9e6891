// A linear layer on f32 activations and packed weights. A row or two decode the weights as they go; more rows share a
// widened stretch of them. Both give the same bits.
#include "base/error.hpp"
#include "cpu/integer/block_kernels.hpp"

namespace torshq::detail {
namespace {

// Rows of whole quads, with zeros where the stored weights have padding.
const float* rows_in_stored_order(const PackedLayout& layout, const float* x, std::int64_t rows, Scratch& scratch) {
  if (layout.depth == 4 * layout.quads) return x;
  auto* const copy = scratch.take<float>(rows * 4 * layout.quads);
  float* target = copy;
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t group = 0; group < layout.groups; ++group) {
      const std::int64_t depth = layout.depth_of(group);
      target = std::fill_n(std::copy_n(x, depth, target), 4 * layout.quads_of(group) - depth, 0.0F);
      x += depth;
    }
  }
  return copy;
}

void multiply_widened(const WeightOnlyKernels& kernels, const CodePanels& panels, const float* x, std::int64_t rows,
                      float* totals, Scratch& scratch) {
  constexpr std::int64_t kPieceQuads = IntegerLayer::kPiece / 4, kFloats = 5 * kPieceQuads * kBlockColumns;
  const Scratch::Frame frame(scratch);
  const std::int64_t quads = panels.layout->quads, group = panels.layout->group_quads;
  auto* const floats = scratch.take<float>(kFloats);
  if (panels.count < kBlockPanels) std::fill_n(floats, kFloats, 0.0F);
  std::fill_n(totals, rows * kBlockColumns, 0.0F);
  WidePieces pieces{floats, floats + 4 * kPieceQuads * kBlockColumns, 0, 4 * std::min(group, kPieceQuads)};
  for (std::int64_t first = 0; first < quads; first += pieces.depth / 4) {
    const std::int64_t stretch =
        group < kPieceQuads ? kPieceQuads / group * group : std::min(kPieceQuads, group - first % group);
    pieces.depth = 4 * std::min(stretch, quads - first);
    kernels.widen(panels, first, pieces);
    kernels.add_products(x + 4 * first, 4 * quads, rows, pieces, panels.count * kPanelRows, totals);
  }
}

}  // namespace

void run_weight_only_layer(const IntegerLayer& layer, const KernelCall& call) {
  if (layer.convolution) fail("integer_layer: a convolution takes u8 codes, not f32");
  constexpr std::int64_t kMostDecodingRows = 2;
  constexpr std::int64_t kFloatCost = 8;  // in multiply-adds of bytes
  const WeightOnlyKernels kernels = active_weight_only_kernels();
  const PackedLayout layout(layer.matrix);
  const BoundEpilogue epilogue(layer.epilogue, call);
  const Operand& input = call.inputs[IntegerLayer::kX];
  const auto* const packed = call.inputs[IntegerLayer::kPacked].as<const std::uint8_t>();
  const BlockGrid grid(input.extent(0), divide_up(layout.panels, kBlockPanels), 12 * kSumStripRows,
                       kFloatCost * layout.depth * kBlockColumns, call.team.size());
  call.team.run(grid.size(), [&](std::int64_t index, Scratch& scratch) {
    const BlockGrid::Task task = grid[index];
    const float* x =
        rows_in_stored_order(layout, input.as<const float>() + task.first_row * layout.depth, task.rows, scratch);
    auto* const totals = scratch.take<float>(task.rows * kBlockColumns);
    for (std::int64_t block = task.first_block; block < task.end_block; ++block) {
      const std::int64_t first = block * kBlockColumns;
      const std::int64_t columns = std::min<std::int64_t>(kBlockColumns, layout.rows - first);
      const Scratch::Frame frame(scratch);
      const CodePanels panels = with_levels_expanded(
          {layout, packed, block * kBlockPanels, static_cast<int>(divide_up(columns, kPanelRows))}, scratch);
      if (input.extent(0) > kMostDecodingRows) {
        multiply_widened(kernels, panels, x, task.rows, totals, scratch);
      } else {
        for (std::int64_t row = 0; row < task.rows; ++row)
          kernels.multiply_row(panels, x + row * 4 * layout.quads, totals + row * kBlockColumns);
      }
      finish_products(epilogue, {totals, kBlockColumns, task.rows, columns, first, task.first_row * layout.rows + first,
                                 layout.rows});
    }
  });
}

}  // namespace torshq::detail
