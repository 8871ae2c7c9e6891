// Quantizes before a concatenation or a gather instead of after it, so that those move bytes. The quantizing steps then
// stand next to the layers before, whose epilogues take them in.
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
  // The positions of the inputs whose elements it only moves.
  static std::vector<std::size_t> moved_inputs(const Step& step) {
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

void quantize_before_moving(Draft& draft) {
  while (EarlyCoder(draft).run()) {
  }
}

}  // namespace torshq::detail
