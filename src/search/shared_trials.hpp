// The trials of several ranks, put together.
#pragma once
#include "quant/layer_owners.hpp"
#include "search/sensitivity.hpp"

namespace torshq::detail {

// Gives each layer of the index the row that its owner found.
void exchange_trials(LayerOwners& owners, const LayerIndex& index, SensitivityResults& results);

}  // namespace torshq::detail
