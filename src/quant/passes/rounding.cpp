// Weights are rounded from the last place to the first. With e = weight - rounded, the cost is the sum over k of
// D[k] * (e[k] + feedback[k])^2, where feedback[k] = sum over j > k of U[k][j] * e[j]. So the best choice at each place
// is to round weight + feedback. That is GPTQ, with one factorization and no inverse.
#include "quant/passes/rounding.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "quant/passes/host_product.hpp"

namespace torshq::detail {
namespace {

constexpr std::size_t kRoundingLanes = 16;   // rows that are rounded side by side
constexpr std::size_t kRoundingBlock = 64;   // places whose feedback from all later ones is one product
constexpr std::size_t kRoundingStrips = 16;  // groups of lanes in one task
constexpr float kLatentReach = 0.45F;        // from its code
constexpr float kLeastBinaryLatent = 0.02F;
using RowLanes = std::array<float, kRoundingLanes>;

// Half to even, for magnitudes under 2^22.
float nearest_whole(float value) { return (value + 0x1.8p23F) - 0x1.8p23F; }

// Products under the covariance, of a row's weights w and its error e.
struct ErrorTerms {
  double ww = 0, we = 0, ee = 0;

  ErrorTerms& operator+=(const ErrorTerms& other) { return *this = {ww + other.ww, we + other.we, ee + other.ee}; }
  // The least-squares factor for q = w - e.
  double gain() const {
    const double qq = ww - 2 * we + ee;
    return qq > 1e-6 * ww ? std::clamp(1 + (we - ee) / qq, 0.25, 4.0) : 1;
  }
  double cost(bool refit) const {
    const double extra = refit ? gain() - 1 : 0;
    return ee - 2 * extra * (we - ee) + extra * extra * (ww - 2 * we + ee);
  }
};

// Some rows of one run, each rounded at every multiplier. A strip is 16 rows at one multiplier. The refit needs U w as
// well, which comes from a first strip whose rounded values are all 0.
class RoundingTask {
 public:
  static std::size_t rows_for(const RoundingProblem& problem, std::size_t multipliers) {
    return kRoundingLanes * std::max<std::size_t>(1, kRoundingStrips / (multipliers + (problem.refit ? 1 : 0)));
  }

  RoundingTask(const RoundingProblem& problem, Span<float> multipliers, std::size_t run, std::size_t first_row,
               std::size_t rows)
      : problem_(problem),
        input_(problem.inputs[run]),
        factors_(&problem.column_factors[run * problem.depth]),
        multipliers_(multipliers),
        first_row_(first_row),
        rows_(rows),
        extra_(problem.refit ? 1 : 0),
        strips_((rows + kRoundingLanes - 1) / kRoundingLanes * (multipliers.size() + extra_)),
        place_of_(problem.depth),
        errors_(problem.depth * strips_ * kRoundingLanes),
        latent_(problem.depth * strips_),
        terms_(strips_ * kRoundingLanes) {
    for (std::size_t place = 0; place < problem.depth; ++place) place_of_[input_.order[place]] = place;
  }

  void run(const Team& team) {
    const std::size_t depth = problem_.depth;
    const std::size_t width = strips_ * kRoundingLanes;
    feedback_.assign(std::min(kRoundingBlock, depth) * width, 0);
    for (std::size_t end = depth, first = 0; end > 0; end = first) {
      first = end - std::min(kRoundingBlock, end);
      if (end < depth) {
        host_product({&input_.upper[first * depth + end], end - first, depth - end, depth},
                     {&errors_[end * width], depth - end, width, width}, feedback_.data(), team);
      }
      for (std::size_t strip = 0; strip < strips_; ++strip) round_block(strip, first, end);
    }
  }

  ErrorTerms terms(std::size_t row, std::size_t multiplier) const {
    ErrorTerms found = terms_[strip_of(row, multiplier) * kRoundingLanes + row % kRoundingLanes];
    if (problem_.refit) found.ww = terms_[(strip_of(row, 0) - 1) * kRoundingLanes + row % kRoundingLanes].ee;
    return found;
  }

