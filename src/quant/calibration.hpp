// What a recipe means for each layer: its settings, the statistics that they need, its ties and its bytes.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "formats/integer_layer.hpp"
#include "quant/layer_index.hpp"
#include "quant/recipe.hpp"
#include "train/dataset.hpp"

namespace torshq::detail {

class RangeStatistics;
class InputMoments;

// All that a recipe says about one layer, less what has no meaning for it.
struct LayerSettings {
  // Throws for a precision that no kernel runs.
  static LayerSettings of(const Recipe& recipe, const Layer& layer);
  // With what follows from its ties to the layers before it.
  static LayerSettings of(const Recipe& recipe, const LayerIndex& index, std::size_t layer);

  Precision precision;
  Repairs repairs;
  Range weight_range = Range::min_max, activation_range = Range::min_max;
  float percentile = 99.99F;
  // Its columns' means are kept aside, in f32. A tied head's loudest inputs meet columns that are nearly constant, and
  // smoothing would otherwise enlarge those until they left the embedding few of its bits.
  bool centred = false;

  bool has_static_input() const { return !precision.activations.is_float() && !precision.dynamic; }
  InputQuantization input_quantization() const;  // without its grid
  bool corrects_bias() const { return repairs.rounding || repairs.refit; }
  bool changes_weight() const { return corrects_bias() || repairs.smoothing; }
};

// Gathering more than some settings need never changes what they give.
struct StatisticsWanted {
  static StatisticsWanted all() { return {true, true, true, true, true}; }
  static StatisticsWanted by(const LayerSettings& settings);
  StatisticsWanted& operator|=(const StatisticsWanted& other);

  bool range = false, histogram = false;
  bool channel_ranges = false, channel_histograms = false;  // for smoothing
  bool moments = false;                                     // the Gram matrix, for rounding and the refit
};

// Of one layer's input. What was not wanted is null, as is all of an embedding's.
struct LayerStatistics {
  std::shared_ptr<RangeStatistics> input, channels;
  std::shared_ptr<InputMoments> moments;
};

// Runs the float model as in eval(), adding to `index` the layers that it meets. One entry for each of the index.
std::vector<LayerStatistics> gather_statistics(Module& model, LayerIndex& index, const Dataset& data,
                                               FunctionRef<StatisticsWanted(const Layer&)> wanted);

// Bin i counts the values in [first + i * width, first + (i + 1) * width). It needs StatisticsWanted::histogram.
struct InputHistogram {
  double first = 0, width = 0;
  std::vector<std::int64_t> counts;
};
InputHistogram input_histogram(const LayerStatistics& statistics, std::size_t most_bins = 128);

// The values that a static input's codes cover, and the share of the input that lay outside them. With smoothing, lo
// and hi are of the input times its factors. It needs StatisticsWanted::histogram, or with smoothing the channels'.
struct InputClipping {
  double lo = 0, hi = 0, share = 0;
};
InputClipping input_clipping(const LayerStatistics& statistics, const IntegerForm& form);

inline std::size_t float_weight_bytes(const Layer& layer) {
  return static_cast<std::size_t>(layer.view.numel()) * dtype_size(layer.source.dtype());
}
// What quantizing a layer adds to a saved model. Codes that layers share count for the first.
std::size_t added_bytes(const LayerIndex& index, const Recipe& recipe, std::size_t layer);
// The layer's share of model_bytes(): those, and its float weight unless an earlier layer holds it. No bias.
std::size_t layer_bytes(const LayerIndex& index, const Recipe& recipe, std::size_t layer);
// QuantizedModel::weight_bytes() under this recipe: the layers, with tied weights once, and every other tensor.
std::size_t model_bytes(const LayerIndex& index, const Recipe& recipe);

// The layers with this one's matrix, itself included. Equalization aside, no others bear on its form.
std::vector<std::size_t> tied_layers(const LayerIndex& index, std::size_t layer);
// The first layer whose codes are bound to be this one's; it may be the layer itself.
std::size_t weight_twin(const LayerIndex& index, const Recipe& recipe, std::size_t layer);
// The layer whose repairs shape this one's codes. That is the layer itself, except that an embedding reads what its
// tied head's repairs leave, so that the matrix is still stored once.
std::size_t weight_repairer(const LayerIndex& index, const Recipe& recipe, std::size_t layer);
// Whether inference needs the parameter's float values.
bool stays_float(const LayerIndex& index, const Recipe& recipe, std::size_t parameter);
bool asks_for(const Recipe& recipe, bool Repairs::*repair);  // of any layer
// Throws for a precision that no kernel runs, or a percentile that is none.
void require_runnable(const Recipe& recipe, const std::string& asker);

}  // namespace torshq::detail
