// JSON values, a strict parser (RFC 8259) and a writer. Nothing here depends on the locale.
#pragma once
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace torshq::detail {

class Json {
 public:
  enum class Kind { null, boolean, integer, real, string, array, object };
  static constexpr int kMaxDepth = 64;
  static constexpr std::size_t kMaxValues = 4'000'000;

  Json() = default;  // null
  Json(bool value) : kind_(Kind::boolean), bits_(value ? 1 : 0) {}
  template <class Integer, std::enable_if_t<std::is_integral_v<Integer> && !std::is_same_v<Integer, bool>, int> = 0>
  Json(Integer value) : kind_(Kind::integer), bits_(static_cast<std::uint64_t>(value)) {
    if constexpr (std::is_signed_v<Integer>) negative_ = value < 0;
  }
  // Written with the fewest digits from which as_double(), or as_float(), gives the value back. JSON has no NaN or
  // infinity, so those throw.
  Json(double value);
  Json(float value);
  Json(std::string value) : kind_(Kind::string), string_(std::move(value)) {}
  Json(const char* value) : Json(std::string(value)) {}
  static Json array();
  static Json object();
  template <class Container>
  static Json array_of(const Container& values) {
    Json result = array();
    for (const auto& value : values) result.push(value);
    return result;
  }

  // Errors read "<source>: invalid JSON at line 3, column 7: <cause>". A repeated key is an error. The result
  // remembers nothing of `source`: to have the errors of the accessors name a file, hold an ErrorSubject.
  static Json parse(std::string_view text, const std::string& source);
  // One line, or one line for each member when `indent` is positive. The text is valid UTF-8 whatever the strings hold
  // (a stray byte becomes U+FFFD), and is safe inside an HTML <script> element.
  std::string dump(int indent = 0) const;

  Kind kind() const { return kind_; }
  bool is_null() const { return kind_ == Kind::null; }
  bool is_bool() const { return kind_ == Kind::boolean; }
  bool is_integer() const { return kind_ == Kind::integer; }
  bool is_number() const { return kind_ == Kind::integer || kind_ == Kind::real; }
  bool is_string() const { return kind_ == Kind::string; }
  bool is_array() const { return kind_ == Kind::array; }
  bool is_object() const { return kind_ == Kind::object; }

  // Each throws for another kind, or for a value that its result cannot hold. `what` names the value in the message.
  bool as_bool(std::string_view what = {}) const;
  int as_int(std::string_view what = {}) const;
  std::int64_t as_int64(std::string_view what = {}) const;
  std::uint64_t as_uint64(std::string_view what = {}) const;
  double as_double(std::string_view what = {}) const;
  float as_float(std::string_view what = {}) const;
  const std::string& as_string(std::string_view what = {}) const;
  const std::vector<Json>& as_array(std::string_view what = {}) const;

  // An object's members, in the order written: keys()[i] names values()[i].
  const std::vector<std::string>& keys(std::string_view what = {}) const;
  const std::vector<Json>& values(std::string_view what = {}) const;
  // These search member by member: go through a large object with keys() and values().
  const Json* find(std::string_view key) const;  // null when there is none
  const Json& at(std::string_view key) const;    // throws, naming the key

  Json& push(Json value);                  // returns this array
  Json& set(std::string key, Json value);  // adds or replaces; returns this object
  Json& add(std::string key, Json value);  // without the search, for a key known to be new

  bool operator==(const Json& other) const;
  bool operator!=(const Json& other) const { return !(*this == other); }

 private:
  void require(bool holds, const char* expected, std::string_view what) const;
  void write(std::string& out, int indent, int depth) const;

  Kind kind_ = Kind::null;
  bool negative_ = false;   // of an integer, so that every int64 and every uint64 is exact
  std::uint64_t bits_ = 0;  // of a boolean, an integer or a double
  std::string string_;
  std::vector<std::string> keys_;
  std::vector<Json> values_;
};

}  // namespace torshq::detail
