#include "cpu/float/float_kernels.hpp"

#include "base/error.hpp"

namespace torshq::detail {

void run_matmul(const Matmul&, const Call&) { fail("matmul: the CPU has no such kernel"); }
void run_conv(const Conv&, const Call&) { fail("conv: the CPU has no such kernel"); }

}  // namespace torshq::detail
