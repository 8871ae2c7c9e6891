// Attention with its products on integers. docs/arithmetic.md defines it.
#pragma once
#include <cstdint>

#include "ops/layers/attention_ops.hpp"

namespace torshq::detail {

// Of the keys in the first product, and of the values in the second. A product with 0 is float.
struct AttentionBits {
  std::int32_t keys = 0, values = 0;

  bool any() const { return keys != 0 || values != 0; }
};

// Inputs: query, key, optional mask, optional value. Without a value it gives the weights. A value that is a weight
// makes the second product a layer, whatever the bits.
struct IntegerAttentionOp final : OpOf<IntegerAttentionOp> {
  AttentionWeightsOp weights;
  AttentionBits bits;

  const char* name() const override { return "integer_attention"; }
  Form form() const override { return Form::compound; }
  void fields(Fields& show) override;
  void lower(Lowering& call) const override;
};

// The attributes of an AttentionOp or an AttentionWeightsOp; null for any other.
const AttentionWeightsOp* float_attention_in(const Op& op);
IntegerAttentionOp on_integers(const AttentionWeightsOp& weights, AttentionBits bits);

}  // namespace torshq::detail
