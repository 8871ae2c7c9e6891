#include "tensor/fields.hpp"

#include <algorithm>
#include <cstring>

#include "base/bytes.hpp"

namespace torshq::detail {

Attribute Attribute::of_real(std::string name, double value) { return {std::move(name), Kind::real, {value}}; }

Attribute Attribute::of_integer(std::string name, std::int64_t value) {
  return {std::move(name), Kind::integer, {}, {value}};
}

Attribute Attribute::of_string(std::string name, std::string value) {
  return {std::move(name), Kind::string, {}, {}, {std::move(value)}};
}

Attribute Attribute::of_integers(std::string name, std::vector<std::int64_t> values) {
  return {std::move(name), Kind::integers, {}, std::move(values)};
}

bool Attribute::operator==(const Attribute& other) const {
  return name == other.name && kind == other.kind && integers == other.integers && strings == other.strings &&
         reals.size() == other.reals.size() &&
         (reals.empty() || std::memcmp(reals.data(), other.reals.data(), reals.size() * sizeof(double)) == 0);
}

Attribute Fields::exchange(Attribute own) {
  if (!sets_) return attributes_.emplace_back(std::move(own));
  for (auto given = attributes_.begin(); given != attributes_.end(); ++given) {
    if (given->name != own.name) continue;
    const bool is_empty_list = given->kind == Attribute::Kind::integers && given->integers.empty();
    if (given->kind != own.kind && !(is_empty_list && own.kind == Attribute::Kind::reals)) break;
    own = std::move(*given);
    attributes_.erase(given);
    return own;
  }
  fail_on_input("the attribute '", own.name, "' is missing, or of another type");
}

bool Fields::is_given(const char* name) const {
  return sets_ && std::any_of(attributes_.begin(), attributes_.end(),
                              [&](const Attribute& given) { return given.name == name; });
}

std::int64_t Fields::whole(const char* name, std::int64_t value, std::int64_t lo, std::int64_t hi) {
  value = exchange(Attribute::of_integer(name, value)).integers[0];
  if (value < lo || value > hi) fail_on_input("the attribute '", name, "' cannot be ", value);
  return value;
}

int Fields::choose(const char* name, int value, const char* words) {
  std::vector<std::string> choices(1);
  for (const char* letter = words; *letter != 0; ++letter) {
    if (*letter == '|') {
      choices.emplace_back();
    } else {
      choices.back() += *letter;
    }
  }
  const std::string word = exchange(Attribute::of_string(name, choices[static_cast<std::size_t>(value)])).strings[0];
  if (!sets_) return value;
  const auto found = std::find(choices.begin(), choices.end(), word);
  if (word.empty() || found == choices.end()) fail_on_input("the attribute '", name, "' cannot be ", excerpt(word));
  return static_cast<int>(found - choices.begin());
}

Fields& Fields::operator()(const char* name, bool& value) {
  value = whole(name, value ? 1 : 0, 0, 1) != 0;
  return *this;
}

Fields& Fields::operator()(const char* name, std::int32_t& value) {
  value = static_cast<std::int32_t>(whole(name, value, INT32_MIN, INT32_MAX));
  return *this;
}

Fields& Fields::operator()(const char* name, std::uint32_t& value) {
  value = static_cast<std::uint32_t>(whole(name, value, 0, UINT32_MAX));
  return *this;
}

Fields& Fields::operator()(const char* name, std::int64_t& value) {
  value = whole(name, value, INT64_MIN, INT64_MAX);
  return *this;
}

Fields& Fields::operator()(const char* name, float& value) {
  value = static_cast<float>(exchange(Attribute::of_real(name, value)).reals[0]);
  return *this;
}

Fields& Fields::operator()(const char* name, std::optional<Scalar>& value) {
  for (const Attribute& given : attributes_) {
    if (sets_ && given.name == name) value = given.kind == Attribute::Kind::real ? Scalar(0.0) : Scalar(0);
  }
  if (!value) return *this;
  value = value->is_integer() ? Scalar(whole(name, value->integer(), INT64_MIN, INT64_MAX))
                              : Scalar(exchange(Attribute::of_real(name, value->real())).reals[0]);
  return *this;
}

Fields& Fields::operator()(const char* name, Scalar& value) {
  std::optional<Scalar> present = value;
  (*this)(name, present);
  value = present.value_or(value);
  return *this;
}

Fields& Fields::operator()(const char* name, DType& value) {
  return (*this)(name, value, "f32|f16|bf16|i8|u8|i32|i64|boolean");
}

Fields& Fields::operator()(const char* name, std::vector<std::int64_t>& values) {
  values = exchange(Attribute::of_integers(name, values)).integers;
  return *this;
}

Fields& Fields::operator()(const char* name, Shape& values) {
  values = exchange(Attribute::of_integers(name, {values.begin(), values.end()})).integers;
  return *this;
}

Fields& Fields::operator()(const char* name, std::int32_t (&pair)[2]) {
  Shape both = {pair[0], pair[1]};
  (*this)(name, both);
  for (int axis = 0; axis < 2; ++axis) {
    if (both.rank() != 2 || both[axis] < INT32_MIN || both[axis] > INT32_MAX) {
      fail_on_input("the attribute '", name, "' cannot be ", both);
    }
    pair[axis] = static_cast<std::int32_t>(both[axis]);
  }
  return *this;
}

Fields& Fields::operator()(const char* name, std::vector<double>& values) {
  values = exchange({name, Attribute::Kind::reals, values}).reals;
  return *this;
}

}  // namespace torshq::detail
