// What the names of a model's ports and axes say about them.
#pragma once
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "graph/port.hpp"
#include "train/dataset.hpp"

namespace torshq::detail {

// Among `ports`, which are null for a model that declares none. `kind` is "input" or "output".
std::size_t position_of(const PortId& id, const std::vector<ModelPort>* ports, const char* kind);

bool names_samples(const std::string& axis_name);  // "batch", "batch_size", "N"
bool is_anonymous(const std::string& axis_name);   // none, or one that an exporter made up: "unk__12", "s0"
std::optional<int> named_sample_axis(const ModelPort& port);
std::optional<std::size_t> usual_mask_among(const std::vector<ModelPort>& inputs);

}  // namespace torshq::detail
