#include "nn/recurrent.hpp"

#include "nn/layer_support.hpp"
#include "ops/layers/products.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "plan/modes.hpp"

namespace torshq::detail::bases {

Recurrent::Recurrent(const Kind& kind, std::int64_t in, std::int64_t hidden, const nn::RecurrentOptions& options)
    : kind_(kind),
      in_(positive_size(kind.name, "the input size", in)),
      hidden_(positive_size(kind.name, "the hidden size", hidden)),
      options_(options) {
  positive_size(kind.name, "the layers", options.layers);
  dropout_probability(kind.name, options.dropout);
  const int directions = options.bidirectional ? 2 : 1;
  const std::int64_t rows = kind.gates * hidden;
  for (int index = 0; index < options.layers * directions; ++index) {
    const int layer = index / directions;
    const bool reverse = index % directions == 1;
    const auto added = [&](const char* name, const Shape& shape) {
      return add_parameter(text(name, "_l", layer, reverse ? "_reverse" : ""), uniform_for_fan_in(hidden, shape));
    };
    cells_.push_back({added("weight_ih", {rows, layer == 0 ? in : directions * hidden}),
                      added("weight_hh", {rows, hidden}), options.bias ? added("bias_ih", {rows}) : Tensor(),
                      options.bias ? added("bias_hh", {rows}) : Tensor(), reverse});
  }
}

void Recurrent::check_inputs(const Tensors& inputs) const {
  const auto refuse = [&](const std::string& cause) { fail(running_layer(kind_.name), ": ", cause); };
  if (inputs.size() != 1 && inputs.size() != 1 + kind_.states) {
    refuse(text("it takes 1 input, or ", 1 + kind_.states, " with the state, but was given ", inputs.size()));
  }
  const Shape shape = inputs[0].shape();
  if ((shape.rank() != 2 && shape.rank() != 3) || shape[-1] != in_) {
    refuse(text("it takes ", options_.batch_first ? "[batch, time, " : "[time, batch, ", in_, "] or [time, ", in_,
                "], not ", shape));
  }
  const int time_axis = shape.rank() == 3 && options_.batch_first ? 1 : 0;
  if (shape[time_axis] == 0) refuse(text("the sequence of shape ", shape, " has no time step"));
  Shape expected = {static_cast<std::int64_t>(cells_.size())};
  if (shape.rank() == 3) expected.push_back(shape[1 - time_axis]);
  expected.push_back(hidden_);
  for (std::size_t index = 1; index < inputs.size(); ++index) {
    if (!inputs[index].defined() || inputs[index].shape() == expected) continue;
    refuse(text("the state must have shape ", expected, ", not ", inputs[index].shape()));
  }
}

Tensors Recurrent::initial_state(const Tensors& inputs, const Tensor& sequence, std::size_t cell) const {
  const Shape shape = {sequence.size(1), hidden_};
  Tensors state;
  for (std::size_t index = 0; index < kind_.states; ++index) {
    const Tensor given = optional_input(inputs, 1 + index);
    state.push_back(given.defined() ? reshape(select(given, 0, static_cast<std::int64_t>(cell)), shape)
                                    : full(shape, 0, sequence.dtype(), sequence.device()));
  }
  return state;
}

Tensor Recurrent::scan(const Cell& cell, const Tensor& sequence, Tensors& state) const {
  const DeferScope defer;  // each step is then one product and one pointwise kernel, in eager mode too
  Tensors steps = unbind(linear(sequence, cell.weight_ih, cell.bias_ih), 0);
  for (std::size_t done = 0; done < steps.size(); ++done) {
    Tensor& step = steps[cell.reverse ? steps.size() - 1 - done : done];
    kind_.advance(step, linear(state[0], cell.weight_hh, cell.bias_hh), state);
    step = state[0];
  }
  Tensor outputs = stack(std::exchange(steps, {}), 0);
  defer.finish();
  return outputs;
}

Tensors Recurrent::forward_many(const Tensors& inputs) {
  check_inputs(inputs);
  const bool batched = inputs[0].rank() == 3;
  Tensor sequence = !batched ? unsqueeze(inputs[0], 1) : options_.batch_first ? transpose(inputs[0], 0, 1) : inputs[0];
  std::vector<Tensors> final_states(kind_.states);
  for (std::size_t cell = 0; cell < cells_.size();) {
    if (cell > 0) sequence = dropout(sequence, options_.dropout, is_training());
    Tensors directions;
    for (; directions.size() < (options_.bidirectional ? 2U : 1U); ++cell) {
      Tensors state = initial_state(inputs, sequence, cell);
      directions.push_back(scan(cells_[cell], sequence, state));
      for (std::size_t index = 0; index < state.size(); ++index) final_states[index].push_back(state[index]);
    }
    sequence = directions.size() == 1 ? directions[0] : concat(directions, 2);
  }
  Tensors outputs = {!batched ? squeeze(sequence, 1) : options_.batch_first ? transpose(sequence, 0, 1) : sequence};
  for (const Tensors& of_cells : final_states) outputs.push_back(batched ? stack(of_cells, 0) : concat(of_cells, 0));
  return outputs;
}

}  // namespace torshq::detail::bases

namespace torshq::nn {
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

LSTM::LSTM(std::int64_t in, std::int64_t hidden, const RecurrentOptions& options)
    : Recurrent({"LSTM", 4, 2, advance_lstm}, in, hidden, options) {}

GRU::GRU(std::int64_t in, std::int64_t hidden, const RecurrentOptions& options)
    : Recurrent({"GRU", 3, 1, advance_gru}, in, hidden, options) {}

}  // namespace torshq::nn
