// Joins pointwise and reducing steps that run over the same positions.
#include <algorithm>
#include <optional>

#include "base/half.hpp"
#include "plan/draft.hpp"

namespace torshq::detail {
namespace {

// A step moves up, or joins one that it does not depend on, only this far. Further would stretch the lives of
// temporaries, and pull a checkpoint's recomputation back into the forward pass.
constexpr std::int32_t kFusionReach = 24;
// Unrelated steps this small cost more to launch than to run.
constexpr std::int64_t kTinyMapCount = 1024;

const Map* map_of_step(const DraftStep& step) { return step.removed ? nullptr : std::get_if<Map>(&step.kernel); }

bool has_folds(const Map& map) {
  const auto& stores = map.program.stores;
  return std::any_of(stores.begin(), stores.end(), [](const Store& store) { return store.fold != Fold::none; });
}

bool share_positions(const Map& a, const Map& b) {
  if (a.count() != b.count() || a.count() == 0) return false;
  return !has_folds(a) || !has_folds(b) || (a.outer == b.outer && a.reduced == b.reduced && a.exact == b.exact);
}

bool is_same_read(const SlotUse& a, const SlotUse& b) { return a.slot == b.slot && a.layout == b.layout; }

template <class Items, class Test>
std::size_t place_where(const Items& items, const Test& test) {
  return static_cast<std::size_t>(std::find_if(items.begin(), items.end(), test) - items.begin());
}

class MapFuser {
 public:
  explicit MapFuser(Draft& draft) : draft_(draft) {}

  // Chains first, so that a sibling never takes the room that a chain needs.
  void run() {
    for (const bool siblings : {false, true}) {
      for (std::int32_t index = 0; index < draft_.step_count(); ++index) {
        for (std::int32_t at = index; at != kNoStep && map_of_step(draft_.step(at)) != nullptr;) {
          const std::int32_t joined_at = join_a_producer(at);
          at = joined_at == kNoStep && siblings ? join_a_sibling(at) : joined_at;
        }
      }
    }
  }

 private:
  // Each of these gives the place of the joined step, or kNoStep.
  std::int32_t join_a_producer(std::int32_t index) {
    for (std::size_t place = 0; place < draft_.step(index).inputs.size(); ++place) {
      const std::int32_t producer = draft_.slot(draft_.step(index).inputs[place]).producer;
      const std::int32_t joined_at = producer == kNoStep ? kNoStep : join(producer, index);
      if (joined_at != kNoStep) return joined_at;
    }
    return kNoStep;
  }

  std::int32_t join_a_sibling(std::int32_t index) {
    const bool tiny = map_of_step(draft_.step(index))->count() <= kTinyMapCount;
    for (std::int32_t other = index - 1; other >= std::max(0, index - kFusionReach); --other) {
      if (map_of_step(draft_.step(other)) == nullptr || !(tiny || share_an_input(other, index))) continue;
      const std::int32_t joined_at = join(other, index);
      if (joined_at != kNoStep) return joined_at;
    }
    return kNoStep;
  }

  bool share_an_input(std::int32_t a, std::int32_t b) const {
    for (const SlotUse& first : draft_.step(a).inputs) {
      for (const SlotUse& second : draft_.step(b).inputs) {
        if (is_same_read(first, second) && first.layout.is_dense()) return true;
      }
    }
    return false;
  }

  bool can_hoist(std::int32_t index, std::int32_t time) const {
    const std::vector<SlotUse>& inputs = draft_.step(index).inputs;
    return index - time <= kFusionReach && std::all_of(inputs.begin(), inputs.end(), [&](const SlotUse& input) {
             // What was rounded to 16 bits to wait for it is not to wait in 32.
             const bool widens = is_floating(input.dtype) && input.dtype != DType::f32 &&
                                 draft_.step(index).outputs[0].dtype == DType::f32;
             return draft_.slot(input).producer <= time && !widens;
           });
  }

  std::int32_t join(std::int32_t first, std::int32_t second) {
    const Map* earlier = map_of_step(draft_.step(first));
    if (earlier == nullptr || !share_positions(*earlier, *map_of_step(draft_.step(second)))) return kNoStep;
    const std::int32_t place = draft_.can_sink(first, second) ? second : can_hoist(second, first) ? first : kNoStep;
    if (place == kNoStep) return kNoStep;
    std::optional<DraftStep> fused = concatenate(first, second);
    if (!fused) return kNoStep;
    prune_map(*fused, [&](const SlotUse& output) {
      const DraftSlot& slot = draft_.slot(output);
      return slot.role == SlotRole::held ||
             std::any_of(slot.readers.begin(), slot.readers.end(), [&](std::int32_t at) { return at != second; });
    });
    if (map_of_step(*fused)->program.code.size() > Program::kMaxInstructions ||
        fused->inputs.size() + fused->outputs.size() > Program::kMaxOperands) {
      return kNoStep;
    }
    draft_.take(first);
    draft_.take(second);
    draft_.put(place, std::move(*fused));
    return place;
  }

