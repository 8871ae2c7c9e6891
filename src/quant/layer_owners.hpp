// Ranks share calibration and the trials by layer. Each sees all the data, so it gets just what one process would.
#pragma once
#include <cstddef>
#include <map>
#include <vector>

#include "quant/layer_index.hpp"
#include "train/collectives.hpp"

namespace torshq::detail {

class QuantizedLayers;

// A layer goes to the rank that has least so far, and layers on one parameter go together. Every rank must first ask
// about them in the same order.
class LayerOwners {
 public:
  explicit LayerOwners(Collectives& all) : ranks(all), loads_(static_cast<std::size_t>(all.size())) {}

  int owner_of(const Layer& layer);
  bool owns(const Layer& layer) { return owner_of(layer) == ranks.rank(); }

  Collectives& ranks;

 private:
  std::vector<double> loads_;
  std::map<std::size_t, int> by_parameter_;
};

struct SharedCalibration {
  LayerOwners owners;
  LayerIndex blank;  // the model's, with no layers yet

  // Gives each layer the state that its owner fitted.
  void exchange(QuantizedLayers& layers, Device device);
};

}  // namespace torshq::detail
