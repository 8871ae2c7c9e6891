// JSON values and their writer.
#include "io/json.hpp"

#include <algorithm>
#include <climits>
#include <cmath>

#include "base/bytes.hpp"
#include "base/half.hpp"
#include "io/decimal.hpp"

namespace torshq::detail {
namespace {

void write_json_string(std::string& out, std::string_view rest) {
  constexpr std::string_view kEscaped = "\"\\\b\f\n\r\t";
  out += '"';
  while (!rest.empty()) {
    const auto lead = static_cast<std::uint8_t>(rest[0]);
    const std::size_t length = utf8_length(rest);
    if (const std::size_t escape = kEscaped.find(rest[0]); escape != std::string_view::npos) {
      out += {'\\', "\"\\bfnrt"[escape]};
    } else if (lead < 0x20 || lead == '<') {
      out += "\\u00" + hex_digits(lead);
    } else {
      out += length == 0 ? std::string_view("\xEF\xBF\xBD") : rest.substr(0, length);
    }
    rest.remove_prefix(std::max<std::size_t>(length, 1));
  }
  out += '"';
}

void start_json_line(std::string& out, int indent, int depth) {
  if (indent > 0) out.append("\n").append(static_cast<std::size_t>(indent) * static_cast<std::size_t>(depth), ' ');
}

}  // namespace

Json::Json(double value) : kind_(Kind::real), bits_(bit_cast<std::uint64_t>(value)) {
  if (!std::isfinite(value)) fail_on_input("JSON cannot hold the number ", value);
}

Json::Json(float value) : Json(std::isfinite(value) ? decimal_to_double(shortest_decimal(value)) : double{value}) {}

Json Json::array() {
  Json result;
  result.kind_ = Kind::array;
  return result;
}

Json Json::object() {
  Json result;
  result.kind_ = Kind::object;
  return result;
}

void Json::require(bool holds, const char* expected, std::string_view what) const {
  if (holds) return;
  std::string found = is_array() ? "an array" : "an object";
  if (!is_array() && !is_object()) found = is_string() ? "the string " + excerpt(string_) : dump();
  fail_on_input(what.empty() ? "a JSON value" : std::string(what), " should be ", expected, ", but is ", found);
}

bool Json::as_bool(std::string_view what) const {
  require(is_bool(), "true or false", what);
  return bits_ != 0;
}

int Json::as_int(std::string_view what) const {
  const std::int64_t value = as_int64(what);
  require(value >= INT_MIN && value <= INT_MAX, "an integer of 32 bits", what);
  return static_cast<int>(value);
}

std::int64_t Json::as_int64(std::string_view what) const {
  require(is_integer(), "an integer", what);
  require(negative_ || bits_ <= INT64_MAX, "an integer below 2^63", what);
  return static_cast<std::int64_t>(bits_);
}

std::uint64_t Json::as_uint64(std::string_view what) const {
  require(is_integer() && !negative_, "a non-negative integer", what);
  return bits_;
}

double Json::as_double(std::string_view what) const {
  require(is_number(), "a number", what);
  if (!is_integer()) return bit_cast<double>(bits_);
  return negative_ ? static_cast<double>(static_cast<std::int64_t>(bits_)) : static_cast<double>(bits_);
}

float Json::as_float(std::string_view what) const {
  constexpr double kRoundsToInfinity = 0x1.ffffffp127;
  const double value = as_double(what);
  require(std::fabs(value) < kRoundsToInfinity, "a number within the range of f32", what);
  return static_cast<float>(value);
}

const std::string& Json::as_string(std::string_view what) const {
  require(is_string(), "a string", what);
  return string_;
}

const std::vector<Json>& Json::as_array(std::string_view what) const {
  require(is_array(), "an array", what);
  return values_;
}

const std::vector<std::string>& Json::keys(std::string_view what) const {
  require(is_object(), "an object", what);
  return keys_;
}

const std::vector<Json>& Json::values(std::string_view what) const {
  require(is_object(), "an object", what);
  return values_;
}

const Json* Json::find(std::string_view key) const {
  if (!is_object()) require(false, text("an object with the key ", excerpt(key)).c_str(), {});
  const auto found = std::find(keys_.begin(), keys_.end(), key);
  return found == keys_.end() ? nullptr : values_.data() + (found - keys_.begin());
}

const Json& Json::at(std::string_view key) const {
  const Json* const found = find(key);
  if (found == nullptr) fail_on_input("the key ", excerpt(key), " is missing");
  return *found;
}

Json& Json::push(Json value) {
  require(is_array(), "an array", {});
  values_.push_back(std::move(value));
  return *this;
}

Json& Json::set(std::string key, Json value) {
  const Json* const found = find(key);
  if (found == nullptr) return add(std::move(key), std::move(value));
  values_[static_cast<std::size_t>(found - values_.data())] = std::move(value);
  return *this;
}

Json& Json::add(std::string key, Json value) {
  require(is_object(), "an object", {});
  // Room for the key comes first, so that a failed allocation leaves as many keys as values.
  if (keys_.size() == keys_.capacity()) keys_.reserve(2 * keys_.size() + 1);
  values_.push_back(std::move(value));
  keys_.push_back(std::move(key));
  return *this;
}

bool Json::operator==(const Json& other) const {
  if (is_number() && other.is_number() && !(is_integer() && other.is_integer()))
    return as_double() == other.as_double();
  if (kind_ != other.kind_ || values_.size() != other.values_.size()) return false;
  if (keys_ == other.keys_) {
    return negative_ == other.negative_ && bits_ == other.bits_ && string_ == other.string_ && values_ == other.values_;
  }
  for (std::size_t index = 0; index < keys_.size(); ++index) {
    const Json* const match = other.find(keys_[index]);
    if (match == nullptr || *match != values_[index]) return false;
  }
  return true;
}

std::string Json::dump(int indent) const {
  std::string out;
  write(out, indent, 0);
  return out;
}

void Json::write(std::string& out, int indent, int depth) const {
  switch (kind_) {
    case Kind::null: out += "null"; return;
    case Kind::boolean: out += as_bool() ? "true" : "false"; return;
    case Kind::integer: out += negative_ ? std::to_string(as_int64()) : std::to_string(bits_); return;
    case Kind::real: out += shortest_decimal(as_double()); return;
    case Kind::string: write_json_string(out, string_); return;
    case Kind::array:
    case Kind::object: break;
  }
  out += is_array() ? '[' : '{';
  for (std::size_t index = 0; index < values_.size(); ++index) {
    if (index > 0) out += ',';
    start_json_line(out, indent, depth + 1);
    if (is_object()) {
      write_json_string(out, keys_[index]);
      out += indent > 0 ? ": " : ":";
    }
    values_[index].write(out, indent, depth + 1);
  }
  if (!values_.empty()) start_json_line(out, indent, depth);
  out += is_array() ? ']' : '}';
}

}  // namespace torshq::detail
