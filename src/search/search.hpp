// Choosing each layer's precision under a budget.
#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "quant/quantized_model.hpp"
#include "search/sensitivity.hpp"
#include "train/fit.hpp"

namespace torshq {

// Limits, which chain. With max_drop the search minimizes bytes; without it, the drop.
class Budget {
 public:
  Budget() = default;
  Budget& max_drop(double drop);                   // in the metric's unit: 0.005 is half a point of accuracy
  Budget& max_bytes(std::size_t bytes);            // of QuantizedModel::weight_bytes()
  Budget& max_milliseconds(double milliseconds);   // of measure_latency(), on SearchOptions::latency_inputs
  Budget& max_workspace_bytes(std::size_t bytes);  // of save_c(), on SearchOptions::workspace_inputs

  std::optional<double> max_drop() const { return drop_; }
  std::optional<std::size_t> max_bytes() const { return bytes_; }
  std::optional<double> max_milliseconds() const { return milliseconds_; }
  std::optional<std::size_t> max_workspace_bytes() const { return workspace_bytes_; }
  std::string str() const;  // "a drop of at most 0.005, at most 100.0 KB"

 private:
  std::optional<double> drop_, milliseconds_;
  std::optional<std::size_t> bytes_, workspace_bytes_;
};

struct SearchOptions {
  // Float is always one. Empty: 8-bit inputs, with weights of 8, 6, 5, 4 and 3 bits per channel, ternary and binary,
  // and unless the target is another runtime, of 4 and 3 bits in nested groups and 2 bits in groups with offsets.
  std::vector<Precision> candidates = {};
  // Gives the range methods and the repairs. The layers that it names keep the precision that it gives them.
  Recipe recipe = {{}, {}, Range::min_max, Range::min_max, 99.99F, {true, true}};
  // For ranges and repairs. Empty: a third of the data while searching, so that the rest is unseen, and then all of it.
  std::optional<Dataset> calibration = {};
  // How sure the search must be that max_drop also holds on other data of the same kind: from 0.5 up to, but not, 1.
  double confidence = 0.9;
  Tensors latency_inputs = {};  // empty: the data's first batch
  bool progress = false;        // a bar on standard error, if that is a terminal
  std::function<void(const Progress&)> on_progress = {};
  // Attention's products may go to 8 bits too. They have no bytes, so under max_milliseconds they go by their time, and
  // otherwise they take what the layers leave of max_drop.
  bool attention = false;
  Tensors workspace_inputs = {};  // empty: the data's first sample, or its first batch if that cannot be cut

  template <std::size_t kMember>  // a structured binding takes the members up to `on_progress`
  const auto& get() const {
    return std::get<kMember>(
        std::tie(candidates, recipe, calibration, confidence, latency_inputs, progress, on_progress));
  }
  template <std::size_t kMember>
  auto& get() {
    return std::get<kMember>(
        std::tie(candidates, recipe, calibration, confidence, latency_inputs, progress, on_progress));
  }
};

// Throws if the budget cannot be met, giving the nearest point reached. Calibrating with the result on the same data
// (options.calibration, if there is one) gives the model that it measured.
Recipe search_recipe(Module& model, const Dataset& data, const Metric& metric, const Budget& budget,
                     const SearchOptions& options = {});

// A whole model under one recipe.
struct OperatingPoint {
  std::size_t bytes = 0;
  double drop = 0;
  std::optional<double> score = {};  // only if it was measured
  std::optional<ConfidenceInterval> interval = {};
  std::optional<double> milliseconds = {};
  std::vector<OutputScore> outputs = {};  // only if it was measured

