// A plan while it is being made: steps over numbered slots, and the passes that rewrite them.
#pragma once
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "kernels/backend.hpp"

namespace torshq::detail {

enum class SlotRole : std::uint8_t {
  input,      // computed before the launch
  held,       // a result that somebody outside the launch holds
  temporary,  // a result that only the launch reads
};

inline constexpr std::int32_t kNoStep = -1;

struct DraftSlot {
  SlotRole role = SlotRole::input;
  std::size_t bytes = 0;
  std::int32_t donor = SlotUse::kAbsent;  // an input that nobody else holds, and that this held result replaces
  std::int32_t producer = kNoStep;
  std::vector<std::int32_t> readers;  // each once, in no order; not kept for inputs
};

struct DraftStep : Step {
  std::vector<const char*> ops;  // that were fused into it
  bool removed = false;

  void add_op(const char* op);
  std::string describe_ops() const;
  const Shape& result_shape() const;
};

// A Map that is f32 loads and at most one other instruction. A copy is a `load`.
struct LoneInstruction {
  Instruction instruction;
  SlotUse operands[3];
};
std::optional<LoneInstruction> lone_instruction(const Step& step);
// One that gives u8 codes, on one grid.
std::optional<LoneInstruction> lone_quantize(const Step& step);
// Of a Map's input: the same element at every position.
inline bool is_one_number(const SlotUse& use) { return use.layout.rank() == 0 || use.layout.strides == Shape{0}; }
// The grid of a Map that is (code - zero) * scale, for dense u8 codes.
struct Dequantizing {
  SlotUse scale, zero;
};
std::optional<Dequantizing> dequantizing(const DraftStep& step);

// Steps are in an order in which they can run. Fusion leaves gaps, so that a step's index is also its time.
struct Draft {
  std::vector<DraftStep> steps;
  std::vector<DraftSlot> slots;

  std::int32_t step_count() const { return static_cast<std::int32_t>(steps.size()); }
  DraftStep& step(std::int32_t index) { return steps[static_cast<std::size_t>(index)]; }
  const DraftStep& step(std::int32_t index) const { return steps[static_cast<std::size_t>(index)]; }
  DraftSlot& slot(const SlotUse& use) { return slots[static_cast<std::size_t>(use.slot)]; }
  const DraftSlot& slot(const SlotUse& use) const { return slots[static_cast<std::size_t>(use.slot)]; }

  // These two keep the slots' producers and readers right.
  void put(std::int32_t index, DraftStep added);
  DraftStep take(std::int32_t index);
  // Adds each step before the one whose index is its key, and closes the gaps.
  void insert(std::multimap<std::int32_t, DraftStep> added);
  std::int32_t add_temporary(std::size_t bytes);

  // Whether it reads the whole slot in the order of memory, as its producer wrote it.
  bool reads_flat(const SlotUse& use) const;
  // Whether it is a temporary with one reader.
  bool has_sole_reader(const SlotUse& use) const;
  // Whether the step could wait until `time`: nothing before then reads its results.
  bool can_sink(std::int32_t index, std::int32_t time) const;
};

// None of the passes changes a result's bits.
void share_equal_codes(Draft& draft);
void quantize_before_moving(Draft& draft);  // it adds steps, and temporary slots
void widen_bytes_late(Draft& draft);        // likewise; for a back end that has byte_values()
void fuse_epilogues(Draft& draft, const Backend& backend);
void fuse_attention_views(Draft& draft, const Backend& backend);
// Stores in 16 bits what its readers would round to them. It adds steps, and temporary slots.
void narrow_operands(Draft& draft, const Backend& backend);
void fuse_maps(Draft& draft);
// Drops stores that nothing reads, and the instructions and inputs that only they needed.
void prune_map(Step& step, FunctionRef<bool(const SlotUse& output)> is_needed);
// Runs all the passes, and closes the gaps.
void optimize(Draft& draft, const Backend& backend);

}  // namespace torshq::detail
