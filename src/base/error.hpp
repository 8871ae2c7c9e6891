// Errors, and the text that goes into them.
#pragma once
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "base/inline.hpp"

namespace torshq {

// what() names the op, layer or file, the cause, and the values.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Shape;
class Device;
enum class DType;

namespace detail {

// One part of a message. It only refers to its value, which keeps the code at each of the many calls small. Numbers are
// written the same way in every locale.
class Piece {
 public:
  Piece(const char* value) : kind_(Kind::literal), address_(value) {}
  Piece(const std::string& value) : kind_(Kind::string), address_(&value) {}
  Piece(const Shape& value) : kind_(Kind::shape), address_(&value) {}
  Piece(const Device& value) : kind_(Kind::device), address_(&value) {}
  TORSHQ_INLINE Piece(double value) : kind_(Kind::real), real_(value) {}
  Piece(char value) : kind_(Kind::character), whole_(static_cast<unsigned char>(value)) {}
  Piece(DType value) : kind_(Kind::dtype), whole_(static_cast<std::uint64_t>(value)) {}
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  Piece(Integer value)
      : kind_(std::is_signed_v<Integer> ? Kind::integer : Kind::natural), whole_(static_cast<std::uint64_t>(+value)) {}

  void append_to(std::string& message) const;

 private:
  enum class Kind { literal, string, shape, device, real, character, dtype, integer, natural };
  Kind kind_;
  union {
    const void* address_;
    double real_;
    std::uint64_t whole_;
  };
};

std::string join_pieces(std::initializer_list<Piece> pieces);
[[noreturn]] void raise(std::initializer_list<Piece> pieces);

template <class... Parts>
std::string text(const Parts&... parts) {
  return join_pieces({parts...});
}

// The one way in which the library reports an error.
template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  raise({parts...});
}

// `value` with this many decimals, and a point in every locale.
std::string fixed(double value, int decimals);
// "812 B", "12.4 KB", "3.1 MB", in powers of 1000.
std::string byte_count(std::uint64_t bytes);

}  // namespace detail
}  // namespace torshq
