// Running the float model over data, and what is noted of each layer's input.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "quant/layer_settings.hpp"
#include "train/dataset.hpp"

namespace torshq::detail {

class RangeStatistics;
class InputMoments;

// Gathering more than some settings need never changes what they give.
struct StatisticsWanted {
  static StatisticsWanted all() { return {true, true, true, true, true}; }
  static StatisticsWanted by(const LayerSettings& settings);
  StatisticsWanted& operator|=(const StatisticsWanted& other);

  bool range = false, histogram = false;
  bool channel_ranges = false, channel_histograms = false;  // for smoothing
  bool moments = false;                                     // the Gram matrix, for rounding and the refit
  bool result = false;                                      // the bias, and the range of a result that may be rounded
};

// Of one layer's input. What was not wanted is null, as is all of an embedding's.
struct LayerStatistics {
  std::shared_ptr<RangeStatistics> input, channels;
  std::shared_ptr<InputMoments> moments;
  std::shared_ptr<RangeStatistics> halves[2] = {};  // the channels again, for two sets of samples that check each other
  std::vector<LayerStatistics> uses = {};           // the input and the channels, for each of Layer::uses
  std::shared_ptr<RangeStatistics> result = {};
  Tensor bias = {};  // its greatest magnitudes
};

// The mask [samples, positions] in a shape that broadcasts over x, or undefined if x has no such axes. They may be
// apart, as around the heads of attention, in either order, or merged into one.
Tensor mask_over(const LayerGeometry& geometry, const Shape& x, const Tensor& mask);

// Runs the float model as in eval(), adding to `index` the layers that it meets. One entry for each of the index.
// Padding is left out.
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

// The greatest magnitude, where a range or the channels' were wanted and a batch came.
std::optional<float> input_peak(const LayerStatistics& statistics);

}  // namespace torshq::detail
