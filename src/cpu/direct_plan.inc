namespace {

template <int kVectors>
TORSHQ_INLINE void direct_columns(const DirectCall& call, int first) {
  const auto* x = static_cast<const float*>(call.operands[1]);
  const float* weights = static_cast<const float*>(call.operands[2]) + first;
  const auto* bias = static_cast<const float*>(call.operands[3]);
  F32 sums[kVectors];
  TORSHQ_UNROLL
  for (F32& sum : sums) sum = zeros();
  for (int k = 0; k < call.depth; ++k, weights += call.stride) {
    const F32 term = splat(x[k]);
    TORSHQ_UNROLL
    for (int part = 0; part < kVectors; ++part) sums[part] = mul_add(term, load(weights + part * kLanes), sums[part]);
  }
  TORSHQ_UNROLL
  for (int part = 0; part < kVectors; ++part) {
    const int at = first + part * kLanes;
    const F32 sum = sums[part] + zeros();
    store_up_to(static_cast<float*>(call.operands[0]) + at, bias != nullptr ? sum + load(bias + at) : sum,
                call.count - at);
  }
}

// One row times a matrix, each element as one chain, and then the bias.
void direct_product(const DirectCall& call) {
  int first = 0;
  for (; call.count - first >= 8 * kLanes; first += 8 * kLanes) direct_columns<8>(call, first);
  for (; call.count - first > kLanes; first += 2 * kLanes) direct_columns<2>(call, first);
  if (first < call.count) direct_columns<1>(call, first);
}

// Copies the rows that the cursors name, or with no `depth` of them, one row to where a cursor says.
void direct_rows(const DirectCall& call) {
  const auto* cursors = static_cast<const std::int32_t*>(call.operands[2]);
  for (int row = 0; row < std::max(call.depth, 1); ++row) {
    const std::ptrdiff_t place = std::ptrdiff_t{cursors[row]} * call.count;
    float* to = static_cast<float*>(call.operands[0]) + (call.depth > 0 ? row * call.count : place);
    const float* from = static_cast<const float*>(call.operands[1]) + (call.depth > 0 ? place : 0);
    for (int at = 0; at < call.count; at += kLanes)
      store_up_to(to + at, load_up_to(from + at, call.count - at), call.count - at);
  }
}

}  // namespace
