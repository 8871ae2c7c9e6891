// Attention as one kernel on a device's tensor cores, which holds no scores in either pass.
#pragma once
#include "tensor/op.hpp"

namespace torshq::detail {

// The 16 bits to which this precision rounds, or else f32.
constexpr DType operand_type(MatmulPrecision precision) {
  return precision == MatmulPrecision::bf16 ? DType::bf16 : precision == MatmulPrecision::f16 ? DType::f16 : DType::f32;
}

// Inputs: query, key, optional mask, value, all checked.
struct RoundedAttentionOp final : OpOf<RoundedAttentionOp> {
  RoundedAttention kernel;
  Shape batch;  // of the result

  // The type that it would round these to, or f32 where it does not serve.
  static DType type_for(const Value& query, const Value& key, const Tensor& value);

  const char* name() const override { return "scaled_dot_product_attention"; }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t /*input*/, Span<bool> /*needs*/) const override { return true; }
  bool saves_results() const override { return true; }
  void derive(Derivation& step) const override;
};

}  // namespace torshq::detail
