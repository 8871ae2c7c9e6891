#include "search/search.hpp"

#include <cmath>

#include "quant/qat/distillation.hpp"
#include "search/progress.hpp"
#include "search/recipe_search.hpp"
#include "search/scoring.hpp"

namespace torshq {
namespace detail {
namespace {

void check_fine_tuning(const FineTuning& tuning) {
  require_batches("fine-tuning", tuning.data);
  if (tuning.epochs < 1) fail("fine-tuning: it takes one epoch or more, not ", tuning.epochs);
  if (!(tuning.learning_rate > 0) || std::isinf(tuning.learning_rate)) {
    fail("fine-tuning: the learning rate must be positive and finite, but is ", tuning.learning_rate);
  }
}

void fine_tune(QuantizedModel& quantized, const std::shared_ptr<Module>& teacher, const Metric& metric,
               const QuantizeOptions& options) {
  const FineTuning& tuning = *options.fine_tuning;
  DistillationOptions distillation;
  if (!rule_of(metric).of_classes()) distillation.match = DistillationOptions::Match::values;
  ProgressReporter progress(options.progress, options.on_progress);
  FitOptions fitting;
  fitting.epochs = tuning.epochs;
  fitting.schedule = Schedule::cosine();
  fitting.on_step = [&](const StepReport& step) {
    progress.report("fine-tuning", static_cast<std::size_t>(step.step), static_cast<std::size_t>(step.total_steps));
  };
  Adam optimizer(quantized.parameters(), tuning.learning_rate);
  fit(quantized, tuning.data, tuning.loss ? *tuning.loss : distillation_loss(teacher, distillation), optimizer,
      fitting);
  quantized.eval();
}

}  // namespace
}  // namespace detail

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
  SearchReport& report = result.report;
  if (options.fine_tuning) {
    detail::fine_tune(*result.model, model, metric, options);
    report.calibrated = report.chosen;
    const auto tuned = [&](const Tensors& inputs) { return result.model->call(inputs); };
    const detail::Measurement measured = detail::measure_against(*model, tuned, data, metric);
    report.fine_tuned = detail::operating_point(result.model->weight_bytes(), measured.comparison);
    report.fine_tuned->milliseconds = report.chosen.milliseconds;
    if (detail::keeps_fine_tuning(report)) {
      report.chosen = *report.fine_tuned;
    } else {
      result.model = std::make_shared<QuantizedModel>(model, report.recipe);
      result.model->calibrate(options.calibration.value_or(data));
      result.model->eval();
    }
  }
  model.reset();  // so that convert() can drop float weights that nobody else owns
  if (options.convert) result.model->convert();
  return result;
}

}  // namespace torshq
