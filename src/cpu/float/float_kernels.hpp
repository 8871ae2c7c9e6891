// Float matrix products and convolutions on the CPU.
#pragma once
#include "kernels/backend.hpp"

namespace torshq::detail {

void run_matmul(const Matmul& matmul, const KernelCall& call);
void run_conv(const Conv& conv, const KernelCall& call);
void run_attention(const Attention& attention, const KernelCall& call);

}  // namespace torshq::detail
