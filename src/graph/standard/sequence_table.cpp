// Recurrent networks, and Einsum.
#include <algorithm>

#include "base/bytes.hpp"
#include "graph/node_call.hpp"
#include "graph/standard/einsum.hpp"
#include "ops/layers/layer_ops.hpp"
#include "ops/layers/products.hpp"
#include "ops/layers/time_loop.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

using Squash = Tensor (*)(const Tensor&);

Squash squash_named(const std::string& name) {
  if (name == "Sigmoid") return sigmoid;
  if (name == "Tanh") return torshq::tanh;
  return name == "Relu" ? relu : nullptr;
}

std::string recurrent_refusal(const Node& node) {
  const Attribute* activations = node.find("activations");
  if (activations == nullptr) return {};
  const auto unknown = std::find_if_not(activations->strings.begin(), activations->strings.end(), squash_named);
  return unknown == activations->strings.end() ? "" : "the activation " + excerpt(*unknown);
}

// One direction of an RNN, a GRU or an LSTM, which have 1, 3 and 4 gates.
class RecurrentPass {
 public:
  enum Input : std::size_t { kX, kW, kR, kB, kLengths, kHidden, kCell, kPeepholes };

  RecurrentPass(const NodeCall& call, int gates, std::int64_t direction, const Tensor& x)
      : call_(call), gates_(gates), direction_(direction), x_(x), recurrence_(own(kR)), width_(recurrence_.size(-1)) {
    if (recurrence_.shape() != Shape{gates * width_, width_} || call.integer("hidden_size", width_) != width_) {
      fail("a recurrence of shape ", call.shape(kR), " does not fit the hidden size");
    }
    if (call.has(kB)) biases_ = split_with_sizes(own(kB), {gates * width_, gates * width_});
    if (call.has(kPeepholes)) peepholes_ = split_with_sizes(own(kPeepholes), {width_, width_, width_});
    squashes_ = {gates == 1 ? squash_named("Tanh") : sigmoid, torshq::tanh, torshq::tanh};
    if (const Attribute* names = call.node.find("activations")) {
      const auto each = static_cast<std::size_t>(std::max(gates - 1, 1));
      const std::size_t first = each * static_cast<std::size_t>(direction);
      if (names->strings.size() < first + each) fail("it has too few activations");
      for (std::size_t at = 0; at < each; ++at) squashes_[at] = squash_named(names->strings[first + at]);
    }
    state.push_back(initial(kHidden));
    if (gates == 4) state.push_back(initial(kCell));
  }

  // [time, batch, width]. Past its length a sample gives zeros, and keeps its state.
  Tensor run(bool reversed) {
    Tensors sequences = {linear(in_dtype(x_, recurrence_.dtype()), own(kW), biases_[0])};
    if (call_.has(kLengths)) {
      if (call_.shape(kLengths) != Shape{x_.size(1)} && call_.shape(kLengths) != Shape{1})
        fail("sequence lengths of shape ", call_.shape(kLengths), " do not fit a batch of ", x_.size(1));
      const Tensor times = reshape(arange(x_.size(0), call_.device), {x_.size(0), 1, 1});
      sequences.push_back(unsqueeze(call_.input(kLengths), 1) > times);
    }
    return loop_over_time(sequences, state, reversed, [&](const Tensors& rows, Tensors& now) {
      const Tensors old = now;
      advance(rows[0], now);
      if (rows.size() == 1) return now[0];
      const Tensor& running = rows[1];
      Tensor output = where(running, now[0], 0);
      for (std::size_t part = 0; part < now.size(); ++part) now[part] = where(running, now[part], old[part]);
      return output;
    });
  }

  Tensors state;  // the hidden one, and an LSTM's cell

 private:
  Tensor own(Input input) const { return select(call_.input(input), 0, direction_); }
  Tensor initial(Input input) const {
    const Shape shape = {x_.size(1), width_};
    if (!call_.has(input)) return full(shape, 0, recurrence_.dtype(), call_.device);
    const Tensor given = select(call_.input(input), call_.integer("layout") != 0 ? 1 : 0, direction_);
    if (given.shape() != shape) fail("an initial state of shape ", call_.shape(input), " does not fit ", shape);
    return in_dtype(given, recurrence_.dtype());
  }
  Tensor gate(const Tensor& all, int first, int count = 1) const {
    return narrow(all, 1, first * width_, count * width_);
  }
  Tensor recurred(const Tensor& hidden, int first, int count) const {
    const auto rows = [&](const Tensor& all) {
      return count == gates_ || !all.defined() ? all : narrow(all, 0, first * width_, count * width_);
    };
    return linear(hidden, rows(recurrence_), rows(biases_[1]));
  }

