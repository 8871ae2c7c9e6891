#include <algorithm>
#include <cmath>
#include <numeric>

#include "quant/passes/host_product.hpp"
#include "quant/passes/rounding.hpp"

namespace torshq::detail {
namespace {

constexpr std::size_t kCholeskyBlock = 64;
// Added to the diagonal, as a share of its mean. It bounds the condition number, which f32 needs.
constexpr double kDamping = 0.01;
// The fewer samples there are for each input, the more of the correlations is noise, and the less they are trusted.
constexpr double kShrinkage = 0.03;

// Factors the leading square of `panel` as R^T R in doubles, writes R over it, and gives the inverse of R^T.
std::vector<float> factor_diagonal_block(float* panel, std::size_t size, std::size_t stride) {
  std::vector<double> factor(size * size);
  for (std::size_t row = 0; row < size; ++row) {
    double* const line = &factor[row * size];
    std::copy(panel + row * stride + row, panel + row * stride + size, line + row);
    for (std::size_t above = 0; above < row; ++above) {
      const double* const earlier = &factor[above * size];
      for (std::size_t column = row; column < size; ++column) line[column] -= earlier[row] * earlier[column];
    }
    line[row] = std::max(line[row], kDamping / 2);  // only rounding can take a pivot below the damping
    const double root = std::sqrt(line[row]);
    for (std::size_t column = row; column < size; ++column) {
      line[column] /= root;
      panel[row * stride + column] = static_cast<float>(line[column]);
    }
  }
  std::vector<double> inverse(size * size);
  for (std::size_t row = 0; row < size; ++row) {
    double* const line = &inverse[row * size];
    line[row] = 1;
    for (std::size_t above = 0; above < row; ++above) {
      const double entry = factor[above * size + row];
      for (std::size_t column = 0; column <= above; ++column) line[column] -= entry * inverse[above * size + column];
    }
    for (std::size_t column = 0; column <= row; ++column) line[column] /= factor[row * size + row];
  }
  std::vector<float> narrowed(inverse.size());
  std::transform(inverse.begin(), inverse.end(), narrowed.begin(),
                 [](double value) { return static_cast<float>(value); });
  return narrowed;
}

// In place, on the upper triangle, a block of rows at a time: nearly all the work is in the two products.
void cholesky_upper(float* matrix, std::size_t size) {
  const Team team;
  std::vector<float> product(std::min(kCholeskyBlock, size) * size);
  for (std::size_t first = 0; first < size; first += kCholeskyBlock) {
    const std::size_t rows = std::min(kCholeskyBlock, size - first);
    const std::size_t width = size - first;
    float* const panel = matrix + first * size + first;
    if (first > 0) {
      host_product(HostMatrix(matrix + first, first, rows, size).transposed(), {matrix + first, first, width, size},
                   product.data(), team);
      for (std::size_t row = 0; row < rows; ++row) {
        for (std::size_t column = row; column < width; ++column)
          panel[row * size + column] -= product[row * width + column];
      }
    }
    const std::vector<float> inverse = factor_diagonal_block(panel, rows, size);
    const std::size_t rest = width - rows;
    if (rest == 0) break;
    host_product({inverse.data(), rows, rows, rows}, {panel + rows, rows, rest, size}, product.data(), team);
    for (std::size_t row = 0; row < rows; ++row) std::copy_n(&product[row * rest], rest, panel + row * size + rows);
  }
}

// Gives the mean variance. If that is not finite, the order stays as it is.
double sort_by_variance(const std::vector<double>& variance, std::vector<std::size_t>& order) {
  const double typical = std::accumulate(variance.begin(), variance.end(), 0.0) / static_cast<double>(variance.size());
  if (!std::isfinite(typical)) return typical;
  std::sort(order.begin(), order.end(), [&](std::size_t a, std::size_t b) {
    return variance[a] != variance[b] ? variance[a] < variance[b] : a < b;
  });
  return typical;
}

}  // namespace

InputFactor::InputFactor(Span<const float*> panels, std::size_t width, Span<float> sums, Span<float> shift,
                         double samples) {
  const std::size_t size = sums.size();
  const auto covariance = [&](std::size_t a, std::size_t b) {
    const std::size_t row = std::max(a, b);
    const std::size_t panel = row / width;
    const float products = panels[panel][(row - panel * width) * std::min(size, (panel + 1) * width) + std::min(a, b)];
    return products - static_cast<double>(sums[a]) * sums[b] / samples;
  };
  std::vector<double> variance(size);
  for (std::size_t input = 0; input < size; ++input) {
    variance[input] = std::max(covariance(input, input), 0.0);
    mean.push_back(shift[input] + sums[input] / samples);
    order.push_back(input);
  }
  const double typical = sort_by_variance(variance, order);
  finite = std::isfinite(typical);
  if (!finite) return;

  unit = typical > 0 ? 1 / typical : 0;
  const double trust = 1 / (1 + kShrinkage * static_cast<double>(size) / samples);
  upper.resize(size * size);
  Team().run(static_cast<std::int64_t>(size), [&](std::int64_t index, Scratch&) {
    const auto row = static_cast<std::size_t>(index);
    upper[row * size + row] = static_cast<float>(variance[order[row]] * unit + kDamping);
    for (std::size_t column = row + 1; column < size; ++column) {
      upper[row * size + column] = static_cast<float>(covariance(order[row], order[column]) * unit * trust);
    }
  });
  factor();
}

void InputFactor::factor() {
  const std::size_t size = order.size();
  pivots.clear();
  cholesky_upper(upper.data(), size);
  for (std::size_t row = 0; row < size; ++row) {
    const float root = upper[row * size + row];
    pivots.push_back(root * root);
    for (std::size_t column = row; column < size; ++column) upper[row * size + column] /= root;
  }
}

InputFactor InputFactor::in_groups(std::size_t size) const {
  const std::size_t count = order.size();
  std::vector<std::size_t> loudest((count + size - 1) / size), places(count);
  for (std::size_t place = 0; place < count; ++place) loudest[order[place] / size] = places[place] = place;
  const auto rank_of = [&](std::size_t place) { return std::pair(loudest[order[place] / size], place); };
  std::sort(places.begin(), places.end(), [&](std::size_t a, std::size_t b) { return rank_of(a) < rank_of(b); });

  InputFactor grouped = *this;
  for (std::size_t place = 0; place < count; ++place) grouped.order[place] = order[places[place]];
  grouped.factor_root(root());
  return grouped;
}

InputFactor InputFactor::rotated(Span<float> factors, Span<float> rotation, std::size_t size) const {
  const std::size_t count = order.size(), runs = (count + 1) * count / size;
  std::vector<float> scaled = root(), columns(runs * size);
  for (const double each : mean) scaled.push_back(static_cast<float>(each));  // a last row, which changes alike
  for (std::size_t first = 0; first < scaled.size(); first += count) {
    for (std::size_t input = 0; input < count; ++input) scaled[first + input] *= factors[input];
  }
  host_product({scaled.data(), runs, size, size}, {rotation.data(), size, size, size}, columns.data(), Team());

  InputFactor changed = *this;
  changed.mean.assign(columns.end() - static_cast<std::ptrdiff_t>(count), columns.end());
  columns.resize(count * count);
  std::vector<double> variance(count);
  for (std::size_t first = 0; first < columns.size(); first += count) {
    for (std::size_t input = 0; input < count; ++input)
      variance[input] += double{columns[first + input]} * columns[first + input];
  }
  const double typical = sort_by_variance(variance, changed.order);
  changed.unit /= typical;
  const auto shrinkage = static_cast<float>(1 / std::sqrt(typical));
  for (float& entry : columns) entry *= shrinkage;
  changed.factor_root(std::move(columns));
  return changed;
}

std::vector<float> InputFactor::root() const {
  const std::size_t count = order.size();
  std::vector<float> columns(count * count);
  for (std::size_t row = 0; row < count; ++row) {
    const float scale = std::sqrt(pivots[row]);
    for (std::size_t place = row; place < count; ++place)
      columns[row * count + order[place]] = scale * upper[row * count + place];
  }
  return columns;
}

void InputFactor::factor_root(std::vector<float> columns) {
  const std::size_t count = order.size();
  std::vector<float> row(count);
  for (std::size_t first = 0; first < columns.size(); first += count) {
    std::copy_n(&columns[first], count, row.begin());
    for (std::size_t place = 0; place < count; ++place) columns[first + place] = row[order[place]];
  }
  const HostMatrix whole(columns.data(), count, count, count);
  host_product(whole.transposed(), whole, upper.data(), Team());
  factor();
}

// U^T and then U are each undone a block of rows at a time, with one product for all that is known by then.
void InputFactor::solve(float* matrix, std::size_t columns) const {
  constexpr std::size_t kBlock = 32, kLanes = 16;
  const std::size_t size = order.size(), width = (columns + kLanes - 1) / kLanes * kLanes;
  std::vector<float> solved(size * width), known(kBlock * width);
  const auto subtract = [&](std::size_t row, float times, const float* other) {
    for (std::size_t first = 0; first < width; first += kLanes) {
      float part[kLanes];  // a copy cannot alias the row, so the loop is vectorized
      std::copy_n(other + first, kLanes, part);
      float* const own = &solved[row * width + first];
      for (std::size_t lane = 0; lane < kLanes; ++lane) own[lane] -= times * part[lane];
    }
  };
  for (std::size_t row = 0; row < size; ++row)
    std::copy_n(matrix + order[row] * columns, columns, &solved[row * width]);
  const Team team;
  for (std::size_t first = 0; first < size; first += kBlock) {
    const std::size_t end = std::min(size, first + kBlock);
    if (first > 0) {
      host_product(HostMatrix(&upper[first], first, end - first, size).transposed(),
                   {solved.data(), first, width, width}, known.data(), team);
    }
    for (std::size_t row = first; row < end; ++row) {
      if (first > 0) subtract(row, 1, &known[(row - first) * width]);
      for (std::size_t other = first; other < row; ++other)
        subtract(row, upper[other * size + row], &solved[other * width]);
    }
  }
  for (std::size_t row = 0; row < size; ++row) {
    const double scale = unit / pivots[row];
    for (std::size_t at = row * width; at < (row + 1) * width; ++at)
      solved[at] = static_cast<float>(solved[at] * scale);
  }
  for (std::size_t end = size, first = 0; end > 0; end = first) {
    first = end - std::min(kBlock, end);
    if (end < size) {
      host_product({&upper[first * size + end], end - first, size - end, size},
                   {&solved[end * width], size - end, width, width}, known.data(), team);
    }
    for (std::size_t row = end; row-- > first;) {
      if (end < size) subtract(row, 1, &known[(row - first) * width]);
      for (std::size_t other = row + 1; other < end; ++other)
        subtract(row, upper[row * size + other], &solved[other * width]);
      std::copy_n(&solved[row * width], columns, matrix + order[row] * columns);
    }
  }
}

}  // namespace torshq::detail
