// A computation at fixed shapes, with the home of each operand. A Runner runs one, and C is written from one.
#pragma once
#include <memory>
#include <vector>

#include "plan/draft.hpp"
#include "plan/value.hpp"

namespace torshq::detail {

// A dense CPU value that stands for memory given later. What is computed from it is never run, and cannot be read.
Value symbolic_value(const Shape& shape, DType dtype);

// Set while a pass is traced to be written as C. An op that has a fused kernel and plainer steps then takes those.
bool& traces_for_c();

struct SlotHome {
  enum class Kind { temporary, input, output, weight, state };
  Kind kind = Kind::temporary;
  std::size_t position = 0;             // among the caller's inputs or outputs
  std::size_t shift = 0;                // in bytes, into that, the weight or the state
  std::shared_ptr<Buffer> buffer = {};  // a weight's
};

struct FrozenDraft {
  struct FixedOutput {
    std::size_t position;
    std::shared_ptr<Buffer> buffer;
  };
  // After each call, these copy within the state.
  struct Carry {
    std::size_t from, to, bytes;
  };
  // And `count` i32 places in a ring of `length` frames each move on by one.
  struct Cursors {
    std::size_t offset, count;
    std::int32_t length;
  };

  const SlotHome& home(const SlotUse& use) const { return homes[static_cast<std::size_t>(use.slot)]; }
  // The first element, or null unless it is a weight.
  const std::byte* known(const SlotUse& use) const;
  // Whether the step gathers whole rows, as from a ring, only to be the taps of the next: a float convolution with one
  // position. That one may then read the rows where they lie.
  bool gathers_taps(std::int32_t index) const;

  Draft draft;
  std::vector<SlotHome> homes;  // by slot
  std::vector<Constant> constants;
  std::vector<FixedOutput> fixed_outputs;  // those that no input changes
  std::vector<std::byte> state;            // the memory that lasts from call to call, as it starts
  std::vector<Carry> carries;
  std::vector<Cursors> cursors;
};

enum class PackedUse { widened_once, widened_each_call };  // for the layers that need their weights in float

// Before fusion. `inputs` come from symbolic_value(). Each output is a dense value with a buffer of its own, computed
// from them or not. Whatever does not depend on the inputs is computed here, unless a result is larger than
// `most_folded_bytes`.
FrozenDraft freeze_draft(const char* who, const std::vector<Value>& inputs, const std::vector<Value>& outputs,
                         PackedUse packed, std::size_t most_folded_bytes = SIZE_MAX);

// Of the first value in that buffer, or values.size().
std::size_t position_of_buffer(const std::vector<Value>& values, const Buffer* buffer);

}  // namespace torshq::detail
