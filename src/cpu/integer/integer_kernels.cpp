#include "cpu/integer/integer_kernels.hpp"

#include "base/error.hpp"

namespace torshq::detail {

std::size_t cpu_packed_bytes(const CodeMatrix&) { fail("pack_weights: the CPU has no such kernel"); }
void run_pack_weights(const PackWeights&, const Call&) { fail("pack_weights: the CPU has no such kernel"); }
void run_unpack_weights(const UnpackWeights&, const Call&) { fail("unpack_weights: the CPU has no such kernel"); }
void run_integer_layer(const IntegerLayer&, const Call&) { fail("integer_layer: the CPU has no such kernel"); }

}  // namespace torshq::detail
