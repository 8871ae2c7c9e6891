#include "tensor/handle.hpp"

#include <atomic>

#include "plan/queue.hpp"
#include "tensor/hooks.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

// Threads take identities in batches, so that they do not contend for the counter.
std::uint64_t next_handle_id() {
  constexpr std::uint64_t kBatch = 1U << 16U;
  static std::atomic<std::uint64_t> batches_taken{0};
  static thread_local std::uint64_t next = 0;
  if (next % kBatch == 0) next = ++batches_taken * kBatch;
  return next++;
}

}  // namespace

Tensor TensorAccess::make(Value&& value) {
  Tensor tensor;
  tensor.handle_ = std::make_shared<Handle>(std::move(value), next_handle_id());
  return tensor;
}

const Tensor& substituted(const Tensor& state) {
  const Tensor* current = &state;
  for (const Substitutes* scope = op_hooks().substitutes; scope != nullptr; scope = scope->outer) {
    const auto found = scope->table.find(TensorAccess::identity(*current));
    if (found != scope->table.end()) current = &found->second;
  }
  return *current;
}

void fail_undefined(const char* op) { fail(op, ": the tensor is undefined"); }

Value lasting_value(const char* op, const Value& value) {
  if (value.buffer->is(Buffer::State::placeholder)) return value;
  require_usable(op, *value.buffer);
  if (value.buffer->pool == nullptr) return value;
  const PoolScope outside(nullptr);
  graph_thread().begin_op(op);
  return copied(value);
}

Tensor make_state(const Tensor& initial, Role role) {
  const char* op = role == Role::parameter ? "parameter" : "buffer";
  if (role == Role::parameter) require_floating(op, "the initial value", value_of(initial, op));
  Value value = lasting_value(op, value_of(initial, op));
  if (!value.buffer->symbolic) compute({value.buffer.get()});
  Tensor state = TensorAccess::make(std::move(value));
  Handle& handle = *TensorAccess::identity(state);
  handle.role = role;
  handle.requires_grad = role == Role::parameter;
  return state;
}

void rebind(const Tensor& target, const Tensor& value) {
  Handle& handle = handle_of(target, "assign");
  Value next = lasting_value("assign", value_of(value, "assign"));
  if (next.buffer->symbolic && handle.role != Role::result) {
    fail("assign: a Runner or a saved model cannot update parameters or buffers; call eval() on the model first");
  }
  if (handle.grad.defined()) {
    const Value& grad = value_of(handle.grad);
    if (grad.shape() != next.shape() || grad.dtype != next.dtype) {
      handle.grad = {};
    } else if (&grad.device() != &next.device()) {
      handle.grad = TensorAccess::make(transferred("assign", grad, next.device()));
    }
  }
  if (next.buffer->is(Buffer::State::pending) && next.buffer->replaces == nullptr) {
    next.buffer->replaces = handle.value.buffer.get();
  }
  handle.value = std::move(next);
  handle.view_of = {};
  if (handle.role == Role::result) handle.id = next_handle_id();  // no tape knows where the new value came from
}

Tensor parameter_behind(const Tensor& tensor) {
  if (!tensor.defined()) return {};
  const Handle& handle = handle_of(tensor);
  return handle.role == Role::parameter ? substituted(tensor) : handle.view_of;
}

bool is_placeholder(const Tensor& tensor) { return value_of(tensor).buffer->is(Buffer::State::placeholder); }

}  // namespace torshq::detail
