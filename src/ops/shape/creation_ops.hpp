// The op that makes a tensor from nothing.
#pragma once
#include "tensor/op.hpp"

namespace torshq::detail {

struct FillOp final : OpOf<FillOp> {
  enum class Pattern {
    constant,  // first
    ramp,      // first + position * step
    between,   // from first to last, both exactly
    identity,  // a square matrix
    uniform,
    normal,
    uniform_integer,  // from first to last
  };
  const char* called_as = "full";
  Pattern pattern = Pattern::constant;
  Shape shape;
  DType dtype = DType::f32;
  Device device = Device::cpu();
  Scalar first = 0, step = 0, last = 0;
  std::uint64_t key = 0;

  const char* name() const override { return called_as; }
  void fields(Fields& show) override {
    show("pattern", pattern, "constant|ramp|between|identity|||")("shape", shape)("dtype", dtype);
    show("first", first)("step", step)("last", last);
  }
  void lower(Lowering& call) const override;
  bool differentiable() const override { return false; }
};

}  // namespace torshq::detail
