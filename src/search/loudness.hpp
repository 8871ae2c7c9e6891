// The parts of an output that would swamp its energy: masked entries, loud channels, and offsets.
#pragma once
#include <optional>

#include "tensor/tensor.hpp"

namespace torshq::detail {

// Boolean: the counted entries that hold neither an infinity nor a fill such as -1e9 or -1e4.
Tensor unmasked_entries(const Tensor& values, const Tensor& counted);

// Takes each channel's offset away, and turns the loud channels down to the typical one.
struct Levelling {
  // Whether a batch has the channels that this was made for.
  bool fits(const Shape& shape) const {
    return shape.rank() == centre.rank() && (centre.numel() == 1 || shape[axis] == centre.size(axis));
  }

  int axis;
  Tensor centre, gain;  // the gain is for squares
};
// For values with the samples first. Empty where nothing swamps the rest.
std::optional<Levelling> levelling_for(const Tensor& values, const Tensor& counted);

}  // namespace torshq::detail
