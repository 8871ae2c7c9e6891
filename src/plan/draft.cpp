#include "plan/draft.hpp"

#include <algorithm>
#include <cstring>

#include "plan/frozen_draft.hpp"

namespace torshq::detail {
namespace {

bool is_optional_output(const Kernel& kernel, std::size_t position) {
  const bool first_is_required = std::holds_alternative<Pooling>(kernel) || std::holds_alternative<Normalize>(kernel);
  return position > 0 || !first_is_required;
}

void remove_unread_results(Draft& draft) {
  const auto is_needed = [&](const SlotUse& output) {
    return output.present() && (draft.slot(output).role == SlotRole::held || !draft.slot(output).readers.empty());
  };
  for (std::int32_t index = draft.step_count() - 1; index >= 0; --index) {
    if (draft.step(index).removed) continue;
    DraftStep step = draft.take(index);
    if (std::none_of(step.outputs.begin(), step.outputs.end(), is_needed)) continue;
    if (std::holds_alternative<Map>(step.kernel)) {
      prune_map(step, is_needed);
    } else {
      for (std::size_t position = 0; position < step.outputs.size(); ++position) {
        if (is_optional_output(step.kernel, position) && !is_needed(step.outputs[position])) {
          step.outputs[position] = {};
        }
      }
    }
    draft.put(index, std::move(step));
  }
}

void close_gaps(Draft& draft) {
  std::int32_t next = 0;
  for (std::int32_t index = 0; index < draft.step_count(); ++index) {
    if (!draft.step(index).removed) draft.put(next++, draft.take(index));
  }
  draft.steps.resize(static_cast<std::size_t>(next));
}

}  // namespace

std::optional<LoneInstruction> lone_instruction(const Step& step) {
  const auto* map = std::get_if<Map>(&step.kernel);
  if (map == nullptr || map->program.stores.size() != 1) return std::nullopt;
  const auto& code = map->program.code;
  const Store& store = map->program.stores[0];
  const auto is_f32_load = [](const Instruction& at) { return at.opcode == Opcode::load && at.type == DType::f32; };
  if (store.fold != Fold::none || store.source + 1U != code.size()) return std::nullopt;
  if (!std::all_of(code.begin(), code.end() - 1, is_f32_load)) return std::nullopt;
  LoneInstruction lone{code.back(), {}};
  if (is_f32_load(code.back())) lone.operands[0] = step.inputs[code.back().slot];
  for (int place = 0; place < operand_count(code.back().opcode); ++place) {
    lone.operands[place] = step.inputs[code[code.back().operands[place]].slot];
  }
  return lone;
}

std::optional<LoneInstruction> lone_quantize(const Step& step) {
  const std::optional<LoneInstruction> lone = lone_instruction(step);
  if (!lone || lone->instruction.opcode != Opcode::quantize || lone->instruction.type != DType::u8) return std::nullopt;
  const auto is_of_grid = [&](const SlotUse& use) { return use.slot != lone->operands[0].slot && is_one_number(use); };
  return is_of_grid(lone->operands[1]) && is_of_grid(lone->operands[2]) ? lone : std::nullopt;
}

void DraftStep::add_op(const char* op) {
  if (std::none_of(ops.begin(), ops.end(), [&](const char* known) { return std::strcmp(known, op) == 0; })) {
    ops.push_back(op);
  }
}

std::string DraftStep::describe_ops() const {
  std::string description;
  for (const char* op : ops) description += (description.empty() ? "" : "+") + std::string(op);
  return description;
}

const Shape& DraftStep::result_shape() const {
  return std::find_if(outputs.begin(), outputs.end(), [](const SlotUse& use) { return use.present(); })->layout.shape;
}

void Draft::put(std::int32_t index, DraftStep added) {
  for (const SlotUse& input : added.inputs) {
    if (!input.present() || slot(input).role == SlotRole::input) continue;
    std::vector<std::int32_t>& readers = slot(input).readers;
    if (readers.empty() || readers.back() != index) readers.push_back(index);
  }
  for (const SlotUse& output : added.outputs) {
    if (output.present()) slot(output).producer = index;
  }
  added.removed = false;
  step(index) = std::move(added);
}

DraftStep Draft::take(std::int32_t index) {
  DraftStep taken = std::move(step(index));
  step(index).removed = true;
  for (const SlotUse& input : taken.inputs) {
    if (!input.present()) continue;
    std::vector<std::int32_t>& readers = slot(input).readers;
    readers.erase(std::remove(readers.begin(), readers.end(), index), readers.end());
  }
  for (const SlotUse& output : taken.outputs) {
    if (output.present()) slot(output).producer = kNoStep;
  }
  return taken;
}

void Draft::insert(std::multimap<std::int32_t, DraftStep> added) {
  std::vector<DraftStep> old = std::exchange(steps, {});
  for (DraftSlot& each : slots) each.readers.clear();
  const auto append = [&](DraftStep& next) {
    steps.emplace_back();
    put(step_count() - 1, std::move(next));
  };
  auto next = added.begin();
  for (std::size_t index = 0; index < old.size(); ++index) {
    for (; next != added.end() && static_cast<std::size_t>(next->first) == index; ++next) append(next->second);
    if (!old[index].removed) append(old[index]);
  }
}

std::int32_t Draft::add_temporary(std::size_t bytes) {
  slots.push_back({SlotRole::temporary, bytes, SlotUse::kAbsent, kNoStep, {}});
  return static_cast<std::int32_t>(slots.size() - 1);
}

bool Draft::reads_flat(const SlotUse& use) const {
  return use.layout.offset == 0 && use.layout.is_dense() &&
         static_cast<std::size_t>(use.layout.numel()) * dtype_size(use.dtype) == slot(use).bytes;
}

bool Draft::has_sole_reader(const SlotUse& use) const {
  return slot(use).role == SlotRole::temporary && slot(use).readers.size() == 1;
}

bool Draft::can_sink(std::int32_t index, std::int32_t time) const {
  for (const SlotUse& output : step(index).outputs) {
    if (!output.present()) continue;
    for (const std::int32_t reader : slot(output).readers) {
      if (reader < time) return false;
    }
  }
  return true;
}

void optimize(Draft& draft, const Backend& backend) {
  remove_unread_results(draft);
  share_equal_codes(draft);
  quantize_before_moving(draft);
  fuse_epilogues(draft, backend);
  fuse_attention_views(draft, backend);
  if (backend.byte_values() && !traces_for_c()) {
    widen_bytes_late(draft);
    remove_unread_results(draft);
  }
  narrow_operands(draft, backend);
  fuse_maps(draft);
  remove_unread_results(draft);
  close_gaps(draft);
}

}  // namespace torshq::detail