  // Nothing if the second reads a result of the first at another position.
  std::optional<DraftStep> concatenate(std::int32_t first, std::int32_t second) const {
    const DraftStep& later = draft_.step(second);
    const Map& later_map = *map_of_step(later);
    DraftStep fused = draft_.step(first);
    Map& map = *std::get_if<Map>(&fused.kernel);
    Program& program = map.program;

    SmallVector<Register, Program::kMaxInstructions> renamed;
    for (Instruction instruction : later_map.program.code) {
      if (instruction.opcode == Opcode::load) {
        const SlotUse& use = later.inputs[instruction.slot];
        if (draft_.slot(use).producer == first) {
          const Store& store =
              program.stores[place_where(fused.outputs, [&](const SlotUse& out) { return out.slot == use.slot; })];
          if (store.fold != Fold::none || !draft_.reads_flat(use)) return std::nullopt;
          renamed.push_back(store.source);
          continue;
        }
        const std::size_t input = place_where(fused.inputs, [&](const SlotUse& in) { return is_same_read(in, use); });
        if (input == fused.inputs.size()) fused.inputs.push_back(use);
        instruction.slot = static_cast<std::uint32_t>(input);
      }
      for (int place = 0; place < operand_count(instruction.opcode); ++place) {
        instruction.operands[place] = renamed[instruction.operands[place]];
      }
      renamed.push_back(append_once(program, instruction));
    }
    for (const Store& store : later_map.program.stores) program.stores.push_back({renamed[store.source], store.fold});
    fused.outputs.insert(fused.outputs.end(), later.outputs.begin(), later.outputs.end());
    for (const char* op : later.ops) fused.add_op(op);
    if (has_folds(later_map)) {
      map.outer = later_map.outer;
      map.reduced = later_map.reduced;
      map.inner = later_map.inner;
      map.exact = later_map.exact;
    }
    return fused;
  }

  static Register append_once(Program& program, const Instruction& added) {
    const std::size_t place = place_where(program.code, [&](const Instruction& known) {
      return known.opcode == added.opcode && known.slot == added.slot && known.type == added.type &&
             std::equal(known.operands, known.operands + operand_count(added.opcode), added.operands) &&
             bit_cast<std::uint32_t>(known.lo) == bit_cast<std::uint32_t>(added.lo) &&
             bit_cast<std::uint32_t>(known.hi) == bit_cast<std::uint32_t>(added.hi);
    });
    if (place == program.code.size()) program.code.push_back(added);
    return static_cast<Register>(place);
  }

  Draft& draft_;
};

}  // namespace

void prune_map(Step& step, FunctionRef<bool(const SlotUse& output)> is_needed) {
  Map& map = *std::get_if<Map>(&step.kernel);
  const Program before = std::exchange(map.program, {});
  const std::vector<SlotUse> inputs = std::exchange(step.inputs, {});
  const std::vector<SlotUse> outputs = std::exchange(step.outputs, {});

  std::vector<char> live(before.code.size());
  for (std::size_t place = 0; place < outputs.size(); ++place) {
    if (!is_needed(outputs[place])) continue;
    live[before.stores[place].source] = 1;
    step.outputs.push_back(outputs[place]);
    map.program.stores.push_back(before.stores[place]);
  }
  for (std::size_t index = live.size(); index-- > 0;) {
    const Instruction& instruction = before.code[index];
    for (int place = 0; live[index] != 0 && place < operand_count(instruction.opcode); ++place) {
      live[instruction.operands[place]] = 1;
    }
  }

  std::vector<Register> renamed(live.size());
  for (std::size_t index = 0; index < live.size(); ++index) {
    if (live[index] == 0) continue;
    Instruction instruction = before.code[index];
    for (int place = 0; place < operand_count(instruction.opcode); ++place) {
      instruction.operands[place] = renamed[instruction.operands[place]];
    }
    if (instruction.opcode == Opcode::load) {
      step.inputs.push_back(inputs[instruction.slot]);
      instruction.slot = static_cast<std::uint32_t>(step.inputs.size() - 1);
    }
    renamed[index] = static_cast<Register>(map.program.code.size());
    map.program.code.push_back(instruction);
  }
  for (Store& store : map.program.stores) store.source = renamed[store.source];
}

void fuse_maps(Draft& draft) { MapFuser(draft).run(); }

}  // namespace torshq::detail
