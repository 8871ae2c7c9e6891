// From the largest value that each lane has seen. It is never -0, which only some orders would find.
TORSHQ_INLINE Bundle softmax_peaks(const Bundle& largest) {
  const Bundle peak = largest_lanes(largest), zero = bundled::zeros();
  return select(peak == bundled::splat(-kInfiniteFloat), zero, peak + zero);
}

// For each way, the exact sum of weights in [0, 1], each rounded to a multiple of 2^-44. Adding a carrier rounds a
// weight, and leaves it as an integer in the carrier's lowest bits: first its upper 22 bits, and then the rest.
class WeightTotals {
 public:
  static constexpr std::int64_t kMostBeforeFlush = 256 * kLanes;

  TORSHQ_INLINE WeightTotals()
      : upper_(bundled::splat(0)), lower_(bundled::splat(0)), undefined_(is_nan(bundled::zeros())) {}

  TORSHQ_INLINE void add(const Bundle& weight) {
    const Bundle upper = weight + bundled::splat(kUpperCarrier);
    const Bundle rest = weight - (upper - bundled::splat(kUpperCarrier));
    upper_ = upper_ + to_bits(upper);
    lower_ = lower_ + to_bits(rest + bundled::splat(kLowerCarrier));
    TORSHQ_EACH_WAY undefined_.ways[way] = undefined_.ways[way] | is_nan(weight.ways[way]);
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
    if (any(undefined_.ways[way])) return double{kNanFloat};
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
  bundled::Mask undefined_;
  std::int32_t count_ = 0;
  double upper_total_[kWays] = {}, lower_total_[kWays] = {};  // whole numbers, and exact
};
