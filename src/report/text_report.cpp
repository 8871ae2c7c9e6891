// The report as tables for a terminal.
#include "base/text_table.hpp"
#include "report/wording.hpp"

namespace torshq {
namespace detail {
namespace {

std::string sensitivity_table(const SensitivityResults& results, const SearchReport* search) {
  if (results.layers.empty()) return "No layers to quantize.\n";
  const std::vector<Precision> precisions = tried_precisions(results);
  std::vector<TextRow> rows = {{"layer"}, {""}, {""}};
  for (const Precision& precision : precisions) {
    const std::vector<std::string> lines = heading_lines(precision);
    for (std::size_t line = 0; line < lines.size(); ++line) rows[line].push_back(lines[line]);
  }
  rows[0].emplace_back(search != nullptr ? "chosen" : "recommended");
  if (results.layers[0].float_bytes > 0) rows[0].emplace_back("size");

  const MetricFormat format(results);
  std::string failures;
  bool any_noise = false;
  for (const LayerSensitivity& layer : results.layers) {
    TextRow& row = rows.emplace_back(TextRow{printable(layer.layer)});
    for (const Precision& precision : precisions) {
      const LayerSensitivity::Trial* trial = trial_at(layer, precision);
      if (trial == nullptr) {
        row.emplace_back("-");
      } else if (trial->failed()) {
        row.emplace_back("failed");
        failures += text(row[0], " at ", precision.name(), " failed: ", printable(trial->failure), "\n");
      } else {
        any_noise = any_noise || is_within_noise(*trial);
        row.push_back((is_within_noise(*trial) ? "~" : "") + format.drop(trial->drop));
      }
    }
    const Precision& shown = precision_shown(layer, search);
    row.push_back(shown.name());
    if (layer.float_bytes > 0) row.push_back(byte_count(bytes_at(layer, shown)));
  }
  return text(sensitivity_caption(results), "\n\n", text_table(rows, "l" + std::string(precisions.size(), 'r') + "lr"),
              any_noise ? "~ within the sampling noise, at 95%\n" : "", failures);
}

std::string doubt_lines(const std::vector<std::string>& doubts) {
  std::string lines;
  for (const std::string& doubt : doubts) lines += text(lines.empty() ? "\n" : "", "Doubt: ", printable(doubt), ".\n");
  return lines;
}

std::string change_table(const SearchReport& report) {
  if (!report.plain_snr_db) return {};
  std::vector<TextRow> rows = {{"layer", "remedy", "because", "dB alone", "now"}};
  for (const LayerChange& change : report.changes) {
    rows.push_back({printable(change.layer), change.remedy, change.cause, fixed(change.snr_db_before, 1),
                    fixed(change.snr_db_after, 1)});
  }
  return text("Plain int8 gives an SNR of ", fixed(*report.plain_snr_db, 1), " dB",
              rows.size() == 1 ? ", and no layer was changed.\n\n"
                               : text(", and these changes ", fixed(report.snr_db.value_or(0), 1), " dB:\n\n",
                                      text_table(rows, "lllrr"), '\n'));
}

std::string output_table(const std::vector<OutputScore>& outputs) {
  if (outputs.size() < 2) return {};
  std::vector<TextRow> rows = {{"output", "metric", "score", "drop"}};
  for (const OutputScore& output : outputs) {
    rows.push_back({printable(output.output), printable(output.metric), text(output.score), three_digits(output.drop)});
  }
  return "\n" + text_table(rows, "llrr");
}

}  // namespace
}  // namespace detail

std::string SensitivityResults::str() const {
  return detail::sensitivity_table(*this, nullptr) + detail::doubt_lines(doubts);
}

std::string SearchReport::str() const {
  const detail::MetricFormat format(sensitivity);
  std::vector<detail::TextRow> rows = {{"model", detail::printable(sensitivity.metric), "drop (95% interval)", "size",
                                        "smaller", detail::latency_heading(*this)}};
  for (const auto& [name, point] : detail::named_points(*this)) {
    rows.push_back({name, point.score ? format.score(*point.score) : "",
                    rows.size() == 1 ? "" : format.drop_with_interval(point), detail::byte_count(point.bytes),
                    detail::times_smaller(*this, point) + "x",
                    point.milliseconds ? detail::three_digits(*point.milliseconds) + " ms" : ""});
  }
  const std::string search = snr_db && sensitivity.layers.empty()
                                 ? ""
                                 : detail::text(detail::sensitivity_table(sensitivity, this),
                                                "\nBudget: ", detail::budget_in_words(*this), ".\n\n");
  if (latency_batch == 0) rows[0].back().clear();
  return detail::text(search, detail::change_table(*this), detail::text_table(rows, "lrrrrr"),
                      detail::output_table(chosen.outputs), detail::doubt_lines(doubts));
}

}  // namespace torshq
