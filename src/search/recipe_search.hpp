// The search for a recipe: trials, a knapsack over them, and measurements of the recipes that it proposes.
#pragma once
#include <cstddef>
#include <memory>

#include "search/search.hpp"

namespace torshq::detail {

// These throw if the budget cannot be met.
Recipe find_recipe(const std::shared_ptr<Module>& model, const Dataset& data, const Metric& metric,
                   const Budget& budget, const SearchOptions& options);
// The model, calibrated and not converted, and its report.
QuantizeResult find_model(const std::shared_ptr<Module>& model, const Dataset& data, const Metric& metric,
                          const Budget& budget, const QuantizeOptions& options);

bool keeps_fine_tuning(const SearchReport& report);
OperatingPoint operating_point(std::size_t bytes, const Comparison& comparison);

}  // namespace torshq::detail
