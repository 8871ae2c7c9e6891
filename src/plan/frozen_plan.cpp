#include "plan/frozen_plan.hpp"

#include <algorithm>
#include <cstring>

#include "base/error.hpp"
#include "plan/binding.hpp"
#include "plan/plan_cache.hpp"

namespace torshq::detail {
namespace {

std::size_t position_of_buffer(const std::vector<Value>& values, const Buffer* buffer) {
  const auto holds = [&](const Value& value) { return value.buffer.get() == buffer; };
  return static_cast<std::size_t>(std::find_if(values.begin(), values.end(), holds) - values.begin());
}

// Computes all that does not depend on the inputs, and returns the rest.
QueuedTasks fold_constant_nodes(const std::vector<Value>& outputs) {
  std::vector<Buffer*> results;
  std::vector<Buffer*> constants;
  for (const Value& output : outputs) {
    require_usable("Runner", *output.buffer);
    (output.buffer->symbolic ? results : constants).push_back(output.buffer.get());
  }
  for (const auto& node : nodes_behind(results)) {
    const auto& inputs = node->task.inputs;
    if (std::none_of(inputs.begin(), inputs.end(),
                     [](const Value& in) { return in.present() && in.buffer->symbolic; })) {
      continue;
    }
    for (const Value& input : inputs) {
      if (input.present() && !input.buffer->symbolic) constants.push_back(input.buffer.get());
    }
  }
  compute(constants);
  return nodes_behind(results);
}

}  // namespace

Value symbolic_value(const Shape& shape, DType dtype) {
  Value value = wrapped(nullptr, shape, dtype, nullptr);
  value.buffer->symbolic = true;
  return value;
}

struct FrozenPlan::Parts {
  struct CallerSlot {
    std::size_t slot, position, shift;
  };
  struct FixedOutput {
    std::size_t position;
    std::shared_ptr<Buffer> buffer;
  };

  void bind(const QueuedTasks& nodes, const std::vector<Value>& inputs, const std::vector<Value>& outputs) {
    Binding binding(nodes);
    addresses.resize(binding.slots.size());
    for (std::size_t number = 0; number < addresses.size(); ++number) {
      BoundSlot& slot = binding.slots[number];
      slot.donor = SlotUse::kAbsent;
      if (slot.role != SlotRole::input) {
        const std::size_t position = position_of_buffer(outputs, slot.buffer);
        slot.role = position < outputs.size() ? SlotRole::held : SlotRole::temporary;
        if (slot.role == SlotRole::held) output_slots.push_back({number, position, 0});
      } else if (slot.buffer->symbolic) {
        const std::size_t position = position_of_buffer(inputs, slot.buffer);
        if (position == inputs.size()) fail("Runner: the model kept a tensor from another Runner's inputs");
        input_slots.push_back({number, position, slot.shift});
      } else {
        if (slot.buffer->pool != nullptr) fail("Runner: the model uses a tensor that lives in a pool");
        weights.push_back(*slot.input);
        addresses[number] = slot.buffer->data + slot.shift;
      }
    }
    DeviceState& host = device_state(Device::cpu());
    constants = binding.constants;
    plan = make_plan(host.backend, binding.draft(), false);
    arena = MemoryBlock(host, plan.placement.arena_bytes);
    for (const Placement::Temporary& temporary : plan.placement.temporaries) {
      addresses[temporary.slot] = arena.data() + temporary.offset;
    }
  }

  Plan plan;
  MemoryBlock arena;
  Scratch scratch;
  std::vector<void*> addresses;
  std::vector<Constant> constants;
  std::vector<std::shared_ptr<Buffer>> weights;
  std::vector<CallerSlot> input_slots, output_slots;
  std::vector<FixedOutput> fixed_outputs;
};

FrozenPlan::FrozenPlan(const std::vector<Value>& inputs, const std::vector<Value>& outputs, const void* const* examples)
    : parts_(std::make_unique<Parts>()) {
  const QueuedTasks nodes = fold_constant_nodes(outputs);
  if (!nodes.empty()) parts_->bind(nodes, inputs, outputs);

  std::vector<MemoryBlock> blocks;
  std::vector<void*> results;
  for (std::size_t position = 0; position < outputs.size(); ++position) {
    const std::shared_ptr<Buffer>& buffer = outputs[position].buffer;
    if (!buffer->device.is_host()) fail("Runner: output ", position, " is on ", buffer->device.device, ", not the CPU");
    if (!buffer->symbolic) parts_->fixed_outputs.push_back({position, buffer});
    results.push_back(blocks.emplace_back(buffer->device, buffer->bytes).data());
  }
  run(examples, results.data());  // grows the scratch, and touches every page
}

FrozenPlan::~FrozenPlan() = default;

void FrozenPlan::run(const void* const* inputs, void* const* outputs) {
  Parts& parts = *parts_;
  for (const Parts::FixedOutput& fixed : parts.fixed_outputs) {
    if (fixed.buffer->bytes > 0) std::memcpy(outputs[fixed.position], fixed.buffer->data, fixed.buffer->bytes);
  }
  if (parts.plan.kernels == 0) return;
  for (const Parts::CallerSlot& input : parts.input_slots) {
    parts.addresses[input.slot] = static_cast<std::byte*>(const_cast<void*>(inputs[input.position])) + input.shift;
  }
  for (const Parts::CallerSlot& output : parts.output_slots) parts.addresses[output.slot] = outputs[output.position];
  const Team team(parts.scratch);
  Launch launch{parts.addresses, parts.constants, team};
  parts.plan.executable->run(launch);
}

}  // namespace torshq::detail
