// Something to run a model on, whatever its file declares.
#pragma once
#include "ops/shape/creation.hpp"
#include "runtime/graph_model.hpp"

namespace torshq::detail::properties {

// Of the declared types and ranks. A dynamic extent becomes 2, and so does one above `largest`.
inline Tensors small_inputs_for(const GraphModel& model, std::int64_t largest = 5) {
  Tensors inputs;
  for (const ModelPort& input : model.inputs()) {
    Shape shape;
    for (const std::int64_t extent : input.shape) shape.push_back(extent < 0 || extent > largest ? 2 : extent);
    inputs.push_back(full(shape, 1, input.dtype));
  }
  return inputs;
}

}  // namespace torshq::detail::properties
