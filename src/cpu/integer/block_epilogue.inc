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

TORSHQ_INLINE F32 block_sum(const BlockSums& block, std::int64_t at) {
  return block.sums != nullptr ? to_float(load(block.sums + at)) : load(block.totals + at);
}

template <bool kValues, bool kCodes>
TORSHQ_NOINLINE void finish_whole_vectors(const BoundEpilogue& epilogue, const BlockSums& sums, std::int64_t columns) {
  const BoundEpilogue stages = epilogue;
  const BlockSums block = sums;
  const bool clips = stages.activation == Epilogue::Activation::clip;
  const F32 lo = splat(clips ? stages.clip_lo : -kInfiniteFloat), hi = splat(clips ? stages.clip_hi : kInfiniteFloat);
  const ClippedQuantizer quantizer(stages, lo, hi);
  for (std::int64_t column = 0; column < columns; column += kLanes) {
    // Adding -0 and multiplying by 1 change no bits.
    const std::int64_t channel = block.place.channel + column;
    const F32 bias = stages.bias != nullptr ? load(stages.bias + channel) : splat(-0.0F);
    const F32 scale = stages.scale != nullptr ? load(stages.scale + channel) : splat(1.0F);
    const F32 shift = stages.shift != nullptr ? load(stages.shift + channel) : splat(-0.0F);
    const F32 column_scale = load(block.column_scales + column);
    F32 factor = splat(*block.row_scales) * column_scale;
    std::int64_t position = block.place.position + column;
    for (std::int64_t row = 0; row < block.place.rows; ++row, position += block.place.output_stride) {
      if (block.row_step != 0) factor = splat(block.row_scales[row]) * column_scale;
      F32 v = (block_sum(block, row * kBlockColumns + column) * factor + bias) * scale + shift;
      if (stages.residual != nullptr) v = v + load(stages.residual + position);
      if constexpr (kValues) store(stages.values + position, min(hi, max(lo, v)));
      if constexpr (kCodes) store(stages.codes + position, quantizer(v));
    }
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
