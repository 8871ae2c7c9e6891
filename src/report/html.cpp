// The report as one page, with no script and no other file.
#include <algorithm>
#include <cmath>

#include "report/charts.hpp"
#include "report/wording.hpp"

namespace torshq {
namespace detail {
namespace {

constexpr const char* kReportHead = R"(<!doctype html>
<html lang='en'><head><meta charset='utf-8'><meta name='viewport' content='width=device-width,initial-scale=1'>
<style>
:root{color-scheme:light dark;--page:#f5f6f8;--card:#fff;--ink:#1a2230;--faint:#626c7e;--rule:#e2e5eb;--accent:#2563d9;
--limit:#c2410c;--heat:240,110,40}
@media(prefers-color-scheme:dark){:root{--page:#101318;--card:#191e26;--ink:#e7eaf0;--faint:#98a2b3;--rule:#2b323e;
--accent:#6ea3ff;--limit:#fb923c;--heat:205,80,25}}
*{box-sizing:border-box}
body{margin:0 auto;max-width:1140px;padding:28px 24px;background:var(--page);color:var(--ink);
font:14px/1.45 Inter,system-ui,sans-serif;font-variant-numeric:tabular-nums}
h1{font-size:24px;margin:0;letter-spacing:-.02em}h2{font-size:16px;margin:0}
h3{font-size:14px;margin:0;overflow-wrap:anywhere}
p,small{color:var(--faint)}p{margin:2px 0 14px}small{display:block;font-size:12px;font-weight:400}
section,.tiles div{background:var(--card);border:1px solid var(--rule);border-radius:10px;padding:16px 20px}
section{margin:14px 0}
.tiles,.layers{display:grid;gap:14px;grid-template-columns:repeat(auto-fit,minmax(220px,1fr))}
.layers{gap:18px 24px;grid-template-columns:repeat(auto-fill,minmax(220px,1fr))}
.tiles b{display:block;font-size:26px;letter-spacing:-.02em}
.scroll{overflow-x:auto}.scroll svg{min-width:640px}
table{width:100%;border-spacing:3px}th,td{padding:6px 10px;text-align:center;white-space:nowrap;border-radius:6px}
th{font-weight:600;vertical-align:top}.left{text-align:left}.right{text-align:right}
.cell{background:linear-gradient(rgba(var(--heat),var(--h)),rgba(var(--heat),var(--h))),var(--page);--h:0;
width:96px}
.noise,.failed{color:var(--faint)}.failed{font-style:italic}
.picked{box-shadow:inset 0 0 0 2px var(--accent);font-weight:700;color:var(--ink)}
svg{display:block;width:100%}svg text{fill:var(--faint);font-size:12px}.layers svg{margin:8px 0 2px}
.layers svg text{font-size:11px}.middle{text-anchor:middle}.end{text-anchor:end}
.grid{stroke:var(--rule)}.axis{stroke:var(--faint)}
.limit{stroke:var(--limit);stroke-width:1.5;stroke-dasharray:5 4}svg .limit-label{fill:var(--limit)}
.predicted{fill:none;stroke:var(--accent);stroke-width:2;stroke-linejoin:round;opacity:.6}
.measured{fill:var(--card);stroke:var(--faint)}.measured .whisker{opacity:.4}.float{fill:var(--ink)}
.chosen{fill:var(--accent);stroke:var(--accent);stroke-width:2}.chosen circle{stroke:var(--card)}
svg .chosen-label{fill:var(--accent);font-weight:600}
.bars{fill:var(--accent);opacity:.75}.covered{fill:var(--limit);opacity:.06}
</style>)";

std::string report_tile(const std::string& label, const std::string& figure, const std::string& note) {
  return text("<div><small>", html_text(label), "</small><b>", html_text(figure), "</b><small>", html_text(note),
              "</small></div>");
}

std::string report_section(const char* title, const std::string& caption, const std::string& body) {
  return text("<section><h2>", title, "</h2><p>", html_text(caption), "</p>", body, "</section>\n");
}

class ReportPage {
 public:
  ReportPage(const SensitivityResults& results, const SearchReport* search)
      : results_(results), search_(search), format_(results), precisions_(tried_precisions(results)) {
    for (const LayerSensitivity& layer : results.layers) {
      for (const Trial& trial : layer.trials) {
        if (!trial.failed()) worst_drop_ = std::max(worst_drop_, trial.drop);
      }
    }
  }

  std::string html() const {
    const char* title = search_ != nullptr ? "Quantization report" : "Sensitivity report";
    const std::size_t layers = results_.layers.size();
    return text(kReportHead, "<title>", title, "</title></head><body><h1>", title, "</h1><p>torshq &middot; ", layers,
                layers == 1 ? " layer" : " layers",
                search_ != nullptr ? " &middot; budget: " + html_text(budget_in_words(*search_)) : "", "</p>\n",
                doubts(), search_ != nullptr ? tiles() + changes() : "", layers > 0 ? heat_map() : "",
                search_ != nullptr ? frontier() : "", histograms(), "</body></html>\n");
  }

 private:
  using Trial = LayerSensitivity::Trial;

  std::string doubts() const {
    std::string items;
    for (const std::string& doubt : search_ != nullptr ? search_->doubts : results_.doubts) {
      items += "<li>" + html_text(doubt) + "</li>";
    }
    return items.empty() ? "" : report_section("Doubts", "The figures below may mislead.", "<ul>" + items + "</ul>");
  }

  std::string changes() const {
    std::string items;
    for (const LayerChange& change : search_->changes) {
      items += text("<li>", html_text(change.layer), ": ", change.remedy, ", because ", change.cause, "</li>");
    }
    return items.empty() ? "" : report_section("Changes", "Plain int8 harms these layers.", "<ul>" + items + "</ul>");
  }

  std::string tiles() const {
    const OperatingPoint &original = search_->original, &chosen = search_->chosen;
    std::string all =
        report_tile("size", byte_count(chosen.bytes),
                    text(times_smaller(*search_, chosen), " times smaller than ", byte_count(original.bytes)));
    if (chosen.score && original.score) {
      all += report_tile(results_.metric, format_.score(*chosen.score), "float has " + format_.score(*original.score));
    }
    all += report_tile("drop", format_.drop(chosen.drop) + format_.drop_unit(), interval_words(chosen.interval));
    if (chosen.milliseconds && original.milliseconds) {
      all += report_tile(latency_heading(*search_), three_digits(*chosen.milliseconds) + " ms",
                         "float takes " + three_digits(*original.milliseconds) + " ms");
    }
    return "<div class='tiles'>" + all + "</div>\n";
  }

  std::string frontier() const {
    std::string caption =
        text("Drop in ", results_.metric, results_.metric_is_share ? ", in points," : "",
             " against size. The line is the best that the trials predict. Rings are recipes that were "
             "measured, with 95% intervals, and the large dot is the one chosen.");
    if (search_->calibrated && search_->fine_tuned) {
      caption += text(" Its drop was ", format_.drop(search_->calibrated->drop), " before fine-tuning, and ",
                      format_.drop(search_->fine_tuned->drop), " after.");
    }
    return report_section("Frontier", caption, "<div class='scroll'>" + frontier_chart(*search_) + "</div>");
  }

  std::string interval_words(const std::optional<ConfidenceInterval>& interval) const {
    return interval ? text("95% interval ", format_.drop(interval->lo), " to ", format_.drop(interval->hi)) : "";
  }

  static std::vector<std::string> facts_of(const Trial& trial) {
    std::vector<std::string> facts;
    if (trial.snr_db) facts.push_back("SNR " + fixed(*trial.snr_db, 1) + " dB");
    if (trial.clipping) facts.push_back(three_digits(100 * trial.clipping->share) + "% clipped");
    if (trial.bytes > 0) facts.push_back(byte_count(trial.bytes));
    if (trial.milliseconds) facts.push_back(three_digits(*trial.milliseconds) + " ms");
    return facts;
  }

  static std::string dotted_list(const std::vector<std::string>& facts) {
    std::string list;
    for (const std::string& fact : facts) {
      if (!fact.empty()) list += (list.empty() ? "" : " &middot; ") + html_text(fact);
    }
    return list;
  }

  std::string cell(const Trial* trial, bool picked) const {
    if (trial == nullptr) return "<td></td>";
    if (trial->failed()) return "<td class='cell failed' title='" + html_text(trial->failure) + "'>failed</td>";
    std::vector<std::string> facts = facts_of(*trial);
    facts.insert(facts.begin(), interval_words(trial->interval));
    const double heat = trial->drop > 0 ? 0.9 * std::sqrt(trial->drop / worst_drop_) : 0;
    return text("<td class='cell", is_within_noise(*trial) ? " noise" : "", picked ? " picked" : "",
                "' style='--h:", fixed(heat, 3), "' title='", dotted_list(facts), "'>", format_.drop(trial->drop),
                "</td>");
  }

  std::string heat_map() const {
    std::string table = "<tr><th class='left'>layer</th>";
    for (const Precision& precision : precisions_) {
      const std::vector<std::string> lines = heading_lines(precision);
      table += text("<th>", lines[0], "<small>", dotted_list({lines[1], lines[2]}), "</small></th>");
    }
    table += text("<th class='left'>", search_ != nullptr ? "chosen" : "recommended", "</th><th></th></tr>\n");
    for (const LayerSensitivity& layer : results_.layers) {
      const Precision& shown = precision_shown(layer, search_);
      table += "<tr><th class='left'>" + html_text(layer.layer) + "</th>";
      for (const Precision& precision : precisions_) table += cell(trial_at(layer, precision), precision == shown);
      table += text("<td class='left'>", shown.name(), "</td><td class='right'>",
                    layer.float_bytes > 0 ? byte_count(bytes_at(layer, shown)) : "", "</td></tr>\n");
    }
    const char* legend = results_.samples > 0 && results_.method == SensitivityResults::Method::measured
                             ? " Grey is within the noise."
                             : "";
    return report_section("Sensitivity", sensitivity_caption(results_) + legend,
                          "<div class='scroll'><table>" + table + "</table></div>");
  }

  std::string histograms() const {
    std::string cards;
    for (const LayerSensitivity& layer : results_.layers) {
      if (layer.input.counts.empty()) continue;
      const Precision& shown = precision_shown(layer, search_);
      const Trial* trial = trial_at(layer, shown);
      cards += text("<div><h3>", html_text(layer.layer), "</h3><small>", shown.name(), "</small>",
                    histogram_chart(layer.input, trial != nullptr ? trial->clipping : std::nullopt), "<small>",
                    trial != nullptr ? dotted_list(facts_of(*trial)) : "", "</small></div>\n");
    }
    if (cards.empty()) return {};
    return report_section(
        "Inputs",
        "Each layer's input during calibration, with counts on a logarithmic scale. Dashed lines bound "
        "the range that its codes cover.",
        "<div class='layers'>" + cards + "</div>");
  }

  const SensitivityResults& results_;
  const SearchReport* search_;
  MetricFormat format_;
  std::vector<Precision> precisions_;
  double worst_drop_ = 0;
};

}  // namespace
}  // namespace detail

std::string SensitivityResults::html() const { return detail::ReportPage(*this, nullptr).html(); }
std::string SearchReport::html() const { return detail::ReportPage(sensitivity, this).html(); }

}  // namespace torshq
