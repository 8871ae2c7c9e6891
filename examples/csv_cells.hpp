// Numbers, dates and times of day, as people and spreadsheets write them. Nothing here depends on the locale.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace csv {

enum class DateOrder { unknown, day_first, month_first };
inline constexpr std::int64_t kSecondsInDay = 86400;

inline bool is_digit(char c) { return c >= '0' && c <= '9'; }

inline std::string lower_case(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

inline bool is_one_of(const std::string& text, std::initializer_list<std::string_view> words) {
  return std::find(words.begin(), words.end(), lower_case(text)) != words.end();
}

inline bool is_gap(const std::string& cell) {
  return is_one_of(cell, {"", "-", "--", ".", "?", "na", "n/a", "#n/a", "nan", "null", "none", "missing"});
}

// Each method takes something off the front, if it is there.
struct Cursor {
  std::string_view rest;

  bool take(std::string_view text) {
    if (rest.substr(0, text.size()) != text) return false;
    rest.remove_prefix(text.size());
    return true;
  }
  // 0 when none of them is there.
  char take_one_of(std::string_view characters) {
    const char first = rest.empty() ? '\0' : rest[0];
    return characters.find(first) != std::string_view::npos && take({&first, 1}) ? first : '\0';
  }
  std::string take_run(char lowest, char highest) {
    std::string run;
    for (; !rest.empty() && rest[0] >= lowest && rest[0] <= highest; rest.remove_prefix(1)) run += rest[0];
    return run;
  }
  std::string take_digits() { return take_run('0', '9'); }
};

// -1 unless there are 1 to `most` digits.
inline int small_number(const std::string& digits, std::size_t most) {
  return digits.empty() || digits.size() > most || !is_digit(digits[0]) ? -1 : std::stoi(digits);
}

// `decimal` is '.' or ','. The other one, a space or an apostrophe may group the thousands.
inline std::optional<double> parse_number(std::string_view cell, char decimal) {
  Cursor in{cell};
  const bool negative = in.take_one_of("+-") == '-';
  std::string digits = in.take_digits();
  const bool may_group = !digits.empty() && digits.size() <= 3 && digits[0] != '0';
  if (const char mark = may_group ? in.take_one_of(decimal == '.' ? ", '" : ". '") : '\0') {
    do {
      const std::string group = in.take_digits();
      if (group.size() != 3) return {};
      digits += group;
    } while (in.take({&mark, 1}));
  }
  const std::string fraction = in.take({&decimal, 1}) ? in.take_digits() : "";
  long long exponent = 0;
  if (in.take_one_of("eE") != 0) {
    const int sign = in.take_one_of("+-") == '-' ? -1 : 1;
    if ((exponent = small_number(in.take_digits(), 4)) < 0) return {};
    exponent *= sign;
  }
  if (!in.rest.empty() || (digits.empty() && fraction.empty())) return {};
  // With no decimal mark left in it, every locale reads it alike.
  digits += fraction + 'e' + std::to_string(exponent - static_cast<long long>(fraction.size()));
  const double value = std::strtod(digits.c_str(), nullptr);
  if (!std::isfinite(value)) return {};
  return negative ? -value : value;
}

// "14:30", "2:30:15.5 PM" or "14:30+02:00", as whole seconds after midnight in UTC.
inline std::optional<std::int64_t> parse_time_of_day(const std::string& cell) {
  const std::string text = lower_case(cell);
  Cursor in{text};
  int hour = small_number(in.take_digits(), 2);
  const int minute = in.take(":") ? small_number(in.take_digits(), 2) : -1;
  const int second = in.take(":") ? small_number(in.take_digits(), 2) : 0;
  if (hour < 0 || hour > 24 || minute < 0 || minute > 59 || second < 0 || second > 59) return {};
  if (in.take_one_of(".,") != 0 && in.take_digits().empty()) return {};
  in.take(" ");
  const std::string word = in.take_run('a', 'z');
  if (word == "am" || word == "pm") {
    if (hour < 1 || hour > 12) return {};
    hour = hour % 12 + (word == "pm" ? 12 : 0);
  } else if (!is_one_of(word, {"", "z", "utc", "gmt"})) {
    return {};
  }
  int minutes_east = 0;
  if (const char sign = in.take_one_of("+-")) {
    std::string digits = in.take_digits();
    if (in.take(":")) digits += in.take_digits();
    if (digits.size() == 2) digits += "00";
    if (digits.size() != 4) return {};
    minutes_east = (std::stoi(digits) / 100 * 60 + std::stoi(digits) % 100) * (sign == '-' ? -1 : 1);
  }
  if (!in.rest.empty()) return {};
  return (hour * 60 + minute - minutes_east) * 60 + second;
}

// From 1; -1 for a word that does not begin an English month's name.
inline int month_named(const std::string& word) {
  int number = 1;
  for (const std::string_view name : {"january", "february", "march", "april", "may", "june", "july", "august",
                                      "september", "october", "november", "december"}) {
    if (word.size() >= 3 && name.substr(0, word.size()) == word) return number;
    ++number;
  }
  return -1;
}

inline std::optional<std::int64_t> days_since_1970(int year, int month, int day) {
  if (year < 1 || month < 1 || month > 12 || day < 1) return {};
  const bool leap = year % 4 == 0 && (year % 100 != 0 || year % 400 == 0);
  const int lengths[] = {31, leap ? 29 : 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31};
  if (day > lengths[month - 1]) return {};
  const auto days_before = [](int next) {
    return 365 * (next - 1) + (next - 1) / 4 - (next - 1) / 100 + (next - 1) / 400;
  };
  int days = days_before(year) - days_before(1970) + day - 1;
  for (int earlier = 0; earlier < month - 1; ++earlier) days += lengths[earlier];
  return days;
}

// `order` matters only where the year comes last, the month is a number, and the marks are not dots.
inline std::optional<std::int64_t> take_date(Cursor& in, DateOrder order) {
  std::string parts[3];
  bool dotted = false;
  for (std::string& part : parts) {
    if (&part != parts) {
      const char mark = in.take_one_of("-/., ");
      if (mark == 0) return {};
      dotted = mark == '.';
      in.take(" ");
    }
    part = in.take_digits();
    if (part.empty()) part = in.take_run('a', 'z');
  }
  const bool year_first = parts[0].size() == 4 && is_digit(parts[0][0]);
  const bool month_first = month_named(parts[0]) > 0 ||
                           (month_named(parts[1]) < 0 && !year_first && !dotted && order == DateOrder::month_first);
  const std::string &year = parts[year_first ? 0 : 2], &month = parts[month_first ? 0 : 1];
  const int written_year = small_number(year, 4);
  if (written_year < 0 || year.size() % 2 != 0) return {};
  const int century = year.size() == 4 ? 0 : written_year < 69 ? 2000 : 1900;
  return days_since_1970(century + written_year, std::max(month_named(month), small_number(month, 2)),
                         small_number(parts[year_first    ? 2
                                            : month_first ? 1
                                                          : 0],
                                      2));
}

// A date, with or without a time of day, as seconds since 1970.
inline std::optional<std::int64_t> parse_date(const std::string& cell, DateOrder order) {
  const std::string text = lower_case(cell);
  Cursor in{text};
  const auto days = take_date(in, order);
  if (!days) return {};
  if (in.rest.empty()) return *days * kSecondsInDay;
  if (in.take_one_of("t, ") == 0) return {};
  in.take_run(' ', ' ');
  const auto seconds = parse_time_of_day(std::string(in.rest));
  if (!seconds) return {};
  return *days * kSecondsInDay + *seconds;
}

enum class Kind { gap, text, number, date, time_of_day };

inline Kind kind_of(const std::string& cell) {
  if (is_gap(cell)) return Kind::gap;
  if (parse_number(cell, '.') || parse_number(cell, ',')) return Kind::number;
  if (parse_date(cell, DateOrder::day_first) || parse_date(cell, DateOrder::month_first)) return Kind::date;
  return parse_time_of_day(cell) ? Kind::time_of_day : Kind::text;
}

}  // namespace csv
