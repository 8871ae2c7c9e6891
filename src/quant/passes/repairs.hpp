// The repairs that need no labels.
#pragma once
#include <cstdint>
#include <vector>

#include "quant/calibration.hpp"
#include "quant/passes/rounding.hpp"

namespace torshq::detail {

// The mean and the Gram matrix of the vectors that a layer's rows multiply, summed on their device.
class InputMoments {
 public:
  // `geometry` has the call's window. Of large images it takes a lattice of positions, which moves from call to call.
  void add(const LayerGeometry& geometry, const Tensor& x, std::size_t batches_in_all);
  std::int64_t batches() const { return batches_; }
  // One for each of the layer's groups. The first call ends the gathering.
  const std::vector<InputFactor>& factors();

 private:
  void sum_waiting();

  Tensors waiting_;  // each [vectors, groups, depth]
  Tensor shift_, sums_;
  Tensors panels_;
  std::int64_t batches_ = 0, vectors_waiting_ = 0, vectors_ = 0;
  std::vector<InputFactor> factors_;
};

struct RepairedWeights {
  Tensor matrix;  // rounds to the chosen codes on the new scales
  Tensor scale, bias_offset;
};
// Error-compensating rounding and the refit, as the settings ask. `grid` is for the matrix over the input factors.
RepairedWeights repair_rounding(const Layer& layer, const LayerSettings& settings, const Tensor& matrix,
                                const Tensor& input_factors, const Grid& grid, InputMoments& moments);

// What to multiply each input channel by, and divide its weights by, for the least predicted error.
std::vector<float> smoothing_factors(const LayerGeometry& geometry, const LayerSettings& settings, const Tensor& matrix,
                                     const RangeStatistics& channels);

// Rescales the parameters of neighbouring layers that ask for it, leaving the float model's function as it is.
void equalize_layers(Module& model, LayerIndex& index, const Recipe& recipe, const Tensors& example_inputs);

}  // namespace torshq::detail
