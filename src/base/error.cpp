#include "base/error.hpp"

#include <cstdio>

#include "base/device.hpp"
#include "base/dtype.hpp"
#include "base/host.hpp"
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

std::string shortened(double value) {
  char printed[48];
  std::snprintf(printed, sizeof printed, "%g", value);
  return with_decimal_point(printed);
}

}  // namespace

void Piece::append_to(std::string& message) const {
  switch (kind_) {
    case Kind::literal: message += static_cast<const char*>(address_); break;
    case Kind::string: message += *static_cast<const std::string*>(address_); break;
    case Kind::shape: message += static_cast<const Shape*>(address_)->str(); break;
    case Kind::device: message += static_cast<const Device*>(address_)->str(); break;
    case Kind::real: message += shortened(real_); break;
    case Kind::character: message += static_cast<char>(whole_); break;
    case Kind::dtype: message += dtype_name(static_cast<DType>(whole_)); break;
    case Kind::integer: message += std::to_string(static_cast<std::int64_t>(whole_)); break;
    case Kind::natural: message += std::to_string(whole_); break;
  }
}

std::string join_pieces(std::initializer_list<Piece> pieces) {
  std::string joined;
  for (const Piece& piece : pieces) piece.append_to(joined);
  return joined;
}

void raise(std::initializer_list<Piece> pieces) {
  const std::string message = join_pieces(pieces);
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  throw Error(message);
#else
  stop_with_error(message);
#endif
}

std::string fixed(double value, int decimals) {
  char printed[400];
  std::snprintf(printed, sizeof printed, "%.*f", decimals, value);
  const std::string digits = with_decimal_point(printed);
  return digits[0] == '-' && digits.find_first_not_of("-0.") == std::string::npos ? digits.substr(1) : digits;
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
