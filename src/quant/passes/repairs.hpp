// The repairs that need no labels.
#pragma once
#include <cstdint>
#include <vector>

#include "quant/calibration.hpp"
#include "quant/passes/rounding.hpp"

namespace torshq::detail {

// The mean and the Gram matrix of the vectors that a layer's rows multiply, summed on their device. Some vectors are
// held out, to judge a repair that was fitted to the others.
class InputMoments {
 public:
  // `geometry` has the call's window. Of large images it takes a lattice of positions, which moves from call to call.
  // `real` is undefined, or broadcasts over x and is false at padding.
  void add(const LayerGeometry& geometry, const Tensor& x, const Tensor& real, std::size_t batches_in_all);
  std::int64_t batches() const { return batches_; }

  struct Factors {
    std::vector<InputFactor> of_all, of_rest;  // one for each of the layer's groups; the rest is what was not held out
    Tensor held_out;                           // [vectors, groups, depth]; undefined if there was only one vector
  };
  const Factors& factors();  // the first call ends the gathering

  bool has_one_mean = true;  // not if the layer has several uses: a bias that suits a loud one would drown a quiet one

 private:
  Tensor without_held_out(const Tensor& vectors, std::int64_t samples, std::size_t batches_in_all);
  void sum_waiting();
  std::vector<InputFactor> factored();

  Tensors waiting_, held_;  // each [vectors, groups, depth]
  Tensor shift_, sums_;
  Tensors panels_;
  std::int64_t batches_ = 0, vectors_waiting_ = 0, vectors_held_ = 0, vectors_ = 0;
  Factors factors_;
};

struct RepairedWeights {
  Tensor matrix;  // rounds to the chosen codes on the new scales
  Tensor scale, bias_offset;
};
// Error-compensating rounding and the refit, as the settings ask and as far as they help held-out vectors. `grid` is
// for the matrix over the input factors.
RepairedWeights repair_rounding(const Layer& layer, const LayerSettings& settings, const Tensor& matrix,
                                const Tensor& input_factors, const Grid& grid, InputMoments& moments);

// What to multiply each input channel by, and divide its weights by, for the least error on held-out samples.
std::vector<float> smoothing_factors(const LayerGeometry& geometry, const LayerSettings& settings, const Tensor& matrix,
                                     const LayerStatistics& statistics);

// Rescales the parameters of neighbouring layers that ask for it, leaving the float model's function as it is. It goes
// only as far as helps the quantized model on `data`.
void equalize_layers(Module& model, LayerIndex& index, const Recipe& recipe, const Dataset& data);

}  // namespace torshq::detail
