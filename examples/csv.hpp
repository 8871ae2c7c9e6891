// Reads a time series from a CSV file, as people and spreadsheets really save one. A gap, or anything that could be
// read in two ways, is an Error that names the row and the column.
#pragma once
#include <cstdio>
#include <map>
#include <memory>

#include "csv_records.hpp"

namespace csv {

// Each is worked out from the file unless it is given.
struct Options {
  char separator = 0;
  char decimal = 0;  // '.' or ','
  DateOrder dates = DateOrder::unknown;
};

struct Table {
  std::vector<std::string> names;
  std::vector<std::vector<double>> columns;  // finite numbers, oldest first; at least one column and one row
  std::vector<std::int64_t> times;           // seconds since 1970, evenly spaced; empty when the file has no dates
  std::vector<std::string> ignored;          // columns of text, of row numbers, or with nothing in them

  std::size_t rows() const { return columns[0].size(); }
};

template <class Key>
Key most_common(const std::map<Key, std::size_t>& counts) {
  // The larger key wins a tie.
  return std::max_element(counts.rbegin(), counts.rend(),
                          [](const auto& a, const auto& b) { return a.second < b.second; })
      ->first;
}

class Parser {
 public:
  Parser(std::string_view bytes, const Options& options) : options_(options) {
    const std::string text = plain_text(bytes);
    // Excel reads a first line such as "sep=;".
    if (options_.separator == 0 && text.size() > 5 && text.compare(0, 4, "sep=") == 0 && text[5] == '\n')
      options_.separator = text[4];
    if (options_.separator == 0) options_.separator = likely_separator(text);
    if (options_.separator == '\n' || options_.separator == '"')
      throw Error("a line end or a quote cannot be the separator");
    find_header_and_rows(split_records(text, options_.separator));
    for (std::size_t column = 0; column < width_; ++column) kinds_.push_back(kind_of_column(column));
    if (options_.decimal == 0) options_.decimal = decimal_mark();
  }

  Table table() const {
    Table table;
    for (std::size_t column = 0; column < width_; ++column) {
      const std::string name = header_.cell(column);
      if (kinds_[column] == Kind::number && !numbers_the_rows(column)) {
        if (name.empty()) refuse(header_, column, "it has no name");
        if (std::count(table.names.begin(), table.names.end(), name) > 0)
          refuse(header_, column, "the name is used twice");
        table.names.push_back(name);
        table.columns.push_back(numbers(column));
      } else if (column != first_of(Kind::date) && column != first_of(Kind::time_of_day) && !name.empty()) {
        table.ignored.push_back(name);
      }
    }
    if (table.columns.empty()) throw Error("it has no column of numbers");
    table.times = times();
    if (is_newest_first(table.times)) {
      std::reverse(table.times.begin(), table.times.end());
      for (std::vector<double>& column : table.columns) std::reverse(column.begin(), column.end());
    }
    return table;
  }

 private:
  static std::string in_quotes(const std::string& text) {
    std::size_t end = 40;
    while (end < text.size() && static_cast<unsigned char>(text[end]) >> 6U == 2) ++end;  // not within a character
    return "'" + text.substr(0, end) + (end < text.size() ? "...'" : "'");
  }

  std::string place(const Record& row, std::size_t column) const {
    const std::string name = header_.cell(column);
    return "row " + std::to_string(row.line) + ", column " + std::to_string(column + 1) +
           (name.empty() ? "" : " (" + in_quotes(name) + ")");
  }

  [[noreturn]] void refuse(const Record& row, std::size_t column, const std::string& cause) const {
    throw Error(place(row, column) + ": " + cause);
  }

  [[noreturn]] void refuse_cell(const Record& row, std::size_t column, const std::string& expected) const {
    const std::string cell = row.cell(column);
    refuse(row, column,
           is_gap(cell) ? "there is a gap where " + expected + " should be" : in_quotes(cell) + " is not " + expected);
  }

  static std::size_t count_values(const Record& record) {
    const auto is_value = [](const std::string& cell) { return kind_of(cell) > Kind::text; };
    return static_cast<std::size_t>(std::count_if(record.cells.begin(), record.cells.end(), is_value));
  }

