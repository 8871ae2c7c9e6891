#include "formats/scheme.hpp"

#include <algorithm>
#include <iterator>

#include "base/bytes.hpp"
#include "base/error.hpp"
#include "formats/number_format.hpp"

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

Scheme scheme_in_family(const std::string& family, int bits, int group_size = 0) {
  int fewest = 32, most = 0;
  for (const NumberFormat& format : NumberFormat::all()) {
    if (family != format.family) continue;
    if (bits >= format.fewest_bits && bits <= format.most_bits) return format.scheme(bits, group_size);
    fewest = std::min(fewest, format.fewest_bits);
    most = std::max(most, format.most_bits);
  }
  fail("Scheme: bits must be from ", fewest, " to ", most, ", not ", bits);
}

std::string scheme_names() {
  std::string names;
  for (const NumberFormat& format : NumberFormat::all()) {
    const std::string name =
        *format.word != 0 ? format.word : text(format.family, format.has_groups() ? "(bits, size)" : "(bits)");
    if (names.find(name) == std::string::npos) names += (names.empty() ? "" : ", ") + name;
  }
  return names.replace(names.rfind(", "), 2, " and ");
}

}  // namespace
}  // namespace detail

Scheme::Scheme(const detail::NumberFormat& format, int bits, int group_size)
    : format_(&format), bits_(bits), group_size_(group_size) {
  if (format.has_groups() && group_size < 1) detail::fail("Scheme: the group size must be positive, not ", group_size);
}

Scheme Scheme::float32() { return detail::NumberFormat::all()[0].scheme(32); }
Scheme Scheme::per_tensor_affine(int bits) { return detail::scheme_in_family("per_tensor_affine", bits); }
Scheme Scheme::per_tensor_symmetric(int bits) { return detail::scheme_in_family("per_tensor_symmetric", bits); }
Scheme Scheme::per_channel_affine(int bits) { return detail::scheme_in_family("per_channel_affine", bits); }
Scheme Scheme::per_channel_symmetric(int bits) { return detail::scheme_in_family("per_channel_symmetric", bits); }
Scheme Scheme::per_group(int bits, int group_size) { return detail::scheme_in_family("per_group", bits, group_size); }
Scheme Scheme::signed_groups(int bits, int group_size) {
  return detail::scheme_in_family("signed_groups", bits, group_size);
}
Scheme Scheme::uneven_groups(int bits, int group_size) {
  return detail::scheme_in_family("uneven_groups", bits, group_size);
}
Scheme Scheme::nested_groups(int bits, int group_size) {
  return detail::scheme_in_family("nested_groups", bits, group_size);
}
Scheme Scheme::offset_groups(int bits, int group_size) {
  return detail::scheme_in_family("offset_groups", bits, group_size);
}
Scheme Scheme::ternary() { return parse("ternary"); }
Scheme Scheme::binary() { return parse("binary"); }

Scheme::Codes Scheme::codes() const { return format_->levels.kind; }
Scheme::Granularity Scheme::granularity() const { return format_->scales.granularity; }

std::string Scheme::name() const {
  if (*format_->word != 0) return format_->word;
  return detail::text(format_->family, "(", bits_, format_->has_groups() ? detail::text(", ", group_size_) : "", ")");
}

Scheme Scheme::parse(const std::string& name) {
  const std::string family = name.substr(0, name.find('('));
  std::size_t position = family.size() + 1;
  const bool bare = family.size() == name.size();
  const int bits = bare ? 8 : detail::read_scheme_argument(name, position);
  const bool has_size = !bare && bits > 0 && name[position - 1] == ',';
  const int size = has_size ? detail::read_scheme_argument(name, position) : 0;
  const bool well_formed = !family.empty() && (bare || (position == name.size() && name.back() == ')'));
  for (const detail::NumberFormat& format : detail::NumberFormat::all()) {
    if (well_formed && name == format.word) return format.scheme(format.most_bits);
    if (well_formed && family == format.family && has_size == format.has_groups()) {
      return detail::scheme_in_family(family, bits, size);
    }
  }
  detail::fail_on_input(detail::excerpt(name), " is not a scheme; those are ", detail::scheme_names());
}

std::int32_t Scheme::qmin() const {
  if (is_float()) detail::fail("Scheme: float32 has no codes");
  return format_->levels.least(bits_);
}

std::int32_t Scheme::qmax() const {
  if (is_float()) detail::fail("Scheme: float32 has no codes");
  return format_->levels.greatest(bits_);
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
