// The ops that slide a window over images, other than ConvOp. All take [n, c, h, w]: the public functions for one
// spatial axis, or for no batch axis, issue them on views.
#pragma once
#include <vector>

#include "ops/layers/layer_ops.hpp"
#include "ops/layers/pooling.hpp"
#include "ops/layers/window_sizes.hpp"
#include "tensor/op.hpp"

namespace torshq::detail {

// Inputs: x, weight [in, out / groups, kh, kw], optional bias.
struct ConvTransposeOp final : OpOf<ConvTransposeOp> {
  const char* called_as = "conv_transpose2d";
  Window window;
  std::int32_t far_padding[2] = {0, 0};
  std::int32_t output_padding[2] = {0, 0};
  std::int32_t groups = 1;

  Shape result_shape(const Shape& x, const Shape& weight) const;

  const char* name() const override { return called_as; }
  Form form() const override { return Form::composite; }
  void fields(Fields& show) override {
    show_window(show("groups", groups)("output_padding", output_padding), window, far_padding);
  }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> needs) const override { return input < 2 && needs[1 - input]; }
  void derive(Derivation& step) const override;
};

// Input: x. A maximum keeps the winners' places.
struct PoolOp final : OpOf<PoolOp> {
  const char* called_as = "max_pool2d";
  Pooling pooling;  // of kind max or average. Where padding is counted, it is the same at both ends
  std::int32_t far_padding[2] = {0, 0};
  bool ceil_mode = false;
  std::int32_t adaptive_size[2] = {1, 1};

  Shape result_shape(const Shape& x) const;

  const char* name() const override { return called_as; }
  void fields(Fields& show) override {
    show("kind", pooling.kind, "max||average")("counts_padding", pooling.counts_padding)("ceil_mode", ceil_mode);
    show_window(show("adaptive", pooling.adaptive)("adaptive_size", adaptive_size), pooling.window, far_padding);
  }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

// Input: x [n, c, ...], of any rank from 3.
struct InterpolateOp final : OpOf<InterpolateOp> {
  Shape size;                         // of each axis after the channels; empty where there are factors
  std::vector<double> scale_factors;  // likewise one for each
  Interpolation mode = Interpolation::nearest;
  bool align_corners = false;

  Shape result_shape(const Shape& x) const;

  const char* name() const override { return "interpolate"; }
  Form form() const override { return Form::composite; }
  void fields(Fields& show) override {
    show("size", size)("scale_factors", scale_factors)("align_corners", align_corners);
    show("mode", mode, "nearest|nearest_exact|bilinear");
  }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

Window make_window(Size2d size, Size2d stride, Padding2d padding, Size2d dilation);
// Throws for a size, stride or dilation below 1, or for negative padding.
void check_window(const char* op, const Window& window, const std::int32_t (&far_padding)[2]);
// From the first tap to the last, along the height (0) or the width (1).
inline std::int64_t window_span(const Window& window, int axis) {
  return std::int64_t{window.dilation[axis]} * (window.size[axis] - 1) + 1;
}
// How far the window can move along an axis of x. Throws if it does not fit.
std::int64_t window_travel(const char* op, const Window& window, std::int32_t far_padding, const Shape& x, int axis);

// Calls `function` on x as [n, c, h, w], and takes the axes that this added away from the result.
Tensor as_images(const char* op, const Tensor& x, int spatial_axes, FunctionRef<Tensor(const Tensor&)> function);

}  // namespace torshq::detail
