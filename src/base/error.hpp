// Errors, and the text that goes into them.
#pragma once
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <type_traits>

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

// One part of a message. Numbers are written the same way in every locale.
struct Piece {
  Piece(const char* value) : text(value) {}
  Piece(const std::string& value) : text(value) {}
  Piece(char value) : text(1, value) {}
  Piece(double value);
  Piece(const Shape& value);
  Piece(const Device& value);
  Piece(DType value);
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer>, int> = 0>
  Piece(Integer value) : text(std::to_string(value)) {}
  std::string text;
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
