#include "quant/layer_owners.hpp"

#include <algorithm>

#include "graph/model_file.hpp"
#include "io/json.hpp"
#include "io/tensor_files.hpp"
#include "quant/state_file.hpp"
#include "train/ranks.hpp"

namespace torshq::detail {

int LayerOwners::owner_of(const Layer& layer) {
  const auto least = std::min_element(loads_.begin(), loads_.end());
  const auto [entry, is_new] = by_parameter_.emplace(layer.parameter, static_cast<int>(least - loads_.begin()));
  if (is_new) *least += static_cast<double>(layer.source.numel());
  return entry->second;
}

// The layers travel in their stored form, which holds all that calibration gives them.
void SharedCalibration::exchange(QuantizedLayers& layers, Device device) {
  QuantizedLayers own = layers;
  for (std::size_t layer = 0; layer < own.index.size(); ++layer) {
    LayerSlot& slot = own.slot(layer);
    if (!owners.owns(own.index[layer])) slot = {slot.settings, slot.twin};
  }
  TensorFile file;
  FormWriter forms(file.tensors);
  file.metadata[kManifestKey] = save_layers(own, "", forms, 1);

  Collectives& ranks = owners.ranks;
  for (int rank = 0; rank < ranks.size(); ++rank) {
    const std::string bytes = bytes_from(ranks, rank, rank == ranks.rank() ? safetensors_bytes(file) : "");
    if (rank == ranks.rank()) continue;
    const std::string name = text("calibrate: the layers of rank ", rank);
    const TensorFile sent = load_tensor_file(bytes.data(), bytes.size(), name);
    const ErrorSubject subject(name);
    StateLoader loader(sent.tensors);
    QuantizedLayers theirs =
        load_layers(Json::parse(sent.metadata.at(kManifestKey), "the manifest"), blank, device, "", loader, [] {});
    for (std::size_t layer = 0; layer < layers.index.size(); ++layer) {
      if (layer >= theirs.index.size() || theirs.index[layer].name != layers.index[layer].name)
        fail_on_input("they are not this rank's; every rank must have the same model and data");
      if (owners.owner_of(layers.index[layer]) != rank) continue;
      layers.index.set_uses(layer, theirs.index[layer].uses);
      layers.slot(layer).state = theirs.slot(layer).state;
      layers.slot(layer).calibrated = theirs.slot(layer).calibrated;
    }
  }
}

}  // namespace torshq::detail
