// The commands that try precisions on data: analyze and quantize.
#include <algorithm>
#include <cmath>
#include <filesystem>

#include "commands.hpp"
#include "data.hpp"

namespace cli {
namespace {

using namespace torshq;
namespace fs = std::filesystem;

constexpr const char* kMetricNames =
    "accuracy, top5, cross_entropy, perplexity, mse, mae, divergence, kl_divergence or agreement";

std::optional<Metric> metric_asked_for(const Arguments& arguments) {
  try {
    return arguments.has("--metric") ? std::optional(Metric::parse(*arguments.text("--metric"))) : std::nullopt;
  } catch (const Error&) {
    arguments.refuse("--metric", kMetricNames);
  }
}

// Those that an ONNX file holds at their size.
std::vector<Precision> exportable_precisions(const Precision& base) {
  std::vector<Precision> all;
  for (const Scheme& weights :
       {Scheme::per_channel_symmetric(8), Scheme::per_group(4, 32), Scheme::per_channel_symmetric(4)}) {
    all.push_back(base);
    all.back().weights = weights;
  }
  if (std::find(all.begin(), all.end(), base) == all.end() && !base.is_float()) all.push_back(base);
  return all;
}

void check_destinations(const Arguments& arguments) {
  const std::string report = extension_of(arguments.text("--report").value_or("report.html"));
  if (report != ".html" && report != ".json" && report != ".txt") {
    arguments.refuse("--report", "a name that ends in .html, .json or .txt");
  }
  std::vector<std::string> taken = {arguments.operand(0)};
  for (const char* option : {"--data", "--calibration", "--recipe"}) {
    if (arguments.has(option)) taken.push_back(*arguments.text(option));
  }
  for (const char* option : {"--output", "--report", "--save-recipe"}) {
    if (!arguments.has(option)) continue;
    check_destination(*arguments.text(option), taken);
    taken.push_back(*arguments.text(option));
  }
}

// What both commands start from.
struct Job {
  std::shared_ptr<OnnxModel> model;
  Dataset data;
  std::optional<Dataset> calibration;
  Metric metric;
  std::optional<Recipe> recipe;
  std::int64_t samples;

