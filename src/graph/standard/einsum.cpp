#include "graph/standard/einsum.hpp"

#include <algorithm>
#include <tuple>

#include "base/bytes.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

bool has_letter(const std::string& letters, char letter) { return letters.find(letter) != std::string::npos; }

std::string einsum_letters(std::string term, std::size_t rank, bool may_repeat) {
  const std::string digits = "76543210";
  if (const std::size_t dots = term.find("..."); dots != std::string::npos && rank + 3 >= term.size()) {
    term.replace(dots, 3, digits.substr(digits.size() - std::min(rank + 3 - term.size(), digits.size())));
  }
  if (term.size() != rank) fail("the term ", excerpt(term), " does not fit ", rank, " axes");
  for (const char letter : term) {
    if (!may_repeat && term.find(letter) != term.rfind(letter)) fail("the term ", excerpt(term), " repeats a letter");
  }
  return term;
}

bool is_einsum_weight(const Lettered& operand) {
  return operand.values.defined() && (parameter_behind(operand.values).defined() || is_placeholder(operand.values));
}

// Keeps of `group` the largest run of the weight's neighbouring axes, and moves the others to the stack.
void keep_one_run(const Lettered& weight, std::string& group, std::string& stack) {
  if (weight.letters.find(group) != std::string::npos) return;
  std::string best, run;
  std::int64_t most = 0, size = 1;
  for (std::size_t axis = 0; axis < weight.letters.size(); ++axis) {
    const bool belongs = has_letter(group, weight.letters[axis]);
    run = belongs ? run + weight.letters[axis] : "";
    size = belongs ? size * peek_shape(weight.values)[static_cast<int>(axis)] : 1;
    if (belongs && size >= most) std::tie(most, best) = std::pair(size, run);
  }
  for (const char letter : group) stack.append(has_letter(best, letter) ? 0 : 1, letter);
  group = best;
}

// An axis of extent 1 stretches to the other operand's.
Lettered stretched(Lettered operand, const Lettered& other, const std::string& summed) {
  Shape shape = operand.values.shape();
  for (const char letter : summed) {
    std::int64_t& extent = shape[static_cast<int>(operand.letters.find(letter))];
    const std::int64_t theirs = other.values.size(static_cast<int>(other.letters.find(letter)));
    if (extent != theirs && extent != 1 && theirs != 1) fail("the axes '", letter, "' differ in extent");
    if (extent == 1) extent = theirs;
  }
  if (shape != operand.values.shape()) operand.values = expand(operand.values, shape);
  return operand;
}

// A letter that is repeated stands for the diagonal of its axes.
Lettered without_repeats(Lettered x) {
  for (std::size_t axis = x.letters.size(); axis-- > 0;) {
    const auto first = static_cast<int>(x.letters.find(x.letters[axis])), second = static_cast<int>(axis);
    const std::int64_t extent = x.values.size(second);
    if (first == second) continue;
    if (x.values.size(first) != extent) fail("the axes '", x.letters[axis], "' differ in extent");
    std::swap(x.letters[static_cast<std::size_t>(first) + 1], x.letters[axis]);
    const Tensor joint = flatten(transpose(x.values, first + 1, second), first, first + 1);
    return without_repeats(
        {slice(joint, first, 0, extent * extent, extent + 1), x.letters.erase(static_cast<std::size_t>(first), 1)});
  }
  return x;
}

Lettered contracted(const Lettered& a, const Lettered& b, const std::string& needed) {
  const Contraction plan(a, b, needed);
  const Tensor product =
      product_of_any_dtype(stretched(a, b, plan.summed).as_matrices(plan.stack, plan.rows, plan.summed),
                           stretched(b, a, plan.summed).as_matrices(plan.stack, plan.summed, plan.columns));
  Shape shape = sub_shape(product.shape(), 0, product.rank() - 2);
  for (const char letter : plan.rows) shape.push_back(a.values.size(static_cast<int>(a.letters.find(letter))));
  for (const char letter : plan.columns) shape.push_back(b.values.size(static_cast<int>(b.letters.find(letter))));
  return {reshape(product, shape), plan.stack + plan.rows + plan.columns};
}

}  // namespace

