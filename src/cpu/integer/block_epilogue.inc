// From a block's sums to the outputs. The usual stages take a loop that keeps each channel's constants in registers;
// all else goes through finish_tile, which defines the bits.

// quantize(clip(v)) in fewer steps. The division stays. Rounding, clamping and dividing by a positive scale are all
// monotonic, so the clip's ends can be quantized beforehand, and the clamp can come on either side of the rounding.
struct ClippedQuantizer {
  static constexpr float kRounder = 0x1.8p23F;  // adding it rounds to even, into the low bits

  static bool suits(const BoundEpilogue& stages) {
    const auto is_byte = [](float code) {
      return code >= 0 && code <= 255 && code == static_cast<float>(static_cast<int>(code));
    };
    return stages.code_scale > 0 && stages.code_scale < kInfiniteFloat && is_byte(stages.code_zero) &&
           is_byte(stages.code_lo) && is_byte(stages.code_hi);
  }

  TORSHQ_INLINE ClippedQuantizer(const BoundEpilogue& stages, F32 clip_lo, F32 clip_hi)
      : scale(splat(stages.code_scale)) {
    const F32 zero_code = splat(stages.code_zero), least = splat(stages.code_lo), most = splat(stages.code_hi);
    lo = quantize(clip_lo, scale, zero_code, least, most) - zero_code;
    hi = to_bits(quantize(clip_hi, scale, zero_code, least, most) - zero_code + splat(kRounder));
    zero = to_int(zero_code);
    nan_is_least = !any(lo != zeros());
  }

  // Only each lane's low byte is meaningful. NaN gives the least code.
  TORSHQ_INLINE I32 operator()(F32 v) const { return min(to_bits(max(v / scale, lo) + splat(kRounder)), hi) + zero; }

  F32 scale, lo;
  I32 hi, zero;
  bool nan_is_least;  // as after a ReLU: the least code is the zero point
};

TORSHQ_INLINE F32 load_lanes(const float* from, int count) {
  return count == kLanes ? load(from) : load_first(from, count);
}

template <class T, class Vector>
TORSHQ_INLINE void store_lanes(T* to, Vector v, int count) {
  count == kLanes ? store(to, v) : store_first(to, v, count);
}

// One vector of channels on its way down the rows.
template <bool kValues, bool kCodes>
struct ColumnFinisher {
  // Each result is a long chain of dependent steps, so several rows go through each stage together.
  template <int kRows>
  TORSHQ_INLINE void compute(const BoundEpilogue& stages, const BlockSums& block, std::int64_t row, int count,
                             F32 (&v)[kRows]) const {
    const std::int64_t at = row * kBlockColumns + column;
    if (block.sums != nullptr) {
      TORSHQ_UNROLL
      for (int r = 0; r < kRows; ++r) v[r] = to_float(load(block.sums + at + r * kBlockColumns));
    } else {
      TORSHQ_UNROLL
      for (int r = 0; r < kRows; ++r) v[r] = load(block.totals + at + r * kBlockColumns);
    }
    if (block.row_step == 0) {
      TORSHQ_UNROLL
      for (int r = 0; r < kRows; ++r) v[r] = v[r] * factor + bias;
    } else {
      TORSHQ_UNROLL
      for (int r = 0; r < kRows; ++r) v[r] = v[r] * (splat(block.row_scales[row + r]) * factor) + bias;
    }
    if (stages.scale != nullptr || stages.shift != nullptr) {
      TORSHQ_UNROLL
      for (int r = 0; r < kRows; ++r) v[r] = v[r] * scale + shift;
    }
    if (stages.residual != nullptr) {
      TORSHQ_UNROLL
      for (int r = 0; r < kRows; ++r) v[r] = v[r] + load_lanes(stages.residual + position(block, row + r), count);
    }
  }

