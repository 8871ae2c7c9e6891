// An integer layer is a product of input rows and weight columns. A task takes some rows through some blocks of
// columns, a strip of rows at a time, so that the sums are still in the nearest cache when the epilogue reads them.
#include <cstring>

#include "base/error.hpp"
#include "cpu/core_kernels.hpp"
#include "cpu/integer/block_kernels.hpp"
#include "cpu/integer/row_codes.hpp"

namespace torshq::detail {
namespace {

// What all tasks of one layer share.
struct IntegerLayerPlan {
  IntegerLayerPlan(const IntegerLayer& layer, const KernelCall& call, const IntegerKernels& given)
      : kernels(given),
        layout(layer.matrix),
        packed(call.inputs[IntegerLayer::kPacked].as<const std::uint8_t>()),
        input(layer, layout, call, kernels.neutral),
        epilogue(layer.epilogue, call),
        conv_groups(layer.convolution && !input.depthwise() ? layer.matrix.conv_groups : 1),
        group_columns(layout.rows / conv_groups),
        // A convolution's group may start anywhere within a panel.
        group_blocks(divide_up(
            group_columns + (conv_groups > 1 && group_columns % kPanelRows != 0 ? kPanelRows - 1 : 0), kBlockColumns)),
        deep(layout.spans_per_group > 1),
        has_zeros(!input.depthwise() &&
                  CodePanels(layout, packed, 0, static_cast<int>(layout.panels)).any_has(PackedLayout::kHasZeros)),
        reads_fields(!layer.convolution && layout.bits < 8 && !deep && input.rows() <= kMostFieldRows &&
                     (layout.groups <= 1 || layout.group_quads % layout.fields() == 0)),
        reads_levels(layout.level_bits != 0 && !layer.convolution && !deep && input.rows() == 1),
        widens(kernels.wide != nullptr && is_worth_widening()),
        strip_rows(layout.quads >= 64 || epilogue.residual != nullptr ? kernels.least_strip_rows : 4 * kSumStripRows) {
    const bool low_bit = layout.bits < 8 && !input.depthwise();
    runs =
        input.runs(low_bit ? kernels.low_bit.nibble_steps << (4 - layout.bits) : 4 * kSpanQuads, call.team.scratch());
  }

  bool is_worth_widening() const {
    if (layout.bits < 8 || layout.grouped || deep || input.depthwise() || conv_groups > 1) return false;
    if (input.rows() < kSumStripRows || layout.rows < 2 * kPanelRows || layout.quads < 16) return false;
    const CodePanels all(layout, packed, 0, static_cast<int>(layout.panels));
    const auto unsafe = [](std::uint8_t traits) { return (traits & PackedLayout::kPairsOverflow) != 0; };
    return 4 * std::count_if(all.traits, all.traits + all.count, unsafe) > all.count;
  }

  // With more rows than this, expanding low-bit fields once beats picking them out for each row.
  static constexpr std::int64_t kMostFieldRows = 3;

  IntegerKernels kernels;
  PackedLayout layout;
  const std::uint8_t* packed;
  LayerInput input;
  BoundEpilogue epilogue;
  std::int64_t conv_groups, group_columns, group_blocks;
  bool deep, has_zeros, reads_fields, reads_levels, widens;
  std::int64_t strip_rows;
  Span<DepthRun> runs;
};

// One task's rows, as one of a convolution's groups reads them.
class IntegerLayerTask {
 public:
  IntegerLayerTask(const IntegerLayerPlan& plan, const InputRows& rows, std::int64_t first_row, Scratch& scratch)
      : plan_(plan),
        layout_(plan.layout),
        rows_(rows),
        first_row_(first_row),
        spans_(layout_.groups * layout_.spans_per_group),
        scratch_(scratch),
        sums_(scratch.take<std::int32_t>(plan.strip_rows * kBlockColumns + kMostLanes)),
        totals_(scratch.take<float>(plan.strip_rows * kBlockColumns + kMostLanes)) {
    if (plan.has_zeros || plan.reads_fields) sum_rows();
    if (plan.reads_fields && layout_.quads % layout_.fields() != 0) pad_rows_to_units();
    if (plan.widens) {
      row_terms_ = scratch.take<std::int32_t>(rows.count);
      rows_ = plan.kernels.wide->widen_rows(rows, plan.runs, row_terms_, scratch);
    }
  }

