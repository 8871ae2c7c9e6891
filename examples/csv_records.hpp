// From the bytes of a delimited text file to its rows of cells.
#pragma once
#include <cstddef>
#include <stdexcept>
#include <utility>

#include "csv_cells.hpp"

namespace csv {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Reading takes time for each cell of the whole rectangle, however few bytes a ragged file spends on it.
inline constexpr std::size_t kMostColumns = 16'384, kMostCells = 100'000'000;

inline void append_utf8(std::string& text, std::uint32_t code) {
  const unsigned extra = code < 0x80 ? 0 : code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>(extra == 0 ? code : (0xFF80U >> extra) | (code >> (6 * extra)));
  for (unsigned left = extra; left-- > 0;) text += static_cast<char>(0x80U | ((code >> (6 * left)) & 0x3FU));
}

inline std::string from_utf16(std::string_view bytes, bool big_endian) {
  if (bytes.size() % 2 != 0) throw Error("its UTF-16 text is cut short");
  const auto unit = [&](std::size_t at) -> std::uint32_t {
    return static_cast<unsigned char>(bytes[at + (big_endian ? 0 : 1)]) * 256U +
           static_cast<unsigned char>(bytes[at + (big_endian ? 1 : 0)]);
  };
  std::string text;
  for (std::size_t at = 0; at < bytes.size(); at += 2) {
    std::uint32_t code = unit(at);
    if (code >> 10U == 0x36 && at + 2 < bytes.size())
      code = 0x10000 + ((code & 0x3FFU) << 10U) + (unit(at += 2) & 0x3FFU);
    append_utf8(text, code);
  }
  return text;
}

// Bytes that are not UTF-8 are taken for Latin-1, which is what older Windows programs write for letters and signs.
inline std::string from_utf8_or_latin1(std::string_view bytes) {
  int owed = 0;
  bool valid = true;
  for (const char c : bytes) {
    const auto byte = static_cast<unsigned char>(c);
    valid = valid && (byte >> 6U == 2) == (owed > 0);
    owed = owed > 0 ? owed - 1 : byte < 0xC0 ? 0 : byte < 0xE0 ? 1 : byte < 0xF0 ? 2 : 3;
  }
  if (valid && owed == 0) return std::string(bytes);
  std::string text;
  for (const char c : bytes) append_utf8(text, static_cast<unsigned char>(c));
  return text;
}

// UTF-8, with plain line ends, spaces and minus signs.
inline std::string plain_text(std::string_view bytes) {
  Cursor in{bytes};
  if (in.take("PK\3\4") || in.take("\xD0\xCF\x11\xE0")) throw Error("it is a workbook or an archive; save it as CSV");
  const std::string text = in.take("\xFF\xFE")   ? from_utf16(in.rest, false)
                           : in.take("\xFE\xFF") ? from_utf16(in.rest, true)
                                                 : from_utf8_or_latin1(in.rest);
  if (text.find('\0') != std::string::npos) throw Error("it is not UTF-8 text, nor UTF-16 with a byte-order mark");
  std::string plain;
  for (in.rest = text; !in.rest.empty();) {
    if (in.take("\xEF\xBB\xBF") || in.take("\xE2\x80\x8B") || in.take("\x1A")) continue;  // marks with no width
    if (in.take("\r\r\n") || in.take("\r\n") || in.take("\r")) {
      plain += '\n';
    } else if (in.take("\xC2\xA0") || in.take("\xE2\x80\xAF") || in.take("\xE2\x80\x89")) {
      plain += ' ';
    } else {
      plain += in.take("\xE2\x88\x92") ? '-' : in.take("\xE2\x80\x99") ? '\'' : in.take_one_of(in.rest.substr(0, 1));
    }
  }
  return plain;
}

inline std::string trimmed(const std::string& text) {
  const std::size_t first = text.find_first_not_of(" \t\n");
  return first == std::string::npos ? "" : text.substr(first, text.find_last_not_of(" \t\n") + 1 - first);
}

// Without the empty cells at its end.
struct Record {
  std::size_t line = 0;
  std::vector<std::string> cells;

  std::string cell(std::size_t column) const { return column < cells.size() ? cells[column] : ""; }
};

// The text of a quoted cell, after its opening quote.
inline std::string take_quoted(Cursor& in, std::size_t& line) {
  std::string cell;
  for (const std::size_t first_line = line;; cell += '"') {
    const std::size_t end = in.rest.find('"');
    if (end == std::string_view::npos) throw Error("row " + std::to_string(first_line) + ": a quote is never closed");
    line +=
        static_cast<std::size_t>(std::count(in.rest.begin(), in.rest.begin() + static_cast<std::ptrdiff_t>(end), '\n'));
    cell += in.rest.substr(0, end);
    in.rest.remove_prefix(end + 1);
    if (!in.take("\"")) return cell;
  }
}

// Rows with nothing in them are left out.
inline std::vector<Record> split_records(std::string_view text, char separator) {
  std::vector<Record> records;
  const char ends[] = {separator, '\n'};
  Cursor in{text};
  for (std::size_t line = 1; !in.rest.empty(); ++line) {
    Record record{line, {}};
    do {
      if (record.cells.size() == kMostColumns)
        throw Error("row " + std::to_string(line) + ": it has more than " + std::to_string(kMostColumns) + " columns");
      in.take_run(' ', ' ');
      std::string cell = in.take("\"") ? take_quoted(in, line) : "";
      const std::string_view bare = in.rest.substr(0, in.rest.find_first_of({ends, 2}));
      in.rest.remove_prefix(bare.size());
      record.cells.push_back(trimmed(cell.append(bare)));
    } while (in.take_one_of({ends, 2}) == separator);
    while (!record.cells.empty() && record.cells.back().empty()) record.cells.pop_back();
    if (!record.cells.empty()) records.push_back(std::move(record));
  }
  return records;
}

// The first of these that most lines hold outside quotes. Commas come last, as they may be decimal marks.
inline char likely_separator(std::string_view text) {
  for (const char candidate : {'\t', ';', '|'}) {
    std::ptrdiff_t lead = 0;
    bool quoted = false, has_digit = false, found = false;
    for (std::size_t at = 0; at <= text.size(); ++at) {
      const char c = at < text.size() ? text[at] : '\n';
      quoted = quoted != (c == '"');
      found = found || (c == candidate && !quoted && at + 1 < text.size() && text[at + 1] != '\n');
      has_digit = has_digit || is_digit(c);
      if (c != '\n') continue;
      if (has_digit) lead += found ? 1 : -1;
      quoted = has_digit = found = false;
    }
    if (lead > 0) return candidate;
  }
  return ',';
}

}  // namespace csv
