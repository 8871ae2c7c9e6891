#include "ops/layers/recurrence.hpp"

#include "ops/layers/products.hpp"
#include "ops/layers/time_loop.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "plan/modes.hpp"

namespace torshq::detail {
namespace {

// The gates are input, forget, candidate, output.
void advance_lstm(const Tensor& from_input, const Tensor& from_hidden, Tensors& state) {
  const Tensors gates = chunk(from_hidden + from_input, 4, 1);
  const Tensor kept = sigmoid(gates[1]) * state[1];
  state[1] = kept + sigmoid(gates[0]) * tanh(gates[2]);
  state[0] = sigmoid(gates[3]) * tanh(state[1]);
}

// The gates are reset, update, candidate.
void advance_gru(const Tensor& from_input, const Tensor& from_hidden, Tensors& state) {
  const Tensors x = chunk(from_input, 3, 1);
  const Tensors h = chunk(from_hidden, 3, 1);
  const Tensor candidate = tanh(x[2] + sigmoid(x[0] + h[0]) * h[2]);
  state[0] = candidate + sigmoid(x[1] + h[1]) * (state[0] - candidate);
}

}  // namespace

void RecurrenceOp::lower(Lowering& call) const {
  const Value& sequence = call.value(kProjected);
  const Shape& weight = call.value(kWeight).shape();
  const std::int64_t gates = cell == Cell::lstm ? 4 : 3;
  if (sequence.rank() != 3 || sequence.shape()[0] == 0 || weight.rank() != 2 || weight[1] == 0 ||
      weight[0] != gates * weight[1] || sequence.shape()[2] != weight[0]) {
    fail(call.op, ": a projected sequence of shape ", sequence.shape(), " does not fit a weight of shape ", weight);
  }
  const Shape shape = {sequence.shape()[1], weight[1]};
  Tensors state;
  for (std::size_t input = kState; state.size() < states(); ++input) {
    state.push_back(call.has(input) ? call.inputs[input] : full(shape, 0, sequence.dtype, sequence.device().device));
    if (state.back().shape() != shape)
      fail(call.op, ": the state must have shape ", shape, ", not ", state.back().shape());
  }
  const DeferScope defer;  // each step is then one product and one pointwise kernel, in eager mode too
  call.results = {loop_over_time({call.inputs[kProjected]}, state, reverse, [&](const Tensors& rows, Tensors& now) {
    const Tensor from_hidden = linear(now[0], call.inputs[kWeight], call.inputs[kBias]);
    (cell == Cell::lstm ? advance_lstm : advance_gru)(rows[0], from_hidden, now);
    return now[0];
  })};
  call.results.append(state);
  defer.finish();
}

}  // namespace torshq::detail