  template <int kRows>
  TORSHQ_INLINE void finish_rows(const BoundEpilogue& stages, const BlockSums& block, const ClippedQuantizer& quantizer,
                                 std::int64_t row, int count) const {
    row = kept_in_a_register(row);
    F32 v[kRows];
    compute(stages, block, row, count, v);
    if constexpr (kValues) {
      TORSHQ_UNROLL
      for (int r = 0; r < kRows; ++r)
        store_lanes(stages.values + position(block, row + r), min(hi, max(lo, v[r])), count);
    }
    if constexpr (kCodes) {
      if (quantizer.nan_is_least) {
        TORSHQ_UNROLL
        for (int r = 0; r < kRows; ++r) store_lanes(stages.codes + position(block, row + r), quantizer(v[r]), count);
      } else {
        TORSHQ_UNROLL
        for (int r = 0; r < kRows; ++r) {
          store_lanes(stages.codes + position(block, row + r), select(is_nan(v[r]), quantizer.zero, quantizer(v[r])),
                      count);
        }
      }
    }
  }

  TORSHQ_INLINE std::int64_t position(const BlockSums& block, std::int64_t row) const {
    return block.place.position + column + row * block.place.output_stride;
  }

  std::int64_t column;
  F32 factor;  // the weights' scale, times the rows' if they share one
  F32 bias, scale, shift, lo, hi;
};

TORSHQ_INLINE F32 load_or(const float* stage, std::int64_t channel, int count, float otherwise) {
  return stage != nullptr ? load_first(stage + channel, count) : splat(otherwise);
}

template <bool kValues, bool kCodes>
TORSHQ_NOINLINE void finish_usual_stages(const BoundEpilogue& epilogue, const BlockSums& sums) {
  constexpr int kRows = kIsa == Isa::portable ? 1 : 6;
  const BoundEpilogue stages = epilogue;
  const BlockSums block = sums;
  const bool clips = stages.activation == Epilogue::Activation::clip;
  const F32 lo = splat(clips ? stages.clip_lo : -kInfiniteFloat), hi = splat(clips ? stages.clip_hi : kInfiniteFloat);
  const ClippedQuantizer quantizer(stages, lo, hi);
  const F32 shared_scale = splat(block.row_step == 0 ? *block.row_scales : 1.0F);
  for (std::int64_t column = 0; column < block.place.columns; column += kLanes) {
    const std::int64_t channel = block.place.channel + column;
    const int count = lanes_for(block.place.columns - column);
    // Adding -0 and multiplying by 1 change no bits.
    const ColumnFinisher<kValues, kCodes> finisher{column,
                                                   shared_scale * load_first(block.column_scales + column, count),
                                                   load_or(stages.bias, channel, count, -0.0F),
                                                   load_or(stages.scale, channel, count, 1.0F),
                                                   load_or(stages.shift, channel, count, -0.0F),
                                                   lo,
                                                   hi};
    std::int64_t row = 0;
    for (; count == kLanes && row + kRows <= block.place.rows; row += kRows) {
      finisher.template finish_rows<kRows>(stages, block, quantizer, row, kLanes);
    }
    for (; row < block.place.rows; ++row) finisher.template finish_rows<1>(stages, block, quantizer, row, count);
  }
}

inline void finish_integer_block(const BoundEpilogue& stages, const BlockSums& block) {
  const bool clips = stages.activation == Epilogue::Activation::clip && stages.clip_lo <= stages.clip_hi;
  if (clips || stages.activation == Epilogue::Activation::none) {
    if (stages.codes == nullptr) return finish_usual_stages<true, false>(stages, block);
    if (ClippedQuantizer::suits(stages)) {
      return (stages.values == nullptr ? finish_usual_stages<false, true> : finish_usual_stages<true, true>)(stages,
                                                                                                             block);
    }
  }
  ProductTile tile = block.place;
  tile.products = block.totals;
  tile.stride = kBlockColumns;
  for (std::int64_t column = 0; column < tile.columns; column += kLanes) {
    const int count = lanes_for(tile.columns - column);
    const F32 column_scale = load_first(block.column_scales + column, count);
    for (std::int64_t row = 0; row < tile.rows; ++row) {
      const std::int64_t at = row * kBlockColumns + column;
      const F32 sum = block.sums != nullptr ? to_float(load(block.sums + at)) : load(block.totals + at);
      store_lanes(block.totals + at, sum * (splat(block.row_scales[row * block.row_step]) * column_scale), count);
    }
  }
  finish_tile(stages, tile);
}
