#include "search/fine_tuning.hpp"

#include <cmath>

#include "quant/qat/distillation.hpp"
#include "search/recipe_search.hpp"
#include "search/scoring.hpp"

namespace torshq::detail {

void check_fine_tuning(const FineTuning& tuning) {
  require_batches("fine-tuning", tuning.data);
  if (tuning.epochs < 1) fail("fine-tuning: it takes one epoch or more, not ", tuning.epochs);
  if (!(tuning.learning_rate > 0) || std::isinf(tuning.learning_rate)) {
    fail("fine-tuning: the learning rate must be positive and finite, but is ", tuning.learning_rate);
  }
}

bool fine_tune(QuantizeResult& result, const std::shared_ptr<Module>& original, const FineTuning& tuning,
               const Dataset& calibration, const Metric& metric, FunctionRef<Comparison()> score,
               ProgressReporter& progress) {
  QuantizedModel& quantized = *result.model;
  DistillationOptions distillation;
  if (!rule_of(metric).of_classes()) distillation.match = DistillationOptions::Match::values;
  FitOptions fitting;
  fitting.epochs = tuning.epochs;
  fitting.schedule = Schedule::cosine();
  fitting.on_step = [&](const StepReport& step) {
    progress.report("fine-tuning", static_cast<std::size_t>(step.step), static_cast<std::size_t>(step.total_steps));
  };
  if (tuning.update_batch_norm) quantized.freeze_batch_norm(false);
  Adam optimizer(quantized.parameters(), tuning.learning_rate);
  fit(quantized, tuning.data, tuning.loss ? *tuning.loss : distillation_loss(original, distillation), optimizer,
      fitting);
  quantized.eval();

  SearchReport& report = result.report;
  report.calibrated = report.chosen;
  report.fine_tuned = operating_point(quantized.weight_bytes(), score());
  report.fine_tuned->milliseconds = report.chosen.milliseconds;
  if (keeps_fine_tuning(report)) {
    report.chosen = *report.fine_tuned;
    return true;
  }
  result.model = calibrated_model(original, report.recipe, calibration, progress);
  return false;
}

std::shared_ptr<QuantizedModel> calibrated_model(const std::shared_ptr<Module>& original, const Recipe& recipe,
                                                 const Dataset& calibration, ProgressReporter& progress) {
  auto quantized = std::make_shared<QuantizedModel>(original, recipe);
  quantized->calibrate(progress.reading("calibrating", calibration));
  progress.report("calibrating", calibration.size(), calibration.size());
  quantized->eval();
  return quantized;
}

}  // namespace torshq::detail
