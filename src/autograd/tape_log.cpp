#include "autograd/tape_log.hpp"

#include <algorithm>

namespace torshq::detail {

VariableIndex Recording::find(const Tensor& tensor) const {
  if (!tensor.defined()) return kNoVariable;
  const auto found = variables.find(handle_of(tensor).id);
  return found == variables.end() ? kNoVariable : found->second;
}

bool TapeLog::is_recording() const {
  return !stopped.load(std::memory_order_relaxed) && no_grad_depth_ == op_hooks().no_grad_depth;
}

bool TapeLog::differentiates(const Op& op, Span<Tensor> inputs) const {
  if (!is_recording() || !op.differentiable()) return false;
  return std::any_of(inputs.begin(), inputs.end(), [&](const Tensor& input) {
    return input.defined() && (handle_of(input).requires_grad || recording.find(input) != kNoVariable);
  });
}

VariableIndex TapeLog::follow(const Tensor& tensor) {
  const Handle& handle = handle_of(tensor);
  const auto [entry, is_new] = recording.variables.try_emplace(handle.id, recording.variables.size());
  if (is_new && handle.requires_grad) recording.leaves.push_back({entry->second, substituted(tensor)});
  return entry->second;
}

// Neighbouring ops mostly share their types.
std::uint32_t TapeLog::type_index(const Value& value) {
  constexpr std::size_t kRecent = 4;
  std::vector<TensorType>& types = recording.types;
  const Device device = value.device().device;
  for (std::size_t back = 1; back <= std::min(types.size(), kRecent); ++back) {
    const TensorType& type = types[types.size() - back];
    if (type.shape == value.shape() && type.dtype == value.dtype && type.device == device) {
      return static_cast<std::uint32_t>(types.size() - back);
    }
  }
  if (is_floating(value.dtype) && value.dtype != DType::f32 && recording.refusal.empty()) {
    recording.refusal = text("compute dtype ", value.dtype);
  }
  types.push_back({value.shape(), value.dtype, device});
  return static_cast<std::uint32_t>(types.size() - 1);
}

bool TapeLog::is_recomputed(VariableIndex variable) const {
  return std::binary_search(checkpoint_results_.begin(), checkpoint_results_.end(), variable);
}

void TapeLog::record(const Op& op, const Lowering& call) {
  const auto is_float = [](const Tensor& tensor) { return is_floating(tensor.dtype()); };
  if (!call.differentiated || std::none_of(call.results.begin(), call.results.end(), is_float)) return;
  SmallVector<VariableIndex, 4> variables;
  SmallVector<bool, 4> needs;
  if (!differentiates(op, call.inputs)) return;
  for (const Tensor& input : call.inputs) {
    variables.push_back(input.defined() && handle_of(input).requires_grad ? follow(input) : recording.find(input));
    needs.push_back(variables.back() != kNoVariable);
  }

  const bool in_checkpoint = checkpoint_depth_ > 0;
  Recording::Entry entry{op.clone(),
                         recording.operands.size(),
                         static_cast<std::uint32_t>(call.inputs.size()),
                         static_cast<std::uint32_t>(call.results.size()),
                         static_cast<std::uint32_t>(call.fields.size()),
                         in_checkpoint ? std::optional(checkpoint_entry_) : std::nullopt};
  const auto add_operand = [&](const Tensor& tensor, VariableIndex variable, bool saved) {
    if (!tensor.defined()) return recording.operands.push_back({});
    recording.operands.push_back({variable, type_index(value_of(tensor)), saved ? snapshot(tensor) : Tensor()});
  };
  for (std::size_t input = 0; input < call.inputs.size(); ++input) {
    add_operand(call.inputs[input], variables[input],
                in_checkpoint ? !is_recomputed(variables[input]) : op.saves_input(input, needs));
  }
  // The user's code may draw random numbers or keep state, so a checkpoint never runs it again.
  const bool saves_results = in_checkpoint ? op.form() == Op::Form::user_defined : op.saves_results();
  for (const Tensor& result : call.results) {
    const Handle& handle = handle_of(result);
    const VariableIndex variable = is_float(result) ? follow(result) : kNoVariable;
    if (variable != kNoVariable && handle.value.buffer.use_count() == 1) handle.value.buffer->origin = handle.id;
    if (variable != kNoVariable && in_checkpoint) checkpoint_results_.push_back(variable);
    add_operand(result, variable, saves_results);
  }
  for (const Tensor& field : call.fields)
    recording.operands.push_back({kNoVariable, 0, in_checkpoint ? Tensor() : field});
  if (op.form() == Op::Form::user_defined && recording.refusal.empty()) {
    recording.refusal = text("user-defined op ", op.name());
  }
  recording.entries.push_back(std::move(entry));
}

void TapeLog::begin_checkpoint() {
  if (checkpoint_depth_++ > 0) return;
  checkpoint_entry_ = static_cast<std::uint32_t>(recording.entries.size());
  checkpoint_results_.clear();
}

void TapeLog::forget() {
  recording = {};
  checkpoint_entry_ = 0;
  checkpoint_results_.clear();
}

}  // namespace torshq::detail
