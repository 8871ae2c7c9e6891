// The ops that can be a quantized layer. Their shape rules throw for operands that do not fit.
#pragma once
#include "tensor/op.hpp"

namespace torshq::detail {

void show_window(Fields& show, Window& window, std::int32_t (&far_padding)[2]);

// Inputs: a, b.
struct MatmulOp final : OpOf<MatmulOp> {
  static Shape result_shape(const Shape& a, const Shape& b);

  const char* name() const override { return "matmul"; }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> needs) const override { return needs[1 - input]; }
  void derive(Derivation& step) const override;
};

// Inputs: x, weight, optional bias.
struct LinearOp final : OpOf<LinearOp> {
  static Shape result_shape(const Shape& x, const Shape& weight, const Tensor& bias);

  const char* name() const override { return "linear"; }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> needs) const override { return input < 2 && needs[1 - input]; }
  void derive(Derivation& step) const override;
};

// Inputs: x [n, c, h, w], weight [o, c / groups, kh, kw], optional bias. conv1d issues it on views with a height of 1.
struct ConvOp final : OpOf<ConvOp> {
  const char* called_as = "conv2d";
  Window window;
  std::int32_t far_padding[2] = {0, 0};  // at the bottom and the right; window.padding is at the top and the left
  std::int32_t groups = 1;

  Shape result_shape(const Shape& x, const Shape& weight, const Tensor& bias) const;

  const char* name() const override { return called_as; }
  void fields(Fields& show) override { show_window(show("groups", groups), window, far_padding); }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> needs) const override { return input < 2 && needs[1 - input]; }
  void derive(Derivation& step) const override;
};

// Inputs: indices of any shape, weight [rows, width].
struct EmbeddingOp final : OpOf<EmbeddingOp> {
  std::int64_t padding_index = -1;  // the row that gets no gradient, if any

  const char* name() const override { return "embedding"; }
  void fields(Fields& show) override { show("padding_index", padding_index); }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> /*needs*/) const override { return input == 0; }
  void derive(Derivation& step) const override;
};

}  // namespace torshq::detail