  // The header is the row above the first that holds values as most do. What lies above it is a title.
  void find_header_and_rows(std::vector<Record> records) {
    if (records.empty()) throw Error("it is empty");
    std::vector<std::size_t> values;
    std::map<std::size_t, std::size_t> counts;
    for (const Record& record : records) {
      values.push_back(count_values(record));
      if (values.back() > 0) ++counts[values.back()];
    }
    if (counts.empty())
      throw Error("it has no row of numbers, with " + in_quotes({options_.separator}) + " as the separator");
    const std::size_t usual = most_common(counts);
    auto first = static_cast<std::size_t>(std::find(values.begin(), values.end(), usual) - values.begin());
    const std::size_t cells = records[first].cells.size();
    const auto is_comment = [&](const Record& record) {
      return record.cells.size() < cells && record.cells[0].substr(0, 1) == "#" && !is_gap(record.cells[0]);
    };
    // Columns may be named by numbers, as in "date,1,2", if no row above could be the header instead.
    const bool begins_with_value = kind_of(records[first].cells[0]) > Kind::text;
    const auto is_like_data = [&](std::size_t at) {
      const std::vector<std::string>& row = records[at].cells;
      if (is_comment(records[at]) || std::all_of(row.begin(), row.end(), is_gap)) return true;
      const bool begins_with_name = kind_of(row[0]) == Kind::text && !is_digit(row[0][0]);
      return values[at] > 0 &&
             !(begins_with_value && begins_with_name && (at == 0 || records[at - 1].cells.size() < cells));
    };
    while (first > 0 && is_like_data(first - 1)) --first;
    if (first == 0)
      throw Error("row " + std::to_string(records[0].line) + ": the data has no row of column names above it");
    header_ = records[first - 1];
    width_ = header_.cells.size();
    if (records.size() - first > kMostCells / width_)
      throw Error("it has more than " + std::to_string(kMostCells) + " cells");
    for (; first < records.size(); ++first) {
      if (records[first].cells != header_.cells && !is_comment(records[first])) add_row(std::move(records[first]));
    }
    if (rows_.empty()) throw Error("it has no row of data");
  }

  void add_row(Record row) {
    if (row.cells.size() > width_) {
      refuse(row, width_,
             "the header in row " + std::to_string(header_.line) + " ends before it; is " +
                 in_quotes({options_.separator}) + " really the separator?");
    }
    if (is_one_of(row.cells[0], {"total", "totals", "sum", "average", "mean"}))
      refuse(row, 0, "a summary is no part of the series; remove it");
    rows_.push_back(std::move(row));
  }

  // That of most cells, except that one number among words makes the words errors rather than the column ignored.
  Kind kind_of_column(std::size_t column) const {
    std::map<Kind, std::size_t> counts;
    for (const Record& row : rows_) {
      const std::string cell = row.cell(column);
      const Kind kind = kind_of(cell);
      // Nor is a column ignored whose cells are amounts with units, or dates in an unknown form.
      const std::size_t start = cell.find_first_not_of("+-($'= \xC2\xA3\xA5\xE2\x82\xAC");
      if (kind > Kind::text) ++counts[kind];
      if (kind == Kind::text && start != std::string::npos && is_digit(cell[start])) counts.emplace(Kind::number, 0);
    }
    return counts.empty() ? Kind::text : most_common(counts);
  }

  std::size_t first_of(Kind kind) const {
    return static_cast<std::size_t>(std::find(kinds_.begin(), kinds_.end(), kind) - kinds_.begin());
  }

  // Whether the cells of this kind are to be read the first of two ways. Empty when every cell can be read both ways.
  // `differing` is then the first cell whose value depends on it.
  struct Evidence {
    std::optional<bool> first_way;
    std::string differing;
  };
  template <class Read>
  Evidence weigh(Kind kind, const Read& read) const {
    Evidence found;
    for (const Record& row : rows_) {
      for (std::size_t column = 0; column < row.cells.size(); ++column) {
        if (kinds_[column] != kind) continue;
        const auto one = read(row.cells[column], true), other = read(row.cells[column], false);
        if (one.has_value() != other.has_value()) return {one.has_value(), ""};
        if (one != other && found.differing.empty())
          found.differing = place(row, column) + ": " + in_quotes(row.cells[column]);
      }
    }
    return found;
  }

  char decimal_mark() const {
    const Evidence found =
        weigh(Kind::number, [](const std::string& cell, bool point) { return parse_number(cell, point ? '.' : ','); });
    if (found.first_way) return *found.first_way ? '.' : ',';
    const auto holds_comma = [](const Record& row) {
      return std::any_of(row.cells.begin(), row.cells.end(), [](const std::string& cell) {
        return kind_of(cell) == Kind::number && cell.find(',') != std::string::npos;
      });
    };
    if (found.differing.empty() || (options_.separator == ',' && std::none_of(rows_.begin(), rows_.end(), holds_comma)))
      return '.';
    throw Error(found.differing +
                " may have a decimal mark or a thousands mark; say which with --decimal . or --decimal ,");
  }

