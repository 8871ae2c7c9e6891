namespace {

TORSHQ_INLINE void transpose_tile(const float* from, std::int64_t from_stride, float* to, std::int64_t to_stride,
                                  int rows, int columns) {
  F32 tile[kLanes];
  TORSHQ_UNROLL
  for (int column = 0; column < kLanes; ++column) {
    tile[column] = column < columns ? load_up_to(from + column * from_stride, rows) : zeros();
    prefetch_ahead(from + column * from_stride, kTransposedBandRows * 4);
  }
  transpose(tile);
  TORSHQ_UNROLL
  for (int row = 0; row < kLanes; ++row) {
    if (row < rows) store_up_to(to + row * to_stride, tile[row], columns);
    prefetch_ahead(to + row * to_stride, 2 * kCacheLine);
  }
}

// The three planes of a colour image become pixels. Returns how many it did.
TORSHQ_INLINE std::int64_t interleave_colours([[maybe_unused]] const float* from, [[maybe_unused]] std::int64_t plane,
                                              [[maybe_unused]] float* to, [[maybe_unused]] std::int64_t pixels) {
  std::int64_t at = 0;
#if defined(TORSHQ_IN_AVX512) || defined(TORSHQ_IN_AVX2)
  for (; at + kLanes <= pixels; at += kLanes) {
    const F32 colours[] = {load(from + at), load(from + plane + at), load(from + 2 * plane + at)};
    TORSHQ_UNROLL
    for (int part = 0; part < 3; ++part) {
      const I32 place = lane_numbers() + splat(part * kLanes), pixel = (place * splat(43)) >> 7;  // place / 3
      const I32 colour = place - pixel * splat(3);
      F32 picked[3];
      TORSHQ_UNROLL
      for (int each = 0; each < 3; ++each) {
#if defined(TORSHQ_IN_AVX512)
        picked[each] = {_mm512_maskz_permutexvar_ps(first_lanes(kLanes), pixel.raw, colours[each].raw)};
#else
        picked[each] = {_mm256_permutevar8x32_ps(colours[each].raw, pixel.raw)};
#endif
      }
      store(to + 3 * at + part * kLanes,
            select(colour == splat(0), picked[0], select(colour == splat(1), picked[1], picked[2])));
    }
  }
#endif
  return at;
}

void transpose_words(const PlaneCopy& plane) {
  const auto* from = reinterpret_cast<const float*>(plane.from.data);
  auto* to = reinterpret_cast<float*>(plane.to.data);
  const std::int64_t from_stride = plane.from.column_stride, to_stride = plane.to.row_stride;
  const std::int64_t done =
      plane.columns == 3 && to_stride == 3 ? interleave_colours(from, from_stride, to, plane.rows) : 0;
  for (std::int64_t band = done; band < plane.rows; band += kTransposedBandRows) {
    const std::int64_t band_end = std::min(plane.rows, band + kTransposedBandRows);
    for (std::int64_t column = 0; column < plane.columns; column += kLanes) {
      for (std::int64_t row = band; row < band_end; row += kLanes) {
        const float* source = from + column * from_stride + row;
        float* target = to + row * to_stride + column;
        const int rows = lanes_for(band_end - row), columns = lanes_for(plane.columns - column);
        if (rows == kLanes && columns == kLanes) {
          transpose_tile(source, from_stride, target, to_stride, kLanes, kLanes);
        } else {
          transpose_tile(source, from_stride, target, to_stride, rows, columns);
        }
      }
    }
  }
}

// Every other word, as in the halves of pairs. A fixed count lets the compiler make it two loads and a shuffle.
void copy_alternate_words(const PlaneCopy& plane) {
  const PlaneCopy local = plane;
  for (std::int64_t row = 0; row < local.rows; ++row) {
    const std::byte* from = local.from.data + row * local.from.row_stride * 4;
    std::byte* to = local.to.data + row * local.to.row_stride * 4;
    std::int64_t at = 0;
    for (; at + kLanes < local.columns; at += kLanes) {  // the word after a row's last may not exist
      std::uint64_t pairs[kLanes];
      std::uint32_t firsts[kLanes];
      std::memcpy(pairs, from + at * 8, sizeof pairs);
      for (int lane = 0; lane < kLanes; ++lane) std::memcpy(&firsts[lane], &pairs[lane], 4);
      std::memcpy(to + at * 4, firsts, sizeof firsts);
    }
    for (; at < local.columns; ++at) std::memcpy(to + at * 4, from + at * 8, 4);
  }
}

// Each row of the source is consecutive, or one repeated element.
void copy_word_rows(const PlaneCopy& plane) {
  const PlaneCopy local = plane;
  for (std::int64_t row = 0; row < local.rows; ++row) {
    const auto* from = reinterpret_cast<const float*>(local.from.data) + row * local.from.row_stride;
    auto* to = reinterpret_cast<float*>(local.to.data) + row * local.to.row_stride;
    if (local.from.column_stride == 0) {
      std::int32_t word = 0;
      std::memcpy(&word, from, sizeof word);
      for (std::int64_t at = 0; at < local.columns; at += kLanes)
        store_up_to(to + at, from_bits(splat(word)), local.columns - at);
    } else {
      for (std::int64_t at = 0; at < local.columns; at += kLanes)
        store_up_to(to + at, load_up_to(from + at, local.columns - at), local.columns - at);
    }
  }
}

}  // namespace
