#include "cpu/bundle.hpp"

#include "cpu/core_kernels.hpp"

namespace torshq::detail {

void share_rows(const Team& team, const FloatRows& rows, std::int64_t row_cost,
                FunctionRef<void(const FloatRows&, std::int64_t)> task) {
  share_items(team, divide_up(rows.count, kMostWays), kMostWays * row_cost,
              [&](std::int64_t first, std::int64_t last, Scratch& /*unused*/) {
                const std::int64_t row = first * kMostWays, count = std::min(rows.count, last * kMostWays) - row;
                task({rows.data + row * rows.stride, rows.stride, count, rows.length}, row);
              });
}

ByteQuantizer::ByteQuantizer(float step, float zero_code, float lo_code, float hi_code, float clip_lo, float clip_hi)
    : scale(step), zero(zero_code), lo(lo_code), hi(hi_code), least_value(clip_lo), greatest_value(clip_hi) {
  const auto is_byte = [](float code) {
    return code >= 0 && code <= 255 && code == static_cast<float>(static_cast<int>(code));
  };
  const bool is_plain_grid = scale > 0x1p-100F && scale < 0x1p100F && is_byte(zero) && is_byte(lo) && is_byte(hi);
  if (!is_plain_grid || lo > hi || !(clip_lo <= clip_hi)) return;
  // The margin covers three roundings: the reciprocal's, this product's, and the quotient's own.
  reciprocal_below = 1 / scale * (1 - 0x1p-22F);
  reciprocal_above = 1 / scale * (1 + 0x1p-22F);
  least_code = static_cast<std::int32_t>(lo);
  greatest_code = static_cast<std::int32_t>(hi);
  if (clip_lo == -kInfiniteFloat && clip_hi == kInfiniteFloat) return;
  // Quantizing is monotonic, so it may come before the clip.
  using portable::splat;
  const portable::I32 ends =
      to_int(quantize({{clip_lo, clip_hi, 0, 0}}, splat(scale), splat(zero), splat(lo), splat(hi)));
  least_code = ends.raw[0];
  greatest_code = ends.raw[1];
}

}  // namespace torshq::detail
