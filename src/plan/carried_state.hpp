// Keeping a model's state from call to call, and a history of frames in a ring.
#pragma once
#include "plan/frozen_draft.hpp"

namespace torshq::detail {

struct CarriedState {
  std::size_t output, input;
  std::vector<std::byte> start;
};

// Moves these inputs and outputs into the draft's state, numbers the others anew, and optimizes the draft.
void optimize_with_state(FrozenDraft& frozen, const std::vector<CarriedState>& states);

}  // namespace torshq::detail
