#include "runtime/frozen_model.hpp"

#include <algorithm>

#include "ops/shape/views.hpp"
#include "plan/carried_state.hpp"
#include "plan/memory.hpp"
#include "plan/modes.hpp"
#include "runtime/graph_model.hpp"
#include "runtime/state_loader.hpp"
#include "tensor/handle.hpp"
#include "tensor/no_grad.hpp"

namespace torshq::detail {
namespace {

Runner::Port frozen_port(const char* who, const char* kind, std::size_t position, const Tensor& tensor) {
  if (!tensor.defined()) fail(who, ": ", kind, ' ', position, " is undefined");
  return {tensor.shape(), tensor.dtype(), static_cast<std::size_t>(tensor.numel()) * dtype_size(tensor.dtype())};
}

// The model's outputs, pending.
Tensors traced_outputs(const char* who, Module& model, Forward forward, const std::vector<Value>& symbols) {
  NamedTensors state = model.named_parameters();
  for (auto& entry : model.named_buffers()) state.push_back(std::move(entry));
  Tensors inputs;
  for (const Value& symbol : symbols) inputs.push_back(TensorAccess::make(symbol));
  return call_leaving_state(text(who, ": "), state, [&] { return forward(inputs); });
}

bool shares_buffer_with(const Value& value, const std::vector<Value>& others) {
  return std::any_of(others.begin(), others.end(), [&](const Value& other) { return other.buffer == value.buffer; });
}

std::vector<CarriedState> checked_states(const char* who, const FrozenModel& model, const std::vector<Value>& results,
                                         const std::vector<StateLink>& links) {
  std::vector<CarriedState> states;
  for (const StateLink& link : links) {
    const std::string subject = text(who, ": output ", link.output, " cannot be the next call's input ", link.input);
    if (link.output >= model.outputs.size() || link.input >= model.inputs.size())
      fail(subject, ": the model has ", model.outputs.size(), " outputs and ", model.inputs.size(), " inputs");
    const Runner::Port &from = model.outputs[link.output], &to = model.inputs[link.input];
    if (from.shape != to.shape || from.dtype != to.dtype)
      fail(subject, ": it is ", from.dtype, ' ', from.shape, ", and the input is ", to.dtype, ' ', to.shape);
    if (!results[link.output].buffer->symbolic) fail(subject, ": it depends on no input");
    for (const CarriedState& other : states) {
      if (other.output == link.output || other.input == link.input) fail(subject, ": one of them is linked already");
    }
    states.push_back({link.output, link.input, model.examples[link.input]});
  }
  return states;
}

}  // namespace

FrozenModel freeze_model(const char* who, Module& model, Forward forward, const Tensors& example_inputs,
                         const std::vector<StateLink>& state, PackedUse packed) {
  if (!model.device().is_cpu()) fail(who, ": the model is on ", model.device(), ", but it must be on the CPU");
  const NoGradScope unrecorded;
  const PoolScope outside_pools(nullptr);
  const ModeScope deferred(Mode::deferred);
  const ExactScope exact(!state.empty());
  const TrainingOverride evaluating(false);

  FrozenModel made;
  std::vector<Value> symbols, results;
  for (const Tensor& example : example_inputs) {
    const Runner::Port& port = made.inputs.emplace_back(frozen_port(who, "input", made.inputs.size(), example));
    symbols.push_back(symbolic_value(port.shape, port.dtype));
    example.copy_to(made.examples.emplace_back(port.bytes).data());
  }
  for (const Tensor& output : traced_outputs(who, model, forward, symbols)) {
    const Runner::Port& port = made.outputs.emplace_back(frozen_port(who, "output", made.outputs.size(), output));
    const Value& value = value_of(output);
    const bool is_own_buffer = value.buffer->symbolic && value.layout.is_dense() && value.buffer->bytes == port.bytes &&
                               !shares_buffer_with(value, symbols) && !shares_buffer_with(value, results);
    results.push_back(is_own_buffer ? value : value_of(contiguous(output)));
  }
  const std::vector<CarriedState> states = checked_states(who, made, results, state);
  made.frozen = freeze_draft(who, symbols, results, packed);
  optimize_with_state(made.frozen, states);

  if (const GraphModel* loaded = module_as<GraphModel>(model)) {
    made.input_names = loaded->input_names();
    made.output_names = loaded->output_names();
  }
  made.input_names.resize(made.inputs.size());
  made.output_names.resize(made.outputs.size());
  drop_state_ports(made.inputs, state, &StateLink::input);
  drop_state_ports(made.input_names, state, &StateLink::input);
  drop_state_ports(made.examples, state, &StateLink::input);
  drop_state_ports(made.outputs, state, &StateLink::output);
  drop_state_ports(made.output_names, state, &StateLink::output);
  return made;
}

}  // namespace torshq::detail
