// The tensor: a cheap handle to a value that never changes.
#pragma once
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include "base/device.hpp"
#include "base/dtype.hpp"
#include "base/error.hpp"
#include "base/shape.hpp"
#include "tensor/scalar.hpp"

namespace torshq {
namespace detail {
struct Handle;
struct TensorAccess;
}  // namespace detail

// Copies share one identity: one gradient, and whatever assign() gives any of them.
class Tensor {
 public:
  Tensor() = default;  // undefined: stands for "no bias"

  bool defined() const { return handle_ != nullptr; }
  bool is_same(const Tensor& other) const { return handle_ == other.handle_; }
  Shape shape() const;
  int rank() const;
  std::int64_t size(int axis) const;  // a negative axis counts from the end
  std::int64_t numel() const;
  DType dtype() const;
  Device device() const;
  bool is_computed() const;

  Tensor to(Device device) const;
  Tensor to(DType dtype) const;
  // The present value under a new identity, through which no gradient flows.
  Tensor detach() const;

  // Reads compute what the tensor needs, and give its elements in row-major order.
  template <class T = float>
  std::vector<T> to_vector() const;
  template <class T = float>
  T item() const;
  void copy_to(void* memory) const;  // numel() elements of dtype()
  std::string str() const;

  // Takes a value of the same shape, dtype and device. Whatever was built from the old value keeps it. Never recorded.
  void assign(const Tensor& value);

  bool is_parameter() const;
  // Whether a tape computes this parameter's gradient. Turn it off to freeze the parameter.
  bool requires_grad() const;
  void set_requires_grad(bool required);
  std::optional<Tensor> grad() const;  // empty before the first backward, and after clear_grad()
  void clear_grad();

 private:
  friend struct detail::TensorAccess;
  void read_as(DType dtype, void* memory) const;
  void require_one_element() const;
  template <class T, class Stored>
  std::vector<T> read_through(DType dtype) const;

  std::shared_ptr<detail::Handle> handle_;
};
using Tensors = std::vector<Tensor>;

template <class Traits>
std::basic_ostream<char, Traits>& operator<<(std::basic_ostream<char, Traits>& stream, const Tensor& tensor) {
  return stream << tensor.str().c_str();
}

template <class T, class Stored>
std::vector<T> Tensor::read_through(DType dtype) const {
  std::vector<Stored> stored(static_cast<std::size_t>(numel()));
  read_as(dtype, stored.data());
  if constexpr (std::is_same_v<T, Stored>) {
    return stored;
  } else {
    std::vector<T> values(stored.size());
    for (std::size_t index = 0; index < stored.size(); ++index) values[index] = static_cast<T>(stored[index]);
    return values;
  }
}

extern template std::vector<float> Tensor::read_through<float, float>(DType dtype) const;
extern template std::vector<std::int64_t> Tensor::read_through<std::int64_t, std::int64_t>(DType dtype) const;

template <class T>
std::vector<T> Tensor::to_vector() const {
  static_assert(std::is_arithmetic_v<T>, "a tensor's elements are read as numbers");
  if constexpr (std::is_same_v<T, float>) {
    return read_through<T, float>(DType::f32);
  } else if constexpr (std::is_same_v<T, bool>) {
    return read_through<T, std::uint8_t>(DType::boolean);
  } else if constexpr (std::is_floating_point_v<T>) {
    return is_floating(dtype()) ? read_through<T, float>(DType::f32) : read_through<T, std::int64_t>(DType::i64);
  } else if constexpr (sizeof(T) == 1) {
    return read_through<T, T>(std::is_signed_v<T> ? DType::i8 : DType::u8);
  } else {
    return read_through<T, std::int64_t>(DType::i64);
  }
}

template <class T>
T Tensor::item() const {
  require_one_element();
  return to_vector<T>()[0];
}

}  // namespace torshq
