#include "base/error.hpp"

#include <cstdio>

#include "base/device.hpp"
#include "base/dtype.hpp"
#include "base/shape.hpp"

namespace torshq::detail {
namespace {

// printf writes the locale's decimal separator, which may be several bytes long.
std::string with_decimal_point(const char* printed) {
  std::string result;
  for (const char* at = printed; *at != 0; ++at) {
    const bool plain = (*at >= '0' && *at <= '9') || (*at >= 'a' && *at <= 'z') || *at == '-' || *at == '+';
    if (plain) {
      result += *at;
    } else if (result.empty() || result.back() != '.') {
      result += '.';
    }
  }
  return result;
}

}  // namespace

Piece::Piece(double value) {
  char printed[48];
  std::snprintf(printed, sizeof printed, "%g", value);
  text = with_decimal_point(printed);
}
Piece::Piece(const Shape& value) : text(value.str()) {}
Piece::Piece(const Device& value) : text(value.str()) {}
Piece::Piece(DType value) : text(dtype_name(value)) {}

std::string join_pieces(std::initializer_list<Piece> pieces) {
  std::string joined;
  for (const Piece& piece : pieces) joined += piece.text;
  return joined;
}

void raise(std::initializer_list<Piece> pieces) { throw Error(join_pieces(pieces)); }

std::string fixed(double value, int decimals) {
  char printed[400];
  std::snprintf(printed, sizeof printed, "%.*f", decimals, value);
  return with_decimal_point(printed);
}

std::string byte_count(std::uint64_t bytes) {
  if (bytes < 1000) return text(bytes, " B");
  double amount = static_cast<double>(bytes) / 1000;
  for (const char* unit : {" KB", " MB", " GB"}) {
    if (amount < 999.95) return fixed(amount, 1) + unit;
    amount /= 1000;
  }
  return fixed(amount, 1) + " TB";
}

}  // namespace torshq::detail
