#include "report/charts.hpp"

#include <algorithm>
#include <cmath>

#include "report/wording.hpp"

namespace torshq::detail {
namespace {

// From values in [lo, hi] to pixels in [from, to].
struct ChartAxis {
  double lo, hi, from, to;

  double operator()(double value) const { return hi > lo ? from + (value - lo) / (hi - lo) * (to - from) : from; }
};

std::string pixels(double position) { return fixed(position, 1); }

std::string svg_line(const char* style, double x1, double y1, double x2, double y2) {
  return text("<path class='", style, "' d='M", pixels(x1), " ", pixels(y1), "L", pixels(x2), " ", pixels(y2), "'/>");
}

std::string svg_label(const char* style, double x, double y, const std::string& words) {
  return text("<text class='", style, "' x='", pixels(x), "' y='", pixels(y), "'>", html_text(words), "</text>");
}

// 1, 2 or 5 times a power of ten.
double round_step_above(double least) {
  const double power = std::pow(10.0, std::floor(std::log10(least)));
  for (const double factor : {1.0, 2.0, 5.0}) {
    if (factor * power >= least) return factor * power;
  }
  return 10 * power;
}

class FrontierChart {
 public:
  explicit FrontierChart(const SearchReport& report) : report_(report), format_(report.sensitivity) {
    double smallest = log_size(report.chosen.bytes), largest = std::max(smallest, log_size(report.original.bytes));
    if (!report.frontier.empty()) smallest = std::min(smallest, log_size(report.frontier.front().bytes));
    x_ = {smallest - 0.06, largest + 0.06, kLeft, kRight};

    // The smallest recipes may lose many times the budget, and would flatten all that matters.
    const ConfidenceInterval chosen = report.chosen.interval.value_or(ConfidenceInterval{0, report.chosen.drop});
    double top = 2.5 * std::max(report.budget.max_drop().value_or(0), chosen.hi), bottom = std::min(0.0, chosen.lo);
    if (!(top > 0) && !report.frontier.empty()) top = report.frontier.front().drop;
    if (!(top > 0 && std::isfinite(top))) top = 1;
    for (const OperatingPoint& point : report.measured) {
      if (point.interval) bottom = std::min(bottom, point.interval->lo);
    }
    bottom = std::max(bottom, -1e6 * top);
    y_ = {bottom - 0.08 * top, top, kBottom, kTop};
  }

  std::string svg() const {
    std::string marks = predicted_line();
    for (const OperatingPoint& point : report_.measured) marks += marker("measured", point, 3.5);
    marks += marker("float", report_.original, 5) + marker("chosen", report_.chosen, 6.5);
    return text(
        "<svg viewBox='0 0 1040 290' role='img' aria-label='Drop against size'><clipPath id='plot'><rect x='", kLeft,
        "' y='", kTop, "' width='", kRight - kLeft, "' height='", kBottom - kTop, "'/></clipPath>", grid(), limits(),
        "<g clip-path='url(#plot)'>", marks, "</g>", svg_label("middle", x_of(report_.original), y_(0) - 12, "float"),
        svg_label("chosen-label", x_of(report_.chosen) + 12, y_of(report_.chosen.drop) + 17, "chosen"), "</svg>");
  }

 private:
  static constexpr double kLeft = 62, kRight = 1030, kTop = 10, kBottom = 262;

  static double log_size(std::size_t bytes) { return std::log10(static_cast<double>(std::max<std::size_t>(bytes, 1))); }
  double x_of(const OperatingPoint& point) const { return x_(log_size(point.bytes)); }
  double y_of(double drop) const { return std::clamp(y_(drop), -1e5, 1e5); }

  std::string grid() const {
    std::string lines;
    const double step = round_step_above((y_.hi - y_.lo) / 7);
    for (auto tick = std::llround(std::ceil(y_.lo / step)); static_cast<double>(tick) * step <= y_.hi; ++tick) {
      const double drop = static_cast<double>(tick) * step;
      lines += svg_line(tick == 0 ? "axis" : "grid", kLeft, y_(drop), kRight, y_(drop));
      lines += svg_label("end", kLeft - 8, y_(drop) + 4, text(drop * format_.drop_factor()));
    }
    for (std::size_t power = 1; log_size(power) < x_.hi && power < ~std::size_t{0} / 10; power *= 10) {
      for (const std::size_t bytes : {power, 2 * power, 5 * power}) {
        if (log_size(bytes) < x_.lo || log_size(bytes) > x_.hi) continue;
        const double x = x_(log_size(bytes));
        lines += svg_line("grid", x, kTop, x, kBottom) + svg_label("middle", x, kBottom + 20, byte_count(bytes));
      }
    }
    return lines;
  }

