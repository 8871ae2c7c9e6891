// A vector that keeps its first few elements in place, so that a small op allocates nothing for them.
#pragma once
#include <cstddef>
#include <initializer_list>
#include <new>
#include <utility>

namespace torshq::detail {

template <class T, std::size_t kInPlace>
class SmallVector {
 public:
  SmallVector() {}  // NOLINT(modernize-use-equals-default): value-initialization must not clear the storage
  // These delegate, so that the destructor runs if they throw.
  SmallVector(std::initializer_list<T> values) : SmallVector() { append(values); }
  SmallVector(const SmallVector& other) : SmallVector() { append(other); }
  SmallVector(SmallVector&& other) noexcept { take(other); }
  // Not one by-value noexcept form: Clang would make an owner's copy assignment noexcept too, though the copy can
  // throw.
  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) *this = SmallVector(other);
    return *this;
  }
  SmallVector& operator=(SmallVector&& other) noexcept {
    if (this == &other) return *this;
    release();
    take(other);
    return *this;
  }
  ~SmallVector() { release(); }

  T* data() { return first_; }
  const T* data() const { return first_; }
  std::size_t size() const { return count_; }
  bool empty() const { return count_ == 0; }
  T& operator[](std::size_t index) { return first_[index]; }
  const T& operator[](std::size_t index) const { return first_[index]; }
  T& back() { return first_[count_ - 1]; }
  const T& back() const { return first_[count_ - 1]; }
  T* begin() { return first_; }
  T* end() { return first_ + count_; }
  const T* begin() const { return first_; }
  const T* end() const { return first_ + count_; }

  void push_back(T value) {
    if (count_ == capacity_) reserve(2 * capacity_);
    new (first_ + count_) T(std::move(value));
    ++count_;
  }

  // The arguments must not refer to an element.
  template <class... Args>
  T& emplace_back(Args&&... args) {
    if (count_ == capacity_) reserve(2 * capacity_);
    T* element = new (first_ + count_) T(std::forward<Args>(args)...);
    ++count_;
    return *element;
  }

  void reserve(std::size_t capacity) {
    if (capacity <= capacity_) return;
    T* larger = static_cast<T*>(::operator new(capacity * sizeof(T)));
    move_elements_to(larger);
    if (first_ != in_place()) ::operator delete(first_);
    first_ = larger;
    capacity_ = capacity;
  }

  void grow_to(std::size_t count) {
    if (count > capacity_) reserve(count > 2 * capacity_ ? count : 2 * capacity_);
    while (count_ < count) emplace_back();
  }

  template <class Range>
  void append(const Range& values) {
    for (const T& value : values) push_back(value);
  }

  void clear() noexcept {
    while (count_ > 0) first_[--count_].~T();
  }

 private:
  T* in_place() { return reinterpret_cast<T*>(storage_); }

  void move_elements_to(T* target) noexcept {
    for (std::size_t index = 0; index < count_; ++index) {
      new (target + index) T(std::move(first_[index]));
      first_[index].~T();
    }
  }

  void release() noexcept {
    clear();
    if (first_ != in_place()) ::operator delete(first_);
    first_ = in_place();
    capacity_ = kInPlace;
  }

  void take(SmallVector& other) noexcept {
    if (other.first_ == other.in_place()) {
      other.move_elements_to(first_);
    } else {
      first_ = std::exchange(other.first_, other.in_place());
      capacity_ = std::exchange(other.capacity_, kInPlace);
    }
    count_ = std::exchange(other.count_, 0);
  }

  alignas(T) unsigned char storage_[kInPlace * sizeof(T)];
  T* first_ = in_place();
  std::size_t count_ = 0;
  std::size_t capacity_ = kInPlace;
};

}  // namespace torshq::detail