  const Dataset& calibration_data() const { return calibration ? *calibration : data; }
};

Metric metric_for(const std::optional<Metric>& asked, const Tensor& target, const std::string& path) {
  if (asked && !asked->needs_float_model() && !target.defined()) {
    throw Error("--metric " + asked->name() + " needs labels, but " + path + " has no \"target\"");
  }
  if (asked) return *asked;
  if (!target.defined()) return Metric::divergence();
  return is_floating(target.dtype()) ? Metric::mse() : Metric::accuracy();
}

// Now, and not after calibrating.
void require_fitting_labels(const Job& job, const std::string& path) {
  try {
    evaluate(*job.model, job.data.take(1), job.metric);
  } catch (const Error& error) {
    throw Error(path + ": \"target\" does not fit the model's first output. " + error.what() +
                ". Change it, or choose a --metric; divergence needs no labels");
  }
}

Job open_job(const Arguments& arguments, ProgressLog& progress) {
  const std::optional<Metric> asked = metric_asked_for(arguments);
  const std::optional<std::int64_t> batch_size = arguments.count("--batch-size");
  check_destinations(arguments);
  std::optional<Recipe> recipe;
  if (arguments.has("--recipe")) recipe = Recipe::load(*arguments.text("--recipe"));
  const std::shared_ptr<OnnxModel> model = open_model(arguments, progress);
  const std::string path = *arguments.text("--data");
  const Samples samples(path, *model);
  samples.require_numbers();
  Job job{model,  samples.batches(batch_size), {}, metric_for(asked, samples.all().target, path),
          recipe, samples.all().samples()};
  if (arguments.has("--calibration")) {
    const Samples calibration(*arguments.text("--calibration"), *model);
    calibration.require_numbers();
    job.calibration = calibration.batches(batch_size);
  }

  const Batch first = job.data[0].to(model->device());
  if (layer_names(*model, first.inputs).empty()) {
    throw Error(arguments.operand(0) +
                " has no float layer to quantize; if it is quantized already, start from the float model");
  }
  if (!job.metric.needs_float_model()) require_fitting_labels(job, path);
  return job;
}

std::function<void(const Progress&)> reporter_to(ProgressLog& progress) {
  return [&progress](const Progress& now) { progress.report(now.stage, now.done, now.total); };
}

// The same batches, which report as they are read. A stage may go through them more than once.
Dataset reporting(const Dataset& data, const char* stage, ProgressLog& progress) {
  return {data.size(), [data, stage, &progress](std::size_t index) {
            progress.report(stage, static_cast<std::int64_t>(index + 1), static_cast<std::int64_t>(data.size()));
            return data[index];
          }};
}

SensitivityOptions sensitivity_options(const Job& job, ProgressLog& progress) {
  SensitivityOptions options;
  options.recipe = job.recipe.value_or(Recipe());
  options.candidates = exportable_precisions(options.recipe.others);
  options.calibration = job.calibration;
  options.on_progress = reporter_to(progress);
  return options;
}

void analyze(const Arguments& arguments) {
  const std::optional<double> max_drop = arguments.share("--max-drop");
  ProgressLog progress(arguments);
  const Job job = open_job(arguments, progress);
  SensitivityOptions options = sensitivity_options(job, progress);
  options.max_drop = max_drop.value_or(options.max_drop);
  const SensitivityAnalyzer analyzer(job.data, job.metric, options);
  const SensitivityResults results =
      arguments.has("--estimate") ? analyzer.estimate(*job.model) : analyzer.analyze(*job.model);
  if (arguments.has("--report")) results.save(*arguments.text("--report"));
  print_result(arguments, results.str(), {results.json()});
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

OperatingPoint measured_point(const Job& job, QuantizedModel& quantized, OperatingPoint& original,
                              ProgressLog& progress) {
  const Comparison change = compare(*job.model, quantized, reporting(job.data, "measuring", progress), job.metric);
  original.score = change.baseline;
  return {quantized.weight_bytes(), change.drop, change.score, change.interval};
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
  if (metric == "mse" || metric == "mae" || metric == "divergence")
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
  report.chosen = measured_point(job, *result.model, report.original, progress);
  if (!std::isfinite(report.chosen.drop)) {
    throw Error("the " + job.metric.name() +
                " is NaN or infinite, so the model cannot be judged; see whether the float model's outputs are finite");
  }
  if (!tuning) return result;
  report.calibrated = report.chosen;
  fine_tune(job, *result.model, *tuning, progress);
  report.fine_tuned = measured_point(job, *result.model, report.original, progress);
  if (report.fine_tuned->drop <= report.calibrated->drop) {
    report.chosen = *report.fine_tuned;
  } else {
    result.model = calibrated_model(job, report.recipe, progress);
  }
  return result;
}

// With what a search would have found out on its way.
void complete_report(const Job& job, QuantizeResult& result, ProgressLog& progress) {
  SearchReport& report = result.report;
  report.sensitivity =
      SensitivityAnalyzer(job.data, job.metric, sensitivity_options(job, progress)).analyze(*job.model);
  const Batch first = job.data[0];
  report.latency_batch = first.samples();
  report.original.milliseconds = measure_latency(*job.model, first.inputs);
  report.chosen.milliseconds = measure_latency(*result.model, first.inputs);
}

// The size of the file that the model gives, from a copy beside `path`.
std::size_t size_on_disk(Module& model, const std::string& path) {
  struct Trial {
    std::string path;
    ~Trial() {
      std::error_code ignored;
      fs::remove(path, ignored);
    }
  } trial{path + ".size"};
  while (fs::exists(trial.path)) trial.path += '_';
  save_onnx(trial.path, model, {});
  return static_cast<std::size_t>(fs::file_size(trial.path));
}

// The search counts weights, and --max-bytes the whole file. The rest is measured with each candidate in every layer.
std::size_t bytes_beside_weights(const Job& job, const std::vector<Precision>& candidates, const std::string& path) {
  std::size_t most = 0;
  for (const Precision& precision : candidates) {
    QuantizedModel quantized(job.model, Recipe{precision});
    quantized.calibrate(job.data.take(1));
    const std::size_t size = size_on_disk(quantized, path);
    most = std::max(most, size - std::min(size, quantized.weight_bytes()));
  }
  return most;
}

QuantizeResult search(const Job& job, const Budget& budget, const std::optional<FineTuning>& tuning,
                      const std::string& path, ProgressLog& progress) {
  QuantizeOptions options;
  options.recipe = job.recipe.value_or(options.recipe);
  options.candidates = exportable_precisions(options.recipe.others);
  options.calibration = job.calibration;
  options.on_progress = reporter_to(progress);
  options.fine_tuning = tuning;
  options.convert = false;
  if (!budget.max_bytes()) return quantize_model(job.model, job.data, job.metric, budget, options);

  const std::size_t limit = *budget.max_bytes();
  progress.report("sizing the graph");
  std::size_t rest = bytes_beside_weights(job, options.candidates, path);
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
    const std::size_t size = size_on_disk(*result.model, path);
    if (size <= limit) return result;
    rest = size - result.model->weight_bytes() + (size - limit);  // repairs add nodes; leave room to spare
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
           {"latency_ms", Json::real(point.milliseconds.value_or(NAN))},
           {"layers", Json::array(layers)}}));
}

