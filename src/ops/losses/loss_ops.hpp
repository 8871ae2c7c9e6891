// The ops behind losses.hpp.
#pragma once
#include <cstdint>
#include <vector>

#include "ops/losses/losses.hpp"
#include "tensor/op.hpp"

namespace torshq::detail {

// A function of each output and its target, reduced. Inputs: output, target, optional weight, optional weight of the
// positive class.
struct ElementLossOp final : OpOf<ElementLossOp> {
  enum class Kind { mse, l1, huber, smooth_l1, quantile, binary, binary_with_logits, kl, kl_with_log_target };
  Kind kind = Kind::mse;
  Reduction reduction = Reduction::mean;
  float threshold = 1;  // Huber's delta, smooth L1's beta
  std::vector<float> quantiles;

  const char* name() const override;
  Form form() const override { return Form::composite; }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t /*input*/, Span<bool> /*needs*/) const override { return true; }
  void derive(Derivation& step) const override;
};

// Inputs: scores, labels, optional class weights. Against probabilities these losses are made of other ops.
struct LabelLossOp final : OpOf<LabelLossOp> {
  bool from_logits = true;  // false: nll_loss
  Reduction reduction = Reduction::mean;
  std::int64_t ignore_index = -100;
  float label_smoothing = 0;

  const char* name() const override { return from_logits ? "cross_entropy" : "nll_loss"; }
  Form form() const override { return Form::composite; }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> /*needs*/) const override { return input > 0; }
  void derive(Derivation& step) const override;
};

}  // namespace torshq::detail
