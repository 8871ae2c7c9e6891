#include "job.hpp"

#include <cmath>
#include <cstdlib>
#include <sstream>

#include "data.hpp"

namespace cli {
namespace {

using namespace torshq;

constexpr const char* kMetricNames =
    "accuracy, top5, cross_entropy, perplexity, mse, mae, divergence, kl_divergence, agreement or cosine_similarity";

// What the command line says of the metric, checked before any file is read.
class MetricRequest {
 public:
  explicit MetricRequest(const Arguments& arguments) {
    try {
      if (arguments.has("--metric")) named_ = Metric::parse(*arguments.text("--metric"));
    } catch (const Error&) {
      arguments.refuse("--metric", kMetricNames);
    }
    if (const auto axis = arguments.text("--class-axis")) {
      const std::size_t digit = axis->rfind('-', 0) == 0 ? 1 : 0;
      if (axis->size() != digit + 1 || (*axis)[digit] < '0' || (*axis)[digit] > '8') {
        arguments.refuse("--class-axis", "an axis, such as 1 or -1");
      }
      class_axis_ = std::stoi(*axis);
    }
    if (const auto kind = arguments.text("--output-kind")) {
      if (*kind == "labels") kind_ = Metric::OutputKind::labels;
      if (*kind == "logits" || *kind == "log_probabilities") kind_ = Metric::OutputKind::logits;
      if (*kind == "probabilities") kind_ = Metric::OutputKind::probabilities;
      if (!kind_) arguments.refuse("--output-kind", "labels, logits, probabilities or log_probabilities");
    }
    if (arguments.has("--outputs")) read_outputs(arguments);
  }

  Metric metric_for(GraphModel& model, const Dataset& data) const {
    const bool labelled = data[0].target.defined();
    if (named_ && !named_->needs_float_model() && !labelled) {
      throw Error("--metric " + named_->name() + " needs labels, but the data has no \"target\"");
    }
    const bool of_classes = class_axis_ || kind_;
    Metric metric = named_        ? *named_
                    : !of_classes ? Metric::suited_to(model, data)
                    : labelled    ? Metric::accuracy()
                                  : Metric::agreement();
    for (const auto& [name, weight] : outputs_) metric = metric.with_output(name, weight);
    if (class_axis_) metric = metric.with_class_axis(*class_axis_);
    return kind_ ? metric.with_output_kind(*kind_) : metric;
  }

 private:
  void read_outputs(const Arguments& arguments) {
    std::istringstream list(*arguments.text("--outputs") + ',');
    for (std::string entry; std::getline(list, entry, ',');) {
      const std::size_t sign = entry.rfind('=');
      auto& [name, weight] = outputs_.emplace_back(entry.substr(0, sign), std::nullopt);
      char* end = nullptr;
      if (sign != std::string::npos) weight = std::strtod(entry.c_str() + sign + 1, &end);
      if (name.empty() || (weight && (*end != '\0' || !(*weight > 0) || std::isinf(*weight)))) {
        arguments.refuse("--outputs", "names, each with an optional weight above 0, as boxes=3,scores");
      }
    }
  }

