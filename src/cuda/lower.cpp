#include "cuda/lower.hpp"

#include "base/error.hpp"

namespace torshq::detail::gpu {

void lower(const Attention& /*attention*/, KernelLowering& /*lowering*/) {
  fail("CUDA runs attention as products and a softmax, but was given the fused kernel");
}

void declare_writer(const CodedResult& coded, LaunchList& draft, const KernelLowering& lowering) {
  const bool writes_codes = lowering.outputs[0].present() && lowering.outputs[0].dtype == DType::u8;
  draft.pointer("code_scale", writes_codes ? lowering.inputs[lowering.inputs.size() - 2] : View{});
  draft.pointer("code_zero", writes_codes ? lowering.inputs.back() : View{});
  draft.real("code_lo", coded.lo);
  draft.real("code_hi", coded.hi);
  draft.code(R"cuda(
struct Writer {
  Coder coder;

  explicit Writer(const Arguments& p) {
    if (p.has_code_scale) coder = Coder(*p.code_scale, *p.code_zero, p.code_lo, p.code_hi);
  }
  template <class T, int kCount>
  __forceinline__ void operator()(Pack<T, kCount>& to, const f32 (&values)[kCount]) const {
    if constexpr (sizeof(T) == 1) {
      to = coder.codes_of(values);
    } else {
      for (int i = 0; i < kCount; ++i) narrow(to.at[i], values[i]);
    }
  }
};
)cuda");
}

void lower(const Repeat& /*repeat*/, KernelLowering& /*lowering*/) { fail("CUDA has no kernel that repeats a plan"); }

Routine lower(const Signature& signature, const Target& target) {
  KernelLowering lowering(signature, target);
  std::visit([&](const auto& kernel) { lower(kernel, lowering); }, *signature.kernel);
  return lowering.finish();
}

}  // namespace torshq::detail::gpu
