// Which layers suffer from which precision.
#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "quant/recipe.hpp"
#include "search/metric.hpp"

namespace torshq {

class Collectives;

struct LayerSensitivity {
  // This layer at one precision, with every other in float.
  struct Trial {
    Precision precision;
    std::optional<double> score = {};  // only if it was measured
    double drop = 0;                   // positive is worse, whichever way the metric points; infinite if it failed
    std::string failure = {};
    std::optional<ConfidenceInterval> interval = {};
    // Of the judged outputs from the float model's: Metric::kl_divergence() under a built-in metric of classes, else
    // Metric::divergence(). It has far less sampling noise than the drop. It is 0 for outputs that hold only labels.
    std::optional<double> divergence = {};
    std::optional<double> snr_db = {};  // of the layer's own output, on the first samples
    // The values that a static input's codes cover, and the share of the input that lay outside them.
    struct Clipping {
      double lo = 0, hi = 0, share = 0;
    };
    std::optional<Clipping> clipping = {};
    std::size_t bytes = 0;                    // the weight's codes and scales, and the input's; 0 if unknown
    std::optional<double> milliseconds = {};  // of the layer alone, in a search with a limit on latency
    double other_outputs = 0;                 // the worst divergence among the outputs that the metric cannot judge

    bool failed() const { return !failure.empty(); }
  };
  // Bin i counts the values in [first + i * width, first + (i + 1) * width).
  struct Histogram {
    double first = 0, width = 0;
    std::vector<std::int64_t> counts = {};
  };

  std::string layer;
  std::vector<Trial> trials = {};
  Precision recommended = Precision::float32();  // the smallest candidate that was good enough, else float
  std::size_t float_bytes = 0;
  Histogram input = {};       // empty for an embedding, and without data
  bool is_attention = false;  // a product of attention, whose precision goes in Recipe::attention

  double mean_drop() const;  // over the trials that did not fail; infinite if all did
};

struct Progress {
  // "calibrating", "quantizing", "measuring", "estimating", "measuring attention", "timing", "searching", "fine-tuning"
  std::string stage;
  std::int64_t done = 0, total = 0;
};

struct SensitivityOptions {
  std::vector<Precision> candidates = {};  // empty: the defaults
  double max_drop = 0.005;                 // "good enough"
  // Also tries each candidate's weights alone and its input alone, to tell which hurts. Those are never recommended.
  bool apart = false;
  Recipe recipe = {};                       // gives the trials their range methods and repairs
  std::optional<Dataset> calibration = {};  // for ranges and repairs; empty: the data that is scored
  bool progress = false;                    // a bar on standard error, if that is a terminal
  std::function<void(const Progress&)> on_progress = {};
  bool attention = false;  // also measures each of attention's products at 8 bits; their rows come after the layers'
  Collectives* ranks = nullptr;  // that share a SensitivityAnalyzer's layers; each gets one process's results

  template <std::size_t kMember>  // a structured binding takes the members up to `on_progress`
  const auto& get() const {
    return std::get<kMember>(std::tie(candidates, max_drop, apart, recipe, calibration, progress, on_progress));
  }
  template <std::size_t kMember>
  auto& get() {
    return std::get<kMember>(std::tie(candidates, max_drop, apart, recipe, calibration, progress, on_progress));
  }
};

struct SensitivityResults {
  enum class Method { measured, estimated, guessed };
  Method method = Method::measured;
  std::optional<double> baseline = {};
  std::vector<LayerSensitivity> layers = {};  // in the model's order
  std::string metric = {};
  bool metric_is_share = false;  // as accuracy is: reports then show percentages and points
  std::int64_t samples = 0;
  std::vector<std::string> doubts = {};  // why the drops may mislead; each is a warning too

  std::vector<std::string> most_sensitive(std::size_t count) const;  // by mean drop over the trials

  std::string str() const;
  std::string json() const;
  std::string html() const;                  // one page that needs nothing else
  void save(const std::string& path) const;  // as the extension says: .html, .json or .txt
};

// It leaves the model as it is, and its memory does not grow with the data. The default candidates have 8-bit inputs,
// and weights of 8 bits (affine and symmetric, per tensor and per channel), 4 bits (per tensor and per channel),
// ternary and binary.
class SensitivityAnalyzer {
 public:
  SensitivityAnalyzer(Dataset data, Metric metric = Metric::accuracy(), const SensitivityOptions& options = {});

  // Runs each trial on the integer kernels, from its layer on.
  SensitivityResults analyze(Module& model) const;
  // Runs each trial's layer alone, and carries its error to the output by gradients: one backward pass for all trials.
  SensitivityResults estimate(Module& model) const;

 private:
  Dataset data_;
  Metric metric_;
  SensitivityOptions options_;
};

// For a model that lives elsewhere: `score` (higher is better) is called with one layer quantized at a time.
SensitivityResults analyze_layers(const std::vector<std::string>& layers, double baseline,
                                  const std::function<double(const std::string& layer, const Precision&)>& score,
                                  const SensitivityOptions& options = {});
// From the names alone, for when there is no data.
SensitivityResults guess_sensitivity(const std::vector<std::string>& layers);

}  // namespace torshq

template <>
struct std::tuple_size<torshq::SensitivityOptions> : std::integral_constant<std::size_t, 7> {};
template <std::size_t kMember>
struct std::tuple_element<kMember, torshq::SensitivityOptions> {
  using type = std::remove_reference_t<decltype(std::declval<torshq::SensitivityOptions&>().get<kMember>())>;
};
