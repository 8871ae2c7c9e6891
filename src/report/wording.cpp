#include "report/wording.hpp"

#include <algorithm>
#include <cmath>

#include "base/bytes.hpp"
#include "io/file.hpp"
#include "quant/attention_index.hpp"
#include "search/recipe_search.hpp"

namespace torshq {
namespace detail {
namespace {

std::string limits_in_words(const Budget& budget, const std::string& drop) {
  std::string limits;
  const auto add = [&](const std::string& limit) { limits += (limits.empty() ? "" : ", ") + limit; };
  if (budget.max_drop()) add("a drop of at most " + drop);
  if (const std::optional<std::size_t> bytes = budget.max_bytes()) add("at most " + byte_count(*bytes));
  if (const std::optional<double> milliseconds = budget.max_milliseconds()) add(text("at most ", *milliseconds, " ms"));
  if (const auto bytes = budget.max_workspace_bytes()) add("a workspace of at most " + byte_count(*bytes));
  return limits.empty() ? "no limits" : limits;
}

template <class Report>
void save_report(const Report& report, const std::string& path) {
  const std::string extension = file_extension(path);
  if (extension == ".html" || extension == ".htm") return write_file(path, report.html());
  if (extension == ".json") return write_file(path, report.json());
  if (extension == ".txt") return write_file(path, report.str());
  fail(path, ": a report's file name must end in .html, .json or .txt");
}

}  // namespace

std::string three_digits(double value) {
  if (value == 0) return "0";
  if (!std::isfinite(value)) return text(value);
  const int exponent = static_cast<int>(std::floor(std::log10(std::abs(value) * 1.0005)));
  if (exponent >= -4 && exponent < 6) return fixed(value, std::max(0, 2 - exponent));
  return text(fixed(value / std::pow(10.0, exponent), 2), "e", exponent);
}

std::string printable(const std::string& raw) {
  std::string shown;
  for (std::string_view rest = raw; !rest.empty();) {
    const auto lead = static_cast<std::uint8_t>(rest[0]);
    const std::size_t length = lead < 0x20 || lead == 0x7F ? 0 : utf8_length(rest);
    shown += length == 0 ? "\\x" + hex_digits(lead) : std::string(rest.substr(0, length));
    rest.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return shown;
}

std::string MetricFormat::score(double value) const { return share_ ? fixed(100 * value, 2) + "%" : text(value); }

std::string MetricFormat::drop(double value) const {
  if (!share_) return three_digits(value);
  return fixed(std::abs(value) < 5e-5 ? 0 : 100 * value, 2);
}

std::string MetricFormat::drop_with_interval(const OperatingPoint& point) const {
  return drop(point.drop) +
         (point.interval ? text(" (", drop(point.interval->lo), " to ", drop(point.interval->hi), ")") : "");
}

const char* method_name(SensitivityResults::Method method) {
  constexpr const char* kNames[] = {"measured", "estimated", "guessed"};
  return kNames[static_cast<std::size_t>(method)];
}

std::string sensitivity_caption(const SensitivityResults& results) {
  if (results.method == SensitivityResults::Method::guessed) {
    return "Drops guessed from the layers' names alone: nothing was measured.";
  }
  return text("Drop in ", printable(results.metric), results.metric_is_share ? ", in points," : "",
              " with one layer quantized at a time: ", method_name(results.method),
              results.samples > 0 ? text(" on ", results.samples, results.samples == 1 ? " sample" : " samples") : "",
              results.baseline ? ", where float has " + MetricFormat(results).score(*results.baseline) : "", ".");
}

std::vector<Precision> tried_precisions(const SensitivityResults& results) {
  std::vector<Precision> precisions;
  for (const LayerSensitivity& layer : results.layers) {
    for (const LayerSensitivity::Trial& trial : layer.trials) {
      if (std::find(precisions.begin(), precisions.end(), trial.precision) == precisions.end()) {
        precisions.push_back(trial.precision);
      }
    }
  }
  return precisions;
}

const LayerSensitivity::Trial* trial_at(const LayerSensitivity& layer, const Precision& precision) {
  for (const LayerSensitivity::Trial& trial : layer.trials) {
    if (trial.precision == precision) return &trial;
  }
  return nullptr;
}

bool is_within_noise(const LayerSensitivity::Trial& trial) {
  return trial.interval && trial.interval->lo <= 0 && trial.interval->hi >= 0;
}

Precision precision_shown(const LayerSensitivity& layer, const SearchReport* search) {
  if (search == nullptr) return layer.recommended;
  return layer.is_attention ? attention_precision(search->recipe.attention_of(layer.layer))
                            : search->recipe.precision_of(layer.layer);
}

std::size_t bytes_at(const LayerSensitivity& layer, const Precision& precision) {
  Precision with_static_range = precision;  // which a search lists where it fell back on a dynamic one
  with_static_range.dynamic = false;
  const LayerSensitivity::Trial* trial = trial_at(layer, precision);
  if (trial == nullptr) trial = trial_at(layer, with_static_range);
  return trial != nullptr ? trial->bytes : layer.float_bytes;
}

std::vector<std::string> heading_lines(const Precision& precision) {
  const std::string name = precision.name();
  const std::size_t comma = name.find(", ");
  const std::string weights = name.substr(0, comma);
  const std::size_t space = weights.find(' ');
  return {weights.substr(0, space), space == std::string::npos ? "" : weights.substr(space + 1),
          comma == std::string::npos ? "" : name.substr(comma + 2)};
}

// A weight that only training reads as a float has to be kept as one, so fine-tuning can add bytes.
std::vector<std::pair<std::string, OperatingPoint>> named_points(const SearchReport& report) {
  if (!report.calibrated || !report.fine_tuned) return {{"float", report.original}, {"chosen", report.chosen}};
  const bool kept = keeps_fine_tuning(report);
  return {{"float", report.original},
          {kept ? "calibrated" : "calibrated (chosen)", *report.calibrated},
          {kept ? "fine-tuned (chosen)" : "fine-tuned", *report.fine_tuned}};
}

std::string times_smaller(const SearchReport& report, const OperatingPoint& point) {
  return fixed(point.bytes == 0 ? 1 : static_cast<double>(report.original.bytes) / static_cast<double>(point.bytes), 1);
}

std::string budget_in_words(const SearchReport& report) {
  const MetricFormat format(report.sensitivity);
  return limits_in_words(report.budget, format.drop(report.budget.max_drop().value_or(0)) + format.drop_unit());
}

std::string latency_heading(const SearchReport& report) { return text("latency, batch ", report.latency_batch); }

}  // namespace detail

std::string Budget::str() const { return detail::limits_in_words(*this, detail::text(drop_.value_or(0))); }

void SensitivityResults::save(const std::string& path) const { detail::save_report(*this, path); }
void SearchReport::save(const std::string& path) const { detail::save_report(*this, path); }

}  // namespace torshq
