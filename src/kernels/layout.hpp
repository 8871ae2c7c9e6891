// How a tensor's elements lie in a buffer.
#pragma once
#include <cstdint>
#include <optional>

#include "base/shape.hpp"

namespace torshq::detail {

// Strides and the offset count elements. A stride is never negative; 0 repeats an element.
struct Layout {
  Shape shape;
  Shape strides;
  std::int64_t offset = 0;

  static Layout dense(const Shape& shape);

  int rank() const { return shape.rank(); }
  std::int64_t numel() const { return shape.numel(); }
  // Row-major order visits consecutive elements.
  bool is_dense() const;
  // The same walk in the fewest axes: none of extent 1, and neighbours merged where they continue each other.
  Layout coalesced() const;
  // Axis i of the result is axis order[i] of this.
  Layout permuted(const Shape& order) const;
  Layout broadcast_to(const Shape& target) const;
  Layout narrowed(int axis, std::int64_t start, std::int64_t count, std::int64_t step = 1) const;
  // Nothing when the strides cannot express the new shape.
  std::optional<Layout> reshaped(const Shape& target) const;
  // The axes from the largest stride to the smallest: permuted(memory_order()) walks memory forwards.
  Shape memory_order() const;

  bool operator==(const Layout& other) const {
    return offset == other.offset && shape == other.shape && strides == other.strides;
  }
};

// The order that undoes `order`.
Shape inverse_order(const Shape& order);

}  // namespace torshq::detail
