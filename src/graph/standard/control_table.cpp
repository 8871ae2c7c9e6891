// Branches and loops, and the sequences and optional values that they pass on.
#include <algorithm>

#include "graph/node_call.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

using ValueList = std::vector<GraphValue>;

void run_if(NodeCall& call) {
  if (call.node.branches.size() != 2) fail("it needs two branches");
  call.run_branch(call.number(0).real() != 0 ? 0 : 1);
}

// Inputs: a size, and the least and the greatest that it may be.
void run_guard(NodeCall& call) {
  const std::int64_t size = call.number(0).integer(), lo = call.number(1).integer(), hi = call.number(2).integer();
  if (size >= lo && size <= hi) return;
  fail(call.string("of", "a size"), " is ", size, ", but must be ", lo == hi ? text(lo) : text("from ", lo, " to ", hi),
       ". The model's forward() read it as a plain number, so the file holds only for the sizes that were checked; "
       "if the inputs are right, save it with other dynamic_axes or size_ranges");
}

GraphValue as_sequence(ValueList items) { return {{}, nullptr, false, std::make_shared<ValueList>(std::move(items))}; }

// The turns of a loop. Its body takes `extra` values beside those that it carries. It gives `flags` values, then those
// that it carries, and then one for each output that is gathered over the turns.
class LoopBody {
 public:
  LoopBody(NodeCall& call, std::size_t first_carried, std::size_t carried_count, std::size_t extra, std::size_t flags)
      : call_(call), first_(end_of_body(call, true)), last_(end_of_body(call, false)), flags_(flags) {
    const std::size_t outputs = call.node.outputs.size();
    if (outputs < carried_count || first_.node.outputs.size() != carried_count + extra ||
        last_.input_count() != flags + outputs) {
      fail(call.node.described(), ": its body does not fit its inputs and outputs");
    }
    for (std::size_t at = 0; at < carried_count; ++at) carried.push_back(call.any_operand(first_carried + at));
    gathered.resize(outputs - carried_count);
  }

  void turn(ValueList before, const ValueList& after) {
    before.insert(before.end(), carried.begin(), carried.end());
    before.insert(before.end(), after.begin(), after.end());
    for (std::size_t at = 0; at < before.size(); ++at) first_.give(std::move(before[at]), at);
    call_.run_branch(0);
    std::size_t result = flags_;
    for (GraphValue& value : carried) value = last_.any_operand(result++);
    for (Tensors& steps : gathered) steps.push_back(last_.input(result++));
  }
  bool goes_on() const { return last_.number(0).real() != 0; }

  // Each attribute has a number for each gathered output.
  void give_outputs(const Integers& axes, const Integers& backwards) {
    for (std::size_t at = 0; at < carried.size(); ++at) call_.give(carried[at], at);
    for (std::size_t at = 0; at < gathered.size(); ++at) {
      Tensors& steps = gathered[at];
      if (at < backwards.size() && backwards[at] != 0) std::reverse(steps.begin(), steps.end());
      const int axis = at < axes.size() && !steps.empty() ? axis_among(axes[at], steps[0].rank() + 1) : 0;
      call_.give(steps.empty() ? first_.input(at) : stack(steps, axis), carried.size() + at);
    }
  }

  ValueList carried;
  std::vector<Tensors> gathered;

 private:
  static NodeCall end_of_body(const NodeCall& call, bool first) {
    if (!call.node.has_body()) fail(call.node.described(), ": it needs a body");
    return call.call_of(first ? call.node.branches[0].front() : call.node.branches[0].back());
  }

  NodeCall& call_;
  NodeCall first_, last_;
  std::size_t flags_;
};

