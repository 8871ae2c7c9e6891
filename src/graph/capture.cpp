#include "graph/capture.hpp"

#include <algorithm>
#include <unordered_map>

namespace torshq::detail {
namespace {

class CaptureRecorder final : public Recorder {
 public:
  bool differentiates(const Op& /*op*/, Span<Tensor> /*inputs*/) const override { return false; }

  void record(const Op& op, const Lowering& call) override {
    Capture::Call captured{op.clone(), {}, {}, op_hooks().module};
    for (const Tensor& input : call.inputs) captured.inputs.push_back(number_of(input));
    for (const Tensor& result : call.results) {
      captured.results.push_back(add(result));
      note_made(value_of(result), call.inputs, captured.results.back());
    }
    captured_.calls.push_back(std::move(captured));
  }

  std::size_t add(const Tensor& tensor) {
    captured_.tensors.push_back({tensor.shape(), tensor.dtype(), {}});
    return numbers_[handle_of(tensor).id] = captured_.tensors.size() - 1;
  }

  std::size_t number_of(const Tensor& tensor) {
    if (!tensor.defined()) return Capture::kAbsent;
    const auto known = numbers_.find(handle_of(tensor).id);
    if (known != numbers_.end() && handle_of(tensor).role != Role::buffer) return known->second;
    // assign() is no op, so what was assigned a result is known only by its value.
    if (const Made* made = made_as(value_of(tensor))) return made->number;
    if (known != numbers_.end()) return known->second;
    const std::size_t number = add(tensor);
    captured_.tensors[number].constant =
        handle_of(tensor).role == Role::result ? snapshot(tensor) : substituted(tensor);
    TensorAccess::identity(captured_.tensors[number].constant)->view_of = handle_of(tensor).view_of;
    return number;
  }

  Capture& captured() { return captured_; }

 private:
  struct Made {
    std::weak_ptr<Buffer> buffer;
    Layout layout;
    std::size_t number;
  };

  // A view of an input or of a constant is left out: a constant could have that very value.
  void note_made(const Value& value, Span<Tensor> inputs, std::size_t number) {
    const auto [first, end] = made_.equal_range(value.buffer.get());
    const bool of_result = std::any_of(first, end, [](const auto& entry) { return !entry.second.buffer.expired(); });
    const bool is_view = std::any_of(inputs.begin(), inputs.end(), [&](const Tensor& input) {
      return input.defined() && value_of(input).buffer == value.buffer;
    });
    if (!of_result) made_.erase(first, end);
    if (of_result || !is_view) made_.emplace(value.buffer.get(), Made{value.buffer, value.layout, number});
  }

  const Made* made_as(const Value& value) const {
    const Made* earliest = nullptr;
    for (auto [entry, end] = made_.equal_range(value.buffer.get()); entry != end; ++entry) {
      const Made& made = entry->second;
      if (made.buffer.expired() || !(made.layout == value.layout)) continue;
      if (earliest == nullptr || made.number < earliest->number) earliest = &made;
    }
    return earliest;
  }

  Capture captured_;
  std::unordered_multimap<const Buffer*, Made> made_;
  std::unordered_map<std::uint64_t, std::size_t> numbers_;
};

}  // namespace

Capture capture(FunctionRef<Tensors(const Tensors&)> function, const Tensors& inputs) {
  const auto recorder = std::make_shared<CaptureRecorder>();
  Capture& captured = recorder->captured();
  Tensors distinct;  // one tensor may be given twice
  for (const Tensor& input : inputs) {
    distinct.push_back(input.defined() ? snapshot(input) : input);
    captured.inputs.push_back(input.defined() ? recorder->add(distinct.back()) : Capture::kAbsent);
  }
  op_hooks().recorders.push_back(recorder);
  const AtExit stop([&] { remove_recorder(recorder.get()); });
  for (const Tensor& output : function(distinct)) captured.outputs.push_back(recorder->number_of(output));
  return std::move(captured);
}

Tensors Capture::start(const Tensors& given) const {
  if (given.size() != inputs.size()) fail("a capture of ", inputs.size(), " inputs was given ", given.size());
  Tensors values;
  for (const Entry& entry : tensors) values.push_back(entry.constant);
  for (std::size_t place = 0; place < inputs.size(); ++place) {
    if (inputs[place] == kAbsent) continue;
    const Entry& expected = tensors[inputs[place]];
    if (given[place].shape() != expected.shape || given[place].dtype() != expected.dtype) {
      fail("input ", place, " was captured as ", expected.dtype, " ", expected.shape, " but is now ",
           given[place].dtype(), " ", given[place].shape());
    }
    values[inputs[place]] = given[place];
  }
  return values;
}

void Capture::run(std::size_t call, Tensors& values) const {
  const Call& captured = calls[call];
  SmallVector<Tensor, 4> operands;
  for (const std::size_t number : captured.inputs) operands.push_back(number == kAbsent ? Tensor() : values[number]);
  const Override module(op_hooks().module, captured.module);
  Results results = apply_op(*captured.op, operands);
  for (std::size_t place = 0; place < results.size(); ++place) values[captured.results[place]] = results[place];
}

Tensors Capture::replay(const Tensors& given) const {
  Tensors values = start(given);
  for (std::size_t call = 0; call < calls.size(); ++call) run(call, values);
  Tensors results;
  for (const std::size_t number : outputs) results.push_back(number == kAbsent ? Tensor() : values[number]);
  return results;
}

std::vector<bool> Capture::downstream(std::vector<bool> marked) const {
  std::vector<bool> changed(tensors.size());
  for (std::size_t call = 0; call < calls.size(); ++call) {
    for (const std::size_t number : calls[call].inputs) {
      if (number != kAbsent && changed[number]) marked[call] = true;
    }
    for (const std::size_t number : calls[call].results) changed[number] = marked[call];
  }
  return marked;
}

}  // namespace torshq::detail
