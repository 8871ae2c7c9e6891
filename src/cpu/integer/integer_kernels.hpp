// Packed weights and integer layers on the CPU.
#pragma once
#include <cstddef>

#include "kernels/backend.hpp"

namespace torshq::detail {

std::size_t cpu_packed_bytes(const CodeMatrix& matrix);
void run_pack_weights(const PackWeights& kernel, const KernelCall& call);
void run_unpack_weights(const UnpackWeights& kernel, const KernelCall& call);
void run_integer_layer(const IntegerLayer& layer, const KernelCall& call);

}  // namespace torshq::detail
