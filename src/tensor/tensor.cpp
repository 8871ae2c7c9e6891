#include "tensor/tensor.hpp"

#include "tensor/conversion_ops.hpp"
#include "tensor/hooks.hpp"
#include "tensor/lowering.hpp"
#include "tensor/no_grad.hpp"

namespace torshq {

void detail::DetachOp::lower(Lowering& call) const {
  require_live(call.op, *call.value(0).buffer);
  call.give(call.value(0));
}

void detail::CastOp::lower(Lowering& call) const { call.give(converted(call.value(0), dtype)); }

NoGradScope::NoGradScope() { ++detail::op_hooks().no_grad_depth; }
NoGradScope::~NoGradScope() { --detail::op_hooks().no_grad_depth; }

Shape Tensor::shape() const {
  const Shape& extents = detail::peek_shape(*this);
  for (int axis = 0; detail::Tracer::active != nullptr && axis < extents.rank(); ++axis) size(axis);
  return extents;
}

int Tensor::rank() const { return detail::value_of(*this, "rank").rank(); }

std::int64_t Tensor::size(int axis) const {
  const std::int64_t extent = detail::peek_shape(*this, "size")[axis];
  if (detail::Tracer::active != nullptr) detail::Tracer::active->read_extent(*this, axis < 0 ? axis + rank() : axis);
  return extent;
}

std::int64_t Tensor::numel() const {
  const std::int64_t count = detail::value_of(*this, "numel").numel();
  return detail::Tracer::active != nullptr ? shape().numel() : count;
}

DType Tensor::dtype() const { return detail::value_of(*this, "dtype").dtype; }
Device Tensor::device() const { return detail::value_of(*this, "device").device().device; }

bool Tensor::is_computed() const {
  const detail::Buffer& buffer = *detail::value_of(*this, "is_computed").buffer;
  return buffer.is(detail::Buffer::State::computed) && !buffer.symbolic;
}

Tensor Tensor::to(Device device) const {
  if (detail::value_of(*this, "to").device().device == device) return apply_one(detail::IdentityOp(), {*this});
  detail::TransferOp op;
  op.device = device;
  return apply_one(op, {*this});
}

Tensor Tensor::to(DType dtype) const {
  if (detail::value_of(*this, "to").dtype == dtype) return apply_one(detail::IdentityOp(), {*this});
  detail::CastOp op;
  op.dtype = dtype;
  return apply_one(op, {*this});
}

Tensor Tensor::detach() const { return apply_one(detail::DetachOp(), {*this}); }

template std::vector<float> Tensor::read_through<float, float>(DType dtype) const;
template std::vector<std::int64_t> Tensor::read_through<std::int64_t, std::int64_t>(DType dtype) const;

void Tensor::read_as(DType dtype, void* memory) const {
  read_value("read", detail::value_of(*this, "read"), dtype, memory);
}

void Tensor::copy_to(void* memory) const {
  if (memory == nullptr && numel() > 0) detail::fail("copy_to: the memory is null");
  read_as(dtype(), memory);
}

void Tensor::require_one_element() const {
  if (detail::value_of(*this, "item").numel() != 1) detail::fail("item: the shape is ", shape(), ", not one element");
}

void Tensor::assign(const Tensor& value) {
  const detail::Value& old = detail::value_of(*this, "assign");
  const detail::Value& next = detail::value_of(value, "assign");
  if (old.shape() != next.shape() || old.dtype != next.dtype || &old.device() != &next.device()) {
    detail::fail("assign: a tensor that is ", old.dtype, " ", old.shape(), " on ", old.device().device,
                 " cannot take a value that is ", next.dtype, " ", next.shape(), " on ", next.device().device);
  }
  if (detail::is_placeholder(value) && !detail::is_placeholder(*this)) {
    detail::fail("assign: the new value has a shape but no values, as if made in a ShapesOnlyScope; the old one stays");
  }
  detail::rebind(*this, value);
}

bool Tensor::is_parameter() const { return detail::handle_of(*this, "is_parameter").role == detail::Role::parameter; }
bool Tensor::requires_grad() const { return detail::handle_of(*this, "requires_grad").requires_grad; }

void Tensor::set_requires_grad(bool required) {
  if (required && !is_parameter()) {
    detail::fail("set_requires_grad: only a parameter collects gradients; use parameter() or Tape::watch()");
  }
  detail::handle_of(*this, "set_requires_grad").requires_grad = required;
}

std::optional<Tensor> Tensor::grad() const {
  const Tensor& gradient = detail::handle_of(*this, "grad").grad;
  return gradient.defined() ? std::optional(gradient) : std::nullopt;
}

void Tensor::clear_grad() { detail::handle_of(*this, "clear_grad").grad = {}; }

}  // namespace torshq