  std::string limits() const {
    std::string lines;
    if (const std::optional<double> drop = report_.budget.max_drop()) {
      lines += svg_line("limit", kLeft, y_(*drop), kRight, y_(*drop));
      lines += svg_label("end limit-label", kRight - 90, y_(*drop) - 7, "budget");
    }
    if (const std::optional<std::size_t> bytes = report_.budget.max_bytes(); bytes && log_size(*bytes) < x_.hi) {
      const double x = x_(log_size(*bytes));
      lines += svg_line("limit", x, kTop, x, kBottom) + svg_label("limit-label", x + 7, kTop + 14, "budget");
    }
    return lines;
  }

  // A staircase: between two recipes' sizes, the smaller one is the best there is.
  std::string predicted_line() const {
    std::string path;
    for (const OperatingPoint& point : report_.frontier) {
      path += text(path.empty() ? "M" : "H", pixels(x_of(point)), path.empty() ? " " : "V", pixels(y_of(point.drop)));
    }
    return "<path class='predicted' d='" + path + "'/>";
  }

  std::string marker(const char* style, const OperatingPoint& point, double radius) const {
    if (!std::isfinite(point.drop)) return {};
    const double x = x_of(point);
    return text("<g class='", style, "'><title>", byte_count(point.bytes), ", drop ", format_.drop_with_interval(point),
                "</title>",
                point.interval ? svg_line("whisker", x, y_of(point.interval->lo), x, y_of(point.interval->hi)) : "",
                "<circle cx='", pixels(x), "' cy='", pixels(y_of(point.drop)), "' r='", radius, "'/></g>");
  }

  const SearchReport& report_;
  MetricFormat format_;
  ChartAxis x_{}, y_{};
};

}  // namespace

std::string html_text(const std::string& raw) {
  std::string escaped;
  for (const char byte : printable(raw)) {
    switch (byte) {
      case '&': escaped += "&amp;"; break;
      case '<': escaped += "&lt;"; break;
      case '>': escaped += "&gt;"; break;
      case '"': escaped += "&quot;"; break;
      case '\'': escaped += "&#39;"; break;
      default: escaped += byte;
    }
  }
  return escaped;
}

std::string frontier_chart(const SearchReport& report) { return FrontierChart(report).svg(); }

std::string histogram_chart(const LayerSensitivity::Histogram& histogram,
                            const std::optional<LayerSensitivity::Trial::Clipping>& clipping) {
  constexpr double kLeft = 2, kRight = 238, kTop = 4, kBottom = 74;
  const double end = histogram.first + histogram.width * static_cast<double>(histogram.counts.size());
  const ChartAxis x{std::min(histogram.first, clipping ? clipping->lo : end),
                    std::max(end, clipping ? clipping->hi : end), kLeft, kRight};
  const auto height_of = [](std::int64_t count) { return std::log1p(static_cast<double>(count)); };
  const ChartAxis y{0, height_of(*std::max_element(histogram.counts.begin(), histogram.counts.end())), kBottom, kTop};

  std::string outline = text("M", pixels(x(histogram.first)), " ", kBottom);
  double edge = histogram.first;
  for (const std::int64_t count : histogram.counts) {
    outline += text("V", pixels(y(height_of(count))), "H", pixels(x(edge += histogram.width)));
  }
  std::string range;
  if (clipping) {
    range = text("<path class='covered' d='M", pixels(x(clipping->lo)), " 0H", pixels(x(clipping->hi)), "V", kBottom,
                 "H", pixels(x(clipping->lo)), "Z'/>");
    for (const double bound : {clipping->lo, clipping->hi}) range += svg_line("limit", x(bound), 0, x(bound), kBottom);
  }
  return text("<svg viewBox='0 0 240 92' role='img' aria-label='Histogram of the input'>", range,
              "<path class='bars' d='", outline, "V", kBottom, "Z'/>",
              svg_line("axis", kLeft, kBottom, kRight, kBottom), svg_label("start", kLeft, 89, three_digits(x.lo)),
              svg_label("end", kRight, 89, three_digits(x.hi)), "</svg>");
}

}  // namespace torshq::detail
