// Quantizes before a concatenation or a gather instead of after it, so that those move bytes. The quantizing steps then
// stand next to the layers before, whose epilogues take them in. And quantizes once where two steps do it alike.
#include <algorithm>
#include <map>
#include <numeric>

#include "plan/draft.hpp"

namespace torshq::detail {
namespace {

class EarlyCoder {
 public:
  explicit EarlyCoder(Draft& draft) : draft_(draft) {}

  // One move for each quantizing step. False if there was none to make.
  bool run() {
    for (std::int32_t index = 0; index < draft_.step_count(); ++index) {
      if (!draft_.step(index).removed) move_up(index);
    }
    if (added_.empty()) return false;
    draft_.insert(std::move(added_));
    return true;
  }

 private:
  // The values of codes, perhaps after activations. They hold no NaN, and cost one lookup each to quantize.
  bool comes_from_bytes(const SlotUse& use) const {
    if (draft_.slot(use).producer == kNoStep) return false;
    const DraftStep& step = draft_.step(draft_.slot(use).producer);
    const std::optional<LoneInstruction> lone = lone_instruction(step);
    if (!lone) return dequantizing(step).has_value();
    const Opcode opcode = lone->instruction.opcode;
    return (opcode == Opcode::clip || (opcode >= Opcode::gelu && opcode <= Opcode::hardswish)) &&
           comes_from_bytes(lone->operands[0]);
  }

  // The positions of the inputs whose elements it only moves.
  std::vector<std::size_t> moved_inputs(const Step& step) const {
    if (const auto* pooling = std::get_if<Pooling>(&step.kernel)) {
      const bool picks =
          pooling->kind == Pooling::Kind::max && !step.outputs[1].present() && comes_from_bytes(step.inputs[0]);
      return picks ? std::vector<std::size_t>{0} : std::vector<std::size_t>{};
    }
    if (std::holds_alternative<Gather>(step.kernel)) {
      const bool grows = step.inputs[Gather::kSource].layout.numel() <= step.outputs[0].layout.numel();
      return grows ? std::vector<std::size_t>{Gather::kSource} : std::vector<std::size_t>{};
    }
    std::vector<std::size_t> pieces;
    if (!std::holds_alternative<Paste>(step.kernel) || step.inputs[Paste::kBase].present()) return pieces;
    for (std::size_t place = Paste::kPieces; place < step.inputs.size(); ++place) pieces.push_back(place);
    return pieces;
  }

  void move_up(std::int32_t index) {
    const std::optional<LoneInstruction> quantize = lone_quantize(draft_.step(index));
    if (!quantize) return;
    const auto& [values, scale, zero] = quantize->operands;
    const std::int32_t place = draft_.slot(values).producer;
    if (!draft_.has_sole_reader(values) || !draft_.reads_flat(values) || place == kNoStep) return;
    const std::vector<std::size_t> moved = moved_inputs(draft_.step(place));
    if (moved.empty() || std::max(draft_.slot(scale).producer, draft_.slot(zero).producer) >= place) return;

    const DraftStep late = draft_.take(index);
    DraftStep mover = draft_.take(place);
    for (const std::size_t position : moved) {
      SlotUse& piece = mover.inputs[position];
      const std::int64_t count = piece.layout.numel();
      const Layout everywhere = {{count}, {0}, 0};
      DraftStep early;
      Instruction instruction = quantize->instruction;
      std::iota(instruction.operands, instruction.operands + 3, Register{0});
      const auto load = [](std::uint32_t slot) { return Instruction{Opcode::load, {}, DType::f32, slot}; };
      early.kernel = Map{count, 1, 1, {{load(0), load(1), load(2), instruction}, {{3}}}};
      early.inputs = {{piece.slot, DType::f32, piece.layout.coalesced()}, scale, zero};
      for (SlotUse* number : {&early.inputs[1], &early.inputs[2]})
        number->layout = {everywhere.shape, everywhere.strides, number->layout.offset};
      piece = {draft_.add_temporary(static_cast<std::size_t>(count)), DType::u8, Layout::dense(piece.layout.shape)};
      early.outputs = {piece};
      early.ops = late.ops;
      added_.emplace(place, std::move(early));
    }
    mover.outputs[0].slot = late.outputs[0].slot;
    mover.outputs[0].dtype = DType::u8;
    draft_.put(place, std::move(mover));
  }

  Draft& draft_;
  std::multimap<std::int32_t, DraftStep> added_;
};

}  // namespace

void share_equal_codes(Draft& draft) {
  const auto is_same = [](const SlotUse& a, const SlotUse& b) { return a.slot == b.slot && a.layout == b.layout; };
  std::multimap<std::int32_t, std::int32_t> earlier;  // the quantizing steps, by the slot that they read
  for (std::int32_t index = 0; index < draft.step_count(); ++index) {
    const std::optional<LoneInstruction> own =
        draft.step(index).removed ? std::nullopt : lone_quantize(draft.step(index));
    if (!own) continue;
    const SlotUse codes = draft.step(index).outputs[0];
    const auto [first, last] = earlier.equal_range(own->operands[0].slot);
    const auto twin = std::find_if(first, last, [&](const auto& entry) {
      const std::optional<LoneInstruction> other = lone_quantize(draft.step(entry.second));
      return other && other->instruction.lo == own->instruction.lo && other->instruction.hi == own->instruction.hi &&
             std::equal(own->operands, own->operands + 3, other->operands, is_same);
    });
    if (twin == last || draft.slot(codes).role != SlotRole::temporary) {
      earlier.emplace(own->operands[0].slot, index);
      continue;
    }
    draft.take(index);
    for (const std::int32_t reader : std::vector<std::int32_t>(draft.slot(codes).readers)) {
      DraftStep step = draft.take(reader);
      for (SlotUse& input : step.inputs) {
        if (input.slot == codes.slot) input.slot = draft.step(twin->second).outputs[0].slot;
      }
      draft.put(reader, std::move(step));
    }
  }
}

void quantize_before_moving(Draft& draft) {
  while (EarlyCoder(draft).run()) {
  }
}

}  // namespace torshq::detail
