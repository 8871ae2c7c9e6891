// Out of line, to keep the kernels that inline finish() small.
TORSHQ_NOINLINE inline void activate_smoothly(Epilogue::Activation activation, float* lanes) {
  const F32 v = load(lanes);
  store(lanes, activation == Epilogue::Activation::gelu   ? gelu(v)
               : activation == Epilogue::Activation::silu ? silu(v)
                                                          : gelu_tanh(v));
}

// Runs every stage on the first `count` lanes of a product and stores the results. `channel` and `position` are those
// of the first lane. Pass a local copy of the epilogue, which the compiler knows that the stores cannot change.
TORSHQ_INLINE void finish(const BoundEpilogue& stages, F32 v, std::int64_t channel, std::int64_t position,
                          int count = kLanes) {
  if (stages.bias != nullptr) v = v + load_up_to(stages.bias + channel, count);
  if (stages.scale != nullptr) v = v * load_up_to(stages.scale + channel, count);
  if (stages.shift != nullptr) v = v + load_up_to(stages.shift + channel, count);
  if (stages.residual != nullptr) v = v + load_up_to(stages.residual + position, count);
  if (stages.activation == Epilogue::Activation::clip) {
    v = clip(v, splat(stages.clip_lo), splat(stages.clip_hi));
  } else if (stages.activation != Epilogue::Activation::none) {
    float lanes[kLanes];
    store(lanes, v);
    activate_smoothly(stages.activation, lanes);
    v = load(lanes);
  }
  if (stages.values != nullptr) store_up_to(stages.values + position, v, count);
  if (stages.codes != nullptr) {
    const I32 codes = to_int(
        quantize(v, splat(stages.code_scale), splat(stages.code_zero), splat(stages.code_lo), splat(stages.code_hi)));
    store_up_to(stages.codes + position, codes, count);
  }
}

TORSHQ_NOINLINE inline void finish_tile(const BoundEpilogue& epilogue, const ProductTile& tile) {
  const BoundEpilogue stages = epilogue;
  const std::int64_t columns = tile.columns, channel = tile.channel;
  for (std::int64_t row = 0; row < tile.rows; ++row) {
    const float* products = tile.products + row * tile.stride;
    const std::int64_t position = tile.position + row * tile.output_stride;
    std::int64_t at = 0;
    for (; at + kLanes <= columns; at += kLanes) finish(stages, load(products + at), channel + at, position + at);
    const int left = static_cast<int>(columns - at);
    if (left > 0) finish(stages, load_first(products + at, left), channel + at, position + at, left);
  }
}
