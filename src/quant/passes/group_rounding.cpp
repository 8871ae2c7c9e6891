// As in rounding.cpp, each weight makes up for those rounded before it. Here the groups are taken one at a time,
// loudest first. Each is rounded at many scales side by side, with all that earlier groups have fed back, and keeps the
// scale at which the outputs err least.
#include "quant/passes/group_rounding.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "base/half.hpp"
#include "formats/number_format.hpp"
#include "kernels/levels.hpp"
#include "quant/passes/host_product.hpp"

namespace torshq::detail {
namespace {

constexpr std::size_t kScalesOfASign = 16, kScalesTried = 2 * kScalesOfASign;
constexpr std::size_t kGroupTaskRows = 48;
using ScaleLanes = std::array<float, kScalesTried>;

// The nearest level to any number. Levels are whole, so it is the same throughout each half of a unit.
struct NearestLevel {
  static constexpr int kHalves = 512;

  NearestLevel(const Scheme& scheme, int multiple) {
    std::vector<std::pair<int, int>> levels;
    for (int each = scheme.qmin(); each <= scheme.qmax(); ++each) {
      levels.emplace_back(NumberFormat::of(scheme).levels.uneven
                              ? multiplied_level(uneven_levels(scheme.bits())[each - scheme.qmin()], multiple)
                              : each,
                          each);
    }
    std::sort(levels.begin(), levels.end());
    std::size_t at = 0;
    for (int half = 0; half < kHalves; ++half) {
      while (at + 1 < levels.size() && levels[at].first + levels[at + 1].first <= half - kHalves / 2) ++at;
      value[half] = static_cast<std::int8_t>(levels[at].first);
      code[half] = static_cast<std::int8_t>(levels[at].second);
    }
  }

  // Written so that NaN gives 0.
  static int half_of(float twice) {
    const float moved = twice + kHalves / 2.0F, raised = moved > 0 ? moved : 0;
    return static_cast<int>(raised < kHalves - 1 ? raised : kHalves - 1);
  }

  std::int8_t value[kHalves], code[kHalves];
};

// The scales at which one group is tried. Nested groups differ in their levels, and the others in their steps.
class ScaleChoices {
 public:
  struct Lanes {
    ScaleLanes steps, offsets;  // the offsets are whole numbers of steps
    std::array<int, kScalesTried> multiples;
  };

  explicit ScaleChoices(const Scheme& scheme) : nested_(is_nested(scheme)) {
    for (int multiple = nested_ ? -kWhole : kWhole; multiple <= kWhole; ++multiple)
      tables_.emplace_back(scheme, multiple);
    // Around the scale that puts the extreme on the last level. Few levels gain most from cutting it off.
    constexpr double kSpans[][2] = {{0.5, 1.1},   {0.72, 1.18}, {0.86, 1.17}, {0.93, 1.13},
                                    {0.97, 1.09}, {0.99, 1.06}, {0.995, 1.04}};
    const auto [least, most] = kSpans[scheme.bits() - 2];
    const std::int8_t* const levels = tables_.back().value;
    for (std::size_t lane = 0; lane < kScalesTried; ++lane) {
      const double share = static_cast<double>(lane % kScalesOfASign) / (kScalesOfASign - 1);
      const double last = levels[lane < kScalesOfASign ? 0 : NearestLevel::kHalves - 1];
      of_peak_[lane] = static_cast<float>((least + share * (most - least)) / last);
    }
  }

  const NearestLevel& table(int multiple) const { return tables_[nested_ ? std::size_t(multiple + kWhole) : 0]; }

  // `peak` is the group's extreme, with its sign.
  Lanes around(float peak, float row_scale) const {
    Lanes lanes{};
    for (std::size_t lane = 0; !nested_ && lane < kScalesTried; ++lane) {
      const float step = peak * of_peak_[lane];
      lanes.steps[lane] =
          std::copysign(f16_to_float(float_to_f16(std::clamp(std::abs(step), 0x1p-24F, 65504.0F))), step);
    }
    for (std::size_t first = 0; nested_ && first < kScalesTried; first += kScalesOfASign) {
      constexpr int kCount = kScalesOfASign;
      const float middle = peak * of_peak_[first + kScalesOfASign / 2] / row_scale * kWhole;
      const int nearest = static_cast<int>(std::fmin(std::abs(middle), kWhole));
      const int least = std::clamp(nearest - kCount / 2 + 1, 0, kWhole - kCount + (middle < 0 ? 1 : 0));
      for (std::size_t lane = 0; lane < kScalesOfASign; ++lane) {
        lanes.steps[first + lane] = row_scale;
        lanes.multiples[first + lane] = (least + static_cast<int>(lane)) * (middle < 0 ? -1 : 1);
      }
    }
    return lanes;
  }

