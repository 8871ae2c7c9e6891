namespace {

void quantize_bundled_rows(const FloatRows& rows, const RowCodes& results) {
  constexpr std::int64_t kLeastForShortcut = 128, kMostInOneLoop = 1 << 20;
  const Bundle steps = bundled::splat(255.0F), nothing = bundled::zeros();
  for (std::int64_t first = 0; first < rows.count; first += kWays) {
    const BundledRows x(rows, first);
    Bundle below = nothing, hi = nothing;
    for (std::int64_t at = 0; at < x.length; at += kLanes) {
      const Bundle value = finite_part(x.load_at(at, 0));
      below = max(-value, below);
      hi = max(value, hi);
    }
    below = largest_lanes(below), hi = largest_lanes(hi);
    const Bundle range = hi + below;
    const Bundle wanted = select(range < bundled::splat(kInfiniteFloat), range / steps, hi / steps + below / steps);
    const Bundle scale = select(wanted == nothing, bundled::splat(1.0F), bounded_scale(wanted));
    const Bundle zero = clip(round(below / scale), zeros(), splat(255.0F));
    TORSHQ_EACH_WAY {
      results.scales[x.numbers[way]] = first_lane(scale.ways[way]);
      results.zeros[x.numbers[way]] = first_lane(zero.ways[way]);
    }

    if (x.length >= kLeastForShortcut && x.length <= kMostInOneLoop) {
      for (std::int64_t row = first; row < std::min(rows.count, first + kWays); ++row) {
        byte_quantizing_loop()(results.codes + row * results.stride, rows.data + row * rows.stride,
                               results.scales + row, results.zeros + row, static_cast<int>(x.length),
                               {{1, 0, 0}, 0, 255});
      }
      continue;
    }
    for (std::int64_t at = 0; at < x.length; at += kLanes) {
      const Bundle value = x.load_at(at, 0);
      TORSHQ_EACH_WAY store_up_to(
          results.codes + x.numbers[way] * results.stride + at,
          to_int(quantize(value.ways[way], scale.ways[way], zero.ways[way], zeros(), splat(255.0F))), x.length - at);
    }
  }
}

}  // namespace