  void advance(const Tensor& input, Tensors& now) const {
    Tensor &hidden = now.front(), &cell = now.back();
    if (gates_ == 3) return advance_gru(input, hidden);
    const Tensor sums = input + recurred(hidden, 0, gates_);
    if (gates_ == 1) {
      hidden = squashes_[0](sums);
      return;
    }
    // The gates are input, output and forget, and then comes the candidate.
    const auto opening = [&](int number) {
      const Tensor own_sum = gate(sums, number);
      return squashes_[0](peepholes_.empty() ? own_sum : own_sum + peepholes_[static_cast<std::size_t>(number)] * cell);
    };
    cell = opening(2) * cell + opening(0) * squashes_[1](gate(sums, 3));
    hidden = opening(1) * squashes_[2](cell);
  }

  // The gates are update and reset, and then comes the candidate.
  void advance_gru(const Tensor& input, Tensor& hidden) const {
    const bool resets_last = call_.integer("linear_before_reset") != 0;
    const Tensor sums = recurred(hidden, 0, resets_last ? 3 : 2);
    const Tensor openings = squashes_[0](gate(input, 0, 2) + gate(sums, 0, 2));
    const Tensor update = gate(openings, 0), reset = gate(openings, 1);
    const Tensor carried = resets_last ? reset * gate(sums, 2) : recurred(reset * hidden, 2, 1);
    const Tensor candidate = squashes_[1](gate(input, 2) + carried);
    hidden = candidate + update * (hidden - candidate);
  }

  const NodeCall& call_;
  int gates_;
  std::int64_t direction_;
  Tensor x_, recurrence_;
  std::int64_t width_;
  Tensors biases_ = Tensors(2), peepholes_;
  std::vector<Squash> squashes_;
};

void give_recurrent(NodeCall& call, int gates) {
  const bool batch_first = call.integer("layout") != 0;
  const std::string direction = call.string("direction", "forward");
  const std::int64_t directions = direction == "bidirectional" ? 2 : 1;
  if (call.shape(0).rank() != 3 || call.shape(1).rank() != 3 || call.shape(1)[0] != directions) {
    fail("an input of shape ", call.shape(0), " and weights of shape ", call.shape(1), " do not make a ", direction,
         " layer");
  }
  const Tensor x = batch_first ? transpose(call.input(0), 0, 1) : call.input(0);
  Tensors sequences, hiddens, cells;
  for (std::int64_t number = 0; number < directions; ++number) {
    RecurrentPass pass(call, gates, number, x);
    sequences.push_back(pass.run(number == 1 || direction == "reverse"));
    hiddens.push_back(pass.state.front());
    cells.push_back(pass.state.back());
  }
  const auto stacked = [](const Tensors& each, int axis) {
    return each.size() == 1 ? unsqueeze(each[0], axis) : stack(each, axis);
  };
  call.give(batch_first ? permute(stacked(sequences, 1), {2, 0, 1, 3}) : stacked(sequences, 1));
  if (call.wants(1)) call.give(stacked(hiddens, batch_first ? 1 : 0), 1);
  if (call.wants(2)) call.give(stacked(cells, batch_first ? 1 : 0), 2);
}

#define TORSHQ_RECURRENT_ATTRIBUTES "hidden_size direction=forward|reverse|bidirectional layout=0|1 activations:S"

constexpr StandardOp kSequenceStandardOps[] = {
    {"RNN", [](NodeCall& call) { give_recurrent(call, 1); }, 3, 6, TORSHQ_RECURRENT_ATTRIBUTES, 2, recurrent_refusal},
    {"GRU", [](NodeCall& call) { give_recurrent(call, 3); }, 3, 6, TORSHQ_RECURRENT_ATTRIBUTES " linear_before_reset",
     2, recurrent_refusal},
    {"LSTM", [](NodeCall& call) { give_recurrent(call, 4); }, 3, 8, TORSHQ_RECURRENT_ATTRIBUTES " input_forget=0", 3,
     recurrent_refusal},
    {"Einsum", run_einsum, 1, StandardOp::kMany, "!equation:s"},
};

#undef TORSHQ_RECURRENT_ATTRIBUTES

}  // namespace

Span<StandardOp> sequence_standard_ops() { return {kSequenceStandardOps, std::size(kSequenceStandardOps)}; }

}  // namespace torshq::detail
