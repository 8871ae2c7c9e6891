#include <algorithm>
#include <cmath>

#include "base/bytes.hpp"
#include "io/decimal.hpp"
#include "io/json.hpp"

namespace torshq::detail {
namespace {

void append_code_point(std::string& out, std::uint32_t code) {
  constexpr std::uint32_t kLeadBits[] = {0, 0xC0, 0xE0, 0xF0};
  unsigned trailing = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  out += static_cast<char>(kLeadBits[trailing] | (code >> (6 * trailing)));
  while (trailing-- > 0) out += static_cast<char>(0x80U | ((code >> (6 * trailing)) & 0x3FU));
}

class JsonParser {
 public:
  explicit JsonParser(std::string_view document) : text_(document) {}

  Json parse_document() {
    if (take("\xFF\xFE") || take("\xFE\xFF")) refuse_at(0, "the text is UTF-16; save it as UTF-8");
    if (take("\xEF\xBB\xBF")) text_.remove_prefix(std::exchange(at_, 0));
    refuse_too_many_values();
    Json result = parse_value(0);
    skip_space();
    if (at_ < text_.size()) expected("the end of the text");
    return result;
  }

 private:
  [[noreturn]] void refuse_at(std::size_t position, const std::string& cause) const {
    std::size_t line = 1;
    std::size_t column = 1;
    for (const char letter : text_.substr(0, position)) {
      if (letter == '\n') {
        ++line;
        column = 1;
      } else if ((letter & 0xC0) != 0x80) {
        ++column;
      }
    }
    fail_on_input("invalid JSON at line ", line, ", column ", column, ": ", cause);
  }

  [[noreturn]] void expected(const char* wanted) const {
    const std::string found = at_ < text_.size() ? excerpt(text_.substr(at_, 12)) : "the end of the text";
    refuse_at(at_, text("expected ", wanted, ", found ", found, hint()));
  }

  // For what other dialects allow.
  const char* hint() const {
    const std::string_view before = text_.substr(0, at_);
    const std::size_t last = before.find_last_not_of(" \t\r\n");
    const bool after_comma = last != std::string_view::npos && before[last] == ',';
    if (after_comma && (next() == ']' || next() == '}')) return "; JSON allows no comma after the last item";
    if (is_next("//") || is_next("/*")) return "; JSON has no comments";
    return is_next("NaN") || is_next("Infinity") ? "; JSON has no NaN or infinity" : "";
  }

  // Counts without building anything, as a value takes fifty times the room in memory that it can take in text.
  void refuse_too_many_values() const {
    if (text_.size() <= Json::kMaxValues) return;
    std::size_t values = 1;
    bool in_string = false;
    for (std::size_t at = 0; at < text_.size(); ++at) {
      const char letter = text_[at];
      if (letter == '"') {
        in_string = !in_string;
      } else if (in_string) {
        if (letter == '\\') ++at;
      } else if ((letter == ',' || letter == '[' || letter == '{') && ++values > Json::kMaxValues) {
        refuse_at(at, text("there are more than ", Json::kMaxValues, " values"));
      }
    }
  }

  char next() const { return at_ < text_.size() ? text_[at_] : '\0'; }
  bool at_digit() const { return next() >= '0' && next() <= '9'; }

  bool is_next(std::string_view word) const { return text_.substr(at_, word.size()) == word; }

  bool take(std::string_view word) {
    if (!is_next(word)) return false;
    at_ += word.size();
    return true;
  }

  void skip_space() {
    while (next() == ' ' || next() == '\n' || next() == '\r' || next() == '\t') ++at_;
  }

  bool take_token(std::string_view token) {
    skip_space();
    return take(token);
  }

  Json parse_value(int depth) {
    skip_space();
    if (next() == '[' || next() == '{') {
      if (depth == Json::kMaxDepth) refuse_at(at_, text("values are nested more than ", Json::kMaxDepth, " deep"));
      return text_[at_++] == '[' ? parse_array(depth + 1) : parse_object(depth + 1);
    }
    if (take("\"")) return parse_string();
    if (next() == '-' || at_digit()) return parse_number();
    if (take("true")) return true;
    if (take("false")) return false;
    if (take("null")) return {};
    expected("a value");
  }

  Json parse_array(int depth) {
    Json result = Json::array();
    if (take_token("]")) return result;
    do {
      result.push(parse_value(depth));
    } while (take_token(","));
    if (!take("]")) expected("',' or ']'");
    return result;
  }

