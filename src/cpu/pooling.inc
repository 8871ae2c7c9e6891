namespace {

TORSHQ_INLINE F32 load_pixels(const float* from, std::int64_t left) { return load_up_to(from, left); }
TORSHQ_INLINE F32 load_pixels(const std::uint8_t* from, std::int64_t left) { return to_float(load_up_to(from, left)); }
TORSHQ_INLINE void store_pixels(float* to, F32 a, std::int64_t left) { store_up_to(to, a, left); }
TORSHQ_INLINE void store_pixels(std::uint8_t* to, F32 a, std::int64_t left) { store_up_to(to, to_int(a), left); }

TORSHQ_INLINE I32 load_places(const PoolSpan& span, std::int64_t at, std::int64_t left) {
  if (span.wide_places) return load_up_to(static_cast<const std::int32_t*>(span.places) + at, left);
  return load_up_to(static_cast<const std::uint8_t*>(span.places) + at, left);
}

// A span's taps. With kCount fixed, for the common 2 x 2 window, they stay in registers and their loops unroll.
template <int kCount>
class SpanTaps {
 public:
  TORSHQ_INLINE explicit SpanTaps(const PoolSpan& span) : taps_(span.taps) {
    TORSHQ_UNROLL
    for (int tap = 0; tap < kCount; ++tap) fixed_[tap] = taps_[tap];
  }
  TORSHQ_INLINE PoolSpan::Tap operator[](std::int64_t tap) const { return kCount > 0 ? fixed_[tap] : taps_[tap]; }

 private:
  const PoolSpan::Tap* taps_;
  PoolSpan::Tap fixed_[kCount + 1];
};

template <class T, int kTaps = 0>
void pool_maxima(const PoolSpan& given) {
  if (kTaps == 0 && sizeof(T) == 4 && given.tap_count == 4) return pool_maxima<float, 4>(given);
  const PoolSpan span = given;
  const SpanTaps<kTaps> taps(given);
  const std::int64_t tap_count = kTaps > 0 ? kTaps : span.tap_count;
  for (std::int64_t pixel = 0; pixel < span.pixels; ++pixel) {
    for (std::int64_t channel = 0; channel < span.channels; channel += kLanes) {
      const T* window = static_cast<const T*>(span.image) + pixel * span.image_step + channel;
      const std::int64_t at = pixel * span.channels + channel, left = span.channels - channel;
      F32 best = load_pixels(window + taps[0].offset, left);
      I32 place = splat(taps[0].place);
      prefetch_ahead(window + taps[0].offset, span.next_row_bytes);
      TORSHQ_UNROLL_BY(3)
      for (std::int64_t tap = 1; tap < tap_count; ++tap) {
        const F32 next = load_pixels(window + taps[tap].offset, left);
        prefetch_ahead(window + taps[tap].offset, span.next_row_bytes);
        const Mask stays = (next <= best) | is_nan(best);
        best = select(stays, best, next);
        place = select(stays, place, splat(taps[tap].place));
      }
      store_pixels(static_cast<T*>(span.pooled) + at, best, left);
      if (span.places == nullptr) continue;
      span.wide_places ? store_up_to(static_cast<std::int32_t*>(span.places) + at, place, left)
                       : store_up_to(static_cast<std::uint8_t*>(span.places) + at, place, left);
    }
  }
}

// Without the winners' places. A window is one chain, so several vectors of channels go together.
void pool_plain_maxima(const PoolSpan& given) {
  constexpr int kVectors = 4;
  const PoolSpan span = given;
  for (std::int64_t pixel = 0; pixel < span.pixels; ++pixel) {
    for (std::int64_t piece = 0; piece < span.channels; piece += kVectors * kLanes) {
      const float* const window = static_cast<const float*>(span.image) + pixel * span.image_step;
      std::int64_t channels[kVectors];  // the last vectors overlap
      F32 best[kVectors];
      TORSHQ_UNROLL
      for (int at = 0; at < kVectors; ++at) {
        channels[at] = std::min(piece + at * kLanes, span.channels - kLanes);
        best[at] = load(window + span.taps[0].offset + channels[at]);
      }
      for (std::int64_t tap = 1; tap < span.tap_count; ++tap) {
        TORSHQ_UNROLL
        for (int at = 0; at < kVectors; ++at) {
          const F32 next = load(window + span.taps[tap].offset + channels[at]);
          best[at] = select((next <= best[at]) | is_nan(best[at]), best[at], next);
        }
      }
      TORSHQ_UNROLL
      for (int at = 0; at < kVectors; ++at)
        store(static_cast<float*>(span.pooled) + pixel * span.channels + channels[at], best[at]);
    }
  }
}

// For at least kWidth channels; the last piece overlaps its neighbour. The compiler vectorizes the fixed-length loop.
template <int kWidth>
void pool_byte_maxima(const PoolSpan& given) {
  const PoolSpan span = given;
  for (std::int64_t pixel = 0; pixel < span.pixels; ++pixel) {
    for (std::int64_t piece = 0; piece < span.channels; piece += kWidth) {
      const std::int64_t channel = std::min(piece, span.channels - kWidth);
      const std::uint8_t* window = static_cast<const std::uint8_t*>(span.image) + pixel * span.image_step + channel;
      std::uint8_t best[kWidth] = {};
      for (std::int64_t tap = 0; tap < span.tap_count; ++tap) {
        const std::uint8_t* next = window + span.taps[tap].offset;
        for (int lane = 0; lane < kWidth; ++lane) best[lane] = best[lane] > next[lane] ? best[lane] : next[lane];
      }
      std::memcpy(static_cast<std::uint8_t*>(span.pooled) + pixel * span.channels + channel, best, kWidth);
    }
  }
}

void pool_averages(const PoolSpan& given) {
  const PoolSpan span = given;
  for (std::int64_t pixel = 0; pixel < span.pixels; ++pixel) {
    for (std::int64_t channel = 0; channel < span.channels; channel += kLanes) {
      const float* window = static_cast<const float*>(span.image) + pixel * span.image_step + channel;
      const std::int64_t left = span.channels - channel;
      F32 sum = zeros();
      for (std::int64_t tap = 0; tap < span.tap_count; ++tap)
        sum = sum + load_up_to(window + span.taps[tap].offset, left);
      store_up_to(static_cast<float*>(span.pooled) + pixel * span.channels + channel, sum / splat(span.divisor), left);
    }
  }
}

// Adds each pooled gradient to the winner of its window, or a share of it to every element.
template <bool kToWinner, int kTaps = 0>
void spread_gradients(const PoolSpan& given) {
  if (kTaps == 0 && kToWinner && given.tap_count == 4) return spread_gradients<true, 4>(given);
  const PoolSpan span = given;
  const SpanTaps<kTaps> taps(given);
  const std::int64_t tap_count = kTaps > 0 ? kTaps : span.tap_count;
  for (std::int64_t pixel = 0; pixel < span.pixels; ++pixel) {
    for (std::int64_t channel = 0; channel < span.channels; channel += kLanes) {
      float* window = static_cast<float*>(span.image) + pixel * span.image_step + channel;
      const std::int64_t at = pixel * span.channels + channel, left = span.channels - channel;
      const F32 gradient = load_up_to(static_cast<const float*>(span.pooled) + at, left);
      const F32 share = kToWinner ? gradient : gradient / splat(span.divisor);
      const I32 winner = kToWinner ? load_places(span, at, left) : splat(0);
      TORSHQ_UNROLL_BY(4)
      for (std::int64_t tap = 0; tap < tap_count; ++tap) {
        float* element = window + taps[tap].offset;
        prefetch_ahead(element, span.next_row_bytes);
        const F32 term = kToWinner ? select(winner == splat(taps[tap].place), share, zeros()) : share;
        store_up_to(element, (span.overwrites ? zeros() : load_up_to(element, left)) + term, left);
      }
    }
  }
}

PoolLoop find_pool_loop(Pooling::Kind kind, DType dtype, const PoolSpan& span) {
  if (kind == Pooling::Kind::max_gradient || kind == Pooling::Kind::average_gradient) {
    if constexpr (kRuntimeOnly) fail("TORSHQ_RUNTIME_ONLY leaves out the gradient of pooling");
    return kind == Pooling::Kind::max_gradient ? spread_gradients<true> : spread_gradients<false>;
  }
  if (kind == Pooling::Kind::average) return pool_averages;
  if (dtype == DType::f32)
    return span.places == nullptr && span.channels > 2 * kLanes ? pool_plain_maxima : pool_maxima<float>;
  if (span.places != nullptr || span.channels < 16) return pool_maxima<std::uint8_t>;
  return span.channels < 32 || kLanes < 8 ? pool_byte_maxima<16> : pool_byte_maxima<32>;
}

// Of one image's codes. Each channel's sum runs over the pixels in order, as any average's does.
void average_codes(const std::uint8_t* codes, std::int64_t pixels, std::int64_t channels, float scale, float zero,
                   float* means) {
  std::fill_n(means, channels, 0.0F);
  for (std::int64_t pixel = 0; pixel < pixels; ++pixel, codes += channels) {
    for (std::int64_t at = 0; at < channels; at += kLanes) {
      const F32 values = (load_pixels(codes + at, channels - at) - splat(zero)) * splat(scale);
      store_up_to(means + at, load_up_to(means + at, channels - at) + values, channels - at);
    }
  }
  for (std::int64_t at = 0; at < channels; ++at) means[at] /= static_cast<float>(pixels);
}

}  // namespace
