// What the names of a model's ports and axes say about them.
#pragma once
#include <cstddef>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "graph/port.hpp"
#include "train/dataset.hpp"

namespace torshq::detail {

// Among `ports`, which are null for a model that declares none. `kind` is "input" or "output".
std::size_t position_of(const PortId& id, const std::vector<ModelPort>* ports, const char* kind);

bool names_samples(const std::string& axis_name);  // "batch", "batch_size", "N"
bool names_time(const std::string& axis_name);     // "sequence_length", "T"
bool is_anonymous(const std::string& axis_name);   // none, or one that an exporter made up: "unk__12", "s0"
std::optional<int> named_sample_axis(const ModelPort& port);
std::optional<std::size_t> usual_mask_among(const std::vector<ModelPort>& inputs);
bool marks_padding(const ModelPort& input);  // PyTorch's mask, which is 1 at padding
bool could_be_same_shape(const ModelPort& a, const ModelPort& b);
// Each input that is named like recurrent state, after the output that has its shape.
std::vector<std::pair<std::string, std::string>> likely_state(const std::vector<ModelPort>& inputs,
                                                              std::vector<ModelPort> outputs);

}  // namespace torshq::detail
