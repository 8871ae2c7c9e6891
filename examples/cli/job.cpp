#include "job.hpp"

#include "data.hpp"

namespace cli {
namespace {

using namespace torshq;

constexpr const char* kMetricNames =
    "accuracy, top5, cross_entropy, perplexity, mse, mae, divergence, kl_divergence or agreement";

std::optional<Metric> metric_asked_for(const Arguments& arguments) {
  try {
    return arguments.has("--metric") ? std::optional(Metric::parse(*arguments.text("--metric"))) : std::nullopt;
  } catch (const Error&) {
    arguments.refuse("--metric", kMetricNames);
  }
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

}  // namespace

std::vector<Option> with_data_options(const std::vector<Option>& own) {
  std::vector<Option> all = {{"--data", "DATA", "samples to score on, with any labels under \"target\"", true}};
  all.insert(all.end(), own.begin(), own.end());
  all.insert(all.end(), {{"--report", "FILE", "write a report: .html, .json or .txt"},
                         {"--calibration", "DATA", "samples for ranges, repairs and fine-tuning; default: --data"},
                         {"--metric", "NAME", "default: accuracy, mse for float labels, divergence without labels"},
                         {"--batch-size", "N", "samples to run at a time; default: 32"}});
  return all;
}

Job open_job(const Arguments& arguments, ProgressLog& progress) {
  const std::optional<Metric> asked = metric_asked_for(arguments);
  const std::optional<std::int64_t> batch_size = arguments.count("--batch-size");
  check_destinations(arguments);
  std::optional<Recipe> recipe;
  if (arguments.has("--recipe")) recipe = Recipe::load(*arguments.text("--recipe"));
  const std::shared_ptr<GraphModel> model = open_model(arguments, progress);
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

SensitivityOptions sensitivity_options(const Job& job, Format format, ProgressLog& progress) {
  SensitivityOptions options;
  options.recipe = job.recipe.value_or(Recipe());
  options.candidates = precisions_for(format, options.recipe.others);
  options.calibration = job.calibration;
  options.on_progress = reporter_to(progress);
  return options;
}

}  // namespace cli
