// The C library rounds correctly, and the decimal separator is all that it takes from the locale. So it is never shown
// one, and the one that it writes is passed over.
#include "io/decimal.hpp"

#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <cstdlib>

#include "base/half.hpp"

namespace torshq::detail {
namespace {

// A non-negative value, rounded to `precision` significant digits.
std::string rounded_decimal(double magnitude, int precision) {
  char printed[64];
  std::snprintf(printed, sizeof printed, "%.*e", precision - 1, magnitude);
  const std::string_view whole = printed;
  const std::size_t mark = whole.rfind('e');
  std::string digits;
  for (const char letter : whole.substr(0, mark)) {
    if (letter >= '0' && letter <= '9') digits += letter;
  }
  const long exponent = std::strtol(printed + mark + 1, nullptr, 10);

  if (exponent < -6 || exponent > 14) {
    if (digits.size() > 1) digits.insert(1, ".");
    return digits + "e" + std::to_string(exponent);
  }
  if (exponent < 0) return "0." + std::string(static_cast<std::size_t>(-exponent - 1), '0') + digits;
  const auto before_point = static_cast<std::size_t>(exponent) + 1;
  if (digits.size() > before_point) return digits.insert(before_point, ".");
  return digits.append(before_point - digits.size(), '0');
}

template <class Real>
std::string shortest_decimal_of(Real value) {
  constexpr int kAlwaysEnough = 17;
  const bool negative = bit_cast<std::int64_t>(static_cast<double>(value)) < 0;
  if (value == 0) return negative ? "-0.0" : "0";  // "-0" would be read as an integer, and lose its sign
  const Real magnitude = negative ? -value : value;
  for (int precision = 1;; ++precision) {
    const std::string written = rounded_decimal(magnitude, precision);
    if (static_cast<Real>(decimal_to_double(written)) == magnitude || precision == kAlwaysEnough) {
      return negative ? "-" + written : written;
    }
  }
}

}  // namespace

double decimal_to_double(std::string_view number) {
  constexpr long long kFarOutOfRange = 1LL << 60;
  const std::size_t mark = std::min(number.find_first_of("eE"), number.size());
  long long exponent = 0;
  if (mark < number.size()) {
    const long long written = std::strtoll(std::string(number.substr(mark + 1)).c_str(), nullptr, 10);
    exponent = std::clamp(written, -kFarOutOfRange, kFarOutOfRange);
  }
  std::string digits(number.substr(0, mark));
  if (const std::size_t point = digits.find('.'); point != std::string::npos) {
    digits.erase(point, 1);
    exponent -= static_cast<long long>(digits.size() - point);
  }
  return std::strtod((digits + "e" + std::to_string(exponent)).c_str(), nullptr);
}

std::string shortest_decimal(double value) { return shortest_decimal_of(value); }
std::string shortest_decimal(float value) { return shortest_decimal_of(value); }

}  // namespace torshq::detail
