namespace {

// Neighbours count into different tables, so that a run of equal values does not wait on one counter. What is not
// finite, and the padding of the last vector, goes to an extra bin.
void count_values(const float* x, int count, float width, std::int32_t bins, std::uint32_t* counters) {
  alignas(64) std::int32_t places[kHistogramBlock];
  const F32 lowest = splat(static_cast<float>(-(bins / 2))), highest = splat(static_cast<float>(bins - 1 - bins / 2));
  const I32 table = (lane_numbers() & splat(kHistogramTables - 1)) * splat(histogram_table_length(bins));
  int at = 0;
  for (; at < count; at += kLanes) {
    const F32 value = padded(load_up_to(x + at, count - at), count - at, splat(kInfiniteFloat));
    prefetch_ahead(x + at, 4096);
    const I32 bin = to_int(min(max(floor(value / splat(width)), lowest), highest)) + splat(bins / 2);
    store(places + at, select(abs(value) < splat(kInfiniteFloat), bin, splat(bins)) + table);
  }
  for (int first = 0; first < at; first += kLanes) {
    TORSHQ_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) ++counters[static_cast<std::uint32_t>(places[first + lane])];
  }
}

}  // namespace
