#include "formats/blocks.hpp"

#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {

Blocks::Blocks(const Shape& shape, const Shape& block) : shape_(shape), padded_(shape) {
  const auto add_axis = [&](std::int64_t extent, bool shared) {
    if (shared) shared_ |= 1U << split_.size();
    split_.push_back(extent);
    grid_.push_back(shared ? 1 : extent);
  };
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const std::int64_t extent = shape[axis];
    const std::int64_t size = block.empty() ? 0 : block[axis];
    if (size <= 1 || size >= extent) {
      add_axis(extent, size != 1);
      continue;
    }
    const std::int64_t count = (extent + size - 1) / size;
    padded_[axis] = count * size;
    add_axis(count, false);
    add_axis(size, true);
  }
  if (shared_ == first_axes(split_.rank())) grid_ = {};
}

Shape Blocks::block_of(const Scheme& scheme, int rank, int channel_axis) {
  Shape block;
  for (int axis = 0; axis < rank && scheme.granularity() != Scheme::Granularity::tensor; ++axis) {
    if (scheme.granularity() == Scheme::Granularity::channel) {
      block.push_back(axis == channel_axis ? 1 : 0);
    } else {
      block.push_back(axis == rank - 1 ? scheme.group_size() : 1);
    }
  }
  return block;
}

Shape Blocks::spelled_out(Shape block, const Shape& shape) {
  for (int axis = 0; axis < block.rank(); ++axis) {
    if (block[axis] == 0) block[axis] = shape[axis];
  }
  return block;
}

Tensor Blocks::split(const Tensor& x, float padding) const {
  if (split_ == shape_) return x;
  if (padded_ == shape_) return reshape(x, split_);
  std::vector<std::int64_t> amounts;
  for (int axis = shape_.rank(); axis-- > 0;) amounts.insert(amounts.end(), {0, padded_[axis] - shape_[axis]});
  return reshape(pad(x, amounts, PadMode::constant, padding), split_);
}

Tensor Blocks::join(const Tensor& blocked) const {
  if (split_ == shape_) return blocked;
  Tensor x = reshape(blocked, padded_);
  for (int axis = 0; axis < shape_.rank(); ++axis) {
    if (padded_[axis] != shape_[axis]) x = narrow(x, axis, 0, shape_[axis]);
  }
  return x;
}

// The shared axes go in memory order, which seldom needs a copy.
Value Blocks::rows_along(const Value& x, AxisMask shared) {
  const auto is_shared = [&](std::int64_t axis) { return (shared >> static_cast<unsigned>(axis) & 1U) != 0; };
  Shape order;
  Shape extents = {1, 1};
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (!is_shared(axis)) order.push_back(axis);
    extents[is_shared(axis) ? 1 : 0] *= x.shape()[axis];
  }
  for (const std::int64_t axis : x.layout.memory_order()) {
    if (is_shared(axis)) order.push_back(axis);
  }
  return reshaped(x.permuted(order), extents);
}

}  // namespace torshq::detail
