#include "nn/recurrent.hpp"

#include "nn/layer_support.hpp"
#include "ops/layers/products.hpp"
#include "ops/layers/recurrence.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/shape/views.hpp"
#include "plan/modes.hpp"
#include "tensor/hooks.hpp"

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
  const Shape shape = peek_shape(inputs[0]);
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
    if (!inputs[index].defined() || peek_shape(inputs[index]) == expected) continue;
    refuse(text("the state must have shape ", expected, ", not ", inputs[index].shape()));
  }
}

Tensors Recurrent::scan(std::size_t number, const Tensor& sequence, const Tensors& inputs) const {
  const Cell& cell = cells_[number];
  const auto first_state = [&](std::size_t input) {
    Tensor given = optional_input(inputs, input);
    if (!given.defined()) return given;
    const auto row = static_cast<std::int64_t>(number);
    return given.rank() == 3 ? select(given, 0, row) : narrow(given, 0, row, 1);
  };
  RecurrenceOp op;
  op.cell = kind_.states == 2 ? RecurrenceOp::Cell::lstm : RecurrenceOp::Cell::gru;
  op.reverse = cell.reverse;
  const DeferScope defer;
  const Results results = apply_op(op, {linear(sequence, cell.weight_ih, cell.bias_ih), cell.weight_hh, cell.bias_hh,
                                        first_state(1), first_state(2)});
  defer.finish();
  return {results.begin(), results.end()};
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
      const Tensors scanned = scan(cell, sequence, inputs);
      directions.push_back(scanned[0]);
      for (std::size_t index = 0; index < kind_.states; ++index) final_states[index].push_back(scanned[1 + index]);
    }
    sequence = directions.size() == 1 ? directions[0] : concat(directions, 2);
  }
  Tensors outputs = {!batched ? squeeze(sequence, 1) : options_.batch_first ? transpose(sequence, 0, 1) : sequence};
  for (const Tensors& of_cells : final_states) outputs.push_back(batched ? stack(of_cells, 0) : concat(of_cells, 0));
  return outputs;
}

}  // namespace torshq::detail::bases

namespace torshq::nn {

LSTM::LSTM(std::int64_t in, std::int64_t hidden, const RecurrentOptions& options)
    : Recurrent({"LSTM", 4, 2}, in, hidden, options) {}

GRU::GRU(std::int64_t in, std::int64_t hidden, const RecurrentOptions& options)
    : Recurrent({"GRU", 3, 1}, in, hidden, options) {}

}  // namespace torshq::nn
