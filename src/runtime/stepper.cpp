#include "runtime/stepper.hpp"

#include "base/random.hpp"
#include "formats/quantize_ops.hpp"
#include "plan/modes.hpp"
#include "plan/replay.hpp"
#include "runtime/state_loader.hpp"
#include "tensor/hooks.hpp"
#include "tensor/lowering.hpp"

namespace torshq {
namespace detail {
namespace {

Value dense_on_host(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.device().is_cpu()) fail("Stepper: its inputs and its state must be on the CPU");
  return value_of(lasting(as_tensor(dense(value_of(tensor)))));
}

bool can_be_written_over(const Value& value) {
  return value.buffer.use_count() == 1 && value.buffer->block.data() != nullptr && value.layout.offset == 0;
}

Value own_copy_of(const Value& value) {
  MapBuilder map(value.device(), value.shape());
  const Value copy = map.store(map.load(value));
  map.submit();
  return value_of(lasting(as_tensor(copy)));
}

}  // namespace
}  // namespace detail

struct Stepper::Parts {
  std::vector<detail::Value> inputs;  // shapes and dtypes alone
  std::vector<detail::Value> state;
  std::unique_ptr<detail::Replay> replay;
};

Stepper::Stepper(Module& model, const Tensors& example_inputs, const Tensors& state)
    : parts_(std::make_unique<Parts>()) {
  using detail::Value;
  for (const Tensor& input : example_inputs)
    parts_->inputs.push_back(detail::Replay::stand_in(detail::dense_on_host(input)));
  std::vector<Value> symbols = parts_->inputs, results;
  for (const Tensor& part : state)
    symbols.push_back(detail::Replay::stand_in(parts_->state.emplace_back(detail::dense_on_host(part))));
  Tensors given;
  for (const Value& symbol : symbols) given.push_back(detail::as_tensor(symbol));

  const detail::AsideScope aside;
  const ModeScope deferred(Mode::deferred);
  const detail::TrainingOverride evaluating(false);
  NamedTensors own = model.named_parameters();
  for (auto& entry : model.named_buffers()) own.push_back(std::move(entry));
  const std::uint64_t draws = random_state().draws;
  for (const Tensor& output : detail::call_leaving_state("Stepper: ", own, [&] { return model.call(given); }))
    results.push_back(detail::dense(detail::value_of(output)));
  if (draws != random_state().draws)
    detail::fail("Stepper: the model draws random numbers, which each step would repeat");
  if (results.size() < state.size())
    detail::fail("Stepper: the model gives ", results.size(), " tensors, but its state has ", state.size());
  for (std::size_t part = 0; part < state.size(); ++part) {
    const Value &before = parts_->state[part], &after = results[results.size() - state.size() + part];
    if (after.shape() != before.shape() || after.dtype != before.dtype) {
      detail::fail("Stepper: part ", part, " of the state goes in as ", before.dtype, " ", before.shape(),
                   ", but comes out as ", after.dtype, " ", after.shape());
    }
  }
  parts_->replay = std::make_unique<detail::Replay>(symbols, results, state.size());
}

Stepper::Stepper(Stepper&& other) noexcept = default;
Stepper& Stepper::operator=(Stepper&& other) noexcept = default;
Stepper::~Stepper() = default;

Tensors Stepper::step(const Tensors& inputs) {
  if (inputs.size() != parts_->inputs.size())
    detail::fail("Stepper: a step takes ", parts_->inputs.size(), " inputs, not ", inputs.size());
  const detail::AsideScope aside;
  std::vector<detail::Value> values;
  for (const detail::Value& example : parts_->inputs) {
    const detail::Value& value = values.emplace_back(detail::dense_on_host(inputs[values.size()]));
    if (value.shape() != example.shape() || value.dtype != example.dtype) {
      detail::fail("Stepper: input ", values.size() - 1, " is ", value.dtype, " ", value.shape(),
                   ", but its example was ", example.dtype, " ", example.shape());
    }
  }
  for (detail::Value& part : parts_->state) {
    if (!detail::can_be_written_over(part)) part = detail::own_copy_of(part);
    values.push_back(part);
  }
  const std::vector<detail::Value> results = parts_->replay->run(values);
  const std::size_t count = results.size() - parts_->state.size();
  parts_->state.assign(results.begin() + static_cast<std::ptrdiff_t>(count), results.end());
  Tensors outputs;
  for (std::size_t output = 0; output < count; ++output) outputs.push_back(detail::as_tensor(results[output]));
  return outputs;
}

Tensors Stepper::state() const {
  Tensors tensors;
  for (const detail::Value& part : parts_->state) tensors.push_back(detail::as_tensor(part));
  return tensors;
}

}  // namespace torshq
