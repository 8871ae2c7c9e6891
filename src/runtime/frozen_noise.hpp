// A frozen model would give the same random numbers in every call.
#pragma once
#include "base/span.hpp"
#include "tensor/tensor.hpp"

namespace torshq::detail {

// For a model that drew random numbers while `trace` ran it. Throws, with the ops' names, if it draws fresh ones in the
// next call too, and they reach an output.
void refuse_frozen_noise(const char* who, FunctionRef<Tensors()> trace);

}  // namespace torshq::detail
