// Softmax and normalization: kernels that see a whole row at once.
#include <cmath>

#include "cpu/core_kernels.hpp"
#include "cpu/softmax_parts.hpp"

namespace torshq::detail {
namespace {

struct RowMoments {
  double mean = 0, square = 0;
};

}  // namespace
}  // namespace torshq::detail

#define TORSHQ_KERNEL_TEXT "cpu/rows.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {
namespace {

void share_last_axis_rows(const KernelCall& call, FunctionRef<void(std::int64_t row, std::int64_t length)> run_row) {
  const Shape& shape = call.inputs[0].layout->shape;
  const std::int64_t length = shape.empty() ? 1 : shape[-1];
  std::int64_t rows = 1;
  for (int axis = 0; axis + 1 < shape.rank(); ++axis) rows *= shape[axis];
  share_items(call.team, rows, 8 * length + 400, [&](std::int64_t first, std::int64_t last, Scratch& /*unused*/) {
    for (std::int64_t row = first; row < last; ++row) run_row(row, length);
  });
}

}  // namespace

void run_softmax(const Softmax& softmax, const KernelCall& call) {
  const auto run_row = TORSHQ_DISPATCH(softmax_row);
  share_last_axis_rows(call, [&](std::int64_t row, std::int64_t length) {
    run_row(call.inputs[0].as<float>() + row * length, call.outputs[0].as<float>() + row * length, length,
            softmax.logarithmic);
  });
}

void run_normalize(const Normalize& normalize, const KernelCall& call) {
  const auto run_row = TORSHQ_DISPATCH(normalize_row);
  share_last_axis_rows(call, [&](std::int64_t row, std::int64_t length) { run_row(normalize, call, row, length); });
}

}  // namespace torshq::detail
