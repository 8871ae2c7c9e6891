// Numbers the buffers that some nodes touch, which separates their structure from their addresses and constants.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "plan/draft.hpp"
#include "plan/queue.hpp"

namespace torshq::detail {

struct BoundSlot {
  // Null for a result that nobody holds or reads. It points into a node's inputs, or at `result`.
  Buffer* buffer = nullptr;
  const std::shared_ptr<Buffer>* input = nullptr;
  std::shared_ptr<Buffer> result;
  std::size_t shift = 0;  // bytes into an input. A batch cut from a larger tensor then has the plan of any other
  std::size_t bytes = 0;
  long reads = 0;
  SlotRole role = SlotRole::input;
  std::int32_t donor = SlotUse::kAbsent;
};

class Binding : Pinned {
 public:
  enum class Donors {
    unheld,  // a replaced value is written over only if nobody else holds it
    all,     // for an estimate
  };
  // The nodes are on one device, in the order of issue, and outlive this. Throws for a buffer that cannot be used.
  explicit Binding(const QueuedTasks& nodes, Donors donors = Donors::unheld);

  // Before fusion.
  Draft draft() const;
  std::int64_t op_count() const;

  std::vector<BoundSlot> slots;
  std::vector<Constant> constants;
  std::vector<std::int64_t> key;  // equal for two bindings only if one plan serves both

 private:
  std::int32_t& slot_number(const Buffer* buffer, std::size_t shift);
  void bind_input(const char* op, const Value& value);
  void bind_output(const QueuedTask& node, std::size_t position);
  void add_use(std::int32_t slot, const Value& value, std::size_t shift);
  void assign_roles(Donors donors);

  const QueuedTasks& nodes_;
  std::vector<std::int32_t> table_;  // open addressing, from a buffer and a shift to a slot
  std::vector<std::int32_t> uses_;   // the slot of every operand, in order
};

}  // namespace torshq::detail
