// What must hold for any input to the CSV reader of the examples. The fuzzer and the mutation test share it.
#pragma once
#include "../../examples/csv.hpp"

namespace csv {

inline bool is_consistent(const Table& table) {
  if (table.columns.empty() || table.names.size() != table.columns.size() || table.rows() == 0) return false;
  for (const std::vector<double>& column : table.columns) {
    if (column.size() != table.rows()) return false;
    if (!std::all_of(column.begin(), column.end(), [](double value) { return std::isfinite(value); })) return false;
  }
  return table.times.empty() ||
         (table.times.size() == table.rows() &&
          std::adjacent_find(table.times.begin(), table.times.end(), std::greater_equal<>()) == table.times.end());
}

inline std::optional<Table> parsed_unless_refused(std::string_view bytes) {
  try {
    return parse(bytes);
  } catch (const Error&) {
    return std::nullopt;
  }
}

// It is refused with an Error, or the table is whole and its numbers survive being written and read again.
inline bool is_refused_or_read_soundly(std::string_view bytes) {
  const std::optional<Table> table = parsed_unless_refused(bytes);
  if (!table) return true;
  if (!is_consistent(*table)) return false;
  std::string written = "value\n";
  for (const double value : table->columns.back()) {
    char number[40];
    std::snprintf(number, sizeof number, "%.17e\n", value);
    written += number;
  }
  return parse(written).columns[0] == table->columns.back();
}

}  // namespace csv
