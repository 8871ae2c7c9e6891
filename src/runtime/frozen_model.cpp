#include "runtime/frozen_model.hpp"

#include <algorithm>
#include <set>

#include "base/random.hpp"
#include "ops/shape/views.hpp"
#include "plan/carried_state.hpp"
#include "plan/frozen_trace.hpp"
#include "plan/memory.hpp"
#include "plan/modes.hpp"
#include "runtime/frozen_noise.hpp"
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
Tensors traced_outputs(const char* who, Module& model, Forward forward, const Tensors& inputs) {
  NamedTensors state = model.named_parameters();
  for (auto& entry : model.named_buffers()) state.push_back(std::move(entry));
  const Override freezing(freezes_model(), true);
  const auto trace = [&] {
    Tensors handles;  // new ones, as the model may assign to them
    for (const Tensor& input : inputs) handles.push_back(TensorAccess::make(value_of(input)));
    return call_leaving_state(text(who, ": "), state, [&] { return forward(handles); });
  };
  const std::uint64_t draws = random_state().draws;
  Tensors outputs = trace();
  if (draws != random_state().draws) refuse_frozen_noise(who, trace);
  return outputs;
}

// The links, with their inputs counted among those that are not fixed.
std::vector<StateLink> links_past_fixed(const char* who, std::vector<StateLink> links, const Tensors& examples,
                                        const std::set<std::size_t>& fixed) {
  for (const std::size_t position : fixed) {
    if (position >= examples.size())
      fail(who, ": input ", position, " cannot be fixed: the model has ", examples.size(), " inputs");
  }
  for (StateLink& link : links) {
    if (fixed.count(link.input) != 0) fail(who, ": input ", link.input, " cannot be both fixed and state");
    link.input -= static_cast<std::size_t>(std::distance(fixed.begin(), fixed.lower_bound(link.input)));
  }
  return links;
}

std::string fixed_input_text(const std::string& name, const Tensor& value) {
  if (value.numel() != 1) return text(name, " = ", value.dtype(), ' ', value.shape());
  return is_floating(value.dtype()) ? text(name, " = ", value.item()) : text(name, " = ", value.item<std::int64_t>());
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
                         const std::vector<StateLink>& links, PackedUse packed, const std::vector<std::size_t>& fixed) {
  if (!model.device().is_cpu()) fail(who, ": the model is on ", model.device(), ", but it must be on the CPU");
  const std::vector<StateLink> state = links_past_fixed(who, links, example_inputs, {fixed.begin(), fixed.end()});
  const NoGradScope unrecorded;
  const PoolScope outside_pools(nullptr);
  const ModeScope deferred(Mode::deferred);
  const ExactScope exact(!state.empty());
  const TrainingOverride evaluating(false);

  FrozenModel made;
  std::vector<Value> symbols, results;
  const GraphModel* const loaded = module_as<GraphModel>(model);
  std::vector<std::string> names = loaded != nullptr ? loaded->input_names() : std::vector<std::string>();
  names.resize(example_inputs.size());
  Tensors inputs;
  for (const Tensor& example : example_inputs) {
    const std::size_t position = inputs.size();
    const Runner::Port port = frozen_port(who, "input", position, example);
    if (std::find(fixed.begin(), fixed.end(), position) != fixed.end()) {
      inputs.push_back(example.to(Device::cpu()));
      made.fixed_inputs.push_back(
          fixed_input_text(names[position].empty() ? text("input ", position) : names[position], example));
      continue;
    }
    made.inputs.push_back(port);
    made.input_names.push_back(names[position]);
    symbols.push_back(symbolic_value(port.shape, port.dtype));
    inputs.push_back(TensorAccess::make(symbols.back()));
    example.copy_to(made.examples.emplace_back(port.bytes).data());
  }
  for (const Tensor& output : traced_outputs(who, model, forward, inputs)) {
    const Runner::Port& port = made.outputs.emplace_back(frozen_port(who, "output", made.outputs.size(), output));
    const Value& value = value_of(output);
    const bool is_own_buffer = value.buffer->symbolic && value.layout.is_dense() && value.buffer->bytes == port.bytes &&
                               !shares_buffer_with(value, symbols) && !shares_buffer_with(value, results);
    results.push_back(is_own_buffer ? value : value_of(contiguous(output)));
  }
  const std::vector<CarriedState> states = checked_states(who, made, results, state);
  made.frozen = freeze_draft(who, symbols, results, packed);
  optimize_with_state(made.frozen, states);

  if (loaded != nullptr) made.output_names = loaded->output_names();
  made.output_names.resize(made.outputs.size());
  drop_state_ports(made.inputs, state, &StateLink::input);
  drop_state_ports(made.input_names, state, &StateLink::input);
  drop_state_ports(made.examples, state, &StateLink::input);
  drop_state_ports(made.outputs, state, &StateLink::output);
  drop_state_ports(made.output_names, state, &StateLink::output);
  return made;
}

}  // namespace torshq::detail
