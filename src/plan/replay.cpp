#include "plan/replay.hpp"

#include <iterator>

#include "plan/profile.hpp"
#include "plan/queue.hpp"

namespace torshq::detail {
namespace {

// Larger work on constants alone is done in each call, or every shape would hold a copy of its results.
constexpr std::size_t kMostFoldedBytes = std::size_t{64} << 10U;

// A dense input is addressed from its first element, so that any batch of a larger tensor has the same plan.
std::int64_t skipped_elements(const Value& input) { return input.layout.is_dense() ? input.layout.offset : 0; }

// Not for an input that is read through several slots, as the end of its use is then unknown.
void offer_input_to_output(FrozenDraft& frozen, std::size_t input, std::size_t output) {
  std::vector<std::size_t> readings, results;
  for (std::size_t slot = 0; slot < frozen.homes.size(); ++slot) {
    const SlotHome& home = frozen.homes[slot];
    if (home.kind == SlotHome::Kind::input && home.position == input) readings.push_back(slot);
    if (home.kind == SlotHome::Kind::output && home.position == output) results.push_back(slot);
  }
  if (readings.size() == 1 && results.size() == 1 && frozen.homes[readings[0]].shift == 0)
    frozen.draft.slots[results[0]].donor = static_cast<std::int32_t>(readings[0]);
}

}  // namespace

Value Replay::stand_in(const Value& input) {
  if (input.layout.is_dense()) return symbolic_value(input.shape(), input.dtype);
  const auto elements = static_cast<std::int64_t>(input.buffer->bytes / dtype_size(input.dtype));
  return symbolic_value({elements}, input.dtype).viewed(input.layout);
}

void Replay::append_input_key(const Value& input, std::vector<std::int64_t>& key) {
  key.push_back(static_cast<int>(input.dtype));
  key.push_back(input.layout.is_dense() ? -1 : static_cast<std::int64_t>(input.buffer->bytes));
  append_key(input.layout.is_dense() ? Layout::dense(input.shape()) : input.layout, key);
}

Replay::Replay(const std::vector<Value>& inputs, const std::vector<Value>& outputs, std::size_t carried)
    : frozen_(freeze_draft("a loaded model", inputs, outputs, PackedUse::widened_once, kMostFoldedBytes)),
      ops_(frozen_.draft.step_count()) {
  for (std::size_t back = 1; back <= carried; ++back) {
    if (position_of_buffer(outputs, inputs[inputs.size() - back].buffer.get()) == outputs.size())
      offer_input_to_output(frozen_, inputs.size() - back, outputs.size() - back);
  }
  optimize(frozen_.draft, device_state(Device::cpu()).backend);
  placement_ = place_results(frozen_.draft, Residuals::overwritten);
  frozen_.homes.resize(frozen_.draft.slots.size());
  std::vector<DraftStep>& steps = frozen_.draft.steps;  // it has room for all that there were before fusion
  frozen_.draft = {{std::make_move_iterator(steps.begin()), std::make_move_iterator(steps.end())}, {}};
  forms_ = PlanForms(frozen_.homes);
  for (const SlotHome& home : frozen_.homes) {
    bytes_ += sizeof home + (home.buffer != nullptr && home.buffer->bytes <= kMostFoldedBytes ? home.buffer->bytes : 0);
  }
  for (const DraftStep& step : frozen_.draft.steps) bytes_ += bytes_held_by(step);

  for (const Value& output : outputs) {
    const std::size_t input = position_of_buffer(inputs, output.buffer.get());
    Output& kept = outputs_.emplace_back(Output{output, SlotHome::Kind::weight, 0, output.buffer->bytes});
    if (!output.buffer->symbolic) continue;
    kept.value.buffer = nullptr;
    kept.kind = input < inputs.size() ? SlotHome::Kind::input : SlotHome::Kind::output;
    kept.position = input < inputs.size() ? input : position_of_buffer(outputs, output.buffer.get());
  }
  for (const Placement::Donation& donation : placement_.donations) {
    Output& output = outputs_[frozen_.homes[donation.result].position];
    output.kind = SlotHome::Kind::input;
    output.position = frozen_.homes[donation.donor].position;
  }
}

std::vector<Value> Replay::run(const std::vector<Value>& inputs) const {
  DeviceState& host = device_state(Device::cpu());
  std::vector<Value> results;
  for (const Output& output : outputs_) {
    Value& result = results.emplace_back(output.value);
    if (output.kind == SlotHome::Kind::input) {
      result.buffer = inputs[output.position].buffer;
      result.layout.offset += skipped_elements(inputs[output.position]);
    } else if (output.kind == SlotHome::Kind::output && output.position + 1 < results.size()) {
      result.buffer = results[output.position].buffer;
    } else if (output.kind == SlotHome::Kind::output) {
      result.buffer = std::make_shared<Buffer>(host, output.bytes);
      result.buffer->allocate();
      result.buffer->state = Buffer::State::computed;
    }
  }

  MemoryBlock arena;
  if (!placement_.temporaries.empty()) arena = MemoryBlock(host, placement_.arena_bytes, MemoryBlock::Use::arena);
  std::vector<void*> addresses;
  addresses.reserve(frozen_.homes.size());
  for (const SlotHome& home : frozen_.homes) {
    std::byte* data = home.buffer != nullptr ? home.buffer->data : nullptr;
    if (home.kind == SlotHome::Kind::output) data = results[home.position].buffer->data;
    if (home.kind == SlotHome::Kind::input) {
      const Value& input = inputs[home.position];
      data = input.buffer->data + static_cast<std::size_t>(skipped_elements(input)) * dtype_size(input.dtype);
    }
    addresses.push_back(data + home.shift);
  }
  for (const Placement::Temporary& temporary : placement_.temporaries)
    addresses[temporary.slot] = arena.data() + temporary.offset;

  GraphThread& thread = graph_thread();
  const Team team;
  const Launch launch{addresses, frozen_.constants, team, 0, forms_.by_slot()};
  for (const DraftStep& step : frozen_.draft.steps)
    thread.profile != nullptr ? profile_step(host.backend, step, launch) : execute_step(host.backend, step, launch);
  thread.count_launch(LaunchSite::deferred_graph, ops_, frozen_.draft.step_count());
  return results;
}

}  // namespace torshq::detail
