// The quantize command.
#include <algorithm>
#include <cmath>
#include <filesystem>
#include <iterator>

#include "commands.hpp"
#include "interrupts.hpp"
#include "job.hpp"

namespace cli {
namespace {

using namespace torshq;
namespace fs = std::filesystem;

std::optional<Budget> budget_from(const Arguments& arguments) {
  Budget budget;
  if (const auto drop = arguments.share("--max-drop")) budget.max_drop(*drop);
  if (const auto bytes = arguments.bytes("--max-bytes")) budget.max_bytes(*bytes);
  if (const auto time = arguments.positive("--max-ms")) budget.max_milliseconds(*time);
  if (const auto bytes = arguments.bytes("--max-ram")) budget.max_workspace_bytes(*bytes);
  return budget.max_drop() || budget.max_bytes() || budget.max_milliseconds() || budget.max_workspace_bytes()
             ? std::optional(budget)
             : std::nullopt;
}

// Its data is left for the job to fill in.
std::optional<FineTuning> fine_tuning_from(const Arguments& arguments) {
  for (const std::string option : {"--epochs", "--learning-rate", "--update-batch-norm"}) {
    if (arguments.has(option) && !arguments.has("--finetune")) throw Misuse(option + " needs --finetune");
  }
  if (!arguments.has("--finetune")) return std::nullopt;
  FineTuning tuning{std::vector<Batch>()};
  tuning.epochs = arguments.count("--epochs").value_or(tuning.epochs);
  tuning.learning_rate = static_cast<float>(arguments.positive("--learning-rate").value_or(tuning.learning_rate));
  tuning.update_batch_norm = arguments.has("--update-batch-norm");
  return tuning;
}

QuantizeResult without_budget(const Job& job, const std::optional<FineTuning>& tuning, ProgressLog& progress) {
  AutoOptions options;
  options.calibration = job.calibration;
  options.metric = job.metric;
  options.recipe = job.recipe;
  options.target = job.target;
  options.fine_tuning = tuning;
  options.convert = false;
  options.on_progress = reporter_to(progress);
  return quantize_model(job.model, job.data, options);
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
  set_log_sink([](const std::string&) {});  // none of these models is the user's
  std::size_t most = 0;
  for (const Precision& precision : candidates) {
    Recipe recipe{precision};
    recipe.target = job.target;
    QuantizedModel quantized(job.model, recipe);
    quantized.calibrate(job.data.take(1));
    const std::size_t size = size_on_disk(path, format, quantized, job.state);
    most = std::max(most, size - std::min(size, quantized.weight_bytes()));
  }
  set_log_sink(print_warning);
  return most;
}

QuantizeResult search(const Job& job, const Budget& budget, const std::optional<FineTuning>& tuning, bool attention,
                      const std::string& path, Format format, ProgressLog& progress) {
  QuantizeOptions options;
  options.recipe = job.recipe.value_or(options.recipe);
  options.recipe.target = job.target;
  options.candidates = precisions_for(format, options.recipe.others);
  options.dynamic_fallback = !job.recipe;
  options.calibration = job.calibration;
  options.on_progress = reporter_to(progress);
  options.fine_tuning = tuning;
  if (tuning) options.fine_tuning->data = job.calibration_data();
  options.convert = false;
  options.attention = attention;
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
    const std::size_t size = size_on_disk(path, format, *result.model, job.state);
    if (size <= limit) return result;
    rest = size - result.model->weight_bytes() + (size - limit);  // repairs add nodes; leave room to spare
  }
}

// Whether the score comes from a part of --data, since the rest had to calibrate.
bool scores_a_part(const Job& job, const SearchReport& report) {
  return !job.calibration && report.held_out_samples > 0;
}

// A doubt without its figures, and without what the samples are too few for.
std::string kind_of_doubt(const std::string& doubt) {
  std::string words = doubt.substr(0, doubt.find(" to know "));
  const auto in_figure = [](char letter) { return (letter >= '0' && letter <= '9') || letter == '.'; };
  words.erase(std::remove_if(words.begin(), words.end(), in_figure), words.end());
  return words;
}

// The file's score on all of --data. ONNX cannot say all that the kernels do, so it may differ a little from the
// model's. It becomes the report's, unless that is from samples held out.
double score_file(const Job& job, const std::string& path, SearchReport& report, ProgressLog& progress) {
  const Dataset data = job.data.with_progress([&](std::size_t batch, std::size_t batches) {
    progress.report("scoring the file", static_cast<std::int64_t>(batch), static_cast<std::int64_t>(batches));
  });
  // A doubt that the job has raised comes again here, with the figures of other samples.
  const auto is_new = [known = report.doubts](const std::string& doubt) {
    return std::none_of(known.begin(), known.end(),
                        [&](const std::string& other) { return kind_of_doubt(other) == kind_of_doubt(doubt); });
  };
  set_log_sink([is_new](const std::string& message) {
    if (is_new(message)) print_warning(message);
  });
  const Comparison file = compare(*job.model, *read_model(path, job.model->device()), data, job.metric);
  set_log_sink(print_warning);
  std::copy_if(file.doubts.begin(), file.doubts.end(), std::back_inserter(report.doubts), is_new);
  const OperatingPoint before = report.chosen;
  const std::optional<double> allowed = report.budget.max_drop();
  // The samples that were held out may have been the easy ones.
  const bool fell_short = report.plain_snr_db && job.metric.name() == "divergence" &&
                          !(file.drop <= std::max(2 * before.drop, std::pow(10, -AutoOptions().aim_db / 10)));
  if (fell_short || (allowed && !(file.drop <= *allowed))) {
    print_warning(report.doubts.emplace_back(
        path + " has a drop of " + figure(file.drop) + (allowed ? ", which is over --max-drop" : " on all of --data") +
        "; the model had " + figure(before.drop) +
        (scores_a_part(job, report) ? " on the samples held out" : " before it was written")));
  }
  if (!scores_a_part(job, report)) {
    report.original.score = file.baseline;
    report.chosen = {before.bytes, file.drop, file.score, file.interval, before.milliseconds, file.outputs};
  }
  return file.score;
}

std::string decibels(double value) {
  return std::isinf(value) ? "exact" : figure(std::round(10 * value) / 10 + 0.0) + " dB";  // the sum is never -0
}

std::string changes_text(const SearchReport& report) {
  if (!report.plain_snr_db) return {};
  if (report.changes.empty()) return "Every layer is plain int8.\n\n";
  Table rows = {{"layer", "remedy", "because", "alone it left", "now"}};
  for (const LayerChange& change : report.changes) {
    rows.push_back(
        {change.layer, change.remedy, change.cause, decibels(change.snr_db_before), decibels(change.snr_db_after)});
  }
  return "Plain int8 gave an SNR of " + decibels(*report.plain_snr_db) + ", so these layers were changed:\n" +
         aligned(rows) + '\n';
}

Json changes_json(const std::vector<LayerChange>& changes) {
  std::vector<Json> all;
  all.reserve(changes.size());
  for (const LayerChange& change : changes) {
    all.push_back(Json::object({{"layer", Json::string(change.layer)},
                                {"remedy", Json::string(change.remedy)},
                                {"cause", Json::string(change.cause)},
                                {"snr_db_before", Json::real(change.snr_db_before)},
                                {"snr_db_after", Json::real(change.snr_db_after)}}));
  }
  return Json::array(all);
}

void print_outcome(const Arguments& arguments, const Job& job, const QuantizeResult& result, double file_score) {
  const std::string path = *arguments.text("--output");
  const SearchReport& report = result.report;
  const OperatingPoint& point = report.chosen;
  const std::uintmax_t size = written_bytes(path, *result.model);
  const double baseline = report.original.score.value_or(NAN);
  const double score = point.score.value_or(NAN);
  const bool is_part = scores_a_part(job, report), held_out = is_part || job.calibration;
  const std::int64_t samples = is_part ? report.held_out_samples : job.samples;
  const char* target = target_name(job.target.value_or(Target::torshq));
  Table rows = {
      {"wrote", path + ", " + byte_size(size) + (job.target ? std::string(", for ") + target : "")},
      {job.metric.name(), figure(score) + " on " + std::to_string(samples) + (samples == 1 ? " sample" : " samples") +
                              (is_part    ? " held out from calibration"
                               : held_out ? ""
                                          : ", which also calibrated it")}};
  const std::optional<double> snr = job.metric.name() == "divergence" ? -10 * std::log10(score) : report.snr_db;
  if (snr) rows.push_back({"SNR", decibels(*snr)});
  if (!job.metric.needs_float_model()) {
    rows.push_back({"in float", figure(baseline)});
    rows.push_back({"drop", figure(point.drop) + (point.interval ? " (95% interval: " + figure(point.interval->lo) +
                                                                       " to " + figure(point.interval->hi) + ")"
                                                                 : "")});
  }
  for (const OutputScore& output : point.outputs) {
    if (point.outputs.size() > 1) rows.push_back({"  " + output.output, output.metric + ' ' + figure(output.score)});
  }
  if (is_part) {
    rows.push_back({"the file", figure(file_score) + " on all " + std::to_string(job.samples) + " samples, " +
                                    (report.fine_tuned ? "most of " : "") + "which calibrated it"});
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
      arguments, result.model->summary() + '\n' + changes_text(report) + aligned(rows),
      Json::object(
          {{"path", Json::string(path)},
           {"target", Json::string(target)},
           {"file_bytes", Json::integer(size)},
           {"weight_bytes", Json::integer(point.bytes)},
           {"float_weight_bytes", Json::integer(report.original.bytes)},
           {"metric", Json::string(job.metric.name())},
           {"samples", Json::integer(samples)},
           {"held_out", Json{held_out ? "true" : "false"}},
           {"float_score", Json::real(baseline)},
           {"score", Json::real(score)},
           {"file_score", Json::real(file_score)},
           {"snr_db", Json::real(snr.value_or(NAN))},
           {"plain_snr_db", Json::real(report.plain_snr_db.value_or(NAN))},
           {"changes", changes_json(report.changes)},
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
  const bool attention = arguments.has("--attention");
  if (attention && format == Format::onnx) throw Misuse("--attention needs OUT.safetensors: ONNX has none on integers");
  if (attention && !(budget && (budget->max_drop() || budget->max_milliseconds())))
    throw Misuse(R"(--attention needs --max-drop or --max-ms; or give a --recipe with "attention": {"*": {}})");
  ProgressLog progress(arguments);
  Job job = open_job(arguments, progress);
  if (!job.target && !job.recipe && format == Format::onnx) job.target = Target::onnxruntime;
  // The same samples are not held out for being named twice.
  if (!budget && arguments.texts("--calibration") == arguments.texts("--data")) job.calibration.reset();
  if (budget && budget->max_drop() >= 0.1 && job.metric.name() == "accuracy") {
    print_warning("--max-drop " + *arguments.text("--max-drop") + " allows " + figure(*budget->max_drop() * 100) +
                  " points of accuracy; half a point is 0.005, or 0.5%");
  }
  QuantizeResult result =
      budget ? search(job, *budget, tuning, attention, path, *format, progress) : without_budget(job, tuning, progress);
  if (!budget && arguments.has("--report")) complete_report(job, *format, result, progress);
  progress.report("writing " + path);
  write_model(path, *format, *result.model, job.state);
  const double file_score = score_file(job, path, result.report, progress);
  if (const auto file = arguments.text("--save-recipe")) write_uninterrupted([&] { result.report.recipe.save(*file); });
  if (const auto file = arguments.text("--report")) write_uninterrupted([&] { result.report.save(*file); });
  print_outcome(arguments, job, result, file_score);
}

}  // namespace

Command quantize_command() {
  return {"quantize",
          {"MODEL"},
          "Write a quantized model",
          "With no budget and no --recipe, layers are int8, and the few that this harms get smoothing, a dynamic\n"
          "range or float. With a budget, each layer gets its own precision:\n"
          "the smallest model within --max-drop, or else the most accurate within the other limits.\n\n"
          "OUT.safetensors holds the whole model, for load_model() and these commands, with weights of 1 to 8 bits.\n"
          "OUT.onnx is for other runtimes, and there the search keeps to 4 bits, 8 bits and float.\n"
          "--target names the runtime; with no --recipe, that of an ONNX file is onnxruntime.\n"
          "The file that was written is scored. With no recipe, budget or --calibration, a quarter of --data is\n"
          "first held out, and gives the score.",
          with_data_options({{"--output", "OUT", "the .safetensors or .onnx file to write", true, "-o"},
                             {"--max-drop", "DROP", "budget: the most that the metric may lose, as 0.005 or 0.5%"},
                             {"--max-bytes", "SIZE", "budget: the file's size, as 250000, 250KB or 1.5MiB"},
                             {"--max-ms", "MS", "budget: the time of one batch, in torshq on this machine"},
                             {"--max-ram", "SIZE", "budget: the workspace of torshq compile, for one sample"},
                             {"--recipe", "FILE", "a JSON recipe; under a budget, the layers that it names are fixed"},
                             {"--target", "NAME", "torshq, onnxruntime, openvino or tensorrt"},
                             {"--save-recipe", "FILE", "write the recipe that was used"},
                             {"--attention", nullptr, "let the search put attention's products on integers"},
                             {"--finetune", nullptr, "then train towards the float model's outputs"},
                             {"--epochs", "N", "of --finetune; default: 1"},
                             {"--learning-rate", "RATE", "of --finetune; default: 0.0001"},
                             {"--update-batch-norm", nullptr, "let --finetune move batch norm's statistics"}}),
          quantize};
}

}  // namespace cli
