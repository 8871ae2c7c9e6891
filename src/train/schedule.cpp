#include "train/schedule.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "base/error.hpp"

namespace torshq {
namespace detail {
namespace {

// From `from` to `to` along half a cosine, as `done` goes from 0 to `length`.
double along_half_cosine(double from, double to, double done, double length) {
  constexpr double kPi = 3.14159265358979323846;
  return done >= length ? to : to + (from - to) * (1 + std::cos(kPi * done / length)) / 2;
}

}  // namespace
}  // namespace detail

Schedule::Schedule(Function factor) : factor_(std::move(factor)) {}

Schedule Schedule::step(std::int64_t period, double gamma) {
  if (period < 1) detail::fail("Schedule::step: the period must be at least 1, not ", period);
  if (!(gamma >= 0)) detail::fail("Schedule::step: gamma must be at least 0, not ", gamma);
  return Schedule([=](std::int64_t done, std::int64_t /*total*/) {
    const std::int64_t periods = done / period;
    return std::pow(gamma, static_cast<double>(periods));
  });
}

Schedule Schedule::cosine(double final_factor) {
  if (!(final_factor >= 0)) detail::fail("Schedule::cosine: the final factor must be at least 0, not ", final_factor);
  return Schedule([=](std::int64_t done, std::int64_t total) {
    return detail::along_half_cosine(1, final_factor, static_cast<double>(done), static_cast<double>(total));
  });
}

Schedule Schedule::warm_up(std::int64_t steps, const Schedule& then) {
  if (steps < 0) detail::fail("Schedule::warm_up: the number of steps is ", steps);
  return Schedule([=](std::int64_t done, std::int64_t total) {
    return done < steps ? static_cast<double>(done + 1) / static_cast<double>(steps)
                        : then(done - steps, total - steps);
  });
}

Schedule Schedule::one_cycle(double rising_fraction, double divisor, double final_divisor) {
  if (!(rising_fraction >= 0 && rising_fraction <= 1)) {
    detail::fail("Schedule::one_cycle: the rising fraction ", rising_fraction, " is not in [0, 1]");
  }
  if (!(divisor > 0 && final_divisor > 0)) {
    detail::fail("Schedule::one_cycle: the divisors must be above 0, not ", divisor, " and ", final_divisor);
  }
  return Schedule([=](std::int64_t done, std::int64_t total) {
    const auto position = static_cast<double>(done);
    const double peak = std::max(0.0, rising_fraction * static_cast<double>(total) - 1);
    if (position <= peak) return detail::along_half_cosine(1 / divisor, 1, position, peak);
    return detail::along_half_cosine(1, 1 / (divisor * final_divisor), position - peak,
                                     static_cast<double>(total) - 1 - peak);
  });
}

double Schedule::operator()(std::int64_t step, std::int64_t total_steps) const {
  if (step < 0) detail::fail("Schedule: the step is ", step);
  const double factor = factor_ ? factor_(step, total_steps) : 1;
  if (!(factor >= 0) || std::isinf(factor)) detail::fail("Schedule: the factor at step ", step, " is ", factor);
  return factor;
}

}  // namespace torshq
