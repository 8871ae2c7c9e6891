// The op behind every reduction.
#pragma once
#include "tensor/map_builder.hpp"
#include "tensor/op.hpp"

namespace torshq::detail {

// Input: x.
struct ReduceOp final : OpOf<ReduceOp> {
  // argmax and argmin reduce one axis.
  enum class Kind { sum, prod, mean, variance, stddev, norm, logsumexp, amax, amin, argmax, argmin, any, all };
  Kind kind = Kind::sum;
  AxisMask axes = 0;
  bool keepdim = false;
  int correction = 0;

  const char* name() const override;
  Form form() const override { return kind == Kind::sum ? Form::primitive : Form::composite; }
  void fields(Fields& show) override {
    show("kind", kind, "sum|prod|mean|variance|stddev|norm|logsumexp|amax|amin|argmax|argmin|any|all");
    show("axes", axes)("keepdim", keepdim)("correction", correction);
  }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t /*input*/, Span<bool> /*needs*/) const override {
    return kind != Kind::sum && kind != Kind::mean;
  }
  bool saves_results() const override { return kind >= Kind::stddev; }
  void derive(Derivation& step) const override;
};

// Sums over the axes along which `shape` was broadcast to x's.
Tensor sum_to_shape(const Tensor& x, const Shape& shape);

}  // namespace torshq::detail