void quantize(const Arguments& arguments) {
  const std::optional<Budget> budget = budget_from(arguments);
  std::optional<FineTuning> tuning = fine_tuning_from(arguments);
  const std::string path = *arguments.text("--output");
  if (extension_of(path) != ".onnx") arguments.refuse("--output", "a name that ends in .onnx");
  ProgressLog progress(arguments);
  const Job job = open_job(arguments, progress);
  if (tuning) tuning->data = job.calibration_data();
  if (budget && budget->max_drop() >= 0.1 && job.metric.name() == "accuracy") {
    print_warning("--max-drop " + *arguments.text("--max-drop") + " allows " + figure(*budget->max_drop() * 100) +
                  " points of accuracy; half a point is 0.005, or 0.5%");
  }
  QuantizeResult result = budget ? search(job, *budget, tuning, path, progress) : apply_recipe(job, tuning, progress);
  if (!budget && arguments.has("--report")) complete_report(job, result, progress);
  progress.report("writing " + path);
  save_onnx(path, *result.model, {});
  if (arguments.has("--save-recipe")) result.report.recipe.save(*arguments.text("--save-recipe"));
  if (arguments.has("--report")) result.report.save(*arguments.text("--report"));
  print_outcome(arguments, job, result);
}

std::vector<Option> with_data_options(const std::vector<Option>& own) {
  std::vector<Option> all = {{"--data", "DATA", "samples to score on, with any labels under \"target\"", true}};
  all.insert(all.end(), own.begin(), own.end());
  all.insert(all.end(), {{"--report", "FILE", "write a report: .html, .json or .txt"},
                         {"--calibration", "DATA", "samples for ranges, repairs and fine-tuning; default: --data"},
                         {"--metric", "NAME", "default: accuracy, mse for float labels, divergence without labels"},
                         {"--batch-size", "N", "samples to run at a time; default: 32"}});
  return all;
}

}  // namespace

Command analyze_command() {
  return {"analyze",
          {"MODEL"},
          "Measure what each layer loses at each precision",
          "Each layer is tried alone, with 8-bit and with 4-bit weights.",
          with_data_options({{"--max-drop", "DROP", "recommend a precision that loses at most this; default: 0.005"},
                             {"--estimate", nullptr, "estimate from gradients, which is faster than measuring"},
                             {"--recipe", "FILE", "take ranges, repairs and input precision from this JSON recipe"}}),
          analyze};
}

Command quantize_command() {
  return {"quantize",
          {"MODEL"},
          "Write a quantized ONNX model",
          "With no budget every layer is int8, or as --recipe says. With one, each layer gets 4 bits, 8 bits or\n"
          "float: the smallest model within --max-drop, or else the most accurate within the other limits.",
          with_data_options({{"--output", "OUT.onnx", "the model to write", true, "-o"},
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
