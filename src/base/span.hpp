// Arguments that refer to the caller's objects and own nothing.
#pragma once
#include <cstddef>
#include <initializer_list>
#include <type_traits>
#include <utility>

namespace torshq::detail {

template <class T>
class Span {
 public:
  Span() = default;
  Span(const T* first, std::size_t count) : first_(first), count_(count) {}
  // The list lives until the end of the caller's statement, so this form is for arguments alone.
  Span(const std::initializer_list<T>& list) : Span(list.begin(), list.size()) {}
  template <
      class Container,
      std::enable_if_t<std::is_convertible_v<decltype(std::declval<const Container&>().data()), const T*>, int> = 0>
  Span(const Container& container) : Span(container.data(), container.size()) {}

  const T* data() const { return first_; }
  std::size_t size() const { return count_; }
  bool empty() const { return count_ == 0; }
  const T& operator[](std::size_t index) const { return first_[index]; }
  const T* begin() const { return first_; }
  const T* end() const { return first_ + count_; }
  Span from(std::size_t index) const { return {first_ + index, count_ - index}; }

 private:
  const T* first_ = nullptr;
  std::size_t count_ = 0;
};

template <class Signature>
class FunctionRef;

template <class Result, class... Args>
class FunctionRef<Result(Args...)> {
 public:
  template <class Callable, std::enable_if_t<std::is_invocable_v<const Callable&, Args...>, int> = 0>
  FunctionRef(const Callable& callable)
      : callable_(&callable), call_([](const void* target, Args... args) -> Result {
          return (*static_cast<const Callable*>(target))(std::forward<Args>(args)...);
        }) {}

  Result operator()(Args... args) const { return call_(callable_, std::forward<Args>(args)...); }

 private:
  const void* callable_;
  Result (*call_)(const void*, Args...);
};

}  // namespace torshq::detail
