// Softmax and normalization: kernels that see a whole row at once.
#include <cmath>

#include "cpu/core_kernels.hpp"
#include "cpu/softmax_parts.hpp"

#define TORSHQ_KERNEL_TEXT "cpu/rows.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {
namespace {

void share_last_axis_rows(const KernelCall& call, FunctionRef<void(const FloatRows& rows, std::int64_t first)> run) {
  const Shape& shape = call.inputs[0].layout->shape;
  const std::int64_t length = shape.empty() ? 1 : shape[-1];
  std::int64_t rows = 1;
  for (int axis = 0; axis + 1 < shape.rank(); ++axis) rows *= shape[axis];
  share_rows(call.team, {call.inputs[0].as<float>(), length, rows, length}, 4 * length + 200, run);
}

}  // namespace

void run_softmax(const Softmax& softmax, const KernelCall& call) {
  share_last_axis_rows(call, [&](const FloatRows& rows, std::int64_t first) {
    TORSHQ_DISPATCH(softmax_rows)(rows, call.outputs[0].as<float>() + first * rows.length, softmax.logarithmic);
  });
}

void run_normalize(const Normalize& normalize, const KernelCall& call) {
  share_last_axis_rows(call, [&](const FloatRows& rows, std::int64_t first) {
    TORSHQ_DISPATCH(normalize_rows)(normalize, call, rows, first);
  });
}

}  // namespace torshq::detail
