// Rounding a layer's weights so that its outputs, rather than its weights, change least.
#pragma once
#include <cstdint>
#include <vector>

#include "base/span.hpp"

namespace torshq::detail {

// The damped covariance of a layer's inputs as U^T D U, with the inputs in order of rising variance. U is upper
// triangular with a unit diagonal, so an error e in a row of weights costs the sum over k of D[k] * (U e)[k]^2.
struct InputFactor {
  // `panels[p]` holds the sums of products of inputs [p * width, (p + 1) * width) with all inputs before the panel's
  // end. Those and `sums` are of the inputs less `shift`. Nothing is factored if they are not finite.
  InputFactor(Span<const float*> panels, std::size_t width, Span<float> sums, Span<float> shift, double samples);

  // The same with each run of `size` inputs together, and the runs in order of their loudest.
  InputFactor in_groups(std::size_t size) const;
  // Of the inputs times `factors`, with each run of `size` then times a matrix [size, size].
  InputFactor rotated(Span<float> factors, Span<float> rotation, std::size_t size) const;
  // Multiplies [inputs, columns] by the inverse of the damped sums of products.
  void solve(float* matrix, std::size_t columns) const;

  bool finite = true;
  double unit = 0;                 // what the sums of products were multiplied by
  std::vector<double> mean;        // of each input
  std::vector<std::size_t> order;  // the input at each place
  std::vector<float> pivots;       // D
  std::vector<float> upper;        // U, row-major; only what lies above the diagonal is meaningful

 private:
  void factor();                                 // from the upper triangle of the matrix, which is in `upper`
  std::vector<float> root() const;               // a column for each input; the matrix is its Gram matrix
  void factor_root(std::vector<float> columns);  // in the present order
};

struct RoundingProblem {
  std::size_t rows = 0, depth = 0;
  Span<float> weights;         // [rows, depth]
  Span<InputFactor> inputs;    // one for each equal run of rows
  Span<float> column_factors;  // [runs, depth]: a code stands for code * scale * this
  Span<float> scales, zeros;   // [1], or [rows, groups]
  std::size_t group_size = 0;  // `depth` without groups
  float lo = 0, hi = 0;
  bool binary = false, pair_safe = false;

  float compensation = 0;  // the share of the earlier weights' error that each makes up for
  bool refit = false;
  Span<float> multipliers;  // of the scales: each row takes the best, or all do if they share a scale
  bool wants_misses = false;
};

struct RoundedWeights {
  // [rows, depth]: what was rounded, in the units of the new scales. Each is well clear of the next code, and as near
  // to where it was as that allows, so that training can go on from here.
  std::vector<float> latent;
  std::vector<float> scales;
  std::vector<float> bias;         // [rows]: takes out the mean error
  std::vector<float> misses = {};  // [rows, depth], if wanted: each weight less what its code stands for
};

RoundedWeights round_weights(const RoundingProblem& problem);

}  // namespace torshq::detail
