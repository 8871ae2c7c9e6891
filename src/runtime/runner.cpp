#include "runtime/runner.hpp"

#include <algorithm>
#include <cstdint>

#include "ops/shape/views.hpp"
#include "plan/frozen_plan.hpp"
#include "plan/memory.hpp"
#include "plan/modes.hpp"
#include "runtime/state_loader.hpp"
#include "tensor/handle.hpp"
#include "tensor/no_grad.hpp"

namespace torshq {
namespace detail {
namespace {

Runner::Port runner_port(const char* kind, std::size_t position, const Tensor& tensor) {
  if (!tensor.defined()) fail("Runner: ", kind, ' ', position, " is undefined");
  return {tensor.shape(), tensor.dtype(), static_cast<std::size_t>(tensor.numel()) * dtype_size(tensor.dtype())};
}

// The model's outputs, pending.
Tensors traced_outputs(Module& model, const std::vector<Value>& symbols) {
  NamedTensors state = model.named_parameters();
  for (auto& entry : model.named_buffers()) state.push_back(std::move(entry));
  Tensors inputs;
  for (const Value& symbol : symbols) inputs.push_back(TensorAccess::make(symbol));
  return call_leaving_state("Runner: ", state, [&] { return model.call(inputs); });
}

bool shares_buffer_with(const Value& value, const std::vector<Value>& others) {
  return std::any_of(others.begin(), others.end(), [&](const Value& other) { return other.buffer == value.buffer; });
}

template <class Pointer>
bool are_usable_buffers(const Pointer* buffers, const std::vector<Runner::Port>& ports) noexcept {
  if (buffers == nullptr) return ports.empty();
  for (std::size_t index = 0; index < ports.size(); ++index) {
    if (buffers[index] == nullptr && ports[index].bytes > 0) return false;
    if (reinterpret_cast<std::uintptr_t>(buffers[index]) % dtype_size(ports[index].dtype) != 0) return false;
  }
  return true;
}

}  // namespace
}  // namespace detail

Runner::Runner(Module& model, const Tensors& example_inputs) {
  if (!model.device().is_cpu()) detail::fail("Runner: the model is on ", model.device(), ", but it must be on the CPU");
  const NoGradScope unrecorded;
  const PoolScope outside_pools(nullptr);
  const ModeScope deferred(Mode::deferred);
  const detail::TrainingOverride evaluating(false);

  std::vector<detail::Value> symbols, results;
  std::vector<std::vector<std::int64_t>> examples;  // words, for their alignment
  std::vector<const void*> example_data;
  for (const Tensor& example : example_inputs) {
    const Port& port = inputs_.emplace_back(detail::runner_port("input", inputs_.size(), example));
    symbols.push_back(detail::symbolic_value(port.shape, port.dtype));
    example.copy_to(examples.emplace_back(port.bytes / sizeof(std::int64_t) + 1).data());
    example_data.push_back(examples.back().data());
  }
  for (const Tensor& output : detail::traced_outputs(model, symbols)) {
    const Port& port = outputs_.emplace_back(detail::runner_port("output", outputs_.size(), output));
    const detail::Value& value = detail::value_of(output);
    const bool is_own_buffer = value.buffer->symbolic && value.layout.is_dense() && value.buffer->bytes == port.bytes &&
                               !detail::shares_buffer_with(value, symbols) &&
                               !detail::shares_buffer_with(value, results);
    results.push_back(is_own_buffer ? value : detail::value_of(contiguous(output)));
  }
  plan_ = std::make_unique<detail::FrozenPlan>(symbols, results, example_data.data());
}

Runner::Runner(Runner&& other) noexcept = default;
Runner& Runner::operator=(Runner&& other) noexcept = default;
Runner::~Runner() = default;

bool Runner::run(const void* const* inputs, void* const* outputs) noexcept {
  if (plan_ == nullptr || !detail::are_usable_buffers(inputs, inputs_) ||
      !detail::are_usable_buffers(outputs, outputs_))
    return false;
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  try {
    plan_->run(inputs, outputs);
  } catch (...) {
    return false;
  }
#else
  plan_->run(inputs, outputs);
#endif
  return true;
}

}  // namespace torshq
