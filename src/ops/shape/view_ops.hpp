// Ops that rearrange elements. Axes here count from the front.
#pragma once
#include <vector>

#include "tensor/op.hpp"

namespace torshq::detail {

template <class Class>
struct ViewOf : OpOf<Class> {
  const char* called_as = "view";

  const char* name() const final { return called_as; }
  Op::Form form() const final { return Op::Form::view; }
};

// Puts `shape`, of which one extent may be -1, in place of the axes from `first` up to `last`.
struct ReshapeOp final : ViewOf<ReshapeOp> {
  int first = 0, last = 0;
  Shape shape;

  void fields(Fields& show) override { show("first", first)("last", last)("shape", shape); }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

struct PermuteOp final : ViewOf<PermuteOp> {
  Shape order;

  void fields(Fields& show) override { show("order", order); }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

struct ExpandOp final : ViewOf<ExpandOp> {
  Shape shape;  // -1 keeps an extent

  void fields(Fields& show) override { show("shape", shape); }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override { step.add(0, step.grad()); }
};

// It copies, but a copy of a weight is still that weight.
struct ContiguousOp final : ViewOf<ContiguousOp> {
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override { step.add(0, step.grad()); }
};

// A negative start counts from the end.
struct SliceOp final : ViewOf<SliceOp> {
  enum class Extent {
    until,  // up to `end`; both are clamped, as in Python
    exact,  // `end` elements, which must all be there
    one,    // the element at `start`
  };
  struct Kept {
    std::int64_t first, count;
  };

  int axis = 0;
  Extent extent = Extent::until;
  std::int64_t start = 0, end = 0, stride = 1;
  Kept kept_of(const Shape& x) const;
  void fields(Fields& show) override {
    show("extent", extent, "until|exact|one")("axis", axis)("start", start)("end", end)("stride", stride);
  }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

// One op with many results, so that their gradients are joined once rather than each padded and added.
struct SplitOp final : ViewOf<SplitOp> {
  SplitOp() { called_as = "split"; }

  int axis = 0;
  enum class By {
    sizes,   // as listed
    size,    // sizes[0] each, and the last perhaps fewer
    chunks,  // the least size that gives at most sizes[0] pieces
    parts,   // sizes[0] equal pieces
    ones,    // a piece for each element, without the axis
  };
  By by = By::sizes;
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> sizes_in(const Shape& x) const;
  void fields(Fields& show) override { show("by", by, "sizes|size|chunks|parts|ones")("axis", axis)("sizes", sizes); }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

// Inputs: the pieces.
struct ConcatOp final : OpOf<ConcatOp> {
  int axis = 0;

  const char* name() const override { return "concat"; }
  void fields(Fields& show) override { show("axis", axis); }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

// Inputs: x, update, and optionally an offset in place of `start`.
struct SliceUpdateOp final : OpOf<SliceUpdateOp> {
  int axis = 0;
  std::int64_t start = 0, stride = 1;

  const char* name() const override { return "slice_update"; }
  void fields(Fields& show) override { show("axis", axis)("start", start)("stride", stride); }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> /*needs*/) const override { return input == 2; }
  void derive(Derivation& step) const override;
};

Tensors equal_parts(const char* name, const Tensor& x, std::int64_t parts, int axis);
// x's first axis, spread over as many first axes of `like`.
Tensor unflatten_like(const Tensor& x, const Tensor& like, int axes);

Shape without_axis(const Shape& shape, int axis);

}  // namespace torshq::detail
