// Bias, batch norm and clip alone, without a branch: an absent stage gets the operand that changes no bit.
inline void finish_per_channel(const BoundEpilogue& stages, const ProductTile& whole) {
  const ProductTile tile = whole;
  const bool clips = stages.activation == Epilogue::Activation::clip;
  const F32 lo = splat(clips ? stages.clip_lo : -kInfiniteFloat), hi = splat(clips ? stages.clip_hi : kInfiniteFloat);
  // Columns go first to keep their operands in registers, so rows come in groups that stay in cache.
  constexpr f32::Index kGroupRows = 8;
  const f32::Index group = tile.columns > 64 ? kGroupRows : tile.rows;
  for (f32::Index first = 0; first < tile.rows; first += group) {
    for (f32::Index column = 0; column < tile.columns; column += kLanes) {
      const int count = lanes_within(tile.columns - column);
      const f32::Index channel = tile.channel + column;
      const F32 bias = stages.bias != nullptr ? load_first(stages.bias + channel, count) : splat(-0.0F);
      const F32 scale = stages.scale != nullptr ? load_first(stages.scale + channel, count) : splat(1.0F);
      const F32 shift = stages.shift != nullptr ? load_first(stages.shift + channel, count) : splat(-0.0F);
      const float* from = tile.products + first * tile.stride + column;
      float* to = stages.values + tile.position + first * tile.output_stride + column;
      for (f32::Index left = std::min(group, tile.rows - first); left > 0; --left) {
        if (count == kLanes) {
          store(to, clip((load(from) + bias) * scale + shift, lo, hi));
        } else {
          store_first(to, clip((load_first(from, count) + bias) * scale + shift, lo, hi), count);
        }
        from += tile.stride;
        to += tile.output_stride;
      }
    }
  }
}

// A block, the source of the next, and strips of the other matrices share the second-level cache.
constexpr f32::Index kCachedFloats = kRegisters >= 32 ? 64 * 1024 : 32 * 1024;

constexpr f32::Routines kFloatRoutines = {
    kLanes,
    kPanelColumns,
    kCachedFloats,
    multiply_block,
    multiply_dots,
    pack_panels,
    copy_rows,
    add_rows,
    transform_patches<SpreadInput>,
    transform_patches<SpreadWeight>,
    kRuntimeOnly ? nullptr : transform_patches<SpreadGradient>,
    transform_patches<FoldOutput>,
    kRuntimeOnly ? nullptr : transform_patches<FoldWeight>,
};
constexpr const f32::Routines* kFloatRoutinesAddress = &kFloatRoutines;
