// Learning-rate schedules.
#pragma once
#include <cstdint>
#include <functional>

namespace torshq {

// The factor by which the learning rate is multiplied at each step. It keeps no state, so a resumed run needs only its
// step number.
class Schedule {
 public:
  // `step` counts from 0, and the run has `total_steps`.
  using Function = std::function<double(std::int64_t step, std::int64_t total_steps)>;

  Schedule() = default;  // constant
  explicit Schedule(Function factor);
  // Times `gamma` after every `period` steps.
  static Schedule step(std::int64_t period, double gamma = 0.1);
  // Half a cosine, from 1 down to `final_factor` at the end of the run.
  static Schedule cosine(double final_factor = 0);
  // Rises in a line to 1 over the first steps. `then` has the rest of the run.
  static Schedule warm_up(std::int64_t steps, const Schedule& then = {});
  // Rises from 1 / divisor to 1, then falls to 1 / (divisor * final_divisor), as PyTorch's OneCycleLR. Momentum stays.
  static Schedule one_cycle(double rising_fraction = 0.3, double divisor = 25, double final_divisor = 1e4);

  double operator()(std::int64_t step, std::int64_t total_steps) const;

 private:
  Function factor_;
};

}  // namespace torshq
