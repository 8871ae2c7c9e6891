// Between doubles and decimal text, exactly, and the same in every locale.
#pragma once
#include <string>
#include <string_view>

namespace torshq::detail {

// The double nearest to `number`, which must be well formed: [-]digits[.digits][e[+|-]digits]. Infinite if too large.
double decimal_to_double(std::string_view number);

// The fewest digits that read back as this finite value: "1200", "0.5", "1e-7".
std::string shortest_decimal(double value);
// Likewise, when read as a double and then rounded to a float.
std::string shortest_decimal(float value);

}  // namespace torshq::detail
