// A model's forward pass, traced at fixed shapes.
#pragma once
#include <algorithm>

#include "plan/frozen_draft.hpp"
#include "runtime/runner.hpp"

namespace torshq::detail {

struct FrozenModel {
  FrozenDraft frozen;                                  // optimized
  std::vector<Runner::Port> inputs, outputs;           // less the state
  std::vector<std::string> input_names, output_names;  // likewise
  std::vector<std::vector<std::byte>> examples;        // likewise
  std::vector<std::string> fixed_inputs;               // "sr = 16000"; these are not among the inputs either
};

using Forward = FunctionRef<Tensors(const Tensors& inputs)>;

// `forward` runs the model. `who` begins the messages. The inputs at `fixed` keep the examples' values.
FrozenModel freeze_model(const char* who, Module& model, Forward forward, const Tensors& example_inputs,
                         const std::vector<StateLink>& links, PackedUse packed,
                         const std::vector<std::size_t>& fixed = {});

template <class Item>
void drop_state_ports(std::vector<Item>& items, const std::vector<StateLink>& links, std::size_t StateLink::*port) {
  for (std::size_t position = items.size(); position-- > 0;) {
    if (std::any_of(links.begin(), links.end(), [&](const StateLink& link) { return link.*port == position; }))
      items.erase(items.begin() + static_cast<std::ptrdiff_t>(position));
  }
}

}  // namespace torshq::detail
