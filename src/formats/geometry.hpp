// Every kind of layer as a matrix of weights: a row for each output channel, a column for each contracted element.
#pragma once
#include <cstdint>

#include "ops/layers/layer_ops.hpp"
#include "tensor/map_builder.hpp"

namespace torshq::detail {

enum class LayerKind : std::uint8_t {
  linear,       // weight [out, in]
  matmul,       // x @ weight [stack..., in, out], or [in]
  matmul_left,  // weight [stack..., out, in] @ x, or [in] @ x
  convolution,  // weight [out, in / groups, kh, kw]; a row runs over [kh, kw, in / groups]
  embedding,    // weight [rows, width]
  // weight [in, out / groups, kh, kw]. Its matrix is that of as_convolution(), so a row runs over the taps backwards.
  conv_transpose,
};
const char* layer_kind_name(LayerKind kind);

struct LayerGeometry {
  LayerKind kind = LayerKind::linear;
  Shape weight_shape;  // as the op takes it
  ConvOp conv = {};    // of either kind of convolution
  std::int32_t output_padding[2] = {0, 0};

  std::int64_t rows() const;
  std::int64_t depth() const;
  // Equal runs of rows, each with its own inputs: a convolution's groups, or the matrices of a stack.
  std::int64_t groups() const;
  std::int64_t taps() const;
  std::int64_t input_channels() const { return groups() * (depth() / taps()); }
  bool is_valid() const;  // an op with any other weight refuses it itself
  bool is_matmul() const { return kind == LayerKind::matmul || kind == LayerKind::matmul_left; }
  bool is_plain_matrix() const {
    return (kind == LayerKind::linear || kind == LayerKind::matmul) && weight_shape.rank() == 2;
  }
  bool slides() const { return kind == LayerKind::convolution || kind == LayerKind::conv_transpose; }
  std::size_t input_position() const { return kind == LayerKind::matmul_left ? 1 : 0; }
  std::size_t weight_position() const { return 1 - input_position(); }

  // Between the op's weight and [rows, depth], in differentiable ops.
  Tensor to_matrix(const Tensor& weight) const;
  Tensor from_matrix(const Tensor& matrix) const;
  // The shapes in which [input_channels] broadcasts over an input, and [rows] over its result.
  Shape over_input(int input_rank) const;
  Shape over_result(int input_rank) const;
  // The axes of an input that share a dynamic range.
  AxisMask dynamic_axes(int input_rank) const;

  // Throws for an input or a bias that does not fit. Not for embeddings.
  Shape result_shape(const Shape& x, const Tensor& bias) const;
  // The float layer, with a weight of weight_shape and an optional bias [rows]. Not for embeddings.
  Tensor apply(const Tensor& x, const Tensor& weight, const Tensor& bias) const;
  // The same through the layer's own op, which may be an embedding.
  Tensor apply(const Op& op, const Tensor& x, const Tensor& weight, const Tensor& bias) const;
  // One weight may meet several windows, as when the padding depends on the image.
  bool has_window_of(const Op& op) const;
  LayerGeometry with_window_of(const Op& op) const;
  // A transposed convolution is this plain one, on its input with zeros between and around the pixels.
  LayerGeometry as_convolution() const;
  Tensor spread_input(const Tensor& x) const;
  // A matrix times, or over, one factor for each of the input's channels.
  Tensor columns_times(const Tensor& matrix, const Tensor& factors) const;
  Tensor columns_over(const Tensor& matrix, const Tensor& factors) const;
};

// A linear or matmul layer's input as rows, and the way back for its result.
class InputRowsView {
 public:
  InputRowsView(const LayerGeometry& geometry, const Value& x);

  // [samples..., stack..., depth], without a copy.
  const Value& values() const { return values_; }
  int sample_axes() const { return sample_axes_; }
  std::int64_t count() const { return sub_shape(values_.shape(), 0, sample_axes_).numel(); }
  // `product` has count() * rows elements, dense.
  Value result(const Value& product, const Shape& result_shape) const;

 private:
  Value values_;
  int sample_axes_ = 0;
  Shape order_;                // of the axes of values_; empty when they are x's own
  std::int64_t channels_ = 0;  // of one matrix
};

}  // namespace torshq::detail