  // With offsets that put the level 0 on `centre`, or with `spans` the middle of the levels, and keep all in a byte.
  Lanes moved_to(float centre, bool spans, Lanes lanes) const {
    for (std::size_t lane = 0; lane < kScalesTried; ++lane) {
      const std::int8_t* const levels = table(lanes.multiples[lane]).value;
      const float least = levels[0], most = levels[NearestLevel::kHalves - 1];
      const float wanted = std::round(centre / lanes.steps[lane] - (spans ? (least + most) / 2 : 0));
      lanes.offsets[lane] = std::fmin(std::fmax(wanted, -128 - least), 127 - most);
    }
    return lanes;
  }

 private:
  static constexpr int kWhole = LevelNumbers::kWhole;

  bool nested_;
  std::vector<NearestLevel> tables_;
  ScaleLanes of_peak_{};
};

// Some rows of one run.
class GroupRoundingTask {
 public:
  GroupRoundingTask(const GroupRoundingProblem& problem, const ScaleChoices& choices, const InputFactor* input,
                    std::size_t run, RoundedGroups& result)
      : problem_(problem),
        choices_(choices),
        input_(input),
        factors_(input != nullptr ? &problem.column_factors[run * problem.depth] : nullptr),
        result_(result),
        size_(std::min(problem.depth, static_cast<std::size_t>(problem.scheme.group_size()))),
        tried_(size_),
        halves_(size_) {}

  void run(std::size_t first_row, std::size_t rows, const Team& team) {
    const std::size_t depth = problem_.depth;
    std::vector<float> errors(rows * depth), feedback(rows * size_);
    for (std::size_t row = first_row; !result_.stored.multiples.empty() && row < first_row + rows; ++row) {
      float peak = 0;
      for (std::size_t column = 0; column < depth; ++column)
        peak = std::max(peak, std::abs(problem_.weights[row * depth + column]) / factor(column));
      result_.stored.scales[row] = std::clamp(peak / 127, kSmallestScale, kLargestScale);
    }
    for (std::size_t end = depth, first = 0; end > 0; end = first) {
      first = end - std::min(size_, depth - column_at(end - 1) / size_ * size_);
      if (input_ != nullptr && end < depth) {
        host_product({&errors[end], rows, depth - end, depth},
                     HostMatrix(&input_->upper[first * depth + end], end - first, depth - end, depth).transposed(),
                     feedback.data(), team);
      }
      for (std::size_t row = 0; row < rows; ++row)
        round_group(
            {first_row + row, first, end - first, &feedback[row * (end - first)], &errors[row * depth + first]});
    }
  }

 private:
  std::size_t column_at(std::size_t place) const { return input_ != nullptr ? input_->order[place] : place; }
  float factor(std::size_t column) const { return factors_ != nullptr ? factors_[column] : 1; }

  // The `count` places of a row from `first` on, to which the feedback and the errors belong.
  struct Group {
    std::size_t row, first, count;
    const float* feedback;
    float* errors;
    float unit = 1;                  // keeps the squares within f32
    std::optional<float> cost = {};  // of what has been written
  };

  void round_group(Group group) {
    const float* const weights = &problem_.weights[group.row * problem_.depth];
    const float compensation = problem_.compensates ? 1 : 0;
    float peak = 0, least = HUGE_VALF, most = -HUGE_VALF, mean = 0;
    for (std::size_t at = 0; at < group.count; ++at) {
      const std::size_t column = column_at(group.first + at);
      const float wanted = (weights[column] + compensation * group.feedback[at]) / factor(column);
      if (std::abs(wanted) > std::abs(peak)) peak = wanted;
      least = std::min(least, wanted), most = std::max(most, wanted);
      mean += wanted / static_cast<float>(group.count);
    }
    if (peak != 0) group.unit = 1 / std::max(std::abs(peak), kSmallestScale);
    const float row_scale = result_.stored.multiples.empty() ? 1 : result_.stored.scales[group.row];
    keep_best_of(choices_.around(peak, row_scale), group);
    if (!result_.stored.offsets.empty()) {
      const ScaleChoices::Lanes about_mean = choices_.around(std::max(most - mean, mean - least), row_scale);
      keep_best_of(choices_.moved_to(mean, false, about_mean), group);
      keep_best_of(choices_.moved_to(least / 2 + most / 2, true, choices_.around(most / 2 - least / 2, row_scale)),
                   group);
    }
    for (std::size_t at = 0; input_ != nullptr && at < group.count; ++at) {
      result_.bias[group.row] += static_cast<float>(input_->mean[column_at(group.first + at)]) * group.errors[at];
    }
  }

