namespace {

void softmax_row(const float* x, float* y, std::int64_t length, bool logarithmic) {
  const F32 lowest = splat(-kInfiniteFloat);
  F32 peak = lowest;
  for (std::int64_t at = 0; at < length; at += kLanes)
    peak = max(padded(load_up_to(x + at, length - at), length - at, lowest), peak);
  peak = softmax_peak(peak);

  WeightTotal weights;
  for (std::int64_t first = 0; first < length; first += WeightTotal::kMostBeforeFlush) {
    for (std::int64_t at = first; at < std::min(length, first + WeightTotal::kMostBeforeFlush); at += kLanes) {
      const F32 weight = exp(padded(load_up_to(x + at, length - at) - peak, length - at, lowest));
      if (!logarithmic) store_up_to(y + at, weight, length - at);
      weights.add(weight);
    }
    weights.flush();
  }
  const double total = weights.divisor();

  if (logarithmic) {
    const F32 offset = log(splat(static_cast<float>(total)));
    for (std::int64_t at = 0; at < length; at += kLanes)
      store_up_to(y + at, load_up_to(x + at, length - at) - peak - offset, length - at);
  } else {
    const F32 factor = splat(static_cast<float>(1 / total));
    for (std::int64_t at = 0; at < length; at += kLanes)
      store_up_to(y + at, load_up_to(y + at, length - at) * factor, length - at);
  }
}

// The lanes of one sum, which fill this many vectors.
constexpr int kSumVectors = kSumLanes / kLanes;

TORSHQ_INLINE double sum_by_halves(F32 (&sums)[kSumVectors]) {
  TORSHQ_UNROLL
  for (int half = kSumVectors / 2; half > 0; half /= 2) {
    for (int part = 0; part < half; ++part) sums[part] = sums[part] + sums[part + half];
  }
  return static_cast<double>(sum_lanes(sums[0]));
}

// The means of x - centre and of its square. The square's is left out of a first pass.
template <bool kSquares>
TORSHQ_INLINE RowMoments row_moments(const float* x, std::int64_t length, float centre) {
  RowMoments moments;
  for (std::int64_t first = 0; first < length; first += Normalize::kStretch) {
    F32 sums[kSumVectors], squares[kSumVectors];
    TORSHQ_UNROLL
    for (int part = 0; part < kSumVectors; ++part) sums[part] = squares[part] = zeros();
    for (std::int64_t at = first; at < std::min(length, first + Normalize::kStretch); at += kSumLanes) {
      TORSHQ_UNROLL
      for (int part = 0; part < kSumVectors; ++part) {
        const std::int64_t left = length - at - part * kLanes;
        if (left <= 0) break;
        const F32 deviation = padded(load_up_to(x + at + part * kLanes, left) - splat(centre), left, zeros());
        sums[part] = sums[part] + deviation;
        if (kSquares) squares[part] = mul_add(deviation, deviation, squares[part]);
      }
    }
    moments.mean += sum_by_halves(sums);
    if (kSquares) moments.square += sum_by_halves(squares);
  }
  return {moments.mean / static_cast<double>(length), moments.square / static_cast<double>(length)};
}

// The second pass finds what rounding left of the mean, so a mean far from zero costs no accuracy.
void normalize_row(const Normalize& normalize, const KernelCall& call, std::int64_t row, std::int64_t length) {
  const float* x = call.inputs[Normalize::kX].as<float>() + row * length;
  const float* weight = call.inputs[Normalize::kWeight].as<float>();
  const float* bias = call.inputs[Normalize::kBias].as<float>();
  float* y = call.outputs[Normalize::kY].as<float>() + row * length;

  const float centre = normalize.centered ? static_cast<float>(row_moments<false>(x, length, 0).mean) : 0;
  const RowMoments about = row_moments<true>(x, length, centre);
  const auto residue = static_cast<float>(normalize.centered ? about.mean : 0);
  const double variance = about.square - static_cast<double>(residue) * static_cast<double>(residue);
  const auto inverse =
      static_cast<float>(1 / std::sqrt((variance < 0 ? 0 : variance) + static_cast<double>(normalize.epsilon)));
  if (call.outputs[Normalize::kMean].present()) call.outputs[Normalize::kMean].as<float>()[row] = centre + residue;
  if (call.outputs[Normalize::kInverseDeviation].present())
    call.outputs[Normalize::kInverseDeviation].as<float>()[row] = inverse;

  for (std::int64_t at = 0; at < length; at += kLanes) {
    F32 value = (load_up_to(x + at, length - at) - splat(centre) - splat(residue)) * splat(inverse);
    if (weight != nullptr) value = value * load_up_to(weight + at, length - at);
    if (bias != nullptr) value = value + load_up_to(bias + at, length - at);
    store_up_to(y + at, value, length - at);
  }
}

}  // namespace