  Json parse_object(int depth) {
    const std::size_t start = at_ - 1;
    Json result = Json::object();
    if (take_token("}")) return result;
    do {
      if (!take_token("\"")) expected("a key in double quotes");
      std::string key = parse_string();
      if (!take_token(":")) expected("':'");
      result.add(std::move(key), parse_value(depth));
    } while (take_token(","));
    if (!take("}")) expected("',' or '}'");

    std::vector<std::string_view> sorted(result.keys().begin(), result.keys().end());
    std::sort(sorted.begin(), sorted.end());
    const auto repeated = std::adjacent_find(sorted.begin(), sorted.end());
    if (repeated != sorted.end()) refuse_at(start, "this object has the key " + excerpt(*repeated) + " twice");
    return result;
  }

  std::string parse_string() {
    std::string result;
    for (;;) {
      const std::size_t start = at_;
      while (next() != '"' && next() != '\\') {
        const auto lead = static_cast<std::uint8_t>(next());
        if (lead < 0x20) expected("a closing quote");
        const std::size_t length = lead < 0x80 ? 1 : utf8_length(text_.substr(at_));
        if (length == 0) expected("UTF-8");
        at_ += length;
      }
      result += text_.substr(start, at_ - start);
      if (text_[at_++] == '"') return result;
      append_code_point(result, parse_escape());
    }
  }

  std::uint32_t parse_escape() {
    const std::size_t start = at_ - 1;
    if (!take("u")) {
      const std::size_t index = std::string_view("\"\\/bfnrt").find(next());
      if (index == std::string_view::npos) expected("one of \" \\ / b f n r t u after a backslash");
      ++at_;
      return static_cast<std::uint32_t>("\"\\/\b\f\n\r\t"[index]);
    }
    const std::uint32_t first = parse_code_unit();
    if (first < 0xD800 || first > 0xDFFF) return first;
    const std::uint32_t second = first < 0xDC00 && take("\\u") ? parse_code_unit() : 0;
    if (second < 0xDC00 || second > 0xDFFF) refuse_at(start, "half of a surrogate pair stands alone");
    return 0x10000 + ((first - 0xD800) << 10U) + (second - 0xDC00);
  }

  std::uint32_t parse_code_unit() {
    std::uint32_t unit = 0;
    for (int count = 0; count < 4; ++count, ++at_) {
      const std::size_t digit = std::string_view("0123456789abcdefABCDEF").find(next());
      if (digit == std::string_view::npos) expected("a hexadecimal digit");
      unit = unit * 16 + static_cast<std::uint32_t>(digit < 16 ? digit : digit - 6);
    }
    return unit;
  }

  void skip_digits() {
    if (!at_digit()) expected("a digit");
    while (at_digit()) ++at_;
  }

  // An integer where it is written as one and 64 bits hold it, and otherwise the nearest double.
  Json parse_number() {
    const std::size_t start = at_;
    const bool negative = take("-");
    const std::size_t first_digit = at_;
    if (!take("0")) skip_digits();
    const std::size_t integer_end = at_;
    if (take(".")) skip_digits();
    if (take("e") || take("E")) {
      if (next() == '+' || next() == '-') ++at_;
      skip_digits();
    }

    const std::uint64_t largest = negative ? std::uint64_t{1} << 63U : UINT64_MAX;
    std::uint64_t magnitude = 0;
    bool exact = at_ == integer_end;
    for (std::size_t index = first_digit; exact && index < integer_end; ++index) {
      const auto digit = static_cast<std::uint64_t>(text_[index] - '0');
      exact = magnitude <= (largest - digit) / 10;
      if (exact) magnitude = magnitude * 10 + digit;
    }
    if (exact) return negative ? Json(static_cast<std::int64_t>(0 - magnitude)) : Json(magnitude);

    const std::string_view number = text_.substr(start, at_ - start);
    const double value = decimal_to_double(number);
    if (!std::isfinite(value)) refuse_at(start, "the number " + excerpt(number) + " is too large");
    return value;
  }

  std::string_view text_;
  std::size_t at_ = 0;
};

}  // namespace

Json Json::parse(std::string_view text, const std::string& source) {
  const ErrorSubject subject(source);
  return JsonParser(text).parse_document();
}

}  // namespace torshq::detail
