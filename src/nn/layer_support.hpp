// What the layers share: checks of their arguments, and initial values.
#pragma once
#include <cstdint>
#include <string>

#include "runtime/module.hpp"

namespace torshq::detail {

// Each gives the value back.
std::int64_t positive_size(const char* layer, const char* what, std::int64_t size);
float dropout_probability(const char* layer, float probability);

// Uniform in [-bound, bound). It is still pending, to be computed in one pass as it becomes a parameter.
Tensor uniform_within(double bound, const Shape& shape);
// PyTorch's default for a weight or bias whose outputs each read `fan_in` inputs.
Tensor uniform_for_fan_in(std::int64_t fan_in, const Shape& shape);

// Undefined when there are fewer.
inline Tensor optional_input(const Tensors& inputs, std::size_t position) {
  return position < inputs.size() ? inputs[position] : Tensor();
}

// "LSTM 'encoder'": the kind of the running layer, and its path.
std::string running_layer(const char* kind);

}  // namespace torshq::detail
