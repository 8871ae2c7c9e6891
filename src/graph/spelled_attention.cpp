#include "graph/spelled_attention.hpp"

#include <algorithm>

namespace torshq::detail {

std::vector<MaskingStep> masking_steps_of(const Node& node) {
  const Attribute* listed = node.find("masking");
  std::vector<MaskingStep> steps;
  std::size_t input = 3;
  for (const char kind : listed != nullptr ? listed->strings[0] : std::string(node.input(3) != kNoSlot ? "+" : "")) {
    steps.push_back({kind, input});
    input += steps.back().fills() ? 2U : 1U;
  }
  return steps;
}

std::optional<Shape> with_batch_split(const Shape& operand, const Shape& scores, const Shape& finer) {
  if (std::min(scores.rank(), finer.rank()) < 2 || operand.rank() > scores.rank() || scores.numel() == 0 ||
      scores.numel() != finer.numel() || scores[-1] != finer[-1] || scores[-2] != finer[-2]) {
    return std::nullopt;
  }
  const auto extent_of = [&](int from_end) { return operand.rank() + from_end >= 0 ? operand[from_end] : 1; };
  Shape split;
  for (int axis = -scores.rank(); axis < -2; ++axis) {
    if (extent_of(axis) != 1 && extent_of(axis) != scores[axis]) return std::nullopt;
    std::int64_t covered = 1;
    while (covered < scores[axis]) {
      covered *= finer[split.rank()];
      split.push_back(extent_of(axis) == 1 ? 1 : finer[split.rank()]);
    }
    if (covered != scores[axis]) return std::nullopt;
  }
  while (split.rank() < finer.rank() - 2) split.push_back(1);
  split.push_back(extent_of(-2));
  split.push_back(extent_of(-1));
  return split;
}

std::optional<ProductOrders> product_orders_of(const std::string& equation, bool gives_scores) {
  std::string plain = equation;
  plain.erase(std::remove(plain.begin(), plain.end(), ' '), plain.end());
  const std::size_t comma = plain.find(','), arrow = plain.find("->");
  if (arrow == std::string::npos || comma > arrow) return std::nullopt;
  std::string left = plain.substr(0, comma), right = plain.substr(comma + 1, arrow - comma - 1);
  std::string result = plain.substr(arrow + 2);
  if (left.rfind("...", 0) == 0 && right.rfind("...", 0) == 0 && result.rfind("...", 0) == 0) {
    for (std::string* term : {&left, &right, &result}) term->erase(0, 3);
  }
  const std::string& scores = gives_scores ? result : left;
  const std::size_t width = right.find_first_not_of(scores);
  if (scores.size() < 2 || width == std::string::npos) return std::nullopt;
  const std::string batch = scores.substr(0, scores.size() - 2);
  const char queries = scores[batch.size()], keys = scores.back(), channels = right[width];
  bool fits = true;
  const auto order = [&](const std::string& from, const std::string& to) {
    fits = fits && std::is_permutation(from.begin(), from.end(), to.begin(), to.end());
    Integers axes;
    for (const char letter : to) axes.push_back(static_cast<std::int64_t>(from.find(letter)));
    return from == to ? Integers() : axes;
  };
  const std::string letters = scores + channels, rows = batch + queries + channels;
  for (const char letter : letters) fits = fits && letter != '.' && letters.find(letter) == letters.rfind(letter);
  const ProductOrders orders = gives_scores
                                   ? ProductOrders{order(left, rows), order(right, batch + channels + keys), {}}
                                   : ProductOrders{{}, order(right, batch + keys + channels), order(rows, result)};
  return fits ? std::optional(orders) : std::nullopt;
}

}  // namespace torshq::detail
