namespace {

// Each product rounds.
void scale_rows(const FloatRows& x, float factor, float scale, float* y) {
  const std::int64_t length = x.length;
  const float* from = x.data;
  for (std::int64_t row = 0; row < x.count; ++row, from += x.stride, y += length) {
    for (std::int64_t at = 0; at < length; at += kLanes)
      store_up_to(y + at, load_up_to(from + at, length - at) * splat(factor) * splat(scale), length - at);
  }
}

// A mask of floats is added, and one of bytes says which to keep.
template <class T>
void mask_rows(const T* mask, std::int64_t mask_stride, std::int64_t rows, std::int64_t keys, f32::Rows all) {
  for (float* scores = all.data; rows > 0; --rows, mask += mask_stride, scores += all.stride) {
    for (std::int64_t at = 0; at < keys; at += kLanes) {
      const F32 score = load_up_to(scores + at, keys - at);
      const auto entries = load_up_to(mask + at, keys - at);
      if constexpr (sizeof(T) == 1) {
        store_up_to(scores + at, select(entries == splat(0), splat(-kInfiniteFloat), score), keys - at);
      } else {
        store_up_to(scores + at, score + entries, keys - at);
      }
    }
  }
}

}  // namespace
