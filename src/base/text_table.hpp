// Columns of text for a terminal.
#pragma once
#include <string>
#include <vector>

namespace torshq::detail {

using TextRow = std::vector<std::string>;

// `alignment` has an 'l' or an 'r' for each column. Blank rows are left out.
std::string text_table(const std::vector<TextRow>& rows, const std::string& alignment);

}  // namespace torshq::detail
