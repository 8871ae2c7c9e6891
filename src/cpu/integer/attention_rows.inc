namespace {

// The least of 0 and a row's finite values in `lo`, and the greatest in `hi`, in every lane.
TORSHQ_INLINE void finite_bounds(const float* x, std::int64_t length, F32& lo, F32& hi) {
  lo = hi = zeros();
  for (std::int64_t at = 0; at < length; at += kLanes) {
    const F32 given = load_up_to(x + at, length - at);
    const F32 value = select(abs(given) < splat(kInfiniteFloat), given, zeros());
    lo = min(value, lo);
    hi = max(value, hi);
  }
  lo = -largest_lane(-lo);
  hi = largest_lane(hi);
}

TORSHQ_INLINE F32 bounded_scale(F32 scale) { return clip(scale, splat(0x1p-126F), splat(0x1p126F)); }

TORSHQ_INLINE F32 symmetric_scale(const float* x, std::int64_t length, float qmax, float of_zeros) {
  F32 size = zeros();
  for (std::int64_t at = 0; at < length; at += kLanes) {
    const F32 given = abs(load_up_to(x + at, length - at));
    size = max(select(given < splat(kInfiniteFloat), given, zeros()), size);
  }
  const F32 scale = largest_lane(size) / splat(qmax);
  return select(scale == zeros(), splat(of_zeros), bounded_scale(scale));
}

TORSHQ_INLINE I32 symmetric_codes(const float* x, std::int64_t left, F32 scale, float qmax) {
  return to_int(quantize(load_up_to(x, left), scale, zeros(), splat(-qmax), splat(qmax)));
}

float quantize_query(const float* x, std::int64_t width, std::uint8_t* codes, std::int32_t& zero_point) {
  const F32 steps = splat(255.0F);
  F32 lo, hi;
  finite_bounds(x, width, lo, hi);
  const F32 below = zeros() - lo, range = hi - lo;
  const F32 wanted = select(range < splat(kInfiniteFloat), range / steps, hi / steps + below / steps);
  const F32 scale = select(wanted == zeros(), splat(1.0F), bounded_scale(wanted));
  const F32 zero = clip(round(below / scale), zeros(), steps);
  for (std::int64_t at = 0; at < width; at += kLanes)
    store(codes + at, to_int(quantize(load_up_to(x + at, width - at), scale, zero, zeros(), steps)));
  zero_point = static_cast<std::int32_t>(first_lane(zero));
  return first_lane(scale);
}

float pack_key(const float* x, std::int64_t width, float qmax, std::uint8_t* quads, std::int32_t& sum) {
  const F32 scale = symmetric_scale(x, width, qmax, 1);
  I32 sums = splat(0);
  for (std::int64_t at = 0; at < width; at += kLanes) {
    const I32 codes = symmetric_codes(x + at, width - at, scale, qmax);
    sums = sums + codes;
    std::uint8_t bytes[kLanes];
    store(bytes, codes);
    TORSHQ_UNROLL
    for (int lane = 0; lane < kLanes; lane += 4) {
      if (at + lane < width) std::memcpy(quads + (at + lane) * kPanelRows, bytes + lane, 4);
    }
  }
  sum = static_cast<std::int32_t>(sum_lanes(to_float(sums)));  // below 2^24
  return first_lane(scale);
}

void pack_values(const float* const* rows, int count, std::int64_t out, float qmax, const ValueQuad& quad) {
  F32 scales[4];
  for (int row = 0; row < count; ++row) {
    scales[row] = symmetric_scale(rows[row], out, qmax, 0x1p-126F);
    quad.scales[row] = first_lane(scales[row]);
  }
  for (std::int64_t at = 0; at < out; at += kLanes) {
    I32 bytes = splat(0), sums = load(quad.sums + at);
    for (int row = 0; row < count; ++row) {
      const I32 codes = symmetric_codes(rows[row] + at, out - at, scales[row], qmax);
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
      bytes = bytes | ((codes & splat(0xFF)) << (24 - 8 * row));
#else
      bytes = bytes | ((codes & splat(0xFF)) << (8 * row));
#endif
      sums = sums + codes;
    }
    store(quad.sums + at, sums);
    std::memcpy(quad.unit + at / kPanelRows * quad.panel_bytes + at % kPanelRows * 4, &bytes, sizeof bytes);
  }
}

void take_logarithms(const float* x, std::int64_t length, float* logarithms) {
  for (std::int64_t at = 0; at < length; at += kLanes)
    store_up_to(logarithms + at, log(load_up_to(x + at, length - at)), length - at);
}

float weigh_in_bytes(const float* x, std::int64_t keys, const float* scales, const float* logarithms,
                     std::uint8_t* codes) {
  const F32 lowest = splat(-kInfiniteFloat), steps = splat(255.0F);
  F32 peak = lowest, top = lowest;
  for (std::int64_t at = 0; at < keys; at += kLanes) {
    const F32 score = padded(load_up_to(x + at, keys - at), keys - at, lowest);
    peak = max(score, peak);
    top = max(score + load_up_to(logarithms + at, keys - at), top);
  }
  peak = softmax_peak(peak);
  const F32 step = bounded_scale(exp(largest_lane(top) - peak) / steps), inverse = splat(1.0F) / step;

  WeightTotal weights;
  for (std::int64_t first = 0; first < keys; first += WeightTotal::kMostBeforeFlush) {
    for (std::int64_t at = first; at < std::min(keys, first + WeightTotal::kMostBeforeFlush); at += kLanes) {
      const F32 weight = exp(padded(load_up_to(x + at, keys - at) - peak, keys - at, lowest));
      weights.add(weight);
      // A NaN may take any code, since it spoils the total.
      store(codes + at, to_int(min(round(weight * load_up_to(scales + at, keys - at) * inverse), steps)));
    }
    weights.flush();
  }
  return first_lane(step * splat(static_cast<float>(1 / weights.divisor())));
}

void scale_sums(const BlockProduct& block, std::int64_t columns, float* products, std::int64_t stride) {
  for (std::int64_t at = 0; at < columns; at += kLanes) {
    const F32 column_scales = load(reinterpret_cast<const float*>(block.panels.scales) + at);
    for (std::int64_t row = 0; row < block.rows.count; ++row) {
      const F32 sums = to_float(load(block.sums + row * kBlockColumns + at));
      store_up_to(products + row * stride + at, sums * (splat(block.rows.scales[row]) * column_scales), columns - at);
    }
  }
}

constexpr AttentionRowKernels kAttentionRowKernels = {quantize_query,  pack_key,       pack_values,
                                                      take_logarithms, weigh_in_bytes, scale_sums};

}  // namespace
