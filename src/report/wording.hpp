// What the text and the HTML report have in common.
#pragma once
#include <string>
#include <utility>
#include <vector>

#include "search/search.hpp"

namespace torshq::detail {

// Three significant digits: "0.00123", "45.6", "1.20e-7".
std::string three_digits(double value);
// Control characters and stray bytes become \xNN.
std::string printable(const std::string& raw);

// Scores and drops, as percentages and points where the metric is a share.
class MetricFormat {
 public:
  explicit MetricFormat(const SensitivityResults& results) : share_(results.metric_is_share) {}

  std::string score(double value) const;
  std::string drop(double value) const;
  std::string drop_with_interval(const OperatingPoint& point) const;
  const char* drop_unit() const { return share_ ? " points" : ""; }
  double drop_factor() const { return share_ ? 100 : 1; }

 private:
  bool share_;
};

const char* method_name(SensitivityResults::Method method);
std::string sensitivity_caption(const SensitivityResults& results);

// The precisions that any layer was tried at, in the order in which they first appear.
std::vector<Precision> tried_precisions(const SensitivityResults& results);
const LayerSensitivity::Trial* trial_at(const LayerSensitivity& layer, const Precision& precision);  // or null
// Whether the drop cannot be told from none.
bool is_within_noise(const LayerSensitivity::Trial& trial);
// The recipe's precision, or without a search the recommended one.
Precision precision_shown(const LayerSensitivity& layer, const SearchReport* search);
std::size_t bytes_at(const LayerSensitivity& layer, const Precision& precision);
// "w4 channel, a8" as "w4", "channel" and "a8", for a narrow column.
std::vector<std::string> heading_lines(const Precision& precision);

// The float model, then the calibrated and the fine-tuned one, or else the chosen one.
std::vector<std::pair<std::string, OperatingPoint>> named_points(const SearchReport& report);
std::string times_smaller(const SearchReport& report, const OperatingPoint& point);
std::string budget_in_words(const SearchReport& report);
std::string latency_heading(const SearchReport& report);

}  // namespace torshq::detail
