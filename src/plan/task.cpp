#include "plan/task.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "plan/profile.hpp"
#include "plan/queue.hpp"

namespace torshq::detail {
namespace {

struct OperandPositions {
  std::size_t inputs, outputs;
};

OperandPositions operand_positions(const Kernel& kernel) {
  if (std::holds_alternative<Matmul>(kernel)) return {Matmul::kInputs, Epilogue::kOutputs};
  if (std::holds_alternative<Conv>(kernel)) return {Conv::kInputs, Epilogue::kOutputs};
  if (std::holds_alternative<IntegerLayer>(kernel)) return {IntegerLayer::kInputs, Epilogue::kOutputs};
  if (std::holds_alternative<Normalize>(kernel)) return {Normalize::kInputs, Normalize::kOutputs};
  if (std::holds_alternative<PackWeights>(kernel)) return {PackWeights::kInputs, 1};
  if (std::holds_alternative<UnpackWeights>(kernel)) return {UnpackWeights::kInputs, UnpackWeights::kOutputs};
  if (std::holds_alternative<Attention>(kernel)) return {Attention::kInputs, 1};
  if (std::holds_alternative<IntegerAttention>(kernel)) return {Attention::kInputs, 1};
  if (std::holds_alternative<RoundedAttention>(kernel)) return {RoundedAttention::kInputs, RoundedAttention::kOutputs};
  if (std::holds_alternative<Histogram>(kernel)) return {Histogram::kInputs, 1};
  if (std::holds_alternative<Paste>(kernel)) return {Paste::kPieces, 1};
  if (const auto* pooling = std::get_if<Pooling>(&kernel)) return {1, pooling->kind == Pooling::Kind::max ? 2U : 1U};
  return {0, 0};
}

template <class Action>
void for_each_buffer(Span<Value> values, const Action& action) {
  for (const Value& value : values) {
    if (value.present()) action(*value.buffer);
  }
}

void set_states(Span<Value> values, Buffer::State state) {
  for_each_buffer(values, [&](Buffer& buffer) { buffer.state.store(state, std::memory_order_release); });
}

Operand operand_of(const Value& value) {
  if (!value.present()) return {};
  return {value.buffer->data + static_cast<std::size_t>(value.layout.offset) * dtype_size(value.dtype), &value.layout,
          value.dtype};
}

void run_task_now(KernelTask& task, GraphThread& thread) {
  for_each_buffer(task.outputs, [](Buffer& buffer) { buffer.allocate(); });
  SmallVector<Operand, 12> inputs;
  SmallVector<Operand, 4> outputs;
  for (const Value& value : task.inputs) inputs.push_back(operand_of(value));
  for (const Value& value : task.outputs) outputs.push_back(operand_of(value));
  const Team team;
  const Scratch::Frame frame(team.scratch());
  Backend& backend = task.device->backend;
  const auto execute = [&] { backend.execute(task.kernel, {inputs, outputs, task.constants, team}); };
  if (thread.profile == nullptr) {
    execute();
  } else {
    const auto* first = std::find_if(outputs.begin(), outputs.end(), [](const Operand& out) { return out.present(); });
    profile_kernel(backend, thread.op, describe_kernel(task.kernel, first->layout->shape), execute);
  }
  set_states(task.outputs, Buffer::State::computed);
  if (std::exchange(thread.counted_op, thread.op_serial) != thread.op_serial) {
    thread.count_launch(LaunchSite::op, 1, 0);
  }
  ++thread.stats.last_kernels;
}

void enqueue_task(KernelTask& task, GraphThread& thread, bool symbolic) {
  const auto node = std::make_shared<QueuedTask>(std::move(task));
  node->pool = thread.pool.get();
  node->op = thread.op;
  node->op_serial = thread.op_serial;
  node->sequence = thread.nodes_issued++;
  node->results.reserve(node->task.outputs.size());
  // Were the node to hold a result, each would keep the other alive; so nothing may throw between these two steps.
  for (Value& output : node->task.outputs) {
    const std::shared_ptr<Buffer> buffer = std::move(output.buffer);
    node->results.emplace_back(buffer);
    node->output_mask |= static_cast<unsigned>(buffer != nullptr) << (node->results.size() - 1);
    if (buffer == nullptr) continue;
    buffer->producer = node;
    buffer->thread = thread.token;
    buffer->symbolic = symbolic;
  }
  if (!symbolic) thread.queue.emplace_back(node);
}

}  // namespace

KernelTask::KernelTask(DeviceState& home, Kernel descriptor) : device(&home), kernel(std::move(descriptor)) {
  const OperandPositions positions = operand_positions(kernel);
  inputs.grow_to(positions.inputs);
  outputs.grow_to(positions.outputs);
}

void KernelTask::input(std::size_t position, Value value) {
  inputs.grow_to(position + 1);
  inputs[position] = std::move(value);
}

const Value& KernelTask::output(std::size_t position, const Shape& shape, DType dtype) {
  outputs.grow_to(position + 1);
  return outputs[position] = pending_value(shape, dtype, *device);
}

void KernelTask::submit() {
  GraphThread& thread = graph_thread();
  bool symbolic = false;
  SmallVector<Buffer*, 4> pending;
  for_each_buffer(inputs, [&](Buffer& buffer) {
    if (&buffer.device != device) {
      fail(thread.op, ": the tensors are on different devices, ", device->device, " and ", buffer.device.device);
    }
    symbolic = symbolic || buffer.symbolic;
    if (thread.shapes_only || (buffer.is(Buffer::State::computed) && buffer.pool == nullptr)) return;
    require_usable(thread.op, buffer);
    if (thread.mode == Mode::eager) pending.push_back(&buffer);
  });
  if (thread.shapes_only) return set_states(outputs, Buffer::State::placeholder);

  bool has_elements = false;
  for_each_buffer(outputs, [&](Buffer& buffer) { has_elements = has_elements || buffer.bytes > 0; });
  if (!has_elements) {
    for_each_buffer(outputs, [](Buffer& buffer) { buffer.allocate(); });
    return set_states(outputs, Buffer::State::computed);
  }

  if (thread.pool != nullptr) {
    if (&thread.pool->device != device) {
      fail(thread.op, ": the result is on ", device->device, " but the pool is on ", thread.pool->device.device);
    }
    for_each_buffer(outputs, [&](Buffer& buffer) {
      buffer.pool = thread.pool;
      buffer.pool_generation = thread.pool->generation;
    });
  }
  if (thread.mode != Mode::eager || symbolic) return enqueue_task(*this, thread, symbolic);
  if (!pending.empty()) compute(pending);
  run_task_now(*this, thread);
}

}  // namespace torshq::detail