  std::optional<Metric> named_;
  std::optional<int> class_axis_;
  std::optional<Metric::OutputKind> kind_;
  std::vector<std::pair<std::string, std::optional<double>>> outputs_;
};

void check_destinations(const Arguments& arguments) {
  const std::string report = extension_of(arguments.text("--report").value_or("report.html"));
  if (report != ".html" && report != ".json" && report != ".txt") {
    arguments.refuse("--report", "a name that ends in .html, .json or .txt");
  }
  std::vector<std::string> taken = {arguments.operand(0)};
  for (const char* option : {"--data", "--calibration", "--recipe"}) {
    for (const std::string& path : arguments.texts(option)) taken.push_back(path);
  }
  for (const char* option : {"--output", "--report", "--save-recipe"}) {
    if (!arguments.has(option)) continue;
    check_destination(*arguments.text(option), taken);
    taken.push_back(*arguments.text(option));
  }
}

// Now, and not after calibrating.
void require_fitting_metric(const Job& job) {
  try {
    check_metric(*job.model, job.data, job.metric);
  } catch (const Error& error) {
    if (job.metric.needs_float_model()) throw;
    throw Error(std::string("\"target\" does not fit the model. ") + error.what() +
                ". Change it, or choose a --metric; divergence needs no labels");
  }
}

std::optional<Target> target_from(const Arguments& arguments, const std::optional<Recipe>& recipe) {
  const std::optional<Target> of_recipe = recipe ? recipe->target : std::nullopt;
  const std::optional<std::string> name = arguments.text("--target");
  if (!name) return of_recipe;
  Target named{};
  try {
    named = parse_target(*name);
  } catch (const Error&) {
    arguments.refuse("--target", "torshq, onnxruntime, openvino or tensorrt");
  }
  if (of_recipe && of_recipe != named)
    throw Misuse("--target is " + *name + ", but the recipe's target is " + target_name(*of_recipe));
  return named;
}

}  // namespace

std::vector<Option> with_data_options(const std::vector<Option>& own) {
  std::vector<Option> all = {{"--data", "DATA",
                              "a file or folder to score on, with any labels under \"target\"; may be repeated", true,
                              nullptr, true}};
  all.insert(all.end(), own.begin(), own.end());
  all.insert(all.end(), {{"--report", "FILE", "write a report: .html, .json or .txt"},
                         {"--calibration", "DATA", "likewise, for ranges, repairs and fine-tuning; default: --data",
                          false, nullptr, true},
                         {"--metric", "NAME", "default: accuracy for labels, mse for other targets, else divergence"},
                         {"--outputs", "NAME[=WEIGHT],...", "the outputs to score; default: all, and the worst counts"},
                         {"--class-axis", "AXIS", "the axis of the output that holds the classes"},
                         {"--output-kind", "KIND", "labels, logits, probabilities or log_probabilities"},
                         {"--batch-size", "N", "samples to run at a time; default: 32"},
                         {"--mask", "INPUT", "the input that is 0 at padding, or none; default: attention_mask"}});
  return with_layout_options(all);
}

Job open_job(const Arguments& arguments, ProgressLog& progress) {
  const MetricRequest request(arguments);
  data_options(arguments);  // refused before the model is read
  check_destinations(arguments);
  std::optional<Recipe> recipe;
  if (arguments.has("--recipe")) recipe = Recipe::load(*arguments.text("--recipe"));
  const std::optional<Target> target = target_from(arguments, recipe);
  if (recipe) recipe->target = target;
  const std::shared_ptr<GraphModel> model = open_model(arguments, progress);
  const DataOptions options = data_options(arguments, *model);
  const Dataset data = read_data(arguments.texts("--data"), *model, options);
  Job job{model,  data,         {}, request.metric_for(*model, data), recipe, count_samples(*model, data),
          target, options.state};
  if (arguments.has("--calibration"))
    job.calibration = read_data(arguments.texts("--calibration"), *model, options, Labels::dropped);

  check_quantizable(*model, job.calibration_data(), recipe.value_or(Recipe()));
  require_fitting_metric(job);
  return job;
}

Json doubts_json(const std::vector<std::string>& doubts) {
  std::vector<Json> all;
  all.reserve(doubts.size());
  for (const std::string& doubt : doubts) all.push_back(Json::string(doubt));
  return Json::array(all);
}

Json outputs_json(const std::vector<OutputScore>& outputs) {
  std::vector<Json> all;
  all.reserve(outputs.size());
  for (const OutputScore& output : outputs) {
    all.push_back(Json::object({{"output", Json::string(output.output)},
                                {"metric", Json::string(output.metric)},
                                {"score", Json::real(output.score)},
                                {"drop", Json::real(output.drop)}}));
  }
  return Json::array(all);
}

std::function<void(const Progress&)> reporter_to(ProgressLog& progress) {
  return [&progress](const Progress& now) { progress.report(now.stage, now.done, now.total); };
}

SensitivityOptions sensitivity_options(const Job& job, Format format, ProgressLog& progress) {
  SensitivityOptions options;
  options.recipe = job.recipe.value_or(Recipe());
  options.recipe.target = job.target;
  options.candidates = precisions_for(format, options.recipe.others);
  options.calibration = job.calibration;
  options.on_progress = reporter_to(progress);
  return options;
}

}  // namespace cli
