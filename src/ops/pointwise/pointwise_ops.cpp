#include "ops/pointwise/pointwise_ops.hpp"

#include <cstring>

#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

// The dtype to which the operands from `first` on promote.
DType common_dtype(const PointwiseOp& op, Span<const Value*> values, std::size_t first) {
  DType common = DType::boolean;
  for (std::size_t place = first; place < values.size(); ++place) {
    if (values[place] != nullptr) common = promoted(common, values[place]->dtype);
  }
  for (std::size_t place = first; place < values.size() && !is_floating(common); ++place) {
    if (values[place] != nullptr) continue;
    if (!op.scalars[place]->is_integer()) return DType::f32;
    if (common == DType::boolean) common = DType::i64;
  }
  return op.rule->gives == PointwiseRule::Gives::floating && !is_floating(common) ? DType::f32 : common;
}

// So that positions + offset can index without being read.
std::optional<IntegerBounds> bounds_of_sum(const PointwiseOp& op, Span<const Value*> values) {
  constexpr std::int64_t kSafe = INT32_MAX / 2;
  if (std::strcmp(op.name(), "add") != 0) return std::nullopt;
  IntegerBounds sum;
  for (std::size_t place = 0; place < values.size(); ++place) {
    const std::optional<IntegerBounds> term =
        values[place] != nullptr ? values[place]->buffer->bounds
                                 : IntegerBounds{op.scalars[place]->integer(), op.scalars[place]->integer()};
    if (!term || term->lo < -kSafe || term->hi > kSafe) return std::nullopt;
    sum = {sum.lo + term->lo, sum.hi + term->hi};
  }
  return sum;
}

template <class... Operands>
Tensor apply_rule(const PointwiseRule& rule, const Operands&... operands) {
  PointwiseOp op(rule);
  std::size_t place = 0;
  for (const TensorOrScalar* operand : {&operands...}) {
    if (operand->is_scalar()) op.scalars[place] = operand->scalar();
    ++place;
  }
  if ((operands.is_scalar() && ...)) fail(rule.name, ": at least one operand must be a tensor");
  return apply_one(op, {operands.tensor()...});
}

}  // namespace

void PointwiseOp::lower(Lowering& call) const {
  const Value* slots[3] = {};
  const Span<const Value*> values(slots, call.inputs.size());
  for (std::size_t place = 0; place < values.size(); ++place) {
    if (!scalars[place]) slots[place] = &call.value(place);
  }
  const std::size_t first = rule->gives == PointwiseRule::Gives::selected ? 1 : 0;
  const DType common = common_dtype(*this, values, first);

  MapBuilder map(values);
  PointwiseOperands operands{*this, {}, {}, {}};
  for (std::size_t place = 0; place < values.size(); ++place) {
    Expr& operand = place == 0 ? operands.a : place == 1 ? operands.b : operands.c;
    if (values[place] == nullptr) {
      // A comparison rounds the number as the tensor's elements were rounded, so that an f16 0.1 equals 0.1.
      const DType real = rule->gives == PointwiseRule::Gives::boolean ? common : DType::f32;
      operand = map.constant(*scalars[place], is_floating(common) ? real : DType::i64);
    } else {
      operand = map.load(*values[place]);
      if (place >= first && is_floating(common) && !is_floating(operand.type)) operand = cast(operand, DType::f32);
    }
  }
  const Expr element = rule->lower(operands);
  Value result = map.store(cast(element, rule->gives == PointwiseRule::Gives::boolean ? DType::boolean : common));
  if (in_integer_lane(result.dtype)) result.buffer->bounds = bounds_of_sum(*this, values);
  if (call.differentiated && saved_as != DType::f32) call.keep(map.store(cast(operands.a, saved_as)));
  map.submit();
  call.give(std::move(result));
}

bool PointwiseOp::saves_input(std::size_t input, Span<bool> needs) const {
  for (std::size_t place = 0; saved_as == DType::f32 && place < needs.size(); ++place) {
    if (needs[place] && (rule->saves[place] >> input & 1U) != 0) return true;
  }
  return false;
}

bool PointwiseOp::saves_results() const {
  return ((rule->saves[0] | rule->saves[1] | rule->saves[2]) & PointwiseRule::kResult) != 0;
}

void PointwiseOp::derive(Derivation& step) const {
  for (std::size_t input = 0; input < step.input_count(); ++input) {
    if (!step.needs(input)) continue;
    const Tensor gradient = rule->derive({*this, step, input, step.grad()});
    if (gradient.defined()) step.add(input, gradient);
  }
}

Tensor PointwiseStep::x() const { return op.saved_as == DType::f32 ? step.input(0) : step.field(0).to(DType::f32); }

TensorOrScalar PointwiseStep::operand(std::size_t position) const {
  return op.scalars[position] ? TensorOrScalar(*op.scalars[position]) : step.input(position);
}

double PointwiseStep::number(std::size_t position) const { return op.scalars[position]->real(); }

Tensor pointwise(const PointwiseRule& rule, const Tensor& x) { return apply_one(PointwiseOp(rule), {&x, 1}); }
Tensor pointwise(const PointwiseRule& rule, const TensorOrScalar& a, const TensorOrScalar& b) {
  return apply_rule(rule, a, b);
}
Tensor pointwise(const PointwiseRule& rule, const TensorOrScalar& a, const TensorOrScalar& b, const TensorOrScalar& c) {
  return apply_rule(rule, a, b, c);
}

}  // namespace torshq::detail
