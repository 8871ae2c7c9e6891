// From a block's sums to the outputs. Whole vectors under the usual stages take a loop that keeps each channel's
// constants in registers; all else goes through finish_tile, which defines the bits.

// quantize(clip(v)) in fewer steps. The division stays. Rounding, clamping and dividing by a positive scale are all
// monotonic, so the clip's ends can be quantized beforehand, and the clamp can come before the rounding.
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
    const F32 zero_code = splat(stages.code_zero);
    lo = quantize(clip_lo, scale, zero_code, splat(stages.code_lo), splat(stages.code_hi)) - zero_code;
    hi = quantize(clip_hi, scale, zero_code, splat(stages.code_lo), splat(stages.code_hi)) - zero_code;
    zero = to_int(zero_code);
  }

  // Only each lane's low byte is meaningful.
  TORSHQ_INLINE I32 operator()(F32 v) const {
    const F32 steps = select(is_nan(v), zeros(), min(max(v / scale, lo), hi));
    return to_bits(steps + splat(kRounder)) + zero;
  }

  F32 scale, lo, hi;
  I32 zero;
};

// One vector of channels on its way down the rows.
template <bool kValues, bool kCodes>
struct ColumnFinisher {
  // Each result is a long chain of dependent steps, so several rows go through each stage together.
  template <int kRows>
  TORSHQ_INLINE void finish_rows(const BoundEpilogue& stages, const BlockSums& block, const ClippedQuantizer& quantizer,
                                 std::int64_t row) const {
    const std::int64_t at = row * kBlockColumns + column, stride = block.place.output_stride;
    const std::int64_t position = kept_in_a_register(block.place.position + row * stride + column);
    F32 v[kRows];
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
      for (int r = 0; r < kRows; ++r) v[r] = v[r] + load(stages.residual + position + r * stride);
    }
    TORSHQ_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if constexpr (kValues) store(stages.values + position + r * stride, min(hi, max(lo, v[r])));
      if constexpr (kCodes) store(stages.codes + position + r * stride, quantizer(v[r]));
    }
  }

  std::int64_t column;
  F32 factor;  // the weights' scale, times the rows' if they share one
  F32 bias, scale, shift, lo, hi;
};

TORSHQ_INLINE F32 load_or(const float* stage, std::int64_t channel, float otherwise) {
  return stage != nullptr ? load(stage + channel) : splat(otherwise);
}

template <bool kValues, bool kCodes>
TORSHQ_NOINLINE void finish_whole_vectors(const BoundEpilogue& epilogue, const BlockSums& sums, std::int64_t columns) {
  constexpr int kRows = kIsa == Isa::portable ? 1 : 6;
  const BoundEpilogue stages = epilogue;
  const BlockSums block = sums;
  const bool clips = stages.activation == Epilogue::Activation::clip;
  const F32 lo = splat(clips ? stages.clip_lo : -kInfiniteFloat), hi = splat(clips ? stages.clip_hi : kInfiniteFloat);
  const ClippedQuantizer quantizer(stages, lo, hi);
  const F32 shared_scale = splat(block.row_step == 0 ? *block.row_scales : 1.0F);
  for (std::int64_t column = 0; column < columns; column += kLanes) {
    // Adding -0 and multiplying by 1 change no bits.
    const std::int64_t channel = block.place.channel + column;
    const ColumnFinisher<kValues, kCodes> finisher{column,
                                                   shared_scale * load(block.column_scales + column),
                                                   load_or(stages.bias, channel, -0.0F),
                                                   load_or(stages.scale, channel, 1.0F),
                                                   load_or(stages.shift, channel, -0.0F),
                                                   lo,
                                                   hi};
    std::int64_t row = 0;
    for (; row + kRows <= block.place.rows; row += kRows)
      finisher.template finish_rows<kRows>(stages, block, quantizer, row);
    for (; kRows > 1 && row < block.place.rows; ++row) finisher.template finish_rows<1>(stages, block, quantizer, row);
  }
}

inline void finish_integer_block(const BoundEpilogue& stages, const BlockSums& block) {
  const bool usual = (stages.activation == Epilogue::Activation::none ||
                      (stages.activation == Epilogue::Activation::clip && stages.clip_lo <= stages.clip_hi)) &&
                     (stages.codes == nullptr || ClippedQuantizer::suits(stages));
  const std::int64_t done = usual ? block.place.columns / kLanes * kLanes : 0;
  if (done > 0) {
    (stages.codes == nullptr    ? finish_whole_vectors<true, false>
     : stages.values == nullptr ? finish_whole_vectors<false, true>
                                : finish_whole_vectors<true, true>)(stages, block, done);
  }
  if (done == block.place.columns) return;
  for (std::int64_t row = 0; row < block.place.rows; ++row) {
    const F32 row_scale = splat(block.row_scales[row * block.row_step]);
    for (std::int64_t column = done; column < block.place.columns; column += kLanes) {
      const std::int64_t at = row * kBlockColumns + column;
      const int count = lanes_for(block.place.columns - column);
      const F32 sum =
          block.sums != nullptr ? to_float(load_first(block.sums + at, count)) : load_first(block.totals + at, count);
      store_first(block.totals + at, sum * (row_scale * load_first(block.column_scales + column, count)), count);
    }
  }
  finish_tile(stages, {block.totals + done, kBlockColumns, block.place.rows, block.place.columns - done,
                       block.place.channel + done, block.place.position + done, block.place.output_stride});
}
