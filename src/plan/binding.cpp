#include "plan/binding.hpp"

#include <algorithm>

#include "base/host.hpp"

namespace torshq::detail {

Binding::Binding(const QueuedTasks& nodes, Donors donors) : nodes_(nodes) {
  std::size_t operands = 0;
  for (const auto& node : nodes) operands += node->task.inputs.size() + node->task.outputs.size();
  std::size_t table_size = 8;
  while (table_size < 2 * operands) table_size *= 2;
  table_.assign(table_size, SlotUse::kAbsent);
  uses_.reserve(operands);
  slots.reserve(operands);
  constants.reserve(nodes.size());
  key.reserve(8 * operands + 24 * nodes.size());

  const bool profiled = graph_thread().profile != nullptr;
  key.push_back(static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(nodes[0]->task.device)) +
                (profiled ? 1 : 0));
  for (const auto& node : nodes) {
    const KernelTask& task = node->task;
    append_key(task.kernel, key);
    key.push_back(
        static_cast<std::int64_t>(task.inputs.size() << 16U | task.outputs.size() << 8U | task.constants.size()));
    if (profiled) key.push_back(static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(node->op)));
    for (const Value& input : task.inputs) bind_input(node->op, input);
    for (std::size_t position = 0; position < task.outputs.size(); ++position) bind_output(*node, position);
    for (const Constant& constant : task.constants) constants.push_back(constant);
  }
  assign_roles(donors);
}

std::int32_t& Binding::slot_number(const Buffer* buffer, std::size_t shift) {
  const std::uint64_t hash = (reinterpret_cast<std::uintptr_t>(buffer) + shift) * 0x9E3779B97F4A7C15ULL >> 32U;
  for (auto place = static_cast<std::size_t>(hash);; ++place) {
    std::int32_t& number = table_[place & (table_.size() - 1)];
    if (number == SlotUse::kAbsent) return number;
    const BoundSlot& slot = slots[static_cast<std::size_t>(number)];
    if (slot.buffer == buffer && slot.shift == shift) return number;
  }
}

void Binding::add_use(std::int32_t slot, const Value& value, std::size_t shift) {
  uses_.push_back(slot);
  if (slot == SlotUse::kAbsent) return key.push_back(-1);
  const Layout& layout = value.layout;
  key.push_back(std::int64_t{slot} * 256 + static_cast<int>(value.dtype) * 16 + layout.rank());
  key.push_back(layout.offset * static_cast<std::int64_t>(dtype_size(value.dtype)) - static_cast<std::int64_t>(shift));
  for (std::size_t axis = 0; axis < layout.shape.size(); ++axis) {
    key.push_back(layout.shape.begin()[axis]);
    key.push_back(layout.strides.begin()[axis]);
  }
}

void Binding::bind_input(const char* op, const Value& value) {
  if (!value.present()) return add_use(SlotUse::kAbsent, value, 0);
  Buffer& buffer = *value.buffer;
  std::size_t shift = 0;
  if (value.layout.offset != 0 && !buffer.is(Buffer::State::pending)) {
    shift = static_cast<std::size_t>(value.layout.offset) * dtype_size(value.dtype);
    if (!buffer.device.is_host()) shift -= shift % kAlignment;  // a device's kernels are chosen by alignment
  }
  std::int32_t& number = slot_number(&buffer, shift);
  if (number == SlotUse::kAbsent) {
    if (buffer.pool != nullptr || !buffer.is(Buffer::State::computed)) require_usable(op, buffer);
    number = static_cast<std::int32_t>(slots.size());
    BoundSlot& slot = slots.emplace_back();
    slot.buffer = &buffer;
    slot.input = &value.buffer;
    slot.shift = shift;
    slot.bytes = buffer.bytes;
  }
  ++slots[static_cast<std::size_t>(number)].reads;
  add_use(number, value, shift);
}

void Binding::bind_output(const QueuedTask& node, std::size_t position) {
  const Value& output = node.task.outputs[position];
  if ((node.output_mask >> position & 1U) == 0) return add_use(SlotUse::kAbsent, output, 0);
  const auto number = static_cast<std::int32_t>(slots.size());
  BoundSlot& slot = slots.emplace_back();
  slot.result = node.results[position].lock();
  slot.buffer = slot.result.get();
  slot.bytes = static_cast<std::size_t>(output.numel()) * dtype_size(output.dtype);
  slot.role = SlotRole::temporary;
  if (slot.buffer != nullptr) {
    require_live(node.op, *slot.buffer);
    slot_number(slot.buffer, 0) = number;
  }
  add_use(number, output, 0);
}

// Every reference to a buffer is a reader among the nodes, the binding's own, or somebody who holds it.
void Binding::assign_roles(Donors donors) {
  for (BoundSlot& slot : slots) {
    if (slot.result == nullptr || slot.result.use_count() == slot.reads + 1) continue;
    slot.role = SlotRole::held;
    if (slot.buffer->replaces == nullptr || slot.buffer->pool != nullptr) continue;
    const std::int32_t number = slot_number(slot.buffer->replaces, 0);
    if (number == SlotUse::kAbsent) continue;
    const BoundSlot& donor = slots[static_cast<std::size_t>(number)];
    if (donor.role != SlotRole::input || donor.bytes != slot.bytes || donor.buffer->block.data() == nullptr) continue;
    // Taking and dropping a reference orders what other threads read, while they held it, before our writes.
    if (donors == Donors::all || std::shared_ptr<Buffer>(*donor.input).use_count() == donor.reads + 1) {
      slot.donor = number;
    }
  }
  for (const BoundSlot& slot : slots) key.push_back(std::int64_t{slot.donor} * 4 + static_cast<int>(slot.role));
}

Draft Binding::draft() const {
  Draft draft;
  for (const BoundSlot& slot : slots) draft.slots.push_back({slot.role, slot.bytes, slot.donor, kNoStep, {}});
  draft.steps.resize(nodes_.size());
  auto use = uses_.begin();
  const auto next_use = [&](const Value& value) {
    if (*use == SlotUse::kAbsent) return ++use, SlotUse{};
    SlotUse bound{*use++, value.dtype, value.layout};
    bound.layout.offset -=
        static_cast<std::int64_t>(slots[static_cast<std::size_t>(bound.slot)].shift / dtype_size(value.dtype));
    return bound;
  };

  std::uint32_t first_constant = 0;
  for (std::int32_t index = 0; index < draft.step_count(); ++index) {
    const QueuedTask& node = *nodes_[static_cast<std::size_t>(index)];
    DraftStep step;
    step.kernel = node.task.kernel;
    step.ops = {node.op};
    for (const Value& input : node.task.inputs) step.inputs.push_back(next_use(input));
    for (const Value& output : node.task.outputs) step.outputs.push_back(next_use(output));
    if (auto* map = std::get_if<Map>(&step.kernel)) {
      for (Instruction& instruction : map->program.code) {
        if (instruction.opcode == Opcode::constant || instruction.opcode == Opcode::uniform) {
          instruction.slot += first_constant;
        }
      }
      for (SlotUse& input : step.inputs) input.layout = input.layout.coalesced();
    }
    first_constant += static_cast<std::uint32_t>(node.task.constants.size());
    draft.put(index, std::move(step));
  }
  return draft;
}

std::int64_t Binding::op_count() const {
  std::int64_t count = 1;
  for (std::size_t index = 1; index < nodes_.size(); ++index) {
    if (nodes_[index]->op_serial != nodes_[index - 1]->op_serial) ++count;
  }
  return count;
}

}  // namespace torshq::detail
