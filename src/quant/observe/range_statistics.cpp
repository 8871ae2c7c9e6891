#include "quant/observe/range_statistics.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "formats/blocks.hpp"
#include "plan/memory.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

template <class Element>
std::vector<Element> read_statistic(const Value& value) {
  return value.present() ? as_tensor(value).to_vector<Element>() : std::vector<Element>();
}

// Adds a row's counts to bins of a width that is at least theirs.
void add_rebinned(const RangeSummary& from, std::size_t row, float width, std::int64_t* target) {
  const std::size_t bins = from.bins.size() / from.lo.size();
  const double half = static_cast<double>(bins) / 2;
  const double ratio = static_cast<double>(from.width[row]) / width;
  for (std::size_t bin = 0; bin < bins; ++bin) {
    target[static_cast<std::size_t>(std::floor((static_cast<double>(bin) - half) * ratio) + half)] +=
        from.bins[row * bins + bin];
  }
}

RangeSummary merged_summaries(const RangeSummary& a, const RangeSummary& b) {
  RangeSummary both = a;
  std::fill(both.bins.begin(), both.bins.end(), 0);
  for (std::size_t row = 0; row < a.lo.size(); ++row) {
    both.lo[row] = std::min(a.lo[row], b.lo[row]);
    both.hi[row] = std::max(a.hi[row], b.hi[row]);
    both.count[row] += b.count[row];
    const double share = static_cast<double>(b.count[row]) / std::max(static_cast<double>(both.count[row]), 1.0);
    both.average_lo[row] = static_cast<float>((1 - share) * a.average_lo[row] + share * b.average_lo[row]);
    both.average_hi[row] = static_cast<float>((1 - share) * a.average_hi[row] + share * b.average_hi[row]);
    if (!a.squares.empty()) both.squares[row] += b.squares[row];
    if (a.bins.empty()) continue;
    both.width[row] = std::max(a.width[row], b.width[row]);
    for (const RangeSummary* part : {&a, &b}) {
      add_rebinned(*part, row, both.width[row], &both.bins[row * (a.bins.size() / a.lo.size())]);
    }
  }
  return both;
}

Interval scaled_extremes(const std::vector<float>& lo, const std::vector<float>& hi,
                         const std::vector<float>& factors) {
  constexpr float kLargest = std::numeric_limits<float>::max();
  Interval extremes;
  for (std::size_t row = 0; row < factors.size(); ++row) {
    extremes.lo = std::clamp(lo[row] * factors[row], -kLargest, extremes.lo);
    extremes.hi = std::clamp(hi[row] * factors[row], extremes.hi, kLargest);
  }
  return extremes;
}

}  // namespace

void require_percentile(const char* asker, float percentile) {
  if (!(percentile > 50 && percentile <= 100)) {
    fail(asker, ": the percentile must be above 50 and at most 100, not ", percentile);
  }
}

Bounds upload_ranges(const std::vector<Interval>& ranges, const Shape& shape, DeviceState& device) {
  std::vector<float> lo;
  std::vector<float> hi;
  for (const Interval& range : ranges) {
    lo.push_back(range.lo);
    hi.push_back(range.hi);
  }
  return {uploaded(lo.data(), shape, DType::f32, device), uploaded(hi.data(), shape, DType::f32, device)};
}

MagnitudeSums magnitude_sums_for(const Scheme& scheme, std::size_t bins) {
  return MagnitudeSums(NumberFormat::of(scheme).scales.rule == NumberFormat::ScaleRule::kept_magnitude ? bins : 1);
}

Interval sign_range(const MagnitudeSums& sums, const Scheme& scheme) {
  if (NumberFormat::of(scheme).scales.rule == NumberFormat::ScaleRule::kept_magnitude) return {0, sums.ternary_scale()};
  // No binary code stands for 0, so a channel of zeros needs the smallest scale rather than 1.
  return {0, std::max(sums.binary_scale(), std::numeric_limits<float>::min())};
}

