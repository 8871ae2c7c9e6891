// The analyze command.
#include "commands.hpp"
#include "interrupts.hpp"
#include "job.hpp"

namespace cli {
namespace {

using namespace torshq;

void analyze(const Arguments& arguments) {
  const std::optional<double> max_drop = arguments.share("--max-drop");
  ProgressLog progress(arguments);
  const Job job = open_job(arguments, progress);
  const Format format = arguments.has("--all-precisions") ? Format::safetensors : Format::onnx;
  SensitivityOptions options = sensitivity_options(job, format, progress);
  options.max_drop = max_drop.value_or(options.max_drop);
  options.attention = arguments.has("--attention");
  const SensitivityAnalyzer analyzer(job.data, job.metric, options);
  const SensitivityResults results =
      arguments.has("--estimate") ? analyzer.estimate(*job.model) : analyzer.analyze(*job.model);
  if (const auto file = arguments.text("--report")) write_uninterrupted([&] { results.save(*file); });
  print_result(arguments, results.str(), {results.json()});
}

}  // namespace

Command analyze_command() {
  return {"analyze",
          {"MODEL"},
          "Measure what each layer loses at each precision",
          "Each layer is tried alone, with 8-bit and with 4-bit weights.",
          with_data_options({{"--max-drop", "DROP", "recommend a precision that loses at most this; default: 0.005"},
                             {"--attention", nullptr, "also try attention's two products at 8 bits"},
                             {"--all-precisions", nullptr, "try every width from 1 to 8 bits, as .safetensors holds"},
                             {"--estimate", nullptr, "estimate from gradients, which is faster than measuring"},
                             {"--target", "NAME", "try only what torshq, onnxruntime, openvino or tensorrt can run"},
                             {"--recipe", "FILE", "take ranges, repairs and input precision from this JSON recipe"}}),
          analyze};
}

}  // namespace cli
