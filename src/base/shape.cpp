#include "base/shape.hpp"

#include "base/error.hpp"

namespace torshq {

std::string Shape::str() const {
  std::string result = "[";
  for (int axis = 0; axis < rank_; ++axis) result += detail::text(axis > 0 ? ", " : "", extents_[axis]);
  return result + "]";
}

void Shape::no_such_axis(int axis) const { detail::fail("shape ", *this, " has no axis ", axis); }

void Shape::too_many_axes() { detail::fail("a shape can have at most ", kMaxRank, " axes"); }

namespace detail {

Shape sub_shape(const Shape& shape, int first, int last) {
  Shape part;
  for (int axis = first; axis < last; ++axis) part.push_back(shape[axis]);
  return part;
}

Shape joined(const Shape& front, const Shape& back) {
  Shape whole = front;
  for (const std::int64_t extent : back) whole.push_back(extent);
  return whole;
}

void check_extents(const char* op, const Shape& shape) {
  constexpr double kMostElements = 0x1p59;
  double product = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0) fail(op, ": shape ", shape, " has a negative extent");
    if (extent > 0) product *= static_cast<double>(extent);
  }
  if (product > kMostElements) fail(op, ": shape ", shape, " has too many elements");
}

int checked_axis(const char* op, int axis, const Shape& shape) {
  if (axis < -shape.rank() || axis >= shape.rank()) fail(op, ": axis ", axis, " is out of range for shape ", shape);
  return axis < 0 ? axis + shape.rank() : axis;
}

Shape broadcast_shapes(const char* op, const Shape& a, const Shape& b) {
  if (a == b) return a;
  const bool a_is_longer = a.rank() >= b.rank();
  Shape result = a_is_longer ? a : b;
  const Shape& shorter = a_is_longer ? b : a;
  for (int axis = -shorter.rank(); axis < 0; ++axis) {
    if (result[axis] == 1) {
      result[axis] = shorter[axis];
    } else if (shorter[axis] != 1 && shorter[axis] != result[axis]) {
      fail(op, ": shapes ", a, " and ", b, " do not broadcast");
    }
  }
  check_extents(op, result);
  return result;
}

}  // namespace detail
}  // namespace torshq