Interval RangeMethod::choose(const Distribution& values, const CodeRange& codes) const {
  const CodeSteps steps{codes.steps(), codes.center - codes.lo, codes.affine};
  if (range == Range::percentile) return values.percentile_range(steps, percentile);
  return range == Range::mse ? values.least_error_range(steps) : values.least_divergence_range(steps);
}

Distribution RangeSummary::distribution(std::size_t row) const {
  if (bins.empty()) fail("a histogram is needed, but none was gathered");
  const std::size_t per_row = bins.size() / lo.size();
  Distribution result{{lo[row], hi[row]}, width[row], {}};
  for (std::size_t bin = 0; bin < per_row; ++bin) {
    const std::int64_t found = bins[row * per_row + bin];
    const auto index = static_cast<std::int32_t>(bin) - static_cast<std::int32_t>(per_row / 2);
    if (found > 0) result.bins.push_back({index, static_cast<double>(found)});
  }
  return result;
}

Interval RangeSummary::range(std::size_t row, const RangeMethod& method, const CodeRange& codes) const {
  if (method.needs_histogram()) return method.choose(distribution(row), codes);
  return method.range == Range::min_max ? Interval{lo[row], hi[row]} : Interval{average_lo[row], average_hi[row]};
}

Distribution RangeSummary::distribution(const std::vector<float>& factors) const {
  std::vector<Distribution::Point> points;
  for (std::size_t row = 0; row < factors.size(); ++row) {
    const Distribution channel = distribution(row);
    for (const Distribution::Bin& bin : channel.bins) {
      points.push_back({bin.index == 0 ? 0 : (bin.index + 0.5) * channel.width * factors[row], bin.count});
    }
  }
  return Distribution::of(points, scaled_extremes(lo, hi, factors));
}

Interval RangeSummary::range(const std::vector<float>& factors, const RangeMethod& method,
                             const CodeRange& codes) const {
  if (method.needs_histogram()) return method.choose(distribution(factors), codes);
  return method.range == Range::min_max ? scaled_extremes(lo, hi, factors)
                                        : scaled_extremes(average_lo, average_hi, factors);
}

RangeStatistics::State RangeStatistics::summarize(const Value& x, AxisMask axes) const {
  MapBuilder map({&x}, axes);
  const Expr real = load_f32(map, x);
  const Expr finite = unary(Opcode::abs, real) < std::numeric_limits<float>::infinity();
  const Expr value = choose(finite, real, map.constant(0));
  State batch;
  batch.lo = map.fold(value, Fold::min);
  batch.hi = map.fold(value, Fold::max);
  // Counting in floats is faster, and exact as long as a row is this short.
  const bool short_rows = x.numel() / batch.lo.numel() <= (std::int64_t{1} << 24U);
  batch.count = map.fold(cast(finite, short_rows ? DType::f32 : DType::i64), Fold::sum);
  if (options_.squares) batch.squares = map.fold(value * value, Fold::sum);
  map.submit();
  for (Value* part : {&batch.lo, &batch.hi, &batch.count, &batch.squares}) {
    if (part->present()) *part = reshaped(*part, {part->numel()});
  }
  return batch;
}

