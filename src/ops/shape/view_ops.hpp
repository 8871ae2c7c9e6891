// Ops that rearrange elements. Their public functions check the attributes, and axes here count from the front.
#pragma once
#include <vector>

#include "tensor/op.hpp"

namespace torshq::detail {

template <class Class>
struct ViewOf : OpOf<Class> {
  const char* called_as = "";

  const char* name() const final { return called_as; }
  Op::Form form() const final { return Op::Form::view; }
};

struct ReshapeOp final : ViewOf<ReshapeOp> {
  Shape shape;

  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

struct PermuteOp final : ViewOf<PermuteOp> {
  Shape order;

  void lower(Lowering& call) const override { call.give(call.value(0).permuted(order)); }
  void derive(Derivation& step) const override;
};

struct ExpandOp final : ViewOf<ExpandOp> {
  Shape shape;

  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override { step.add(0, step.grad()); }
};

// It copies, but a copy of a weight is still that weight.
struct ContiguousOp final : ViewOf<ContiguousOp> {
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override { step.add(0, step.grad()); }
};

struct SliceOp final : ViewOf<SliceOp> {
  int axis = 0;
  std::int64_t start = 0, count = 0, stride = 1;

  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

// One op with many results, so that their gradients are joined once rather than each padded and added.
struct SplitOp final : ViewOf<SplitOp> {
  int axis = 0;
  std::vector<std::int64_t> sizes;
  bool removes_axis = false;

  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

// Inputs: the pieces.
struct ConcatOp final : OpOf<ConcatOp> {
  int axis = 0;

  const char* name() const override { return "concat"; }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

// Inputs: x, update, and optionally an offset in place of `start`.
struct SliceUpdateOp final : OpOf<SliceUpdateOp> {
  int axis = 0;
  std::int64_t start = 0, stride = 1;

  const char* name() const override { return "slice_update"; }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> /*needs*/) const override { return input == 2; }
  void derive(Derivation& step) const override;
};

// The shape without an axis, and with a new one of extent 1.
Shape without_axis(const Shape& shape, int axis);
Shape with_unit_axis(const Shape& shape, int axis);

}  // namespace torshq::detail