// Inputs: an optional number of turns, an optional condition, and what is carried.
void run_loop(NodeCall& call) {
  LoopBody body(call, 2, std::max<std::size_t>(call.input_count(), 2) - 2, 2, 1);
  if (!call.has(0) && !call.has(1)) fail(call.node.described(), ": it never ends");
  const std::int64_t turns = call.number(0, INT64_MAX).integer();
  bool goes_on = call.number(1, 1).real() != 0;
  for (std::int64_t turn = 0; goes_on && turn < turns; ++turn) {
    body.turn({known_value({DType::i64, {}, {turn}}), known_value({DType::boolean, {}, {1}})}, {});
    goes_on = !call.has(1) || body.goes_on();
  }
  body.give_outputs({}, {});
}

// Each list has a value for each turn.
void turn_through(const NodeCall& call, LoopBody& body, const std::vector<ValueList>& lists) {
  for (std::size_t turn = 0; turn < lists[0].size(); ++turn) {
    ValueList values;
    for (const ValueList& list : lists) {
      if (list.size() != lists[0].size()) fail(call.node.described(), ": its inputs differ in length");
      values.push_back(list[turn]);
    }
    body.turn({}, values);
  }
}

ValueList values_of_tensors(const Tensors& tensors) {
  ValueList values;
  for (const Tensor& tensor : tensors) values.push_back({tensor});
  return values;
}

void run_scan(NodeCall& call) {
  const auto scanned = static_cast<std::size_t>(window_size("num_scan_inputs", call.integer("num_scan_inputs")));
  if (scanned == 0 || scanned > call.input_count())
    fail(call.node.described(), ": it cannot scan ", scanned, " inputs");
  const std::size_t states = call.input_count() - scanned;
  LoopBody body(call, 0, states, scanned, 0);
  Integers axes = call.list("scan_input_axes"), backwards = call.list("scan_input_directions");
  axes.resize(scanned);
  backwards.resize(scanned);
  std::vector<ValueList> lists;
  for (std::size_t at = 0; at < scanned; ++at) {
    const Tensor x = call.input(states + at);
    lists.push_back(values_of_tensors(unbind(x, axis_among(axes[at], x.rank()))));
    if (backwards[at] != 0) std::reverse(lists[at].begin(), lists[at].end());
  }
  turn_through(call, body, lists);
  body.give_outputs(call.list("scan_output_axes"), call.list("scan_output_directions"));
}

const ValueList& sequence_input(const NodeCall& call) {
  if (call.any_operand(0).items == nullptr) fail("input 0 must be a sequence");
  return *call.any_operand(0).items;
}

void run_sequence_map(NodeCall& call) {
  LoopBody body(call, 0, 0, call.input_count(), 0);
  std::vector<ValueList> lists = {sequence_input(call)};
  for (std::size_t position = 1; position < call.input_count(); ++position) {
    const GraphValue& value = call.any_operand(position);
    lists.push_back(value.items != nullptr ? *value.items : ValueList(lists[0].size(), value));
  }
  turn_through(call, body, lists);
  for (std::size_t at = 0; at < body.gathered.size(); ++at)
    call.give(as_sequence(values_of_tensors(body.gathered[at])), at);
}

void run_sequence_construct(NodeCall& call) {
  ValueList items;
  while (items.size() < call.input_count()) items.push_back(call.operand(items.size()));
  call.give(as_sequence(std::move(items)));
}

// Left out, it is the last. `beyond` is 1 where the place after the last item counts.
std::ptrdiff_t place_in_sequence(const NodeCall& call, std::size_t position, std::int64_t beyond) {
  const auto size = static_cast<std::int64_t>(sequence_input(call).size());
  const std::int64_t place = call.number(position, size - 1 + beyond).integer();
  if (place < -size || place >= size + beyond) fail("a sequence of ", size, " has no position ", place);
  return static_cast<std::ptrdiff_t>(place < 0 ? place + size : place);
}

void run_sequence_at(NodeCall& call) { call.give(sequence_input(call).begin()[place_in_sequence(call, 1, 0)]); }