  void write_row(std::size_t row, std::size_t multiplier, double gain, RoundedWeights& result) const {
    const std::size_t depth = problem_.depth;
    const std::size_t at = first_row_ + row;
    const double growth = multipliers_[multiplier] * gain;
    const RowLanes* const latent = &latent_[strip_of(row, multiplier) * depth];
    double bias = 0;
    for (std::size_t first = 0, group = 0; first < depth; first += problem_.group_size, ++group) {
      const std::size_t slot = grid_slot(at, group);
      const auto scale = static_cast<float>(std::clamp(problem_.scales[slot] * growth, 0x1p-126, 0x1p126));
      if (problem_.scales.size() > 1 || at == 0) result.scales[slot] = scale;
      for (std::size_t column = first; column < std::min(depth, first + problem_.group_size); ++column) {
        const float units = latent[place_of_[column]][row % kRoundingLanes];
        const double value = static_cast<double>(code_of(units)) * scale * factors_[column];
        const double miss = problem_.weights[at * depth + column] - value;
        bias += input_.mean[column] * miss;
        if (problem_.wants_misses) result.misses[at * depth + column] = static_cast<float>(miss);
        result.latent[at * depth + column] = units * scale;
      }
    }
    result.bias[at] = static_cast<float>(bias);
  }

 private:
  std::size_t strip_of(std::size_t row, std::size_t multiplier) const {
    return row / kRoundingLanes * (multipliers_.size() + extra_) + extra_ + multiplier;
  }
  std::size_t grid_slot(std::size_t row, std::size_t group) const {
    return problem_.scales.size() == 1 ? 0 : row * (problem_.scales.size() / problem_.rows) + group;
  }
  float code_of(float units) const { return !problem_.binary ? nearest_whole(units) : units < 0 ? -1.0F : 1.0F; }

  // The place of the weight that this one is paired with, if that has been rounded already; otherwise 0.
  std::size_t rounded_partner(std::size_t place) const {
    const std::size_t column = input_.order[place];
    const std::size_t within = (column % problem_.group_size) ^ 1U;
    const std::size_t partner = column - column % problem_.group_size + within;
    if (!problem_.pair_safe || within >= problem_.group_size || partner >= problem_.depth) return 0;
    return place_of_[partner] > place ? place_of_[partner] : 0;
  }

  // Gives the errors at one place.
  RowLanes round_place(std::size_t strip, std::size_t place, const RowLanes& feedback) {
    const std::size_t sets = multipliers_.size() + extra_;
    const std::size_t first = strip / sets * kRoundingLanes;
    const std::size_t lanes = std::min(kRoundingLanes, rows_ - first);
    const std::size_t column = input_.order[place];
    RowLanes errors{};
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      errors[lane] = problem_.weights[(first_row_ + first + lane) * problem_.depth + column];
    }
    if (strip % sets < extra_) return errors;

    const float growth = multipliers_[strip % sets - extra_] * factors_[column];
    const std::size_t partner = rounded_partner(place);
    const std::size_t first_slot = grid_slot(first_row_ + first, column / problem_.group_size);
    const std::size_t slot_step = grid_slot(1, 0);
    RowLanes* const latent = &latent_[strip * problem_.depth];
    for (std::size_t lane = 0; lane < lanes; ++lane) {
      const std::size_t slot = first_slot + lane * slot_step;
      const float step = std::max(problem_.scales[slot] * growth, std::numeric_limits<float>::min());
      const float wanted = (errors[lane] + problem_.compensation * feedback[lane]) / step;
      float lo = problem_.lo - problem_.zeros[slot];
      float hi = problem_.hi - problem_.zeros[slot];
      if (partner != 0) {  // codes that sum to at most 127 leave room for both latent values
        lo = std::max(lo, problem_.lo - nearest_whole(latent[partner][lane]));
        hi = std::min(hi, problem_.hi - nearest_whole(latent[partner][lane]));
      }
      const float code = code_of(std::min(std::max(wanted, lo), hi));
      latent[place][lane] = problem_.binary ? code * std::min(std::max(wanted * code, kLeastBinaryLatent), 1.0F)
                                            : std::min(std::max(wanted, code - kLatentReach), code + kLatentReach);
      errors[lane] -= code * step;
    }
    return errors;
  }

  void round_block(std::size_t strip, std::size_t first, std::size_t end) {
    const bool is_extra = strip % (multipliers_.size() + extra_) < extra_;
    std::array<RowLanes, kRoundingBlock> errors;
    for (std::size_t place = end; place-- > first;) {
      RowLanes feedback;
      std::copy_n(&feedback_[((place - first) * strips_ + strip) * kRoundingLanes], kRoundingLanes, feedback.begin());
      const float* const upper = &input_.upper[place * problem_.depth];
      for (std::size_t later = place + 1; later < end; ++later) {
        const float entry = upper[later];
        const RowLanes error = errors[later - first];
        for (std::size_t lane = 0; lane < kRoundingLanes; ++lane) feedback[lane] += entry * error[lane];
      }
      const RowLanes error = errors[place - first] = round_place(strip, place, feedback);
      std::copy(error.begin(), error.end(), &errors_[(place * strips_ + strip) * kRoundingLanes]);

      RowLanes& whitened = whitened_weights_[place - first];
      const double pivot = input_.pivots[place];
      for (std::size_t lane = 0; lane < kRoundingLanes; ++lane) {
        const float residual = error[lane] + feedback[lane];
        if (is_extra) whitened[lane] = residual;
        ErrorTerms& terms = terms_[strip * kRoundingLanes + lane];
        terms.ee += pivot * residual * residual;
        terms.we += pivot * residual * whitened[lane];
      }
    }
  }

