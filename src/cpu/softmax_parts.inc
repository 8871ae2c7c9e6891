// In every lane.
TORSHQ_INLINE F32 largest_lane(F32 a) {
  TORSHQ_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) a = max(a, swap_lanes(a, half));
  return a;
}

// From the largest value that each lane has seen. It is never -0, which only some orders would find.
TORSHQ_INLINE F32 softmax_peak(F32 largest) {
  const F32 peak = largest_lane(largest);
  return select(peak == splat(-kInfiniteFloat), zeros(), peak + zeros());
}

// The exact sum of weights in [0, 1], each rounded to a multiple of 2^-44. Adding a carrier rounds a weight, and leaves
// it as an integer in the carrier's lowest bits: first its upper 22 bits, and then the rest.
class WeightTotal {
 public:
  static constexpr std::int64_t kMostBeforeFlush = 256 * kLanes;

  TORSHQ_INLINE WeightTotal() : upper_(splat(0)), lower_(splat(0)), undefined_(is_nan(zeros())) {}

  TORSHQ_INLINE void add(F32 weight) {
    const F32 upper_carrier = splat(2.0F), lower_carrier = splat(0x1.8p-21F);
    const F32 upper = weight + upper_carrier, rest = weight - (upper - upper_carrier);
    upper_ = upper_ + (to_bits(upper) - to_bits(upper_carrier));
    lower_ = lower_ + (to_bits(rest + lower_carrier) - to_bits(lower_carrier));
    undefined_ = undefined_ | is_nan(weight);
  }
  TORSHQ_INLINE void flush() {
    std::int32_t uppers[kLanes], lowers[kLanes];
    store(uppers, upper_);
    store(lowers, lower_);
    for (int lane = 0; lane < kLanes; ++lane) upper_total_ += uppers[lane], lower_total_ += lowers[lane];
    upper_ = lower_ = splat(0);
  }
  TORSHQ_INLINE double divisor() const {
    if (any(undefined_)) return double{kNanFloat};
    if (upper_total_ == 0) return 1;  // a row of -infinity; any other has a weight of 1
    return static_cast<double>(upper_total_) * 0x1p-22 + static_cast<double>(lower_total_) * 0x1p-44;
  }

 private:
  I32 upper_, lower_;
  Mask undefined_;
  std::int64_t upper_total_ = 0, lower_total_ = 0;
};
