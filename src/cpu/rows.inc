namespace {

// The results have the rows' stride. Unless logarithmic, they may be the rows' own memory.
void softmax_rows(const FloatRows& rows, float* y, bool logarithmic) {
  const FloatRows results{y, rows.stride, rows.count, rows.length};
  for (std::int64_t row = 0; row < rows.count; row += kWays) {
    const BundledRows x(rows, row), out(results, row);
    Bundle peak = bundled::splat(-kInfiniteFloat);
    for (std::int64_t at = 0; at < x.length; at += kLanes) peak = max(x.load_at(at, -kInfiniteFloat), peak);
    peak = softmax_peaks(peak);

    store_softmax_weights(x, peak, out);
    WeightTotals totals;
    for (std::int64_t first = 0; first < x.length; first += WeightTotals::kMostBeforeFlush) {
      const std::int64_t end = std::min(x.length, first + WeightTotals::kMostBeforeFlush);
      for (std::int64_t at = first; at < end; at += kLanes) totals.add(out.load_at(at, 0));
      totals.flush();
    }

    Bundle term;
    TORSHQ_EACH_WAY term.ways[way] =
        splat(static_cast<float>(logarithmic ? totals.divisor(way) : 1 / totals.divisor(way)));
    if (logarithmic) {
      const Bundle offset = log(term);
      for (std::int64_t at = 0; at < x.length; at += kLanes) store_into(out, at, x.load_at(at, 0) - peak - offset);
    } else {
      for (std::int64_t at = 0; at < x.length; at += kLanes) store_into(out, at, out.load_at(at, 0) * term);
    }
  }
}

// The lanes of one sum, which fill this many vectors.
constexpr int kSumVectors = kSumLanes / kLanes;

TORSHQ_INLINE void add_by_halves(Bundle (&sums)[kSumVectors], double (&totals)[kWays]) {
  TORSHQ_UNROLL
  for (int half = kSumVectors / 2; half > 0; half /= 2) {
    for (int part = 0; part < half; ++part) sums[part] = sums[part] + sums[part + half];
  }
  TORSHQ_EACH_WAY totals[way] += double{sum_lanes(sums[0].ways[way])};
}

// The sums of x - centre and of its square. The square's is left out of a first pass.
template <bool kSquares>
TORSHQ_INLINE void sum_deviations(const BundledRows& x, const Bundle& centre, double (&totals)[kWays],
                                  double (&square_totals)[kWays]) {
  for (std::int64_t first = 0; first < x.length; first += Normalize::kStretch) {
    Bundle sums[kSumVectors], squares[kSumVectors];
    TORSHQ_UNROLL
    for (int part = 0; part < kSumVectors; ++part) sums[part] = squares[part] = bundled::zeros();
    for (std::int64_t at = first; at < std::min(x.length, first + Normalize::kStretch); at += kSumLanes) {
      TORSHQ_UNROLL
      for (int part = 0; part < kSumVectors; ++part) {
        const std::int64_t left = x.length - at - part * kLanes;
        if (left <= 0) break;
        Bundle deviation = x.load_at(at + part * kLanes, 0) - centre;
        if (left < kLanes) TORSHQ_EACH_WAY deviation.ways[way] = padded(deviation.ways[way], left, zeros());
        sums[part] = sums[part] + deviation;
        if (kSquares) squares[part] = mul_add(deviation, deviation, squares[part]);
      }
    }
    add_by_halves(sums, totals);
    if (kSquares) add_by_halves(squares, square_totals);
  }
}

// The second pass finds what rounding left of the mean, so a mean far from zero costs no accuracy.
void normalize_rows(const Normalize& normalize, const KernelCall& call, const FloatRows& rows, std::int64_t first_row,
                    float* y) {
  const float* const weight = call.inputs[Normalize::kWeight].as<float>();
  const float* const bias = call.inputs[Normalize::kBias].as<float>();
  float* const means = call.outputs[Normalize::kMean].as<float>();
  float* const inverses = call.outputs[Normalize::kInverseDeviation].as<float>();
  const auto count = static_cast<double>(rows.length);
  for (std::int64_t row = 0; row < rows.count; row += kWays) {
    const BundledRows x(rows, row);
    Bundle centre = bundled::zeros(), residue, inverse;
    double rough[kWays] = {}, sums[kWays] = {}, squares[kWays] = {};
    if (normalize.centered) {
      sum_deviations<false>(x, centre, rough, squares);
      TORSHQ_EACH_WAY centre.ways[way] = splat(static_cast<float>(rough[way] / count));
    }
    sum_deviations<true>(x, centre, sums, squares);
    TORSHQ_EACH_WAY {
      const auto rest = static_cast<float>(normalize.centered ? sums[way] / count : 0);
      const double variance = squares[way] / count - double{rest} * double{rest};
      const auto factor = static_cast<float>(1 / std::sqrt((variance < 0 ? 0 : variance) + double{normalize.epsilon}));
      residue.ways[way] = splat(rest);
      inverse.ways[way] = splat(factor);
      if (means != nullptr) means[first_row + x.numbers[way]] = first_lane(centre.ways[way]) + rest;
      if (inverses != nullptr) inverses[first_row + x.numbers[way]] = factor;
    }
    for (std::int64_t at = 0; at < x.length; at += kLanes) {
      Bundle value = (x.load_at(at, 0) - centre - residue) * inverse;
      if (weight != nullptr) value = value * bundled::repeated(load_up_to(weight + at, x.length - at));
      if (bias != nullptr) value = value + bundled::repeated(load_up_to(bias + at, x.length - at));
      x.store_at(y, at, value);
    }
  }
}

}  // namespace