  // Writes the group as the best lane rounds it, unless what is there errs less.
  void keep_best_of(const ScaleChoices::Lanes& lanes, Group& group) {
    const std::size_t row = group.row, first = group.first, count = group.count;
    const float* const weights = &problem_.weights[row * problem_.depth];
    const float compensation = problem_.compensates ? 1 : 0, unit = group.unit;
    StoredCodes& stored = result_.stored;
    std::array<const std::int8_t*, kScalesTried> levels{};
    ScaleLanes costs{}, inverses{};
    for (std::size_t lane = 0; lane < kScalesTried; ++lane) {
      levels[lane] = choices_.table(lanes.multiples[lane]).value;
      inverses[lane] = 2 / lanes.steps[lane];
    }

    for (std::size_t at = count; at-- > 0;) {
      const std::size_t place = first + at, column = column_at(place);
      ScaleLanes fed, misses;
      fed.fill(group.feedback[at]);
      for (std::size_t later = at + 1; input_ != nullptr && later < count; ++later) {
        const float entry = input_->upper[place * problem_.depth + first + later];
        const ScaleLanes& earlier = tried_[later];
        for (std::size_t lane = 0; lane < kScalesTried; ++lane) fed[lane] += entry * earlier[lane];
      }
      const float weight = weights[column], growth = factor(column), shrinkage = 1 / growth;
      const float pivot = input_ != nullptr ? input_->pivots[place] : 1;
      std::array<int, kScalesTried> halves;
      for (std::size_t lane = 0; lane < kScalesTried; ++lane)
        halves[lane] = NearestLevel::half_of((weight + compensation * fed[lane]) * shrinkage * inverses[lane] -
                                             2 * lanes.offsets[lane]);
      for (std::size_t lane = 0; lane < kScalesTried; ++lane) misses[lane] = levels[lane][halves[lane]];
      for (std::size_t lane = 0; lane < kScalesTried; ++lane) {
        misses[lane] = weight - (misses[lane] + lanes.offsets[lane]) * lanes.steps[lane] * growth;
        const float residual = (misses[lane] + fed[lane]) * unit;
        costs[lane] += pivot * residual * residual;
      }
      tried_[at] = misses;
      halves_[at] = halves;
    }

    const auto best = static_cast<std::size_t>(std::min_element(costs.begin(), costs.end()) - costs.begin());
    if (group.cost && !(costs[best] < *group.cost)) return;
    group.cost = costs[best];
    const std::size_t number = row * static_cast<std::size_t>(stored.groups()) + column_at(first) / size_;
    if (stored.multiples.empty()) {
      stored.scales[number] = lanes.steps[best];
    } else {
      stored.multiples[number] = static_cast<std::int8_t>(lanes.multiples[best]);
    }
    if (!stored.offsets.empty()) stored.offsets[number] = static_cast<std::int8_t>(lanes.offsets[best]);
    for (std::size_t at = 0; at < count; ++at) {
      const std::size_t column = column_at(first + at);
      group.errors[at] = tried_[at][best];
      stored.codes[row * problem_.depth + column] = choices_.table(lanes.multiples[best]).code[halves_[at][best]];
    }
  }

  const GroupRoundingProblem& problem_;
  const ScaleChoices& choices_;
  const InputFactor* input_;
  const float* factors_;
  RoundedGroups& result_;
  std::size_t size_;
  std::vector<ScaleLanes> tried_;  // each place's error at each scale
  std::vector<std::array<int, kScalesTried>> halves_;
};

}  // namespace

RoundedGroups round_groups(const GroupRoundingProblem& problem) {
  RoundedGroups result{
      {problem.scheme, static_cast<std::int64_t>(problem.rows), static_cast<std::int64_t>(problem.depth)},
      std::vector<float>(problem.rows)};
  const ScaleChoices choices(problem.scheme);
  std::vector<InputFactor> inputs;
  for (const InputFactor& input : problem.inputs)
    inputs.push_back(input.in_groups(static_cast<std::size_t>(problem.scheme.group_size())));
  const std::size_t runs = std::max<std::size_t>(inputs.size(), 1), rows_per_run = problem.rows / runs;
  const std::size_t tasks_per_run = (rows_per_run + kGroupTaskRows - 1) / kGroupTaskRows;
  Team().run(static_cast<std::int64_t>(runs * tasks_per_run), [&](std::int64_t index, Scratch& scratch) {
    const std::size_t run = static_cast<std::size_t>(index) / tasks_per_run;
    const std::size_t within = static_cast<std::size_t>(index) % tasks_per_run * kGroupTaskRows;
    GroupRoundingTask(problem, choices, inputs.empty() ? nullptr : &inputs[run], run, result)
        .run(run * rows_per_run + within, std::min(kGroupTaskRows, rows_per_run - within), Team(scratch));
  });
  return result;
}

}  // namespace torshq::detail
