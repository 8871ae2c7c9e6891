#include "formats/scheme.hpp"

#include <iterator>

#include "base/bytes.hpp"
#include "base/error.hpp"

namespace torshq {
namespace detail {
namespace {

constexpr const char* kRangeNames[] = {"min_max", "moving_average", "percentile", "mse", "entropy"};

// The number at `position`, which moves past it and one more character. 0 if there is none, or it is too long.
int read_scheme_argument(const std::string& name, std::size_t& position) {
  position = name.find_first_not_of(' ', position);
  const std::size_t end = name.find_first_not_of("0123456789", position);
  if (end == std::string::npos || end - position > 9) return 0;
  int number = 0;
  for (; position < end; ++position) number = 10 * number + (name[position] - '0');
  ++position;
  return number;
}

}  // namespace
}  // namespace detail

Scheme::Scheme(Codes codes, Granularity granularity, int bits, int group_size)
    : codes_(codes == Codes::symmetric && bits == 1 ? Codes::binary : codes),
      granularity_(granularity),
      bits_(bits),
      group_size_(group_size) {
  if (codes != Codes::none && (bits < 1 || bits > 8)) detail::fail("Scheme: bits must be from 1 to 8, not ", bits);
  if (granularity == Granularity::group && group_size < 1) {
    detail::fail("Scheme: the group size must be positive, not ", group_size);
  }
}

Scheme Scheme::float32() { return {Codes::none, Granularity::tensor, 32}; }
Scheme Scheme::per_tensor_affine(int bits) { return {Codes::affine, Granularity::tensor, bits}; }
Scheme Scheme::per_tensor_symmetric(int bits) { return {Codes::symmetric, Granularity::tensor, bits}; }
Scheme Scheme::per_channel_affine(int bits) { return {Codes::affine, Granularity::channel, bits}; }
Scheme Scheme::per_channel_symmetric(int bits) { return {Codes::symmetric, Granularity::channel, bits}; }
Scheme Scheme::per_group(int bits, int group_size) { return {Codes::symmetric, Granularity::group, bits, group_size}; }
Scheme Scheme::ternary() { return {Codes::ternary, Granularity::channel, 2}; }
Scheme Scheme::binary() { return {Codes::binary, Granularity::channel, 1}; }

std::string Scheme::name() const {
  if (is_float()) return "float32";
  if (*this == ternary()) return "ternary";
  if (*this == binary()) return "binary";
  if (granularity_ == Granularity::group) return detail::text("per_group(", bits_, ", ", group_size_, ")");
  return detail::text(granularity_ == Granularity::tensor ? "per_tensor_" : "per_channel_",
                      codes_ == Codes::affine ? "affine(" : "symmetric(", bits_, ")");
}

Scheme Scheme::parse(const std::string& name) {
  for (const Scheme& plain : {float32(), ternary(), binary()}) {
    if (name == plain.name()) return plain;
  }
  const std::string kind = name.substr(0, name.find('('));
  std::size_t position = kind.size() + 1;
  const bool bare = kind.size() == name.size();
  const int bits = bare ? 8 : detail::read_scheme_argument(name, position);
  const bool has_size = !bare && bits > 0 && name[position - 1] == ',';
  const int size = has_size ? detail::read_scheme_argument(name, position) : 0;
  if (bare || (position == name.size() && name.back() == ')')) {
    if (has_size && kind == "per_group") return per_group(bits, size);
    if (!has_size && kind == "per_tensor_affine") return per_tensor_affine(bits);
    if (!has_size && kind == "per_tensor_symmetric") return per_tensor_symmetric(bits);
    if (!has_size && kind == "per_channel_affine") return per_channel_affine(bits);
    if (!has_size && kind == "per_channel_symmetric") return per_channel_symmetric(bits);
  }
  detail::fail_on_input(detail::excerpt(name),
                        " is not a scheme; those are float32, per_tensor_affine(bits), per_tensor_symmetric(bits), "
                        "per_channel_affine(bits), per_channel_symmetric(bits), per_group(bits, size), ternary and "
                        "binary");
}

std::int32_t Scheme::qmin() const {
  if (codes_ == Codes::affine) return 0;
  return codes_ == Codes::symmetric && bits_ < 8 ? -qmax() - 1 : -qmax();
}

std::int32_t Scheme::qmax() const {
  if (is_float()) detail::fail("Scheme: float32 has no codes");
  if (codes_ == Codes::affine) return (1 << bits_) - 1;
  return codes_ == Codes::symmetric ? (1 << (bits_ - 1)) - 1 : 1;
}

const char* range_name(Range range) { return detail::kRangeNames[static_cast<std::size_t>(range)]; }

Range parse_range(const std::string& name) {
  for (std::size_t index = 0; index < std::size(detail::kRangeNames); ++index) {
    if (name == detail::kRangeNames[index]) return static_cast<Range>(index);
  }
  detail::fail_on_input(detail::excerpt(name),
                        " is not a range method; those are min_max, moving_average, percentile, mse and entropy");
}

}  // namespace torshq
