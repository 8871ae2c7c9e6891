// Ops that keep a tensor's shape and change its identity, dtype or device. Each has one input.
#pragma once
#include "tensor/op.hpp"

namespace torshq::detail {

// What an op gives where it has nothing to do: the same value, but never the same identity.
struct IdentityOp final : OpOf<IdentityOp> {
  const char* name() const override { return "identity"; }
  Form form() const override { return Form::view; }
  void lower(Lowering& call) const override { call.give(call.value(0)); }
  void derive(Derivation& step) const override { step.add(0, step.grad()); }
};

struct DetachOp final : OpOf<DetachOp> {
  const char* name() const override { return "detach"; }
  void lower(Lowering& call) const override;
  bool differentiable() const override { return false; }
};

struct CastOp final : OpOf<CastOp> {
  DType dtype = DType::f32;

  const char* name() const override { return "to"; }
  void fields(Fields& show) override { show("dtype", dtype); }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override { step.add(0, step.grad()); }
};

struct TransferOp final : OpOf<TransferOp> {
  Device device = Device::cpu();

  const char* name() const override { return "to"; }
  void lower(Lowering& call) const override { call.give(transferred(call.op, call.value(0), device_state(device))); }
  void derive(Derivation& step) const override { step.add(0, step.grad().to(step.device(0))); }
};

inline Tensor in_dtype(const Tensor& x, DType dtype) { return x.dtype() == dtype ? x : x.to(dtype); }

}  // namespace torshq::detail
