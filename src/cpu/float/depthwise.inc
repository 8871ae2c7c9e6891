// One vector of channels, at kSlidingPositions positions from `first` on.
template <int kTaps, int kStride>
TORSHQ_INLINE void slide_vector(const f32::SlidingRow& row, f32::Index first, f32::Index channel) {
  constexpr int kPositions = f32::kSlidingPositions;
  F32 sums[kPositions];
  TORSHQ_UNROLL
  for (int at = 0; at < kPositions; ++at) sums[at] = zeros();
  const float* const* pixels = row.pixels + first * kStride;
  const float* weights = row.weights + channel;
  for (f32::Index down = 0; down < row.taps_down; ++down, pixels += row.reach) {
    F32 taps[kTaps];
    TORSHQ_UNROLL
    for (int tap = 0; tap < kTaps; ++tap, weights += row.weight_stride) taps[tap] = load(weights);
    TORSHQ_UNROLL
    for (int pixel = 0; pixel < (kPositions - 1) * kStride + kTaps; ++pixel) {
      const F32 x = load(pixels[pixel] + channel);
      TORSHQ_UNROLL
      for (int tap = 0; tap < kTaps; ++tap) {
        const int at = (pixel - tap) / kStride;
        if (pixel >= tap && (pixel - tap) % kStride == 0 && at < kPositions) sums[at] = mul_add(x, taps[tap], sums[at]);
      }
    }
  }
  if (row.exact) {
    TORSHQ_UNROLL
    for (int at = 0; at < kPositions; ++at) sums[at] = sums[at] + zeros();
  }
  run_tile_stages<1>(row.stages, channel, sums);
  float* target = row.sums.from(first, channel).data;
  TORSHQ_UNROLL
  for (int at = 0; at < kPositions; ++at, target += row.sums.stride) {
    if (first + at < row.positions) store(target, sums[at]);
  }
}

// The last vector may overlap the one before it.
template <int kTaps, int kStride>
void slide_row(const f32::SlidingRow& given) {
  const f32::SlidingRow row = given;  // which no store can change
  for (f32::Index first = 0; first < row.positions; first += f32::kSlidingPositions) {
    for (f32::Index channel = 0; channel < row.channels; channel += kLanes)
      slide_vector<kTaps, kStride>(row, first, std::min(channel, row.channels - kLanes));
  }
}

inline f32::SlidingLoop sliding_loop([[maybe_unused]] f32::Index taps, [[maybe_unused]] f32::Index stride) {
#if !defined(TORSHQ_IN_PORTABLE)  // where fusing is slow, and the tiles round twice if they may
  if (stride == 1 && taps == 3) return slide_row<3, 1>;
  if (stride == 1 && taps == 5) return slide_row<5, 1>;
  if (stride == 1 && taps == 7) return slide_row<7, 1>;
  if (stride == 2 && taps == 3) return slide_row<3, 2>;
  if (stride == 2 && taps == 5) return slide_row<5, 2>;
#endif
  return nullptr;
}
