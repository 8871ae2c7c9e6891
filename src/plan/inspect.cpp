#include "plan/inspect.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "plan/binding.hpp"
#include "plan/placement.hpp"
#include "plan/profile.hpp"

namespace torshq {
namespace detail {
namespace {

std::string dot_escaped(const std::string& label) {
  std::string escaped;
  for (const char letter : label) escaped += letter == '"' || letter == '\\' ? text('\\', letter) : text(letter);
  return escaped;
}

std::string dot_statements(const Draft& draft, const std::string& prefix) {
  std::string dot;
  std::vector<bool> declared(draft.slots.size());
  const auto tensor_node = [&](const SlotUse& use, const char* style) {
    std::string name = text(prefix, "t", use.slot);
    if (declared[static_cast<std::size_t>(use.slot)]) return name;
    declared[static_cast<std::size_t>(use.slot)] = true;
    dot += text("  ", name, " [label=\"", use.dtype, ", ", byte_count(draft.slot(use).bytes), "\", ", style, "];\n");
    return name;
  };
  for (std::int32_t index = 0; index < draft.step_count(); ++index) {
    const DraftStep& step = draft.step(index);
    dot += text("  ", prefix, "k", index, " [shape=box, label=\"", dot_escaped(step.describe_ops()), "\\n",
                describe_kernel(step.kernel, step.result_shape()), "\"];\n");
    for (const SlotUse& input : step.inputs) {
      if (!input.present()) continue;
      const std::int32_t producer = draft.slot(input).producer;
      const std::string from = producer == kNoStep ? tensor_node(input, "style=dashed") : text(prefix, "k", producer);
      dot += text("  ", from, " -> ", prefix, "k", index, ";\n");
    }
    for (const SlotUse& output : step.outputs) {
      if (!output.present() || draft.slot(output).role != SlotRole::held) continue;
      const std::string to = tensor_node(output, "style=bold");
      dot += text("  ", prefix, "k", index, " -> ", to, ";\n");
    }
  }
  return dot;
}

MemoryEstimate estimate_pending_memory(Binding::Donors donors) {
  MemoryEstimate estimate;
  for (const QueuedTasks& nodes : split_by_device(nodes_to_drain())) {
    const Binding binding(nodes, donors);
    Draft draft = binding.draft();
    optimize(draft, nodes[0]->task.device->backend);
    const Placement placement = place_results(draft);
    std::vector<const Buffer*> inputs;
    for (const BoundSlot& slot : binding.slots) {
      if (slot.role == SlotRole::input) inputs.push_back(slot.buffer);
      if (slot.role == SlotRole::held) estimate.bytes_results += slot.bytes;
    }
    std::sort(inputs.begin(), inputs.end());
    inputs.erase(std::unique(inputs.begin(), inputs.end()), inputs.end());
    for (const Buffer* input : inputs) estimate.bytes_inputs += input->bytes;
    for (const Placement::Donation& donation : placement.donations) {
      estimate.bytes_results -= binding.slots[donation.result].bytes;
    }
    estimate.bytes_temporaries += placement.arena_bytes;
  }
  estimate.bytes_total = estimate.bytes_inputs + estimate.bytes_results + estimate.bytes_temporaries;
  return estimate;
}

}  // namespace

MemoryEstimate pending_memory_without_snapshots() { return estimate_pending_memory(Binding::Donors::all); }

}  // namespace detail

MemoryEstimate pending_memory() { return detail::estimate_pending_memory(detail::Binding::Donors::unheld); }

std::string pending_graph_dot(Fusion fusion) {
  std::string dot = "digraph torshq {\n";
  int devices = 0;
  for (const detail::QueuedTasks& nodes : detail::split_by_device(detail::nodes_to_drain())) {
    detail::Draft draft = detail::Binding(nodes).draft();
    if (fusion == Fusion::after) optimize(draft, nodes[0]->task.device->backend);
    dot += detail::dot_statements(draft, detail::text("d", devices++));
  }
  return dot + "}\n";
}

}  // namespace torshq
