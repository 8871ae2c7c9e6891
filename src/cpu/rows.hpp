// What attention shares with the kernels that see a whole row at once.
#pragma once
#include <cstdint>

#include "cpu/bundle.hpp"
#include "kernels/backend.hpp"

namespace torshq::detail {

// The weights have the scores' stride, and may be their very memory.
void softmax_of_rows(const FloatRows& scores, float* weights);

// Quantizes part of a result, on the grid that ends the call's inputs.
void write_result_codes(const CodedResult& coded, const KernelCall& call, const float* values, std::int64_t count,
                        std::uint8_t* codes);

}  // namespace torshq::detail
