// A computation on the CPU that was issued once, and runs again on other inputs of the same layouts.
#pragma once
#include <memory>
#include <vector>

#include "plan/frozen_draft.hpp"
#include "plan/placement.hpp"
#include "plan/weight_forms.hpp"

namespace torshq::detail {

class Replay : Pinned {
 public:
  // The inputs come from stand_in(), and the outputs are any views of what was computed from them.
  // The last `carried` outputs are dense, and may be written over the last inputs, whose buffers run() must then be
  // given whole, and be alone in reading.
  Replay(const std::vector<Value>& inputs, const std::vector<Value>& outputs, std::size_t carried = 0);

  // A symbolic value that is laid out as `input` is.
  static Value stand_in(const Value& input);
  // Words that are equal for two inputs only if one stand-in serves both.
  static void append_input_key(const Value& input, std::vector<std::int64_t>& key);

  // The inputs are computed. Several threads may call it at once.
  std::vector<Value> run(const std::vector<Value>& inputs) const;
  // Of the plan and of the constants that it alone holds.
  std::size_t bytes() const { return bytes_; }

 private:
  struct Output {
    Value value;  // with a buffer only if no input changes it
    SlotHome::Kind kind;
    std::size_t position, bytes;  // of the input that it is a view of, or of the first output in the same buffer
  };

  FrozenDraft frozen_;
  Placement placement_;
  std::vector<Output> outputs_;
  PlanForms forms_;
  std::size_t bytes_ = 0;
  std::int64_t ops_ = 0;
};

}  // namespace torshq::detail
