// Pointwise ops differ so little that each is one record, a PointwiseRule, which one Op class carries out.
#pragma once
#include <optional>

#include "ops/pointwise/pointwise.hpp"
#include "tensor/map_builder.hpp"
#include "tensor/op.hpp"

namespace torshq::detail {

struct PointwiseOp;

// What a rule's lowering sees.
struct PointwiseOperands {
  const PointwiseOp& op;
  Expr a, b, c;

  Expr number(Scalar value) const { return constant_like(a, value); }
};

// What a rule's derivative sees. Only what the rule saves may be asked for.
struct PointwiseStep {
  const PointwiseOp& op;
  Derivation& step;
  std::size_t input;  // whose gradient is wanted
  const Tensor& g;

  Tensor x() const;
  const Tensor& y() const { return step.result(0); }
  TensorOrScalar operand(std::size_t position) const;
  double number(std::size_t position) const;  // of an operand that is a scalar
};

struct PointwiseRule {
  enum class Gives {
    promoted,  // the operands' common dtype
    floating,  // the same, but f32 for integers
    boolean,
    selected,  // the common dtype of all but the first operand
  };
  // What each operand's gradient needs.
  enum Saves : unsigned { kNothing = 0, kA = 1, kB = 2, kC = 4, kResult = 8 };

  const char* name;
  Gives gives;
  Expr (*lower)(const PointwiseOperands& operands);
  unsigned saves[3];
  Tensor (*derive)(const PointwiseStep& at);  // null: no gradient flows. An undefined result is zero
};

// The rules that a saved graph may name. Each operand is a (t)ensor, a (n)umber or (e)ither.
struct SavedRules {
  const char* operands;
  Span<const PointwiseRule*> rules;
};
using SavedRulesVisitor = FunctionRef<void(const SavedRules&)>;
void visit_arithmetic_rules(SavedRulesVisitor visit);
void visit_function_rules(SavedRulesVisitor visit);
void visit_activation_rules(SavedRulesVisitor visit);

// Inputs: up to three operands, undefined where the operand is a scalar.
struct PointwiseOp final : OpOf<PointwiseOp> {
  explicit PointwiseOp(const PointwiseRule& record) : rule(&record) {}

  const PointwiseRule* rule;
  std::optional<Scalar> scalars[3];
  DType saved_as = DType::f32;  // in mixed precision, the 16 bits in which an f32 x waits for the backward pass

  const char* name() const override { return rule->name; }
  void fields(Fields& show) override { show("a", scalars[0])("b", scalars[1])("c", scalars[2]); }
  void lower(Lowering& call) const override;
  bool differentiable() const override { return rule->derive != nullptr; }
  bool saves_input(std::size_t input, Span<bool> needs) const override;
  bool saves_results() const override;
  void derive(Derivation& step) const override;
};

Tensor pointwise(const PointwiseRule& rule, const Tensor& x);
Tensor pointwise(const PointwiseRule& rule, const TensorOrScalar& a, const TensorOrScalar& b);
Tensor pointwise(const PointwiseRule& rule, const TensorOrScalar& a, const TensorOrScalar& b, const TensorOrScalar& c);

// Input: x. The derivative draws the same mask again, so nothing is saved.
struct DropoutOp final : OpOf<DropoutOp> {
  float probability = 0;
  std::uint64_t key = 0;
  Shape order;  // of the axes, in which the mask is drawn

  const char* name() const override { return "dropout"; }
  void lower(Lowering& call) const override;
  void derive(Derivation& step) const override { step.add(0, apply_one(*this, {step.grad()})); }
};

}  // namespace torshq::detail
