#include "kernels/layout.hpp"

#include <algorithm>

namespace torshq::detail {

Layout Layout::dense(const Shape& shape) {
  Layout layout{shape, shape, 0};
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    layout.strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return layout;
}

bool Layout::is_dense() const {
  std::int64_t expected = 1;
  for (int axis = rank() - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return numel() == 0;
    expected *= shape[axis];
  }
  return true;
}

Layout Layout::coalesced() const {
  Layout merged;
  merged.offset = offset;
  for (int axis = 0; axis < rank(); ++axis) {
    if (shape[axis] == 1) continue;
    if (merged.rank() > 0 && merged.strides[-1] == shape[axis] * strides[axis]) {
      merged.shape[-1] *= shape[axis];
      merged.strides[-1] = strides[axis];
    } else {
      merged.shape.push_back(shape[axis]);
      merged.strides.push_back(strides[axis]);
    }
  }
  return merged;
}

Layout Layout::permuted(const Shape& order) const {
  Layout result = *this;
  for (int axis = 0; axis < rank(); ++axis) {
    const int from = static_cast<int>(order[axis]);
    result.shape[axis] = shape[from];
    result.strides[axis] = strides[from];
  }
  return result;
}

Layout Layout::broadcast_to(const Shape& target) const {
  Layout result{target, target, offset};
  for (int axis = -target.rank(); axis < 0; ++axis) {
    result.strides[axis] = axis >= -rank() && shape[axis] == target[axis] ? strides[axis] : 0;
  }
  return result;
}

Layout Layout::narrowed(int axis, std::int64_t start, std::int64_t count, std::int64_t step) const {
  Layout result = *this;
  if (count > 0) result.offset += start * strides[axis];
  result.shape[axis] = count;
  if (count > 1) result.strides[axis] *= step;
  return result;
}

std::optional<Layout> Layout::reshaped(const Shape& target) const {
  Layout result = dense(target);
  result.offset = offset;
  if (is_dense()) return result;
  // Each target axis must fall within one run of evenly spaced elements.
  const Layout runs = coalesced();
  int run = runs.rank();
  std::int64_t left_in_run = 1;
  std::int64_t stride = 1;
  for (int axis = target.rank() - 1; axis >= 0; --axis) {
    if (left_in_run == 1 && target[axis] != 1) {
      --run;
      left_in_run = runs.shape[run];
      stride = runs.strides[run];
    }
    if (left_in_run % target[axis] != 0) return std::nullopt;
    result.strides[axis] = stride;
    stride *= target[axis];
    left_in_run /= target[axis];
  }
  return result;
}

Shape Layout::memory_order() const {
  Shape order;
  Shape movable;  // an axis of extent 1 or stride 0 says nothing about memory, and keeps its place
  for (int axis = 0; axis < rank(); ++axis) {
    order.push_back(axis);
    if (shape[axis] > 1 && strides[axis] > 0) movable.push_back(axis);
  }
  const auto axis_at = [&](int place) -> std::int64_t& { return order[static_cast<int>(movable[place])]; };
  const auto stride_at = [&](int place) { return strides[static_cast<int>(axis_at(place))]; };
  for (int next = 1; next < movable.rank(); ++next) {
    for (int place = next; place > 0 && stride_at(place - 1) < stride_at(place); --place) {
      std::swap(axis_at(place - 1), axis_at(place));
    }
  }
  return order;
}

Shape inverse_order(const Shape& order) {
  Shape inverse = order;
  for (int axis = 0; axis < order.rank(); ++axis) inverse[static_cast<int>(order[axis])] = axis;
  return inverse;
}

}  // namespace torshq::detail
