// What every range method needs to know of a stream of tensors, in fixed memory on their device.
#pragma once
#include <cstdint>
#include <vector>

#include "formats/number_format.hpp"
#include "formats/quantize_ops.hpp"
#include "quant/observe/distribution.hpp"

namespace torshq::detail {

inline constexpr float kRangeMomentum = 0.01F;

struct RangeMethod {
  Range range = Range::min_max;
  float percentile = 99.99F;

  bool needs_histogram() const { return range != Range::min_max && range != Range::moving_average; }
  // For a method that needs_histogram().
  Interval choose(const Distribution& values, const CodeRange& codes) const;
};
void require_percentile(const char* asker, float percentile);

// One range for each element of `shape`.
Bounds upload_ranges(const std::vector<Interval>& ranges, const Shape& shape, DeviceState& device);
// For a scheme that is not scaled by range: the sums that its rule needs, and the range that gives it its scale.
MagnitudeSums magnitude_sums_for(const Scheme& scheme, std::size_t bins);
Interval sign_range(const MagnitudeSums& sums, const Scheme& scheme);

// The statistics on the host, one element for each row. Ranges hold 0.
struct RangeSummary {
  std::vector<float> lo, hi, average_lo, average_hi, squares, width;
  std::vector<std::int64_t> count;
  std::vector<std::int64_t> bins;  // [rows, bins]

  Distribution distribution(std::size_t row) const;
  Interval range(std::size_t row, const RangeMethod& method, const CodeRange& codes) const;
  // Of all rows together, each times its positive factor.
  Distribution distribution(const std::vector<float>& factors) const;
  Interval range(const std::vector<float>& factors, const RangeMethod& method, const CodeRange& codes) const;
};

class RangeStatistics {
 public:
  static constexpr int kChannelBins = 512, kGroupBins = 64;

  struct Options {
    int bins = 0;  // 0: no histogram
    bool squares = false;
    float momentum = kRangeMomentum;
  };
  explicit RangeStatistics(const Options& options) : options_(options) {}

  // A row is a slice of x along the axes that are not in `axes`. There must be as many as before.
  void observe(const Value& x, AxisMask axes);
  void merge(const RangeStatistics& other);

  std::int64_t batches() const { return batches_; }
  std::int64_t count() const;
  float peak() const;  // the greatest magnitude in any row
  RangeSummary read() const;

 private:
  struct State {
    Value lo, hi, average_lo, average_hi, count, squares, width, bins;
  };
  State summarize(const Value& x, AxisMask axes) const;
  State combined(const State& batch) const;
  void move_to(DeviceState& device);

  Options options_;
  State state_;
  std::int64_t batches_ = 0;
};

}  // namespace torshq::detail
