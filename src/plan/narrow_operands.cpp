// Mixed precision. What a product would round to 16 bits is rounded once, where it is made, and waits for the backward
// pass in that form.
#include <algorithm>
#include <limits>
#include <map>

#include "plan/draft.hpp"

namespace torshq::detail {
namespace {

// The uses that round one slot to one type.
struct RoundingUses {
  std::vector<std::pair<std::int32_t, std::size_t>> places;                // steps in order, and their inputs
  std::int64_t first = std::numeric_limits<std::int64_t>::max(), end = 0;  // the elements that they span
  std::int64_t elements = 0;                                               // that they read, each use counted

  void add(std::int32_t step, std::size_t input, const Layout& layout) {
    constexpr std::int64_t kVector = 8;  // a copy that starts at a multiple of this keeps each use's alignment
    places.emplace_back(step, input);
    std::int64_t last = layout.offset;
    for (int axis = 0; axis < layout.rank(); ++axis) last += (layout.shape[axis] - 1) * layout.strides[axis];
    first = std::min(first, layout.offset / kVector * kVector);
    end = std::max(end, last + 1);
    elements += layout.numel();
  }
};

class OperandNarrower {
 public:
  explicit OperandNarrower(Draft& draft) : draft_(draft) {}

  void run(const Backend& backend) {
    std::map<std::pair<std::int32_t, DType>, RoundingUses> by_slot;
    for (std::int32_t index = 0; index < draft_.step_count(); ++index) {
      const DraftStep& step = draft_.step(index);
      for (std::size_t input = 0; !step.removed && input < step.inputs.size(); ++input) {
        const SlotUse& use = step.inputs[input];
        const DType type = use.present() && use.dtype == DType::f32 ? backend.rounded_type(step, input) : DType::f32;
        if (type != DType::f32) by_slot[{use.slot, type}].add(index, input, use.layout);
      }
    }
    for (const auto& [key, uses] : by_slot) {
      const SlotUse source{key.first, DType::f32, {}};
      const bool has_one_type = by_slot.count({key.first, key.second == DType::f16 ? DType::bf16 : DType::f16}) == 0;
      if (!has_one_type || !narrow_in_place(source, key.second, uses)) add_copy(source, key.second, uses);
    }
    if (!by_slot.empty()) draft_.insert(std::move(copies_));
  }

 private:
  SlotUse& use_at(std::pair<std::int32_t, std::size_t> place) { return draft_.step(place.first).inputs[place.second]; }

  bool narrow_in_place(const SlotUse& source, DType type, const RoundingUses& uses) {
    DraftSlot& slot = draft_.slot(source);
    if (slot.role != SlotRole::temporary) return false;
    const auto is_source = [&](const SlotUse& use) { return use.slot == source.slot; };
    std::ptrdiff_t reads = 0;
    for (const std::int32_t reader : slot.readers)
      reads += std::count_if(draft_.step(reader).inputs.begin(), draft_.step(reader).inputs.end(), is_source);
    Step& producer = draft_.step(slot.producer);
    const Kernel& kernel = producer.kernel;
    const bool writes_either = std::holds_alternative<RoundedAttention>(kernel) ||
                               (is_source(producer.outputs[0]) && (std::holds_alternative<Matmul>(kernel) ||
                                                                   std::holds_alternative<IntegerLayer>(kernel) ||
                                                                   std::holds_alternative<Normalize>(kernel)));
    if (!writes_either || static_cast<std::size_t>(reads) != uses.places.size()) return false;
    std::find_if(producer.outputs.begin(), producer.outputs.end(), is_source)->dtype = type;
    for (const auto& place : uses.places) use_at(place).dtype = type;
    slot.bytes /= 2;
    return true;
  }

  // A copy right after a Map is fused with it, which then drops its f32 result unless something else reads that.
  void add_copy(const SlotUse& source, DType type, const RoundingUses& uses) {
    const std::int64_t count = uses.end - uses.first;
    if (count > 2 * uses.elements) return;  // a small part of something large, which the kernel rounds for itself
    const std::int32_t copy = draft_.add_temporary(static_cast<std::size_t>(count) * dtype_size(type));
    const std::int32_t producer = draft_.slot(source).producer;
    DraftStep step;
    step.kernel = Map{count, 1, 1, {{{Opcode::load}, {Opcode::cast, {0}, type}}, {{1}}}};
    step.inputs = {{source.slot, DType::f32, {{count}, {1}, uses.first}}};
    step.outputs = {{copy, type, Layout::dense({count})}};
    step.ops = {"to"};
    copies_.emplace(producer != kNoStep ? producer + 1 : uses.places[0].first, std::move(step));
    for (const auto& place : uses.places) {
      SlotUse& use = use_at(place);
      use = {copy, type, {use.layout.shape, use.layout.strides, use.layout.offset - uses.first}};
    }
  }

  Draft& draft_;
  std::multimap<std::int32_t, DraftStep> copies_;  // by the step that each comes before
};

}  // namespace

void narrow_operands(Draft& draft, const Backend& backend) { OperandNarrower(draft).run(backend); }

}  // namespace torshq::detail