  const RoundingProblem& problem_;
  const InputFactor& input_;
  const float* factors_;
  Span<float> multipliers_;
  std::size_t first_row_, rows_, extra_, strips_;
  std::vector<std::size_t> place_of_;
  std::vector<float> errors_, feedback_;  // [places, strips, lanes]
  std::vector<RowLanes> latent_;          // [strips, places], in steps from the zero point
  std::vector<ErrorTerms> terms_;         // [strips, lanes]
  std::array<RowLanes, kRoundingBlock> whitened_weights_{};
};

// Calls `done` for each row, with its number in the task and in the matrix.
void round_all_rows(const RoundingProblem& problem, Span<float> multipliers,
                    FunctionRef<void(const RoundingTask&, std::size_t, std::size_t)> done) {
  const std::size_t rows_per_run = problem.rows / problem.inputs.size();
  const std::size_t rows_per_task = RoundingTask::rows_for(problem, multipliers.size());
  const std::size_t tasks_per_run = (rows_per_run + rows_per_task - 1) / rows_per_task;
  Team().run(static_cast<std::int64_t>(problem.inputs.size() * tasks_per_run),
             [&](std::int64_t index, Scratch& scratch) {
               const std::size_t run = static_cast<std::size_t>(index) / tasks_per_run;
               const std::size_t within = static_cast<std::size_t>(index) % tasks_per_run * rows_per_task;
               const std::size_t first = run * rows_per_run + within;
               const std::size_t rows = std::min(rows_per_task, rows_per_run - within);
               RoundingTask task(problem, multipliers, run, first, rows);
               task.run(Team(scratch));
               for (std::size_t row = 0; row < rows; ++row) done(task, row, first + row);
             });
}

std::size_t cheapest_multiplier(const RoundingProblem& problem, FunctionRef<ErrorTerms(std::size_t)> terms_at) {
  std::size_t best = 0;
  for (std::size_t other = 1; other < problem.multipliers.size(); ++other) {
    if (terms_at(other).cost(problem.refit) < terms_at(best).cost(problem.refit)) best = other;
  }
  return best;
}

// A first pass finds the multiplier and the gain that all rows must share.
void round_with_one_scale(const RoundingProblem& problem, RoundedWeights& result) {
  const std::size_t count = problem.multipliers.size();
  std::vector<ErrorTerms> by_row(problem.rows * count);
  round_all_rows(problem, problem.multipliers, [&](const RoundingTask& task, std::size_t row, std::size_t at) {
    for (std::size_t multiplier = 0; multiplier < count; ++multiplier)
      by_row[at * count + multiplier] = task.terms(row, multiplier);
  });
  std::vector<ErrorTerms> totals(count);
  for (std::size_t index = 0; index < by_row.size(); ++index) totals[index % count] += by_row[index];
  const std::size_t best = cheapest_multiplier(problem, [&](std::size_t multiplier) { return totals[multiplier]; });
  const double gain = problem.refit ? totals[best].gain() : 1;
  round_all_rows(problem, {&problem.multipliers[best], 1},
                 [&](const RoundingTask& task, std::size_t row, std::size_t) { task.write_row(row, 0, gain, result); });
}

}  // namespace

RoundedWeights round_weights(const RoundingProblem& problem) {
  RoundedWeights result{std::vector<float>(problem.weights.size()), std::vector<float>(problem.scales.size()),
                        std::vector<float>(problem.rows),
                        std::vector<float>(problem.wants_misses ? problem.weights.size() : 0)};
  if (problem.scales.size() == 1) {
    round_with_one_scale(problem, result);
    return result;
  }
  round_all_rows(problem, problem.multipliers, [&](const RoundingTask& task, std::size_t row, std::size_t) {
    const std::size_t best = cheapest_multiplier(problem, [&](std::size_t other) { return task.terms(row, other); });
    task.write_row(row, best, problem.refit ? task.terms(row, best).gain() : 1, result);
  });
  return result;
}

}  // namespace torshq::detail
