#include "plan/launch.hpp"

#include "plan/binding.hpp"
#include "plan/plan_cache.hpp"

namespace torshq::detail {
namespace {

std::shared_ptr<const Plan> plan_for(const Binding& binding, Backend& backend, GraphThread& thread) {
  auto plan = std::static_pointer_cast<const Plan>(find_cached_work(binding.key));
  if (plan != nullptr) return plan;
  plan = std::make_shared<const Plan>(make_plan(backend, binding.draft(), thread.profile != nullptr));
  keep_work(binding.key, plan);
  ++thread.stats.plans_built;
  return plan;
}

std::vector<void*> slot_addresses(const Binding& binding, const Placement& placement, std::byte* arena) {
  std::vector<void*> addresses(binding.slots.size());
  for (const Placement::Temporary& temporary : placement.temporaries) {
    if (temporary.slot >= addresses.size()) addresses.resize(temporary.slot + 1);  // one that the plan added
    addresses[temporary.slot] = arena + temporary.offset;
  }
  for (const Placement::Donation& donation : placement.donations) {
    addresses[donation.result] = binding.slots[donation.donor].buffer->data;
  }
  for (std::size_t number = 0; number < binding.slots.size(); ++number) {
    const BoundSlot& slot = binding.slots[number];
    if (slot.role == SlotRole::temporary || addresses[number] != nullptr) continue;
    if (slot.role == SlotRole::held) slot.buffer->allocate();
    addresses[number] = slot.buffer->data + slot.shift;
  }
  return addresses;
}

void abandon_results(const Binding& binding, const Placement& placement, std::size_t steps_started) {
  for (const Placement::Donation& donation : placement.donations) {
    if (donation.step < steps_started) binding.slots[donation.donor].buffer->state = Buffer::State::lost;
  }
  for (const BoundSlot& slot : binding.slots) {
    if (slot.role != SlotRole::held || slot.buffer->pool != nullptr) continue;
    slot.buffer->block = {};
    slot.buffer->data = nullptr;
  }
}

void commit_results(const Binding& binding, const Placement& placement) {
  for (const Placement::Donation& donation : placement.donations) {
    Buffer& result = *binding.slots[donation.result].buffer;
    result.block = std::move(binding.slots[donation.donor].buffer->block);
    result.data = result.block.data();
  }
  for (const BoundSlot& slot : binding.slots) {
    if (slot.result == nullptr) continue;
    slot.buffer->producer = nullptr;
    if (slot.role == SlotRole::held) slot.buffer->state.store(Buffer::State::computed, std::memory_order_release);
  }
}

}  // namespace

void launch_on_one_device(QueuedTasks nodes, LaunchSite site) {
  GraphThread& thread = graph_thread();
  DeviceState& device = *nodes[0]->task.device;
  for (const auto& node : nodes) node->failed = true;  // one that succeeds is gone

  Binding binding(nodes);
  const std::shared_ptr<const Plan> plan = plan_for(binding, device.backend, thread);
  const Placement& placement = plan->placement;
  const Team team;
  Launch launch{{}, binding.constants, team};
  bool succeeded = false;
  const AtExit on_failure([&] {
    if (!succeeded) abandon_results(binding, placement, launch.steps_started);
  });

  MemoryBlock arena;
  if (!placement.temporaries.empty()) arena = MemoryBlock(device, placement.arena_bytes, MemoryBlock::Use::arena);
  const std::vector<void*> addresses = slot_addresses(binding, placement, arena.data());
  launch.slots = addresses;
  if (plan->kernels > 0) plan->executable->run(launch);
  succeeded = true;
  commit_results(binding, placement);
  thread.count_launch(site, binding.op_count(), plan->kernels);
}

}  // namespace torshq::detail
