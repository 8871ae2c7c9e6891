// Text files: UTF-8, and as much of JSON as a model's folder needs.
#pragma once
#include <cerrno>
#include <charconv>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace language {

using torshq::Error;

// Decodes the character at `at` and steps past it.
inline char32_t next_character(std::string_view text, std::size_t& at) {
  constexpr char32_t kLeast[] = {0, 0x80, 0x800, 0x10000};
  const auto byte = [&](std::size_t index) -> char32_t {
    return index < text.size() ? static_cast<unsigned char>(text[index]) : 0U;
  };
  const char32_t lead = byte(at);
  const std::size_t extra = lead < 0xC0 ? 0 : lead < 0xE0 ? 1 : lead < 0xF0 ? 2 : 3;
  char32_t code = extra == 0 ? lead : lead & (0x3FU >> extra);
  bool valid = lead < 0x80 || (extra > 0 && lead < 0xF8);
  for (std::size_t index = 1; index <= extra; ++index) {
    valid = valid && (byte(at + index) & 0xC0U) == 0x80;
    code = code << 6U | (byte(at + index) & 0x3FU);
  }
  if (!valid || code < kLeast[extra] || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
    throw Error("the text is not UTF-8 at byte " + std::to_string(at));
  }
  at += extra + 1;
  return code;
}

inline void append_character(std::string& text, char32_t code) {
  constexpr char32_t kLeads[] = {0, 0xC0, 0xE0, 0xF0};
  unsigned extra = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(kLeads[extra] | code >> (6 * extra));
  while (extra-- > 0) text += static_cast<char>(0x80U | (code >> (6 * extra) & 0x3FU));
}

inline std::string read_file(const std::string& path) {
  const auto close = [](std::FILE* open) { std::fclose(open); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rb"), close);
  std::string text;
  char piece[4096];
  while (file != nullptr && std::feof(file.get()) == 0 && std::ferror(file.get()) == 0) {
    text.append(piece, std::fread(piece, 1, sizeof piece, file.get()));
  }
  if (file == nullptr || std::ferror(file.get()) != 0) throw Error(path + ": " + std::strerror(errno));
  return text;
}

// Gives the file's text, less a byte-order mark, to `parse`, whose errors then name the file.
template <class Parse>
auto parse_file(const std::string& path, const Parse& parse) {
  const std::string text = read_file(path);
  try {
    return parse(std::string_view(text).substr(text.compare(0, 3, "\xEF\xBB\xBF") == 0 ? 3 : 0));
  } catch (const Error& error) {
    throw Error(path + ": " + error.what());
  }
}

inline std::int64_t whole_number(const std::string& what, std::string_view text, std::int64_t least,
                                 std::int64_t most = 1 << 24) {
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < least || value > most) {
    throw Error(what + " must be a whole number from " + std::to_string(least) + " to " + std::to_string(most) +
                ", but is '" + std::string(text) + "'");
  }
  return value;
}

inline float real_number(const std::string& what, const std::string& text) {
  char* end = nullptr;
  const float value = std::strtof(text.c_str(), &end);
  if (text.empty() || *end != 0 || !(value >= 0 && value <= 1e12F)) {
    throw Error(what + " must be a number from 0 to 1e12, but is '" + text + "'");
  }
  return value;
}

// Steps through one JSON object or list. A member's value is given as its text, so strings keep their quotes.
class JsonMembers {
 public:
  explicit JsonMembers(std::string_view text, char opening = '{') : text_(text), has_keys_(opening == '{') {
    expect(opening);
  }
  static std::string unquoted(std::string_view text) {
    JsonMembers reader(text, '"');
    reader.at_ = 0;
    return reader.read_string();
  }

  bool next() {
    if (take(has_keys_ ? '}' : ']')) return false;
    if (!value.empty()) expect(',');
    if (has_keys_) {
      key = read_string();
      expect(':');
    }
    skip_spaces();
    const std::size_t first = at_;
    skip_value();
    value = text_.substr(first, at_ - first);
    if (value.empty()) refuse("a value");
    return true;
  }

