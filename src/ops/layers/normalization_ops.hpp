// The ops behind normalization.hpp. Each norm keeps its mean and the inverse of its deviation.
#pragma once
#include "tensor/op.hpp"

namespace torshq::detail {

// Inputs: x, then the optional weight, bias, running mean and running variance. Results: y, and in training the next
// values of the running statistics, if there are any, which the caller assigns. No gradient flows through those.
struct BatchNormOp final : OpOf<BatchNormOp> {
  enum Input : std::size_t { kX, kWeight, kBias, kRunningMean, kRunningVariance };
  bool training = false;
  float momentum = 0.1F;
  float eps = 1e-5F;

  const char* name() const override { return "batch_norm"; }
  Form form() const override { return Form::composite; }
  void fields(Fields& show) override { show("training", training)("momentum", momentum)("eps", eps); }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> needs) const override;
  void derive(Derivation& step) const override;
};

// Inputs: x, optional weight, optional bias.
struct LayerNormOp final : OpOf<LayerNormOp> {
  Shape normalized_shape;
  bool centered = true;  // false: rms_norm
  float eps = 1e-5F;

  const char* name() const override { return centered ? "layer_norm" : "rms_norm"; }
  void fields(Fields& show) override { show("normalized_shape", normalized_shape)("centered", centered)("eps", eps); }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> needs) const override;
  void derive(Derivation& step) const override;
};

// Inputs: x, optional weight, optional bias.
struct GroupNormOp final : OpOf<GroupNormOp> {
  std::int64_t groups = 1;
  float eps = 1e-5F;

  const char* name() const override { return "group_norm"; }
  Form form() const override { return Form::composite; }
  void fields(Fields& show) override { show("groups", groups)("eps", eps); }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> needs) const override;
  void derive(Derivation& step) const override;
};

// Input: x.
struct SoftmaxOp final : OpOf<SoftmaxOp> {
  int axis = -1;
  bool logarithmic = false;

  const char* name() const override { return logarithmic ? "log_softmax" : "softmax"; }
  void fields(Fields& show) override { show("axis", axis)("logarithmic", logarithmic); }
  void lower(Lowering& call) const override;
  bool saves_results() const override { return true; }
  void derive(Derivation& step) const override;
};

}  // namespace torshq::detail
