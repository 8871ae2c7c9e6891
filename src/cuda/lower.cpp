#include "cuda/lower.hpp"

namespace torshq::detail::gpu {

Routine lower(const Signature& signature, const Target& target) {
  Lowering lowering(signature, target);
  std::visit([&](const auto& kernel) { lower(kernel, lowering); }, *signature.kernel);
  return lowering.finish();
}

}  // namespace torshq::detail::gpu