  template <std::size_t kMember>  // a structured binding takes the first five
  const auto& get() const {
    return std::get<kMember>(std::tie(bytes, drop, score, interval, milliseconds));
  }
};

// A layer that plain int8 harms, and what it got instead.
struct LayerChange {
  std::string layer, remedy, cause;
  double snr_db_before = 0, snr_db_after = 0;  // of the model's outputs, with this layer alone quantized; estimated
};

struct SearchReport {
  Budget budget;
  SensitivityResults sensitivity;
  Recipe recipe;
  OperatingPoint original, chosen;  // the float model and the returned one, on all of the data
  // With fine-tuning: the model before it and after it. `chosen` is the one with the smaller drop.
  std::optional<OperatingPoint> calibrated, fine_tuned;
  std::vector<OperatingPoint> frontier;  // predicted from the trials, the smallest first
  std::vector<OperatingPoint> measured;  // every recipe that was run on the way
  std::int64_t latency_batch = 0;        // the samples in the inputs that were timed
  // Why the budget cannot be known to hold, or the scores may mislead. Each is a warning too.
  std::vector<std::string> doubts = {};
  std::vector<LayerChange> changes = {};  // with no recipe and no budget
  // With no budget: of the worst output, and with no recipe also what plain int8 gave.
  std::optional<double> snr_db = {}, plain_snr_db = {};
  std::int64_t held_out_samples = 0;  // with no budget: those that were scored, if they had not calibrated

  std::string str() const;
  std::string json() const;
  std::string html() const;                  // one page that needs nothing else
  void save(const std::string& path) const;  // as the extension says: .html, .json or .txt
};

// Quantization-aware training with Adam, at a rate that falls to 0 along a cosine.
struct FineTuning {
  Dataset data;
  std::int64_t epochs = 1;
  float learning_rate = 1e-4F;
  std::optional<Loss> loss = {};   // empty: distillation from the float model, which needs no labels
  bool update_batch_norm = false;  // of a loaded model too, whose running statistics otherwise stay as they are
};

struct QuantizeOptions : SearchOptions {
  std::optional<FineTuning> fine_tuning = {};
  bool convert = true;
  // Layers that would stay float under max_drop try the candidates with a dynamic range. The default ones always do.
  bool dynamic_fallback = false;
};

struct QuantizeResult {
  std::shared_ptr<QuantizedModel> model;
  SearchReport report;
};

// The whole job: calibrates, analyses, searches, fine-tunes if asked, and converts. The recipe meets the budget before
// fine-tuning, which is kept unless it makes the score on `data` worse or breaks max_bytes. `model` is left as it is.
QuantizeResult quantize_model(std::shared_ptr<Module> model, const Dataset& data, const Metric& metric,
                              const Budget& budget, const QuantizeOptions& options = {});

// Warns of the weights that stay float, with their bytes, and throws if there is nothing to quantize. It is quick.
void check_quantizable(Module& model, const Dataset& calibration, const Recipe& recipe = {});

struct AutoOptions {
  // For ranges and repairs. Empty: three quarters of the data until the rest is scored, and then all of it.
  std::optional<Dataset> calibration = {};
  Metric metric = Metric::divergence();        // for the report; the choice goes by the outputs' signal-to-noise ratio
  double aim_db = 26;                          // for that ratio
  std::optional<Recipe> recipe = {};           // is used as it is, with nothing chosen and nothing held out
  std::optional<FineTuning> fine_tuning = {};  // where its data has no batches, on the calibration samples
  bool convert = true;
  bool progress = false;
  std::function<void(const Progress&)> on_progress = {};
  std::optional<Target> target = {};  // of the recipe that is chosen; one that is given has its own
};

// With no budget: int8 wherever that is harmless, and smoothing, a dynamic range or float for the layers where it is
// not. Calibrating with the report's recipe on the same data (options.calibration, if there is one) gives the same
// model. See the report's doubts before you trust it. Throws if there is nothing to quantize.
QuantizeResult quantize_model(std::shared_ptr<Module> model, const Dataset& data, const AutoOptions& options = {});

}  // namespace torshq

template <>
struct std::tuple_size<torshq::OperatingPoint> : std::integral_constant<std::size_t, 5> {};
template <std::size_t kMember>
struct std::tuple_element<kMember, torshq::OperatingPoint> {
  using type = std::remove_reference_t<decltype(torshq::OperatingPoint().get<kMember>())>;
};

template <>
struct std::tuple_size<torshq::SearchOptions> : std::integral_constant<std::size_t, 7> {};
template <std::size_t kMember>
struct std::tuple_element<kMember, torshq::SearchOptions> {
  using type = std::remove_reference_t<decltype(std::declval<torshq::SearchOptions&>().get<kMember>())>;
};
