// Options that have grown since the first release still bind to the names that it had.
#include <doctest/doctest.h>

#include "search/search.hpp"

namespace torshq::testing {
namespace {

TEST_CASE("a structured binding takes the released members of FitOptions, SearchOptions and SensitivityOptions") {
  FitOptions fitting;
  auto& [epochs, seed, schedule, norm, value, validation, bar, label, on_step, on_epoch, stop, path, steps, resume] =
      fitting;
  epochs = 3, value = 2, resume = "last";
  CHECK((fitting.epochs == 3 && fitting.max_grad_value == 2.0F && fitting.resume_from == "last"));

  SearchOptions searching;
  searching.confidence = 0.75;
  const auto [candidates, recipe, calibration, confidence, inputs, progress, on_progress] = searching;
  CHECK((confidence == 0.75 && recipe == searching.recipe && !on_progress));

  auto [tried, max_drop, apart, base, data, shows, on_trial] = SensitivityOptions{{}, 0.25, true};
  CHECK((max_drop == 0.25 && apart && !shows));
}

}  // namespace
}  // namespace torshq::testing
