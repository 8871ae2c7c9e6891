// The last step of quantize_model(), with or without a budget.
#pragma once
#include <memory>

#include "search/progress.hpp"
#include "search/search.hpp"

namespace torshq::detail {

void check_fine_tuning(const FineTuning& tuning);
// Trains the result's model and scores it. If that made it worse, it is calibrated afresh, and this is false.
bool fine_tune(QuantizeResult& result, const std::shared_ptr<Module>& original, const FineTuning& tuning,
               const Dataset& calibration, const Metric& metric, FunctionRef<Comparison()> score,
               ProgressReporter& progress);

std::shared_ptr<QuantizedModel> calibrated_model(const std::shared_ptr<Module>& original, const Recipe& recipe,
                                                 const Dataset& calibration, ProgressReporter& progress);

}  // namespace torshq::detail
