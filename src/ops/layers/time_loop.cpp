#include "ops/layers/time_loop.hpp"

#include <algorithm>

#include "ops/shape/views.hpp"
#include "plan/frozen_trace.hpp"
#include "plan/queue.hpp"
#include "plan/traced_turn.hpp"
#include "tensor/hooks.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

// Fewer replay faster one by one: a Repeat has to be set up, and a plan folds the first turn's product with zeros.
constexpr std::int64_t kFewestRepeatedTurns = 16;

// A Runner and generated C have one length, and join small steps in ways of their own.
bool wants_every_turn() {
  const OpHooks& hooks = op_hooks();
  const GraphThread& thread = graph_thread();
  const auto is_recording = [](const auto& recorder) { return recorder->is_recording(); };
  return (hooks.interceptor != nullptr && !hooks.interceptor->treats_turns_alike()) ||
         std::any_of(hooks.recorders.begin(), hooks.recorders.end(), is_recording) || Tracer::active != nullptr ||
         hooks.checks_nan || thread.mode == Mode::checked || thread.shapes_only || thread.pool != nullptr ||
         freezes_model();
}

bool can_be_repeated(const Tensor& operand) {
  const Value& value = value_of(operand);
  return value.numel() > 0 && value.device().backend.repeats();
}

// As a turn leaves it. A product's order of sums follows the strides along its rows.
bool is_settled_state(const Tensor& state, DType dtype) {
  const Value& value = value_of(state);
  return value.dtype == dtype && (value.layout.strides[-1] == 1 || value.shape()[-1] == 1);
}

Tensor turn_by_turn(const Tensors& sequences, Tensors& state, bool reverse, TimeTurn turn) {
  std::vector<Tensors> all_rows;
  for (const Tensor& sequence : sequences) all_rows.push_back(unbind(sequence, 0));
  Tensors outputs(all_rows[0].size());
  for (std::size_t done = 0; done < outputs.size(); ++done) {
    const std::size_t time = reverse ? outputs.size() - 1 - done : done;
    Tensors rows;
    for (Tensors& of_sequence : all_rows) rows.push_back(std::exchange(of_sequence[time], {}));
    outputs[time] = turn(rows, state);
  }
  return stack(outputs, 0);
}

std::vector<Value> dense_values_of(const Tensors& tensors) {
  std::vector<Value> values;
  for (const Tensor& tensor : tensors) values.push_back(dense(value_of(tensor)));
  return values;
}

Tensor repeated_turn(const Tensors& sequences, Tensors& state, bool reverse, TimeTurn turn) {
  const TracedTurn traced(dense_values_of(sequences), dense_values_of(state));
  Tensors rows, next;
  for (const Value& stand_in : traced.stand_ins())
    (rows.size() < sequences.size() ? rows : next).push_back(TensorAccess::make(stand_in));
  const Tensor output = turn(rows, next);
  const auto is_alike = [](const Tensor& a, const Tensor& b) {
    return a.dtype() == b.dtype() && peek_shape(a) == peek_shape(b);
  };
  if (!std::equal(next.begin(), next.end(), state.begin(), is_alike))  // as when wider weights promote the state
    return turn_by_turn(sequences, state, reverse, turn);
  next.insert(next.begin(), output);
  const std::vector<Value> results = traced.repeat(dense_values_of(next), reverse);
  for (std::size_t part = 0; part < state.size(); ++part) state[part] = TensorAccess::make(results[1 + part]);
  return TensorAccess::make(results[0]);
}

}  // namespace

Tensor loop_over_time(const Tensors& sequences, Tensors& state, bool reverse, TimeTurn turn) {
  const std::int64_t length = peek_shape(sequences[0])[0];
  if (length < kFewestRepeatedTurns || wants_every_turn() ||
      !std::all_of(sequences.begin(), sequences.end(), can_be_repeated) ||
      !std::all_of(state.begin(), state.end(), can_be_repeated)) {
    return turn_by_turn(sequences, state, reverse, turn);
  }
  const auto is_settled = [&](const Tensor& part) { return is_settled_state(part, sequences[0].dtype()); };
  if (std::all_of(state.begin(), state.end(), is_settled)) return repeated_turn(sequences, state, reverse, turn);

  // The first turn is unlike the others, so it goes by itself.
  Tensors firsts, rests;
  for (const Tensor& sequence : sequences) {
    firsts.push_back(narrow(sequence, 0, reverse ? length - 1 : 0, 1));
    rests.push_back(narrow(sequence, 0, reverse ? 0 : 1, length - 1));
  }
  const Tensor first = turn_by_turn(firsts, state, reverse, turn);
  const Tensor rest = repeated_turn(rests, state, reverse, turn);
  return reverse ? concat({rest, first}, 0) : concat({first, rest}, 0);
}

}  // namespace torshq::detail
