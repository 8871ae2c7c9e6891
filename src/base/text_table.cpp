#include "base/text_table.hpp"

#include <algorithm>

namespace torshq::detail {
namespace {

std::size_t characters_in(const std::string& utf8) {
  return static_cast<std::size_t>(
      std::count_if(utf8.begin(), utf8.end(), [](char byte) { return (static_cast<unsigned char>(byte) >> 6U) != 2; }));
}

}  // namespace

std::string text_table(const std::vector<TextRow>& rows, const std::string& alignment) {
  std::vector<std::size_t> widths(alignment.size());
  for (const TextRow& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], characters_in(row[column]));
    }
  }
  std::string table;
  for (const TextRow& row : rows) {
    std::string line;
    for (std::size_t column = 0; column < row.size(); ++column) {
      const std::string padding(widths[column] - characters_in(row[column]), ' ');
      line += (alignment[column] == 'l' ? row[column] + padding : padding + row[column]) + "  ";
    }
    line.erase(line.find_last_not_of(' ') + 1);
    if (!line.empty()) table += line + "\n";
  }
  return table;
}

}  // namespace torshq::detail