  // Computes the columns [first, last), which lie in one block from `first_panel` on.
  void run(std::int64_t first_panel, std::int64_t first, std::int64_t last, bool more_follow) {
    const Scratch::Frame frame(scratch_);
    const CodePanels stored(layout_, plan_.packed, first_panel,
                            static_cast<int>(divide_up(last, kPanelRows) - first_panel));
    const CodePanels panels = plan_.reads_levels ? stored : with_levels_expanded(stored, scratch_);
    BlockProduct block{panels,
                       panels.codes,
                       layout_.codes_stride,
                       plan_.runs,
                       rows_,
                       sums_,
                       layout_.grouped && !plan_.deep ? totals_ : nullptr,
                       0,
                       more_follow && layout_.level_bits == 0};
    const BlockRoute route = prepare(block, first_panel);
    const std::int64_t skipped = first - first_panel * kPanelRows;
    float column_scales[kBlockColumns];
    if (layout_.grouped) {
      std::fill_n(column_scales, kBlockColumns, 1.0F);
    } else {
      std::memcpy(column_scales, panels.scales + 4 * skipped, 4 * static_cast<std::size_t>(last - first));
    }
    const InputRows all = block.rows;
    const std::int64_t strip_rows = plan_.reads_fields ? 1 : plan_.strip_rows;
    const bool as_totals = layout_.grouped || plan_.deep;
    for (std::int64_t row = 0; row < all.count; row += strip_rows) {
      block.rows = all.from(row, std::min(strip_rows, all.count - row));
      block.rows_before = row;
      if (as_totals) std::fill_n(totals_, block.rows.count * kBlockColumns, 0.0F);
      plan_.deep ? multiply_deep(route, block, row) : multiply(route, block, row);
      finish_products(plan_.epilogue,
                      {totals_ + skipped, kBlockColumns, block.rows.count, last - first, first,
                       (first_row_ + row) * layout_.rows + first, layout_.rows, as_totals ? nullptr : sums_ + skipped,
                       column_scales, block.rows.scales, block.rows.step});
    }
  }

 private:
  void sum_rows() {
    row_sums_ = scratch_.take<std::int32_t>(rows_.count * spans_);
    for (std::int64_t row = 0; row < rows_.count; ++row) {
      sum_row_spans(rows_.origins[row], plan_.runs, plan_.kernels.neutral, row_sums_ + row * spans_);
    }
  }

  void pad_rows_to_units() {
    const std::int64_t bytes = 4 * layout_.units * layout_.fields();
    auto* const origins = scratch_.take<const std::uint8_t*>(rows_.count);
    for (std::int64_t row = 0; row < rows_.count; ++row) {
      auto* const copy = scratch_.take<std::uint8_t>(bytes);
      std::fill(std::copy_n(rows_.origins[row], 4 * layout_.quads, copy), copy + bytes, plan_.kernels.neutral);
      origins[row] = copy;
    }
    rows_.origins = origins;
  }

  // Gives the block the weights that its route reads, and returns the route.
  BlockRoute prepare(BlockProduct& block, std::int64_t first_panel) {
    const IntegerKernels& kernels = plan_.kernels;
    if (layout_.bits < 8 && !plan_.reads_fields) {
      kernels.expand(block.panels, replace_weights(block, layout_.codes_stride * layout_.fields()));
    }
    if (plan_.input.depthwise() && suits_channel_quads(block.panels)) {
      interleave_panels(block);
      block.runs = shifted_runs(first_panel * kPanelRows);
      return {kernels.channel_quads.multiply, 0};
    }
    if (plan_.input.depthwise()) {
      const BlockProduct quads = block;
      kernels.spread_taps(quads, reinterpret_cast<std::int32_t*>(replace_weights(block, layout_.depth * kUnitBytes)));
      block.runs = shifted_runs(first_panel * kPanelRows);
      return kernels.depthwise;
    }
    if (plan_.widens)
      kernels.wide->widen_weights(block.panels, replace_weights(block, 2 * layout_.codes_stride), column_terms_);
    if (layout_.bits < 8) return kernels.low_bit;
    return block.panels.any_has(PackedLayout::kPairsOverflow) ? kernels.any_codes : kernels.pair_safe;
  }

