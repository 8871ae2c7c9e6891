// A quantized model's layers as named tensors and a JSON manifest. docs/formats.md has the format.
#pragma once
#include <string>

#include "graph/form_file.hpp"
#include "quant/model_state.hpp"
#include "runtime/state_loader.hpp"

namespace torshq::detail {

// Adds the layers' tensors, and gives the manifest.
std::string save_layers(QuantizedLayers& layers, const std::string& prefix, FormWriter& out, int version);

// `index` is the model's, with no layers yet. `consumed` is called each time that a layer's codes have been packed.
QuantizedLayers load_layers(const Json& manifest, LayerIndex index, Device device, const std::string& prefix,
                            StateLoader& loader, FunctionRef<void()> consumed);

}  // namespace torshq::detail
