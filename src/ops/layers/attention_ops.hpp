// The ops behind attention.hpp.
#pragma once
#include "tensor/op.hpp"

namespace torshq::detail {

// softmax(query * scale @ key^T + mask). Inputs: query, key, optional mask.
struct AttentionWeightsOp final : OpOf<AttentionWeightsOp> {
  const char* called_as = "scaled_dot_product_attention";
  bool causal = false;
  std::optional<Scalar> scale;  // the default follows the width

  float scale_for(const Shape& query) const;
  const char* name() const override { return called_as; }
  Form form() const override { return Form::composite; }
  void fields(Fields& show) override { show("causal", causal)("scale", scale); }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> needs) const override { return input < 2 && needs[1 - input]; }
  bool saves_results() const override { return true; }
  void derive(Derivation& step) const override;
};

// Inputs: query, key, optional mask, value. It is one kernel where that serves, and otherwise the weights and a
// product.
struct AttentionOp final : OpOf<AttentionOp> {
  AttentionWeightsOp weights;

  const char* name() const override { return weights.name(); }
  Form form() const override { return Form::compound; }
  void fields(Fields& show) override { weights.fields(show); }
  void lower(Lowering& call) const override;
};

// These take the inputs of the ops above. The first returns the shape of the scores, and the second the result's.
Shape check_attention_operands(const Lowering& call);
Shape check_attention_values(const char* op, const Shape& scores, const Value& key, const Value& value);
// Submits a kernel whose operands are an Attention's.
Value fused_attention(const Kernel& kernel, const Lowering& call, const Shape& scores, const Shape& result);

Value masked_scores(const Value& scores, const Value& mask, bool causal);  // the mask may be absent
Tensor weigh_values(const char* name, const Tensor& weights, const Tensor& key, const Tensor& value);
// Whether a product with it is a layer.
bool is_weight_operand(const Tensor& value);

}  // namespace torshq::detail