RangeStatistics::State RangeStatistics::combined(const State& batch) const {
  MapBuilder map(batch.lo.device(), batch.lo.shape());
  const Expr zero = map.constant(0);
  const auto earlier = [&](const Value& value) { return value.present() ? map.load(value) : zero; };
  const Expr count = cast(map.load(batch.count), DType::i64);
  const Expr earlier_count = batches_ > 0 ? map.load(state_.count) : map.constant(0, DType::i64);
  const float weight = std::max(1 / static_cast<float>(batches_ + 1), options_.momentum);
  const Expr share = choose(count == 0, zero, choose(earlier_count == 0, map.constant(1), map.constant(weight)));
  const auto averaged = [&](const Value& average, Expr now) {
    const Expr before = earlier(average);
    return map.store(before + (now - before) * share);
  };

  const Expr batch_lo = binary(Opcode::min, map.load(batch.lo), zero);
  const Expr batch_hi = binary(Opcode::max, map.load(batch.hi), zero);
  const Expr lo = binary(Opcode::min, batch_lo, earlier(state_.lo));
  const Expr hi = binary(Opcode::max, batch_hi, earlier(state_.hi));
  State next;
  next.lo = map.store(lo);
  next.hi = map.store(hi);
  next.average_lo = averaged(state_.average_lo, batch_lo);
  next.average_hi = averaged(state_.average_hi, batch_hi);
  next.count = map.store(earlier_count + count);
  if (options_.squares) next.squares = map.store(earlier(state_.squares) + map.load(batch.squares));
  if (options_.bins > 0) {
    // The greatest value lies inside the last bin, never on its far edge, so that rebinning is exact.
    next.width = map.store(unary(Opcode::ceil_pow2, binary(Opcode::max, -lo, hi) / (options_.bins / 2 - 1)));
  }
  map.submit();
  return next;
}

void RangeStatistics::move_to(DeviceState& device) {
  if (batches_ == 0 || &state_.lo.device() == &device) return;
  State moved = state_;
  for (Value* part : {&moved.lo, &moved.hi, &moved.average_lo, &moved.average_hi, &moved.count, &moved.squares,
                      &moved.width, &moved.bins}) {
    if (part->present()) *part = transferred("observe", *part, device);
  }
  state_ = std::move(moved);
}

void RangeStatistics::observe(const Value& x, AxisMask axes) {
  if (x.numel() == 0) return;
  const PoolScope outside_pools(nullptr);
  move_to(x.device());
  State next = combined(summarize(x, axes));
  if (options_.bins > 0) {
    KernelTask task(x.device(), Histogram{});
    task.input(Histogram::kX, Blocks::rows_along(converted(x, DType::f32), axes));
    task.input(Histogram::kWidth, next.width);
    task.input(Histogram::kEarlierCounts, state_.bins);
    task.input(Histogram::kEarlierWidth, state_.width);
    next.bins = task.output(0, {next.lo.numel(), options_.bins}, DType::i64);
    task.submit();
  }
  state_ = std::move(next);
  ++batches_;
}

void RangeStatistics::merge(const RangeStatistics& other) {
  if (other.batches_ == 0) return;
  State next = other.state_;
  if (batches_ > 0) {
    const RangeSummary both = merged_summaries(read(), other.read());
    const auto put = [&](Value& part, const void* host) {
      if (part.present()) part = uploaded(host, part.shape(), part.dtype, state_.lo.device());
    };
    put(next.lo, both.lo.data());
    put(next.hi, both.hi.data());
    put(next.average_lo, both.average_lo.data());
    put(next.average_hi, both.average_hi.data());
    put(next.count, both.count.data());
    put(next.squares, both.squares.data());
    put(next.width, both.width.data());
    put(next.bins, both.bins.data());
  }
  state_ = std::move(next);
  batches_ += other.batches_;
}

std::int64_t RangeStatistics::count() const {
  std::int64_t total = 0;
  for (const std::int64_t of_row : read_statistic<std::int64_t>(state_.count)) total += of_row;
  return total;
}

float RangeStatistics::peak() const {
  float greatest = 0;
  for (const Value* bound : {&state_.lo, &state_.hi}) {
    for (const float value : read_statistic<float>(*bound)) greatest = std::max(greatest, std::fabs(value));
  }
  return greatest;
}

RangeSummary RangeStatistics::read() const {
  RangeSummary summary;
  summary.bins = read_statistic<std::int64_t>(state_.bins);
  summary.count = read_statistic<std::int64_t>(state_.count);
  summary.lo = read_statistic<float>(state_.lo);
  summary.hi = read_statistic<float>(state_.hi);
  summary.average_lo = read_statistic<float>(state_.average_lo);
  summary.average_hi = read_statistic<float>(state_.average_hi);
  summary.squares = read_statistic<float>(state_.squares);
  summary.width = read_statistic<float>(state_.width);
  return summary;
}

}  // namespace torshq::detail
