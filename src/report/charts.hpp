// The report's charts, as SVG for its page, whose style sheet gives them their colours.
#pragma once
#include <string>

#include "search/search.hpp"

namespace torshq::detail {

// Safe as an element's text and as a quoted attribute.
std::string html_text(const std::string& raw);

// Drop against size: the predicted frontier, the measured recipes, the budget and the chosen point.
std::string frontier_chart(const SearchReport& report);
// Counts are drawn on a logarithmic scale, so that the tails show.
std::string histogram_chart(const LayerSensitivity::Histogram& histogram,
                            const std::optional<LayerSensitivity::Trial::Clipping>& clipping);

}  // namespace torshq::detail
