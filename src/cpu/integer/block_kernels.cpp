#include "cpu/integer/block_kernels.hpp"

#include <array>
#include <type_traits>

#include "cpu/isa/amx.hpp"
#include "cpu/isa/vector.hpp"
#include "kernels/levels.hpp"

#define TORSHQ_KERNEL_TEXT "cpu/integer/byte_products.inc"
#include "cpu/isa/each.inc"
#define TORSHQ_KERNEL_TEXT "cpu/integer/tiles.inc"
#include "cpu/isa/each.inc"
#define TORSHQ_KERNEL_TEXT "cpu/integer/wide_products.inc"
#include "cpu/isa/each.inc"
#define TORSHQ_KERNEL_TEXT "cpu/integer/channel_quads.inc"
#include "cpu/isa/each.inc"
#define TORSHQ_KERNEL_TEXT "cpu/integer/winograd_products.inc"
#include "cpu/isa/each.inc"
#define TORSHQ_KERNEL_TEXT "cpu/integer/levels.inc"
#include "cpu/isa/each.inc"
#define TORSHQ_KERNEL_TEXT "cpu/integer/block_products.inc"
#include "cpu/isa/each.inc"
#define TORSHQ_KERNEL_TEXT "cpu/integer/weight_only.inc"
#include "cpu/isa/each.inc"

#if TORSHQ_AMX
TORSHQ_BEGIN_AVX512
namespace torshq::detail::avx512 {
#include "cpu/integer/amx_products.inc"
}  // namespace torshq::detail::avx512
TORSHQ_END_TARGET
#elif TORSHQ_NEON
namespace torshq::detail::neon {
#include "cpu/integer/i8mm_products.inc"
}  // namespace torshq::detail::neon
#endif

namespace torshq::detail {

IntegerKernels with_matrix_route(IntegerKernels kernels, void (*multiply)(const BlockProduct&),
                                 std::int64_t strip_rows) {
  kernels.any_codes = kernels.pair_safe = kernels.low_bit = {multiply, kSpanQuads};
  kernels.wide = nullptr;
  kernels.winograd = {};
  kernels.least_strip_rows = strip_rows;
  return kernels;
}

IntegerKernels active_integer_kernels() {
#if TORSHQ_X86
  using Evex = avx512::EvexDotProduct;
  if (active_isa() == Isa::avx512) return avx512::kIntegerKernelsOf<Evex, Evex, Evex>;
#endif
#if TORSHQ_AMX
  if (active_isa() == Isa::amx) {
    return with_matrix_route(avx512::kIntegerKernelsOf<Evex, Evex, Evex>,
                             avx512::multiply_amx_block<AmxTiles, avx512::multiply_integer_block<Evex>>, kAmxStripRows);
  }
#endif
#if TORSHQ_AVX_VNNI
  using Vex = avx2::VexDotProduct;
  if (active_isa() == Isa::avx_vnni) return avx2::kIntegerKernelsOf<Vex, Vex, Vex>;
#elif TORSHQ_NEON
  using Dot = neon::SignedDotProduct;
  if (active_isa() == Isa::neon_dot) return neon::kIntegerKernelsOf<Dot, Dot, Dot>;
  if (active_isa() == Isa::neon_i8mm)
    return with_matrix_route(neon::kIntegerKernelsOf<Dot, Dot, Dot>, neon::multiply_i8mm_block, kSumStripRows);
#endif
  return TORSHQ_DISPATCH(kIntegerKernels);
}

CodePanels with_levels_expanded(CodePanels panels, Scratch& scratch) {
  if (panels.layout->level_bits == 0) return panels;
  auto* const bytes = scratch.take<std::uint8_t>(panels.count * panels.layout->codes_stride);
  active_integer_kernels().expand_levels(panels, bytes);
  panels.codes = bytes;
  return panels;
}

WeightOnlyKernels active_weight_only_kernels() { return TORSHQ_DISPATCH(kWeightOnlyKernels); }

BlockGrid::BlockGrid(std::int64_t rows, std::int64_t blocks, std::int64_t most_rows, std::int64_t block_cost,
                     int threads)
    : rows_(rows), blocks_(blocks), row_parts_(divide_up(rows, most_rows)), column_parts_(1) {
  constexpr double kLeastTaskCost = 1 << 20;
  constexpr double kTasksPerThread = 4;
  // Reading the weights costs about as much as multiplying a few rows by them.
  const double cost = static_cast<double>(rows + 4) * static_cast<double>(blocks) * static_cast<double>(block_cost);
  auto wanted = static_cast<std::int64_t>(std::min(cost / kLeastTaskCost, kTasksPerThread * threads));
  if (threads == 1 || wanted < 2) return;
  if (wanted > threads) wanted -= wanted % threads;
  // Each task reads all of the operand that is not cut, so cut the larger.
  const auto even_shares = [threads](std::int64_t parts) {
    return parts > threads ? divide_up(parts, threads) * threads : parts;
  };
  if (blocks * kBlockColumns >= rows / row_parts_)
    column_parts_ = std::min(blocks, even_shares(divide_up(wanted, row_parts_)));
  if (column_parts_ % threads == 0) return;
  row_parts_ =
      std::min(even_shares(std::max(row_parts_, divide_up(wanted, column_parts_))), divide_up(rows, kSumStripRows));
}

BlockGrid::Task BlockGrid::operator[](std::int64_t index) const {
  const std::int64_t strips = divide_up(rows_, kSumStripRows);
  const std::int64_t row_part = index / column_parts_, column_part = index % column_parts_;
  const std::int64_t first = strips * row_part / row_parts_ * kSumStripRows;
  const std::int64_t last = std::min(rows_, strips * (row_part + 1) / row_parts_ * kSumStripRows);
  return {first, last - first, blocks_ * column_part / column_parts_, blocks_ * (column_part + 1) / column_parts_};
}

}  // namespace torshq::detail
