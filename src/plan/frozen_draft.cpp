#include "plan/frozen_draft.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>

#include "base/error.hpp"
#include "plan/binding.hpp"

namespace torshq::detail {
namespace {

// Computes all that does not depend on the inputs, and returns the rest.
QueuedTasks fold_constant_nodes(const char* who, const std::vector<Value>& outputs, PackedUse packed,
                                std::size_t most_bytes) {
  std::vector<Buffer*> results;
  std::vector<Buffer*> constants;
  for (const Value& output : outputs) {
    require_usable(who, *output.buffer);
    (output.buffer->symbolic ? results : constants).push_back(output.buffer.get());
  }
  std::set<const QueuedTask*> kept;
  const auto waits = [&](const Value& in) {
    return in.present() && (in.buffer->symbolic || kept.count(in.buffer->producer.get()) != 0);
  };
  for (const auto& node : nodes_behind(results)) {
    const auto& inputs = node->task.inputs;
    const bool widens =
        packed == PackedUse::widened_each_call && std::holds_alternative<UnpackWeights>(node->task.kernel);
    const bool is_large = std::any_of(node->task.outputs.begin(), node->task.outputs.end(), [&](const Value& out) {
      return static_cast<std::size_t>(out.numel()) * dtype_size(out.dtype) > most_bytes;
    });
    if (!widens && !is_large && std::none_of(inputs.begin(), inputs.end(), waits)) continue;
    kept.insert(node.get());
    for (const Value& input : inputs) {
      if (input.present() && !waits(input)) constants.push_back(input.buffer.get());
    }
  }
  compute(constants);
  return nodes_behind(results);
}

// Layers that read one value have measured the same range, each for itself. With one grid they can share its codes.
void unite_equal_grids(FrozenDraft& frozen) {
  std::map<std::uint32_t, SlotUse> first;  // by the number's bits
  for (DraftStep& step : frozen.draft.steps) {
    if (!lone_quantize(step)) continue;
    for (SlotUse& input : step.inputs) {
      if (!is_one_number(input) || frozen.known(input) == nullptr) continue;
      std::uint32_t bits = 0;
      std::memcpy(&bits, frozen.known(input), sizeof bits);
      const SlotUse& same = first.emplace(bits, input).first->second;
      input.slot = same.slot;
      input.layout.offset = same.layout.offset;
    }
  }
}

}  // namespace

std::size_t position_of_buffer(const std::vector<Value>& values, const Buffer* buffer) {
  const auto holds = [&](const Value& value) { return value.buffer.get() == buffer; };
  return static_cast<std::size_t>(std::find_if(values.begin(), values.end(), holds) - values.begin());
}

Value symbolic_value(const Shape& shape, DType dtype) {
  Value value = wrapped(nullptr, shape, dtype, nullptr);
  value.buffer->symbolic = true;
  return value;
}

bool& traces_for_c() {
  static thread_local bool traces = false;
  return traces;
}

const std::byte* FrozenDraft::known(const SlotUse& use) const {
  if (!use.present() || home(use).kind != SlotHome::Kind::weight) return nullptr;
  return home(use).buffer->data + home(use).shift + static_cast<std::size_t>(use.layout.offset) * dtype_size(use.dtype);
}

bool FrozenDraft::gathers_taps(std::int32_t index) const {
  if (index + 1 >= draft.step_count() || !std::holds_alternative<Gather>(draft.step(index).kernel)) return false;
  const Step &gather = draft.step(index), &next = draft.step(index + 1);
  const auto* conv = std::get_if<Conv>(&next.kernel);
  if (conv == nullptr || conv->pass != Conv::Pass::forward) return false;
  const SlotUse &source = gather.inputs[Gather::kSource], &rows = gather.inputs[Gather::kIndices];
  const SlotUse &taps = gather.outputs[0], &x = next.inputs[Conv::kFirst];
  const auto is_taps = [&](const SlotUse& use) { return use.slot == taps.slot; };
  for (int axis = 0; axis < 2; ++axis) {
    if (conv->window.padding[axis] != 0 || conv->window.dilation[axis] != 1 ||
        conv->window.size[axis] != x.layout.shape[axis + 1]) {
      return false;
    }
  }
  const auto is_state = [&](const SlotUse& use) { return use.present() && home(use).kind == SlotHome::Kind::state; };
  // The convolution's result must not take the memory that the rows are read from.
  return is_state(source) && is_state(rows) && std::none_of(next.outputs.begin(), next.outputs.end(), is_state) &&
         source.dtype == DType::f32 && source.layout.is_dense() && rows.dtype == DType::i32 &&
         rows.layout.strides[1] == 1 && rows.layout.strides[2] == 0 && is_taps(x) && draft.has_sole_reader(x) &&
         draft.reads_flat(x) && std::count_if(next.inputs.begin(), next.inputs.end(), is_taps) == 1 &&
         taps.layout.shape[0] == 1 && x.layout.shape[0] == 1 && x.layout.shape[3] == taps.layout.shape[2];
}

FrozenDraft freeze_draft(const char* who, const std::vector<Value>& inputs, const std::vector<Value>& outputs,
                         PackedUse packed, std::size_t most_folded_bytes) {
  using Kind = SlotHome::Kind;
  FrozenDraft frozen;
  const QueuedTasks nodes = fold_constant_nodes(who, outputs, packed, most_folded_bytes);
  for (std::size_t position = 0; position < outputs.size(); ++position) {
    const std::shared_ptr<Buffer>& buffer = outputs[position].buffer;
    if (!buffer->device.is_host()) fail(who, ": output ", position, " is on ", buffer->device.device, ", not the CPU");
    if (!buffer->symbolic) frozen.fixed_outputs.push_back({position, buffer});
  }
  if (nodes.empty()) return frozen;

  Binding binding(nodes);
  for (BoundSlot& slot : binding.slots) {
    slot.donor = SlotUse::kAbsent;
    if (slot.role != SlotRole::input) {
      const std::size_t position = position_of_buffer(outputs, slot.buffer);
      slot.role = position < outputs.size() ? SlotRole::held : SlotRole::temporary;
      frozen.homes.push_back({slot.role == SlotRole::held ? Kind::output : Kind::temporary, position});
    } else if (slot.buffer->symbolic) {
      const std::size_t position = position_of_buffer(inputs, slot.buffer);
      if (position == inputs.size()) fail(who, ": the model kept a tensor from another Runner's inputs");
      frozen.homes.push_back({Kind::input, position, slot.shift});
    } else {
      if (slot.buffer->pool != nullptr) fail(who, ": the model uses a tensor that lives in a pool");
      frozen.homes.push_back({Kind::weight, 0, slot.shift, *slot.input});
    }
  }
  frozen.constants = binding.constants;
  frozen.draft = binding.draft();
  unite_equal_grids(frozen);
  return frozen;
}

}  // namespace torshq::detail
