// The repairs that need no labels.
#pragma once
#include <cstdint>
#include <vector>

#include "quant/calibration.hpp"
#include "quant/passes/group_rounding.hpp"

namespace torshq::detail {

class QuantizedLayers;

// [vectors, groups, depth]: what a layer's rows multiply, made finite. `geometry` has the call's window. Of large
// images it takes a lattice of positions, which moves with `turn`. `real` is undefined, or broadcasts over x and is
// false at padding.
Tensor layer_vectors(const LayerGeometry& geometry, const Tensor& x, const Tensor& real, std::int64_t turn,
                     std::size_t batches_in_all);
// The Gram matrices of [groups, vectors, depth] are symmetric, so they are kept as panels that end at the diagonal.
Tensors gram_panels(const Tensor& vectors);
// One for each group. The sums and the shift are [groups, depth], as InputFactor takes them.
std::vector<InputFactor> input_factors_from(const Tensors& panels, const Tensor& sums, const Tensor& shift,
                                            std::int64_t vectors);
void require_finite_inputs(const Layer& layer, Span<InputFactor> inputs);

// What is known of a layer's inputs, as it holds after their factors, which may be undefined, and a rotation.
class InputRotation {
 public:
  InputRotation(const LayerGeometry& geometry, const Tensor& input_factors, Tensor rotation);

  std::vector<InputFactor> of(Span<InputFactor> inputs) const;  // one for each of the layer's groups
  Tensor of_vectors(const Tensor& vectors) const;               // [vectors, groups, depth]

 private:
  std::vector<float> column_factors_;
  Tensor rotation_;
};

// The mean and the Gram matrix of the vectors that a layer's rows multiply, summed on their device. Some vectors are
// held out, to judge a repair that was fitted to the others.
class InputMoments {
 public:
  void add(const LayerGeometry& geometry, const Tensor& x, const Tensor& real, std::size_t batches_in_all);
  std::int64_t batches() const { return batches_; }

  struct Factors {
    std::vector<InputFactor> of_all, of_rest;  // one for each of the layer's groups; the rest is what was not held out
    Tensor held_out;                           // [vectors, groups, depth]; undefined if there was only one vector
  };
  const Factors& factors();                         // the first call ends the gathering
  InputMoments after(const InputRotation& change);  // enough of them to judge by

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
// Error-compensating rounding and the refit, as the settings ask and, with a `judge`, as far as they help its held-out
// vectors. `grid` is for the matrix over the input factors.
RepairedWeights repair_rounding(const Layer& layer, const LayerSettings& settings, const Tensor& matrix,
                                const Tensor& input_factors, const Grid& grid, Span<InputFactor> inputs,
                                InputMoments* judge);
// The same for a format whose scales are searched for.
RoundedGroups repair_groups(const Layer& layer, const LayerSettings& settings, const Tensor& matrix,
                            const Tensor& input_factors, Span<InputFactor> inputs);

// Repairs::following, for calibrated layers.
void follow_error(Module& model, QuantizedLayers& layers, const Dataset& data);

// What to multiply each input channel by, and divide its weights by, for the least error on held-out samples.
std::vector<float> smoothing_factors(const LayerGeometry& geometry, const LayerSettings& settings, const Tensor& matrix,
                                     const LayerStatistics& statistics);

// Rescales the parameters of neighbouring layers that ask for it, leaving the float model's function as it is. It goes
// only as far as helps the quantized model on `data`.
void equalize_layers(Module& model, LayerIndex& index, const Recipe& recipe, const Dataset& data);

}  // namespace torshq::detail