void run_sequence_insert(NodeCall& call) {
  ValueList items = sequence_input(call);
  items.insert(items.begin() + place_in_sequence(call, 2, 1), call.operand(1));
  call.give(as_sequence(std::move(items)));
}

void run_sequence_erase(NodeCall& call) {
  ValueList items = sequence_input(call);
  items.erase(items.begin() + place_in_sequence(call, 1, 0));
  call.give(as_sequence(std::move(items)));
}

void run_sequence_length(NodeCall& call) { call.give(Numbers{DType::i64, {}, {sequence_input(call).size()}}); }

void run_split_to_sequence(NodeCall& call) {
  const Tensor x = call.input(0);
  const int axis = call.axis(0);
  const bool lists_sizes = call.has(1) && !call.shape(1).empty();
  const bool keeps_axis = call.has(1) || call.integer("keepdims", 1) != 0;
  call.give(as_sequence(values_of_tensors(lists_sizes         ? split_with_sizes(x, call.integers(1), axis)
                                          : x.size(axis) == 0 ? Tensors()
                                          : keeps_axis        ? split(x, call.number(1, 1).integer(), axis)
                                                              : unbind(x, axis))));
}

void run_concat_from_sequence(NodeCall& call) {
  Tensors pieces;
  for (const GraphValue& item : sequence_input(call)) pieces.push_back(tensor_on(call.device, item));
  if (pieces.empty()) fail("the sequence is empty");
  const bool stacks = call.integer("new_axis") != 0;
  const int axis = axis_among(call.integer("axis"), pieces[0].rank() + (stacks ? 1 : 0));
  call.give(stacks ? stack(pieces, axis) : concat(pieces, axis));
}

// An optional value is its element, or absent.
void run_optional_element(NodeCall& call) {
  if (!call.any_operand(0).present()) fail("it has no element");
  call.give(call.any_operand(0));
}

void run_has_element(NodeCall& call) { call.give(Numbers{DType::boolean, {}, {call.any_operand(0).present()}}); }

constexpr std::uint8_t kAnyNumber = StandardOp::kMany;

// The importer makes the attributes that are graphs the node's branches.
constexpr StandardOp kControlStandardOps[] = {
    {"If", run_if, 1, 1, "then_branch:g else_branch:g", kAnyNumber},
    {"Loop", run_loop, 0, kAnyNumber, "body:g", kAnyNumber},
    {"Scan", run_scan, 1, kAnyNumber,
     "body:g !num_scan_inputs scan_input_axes:I scan_input_directions:I scan_output_axes:I scan_output_directions:I",
     kAnyNumber},
    {"SequenceMap", run_sequence_map, 1, kAnyNumber, "body:g", kAnyNumber},
    {":arguments", [](NodeCall& /*call*/) {}, 0, kAnyNumber, "", kAnyNumber},
    {":results", [](NodeCall& /*call*/) {}, 0, kAnyNumber, "", 0},
    {":guard", run_guard, 3, 3, "of:s"},
    {"SequenceEmpty", run_sequence_construct, 0, 0, "dtype"},
    {"SequenceConstruct", run_sequence_construct, 1, kAnyNumber},
    {"SequenceAt", run_sequence_at, 2, 2},
    {"SequenceInsert", run_sequence_insert, 2, 3},
    {"SequenceErase", run_sequence_erase, 1, 2},
    {"SequenceLength", run_sequence_length},
    {"SplitToSequence", run_split_to_sequence, 1, 2, "axis keepdims"},
    {"ConcatFromSequence", run_concat_from_sequence, 1, 1, "!axis new_axis"},
    {"Optional", [](NodeCall& call) { call.give(call.any_operand(0)); }, 0, 1},
    {"OptionalGetElement", run_optional_element},
    {"OptionalHasElement", run_has_element, 0, 1},
};

}  // namespace

Span<StandardOp> control_standard_ops() { return {kControlStandardOps, std::size(kControlStandardOps)}; }

}  // namespace torshq::detail
