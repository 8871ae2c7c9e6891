// What a recipe means for each layer: its settings, its ties and its bytes.
#pragma once
#include <cstddef>
#include <vector>

#include "formats/integer_layer.hpp"
#include "quant/layer_index.hpp"
#include "quant/recipe.hpp"

namespace torshq::detail {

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
  Target target = Target::torshq;
  bool passes_bytes = false, rounds_result = false;
  int rotation = 0;  // its size

  bool has_static_input() const { return !precision.activations.is_float() && !precision.dynamic; }
  bool has_integer_bias() const { return target == Target::onnxruntime && has_static_input(); }
  bool reads_bytes() const {  // as IntegerForm's
    return has_static_input() && precision.activations == Scheme::per_tensor_affine() && !repairs.smoothing;
  }
  // Training alone cannot give it what it needs.
  bool needs_calibration() const { return repairs.any() || passes_bytes; }
  InputQuantization input_quantization() const;  // without its grid
  bool corrects_bias() const { return repairs.rounding || repairs.refit; }
  bool changes_weight() const { return corrects_bias() || repairs.smoothing || repairs.following || repairs.rotation; }
  bool compensates() const { return repairs.rounding || repairs.following; }
};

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