  std::string key;
  std::string_view value;

 private:
  [[noreturn]] void refuse(const std::string& wanted) const {
    throw Error("invalid JSON: expected " + wanted + " at byte " + std::to_string(at_));
  }
  char peek() const {
    if (at_ == text_.size()) refuse("more");
    return text_[at_];
  }
  bool next_is_one_of(std::string_view marks) const { return marks.find(peek()) != std::string_view::npos; }
  void skip_spaces() {
    while (next_is_one_of(" \t\r\n")) ++at_;
  }
  bool take(char mark) {
    skip_spaces();
    if (peek() != mark) return false;
    ++at_;
    return true;
  }
  void expect(char mark) {
    if (!take(mark)) refuse({'\'', mark, '\''});
  }

  void skip_value() {
    for (int depth = 0; depth > 0 || !next_is_one_of(",}] \t\r\n");) {
      if (peek() == '"') {
        read_string();
      } else {
        depth += next_is_one_of("{[") ? 1 : next_is_one_of("}]") ? -1 : 0;
        ++at_;
      }
    }
  }

  std::string read_string() {
    std::string text;
    for (expect('"'); peek() != '"';) {
      const char byte = text_[at_++];
      if (byte != '\\') {
        text += byte;
        continue;
      }
      char32_t code = read_escape();
      if (code >> 10U == 0xD800 >> 10U) {  // the first of a surrogate pair
        expect('\\');
        code = 0x10000 + ((code & 0x3FFU) << 10U | (read_escape() & 0x3FFU));
      }
      append_character(text, code);
    }
    ++at_;
    return text;
  }

  char32_t read_escape() {
    const std::size_t simple = std::string_view("\"\\/bfnrt").find(peek());
    if (simple != std::string_view::npos) return ++at_, U"\"\\/\b\f\n\r\t"[simple];
    const std::string_view digits = text_.substr(at_ + 1, 4);
    std::uint32_t code = 0;
    if (peek() != 'u' ||
        std::from_chars(digits.data(), digits.data() + digits.size(), code, 16).ptr - digits.data() != 4)
      refuse("an escape");
    at_ += 5;
    return code;
  }

  std::string_view text_;
  bool has_keys_;
  std::size_t at_ = 0;
};

inline std::vector<std::string_view> json_list(std::string_view text) {
  std::vector<std::string_view> items;
  for (JsonMembers item(text, '['); item.next();) items.push_back(item.value);
  return items;
}

// An object's members by name, which lie in its text. One that is null counts as absent, except to mentions().
class JsonObject {
 public:
  explicit JsonObject(std::string_view text) {
    for (JsonMembers member(text); member.next();) members_[member.key] = member.value;
  }

  bool mentions(const std::string& key) const { return members_.count(key) != 0; }
  bool has(const std::string& key) const { return mentions(key) && members_.at(key) != "null"; }
  std::string_view operator[](const std::string& key) const {
    if (!has(key)) throw Error(key + " is missing");
    return members_.at(key);
  }
  std::string string(const std::string& key) const { return JsonMembers::unquoted((*this)[key]); }
  std::int64_t size(const std::string& key, std::int64_t most = 1 << 24) const {
    return whole_number(key, (*this)[key], 1, most);
  }
  float real(const std::string& key) const { return real_number(key, std::string((*this)[key])); }
  bool flag(const std::string& key, bool otherwise = false) const {
    if (has(key) && (*this)[key] != "true" && (*this)[key] != "false") throw Error(key + " must be true or false");
    return has(key) ? (*this)[key] == "true" : otherwise;
  }
  // It may be absent.
  void require_value(const std::string& key, const std::string& value) const {
    if (has(key) && (*this)[key] != value)
      throw Error(key + " is " + std::string((*this)[key].substr(0, 200)) + ", but only " + value + " is supported");
  }

 private:
  std::map<std::string, std::string_view> members_;
};

}  // namespace language
