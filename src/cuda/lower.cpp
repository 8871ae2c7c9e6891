#include "cuda/lower.hpp"

#include "base/error.hpp"

namespace torshq::detail::gpu {

void lower(const Attention& /*attention*/, KernelLowering& /*lowering*/) {
  fail("CUDA runs attention as products and a softmax, but was given the fused kernel");
}

void lower(const IntegerAttention& /*attention*/, KernelLowering& /*lowering*/) {
  fail("CUDA runs integer attention as products and a softmax, but was given the fused kernel");
}

Routine lower(const Signature& signature, const Target& target) {
  KernelLowering lowering(signature, target);
  std::visit([&](const auto& kernel) { lower(kernel, lowering); }, *signature.kernel);
  return lowering.finish();
}

}  // namespace torshq::detail::gpu
