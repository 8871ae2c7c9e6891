#include "search/loudness.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "search/reading.hpp"

namespace torshq::detail {
namespace {

constexpr float kAbsorbingFill = 1e8;  // what is added to it is rounded away

// A fill lies far below all else. It either replaces the values, and is one whole number, or is added to them, and is
// huge, a power of ten, or the least f16.
bool is_fill(double lowest, double highest, double others) {
  constexpr double kGap = 8, kHugeGap = 1e4, kLeastHalf = 65504;
  const double depth = -highest;
  if (!(depth > kGap * others)) return false;
  if (lowest == highest ? depth == std::round(depth) : depth >= kAbsorbingFill && depth > kHugeGap * others)
    return true;
  const double power = std::pow(10.0, std::max(4.0, std::round(std::log10(depth))));
  return std::min(std::abs(depth - power), std::abs(depth - kLeastHalf)) <= 2 * others + 1;
}

// How many times the output's energy exceeds what a typical channel varies by, over what is tolerated.
double swamping(const Tensor& values, const Tensor& counted, Levelling& levelling) {
  constexpr double kOffset = 25, kOverMedian = 4, kOverQuietest = 30, kRounding = 1e-12;
  std::vector<int> others;
  for (int axis = 0; axis < values.rank(); ++axis) {
    if (axis != levelling.axis) others.push_back(axis);
  }
  const auto channel_sums = [&](const Tensor& terms) { return sum(where(counted, terms, 0), others, true); };
  const Tensor rows = channel_sums(ones_like(values));
  const auto channel_means = [&](const Tensor& terms) { return channel_sums(terms) / clamp_min(rows, 1); };
  levelling.centre = channel_means(values);
  levelling.centre = levelling.centre + channel_means(values - levelling.centre);  // mends the first sum's rounding
  const Tensor variances = channel_means(square(values - levelling.centre));
  const std::vector<double> spread = variances.to_vector<double>(), centre = levelling.centre.to_vector<double>();
  const std::vector<std::int64_t> seen = rows.to_vector<std::int64_t>();

  std::vector<double> varying;
  double variation = 0, offsets = 0;
  for (std::size_t channel = 0; channel < spread.size(); ++channel) {
    const double offset = centre[channel] * centre[channel];
    offsets += offset;
    if (seen[channel] < kSurveyedRows / 2 || !(spread[channel] > kRounding * offset)) continue;
    variation += varying.emplace_back(spread[channel]);
  }
  if (varying.empty()) return 0;
  std::sort(varying.begin(), varying.end());
  const double mean = variation / static_cast<double>(varying.size());
  const double median = varying[(varying.size() - 1) / 2], quietest = varying[varying.size() / 8];
  const double over_quietest = mean / (kOverQuietest * quietest), over_median = mean / (kOverMedian * median);
  // Channels within 6 dB of the typical one keep their weight.
  const double level = 4 * (over_quietest > 1 ? quietest : median);
  levelling.gain = level / clamp_min(variances, level);
  return std::max({over_quietest, over_median, offsets / (kOffset * variation)});
}

}  // namespace

Tensor unmasked_entries(const Tensor& values, const Tensor& counted) {
  constexpr float kShallowestFill = -100, kShallowestLoneFill = -1e4,
                  kInfinity = std::numeric_limits<float>::infinity();
  Tensor kept = logical_and(counted, logical_not(isinf(values)));
  while (values.numel() > 0) {  // masks may have several fills
    // Distances are masked upwards. There only a huge value is taken for a fill.
    const bool upwards = amax(where(kept, values, 0)).item() >= kAbsorbingFill;
    const Tensor depths = upwards ? -abs(values) : values;
    const float lowest = amin(where(kept, depths, 0)).item();
    if (!(lowest <= kShallowestFill)) break;
    const Tensor deep = depths < lowest / 4, rest = logical_and(kept, logical_not(deep));
    const float highest = amax(where(logical_and(kept, deep), depths, -kInfinity)).item();
    const float others = amax(where(rest, abs(values), -1)).item();
    const bool is_all_fill = others < 0 && lowest == highest && lowest <= kShallowestLoneFill && values.numel() > 1;
    if (!is_all_fill && (others < 0 || !is_fill(lowest, highest, others))) break;
    kept = rest;
  }
  return kept;
}

std::optional<Levelling> levelling_for(const Tensor& values, const Tensor& counted) {
  std::optional<Levelling> best;
  double worst = 1;
  // Channels lie last, or right after the samples. The last axis is preferred, as the other is often time.
  for (const int axis : {values.rank() - 1, 1}) {
    Levelling levelling{axis, {}, {}};
    const double found = swamping(values, counted, levelling);
    if (found > worst) best = levelling;
    worst = std::max(worst, best ? 2 * found : 0);
    if (values.rank() == 2) break;
  }
  return best;
}

int SamplePowers::octave_of(double power) {
  return power > 0 && std::isfinite(power) ? std::ilogb(power) : std::numeric_limits<int>::min();
}

void SamplePowers::add(double power) {
  if (!(power > 0) || std::isinf(power)) return;
  Octave& octave = octaves_[octave_of(power)];
  ++octave.count;
  octave.total += power;
  ++count_;
  total_ += power;
}

double SamplePowers::mean_in(int octave) const {
  const auto found = octaves_.find(octave);
  return found == octaves_.end() ? 0 : found->second.total / found->second.count;
}

double SamplePowers::spread() const {
  constexpr int kSilentOctaves = 22;  // 66 dB
  if (octaves_.empty()) return 1;
  const auto octave_at = [&](double place) {
    auto at = octaves_.begin();
    while ((place -= at->second.count) >= 0) ++at;
    return at->first;
  };
  const int audible = octave_at((count_ - 1) / 2) - kSilentOctaves;
  double silent = 0;
  for (auto at = octaves_.begin(); at->first < audible; ++at) silent += at->second.count;
  return mean() / mean_in(octave_at(silent + (count_ - silent) / 8));
}

}  // namespace torshq::detail
