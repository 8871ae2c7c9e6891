// The ops behind indexing.hpp, other than EmbeddingOp. An axis is as the caller gave it, so it may be negative.
#pragma once
#include <cstdint>
#include <vector>

#include "ops/shape/indexing.hpp"
#include "tensor/op.hpp"

namespace torshq::detail {

// Inputs: x, indices.
struct GatherOp final : OpOf<GatherOp> {
  int axis = 0;

  const char* name() const override { return "gather"; }
  void fields(Fields& show) override { show("axis", axis); }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> /*needs*/) const override { return input == 1; }
  void derive(Derivation& step) const override;
};

// Inputs: x, indices.
struct IndexSelectOp final : OpOf<IndexSelectOp> {
  int axis = 0;

  const char* name() const override { return "index_select"; }
  void fields(Fields& show) override { show("axis", axis); }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> /*needs*/) const override { return input == 1; }
  void derive(Derivation& step) const override;
};

// Inputs: x, indices, source.
struct ScatterAddOp final : OpOf<ScatterAddOp> {
  int axis = 0;

  const char* name() const override { return "scatter_add"; }
  Form form() const override { return Form::composite; }
  void fields(Fields& show) override { show("axis", axis); }
  void lower(Lowering& call) const override;
  bool saves_input(std::size_t input, Span<bool> needs) const override { return input == 1 && needs[2]; }
  void derive(Derivation& step) const override;
};

// Input: indices.
struct OneHotOp final : OpOf<OneHotOp> {
  std::int64_t classes = 0;
  DType dtype = DType::i64;

  const char* name() const override { return "one_hot"; }
  Form form() const override { return Form::composite; }
  void fields(Fields& show) override { show("classes", classes)("dtype", dtype); }
  void lower(Lowering& call) const override;
  bool differentiable() const override { return false; }
};

// Input: x, as for all those below.
struct PadOp final : OpOf<PadOp> {
  std::vector<std::int64_t> amounts;
  PadMode mode = PadMode::constant;
  Scalar value = 0;

  const char* name() const override { return "pad"; }
  Form form() const override { return Form::composite; }
  void fields(Fields& show) override {
    show("amounts", amounts)("value", value)("mode", mode, "constant|reflect|replicate|circular");
  }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

struct FlipOp final : OpOf<FlipOp> {
  std::vector<std::int64_t> axes;

  const char* name() const override { return "flip"; }
  Form form() const override { return Form::composite; }
  void fields(Fields& show) override { show("axes", axes); }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

struct RollOp final : OpOf<RollOp> {
  std::int64_t shift = 0;
  int axis = 0;

  const char* name() const override { return "roll"; }
  void fields(Fields& show) override { show("shift", shift)("axis", axis); }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

struct TriangleOp final : OpOf<TriangleOp> {
  bool upper = false;
  std::int64_t diagonal = 0;

  const char* name() const override { return upper ? "triu" : "tril"; }
  Form form() const override { return Form::composite; }
  void fields(Fields& show) override { show("upper", upper)("diagonal", diagonal); }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

struct CumsumOp final : OpOf<CumsumOp> {
  int axis = 0;

  const char* name() const override { return "cumsum"; }
  Form form() const override { return Form::composite; }
  void fields(Fields& show) override { show("axis", axis); }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override;
};

}  // namespace torshq::detail
