#include "ops/layers/recurrence.hpp"

#include <algorithm>

#include "ops/layers/products.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "plan/modes.hpp"
#include "tensor/hooks.hpp"
#include "tensor/map_builder.hpp"

namespace torshq::detail {
namespace {

Tensor gate_of(const Tensor& x) { return sigmoid(x); }
Expr gate_of(Expr x) { return unary(Opcode::sigmoid, x); }
Tensor squashed(const Tensor& x) { return tanh(x); }
Expr squashed(Expr x) { return unary(Opcode::tanh, x); }

// Each is written once, for tensors and for the registers of one kernel. The gates are input, forget, candidate,
// output.
template <class Number>
void advance_lstm(const std::vector<Number>& gates, std::vector<Number>& state) {
  const Number kept = gate_of(gates[1]) * state[1];
  state[1] = kept + gate_of(gates[0]) * squashed(gates[2]);
  state[0] = gate_of(gates[3]) * squashed(state[1]);
}

// The gates are reset, update, candidate.
template <class Number>
void advance_gru(const std::vector<Number>& x, const std::vector<Number>& h, std::vector<Number>& state) {
  const Number candidate = squashed(x[2] + gate_of(x[0] + h[0]) * h[2]);
  state[0] = candidate + gate_of(x[1] + h[1]) * (state[0] - candidate);
}

void advance_by_ops(bool is_lstm, const Tensor& from_input, const Tensor& from_hidden, Tensors& state) {
  is_lstm ? advance_lstm(chunk(from_hidden + from_input, 4, 1), state)
          : advance_gru(chunk(from_input, 3, 1), chunk(from_hidden, 3, 1), state);
}

// The kernel that those ops would be fused into. Planning a sequence takes time in proportion to the kernels issued.
void advance_in_one_kernel(bool is_lstm, const Tensor& from_input, const Tensor& from_hidden, Tensors& state) {
  const Tensor sums = is_lstm ? from_hidden + from_input : Tensor();  // it joins the product
  const Value& first = value_of(state[0]);
  const std::int64_t width = first.shape()[1];
  MapBuilder map(first.device(), first.shape());
  const auto gates_of = [&](const Tensor& all) {
    const Value& value = value_of(all);
    std::vector<Expr> gates;
    for (std::int64_t start = 0; start < value.shape()[1]; start += width)
      gates.push_back(map.load(value.viewed(value.layout.narrowed(1, start, width))));
    return gates;
  };
  std::vector<Expr> registers;
  for (const Tensor& part : state) registers.push_back(map.load(value_of(part)));
  is_lstm ? advance_lstm(gates_of(sums), registers)
          : advance_gru(gates_of(from_input), gates_of(from_hidden), registers);
  Tensors next;
  for (const Expr value : registers) next.push_back(TensorAccess::make(map.store(value)));
  map.submit();
  state = std::move(next);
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
  const OpHooks& hooks = op_hooks();
  const bool needs_ops =
      hooks.node == nullptr || !hooks.recorders.empty() || Tracer::active != nullptr || hooks.checks_nan ||
      !std::all_of(state.begin(), state.end(), [](const Tensor& part) { return part.dtype() == DType::f32; }) ||
      sequence.dtype != DType::f32;
  Tensors steps = unbind(call.inputs[kProjected], 0);
  for (std::size_t done = 0; done < steps.size(); ++done) {
    Tensor& step = steps[reverse ? steps.size() - 1 - done : done];
    const Tensor from_hidden = linear(state[0], call.inputs[kWeight], call.inputs[kBias]);
    (needs_ops ? advance_by_ops : advance_in_one_kernel)(cell == Cell::lstm, step, from_hidden, state);
    step = state[0];
  }
  call.results = {stack(std::exchange(steps, {}), 0)};
  call.results.append(state);
  defer.finish();
}

}  // namespace torshq::detail
