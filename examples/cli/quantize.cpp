// The quantize command.
#include <algorithm>
#include <cmath>
#include <filesystem>

#include "commands.hpp"
#include "interrupts.hpp"
#include "job.hpp"

namespace cli {
namespace {

using namespace torshq;
namespace fs = std::filesystem;

// The same batches, which report as they are read. A stage may go through them more than once.
Dataset reporting(const Dataset& data, const char* stage, ProgressLog& progress) {
  return data.with_progress([stage, &progress](std::size_t index, std::size_t batches) {
    progress.report(stage, static_cast<std::int64_t>(index), static_cast<std::int64_t>(batches));
  });
}

std::optional<Budget> budget_from(const Arguments& arguments) {
  Budget budget;
  if (const auto drop = arguments.share("--max-drop")) budget.max_drop(*drop);
  if (const auto bytes = arguments.bytes("--max-bytes")) budget.max_bytes(*bytes);
  if (const auto time = arguments.positive("--max-ms")) budget.max_milliseconds(*time);
  return budget.max_drop() || budget.max_bytes() || budget.max_milliseconds() ? std::optional(budget) : std::nullopt;
}

// Its data is left for the job to fill in.
std::optional<FineTuning> fine_tuning_from(const Arguments& arguments) {
  for (const std::string option : {"--epochs", "--learning-rate"}) {
    if (arguments.has(option) && !arguments.has("--finetune")) throw Misuse(option + " needs --finetune");
  }
  if (!arguments.has("--finetune")) return std::nullopt;
  FineTuning tuning{std::vector<Batch>()};
  tuning.epochs = arguments.count("--epochs").value_or(tuning.epochs);
  tuning.learning_rate = static_cast<float>(arguments.positive("--learning-rate").value_or(tuning.learning_rate));
  return tuning;
}

OperatingPoint measured_point(const Job& job, Module& model, std::size_t bytes, SearchReport& report,
                              ProgressLog& progress) {
  const Comparison change = compare(*job.model, model, reporting(job.data, "measuring", progress), job.metric);
  report.original.score = change.baseline;
  for (const std::string& doubt : change.doubts) {
    if (std::count(report.doubts.begin(), report.doubts.end(), doubt) == 0) report.doubts.push_back(doubt);
  }
  return {bytes, change.drop, change.score, change.interval, {}, change.outputs};
}

std::shared_ptr<QuantizedModel> calibrated_model(const Job& job, const Recipe& recipe, ProgressLog& progress) {
  auto quantized = std::make_shared<QuantizedModel>(job.model, recipe);
  quantized->calibrate(reporting(job.calibration_data(), "calibrating", progress));
  quantized->eval();
  return quantized;
}

// Towards the float model's outputs, so that it needs no labels.
void fine_tune(const Job& job, QuantizedModel& quantized, const FineTuning& tuning, ProgressLog& progress) {
  const std::string& metric = job.metric.name();
  DistillationOptions distillation;
  if (metric == "mse" || metric == "mae" || metric == "divergence" || metric == "cosine_similarity")
    distillation.match = DistillationOptions::Match::values;
  FitOptions options;
  options.epochs = tuning.epochs;
  options.schedule = Schedule::cosine();
  options.on_step = [&](const StepReport& step) { progress.report("fine-tuning", step.step, step.total_steps); };
  Adam optimizer(quantized.parameters(), tuning.learning_rate);
  fit(quantized, tuning.data, distillation_loss(job.model, distillation), optimizer, options);
}

QuantizeResult apply_recipe(const Job& job, const std::optional<FineTuning>& tuning, ProgressLog& progress) {
  QuantizeResult result;
  SearchReport& report = result.report;
  report.recipe = job.recipe.value_or(Recipe());
  result.model = calibrated_model(job, report.recipe, progress);
  report.original.bytes = QuantizedModel(job.model, Recipe{Precision::float32()}).weight_bytes();
  report.chosen = measured_point(job, *result.model, result.model->weight_bytes(), report, progress);
  if (!std::isfinite(report.chosen.drop)) {
    throw Error("the " + job.metric.name() +
                " is NaN or infinite, so the model cannot be judged; see whether the float model's outputs are finite");
  }
  if (!tuning) return result;
  report.calibrated = report.chosen;
  fine_tune(job, *result.model, *tuning, progress);
  report.fine_tuned = measured_point(job, *result.model, result.model->weight_bytes(), report, progress);
  if (report.fine_tuned->drop <= report.calibrated->drop) {
    report.chosen = *report.fine_tuned;
  } else {
    result.model = calibrated_model(job, report.recipe, progress);
  }
  return result;
}

// With what a search would have found out on its way.
void complete_report(const Job& job, Format format, QuantizeResult& result, ProgressLog& progress) {
  SearchReport& report = result.report;
  report.sensitivity =
      SensitivityAnalyzer(job.data, job.metric, sensitivity_options(job, format, progress)).analyze(*job.model);
  const Batch first = job.data[0];
  report.latency_batch = first.samples();
  report.original.milliseconds = measure_latency(*job.model, first.inputs);
  report.chosen.milliseconds = measure_latency(*result.model, first.inputs);
}

// The search counts weights, and --max-bytes the whole file. The rest is measured with each candidate in every layer.
std::size_t bytes_beside_weights(const Job& job, const std::vector<Precision>& candidates, const std::string& path,
                                 Format format) {
  std::size_t most = 0;
  for (const Precision& precision : candidates) {
    QuantizedModel quantized(job.model, Recipe{precision});
    quantized.calibrate(job.data.take(1));
    const std::size_t size = size_on_disk(path, format, quantized);
    most = std::max(most, size - std::min(size, quantized.weight_bytes()));
  }
  return most;
}

QuantizeResult search(const Job& job, const Budget& budget, const std::optional<FineTuning>& tuning,
                      const std::string& path, Format format, ProgressLog& progress) {
  QuantizeOptions options;
  options.recipe = job.recipe.value_or(options.recipe);
  options.candidates = precisions_for(format, options.recipe.others);
  options.calibration = job.calibration;
  options.on_progress = reporter_to(progress);
  options.fine_tuning = tuning;
  options.convert = false;
  if (!budget.max_bytes()) return quantize_model(job.model, job.data, job.metric, budget, options);

  const std::size_t limit = *budget.max_bytes();
  progress.report("sizing the graph");
  std::size_t rest = bytes_beside_weights(job, options.candidates, path, format);
  for (;;) {
    if (rest >= limit) {
      throw Error("no recipe meets the budget: --max-bytes allows " + byte_size(limit) + ", and the file takes " +
                  byte_size(rest) + " without its weights");
    }
    QuantizeResult result;
    try {
      result = quantize_model(job.model, job.data, job.metric, Budget(budget).max_bytes(limit - rest), options);
    } catch (const Error& error) {
      throw Error(error.what() + (" (those bytes are the weights'; the rest of the file takes " + std::to_string(rest) +
                                  " of --max-bytes)"));
    }
    const std::size_t size = size_on_disk(path, format, *result.model);
    if (size <= limit) return result;
    rest = size - result.model->weight_bytes() + (size - limit);  // repairs add nodes; leave room to spare
  }
}

// What is reported is the file's score. ONNX cannot say all that the kernels do, so there it may differ a little.
void score_file(const Job& job, const std::string& path, SearchReport& report, ProgressLog& progress) {
  const OperatingPoint before = report.chosen;
  report.chosen = measured_point(job, *read_model(path, job.model->device()), before.bytes, report, progress);
  report.chosen.milliseconds = before.milliseconds;
  const std::optional<double> allowed = report.budget.max_drop();
  if (allowed && !(report.chosen.drop <= *allowed)) {
    print_warning(path + " has a drop of " + figure(report.chosen.drop) + ", which is over --max-drop; the model had " +
                  figure(before.drop) + " before it was written");
  }
}

void print_outcome(const Arguments& arguments, const Job& job, const QuantizeResult& result) {
  const std::string path = *arguments.text("--output");
  const SearchReport& report = result.report;
  const OperatingPoint& point = report.chosen;
  const std::uintmax_t size = fs::file_size(path);
  const double baseline = report.original.score.value_or(NAN);
  const double score = point.score.value_or(NAN);
  Table rows = {{"wrote", path + ", " + byte_size(size)},
                {job.metric.name(), figure(score) + " on " + std::to_string(job.samples) + " samples"}};
  if (job.metric.name() == "divergence") rows.push_back({"SNR", figure(-10 * std::log10(score)) + " dB"});
  if (!job.metric.needs_float_model()) {
    rows.push_back({"in float", figure(baseline)});
    rows.push_back({"drop", figure(point.drop) + (point.interval ? " (95% interval: " + figure(point.interval->lo) +
                                                                       " to " + figure(point.interval->hi) + ")"
                                                                 : "")});
  }
  for (const OutputScore& output : point.outputs) {
    if (point.outputs.size() > 1) rows.push_back({"  " + output.output, output.metric + ' ' + figure(output.score)});
  }
  if (point.milliseconds) rows.push_back({"latency", figure(*point.milliseconds) + " ms"});
  if (report.calibrated && report.fine_tuned) {
    rows.push_back({"fine-tuning", "took the drop from " + figure(report.calibrated->drop) + " to " +
                                       figure(report.fine_tuned->drop) +
                                       (report.fine_tuned->drop > report.calibrated->drop ? ", and was undone" : "")});
  }
  std::vector<Json> layers;
  for (const QuantizedLayerInfo& layer : result.model->layers()) {
    layers.push_back(Json::object({{"name", Json::string(layer.name)},
                                   {"precision", Json::string(layer.precision.name())},
                                   {"bytes", Json::integer(layer.bytes)}}));
  }
  print_result(
      arguments, result.model->summary() + '\n' + aligned(rows),
      Json::object(
          {{"path", Json::string(path)},
           {"file_bytes", Json::integer(size)},
           {"weight_bytes", Json::integer(point.bytes)},
           {"float_weight_bytes", Json::integer(report.original.bytes)},
           {"metric", Json::string(job.metric.name())},
           {"samples", Json::integer(job.samples)},
           {"float_score", Json::real(baseline)},
           {"score", Json::real(score)},
           {"drop", Json::real(point.drop)},
           {"drop_interval",
            point.interval ? Json::array({Json::real(point.interval->lo), Json::real(point.interval->hi)}) : Json()},
           {"outputs", outputs_json(point.outputs)},
           {"doubts", doubts_json(report.doubts)},
           {"latency_ms", Json::real(point.milliseconds.value_or(NAN))},
           {"layers", Json::array(layers)}}));
}

void quantize(const Arguments& arguments) {
  const std::optional<Budget> budget = budget_from(arguments);
  std::optional<FineTuning> tuning = fine_tuning_from(arguments);
  const std::string path = *arguments.text("--output");
  const std::optional<Format> format = format_named_by(path);
  if (!format) arguments.refuse("--output", "a name that ends in .safetensors or .onnx");
  ProgressLog progress(arguments);
  const Job job = open_job(arguments, progress);
  if (tuning) tuning->data = job.calibration_data();
  if (budget && budget->max_drop() >= 0.1 && job.metric.name() == "accuracy") {
    print_warning("--max-drop " + *arguments.text("--max-drop") + " allows " + figure(*budget->max_drop() * 100) +
                  " points of accuracy; half a point is 0.005, or 0.5%");
  }
  QuantizeResult result =
      budget ? search(job, *budget, tuning, path, *format, progress) : apply_recipe(job, tuning, progress);
  if (!budget && arguments.has("--report")) complete_report(job, *format, result, progress);
  progress.report("writing " + path);
  write_model(path, *format, *result.model);
  score_file(job, path, result.report, progress);
  if (const auto file = arguments.text("--save-recipe")) write_uninterrupted([&] { result.report.recipe.save(*file); });
  if (const auto file = arguments.text("--report")) write_uninterrupted([&] { result.report.save(*file); });
  print_outcome(arguments, job, result);
}

}  // namespace

Command quantize_command() {
  return {"quantize",
          {"MODEL"},
          "Write a quantized model",
          "With no budget every layer is int8, or as --recipe says. With one, each layer gets its own precision:\n"
          "the smallest model within --max-drop, or else the most accurate within the other limits.\n\n"
          "OUT.safetensors holds the whole model, for load_model() and these commands, with weights of 1 to 8 bits.\n"
          "OUT.onnx is for other runtimes, and there the search keeps to 4 bits, 8 bits and float.\n"
          "The score is measured on the file that was written.",
          with_data_options({{"--output", "OUT", "the .safetensors or .onnx file to write", true, "-o"},
                             {"--max-drop", "DROP", "budget: the most that the metric may lose, as 0.005 or 0.5%"},
                             {"--max-bytes", "SIZE", "budget: the file's size, as 250000, 250KB or 1.5MiB"},
                             {"--max-ms", "MS", "budget: the time of one batch, in torshq on this machine"},
                             {"--recipe", "FILE", "a JSON recipe; under a budget, the layers that it names are fixed"},
                             {"--save-recipe", "FILE", "write the recipe that was used"},
                             {"--finetune", nullptr, "then train towards the float model's outputs"},
                             {"--epochs", "N", "of --finetune; default: 1"},
                             {"--learning-rate", "RATE", "of --finetune; default: 0.0001"}}),
          quantize};
}

}  // namespace cli
