// Choosing a range, on the host, from a summary of the values.
#pragma once
#include <cstdint>
#include <vector>

#include "base/span.hpp"

namespace torshq::detail {

struct Interval {
  float lo = 0, hi = 0;
};

// The codes for which a range is chosen: `steps` above the zero point, or in all if affine.
struct CodeSteps {
  double steps = 255, steps_below = 0;
  bool affine = true;
};

// A histogram without its empty bins.
struct Distribution {
  static constexpr int kFineBins = 4096;
  struct Bin {
    std::int32_t index;  // it covers [index * width, (index + 1) * width)
    double count;
  };
  struct Point {
    double value, count;
  };

  // In kFineBins bins. What is not finite is left out.
  static Distribution of(Span<float> values);
  static Distribution of(const std::vector<Point>& points, Interval extremes);

  double total() const;
  double count_outside(double lo, double hi) const;

  Interval percentile_range(const CodeSteps& codes, double percentile) const;
  Interval least_error_range(const CodeSteps& codes) const;
  Interval least_divergence_range(const CodeSteps& codes) const;

  Interval extremes;  // they hold 0
  double width = 0;
  std::vector<Bin> bins;  // in order
};

// The counts and sums of magnitudes, in bins of power-of-two width: what binary and ternary scales come from.
class MagnitudeSums {
 public:
  explicit MagnitudeSums(std::size_t bins) : bins_(bins) {}

  void add(Span<float> values);  // the finite ones
  void merge(MagnitudeSums other);
  // The scales with the least squared error; 0 if all values are.
  float binary_scale() const;
  float ternary_scale() const;

 private:
  struct Bin {
    double count = 0, sum = 0;
  };
  void widen_to(double width);

  std::vector<Bin> bins_;
  double width_ = 0x1p-160;
};

}  // namespace torshq::detail
