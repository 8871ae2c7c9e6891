#include "plan/traced_turn.hpp"

#include <algorithm>
#include <cstring>

#include "base/error.hpp"
#include "kernels/repeat_body.hpp"
#include "plan/binding.hpp"
#include "plan/plan_cache.hpp"
#include "plan/weight_forms.hpp"

namespace torshq::detail {
namespace {

using TurnHome = RepeatBody::Home;

struct PlannedTurn : CachedWork {
  static inline char owner = 0;
  RepeatBody body;
};

// Gathers the nodes that depend on a stand-in. None was issued before `first`.
struct TurnWalk {
  bool add(const Buffer& buffer) {
    if (position_of_buffer(stand_ins, &buffer) < stand_ins.size()) return true;
    if (!buffer.symbolic || !buffer.is(Buffer::State::pending) || buffer.producer->sequence < first) return false;
    if (std::find(nodes.begin(), nodes.end(), buffer.producer) != nodes.end()) return true;
    bool depends = false;
    for (const Value& input : buffer.producer->task.inputs) depends |= input.present() && add(*input.buffer);
    if (depends) nodes.push_back(buffer.producer);
    return depends;
  }

  const std::vector<Value>& stand_ins;
  std::uint64_t first;
  QueuedTasks nodes = {};
};

std::int64_t signed_count(std::size_t count) { return static_cast<std::int64_t>(count); }

// The body has all but its steps and its temporaries.
std::shared_ptr<const RepeatBody> planned_turn(RepeatBody body, Binding& binding, const Backend& backend) {
  std::vector<std::int64_t>& key = binding.key;
  key.push_back(std::exchange(key[0], signed_count(reinterpret_cast<std::uintptr_t>(&PlannedTurn::owner))));
  for (const Constant& constant : binding.constants) std::memcpy(&key.emplace_back(), &constant, sizeof constant);
  for (const TurnHome& home : body.homes)
    key.insert(key.end(), {static_cast<int>(home.kind), signed_count(home.position), signed_count(home.shift)});
  for (const auto* list : {&body.row_bytes, &body.next_states}) {
    key.push_back(signed_count(list->size()));
    for (const std::size_t entry : *list) key.push_back(signed_count(entry));
  }
  if (const auto known = std::static_pointer_cast<const PlannedTurn>(find_cached_work(key)))
    return {known, &known->body};

  Draft draft = binding.draft();
  optimize(draft, backend);
  const Placement placement = place_results(draft, Residuals::overwritten);
  body.homes.resize(draft.slots.size());
  for (const Placement::Temporary& temporary : placement.temporaries)
    body.homes[temporary.slot].shift = temporary.offset;
  body.arena_bytes = placement.arena_bytes;
  for (Step& step : draft.steps) body.steps.push_back(std::move(step));
  body.constants = binding.constants;
  body.new_forms = []() -> std::shared_ptr<KeptForms> { return std::make_shared<WeightForms>(); };
  const auto turn = std::make_shared<PlannedTurn>();
  turn->bytes = bytes_held_by(body);
  turn->body = std::move(body);
  keep_work(key, turn);
  return {turn, &turn->body};
}

}  // namespace

TracedTurn::TracedTurn(const std::vector<Value>& sequences, const std::vector<Value>& states)
    : inputs_(sequences), sequences_(sequences.size()), first_node_(graph_thread().nodes_issued) {
  inputs_.insert(inputs_.end(), states.begin(), states.end());
  for (const Value& input : inputs_) {
    const int first_axis = stand_ins_.size() < sequences_ ? 1 : 0;
    stand_ins_.push_back(symbolic_value(sub_shape(input.shape(), first_axis, input.rank()), input.dtype));
  }
}

std::vector<Value> TracedTurn::repeat(std::vector<Value> results, bool reverse) const {
  RepeatBody body;
  TurnWalk walk{stand_ins_, first_node_};
  std::vector<Value> distinct;
  for (const Value& result : results) {
    const std::size_t number = position_of_buffer(distinct, result.buffer.get());
    if (!distinct.empty()) body.next_states.push_back(number);
    if (number < distinct.size()) continue;
    const std::size_t bytes = static_cast<std::size_t>(result.numel()) * dtype_size(result.dtype);
    if (!result.buffer->is(Buffer::State::pending) || !walk.add(*result.buffer) || !result.layout.is_dense() ||
        result.buffer->bytes != bytes) {
      fail("a turn of a loop must compute each of its results whole, from its rows or its state");
    }
    distinct.push_back(result);
    body.result_bytes.push_back(bytes);
  }
  std::sort(walk.nodes.begin(), walk.nodes.end(),
            [](const auto& a, const auto& b) { return a->sequence < b->sequence; });
  for (std::size_t row = 0; row < sequences_; ++row) body.row_bytes.push_back(stand_ins_[row].buffer->bytes);

  const std::int64_t turns = inputs_[0].shape()[0];
  KernelTask task(inputs_[0].device(), Repeat{nullptr, turns, reverse});
  for (const Value& input : inputs_) task.inputs.push_back(input);
  Binding binding(walk.nodes);
  for (BoundSlot& slot : binding.slots) {
    const bool is_input = slot.role == SlotRole::input;
    const std::size_t position = position_of_buffer(is_input ? stand_ins_ : distinct, slot.buffer);
    TurnHome& home = body.homes.emplace_back();
    slot.donor = SlotUse::kAbsent;
    if (!is_input) {
      slot.role = position < distinct.size() ? SlotRole::held : SlotRole::temporary;
      if (slot.role == SlotRole::held) home = {TurnHome::Kind::result, position};
    } else if (position < stand_ins_.size()) {
      home = {position < sequences_ ? TurnHome::Kind::row : TurnHome::Kind::state, position, slot.shift};
    } else {
      home = {TurnHome::Kind::fixed, task.inputs.size()};
      task.inputs.push_back(
          Value{*slot.input, {{signed_count(slot.bytes - slot.shift)}, {1}, signed_count(slot.shift)}, DType::u8});
    }
  }
  std::get_if<Repeat>(&task.kernel)->body = planned_turn(std::move(body), binding, task.device->backend);

  for (std::size_t position = 0; position < results.size(); ++position) {
    const Shape shape = results[position].shape();
    results[position] = task.output(position, position == 0 ? joined({turns}, shape) : shape, results[position].dtype);
  }
  graph_thread().begin_op("recurrence");
  task.submit();
  return results;
}

}  // namespace torshq::detail
