#include "plan/placement.hpp"

#include <algorithm>

#include "base/host.hpp"

namespace torshq::detail {
namespace {

// Hands out offsets, by best fit among the holes, in an arena that grows as it must.
class ArenaLayout {
 public:
  std::size_t take(std::size_t bytes) {
    auto best = holes_.end();
    for (auto hole = holes_.begin(); hole != holes_.end(); ++hole) {
      if (hole->bytes >= bytes && (best == holes_.end() || hole->bytes < best->bytes)) best = hole;
    }
    if (best == holes_.end()) {
      std::size_t offset = size_;
      if (!holes_.empty() && holes_.back().offset + holes_.back().bytes == size_) {
        offset = holes_.back().offset;
        holes_.pop_back();
      }
      size_ = offset + bytes;
      return offset;
    }
    const std::size_t offset = best->offset;
    *best = {offset + bytes, best->bytes - bytes};
    if (best->bytes == 0) holes_.erase(best);
    return offset;
  }

  void give_back(std::size_t offset, std::size_t bytes) {
    auto hole = std::find_if(holes_.begin(), holes_.end(), [&](const Hole& other) { return other.offset > offset; });
    if (hole != holes_.end() && hole->offset == offset + bytes) {
      *hole = {offset, hole->bytes + bytes};
    } else {
      hole = holes_.insert(hole, {offset, bytes});
    }
    if (hole != holes_.begin() && std::prev(hole)->offset + std::prev(hole)->bytes == offset) {
      std::prev(hole)->bytes += hole->bytes;
      holes_.erase(hole);
    }
  }

  std::size_t size() const { return size_; }

 private:
  struct Hole {
    std::size_t offset, bytes;
  };
  std::vector<Hole> holes_;  // by offset
  std::size_t size_ = 0;
};

class ResultPlacer {
 public:
  ResultPlacer(const Draft& draft, Residuals residuals)
      : draft_(draft),
        residuals_(residuals),
        last_use_(draft.slots.size()),
        offsets_(draft.slots.size()),
        passed_on_(draft.slots.size()) {
    for (std::size_t time = 0; time < draft.steps.size(); ++time) {
      for_each_use(draft.steps[time], [&](const SlotUse& use) { last_use_[number(use)] = time; });
    }
  }

  Placement run() {
    for (std::size_t time = 0; time < draft_.steps.size(); ++time) {
      const Step& step = draft_.steps[time];
      for (std::size_t position = 0; position < step.outputs.size(); ++position) {
        if (step.outputs[position].present()) place_output(time, position);
      }
      for_each_use(step, [&](const SlotUse& use) {
        const DraftSlot& slot = draft_.slot(use);
        if (slot.role != SlotRole::temporary || !ends_at(use, time)) return;
        passed_on_[number(use)] = true;
        if (slot.bytes > kNeverReused) arena_.give_back(offsets_[number(use)], room_for(slot));
      });
    }
    placement_.arena_bytes = arena_.size();
    return std::move(placement_);
  }

 private:
  // Sharing memory orders two steps that a device could otherwise run side by side, which a few bytes are not worth.
  static constexpr std::size_t kNeverReused = 256;

  static std::size_t number(const SlotUse& use) { return static_cast<std::size_t>(use.slot); }
  static std::size_t room_for(const DraftSlot& slot) { return aligned_size(slot.bytes); }

  template <class Action>
  static void for_each_use(const Step& step, const Action& action) {
    for (const auto* uses : {&step.inputs, &step.outputs}) {
      for (const SlotUse& use : *uses) {
        if (use.present()) action(use);
      }
    }
  }

  bool ends_at(const SlotUse& use, std::size_t time) const {
    return last_use_[number(use)] == time && !passed_on_[number(use)];
  }

  // By the rules that the kernels' descriptors give.
  bool can_overwrite(std::size_t time, std::size_t position, const SlotUse& input) const {
    const Step& step = draft_.steps[time];
    const SlotUse& output = step.outputs[position];
    if (!ends_at(input, time) || draft_.slot(input).bytes != draft_.slot(output).bytes) return false;
    const auto* map = std::get_if<Map>(&step.kernel);
    const bool is_layer = residuals_ == Residuals::overwritten && std::holds_alternative<IntegerLayer>(step.kernel);
    if (map != nullptr ? map->program.stores[position].fold != Fold::none
                       : !is_layer && !std::holds_alternative<Paste>(step.kernel)) {
      return false;
    }
    const std::size_t overwritable = is_layer ? std::size_t{Epilogue::kResidual} : std::size_t{Paste::kBase};
    for (std::size_t place = 0; place < step.inputs.size(); ++place) {
      const SlotUse& read = step.inputs[place];
      if (read.slot != input.slot) continue;
      if (!draft_.reads_flat(read) || dtype_size(read.dtype) != dtype_size(output.dtype)) return false;
      if (map == nullptr && place != overwritable) return false;
    }
    return true;
  }

  void place_output(std::size_t time, std::size_t position) {
    const SlotUse& output = draft_.steps[time].outputs[position];
    const DraftSlot& slot = draft_.slot(output);
    const bool held = slot.role == SlotRole::held;
    const std::vector<SlotUse>& inputs = draft_.steps[time].inputs;
    const auto reused = std::find_if(inputs.begin(), inputs.end(), [&](const SlotUse& input) {
      return input.present() && (held ? input.slot == slot.donor : draft_.slot(input).role == SlotRole::temporary) &&
             can_overwrite(time, position, input);
    });
    if (reused != inputs.end()) passed_on_[number(*reused)] = true;
    if (held) {
      if (reused != inputs.end()) placement_.donations.push_back({number(output), number(*reused), time});
      return;
    }
    offsets_[number(output)] = reused != inputs.end() ? offsets_[number(*reused)] : arena_.take(room_for(slot));
    placement_.temporaries.push_back({number(output), offsets_[number(output)]});
  }

  const Draft& draft_;
  Residuals residuals_;
  std::vector<std::size_t> last_use_, offsets_;
  std::vector<bool> passed_on_;  // its memory is no longer its own
  ArenaLayout arena_;
  Placement placement_;
};

}  // namespace

Placement place_results(const Draft& draft, Residuals residuals) { return ResultPlacer(draft, residuals).run(); }

}  // namespace torshq::detail