  DateOrder date_order() const {
    if (options_.dates != DateOrder::unknown) return options_.dates;
    const Evidence found = weigh(Kind::date, [](const std::string& cell, bool day_first) {
      return parse_date(cell, day_first ? DateOrder::day_first : DateOrder::month_first);
    });
    if (found.differing.empty()) return found.first_way.value_or(true) ? DateOrder::day_first : DateOrder::month_first;
    throw Error(found.differing + " may begin with the day or the month; say which with --dates dmy or --dates mdy");
  }

  template <class Read>
  auto read_column(std::size_t column, const std::string& expected, const Read& read) const {
    std::vector<typename decltype(read(""))::value_type> values;
    for (const Record& row : rows_) {
      const auto value = read(row.cell(column));
      if (!value) refuse_cell(row, column, expected);
      values.push_back(*value);
    }
    return values;
  }

  std::vector<double> numbers(std::size_t column) const {
    return read_column(column, options_.decimal == '.' ? "a number" : "a number with a decimal comma",
                       [&](const std::string& cell) { return parse_number(cell, options_.decimal); });
  }

  // Row numbers or time stamps, which are no feature.
  bool numbers_the_rows(std::size_t column) const {
    const std::string name = header_.cell(column);
    return (column == 0 && name.empty()) || is_one_of(name, {"#", "index", "date", "time", "datetime", "timestamp"});
  }

  std::vector<std::int64_t> times() const {
    const std::size_t dates = first_of(Kind::date), clocks = first_of(Kind::time_of_day);
    if (dates == width_) return {};
    const DateOrder order = date_order();
    std::vector<std::int64_t> times =
        read_column(dates, "a date", [&](const std::string& cell) { return parse_date(cell, order); });
    if (clocks < width_) {
      const std::vector<std::int64_t> seconds = read_column(clocks, "a time of day", parse_time_of_day);
      for (std::size_t row = 0; row < times.size(); ++row) times[row] += seconds[row];
    }
    return times;
  }

  // Checks that the rows are evenly spaced in time, by their dates or else by their numbers.
  bool is_newest_first(const std::vector<std::int64_t>& times) const {
    std::size_t column = times.empty() ? 0 : first_of(Kind::date);
    while (times.empty() && column < width_ && !(kinds_[column] == Kind::number && numbers_the_rows(column))) ++column;
    if (column == width_ || rows_.size() < 2) return false;
    const std::vector<double> positions =
        times.empty() ? numbers(column) : std::vector<double>(times.begin(), times.end());
    std::map<double, std::size_t> steps;
    for (std::size_t row = 1; row < positions.size(); ++row) ++steps[positions[row] - positions[row - 1]];
    const double step = most_common(steps);
    // Months and years differ in length, and fractions of a day are rounded.
    const double slack = times.empty()                          ? std::abs(step) / 100
                         : std::abs(step) >= 28 * kSecondsInDay ? 3 * kSecondsInDay
                                                                : 0;
    for (std::size_t row = 1; row < positions.size(); ++row) {
      const double gap = positions[row] - positions[row - 1];
      if (gap != 0 && std::abs(gap - step) <= slack) continue;
      refuse(rows_[row], column,
             in_quotes(rows_[row].cell(column)) + " follows " + in_quotes(rows_[row - 1].cell(column)) +
                 (gap == 0         ? ", so a time is repeated"
                  : gap / step > 1 ? ", so there is a gap"
                                   : ", so the rows are out of order or unevenly spaced"));
    }
    return step < 0;
  }

  Options options_;
  Record header_;
  std::size_t width_ = 0;
  std::vector<Record> rows_;
  std::vector<Kind> kinds_;
};

inline Table parse(std::string_view bytes, const Options& options = {}) { return Parser(bytes, options).table(); }

inline Table read(const std::string& path, const Options& options = {}) try {
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> file(std::fopen(path.c_str(), "rb"),
                                                             [](std::FILE* open) { return std::fclose(open); });
  if (file == nullptr) throw Error("it cannot be opened");
  std::string bytes;
  char block[4096];
  while (const std::size_t count = std::fread(block, 1, sizeof block, file.get())) bytes.append(block, count);
  if (std::ferror(file.get()) != 0) throw Error("it cannot be read");
  return parse(bytes, options);
} catch (const Error& error) {
  throw Error(path + ": " + error.what());
}

}  // namespace csv
