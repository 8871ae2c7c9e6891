namespace {

// Terms are summed in f32 for this many elements at a time, and in doubles beyond that.
constexpr std::int64_t kRowStretch = 16 * kLanes;

void softmax_row(const float* x, float* y, std::int64_t length, bool logarithmic) {
  const F32 lowest = splat(-kInfiniteFloat);
  F32 peak = lowest;
  for (std::int64_t at = 0; at < length; at += kLanes)
    peak = max(padded(load_up_to(x + at, length - at), length - at, lowest), peak);
  TORSHQ_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) peak = max(peak, swap_lanes(peak, half));
  peak = select(peak == lowest, zeros(), peak);

  double total = 0;
  for (std::int64_t first = 0; first < length; first += kRowStretch) {
    F32 sum = zeros();
    for (std::int64_t at = first; at < std::min(length, first + kRowStretch); at += kLanes) {
      const F32 weight = exp(padded(load_up_to(x + at, length - at) - peak, length - at, lowest));
      if (!logarithmic) store_up_to(y + at, weight, length - at);
      sum = sum + weight;
    }
    total += static_cast<double>(sum_lanes(sum));
  }
  if (total == 0) total = 1;  // a row of -infinity

  if (logarithmic) {
    const F32 offset = splat(static_cast<float>(std::log(total)));
    for (std::int64_t at = 0; at < length; at += kLanes)
      store_up_to(y + at, load_up_to(x + at, length - at) - peak - offset, length - at);
  } else {
    const F32 factor = splat(static_cast<float>(1 / total));
    for (std::int64_t at = 0; at < length; at += kLanes)
      store_up_to(y + at, load_up_to(y + at, length - at) * factor, length - at);
  }
}

// The means of x - centre and of its square.
TORSHQ_INLINE RowMoments row_moments(const float* x, std::int64_t length, float centre) {
  RowMoments moments;
  for (std::int64_t first = 0; first < length; first += kRowStretch) {
    F32 sum = zeros(), squares = zeros();
    for (std::int64_t at = first; at < std::min(length, first + kRowStretch); at += kLanes) {
      const F32 deviation = padded(load_up_to(x + at, length - at) - splat(centre), length - at, zeros());
      sum = sum + deviation;
      squares = mul_add(deviation, deviation, squares);
    }
    moments.mean += static_cast<double>(sum_lanes(sum));
    moments.square += static_cast<double>(sum_lanes(squares));
  }
  return {moments.mean / static_cast<double>(length), moments.square / static_cast<double>(length)};
}

// The second pass finds what rounding left of the mean, so a mean far from zero costs no accuracy.
void normalize_row(const Normalize& normalize, const KernelCall& call, std::int64_t row, std::int64_t length) {
  const float* x = call.inputs[Normalize::kX].as<float>() + row * length;
  const float* weight = call.inputs[Normalize::kWeight].as<float>();
  const float* bias = call.inputs[Normalize::kBias].as<float>();
  float* y = call.outputs[Normalize::kY].as<float>() + row * length;

  const float centre = normalize.centered ? static_cast<float>(row_moments(x, length, 0).mean) : 0;
  const RowMoments about = row_moments(x, length, centre);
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
