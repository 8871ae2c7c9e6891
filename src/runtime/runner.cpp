#include "runtime/runner.hpp"

#include <cstdint>

#include "graph/state_links.hpp"
#include "plan/frozen_plan.hpp"
#include "runtime/frozen_model.hpp"
#include "runtime/graph_model.hpp"

namespace torshq {
namespace detail {
namespace {

template <class Pointer>
bool are_usable_buffers(const Pointer* buffers, const std::vector<Runner::Port>& ports) noexcept {
  if (buffers == nullptr) return ports.empty();
  for (std::size_t index = 0; index < ports.size(); ++index) {
    if (buffers[index] == nullptr && ports[index].bytes > 0) return false;
    if ((reinterpret_cast<std::uintptr_t>(buffers[index]) & (dtype_size(ports[index].dtype) - 1)) != 0) return false;
  }
  return true;
}

std::vector<std::size_t> bytes_of_ports(const std::vector<Runner::Port>& ports) {
  std::vector<std::size_t> bytes;
  for (const Runner::Port& port : ports) bytes.push_back(port.bytes);
  return bytes;
}

}  // namespace
}  // namespace detail

std::vector<StateLink> declared_state(Module& model) {
  std::vector<StateLink> links;
  if (const GraphModel* loaded = detail::module_as<GraphModel>(model)) {
    for (const auto& [output, input] : detail::state_links_of(detail::graph_in(*loaded)))
      links.push_back({output, input});
  }
  return links;
}

Runner::Runner(Module& model, const Tensors& example_inputs) : Runner(model, example_inputs, declared_state(model)) {}

Runner::Runner(Module& model, const Tensors& example_inputs, const std::vector<StateLink>& state) {
  detail::FrozenModel made = detail::freeze_model(
      "Runner", model, [&](const Tensors& inputs) { return model.call(inputs); }, example_inputs, state,
      detail::PackedUse::widened_once);
  inputs_ = std::move(made.inputs);
  outputs_ = std::move(made.outputs);
  std::vector<const void*> examples;
  for (const std::vector<std::byte>& example : made.examples) examples.push_back(example.data());
  plan_ = std::make_unique<detail::FrozenPlan>(std::move(made.frozen), detail::bytes_of_ports(inputs_),
                                               detail::bytes_of_ports(outputs_), examples.data());
}

Runner::Runner(Runner&& other) noexcept = default;
Runner& Runner::operator=(Runner&& other) noexcept = default;
Runner::~Runner() = default;

bool Runner::run(const void* const* inputs, void* const* outputs) noexcept { return run_block(inputs, outputs, 1); }

bool Runner::run_block(const void* const* inputs, void* const* outputs, std::size_t calls) noexcept {
  if (plan_ == nullptr) return false;
  if (calls == 0) return true;
  if (!detail::are_usable_buffers(inputs, inputs_) || !detail::are_usable_buffers(outputs, outputs_)) return false;
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  try {
    plan_->run(inputs, outputs, calls);
  } catch (...) {
    return false;
  }
#else
  plan_->run(inputs, outputs, calls);
#endif
  return true;
}

void Runner::reset() noexcept {
  if (plan_ != nullptr) plan_->reset();
}

}  // namespace torshq
