// Attention as one kernel on a device's tensor cores, which holds no scores in either pass.
#pragma once
#include "tensor/op.hpp"

namespace torshq::detail {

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
