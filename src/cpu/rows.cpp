// Softmax and normalization: kernels that see a whole row at once.
#include "cpu/rows.hpp"

#include <cmath>

#include "cpu/core_kernels.hpp"
#include "cpu/map/loops.hpp"
#include "cpu/softmax_parts.hpp"

#define TORSHQ_KERNEL_TEXT "cpu/rows.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {
namespace {

FloatRows last_axis_rows(const Operand& x) {
  const Shape& shape = x.layout->shape;
  const std::int64_t length = shape.empty() ? 1 : shape[-1];
  std::int64_t rows = 1;
  for (int axis = 0; axis + 1 < shape.rank(); ++axis) rows *= shape[axis];
  return {x.as<float>(), length, rows, length};
}

std::int64_t cost_of_row(const FloatRows& rows) { return 4 * rows.length + 200; }

// A few rows at a time, so that they are quantized from the nearest cache.
void normalize_to_codes(const Normalize& normalize, const KernelCall& call, const Operand& codes) {
  constexpr std::int64_t kFloatsInCache = 2048;
  const FloatRows rows = last_axis_rows(call.inputs[Normalize::kX]);
  const Operand& y = call.outputs[Normalize::kY];
  const std::int64_t length = rows.length, each = round_up(divide_up(kFloatsInCache, length + 1), kMostWays);
  share_items(call.team, divide_up(rows.count, each), each * cost_of_row(rows),
              [&](std::int64_t first, std::int64_t last, Scratch& scratch) {
                const Scratch::Frame frame(scratch);
                float* const spare =
                    y.dtype == DType::f32 ? nullptr : scratch.take<float>(std::min(each, rows.count) * length);
                for (std::int64_t row = first * each; row < last * each; row += each) {
                  const FloatRows few{rows.data + row * length, length, std::min(each, rows.count - row), length};
                  float* const values = y.dtype == DType::f32 ? y.as<float>() + row * length : spare;
                  TORSHQ_DISPATCH(normalize_rows)(normalize, call, few, row, values);
                  write_result_codes(normalize.coded, call, values, few.count * length,
                                     codes.as<std::uint8_t>() + row * length);
                }
              });
}

}  // namespace

void softmax_of_rows(const FloatRows& scores, float* weights) { TORSHQ_DISPATCH(softmax_rows)(scores, weights, false); }

void write_result_codes(const CodedResult& coded, const KernelCall& call, const float* values, std::int64_t count,
                        std::uint8_t* codes) {
  constexpr std::int64_t kMostInOneLoop = 1 << 20;
  const Operand* const grid = call.inputs.end() - 2;
  for (std::int64_t at = 0; at < count; at += kMostInOneLoop) {
    byte_quantizing_loop()(codes + at, values + at, grid[0].data, grid[1].data,
                           static_cast<int>(std::min(kMostInOneLoop, count - at)), {{1, 0, 0}, coded.lo, coded.hi});
  }
}

void run_softmax(const Softmax& softmax, const KernelCall& call) {
  const FloatRows all = last_axis_rows(call.inputs[0]);
  share_rows(call.team, all, cost_of_row(all), [&](const FloatRows& rows, std::int64_t first) {
    TORSHQ_DISPATCH(softmax_rows)(rows, call.outputs[0].as<float>() + first * rows.length, softmax.logarithmic);
  });
}

void run_normalize(const Normalize& normalize, const KernelCall& call) {
  const Operand &y = call.outputs[Normalize::kY], &last = call.outputs[call.outputs.size() - 1];
  if (y.dtype == DType::u8) return normalize_to_codes(normalize, call, y);
  if (last.present() && last.dtype == DType::u8) return normalize_to_codes(normalize, call, last);
  const FloatRows all = last_axis_rows(call.inputs[Normalize::kX]);
  share_rows(call.team, all, cost_of_row(all), [&](const FloatRows& rows, std::int64_t first) {
    TORSHQ_DISPATCH(normalize_rows)(normalize, call, rows, first, y.as<float>() + first * rows.length);
  });
}

}  // namespace torshq::detail
