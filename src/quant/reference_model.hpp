// The float model that a module's outputs are held against, when the caller names none.
#pragma once
#include <optional>
#include <string>

#include "runtime/module.hpp"

namespace torshq::detail {

// A float module itself, or the one that a QuantizedModel wraps. Throws if there is none, or if the quantized weights
// were loaded and do not fit that one's.
Module& reference_model_of(Module& model, const std::string& asker);

// By which a saved model knows its float model again, however it was trained since. Empty if any lacks its values.
std::optional<std::uint32_t> parameter_checksum(const Module& model);

// Whether loading `given` into `tensor` would leave it as it is. Never, if either lacks its values.
bool holds_values_of(const Tensor& given, const Tensor& tensor);

}  // namespace torshq::detail
