// The extents of a tensor's axes.
#pragma once
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <vector>

#include "base/inline.hpp"

namespace torshq {

class Shape {
 public:
  static constexpr int kMaxRank = 8;

  TORSHQ_INLINE Shape() = default;
  TORSHQ_INLINE Shape(std::initializer_list<std::int64_t> extents) {
    for (const std::int64_t extent : extents) push_back(extent);
  }
  TORSHQ_INLINE Shape(const std::vector<std::int64_t>& extents) {
    for (const std::int64_t extent : extents) push_back(extent);
  }

  std::size_t size() const { return static_cast<std::size_t>(rank_); }
  int rank() const { return rank_; }
  bool empty() const { return rank_ == 0; }
  // A negative axis counts from the end.
  std::int64_t operator[](int axis) const { return extents_[position(axis)]; }
  std::int64_t& operator[](int axis) { return extents_[position(axis)]; }
  const std::int64_t* begin() const { return extents_; }
  const std::int64_t* end() const { return extents_ + rank_; }

  std::int64_t numel() const {
    std::int64_t product = 1;
    for (const std::int64_t extent : *this) product *= extent;
    return product;
  }

  void push_back(std::int64_t extent) {
    if (rank_ == kMaxRank) too_many_axes();
    extents_[rank_++] = extent;
  }

  bool operator==(const Shape& other) const {
    if (rank_ != other.rank_) return false;
    for (int axis = 0; axis < rank_; ++axis) {
      if (extents_[axis] != other.extents_[axis]) return false;
    }
    return true;
  }
  bool operator!=(const Shape& other) const { return !(*this == other); }

  std::string str() const;  // "[2, 3]"

 private:
  int position(int axis) const {
    if (axis < -rank_ || axis >= rank_) no_such_axis(axis);
    return axis < 0 ? axis + rank_ : axis;
  }
  [[noreturn]] void no_such_axis(int axis) const;
  [[noreturn]] static void too_many_axes();

  std::int64_t extents_[kMaxRank] = {};
  int rank_ = 0;
};

namespace detail {

constexpr std::int64_t divide_up(std::int64_t value, std::int64_t unit) { return (value + unit - 1) / unit; }
constexpr std::int64_t round_up(std::int64_t value, std::int64_t unit) { return divide_up(value, unit) * unit; }

// The axes [first, last) of a shape.
Shape sub_shape(const Shape& shape, int first, int last);
Shape joined(const Shape& front, const Shape& back);
// Refuses negative extents, and element counts whose bytes could not be addressed.
void check_extents(const char* op, const Shape& shape);
// The axis as a position from the front.
int checked_axis(const char* op, int axis, const Shape& shape);
Shape broadcast_shapes(const char* op, const Shape& a, const Shape& b);

}  // namespace detail
}  // namespace torshq
