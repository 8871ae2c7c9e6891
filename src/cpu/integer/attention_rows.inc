namespace {

TORSHQ_INLINE Bundle symmetric_scales(const BundledRows& x, const Bundle& factor, float qmax, float of_zeros) {
  Bundle size = bundled::zeros();
  for (std::int64_t at = 0; at < x.length; at += kLanes) size = max(abs(finite_part(x.load_at(at, 0) * factor)), size);
  const Bundle scale = largest_lanes(size) / bundled::splat(qmax);
  return select(scale == bundled::zeros(), bundled::splat(of_zeros), bounded_scale(scale));
}

TORSHQ_INLINE I32 symmetric_codes(F32 x, F32 scale, float qmax) {
  return to_int(quantize(x, scale, zeros(), splat(-qmax), splat(qmax)));
}

void pack_key_rows(const FloatRows& keys, float key_factor, PackedTokens& packed) {
  const Bundle factor = bundled::splat(key_factor);
  const float qmax = packed.qmax;
  for (std::int64_t first = packed.count; first < keys.count; first += kWays) {
    const BundledRows x(keys, first);
    const Bundle scale = symmetric_scales(x, factor, qmax, 1);
    bundled::I32 sums = bundled::splat(0);
    std::uint8_t* quads[kWays];
    TORSHQ_EACH_WAY quads[way] =
        packed.bytes + (x.numbers[way] >> 4) * packed.layout.codes_stride + (x.numbers[way] & (kPanelRows - 1)) * 4;
    for (std::int64_t at = 0; at < x.length; at += kLanes) {
      const Bundle value = x.load_at(at, 0) * factor;
      std::uint8_t bytes[kWays][kLanes];
      TORSHQ_EACH_WAY {
        const I32 codes = symmetric_codes(value.ways[way], scale.ways[way], qmax);
        sums.ways[way] = sums.ways[way] + codes;
        store(bytes[way], codes);
      }
      for (int lane = 0; lane < kLanes && at + lane < x.length; lane += 4)
        TORSHQ_EACH_WAY std::memcpy(quads[way] + (at + lane) * kPanelRows, bytes[way] + lane, 4);
    }
    TORSHQ_EACH_WAY {
      packed.scales()[x.numbers[way]] = first_lane(scale.ways[way]);
      packed.sums()[x.numbers[way]] = static_cast<std::int32_t>(sum_lanes(to_float(sums.ways[way])));  // below 2^24
    }
  }
  packed.count = std::max(packed.count, keys.count);
}

// The next quad of values, which may be short.
void pack_value_quad(const FloatRows& values, PackedTokens& packed, float* value_scales) {
  const std::int64_t first = packed.count, count = std::min<std::int64_t>(4, values.count - first);
  F32 scales[4];
  for (int row = 0; row < 4; row += kWays) {
    const Bundle found =
        symmetric_scales(BundledRows(values, first + row), bundled::splat(1.0F), packed.qmax, 0x1p-126F);
    TORSHQ_EACH_WAY scales[row + way] = found.ways[way];
  }
  for (int row = 0; row < count; ++row) value_scales[first + row] = first_lane(scales[row]);
  for (std::int64_t at = 0; at < values.length; at += kLanes) {
    I32 bytes = splat(0), sums = load(packed.sums() + at);
    TORSHQ_UNROLL
    for (int row = 0; row < 4; ++row) {
      if (row >= count) break;
      const F32 value = load_up_to(values.data + (first + row) * values.stride + at, values.length - at);
      const I32 codes = symmetric_codes(value, scales[row], packed.qmax);
#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__
      bytes = bytes | ((codes & splat(0xFF)) << (24 - 8 * row));
#else
      bytes = bytes | ((codes & splat(0xFF)) << (8 * row));
#endif
      sums = sums + codes;
    }
    store(packed.sums() + at, sums);
    std::uint8_t* const unit = packed.bytes + first * kPanelRows + at / kPanelRows * packed.layout.codes_stride;
    std::memcpy(unit + at % kPanelRows * 4, &bytes, sizeof bytes);
  }
  packed.count += count;
}

void take_logarithms(const float* x, std::int64_t length, float* logarithms) {
  for (std::int64_t at = 0; at < length; at += kLanes)
    store_up_to(logarithms + at, log(load_up_to(x + at, length - at)), length - at);
}

// The weights take the place of the scores on the way.
void weigh_in_bytes(const FloatRows& scores, const float* scales, const float* logarithms, const ByteRows& bytes) {
  const std::int64_t keys = scores.length;
  for (std::int64_t row = 0; row < scores.count; row += kWays) {
    const BundledRows x(scores, row);
    Bundle peak = bundled::splat(-kInfiniteFloat), top = peak;
    for (std::int64_t at = 0; at < keys; at += kLanes) {
      const Bundle score = x.load_at(at, -kInfiniteFloat);
      peak = max(score, peak);
      top = max(score + bundled::repeated(load_up_to(logarithms + at, keys - at)), top);
    }
    peak = softmax_peaks(peak);
    const Bundle step = bounded_scale(exp(largest_lanes(top) - peak) / bundled::splat(255.0F));
    const Bundle inverse = bundled::splat(1.0F) / step;

    store_softmax_weights(x, peak, x);
    std::uint8_t* codes[kWays];
    TORSHQ_EACH_WAY codes[way] = bytes.codes + x.numbers[way] * bytes.stride;
    WeightTotals totals;
    for (std::int64_t first = 0; first < keys; first += WeightTotals::kMostBeforeFlush) {
      const std::int64_t end = std::min(keys, first + WeightTotals::kMostBeforeFlush);
      for (std::int64_t at = first; at < end; at += kLanes) {
        const Bundle weight = x.load_at(at, 0);
        totals.add(weight);
        // A NaN may take any code, since it spoils the total.
        const Bundle units = weight * bundled::repeated(load_up_to(scales + at, keys - at)) * inverse;
        const bundled::I32 rounded = to_bits(at_most(units, 255) + bundled::splat(ByteQuantizer::kRounder));
        TORSHQ_EACH_WAY store(codes[way] + at, rounded.ways[way]);
      }
      totals.flush();
    }
    TORSHQ_EACH_WAY bytes.scales[x.numbers[way]] =
        first_lane(step.ways[way] * splat(static_cast<float>(1 / totals.divisor(way))));
  }
}

void scale_sums(const BlockProduct& block, std::int64_t columns, float* products, std::int64_t stride) {
  const std::int32_t* sums = block.sums;
  const auto* const column_scales = reinterpret_cast<const float*>(block.panels.scales);
  for (std::int64_t row = 0, rows = block.rows.count; row < rows; ++row, sums += kBlockColumns, products += stride) {
    const F32 row_scale = splat(block.rows.scales[row]);
    if (columns == kBlockColumns) {
      TORSHQ_UNROLL
      for (int at = 0; at < kBlockColumns; at += kLanes)
        store(products + at, to_float(load(sums + at)) * (row_scale * load(column_scales + at)));
      continue;
    }
    for (std::int64_t at = 0; at < columns; at += kLanes)
      store_up_to(products + at, to_float(load(sums + at)) * (row_scale * load(column_scales + at)), columns - at);
  }
}

constexpr AttentionRowKernels kAttentionRowKernels = {pack_key_rows, pack_value_quad, take_logarithms, weigh_in_bytes,
                                                      scale_sums};

}  // namespace