EinsumTerms::EinsumTerms(std::string equation, const std::vector<int>& ranks, bool takes_diagonals) {
  equation.erase(std::remove(equation.begin(), equation.end(), ' '), equation.end());
  const std::size_t arrow = equation.find("->");
  std::string terms = equation.substr(0, arrow) + ',', all;
  for (const int rank : ranks) {
    const std::size_t comma = terms.find(',');
    if (comma == std::string::npos) fail("the equation has too few terms");
    const std::string term = terms.substr(0, comma);
    const std::size_t assumed = term.size() - (term.find("...") == std::string::npos ? 0 : 2);
    all += operands.emplace_back(
        einsum_letters(term, rank < 0 ? assumed : static_cast<std::size_t>(rank), takes_diagonals));
    terms.erase(0, comma + 1);
  }
  if (!terms.empty()) fail("the equation has too many terms");
  for (char digit = '7'; digit >= '0'; --digit) result.append(all.find(digit) != std::string::npos ? 1 : 0, digit);
  if (arrow != std::string::npos) {
    const std::string term = equation.substr(arrow + 2);
    result = einsum_letters(term, term.find("...") == std::string::npos ? term.size() : term.size() - 3 + result.size(),
                            false);
  } else {
    for (char letter = 'A'; letter <= 'z'; ++letter)
      result.append(std::count(all.begin(), all.end(), letter) == 1 ? 1 : 0, letter);
  }
  if (result.find_first_not_of(all) != std::string::npos) fail("the result has a letter that no term has");
}

Tensor Lettered::arranged(const std::string& order) const {
  Lettered rest = *this;
  for (std::size_t axis = letters.size(); axis-- > 0;) {
    if (has_letter(order, letters[axis])) continue;
    rest.values = sum(rest.values, static_cast<int>(axis));
    rest.letters.erase(axis, 1);
  }
  std::vector<int> axes;
  for (const char letter : order) {
    if (!has_letter(rest.letters, letter)) rest = {unsqueeze(rest.values, -1), rest.letters + letter};
    axes.push_back(static_cast<int>(rest.letters.find(letter)));
  }
  return permute(rest.values, axes);
}

Tensor Lettered::as_matrices(const std::string& stack, const std::string& down, const std::string& across) const {
  const Tensor all = arranged(stack + down + across);
  const auto first = static_cast<int>(stack.size()), second = static_cast<int>(stack.size() + down.size());
  const Shape shape = all.shape();
  return reshape(all, joined(sub_shape(shape, 0, first), {sub_shape(shape, first, second).numel(),
                                                          sub_shape(shape, second, shape.rank()).numel()}));
}

Contraction::Contraction(const Lettered& a, const Lettered& b, const std::string& needed) {
  for (const char letter : a.letters) {
    const bool is_common = has_letter(b.letters, letter), is_needed = has_letter(needed, letter);
    if (is_common || is_needed) (!is_common ? rows : is_needed ? stack : summed) += letter;
  }
  for (const char letter : b.letters) {
    if (!has_letter(a.letters, letter) && has_letter(needed, letter)) columns += letter;
  }
  if (!is_einsum_weight(a) && !is_einsum_weight(b)) return;
  const bool on_right = is_einsum_weight(b);
  for (std::string* group : {&summed, on_right ? &columns : &rows}) keep_one_run(on_right ? b : a, *group, stack);
}

void run_einsum(NodeCall& call) {
  const Tensors inputs = call.inputs();
  std::vector<int> ranks;
  for (const Tensor& input : inputs) ranks.push_back(input.rank());
  const EinsumTerms terms(call.string("equation", ""), ranks, true);
  Lettered total = without_repeats({inputs[0], terms.operands[0]});
  for (std::size_t next = 1; next < inputs.size(); ++next) {
    std::string needed = terms.result;
    for (std::size_t later = next + 1; later < inputs.size(); ++later) needed += terms.operands[later];
    total = contracted(total, without_repeats({inputs[next], terms.operands[next]}), needed);
  }
  call.give(in_dtype(total.arranged(terms.result), call.dtype(0)));
}

}  // namespace torshq::detail
