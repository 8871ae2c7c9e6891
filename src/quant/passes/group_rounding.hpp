// Choosing the codes and the scales of the formats whose groups have signed scales.
#pragma once
#include "formats/stored_codes.hpp"
#include "quant/passes/rounding.hpp"

namespace torshq::detail {

struct GroupRoundingProblem {
  Scheme scheme;
  std::size_t rows = 0, depth = 0;
  Span<float> weights;  // [rows, depth]
  // One for each equal run of rows. Without any, the weights' own error is what counts.
  Span<InputFactor> inputs = {};
  Span<float> column_factors = {};  // [runs, depth], beside inputs: a code stands for its value times this
  bool compensates = true;
};

struct RoundedGroups {
  StoredCodes stored;
  std::vector<float> bias;  // [rows]: takes out the mean error
};

RoundedGroups round_groups(const GroupRoundingProblem& problem);

}  // namespace torshq::detail