  bool suits_channel_quads(const CodePanels& panels) const {
    const ChannelQuadRoute& route = plan_.kernels.channel_quads;
    if (layout_.bits == 1) return false;  // it has no code of 0 for the taps past the last
    return route.multiply != nullptr && 2 * panels.count >= route.panels_in_vector && !layout_.grouped && !plan_.deep &&
           !panels.any_has(PackedLayout::kHasZeros) &&
           (route.takes_any_codes || !panels.any_has(PackedLayout::kPairsOverflow));
  }

  void interleave_panels(BlockProduct& block) {
    constexpr std::int64_t kPiece = kUnitBytes / 4;
    const std::int64_t together = plan_.kernels.channel_quads.panels_in_vector, stride = layout_.quads * kUnitBytes;
    auto* const weights = scratch_.take<std::uint8_t>(kBlockPanels * stride);
    std::fill_n(weights, kBlockPanels * stride, 0);
    for (std::int64_t panel = 0; panel < block.panels.count; ++panel) {
      std::uint8_t* const first = weights + panel / together * together * stride + panel % together * kPiece;
      for (std::int64_t piece = 0; piece < 4 * layout_.quads; ++piece)
        std::memcpy(first + piece * together * kPiece, block.weights + panel * block.weights_stride + piece * kPiece,
                    kPiece);
    }
    block.weights = weights;
    block.weights_stride = stride;
  }

  std::uint8_t* replace_weights(BlockProduct& block, std::int64_t stride) {
    auto* const weights = scratch_.take<std::uint8_t>(block.panels.count * stride);
    block.weights = weights;
    block.weights_stride = stride;
    block.fetches_next = false;
    return weights;
  }

  // The last is repeated beyond the span, to fill a quad.
  Span<DepthRun> shifted_runs(std::int64_t bytes) {
    auto* const runs = scratch_.take<DepthRun>(static_cast<std::int64_t>(plan_.runs.size() + 3));
    for (std::size_t index = 0; index < plan_.runs.size() + 3; ++index) {
      runs[index] = plan_.runs[std::min(index, plan_.runs.size() - 1)];
      runs[index].offset += bytes;
    }
    return {runs, plan_.runs.size()};
  }

  void multiply(const BlockRoute& route, const BlockProduct& block, std::int64_t row) const {
    if (plan_.reads_fields) {
      plan_.kernels.multiply_fields(block, row_sums_ + row * spans_);
    } else if (plan_.reads_levels) {
      plan_.kernels.multiply_levels(block);
    } else if (plan_.widens) {
      plan_.kernels.wide->multiply(block, row_terms_ + row, column_terms_);
    } else {
      route.multiply(block);
    }
    if (plan_.has_zeros) plan_.kernels.subtract_zeros(block, row_sums_ + row, 1);
  }

  // Groups of several spans: each span is exact in 32 bits, and their sum in 64.
  void multiply_deep(const BlockRoute& route, BlockProduct block, std::int64_t row) const {
    const Scratch::Frame frame(scratch_);
    const std::int64_t count = block.rows.count * kBlockColumns;
    const std::int64_t width = std::int64_t{block.panels.count} * kPanelRows;
    auto* const wide = scratch_.take<std::int64_t>(count);
    const DepthRun* next = block.runs.begin();
    for (std::int64_t span = 0; span < spans_; ++span) {
      const DepthRun* const first = next;
      std::int64_t steps = 0;
      do steps += next->steps;
      while (!next++->closes);
      block.runs = {first, static_cast<std::size_t>(next - first)};
      route.multiply(block);
      if (plan_.has_zeros) plan_.kernels.subtract_zeros(block, row_sums_ + row * spans_ + span, spans_);
      block.weights += steps * kUnitBytes;
      block.panels.sums += layout_.span_bytes();

      const std::int64_t place = span % layout_.spans_per_group;
      for (std::int64_t at = 0; at < count; ++at) {
        if (at % kBlockColumns >= width) continue;
        wide[at] = (place == 0 ? 0 : wide[at]) + sums_[at];
        if (place + 1 < layout_.spans_per_group) continue;
        const float scale =
            layout_.grouped ? block.panels.scale(at % kBlockColumns, span / layout_.spans_per_group) : 1;
        const volatile float product = static_cast<float>(wide[at]) * scale;  // rounded, whatever the flags
        totals_[at] += product;
      }
    }
  }

