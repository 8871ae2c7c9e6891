#include "quant/fixed_basis.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "ops/shape/views.hpp"
#include "tensor/hooks.hpp"

namespace torshq::detail {
namespace {

using BasisLine = std::vector<float>;
constexpr std::int64_t kShortestBasis = 8;

// A few rows, spread over the matrix, and no more of each than the tests need.
std::vector<BasisLine> sampled_rows(const Tensor& matrix, std::int64_t longest) {
  constexpr std::int64_t kRows = 8;
  const std::int64_t step = std::max<std::int64_t>(matrix.size(0) / kRows - 1, 1) | 1;  // odd, to miss a basis's zeros
  const Tensor picked = slice(slice(matrix, 0, step / 2, step * kRows, step), 1, 0, longest);
  const std::vector<float> values = picked.to_vector();
  const auto width = static_cast<std::ptrdiff_t>(picked.size(1));
  std::vector<BasisLine> rows;
  for (auto first = values.begin(); first != values.end(); first += width) rows.emplace_back(first, first + width);
  return rows;
}

// In a sinusoid, each value's neighbours sum to c times that value, with one c for its frequency. A basis may join a
// half of cosines to a half of sines, or interleave them, so c is a median and a few values may miss it.
std::optional<double> sinusoid_factor(const BasisLine& line, std::size_t stride) {
  constexpr double kTolerance = 2e-3;  // of the peak: what f16 leaves
  float peak = 0;
  for (const float value : line) peak = std::max(peak, std::fabs(value));
  std::vector<double> factors;
  for (std::size_t at = stride; at + stride < line.size(); ++at) {
    if (std::fabs(line[at]) > peak / 4) factors.push_back((line[at - stride] + line[at + stride]) / line[at]);
  }
  if (factors.size() < 2 || !std::isfinite(peak)) return std::nullopt;
  std::sort(factors.begin(), factors.end());
  const double factor = factors[factors.size() / 2];
  std::size_t misses = 0;
  for (std::size_t at = stride; at + stride < line.size(); ++at)
    misses += std::fabs(line[at - stride] + line[at + stride] - factor * line[at]) <= kTolerance * peak ? 0U : 1U;
  return misses <= 2 + line.size() / 16 && 2 * misses < line.size() - 2 * stride ? std::optional(factor) : std::nullopt;
}

// Along the axis of frequencies every line is a sinusoid, whatever window shapes the other axis, and each has another
// period. A table of positions is the same.
bool has_sinusoid_rows(const Tensor& matrix) {
  const std::vector<BasisLine> rows = sampled_rows(matrix, 64);
  for (const std::size_t stride : {1U, 2U}) {
    std::vector<double> factors;
    for (const BasisLine& row : rows) {
      if (const std::optional<double> factor = sinusoid_factor(row, stride)) factors.push_back(*factor);
    }
    const auto [least, most] = std::minmax_element(factors.begin(), factors.end());
    if (factors.size() >= 3 && 2 * factors.size() > rows.size() && *most - *least > 0.02) return true;
  }
  return false;
}

// Each row is one tone under a slow window, as in a constant-Q bank, and the tones differ.
bool has_tone_rows(const Tensor& matrix) {
  const std::vector<BasisLine> rows = sampled_rows(matrix, 8193);
  std::vector<double> factors;
  for (const BasisLine& row : rows) {
    double energy = 0, products = 0, neighbours = 0;
    for (std::size_t at = 1; at + 1 < row.size(); ++at) {
      const double value = row[at], sum = static_cast<double>(row[at - 1]) + row[at + 1];
      energy += value * value;
      products += value * sum;
      neighbours += sum * sum;
    }
    if (energy > 0 && neighbours - products * products / energy < 0.02 * energy) factors.push_back(products / energy);
  }
  const auto [least, most] = std::minmax_element(factors.begin(), factors.end());
  return matrix.size(1) >= 32 && factors.size() >= 3 && 4 * factors.size() >= 3 * rows.size() && *most - *least > 0.2;
}

// Each row is one short run of positive values, and the runs move along.
bool has_band_rows(const Tensor& matrix) {
  std::ptrdiff_t last_start = 0, widest = 0;
  for (const BasisLine& row : sampled_rows(matrix, 8193)) {
    const auto is_zero = [](float value) { return value == 0; };
    const auto first = std::find_if_not(row.begin(), row.end(), is_zero);
    const auto end = std::find_if(first, row.end(), [](float value) { return !(value > 0); });
    if (first == row.end()) continue;
    if (!std::all_of(end, row.end(), is_zero) || first - row.begin() < last_start || 2 * (end - first) > matrix.size(1))
      return false;
    last_start = first - row.begin();
    widest = std::max(widest, end - first);
  }
  return widest > 2 && last_start >= widest;
}

bool is_progression(const BasisLine& values) {
  bool rises = true, falls = true, geometric = true;
  for (std::size_t at = 1; at < values.size(); ++at) {
    rises = rises && values[at] > values[at - 1];
    falls = falls && values[at] < values[at - 1];
    geometric = geometric && std::fabs(values[at] * values[0] / (values[at - 1] * values[1]) - 1) < 1e-2F;
  }
  return (rises || falls) && values.size() >= (geometric ? 4U : 12U);
}

}  // namespace

const char* fixed_basis_kind(const Tensor& weight) {
  if (weight.rank() == 0 || weight.numel() == 0 || !is_floating(weight.dtype()) || is_placeholder(weight))
    return nullptr;
  const AsideScope aside;
  Tensor matrix = squeeze(snapshot(weight));
  if (matrix.rank() == 1) return is_progression(matrix.to_vector()) ? "a table of frequencies or steps" : nullptr;
  if (matrix.rank() == 3 && matrix.size(0) == 2) matrix = select(matrix, 0, 0);  // real and imaginary parts
  if (matrix.rank() != 2) return nullptr;
  const auto either_way = [&](bool (*test)(const Tensor&)) {
    return (matrix.size(1) >= kShortestBasis && test(matrix)) ||
           (matrix.size(0) >= kShortestBasis && test(transpose(matrix, 0, 1)));
  };
  if (either_way(has_band_rows)) return "a bank of filters";
  if (either_way(has_sinusoid_rows) || either_way(has_tone_rows)) return "a Fourier basis or a table of sinusoids";
  return nullptr;
}

}  // namespace torshq::detail
