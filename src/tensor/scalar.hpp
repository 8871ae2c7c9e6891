// Small argument types that let one declaration take what callers naturally write.
#pragma once
#include <cstdint>
#include <initializer_list>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/inline.hpp"

namespace torshq {

// A number beside a tensor. As in PyTorch it takes the tensor's dtype, except that a real number makes the result of an
// integer tensor f32.
class Scalar {
 public:
  template <class Number, std::enable_if_t<std::is_arithmetic_v<Number>, int> = 0>
  TORSHQ_INLINE constexpr Scalar(Number value)
      : real_(static_cast<double>(value)), is_integer_(std::is_integral_v<Number>) {
    if constexpr (std::is_integral_v<Number>) integer_ = static_cast<std::int64_t>(value);
  }

  constexpr bool is_integer() const { return is_integer_; }
  TORSHQ_INLINE constexpr double real() const { return real_; }
  constexpr std::int64_t integer() const { return integer_; }  // 0 for a real number

 private:
  double real_;
  std::int64_t integer_ = 0;
  bool is_integer_;
};

// One axis, or a list. A negative axis counts from the end, and an empty list names none.
class Axes {
 public:
  Axes(int axis) : axes_{axis} {}
  Axes(std::initializer_list<int> axes) : axes_(axes) {}
  Axes(std::vector<int> axes) : axes_(std::move(axes)) {}

  const std::vector<int>& list() const { return axes_; }

 private:
  std::vector<int> axes_;
};

}  // namespace torshq
