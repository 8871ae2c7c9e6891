#include "search/search.hpp"

#include <cmath>

#include "search/fine_tuning.hpp"
#include "search/recipe_search.hpp"
#include "search/scoring.hpp"

namespace torshq {

Budget& Budget::max_drop(double drop) {
  if (!(drop >= 0) || std::isinf(drop)) detail::fail("Budget: max_drop must be finite and 0 or more, but is ", drop);
  drop_ = drop;
  return *this;
}

Budget& Budget::max_bytes(std::size_t bytes) {
  bytes_ = bytes;
  return *this;
}

Budget& Budget::max_milliseconds(double milliseconds) {
  if (!(milliseconds >= 0) || std::isinf(milliseconds)) {
    detail::fail("Budget: max_milliseconds must be finite and 0 or more, but is ", milliseconds);
  }
  milliseconds_ = milliseconds;
  return *this;
}

Budget& Budget::max_workspace_bytes(std::size_t bytes) {
  workspace_bytes_ = bytes;
  return *this;
}

Recipe search_recipe(Module& model, const Dataset& data, const Metric& metric, const Budget& budget,
                     const SearchOptions& options) {
  const std::shared_ptr<Module> borrowed(&model, [](Module*) {});
  return detail::find_recipe(borrowed, data, metric, budget, options);
}

QuantizeResult quantize_model(std::shared_ptr<Module> model, const Dataset& data, const Metric& metric,
                              const Budget& budget, const QuantizeOptions& options) {
  if (model == nullptr) detail::fail("quantize_model: the model is null");
  if (options.fine_tuning) detail::check_fine_tuning(*options.fine_tuning);
  QuantizeResult result = detail::find_model(model, data, metric, budget, options);
  if (options.fine_tuning) {
    detail::ProgressReporter progress(options.progress, options.on_progress);
    const auto tuned = [&](const Tensors& inputs) { return result.model->call(inputs); };
    const auto score = [&] { return detail::measure_against(*model, tuned, data, metric).comparison; };
    detail::fine_tune(result, model, *options.fine_tuning, options.calibration.value_or(data), metric, score, progress);
  }
  model.reset();  // so that convert() can drop float weights that nobody else owns
  if (options.convert) result.model->convert();
  return result;
}

}  // namespace torshq
