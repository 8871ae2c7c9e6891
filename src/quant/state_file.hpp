// A quantized model's layers as named tensors and a JSON manifest. docs/formats.md has the format.
#pragma once
#include <string>

#include "quant/model_state.hpp"
#include "runtime/state_loader.hpp"

namespace torshq::detail {

inline constexpr int kModelFormatVersion = 1;
inline constexpr const char* kManifestKey = "torshq.quantized";

// Adds the layers' tensors, and gives the manifest.
std::string save_layers(QuantizedLayers& layers, const std::string& prefix, TensorMap& tensors);

// `index` is the model's, with no layers yet. Missing or misshapen tensors are left to the loader to report, and the
// result is then incomplete. `consumed` is called each time that a layer's codes have been packed.
QuantizedLayers load_layers(const std::string& manifest, LayerIndex index, Device device, const std::string& prefix,
                            StateLoader& loader, FunctionRef<void()> consumed);

}  // namespace torshq::detail
