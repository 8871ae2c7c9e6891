#include "plan/frozen_plan.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/direct_plan.hpp"
#include "cpu/float_mode.hpp"
#include "plan/placement.hpp"
#include "plan/weight_forms.hpp"

namespace torshq::detail {

struct FrozenPlan::Parts {
  struct CallerSlot {
    std::size_t slot, position, shift, bytes;
  };

  void end_call() {
    for (const FrozenDraft::Carry& carry : frozen.carries)
      std::memcpy(state.data() + carry.to, state.data() + carry.from, carry.bytes);
    for (const FrozenDraft::Cursors& cursors : frozen.cursors) {
      auto* const places = reinterpret_cast<std::int32_t*>(state.data() + cursors.offset);
      for (std::size_t at = 0; at < cursors.count; ++at)
        places[at] = places[at] + 1 == cursors.length ? 0 : places[at] + 1;
    }
  }

  FrozenDraft frozen;
  MemoryBlock arena, state;
  Scratch scratch;
  PlanForms forms;
  std::vector<void*> addresses;
  std::vector<CallerSlot> input_slots, output_slots;
  std::unique_ptr<DirectPlan> plan;
};

FrozenPlan::FrozenPlan(FrozenDraft frozen, std::vector<std::size_t> input_bytes, std::vector<std::size_t> output_bytes,
                       const void* const* examples)
    : parts_(std::make_unique<Parts>()) {
  Parts& parts = *parts_;
  DeviceState& host = device_state(Device::cpu());
  const Placement placement = place_results(frozen.draft, Residuals::overwritten);
  parts.forms = PlanForms(frozen.homes);
  parts.arena = MemoryBlock(host, placement.arena_bytes);
  parts.state = MemoryBlock(host, frozen.state.size());
  parts.addresses.resize(frozen.homes.size());
  std::vector<char> is_weight(frozen.homes.size());
  for (std::size_t slot = 0; slot < frozen.homes.size(); ++slot) {
    const SlotHome& home = frozen.homes[slot];
    is_weight[slot] = home.kind == SlotHome::Kind::weight ? 1 : 0;
    if (home.kind == SlotHome::Kind::weight) parts.addresses[slot] = home.buffer->data + home.shift;
    if (home.kind == SlotHome::Kind::state) parts.addresses[slot] = parts.state.data() + home.shift;
    if (home.kind == SlotHome::Kind::input)
      parts.input_slots.push_back({slot, home.position, home.shift, input_bytes[home.position]});
    if (home.kind == SlotHome::Kind::output)
      parts.output_slots.push_back({slot, home.position, 0, output_bytes[home.position]});
  }
  for (const Placement::Temporary& temporary : placement.temporaries)
    parts.addresses[temporary.slot] = parts.arena.data() + temporary.offset;
  std::vector<char> gathers_taps;
  for (std::int32_t index = 0; index < frozen.draft.step_count(); ++index)
    gathers_taps.push_back(frozen.gathers_taps(index) ? 1 : 0);
  std::vector<Step> steps;
  for (Step& step : frozen.draft.steps) steps.push_back(std::move(step));
  parts.plan =
      std::make_unique<DirectPlan>(std::move(steps), gathers_taps, parts.addresses, is_weight, frozen.constants);
  frozen.draft = {};
  parts.frozen = std::move(frozen);

  std::vector<MemoryBlock> blocks;
  std::vector<void*> results;
  for (const std::size_t bytes : output_bytes) results.push_back(blocks.emplace_back(host, bytes).data());
  reset();
  run(examples, results.data(), 1);  // packs the weights, grows the scratch, and touches every page
  reset();
}

FrozenPlan::~FrozenPlan() = default;

void FrozenPlan::reset() noexcept {
  std::copy(parts_->frozen.state.begin(), parts_->frozen.state.end(), parts_->state.data());
}

void FrozenPlan::run(const void* const* inputs, void* const* outputs, std::size_t calls) {
  Parts& parts = *parts_;
  const IeeeFloatMode mode;
  const Team team(parts.scratch);
  const Launch launch{parts.addresses, parts.frozen.constants, team, 0, parts.forms.by_slot()};
  for (std::size_t call = 0; call < calls; ++call) {
    for (const FrozenDraft::FixedOutput& fixed : parts.frozen.fixed_outputs) {
      std::copy_n(fixed.buffer->data, fixed.buffer->bytes,
                  static_cast<std::byte*>(outputs[fixed.position]) + call * fixed.buffer->bytes);
    }
    for (const Parts::CallerSlot& input : parts.input_slots) {
      parts.addresses[input.slot] =
          static_cast<std::byte*>(const_cast<void*>(inputs[input.position])) + call * input.bytes + input.shift;
    }
    for (const Parts::CallerSlot& output : parts.output_slots)
      parts.addresses[output.slot] = static_cast<std::byte*>(outputs[output.position]) + call * output.bytes;
    parts.plan->run(launch);
    parts.end_call();
  }
}

}  // namespace torshq::detail
