// What lies behind a Tensor, for the layers of the library.
#pragma once
#include <cstdint>
#include <memory>
#include <unordered_map>

#include "plan/value.hpp"
#include "tensor/tensor.hpp"

namespace torshq::detail {

// Parameters and buffers are a module's state. They keep their identity when assigned, and can be substituted.
enum class Role : std::uint8_t { result, parameter, buffer };

struct Handle {
  Handle(Value&& initial, std::uint64_t identity) : value(std::move(initial)), id(identity) {}

  Value value;
  std::uint64_t id;  // unique in the process: what tapes and captures know it by
  Role role = Role::result;
  bool requires_grad = false;
  bool may_be_unsaved = false;  // version 1 imported this weight as a constant, so what it saved does not have it
  Tensor grad;
  Tensor view_of;  // the parameter that this is a view of
};

// While OpHooks::substitutes points here, any use of a state tensor that is a key (by ops, assign(), reads, shape(),
// device()...) is a use of its substitute. The substitute may itself be substituted by an outer table.
struct Substitutes {
  const std::unordered_map<const Handle*, Tensor>& table;
  const Substitutes* outer;
};

struct TensorAccess {
  static Tensor make(Value&& value);
  static Tensor make(const Value& value) { return make(Value(value)); }
  // Without substitution; null when undefined. It is the key by which a state tensor is known.
  static Handle* identity(const Tensor& tensor) { return tensor.handle_.get(); }
};

const Tensor& substituted(const Tensor& state);
[[noreturn]] void fail_undefined(const char* op);

// After substitution. Throws for an undefined tensor.
inline Handle& handle_of(const Tensor& tensor, const char* op = "Tensor") {
  Handle* handle = TensorAccess::identity(tensor);
  if (handle == nullptr) fail_undefined(op);
  return handle->role == Role::result ? *handle : *TensorAccess::identity(substituted(tensor));
}
inline const Value& value_of(const Tensor& tensor, const char* op = "Tensor") { return handle_of(tensor, op).value; }

// The present value under a new identity. Unlike detach() it is not an op, so a capture takes it for a constant.
inline Tensor snapshot(const Tensor& tensor) { return TensorAccess::make(value_of(tensor)); }
// The value itself, or a copy outside the pool in which it lives.
Value lasting_value(const char* op, const Value& value);
// A new parameter or buffer that starts as an alias of `initial`, computed and outside any pool.
Tensor make_state(const Tensor& initial, Role role);
// Computed, outside any pool, and fit to be assigned. An undefined tensor stays so.
inline Tensor lasting(const Tensor& tensor) { return tensor.defined() ? make_state(tensor, Role::buffer) : tensor; }
inline std::size_t stored_bytes(const Tensor& tensor) {
  return static_cast<std::size_t>(value_of(tensor).numel()) * dtype_size(tensor.dtype());
}
// As assign(), but the shape, dtype and device may change, and the value may be a placeholder.
void rebind(const Tensor& target, const Tensor& value);
// The parameter, after substitution, that `tensor` is or is a view of. Otherwise undefined.
Tensor parameter_behind(const Tensor& tensor);

bool is_placeholder(const Tensor& tensor);

}  // namespace torshq::detail
