// Which vector instructions the CPU kernels use.
#pragma once
#include <string>
#include <vector>

namespace torshq {

// "portable", "avx2", "avx512"...: the best that this processor has, unless TORSHQ_ISA forces a lower one.
std::string cpu_isa();
// Those that this processor can run, from "portable" up.
std::vector<std::string> available_cpu_isas();
// Takes effect at the next kernel; tensors and packed weights stay valid. Throws for one that is not available.
void set_cpu_isa(const std::string& name);

}  // namespace torshq
