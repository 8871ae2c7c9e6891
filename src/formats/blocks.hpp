// The values that share a scale.
#pragma once
#include "formats/quantize_ops.hpp"

namespace torshq::detail {

// Gives a tensor axes along which one scale is shared, so that the scales broadcast over it.
class Blocks {
 public:
  // `block` is as in QParams.
  Blocks(const Shape& shape, const Shape& block);
  // The block of a scheme. Groups run along the last axis.
  static Shape block_of(const Scheme& scheme, int rank, int channel_axis);
  // With the extent of `shape` for each 0.
  static Shape spelled_out(Shape block, const Shape& shape);

  // Differentiable. Short blocks are filled up with `padding`, which join() cuts off.
  Tensor split(const Tensor& x, float padding = 0) const;
  Tensor join(const Tensor& blocked) const;
  // A row for each block.
  Value as_rows(const Value& blocked) const { return rows_along(blocked, shared_); }
  static Value rows_along(const Value& x, AxisMask shared);

  AxisMask shared_axes() const { return shared_; }
  const Shape& grid_shape() const { return grid_; }  // no axes if all are shared
  std::int64_t count() const { return grid_.numel(); }
  std::int64_t padding() const { return padded_.numel() - shape_.numel(); }

 private:
  Shape shape_, padded_, split_, grid_;
  AxisMask shared_ = 0;
};

}  // namespace torshq::detail
