// The op behind attention.hpp. Dropout and the product with the values follow it as ordinary ops.
#pragma once
#include "tensor/op.hpp"

namespace torshq::detail {

// softmax(query * scale @ key^T + mask). Inputs: query, key, optional mask.
struct AttentionWeightsOp final : OpOf<AttentionWeightsOp> {
  const char* called_as = "scaled_dot_product_attention";
  bool causal = false;
  float scale = 1;

  const char* name() const override { return called_as; }
  Form form() const override { return Form::composite; }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> needs) const override { return input < 2 && needs[1 - input]; }
  bool saves_results() const override { return true; }
  void derive(Derivation& step) const override;
};

}  // namespace torshq::detail
