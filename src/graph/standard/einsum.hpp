// Einsum as matrix products. The exporter spells a quantized one out by the same plan.
#pragma once
#include <string>
#include <vector>

#include "graph/node_call.hpp"

namespace torshq::detail {

// A letter for each axis. Those of an ellipsis are digits, counted from its end.
struct EinsumTerms {
  // A rank of -1 is not known, and then an ellipsis stands as one axis.
  EinsumTerms(std::string equation, const std::vector<int>& ranks, bool takes_diagonals = false);

  std::vector<std::string> operands;
  std::string result;
};

// A tensor with a letter for each axis.
struct Lettered {
  Tensor values;
  std::string letters;

  // With these letters in this order. An axis that it lacks has extent 1, and one that they lack is summed.
  Tensor arranged(const std::string& order) const;
  Tensor as_matrices(const std::string& stack, const std::string& down, const std::string& across) const;
};

// [stack, rows, summed] times [stack, summed, columns].
struct Contraction {
  // The letters that are not `needed` later are summed. A weight is never copied, or it would be no layer's: those of
  // its axes that cannot be merged join the stack. An operand that is no weight needs only its letters.
  Contraction(const Lettered& a, const Lettered& b, const std::string& needed);

  std::string stack, rows, summed, columns;
};

void run_einsum(NodeCall& call);

}  // namespace torshq::detail