  const IntegerLayerPlan& plan_;
  const PackedLayout& layout_;
  InputRows rows_;
  std::int64_t first_row_, spans_;
  Scratch& scratch_;
  std::int32_t* sums_;
  float* totals_;
  std::int32_t* row_sums_ = nullptr;  // [rows][spans]
  std::int32_t* row_terms_ = nullptr;
  std::int32_t column_terms_[kBlockColumns] = {};
};

void run_integer_task(const IntegerLayerPlan& plan, const BlockGrid::Task& task, Scratch& scratch) {
  const InputRows rows = plan.input.read(task.first_row, task.rows, scratch);
  for (std::int64_t block = task.first_block; block < task.end_block;) {
    const Scratch::Frame frame(scratch);
    const std::int64_t group = block / plan.group_blocks;
    const std::int64_t first = group * plan.group_columns, last = first + plan.group_columns;
    IntegerLayerTask columns(plan, plan.input.select(rows, group, scratch), task.first_row, scratch);
    for (; block < std::min(task.end_block, (group + 1) * plan.group_blocks); ++block) {
      const std::int64_t panel = first / kPanelRows + block % plan.group_blocks * kBlockPanels;
      const std::int64_t start = panel * kPanelRows;
      if (start < last)
        columns.run(panel, std::max(first, start), std::min(last, start + kBlockColumns), block + 1 < task.end_block);
    }
  }
}

void run_on_dynamic_codes(const IntegerLayer& layer, const KernelCall& call) {
  const Operand& x = call.inputs[IntegerLayer::kX];
  const std::int64_t rows = x.extent(0), depth = x.extent(1);
  Scratch& scratch = call.team.scratch();
  const RowCodes all{scratch.take<std::uint8_t>(rows * depth), depth, scratch.take<float>(rows),
                     scratch.take<float>(rows)};
  share_rows(call.team, {x.as<float>(), depth, rows, depth}, 2 * depth, [&](const FloatRows& share, std::int64_t row) {
    quantize_each_row(share, {all.codes + row * depth, depth, all.scales + row, all.zeros + row});
  });
  const Layout each_row = Layout::dense({rows});
  Operand inputs[IntegerLayer::kResidualZero + 1];
  std::copy(call.inputs.begin(), call.inputs.end(), inputs);
  inputs[IntegerLayer::kX] = {all.codes, x.layout, DType::u8};
  inputs[IntegerLayer::kXScale] = {all.scales, &each_row};
  inputs[IntegerLayer::kXZero] = {all.zeros, &each_row};
  run_integer_layer(layer, {{inputs, call.inputs.size()}, call.outputs, call.constants, call.team},
                    active_integer_kernels());
}

}  // namespace

void run_integer_layer(const IntegerLayer& layer, const KernelCall& call) {
  if (layer.finds_codes) return run_on_dynamic_codes(layer, call);
  if (call.inputs[IntegerLayer::kX].dtype == DType::f32) return run_weight_only_layer(layer, call);
  run_integer_layer(layer, call, active_integer_kernels());
}

void run_integer_layer(const IntegerLayer& layer, const KernelCall& call, const IntegerKernels& kernels) {
  constexpr std::int64_t kEpilogueDepth = 64;  // an output's epilogue costs about as much as this many products
  const IntegerLayerPlan plan(layer, call, kernels);
  const CodePanels weights(plan.layout, plan.packed, 0, static_cast<int>(plan.layout.panels));
  if (run_winograd_layer(layer, call, plan.input, weights, kernels.winograd)) return;
  const std::int64_t most_rows = plan.input.rows_at_a_time(plan.group_blocks);
  const std::int64_t depth = plan.layout.depth * (plan.input.depthwise() ? 8 : 1) + kEpilogueDepth;
  const BlockGrid grid(plan.input.rows(), plan.conv_groups * plan.group_blocks, most_rows,
                       depth * std::min<std::int64_t>(kBlockColumns, plan.group_columns + kPanelRows),
                       call.team.size());
  call.team.run(grid.size(),
                [&](std::int64_t index, Scratch& scratch) { run_integer_task(plan, grid[index], scratch); });
}

}  // namespace torshq::detail
