// From the largest value that each lane has seen. It is never -0, which only some orders would find.
TORSHQ_INLINE Bundle softmax_peaks(const Bundle& largest) {
  const Bundle peak = largest_lanes(largest), zero = bundled::zeros();
  return select(peak == bundled::splat(-kInfiniteFloat), zero, peak + zero);
}

// exp(x), to the bit, for an x that is not above 0.
TORSHQ_INLINE Bundle softmax_weights(const Bundle& x) {
  const bundled::Mask vanishes = x < bundled::splat(-104.0F);
  const Bundle one = bundled::splat(1.0F), nothing = bundled::splat(-0.0F);
  Bundle exponent = x;
  if constexpr (kLanes == 16) {  // it scales under a mask, so what a vanishing lane holds does not matter
    const Bundle fraction = one + exp_fraction(x, nothing, exponent);
    return scaled_unless(vanishes, fraction, exponent);
  } else {
    const Bundle fraction = one + exp_fraction(at_least(x, -104.0F), nothing, exponent);
    const Bundle raised = power_of_two(to_int(exponent) + bundled::splat(64));  // so that only the last product rounds
    return fraction * select(vanishes, bundled::zeros(), raised) * bundled::splat(0x1p-64F);
  }
}

TORSHQ_INLINE void store_into(const BundledRows& rows, std::int64_t at, const Bundle& a) {
  if (at + kLanes <= rows.length) {
    TORSHQ_EACH_WAY store(const_cast<float*>(rows.data[way]) + at, a.ways[way]);
  } else {
    TORSHQ_EACH_WAY store_first(const_cast<float*>(rows.data[way]) + at, a.ways[way],
                                static_cast<int>(rows.length - at));
  }
}

// A pass by itself: with any more steps in its chain, a processor no longer overlaps one turn with the next.
TORSHQ_INLINE void store_softmax_weights(const BundledRows& x, const Bundle& peak, const BundledRows& weights) {
  std::int64_t at = 0;
  for (; at + kLanes <= x.length; at += kLanes) {
    Bundle scores;
    TORSHQ_EACH_WAY scores.ways[way] = load(x.data[way] + at);
    const Bundle result = softmax_weights(scores - peak);
    TORSHQ_EACH_WAY store(const_cast<float*>(weights.data[way]) + at, result.ways[way]);
  }
  if (at < x.length) store_into(weights, at, softmax_weights(x.load_at(at, -kInfiniteFloat) - peak));
}

// For each way, the exact sum of weights in [0, 1], each rounded to a multiple of 2^-44. Adding a carrier rounds a
// weight, and leaves it as an integer in the carrier's lowest bits: first its upper 22 bits, and then the rest.
class WeightTotals {
 public:
  static constexpr std::int64_t kMostBeforeFlush = 256 * kLanes;

  TORSHQ_INLINE WeightTotals() : upper_(bundled::splat(0)), lower_(bundled::splat(0)), rough_(bundled::zeros()) {}

  TORSHQ_INLINE void add(const Bundle& weight) {
    const Bundle upper = weight + bundled::splat(kUpperCarrier);
    const Bundle rest = weight - (upper - bundled::splat(kUpperCarrier));
    upper_ = upper_ + to_bits(upper);
    lower_ = lower_ + to_bits(rest + bundled::splat(kLowerCarrier));
    rough_ = rough_ + weight;
    ++count_;
  }
  TORSHQ_INLINE void flush() {
    TORSHQ_EACH_WAY {
      upper_total_[way] += total_of(upper_.ways[way] - splat(count_) * to_bits(splat(kUpperCarrier)));
      lower_total_[way] += total_of(lower_.ways[way] - splat(count_) * to_bits(splat(kLowerCarrier)));
    }
    upper_ = lower_ = bundled::splat(0);
    count_ = 0;
  }
  TORSHQ_INLINE double divisor(int way) const {
    if (any(is_nan(rough_.ways[way]))) return double{kNanFloat};
    if (upper_total_[way] == 0) return 1;  // a row of -infinity; any other has a weight of 1
    return upper_total_[way] * 0x1p-22 + lower_total_[way] * 0x1p-44;
  }

 private:
  static constexpr float kUpperCarrier = 2.0F, kLowerCarrier = 0x1.8p-21F;

  // Each half of a lane is small enough for the lanes' sum to be exact in f32.
  static TORSHQ_INLINE double total_of(I32 lanes) {
    return double{sum_lanes(to_float(lanes >> 16))} * 0x1p16 + double{sum_lanes(to_float(lanes & splat(0xFFFF)))};
  }

  bundled::I32 upper_, lower_;  // with count_ carriers each, wrapped
  Bundle rough_;                // only to show a NaN
  std::int32_t count_ = 0;
  double upper_total_[kWays] = {}, lower_total_[kWays] = {};  // whole numbers, and exact
};
