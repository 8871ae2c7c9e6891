#include "quant/observe/distribution.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace torshq::detail {
namespace {

// The least power of two above `value`.
double power_of_two_above(double value) {
  int exponent = 0;
  std::frexp(std::max(value, 0x1p-160), &exponent);
  return std::ldexp(1.0, exponent);
}

// The values that the codes of a range stand for.
struct CodeLadder {
  CodeLadder(double lo, double hi, const CodeSteps& codes)
      : step((codes.affine ? hi - lo : std::max(-lo, hi)) / codes.steps) {
    const double below = codes.affine ? std::floor(-lo / step + 0.5) : codes.steps_below;
    bottom = -below * step;
    top = (codes.affine ? codes.steps - below : codes.steps) * step;
  }

  double nearest_code(double x) const { return std::floor(std::clamp(x, bottom, top) / step + 0.5); }
  // An antiderivative of the squared error.
  double error_up_to(double x) const {
    const double code = nearest_code(x);
    const double rest = x - code * step;
    return code * step * step * step / 12 + rest * rest * rest / 3;
  }

  double step, bottom = 0, top = 0;
};

// Values are taken to be spread evenly within each bin.
double squared_rounding_error(const Distribution& values, const CodeLadder& ladder) {
  double error = 0;
  for (const Distribution::Bin& bin : values.bins) {
    const double from = bin.index * values.width;
    error += bin.count * (ladder.error_up_to(from + values.width) - ladder.error_up_to(from));
  }
  return error;
}

// Between the histogram with its tails piled on its end bins, and the histogram within the range with each code's count
// spread evenly over that code's bins. The bin of 0 is left out: 0 has an exact code, and ReLU piles values there.
double code_divergence(const Distribution& values, const CodeLadder& ladder) {
  const auto center = [&](const Distribution::Bin& bin) { return (bin.index + 0.5) * values.width; };
  std::vector<Distribution::Bin> kept;
  double below = 0;
  double above = 0;
  double inside = 0;
  for (const Distribution::Bin& bin : values.bins) {
    if (bin.index == 0) continue;
    if (center(bin) < ladder.bottom - ladder.step / 2) {
      below += bin.count;
    } else if (center(bin) > ladder.top + ladder.step / 2) {
      above += bin.count;
    } else {
      inside += bin.count;
      kept.push_back(bin);
    }
  }
  // The measure cannot see how far a clipped value moves, and is 0 for a range that holds a single bin.
  constexpr double kMostClipped = 0.02;
  const double total = below + inside + above;
  if (below + above > kMostClipped * total) return std::numeric_limits<double>::infinity();

  double divergence = 0;
  for (std::size_t first = 0, end = 0; first < kept.size(); first = end) {
    const double code = ladder.nearest_code(center(kept[first]));
    double of_code = 0;
    for (; end < kept.size() && ladder.nearest_code(center(kept[end])) == code; ++end) of_code += kept[end].count;
    const double spread = of_code / static_cast<double>(end - first) / inside;
    for (std::size_t at = first; at < end; ++at) {
      const double share = (kept[at].count + (at == 0 ? below : 0) + (at + 1 == kept.size() ? above : 0)) / total;
      divergence += share * std::log(share / spread);
    }
  }
  return divergence;
}

// The factor of at most 1 with the least cost: first in coarse steps, then in fine ones around the best.
double best_shrinkage(FunctionRef<double(double)> cost) {
  constexpr double kCoarse = 0.8;
  constexpr double kFine = 0.972;  // its eighth power is kCoarse
  double best = 1;
  double least = cost(1);
  const auto scan = [&](double factor, double ratio, int count) {
    for (; count > 0; --count) {
      factor *= ratio;
      const double found = factor < 1 ? cost(factor) : least;
      if (found >= least) continue;
      least = found;
      best = factor;
    }
  };
  scan(1, kCoarse, 24);
  scan(best / kCoarse, kFine, 15);
  return best;
}

Interval search_range(const Distribution& values, const CodeSteps& codes,
                      double (*cost)(const Distribution&, const CodeLadder&)) {
  const double least = values.extremes.lo;
  const double greatest = values.extremes.hi;
  const auto cost_of = [&](double lo, double hi) { return cost(values, CodeLadder(lo, hi, codes)); };
  if (least == greatest) return values.extremes;
  double lo = least;
  double hi = greatest;
  if (!codes.affine || least == 0 || greatest == 0) {
    const double factor = best_shrinkage([&](double by) { return cost_of(least * by, greatest * by); });
    return {static_cast<float>(least * factor), static_cast<float>(greatest * factor)};
  }
  hi = greatest * best_shrinkage([&](double by) { return cost_of(lo, greatest * by); });
  lo = least * best_shrinkage([&](double by) { return cost_of(least * by, hi); });

  // The zero point is whole, so moving one end at a time gets stuck. Walk the zero point, with the best step for each.
  double lowest = cost_of(lo, hi);
  const auto improves = [&](double zero) {
    if (zero < 0 || zero > codes.steps) return false;
    const double above = codes.steps - zero;
    const double widest = std::max(-least / std::max(zero, 1.0), greatest / std::max(above, 1.0));
    const double step =
        widest * best_shrinkage([&](double by) { return cost_of(-zero * widest * by, above * widest * by); });
    const double found = cost_of(-zero * step, above * step);
    if (found >= lowest || codes.steps * step > std::numeric_limits<float>::max()) return false;
    lowest = found;
    lo = -zero * step;
    hi = above * step;
    return true;
  };
  const double start = std::floor(-lo / (hi - lo) * codes.steps + 0.5);
  improves(start);
  for (const double direction : {-1.0, 1.0}) {
    for (double zero = start + direction; improves(zero);) zero += direction;
  }
  return {static_cast<float>(lo), static_cast<float>(hi)};
}

// The least multiple of the width, from 0 up, at which `outside` is within `allowed`.
double least_reach(const Distribution& values, double allowed, FunctionRef<double(double)> outside) {
  std::int32_t low = 0;
  std::int32_t high = values.bins.empty() ? 0 : std::max(-values.bins.front().index, values.bins.back().index + 1);
  while (low < high) {
    const std::int32_t middle = (low + high) / 2;
    if (outside(middle * values.width) <= allowed) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low * values.width;
}

}  // namespace

Distribution Distribution::of(Span<float> values) {
  std::vector<Point> points;
  Interval extremes;
  for (const float value : values) {
    if (!std::isfinite(value)) continue;
    points.push_back({value, 1});
    extremes = {std::min(extremes.lo, value), std::max(extremes.hi, value)};
  }
  return of(points, extremes);
}

Distribution Distribution::of(const std::vector<Point>& points, Interval extremes) {
  constexpr int kHalf = kFineBins / 2;
  Distribution result{extremes, power_of_two_above(std::max(-extremes.lo, extremes.hi)) / kHalf, {}};
  std::vector<double> counts(kFineBins);
  for (const Point& point : points) {
    counts[static_cast<std::size_t>(std::clamp(point.value / result.width + kHalf, 0.0, kFineBins - 1.0))] +=
        point.count;
  }
  for (int bin = 0; bin < kFineBins; ++bin) {
    const double count = counts[static_cast<std::size_t>(bin)];
    if (count > 0) result.bins.push_back({bin - kHalf, count});
  }
  return result;
}

double Distribution::total() const {
  double sum = 0;
  for (const Bin& bin : bins) sum += bin.count;
  return sum;
}

double Distribution::count_outside(double lo, double hi) const {
  double sum = 0;
  for (const Bin& bin : bins) {
    const double center = std::clamp<double>((bin.index + 0.5) * width, extremes.lo, extremes.hi);
    if (center < lo || center > hi) sum += bin.count;
  }
  return sum;
}

Interval Distribution::percentile_range(const CodeSteps& codes, double percentile) const {
  constexpr double kFar = std::numeric_limits<double>::infinity();
  // A percentile comes as a float: 99.9F of 1000 values must leave out one of them, not 0.99998.
  const double allowed = total() * ((100 - percentile) / 100 + (percentile < 100 ? 1e-7 : 0));
  double up = least_reach(*this, allowed, [&](double by) { return count_outside(codes.affine ? -kFar : -by, by); });
  double down = codes.affine ? least_reach(*this, allowed, [&](double by) { return count_outside(-by, kFar); }) : up;
  if (up == 0 && down == 0) up = down = width;
  return {static_cast<float>(std::max<double>(extremes.lo, -down)),
          static_cast<float>(std::min<double>(extremes.hi, up))};
}

Interval Distribution::least_error_range(const CodeSteps& codes) const {
  return search_range(*this, codes, squared_rounding_error);
}

Interval Distribution::least_divergence_range(const CodeSteps& codes) const {
  return search_range(*this, codes, code_divergence);
}

void MagnitudeSums::widen_to(double width) {
  if (width <= width_) return;
  const double ratio = width_ / width;
  for (std::size_t index = 1; index < bins_.size(); ++index) {
    const Bin moved = std::exchange(bins_[index], {});
    Bin& target = bins_[static_cast<std::size_t>(static_cast<double>(index) * ratio)];
    target = {target.count + moved.count, target.sum + moved.sum};
  }
  width_ = width;
}

void MagnitudeSums::add(Span<float> values) {
  float greatest = 0;
  for (const float value : values) greatest = std::isfinite(value) ? std::max(greatest, std::abs(value)) : greatest;
  widen_to(power_of_two_above(greatest / static_cast<double>(bins_.size())));
  const double per_width = 1 / width_;
  for (const float value : values) {
    if (!std::isfinite(value)) continue;
    const double magnitude = std::abs(value);
    Bin& bin = bins_[static_cast<std::size_t>(magnitude * per_width)];
    bin = {bin.count + 1, bin.sum + magnitude};
  }
}

void MagnitudeSums::merge(MagnitudeSums other) {
  widen_to(other.width_);
  other.widen_to(width_);
  for (std::size_t index = 0; index < bins_.size(); ++index) {
    bins_[index] = {bins_[index].count + other.bins_[index].count, bins_[index].sum + other.bins_[index].sum};
  }
}

float MagnitudeSums::binary_scale() const {
  Bin all;
  for (const Bin& bin : bins_) all = {all.count + bin.count, all.sum + bin.sum};
  return all.count == 0 ? 0 : static_cast<float>(all.sum / all.count);
}

// Giving the k largest magnitudes the code 1, at their mean, takes (their sum)^2 / k off the squared error.
float MagnitudeSums::ternary_scale() const {
  Bin largest;
  double best_gain = 0;
  double scale = 0;
  for (std::size_t index = bins_.size(); index-- > 0;) {
    largest = {largest.count + bins_[index].count, largest.sum + bins_[index].sum};
    if (largest.sum * largest.sum <= best_gain * largest.count) continue;
    scale = largest.sum / largest.count;
    best_gain = largest.sum * scale;
  }
  return static_cast<float>(scale);
}

}  // namespace torshq::detail
