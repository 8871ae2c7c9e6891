// Pointwise ops of two or three operands, and predicates.
#include <limits>

#include "ops/pointwise/pointwise_ops.hpp"
#include "ops/shape/creation.hpp"
#include "tensor/hooks.hpp"

namespace torshq {
namespace detail {
namespace arithmetic_rules {

using Rule = PointwiseRule;
using In = const PointwiseOperands&;
using At = const PointwiseStep&;
constexpr unsigned kBoth = Rule::kA | Rule::kB;

// Negative zero too.
Expr has_minus_sign(Expr value) { return value + 1 / value < 0; }

Expr whole_power(Expr base, std::int64_t exponent) {
  if (exponent <= 1) return exponent == 1 ? base : constant_like(base, 1);
  const Expr half = whole_power(base, exponent / 2);
  return exponent % 2 == 0 ? half * half : half * half * base;
}

// By squaring, over six bits: a larger exponent leaves only the powers of 0, 1 and -1 in range, and those go by its
// parity.
Expr power_of_integers(Expr base, Expr exponent) {
  const Expr two = constant_like(exponent, 2), one = constant_like(base, 1);
  const Expr parity = unary(Opcode::abs, binary(Opcode::fmod, exponent, two));
  Expr bits = choose(exponent < 0, parity, choose(exponent < 64, exponent, parity + constant_like(exponent, 62)));
  const Expr vanishes = choose(exponent < 0, unary(Opcode::abs, base), one);
  Expr power = one;
  for (int bit = 0; bit < 6; ++bit) {
    power = choose(binary(Opcode::fmod, bits, two) < 1, power, power * base);
    bits = binary(Opcode::div, bits, two);
    base = base * base;
  }
  return choose(binary(Opcode::equal, vanishes, one), power, constant_like(base, 0));
}

// Where two operands tie, each gets half.
Tensor share_of_extreme(At d, Tensor (*loses)(const TensorOrScalar&, const TensorOrScalar&)) {
  const TensorOrScalar own = d.operand(d.input);
  const TensorOrScalar other = d.operand(1 - d.input);
  return where(loses(own, other), 0, where(eq(own, other), d.g * 0.5, d.g));
}

constexpr Rule kAdd{"add", Rule::Gives::promoted, [](In v) { return v.a + v.b; }, {}, [](At d) { return d.g; }};

constexpr Rule kSub{
    "sub", Rule::Gives::promoted, [](In v) { return v.a - v.b; }, {}, [](At d) { return d.input == 0 ? d.g : -d.g; }};

constexpr Rule kMul{"mul",
                    Rule::Gives::promoted,
                    [](In v) { return v.a * v.b; },
                    {Rule::kB, Rule::kA},
                    [](At d) { return mul(d.g, d.operand(1 - d.input)); }};

constexpr Rule kDiv{"div",
                    Rule::Gives::floating,
                    [](In v) { return v.a / v.b; },
                    {Rule::kB, kBoth},
                    [](At d) {
                      const Tensor scaled = div(d.g, d.operand(1));
                      return d.input == 0 ? scaled : -scaled * div(d.operand(0), d.operand(1));
                    }};

constexpr Rule kTruncDivide{"trunc_divide",
                            Rule::Gives::promoted,
                            [](In v) {
                              const Expr quotient = v.a / v.b;
                              if (!is_floating(quotient.type)) return quotient;
                              return choose(quotient < 0, unary(Opcode::ceil, quotient),
                                            unary(Opcode::floor, quotient));
                            },
                            {},
                            [](At d) { return zeros_like(d.g); }};

constexpr Rule kFmod{"fmod",
                     Rule::Gives::promoted,
                     [](In v) { return binary(Opcode::fmod, v.a, v.b); },
                     {Rule::kNothing, kBoth},
                     [](At d) { return d.input == 0 ? d.g : -d.g * trunc_divide(d.operand(0), d.operand(1)); }};

constexpr Rule kRemainder{"remainder",
                          Rule::Gives::promoted,
                          [](In v) {
                            const Expr rest = binary(Opcode::fmod, v.a, v.b);
                            return choose(unary(Opcode::sign, rest) * unary(Opcode::sign, v.b) < 0, rest + v.b, rest);
                          },
                          {Rule::kNothing, kBoth},
                          [](At d) { return d.input == 0 ? d.g : -d.g * floor(div(d.operand(0), d.operand(1))); }};

constexpr Rule kIntegerPow{"integer_pow",
                           Rule::Gives::promoted,
                           [](In v) { return whole_power(v.a, v.op.scalars[1]->integer()); },
                           {},
                           nullptr};

constexpr Rule kPowOfIntegers{
    "pow_of_integers", Rule::Gives::promoted, [](In v) { return power_of_integers(v.a, v.b); }, {}, nullptr};

constexpr Rule kPow{"pow",
                    Rule::Gives::floating,
                    [](In v) {
                      const double exponent = v.op.scalars[1] ? v.op.scalars[1]->real() : 0;
                      if (exponent == 1 || exponent == 2 || exponent == 3) {
                        return whole_power(v.a, static_cast<std::int64_t>(exponent));
                      }
                      return exponent == 0.5 ? unary(Opcode::sqrt, v.a) : binary(Opcode::pow, v.a, v.b);
                    },
                    {kBoth, kBoth},
                    [](At d) {
                      const TensorOrScalar base = d.operand(0);
                      const TensorOrScalar exponent = d.operand(1);
                      if (exponent.is_scalar()) {
                        return d.number(1) == 0 ? zeros_like(d.g) : d.g * pow(base, d.number(1) - 1) * d.number(1);
                      }
                      const Tensor& e = exponent.tensor();
                      if (d.input == 0) return where(e == 0, 0, d.g * e * pow(base, e - 1));
                      const Tensor b = base.is_scalar() ? full_like(e, base.scalar()) : base.tensor();
                      return where(logical_and(b == 0, e >= 0), 0, d.g * pow(b, e) * log(b));
                    }};

constexpr Rule kMinimum{"minimum",
                        Rule::Gives::promoted,
                        [](In v) { return binary(Opcode::min, v.a, v.b); },
                        {kBoth, kBoth},
                        [](At d) { return share_of_extreme(d, gt); }};

constexpr Rule kMaximum{"maximum",
                        Rule::Gives::promoted,
                        [](In v) { return binary(Opcode::max, v.a, v.b); },
                        {kBoth, kBoth},
                        [](At d) { return share_of_extreme(d, lt); }};

// Unlike those two, a clamp gives x the whole gradient where it equals the bound.
constexpr Rule kClampMin{"clamp_min", Rule::Gives::promoted, kMaximum.lower, {kBoth, kBoth}, [](At d) {
                           return where((d.input == 0 ? ge : lt)(d.x(), d.operand(1)), d.g, 0);
                         }};

constexpr Rule kClampMax{"clamp_max", Rule::Gives::promoted, kMinimum.lower, {kBoth, kBoth}, [](At d) {
                           return where((d.input == 0 ? le : gt)(d.x(), d.operand(1)), d.g, 0);
                         }};

constexpr Rule kClamp{"clamp",
                      Rule::Gives::promoted,
                      [](In v) { return binary(Opcode::min, binary(Opcode::max, v.a, v.b), v.c); },
                      {kBoth | Rule::kC, kBoth | Rule::kC, kBoth | Rule::kC},
                      [](At d) {
                        const Tensor raised = maximum(d.x(), d.operand(1));
                        if (d.input == 2) return where(gt(raised, d.operand(2)), d.g, 0);
                        const Tensor chosen = (d.input == 0 ? ge : lt)(d.x(), d.operand(1));
                        return where(logical_and(chosen, le(raised, d.operand(2))), d.g, 0);
                      }};

constexpr Rule kAtan2{
    "atan2",
    Rule::Gives::floating,
    [](In v) {
      const Expr rise = unary(Opcode::abs, v.a);
      const Expr run = unary(Opcode::abs, v.b);
      const Expr acute = unary(Opcode::atan, choose(rise == run, unary(Opcode::sign, run), rise / run));
      const Expr angle = choose(has_minus_sign(v.b), 3.141592653589793 - acute, acute);
      return choose(has_minus_sign(v.a), -angle, angle);
    },
    {kBoth, kBoth},
    [](At d) {
      const TensorOrScalar other = d.operand(1 - d.input);
      const Tensor own = square(d.step.input(d.input));
      const Tensor radius_squared =
          other.is_scalar() ? own + other.scalar().real() * other.scalar().real() : own + square(other.tensor());
      return mul(d.input == 0 ? d.g : -d.g, other) / radius_squared;
    }};

constexpr Rule kWhere{"where",
                      Rule::Gives::selected,
                      [](In v) { return choose(v.a, v.b, v.c); },
                      {Rule::kNothing, Rule::kA, Rule::kA},
                      [](At d) { return d.input == 1 ? where(d.x(), d.g, 0) : where(d.x(), 0, d.g); }};

constexpr Rule predicate(const char* name, Expr (*lower)(In)) {
  return {name, Rule::Gives::boolean, lower, {}, nullptr};
}
Expr truth(Expr value) { return cast(value, DType::boolean); }
Expr magnitude(Expr value) { return unary(Opcode::abs, value); }
constexpr float kEndless = std::numeric_limits<float>::infinity();

constexpr Rule kEq = predicate("eq", [](In v) { return v.a == v.b; });
constexpr Rule kNe = predicate("ne", [](In v) { return v.a != v.b; });
constexpr Rule kLt = predicate("lt", [](In v) { return v.a < v.b; });
constexpr Rule kLe = predicate("le", [](In v) { return v.a <= v.b; });
constexpr Rule kGt = predicate("gt", [](In v) { return v.a > v.b; });
constexpr Rule kGe = predicate("ge", [](In v) { return v.a >= v.b; });
constexpr Rule kAnd = predicate("logical_and", [](In v) { return choose(v.a, truth(v.b), truth(v.a)); });
constexpr Rule kOr = predicate("logical_or", [](In v) { return choose(v.a, truth(v.a), truth(v.b)); });
constexpr Rule kXor = predicate("logical_xor", [](In v) { return truth(v.a) != truth(v.b); });
constexpr Rule kNot = predicate("logical_not", [](In v) { return v.a == 0.0; });
constexpr Rule kIsNan = predicate("isnan", [](In v) { return binary(Opcode::not_equal, v.a, v.a); });
constexpr Rule kIsInf = predicate("isinf", [](In v) { return magnitude(v.a) == kEndless; });
constexpr Rule kIsFinite = predicate("isfinite", [](In v) { return magnitude(v.a) < kEndless; });

void require_boolean(const char* op, const char* what, const Tensor& tensor) {
  const DType dtype = value_of(tensor, op).dtype;
  if (dtype != DType::boolean) fail(op, ": the ", what, " must be boolean, but is ", dtype);
}

}  // namespace arithmetic_rules
}  // namespace detail

void detail::visit_arithmetic_rules(SavedRulesVisitor visit) {
  using namespace arithmetic_rules;
  visit({"ee",
         {&kAdd, &kSub, &kMul, &kDiv, &kTruncDivide, &kFmod, &kRemainder, &kPow, &kMinimum, &kMaximum, &kAtan2, &kEq,
          &kNe, &kLt, &kLe, &kGt, &kGe}});
  visit({"te", {&kClampMin, &kClampMax}});
  visit({"tee", {&kClamp, &kWhere}});
  visit({"tn", {&kIntegerPow}});
  visit({"tt", {&kAnd, &kOr, &kXor, &kPowOfIntegers}});
  visit({"t", {&kNot, &kIsNan, &kIsInf, &kIsFinite}});
}

#define TORSHQ_BINARY(function, rule)                                 \
  Tensor function(const TensorOrScalar& a, const TensorOrScalar& b) { \
    return pointwise(detail::arithmetic_rules::rule, a, b);           \
  }
TORSHQ_BINARY(add, kAdd)
TORSHQ_BINARY(sub, kSub)
TORSHQ_BINARY(mul, kMul)
TORSHQ_BINARY(div, kDiv)
TORSHQ_BINARY(trunc_divide, kTruncDivide)
TORSHQ_BINARY(fmod, kFmod)
TORSHQ_BINARY(remainder, kRemainder)
TORSHQ_BINARY(minimum, kMinimum)
TORSHQ_BINARY(maximum, kMaximum)
TORSHQ_BINARY(eq, kEq)
TORSHQ_BINARY(ne, kNe)
TORSHQ_BINARY(lt, kLt)
TORSHQ_BINARY(le, kLe)
TORSHQ_BINARY(gt, kGt)
TORSHQ_BINARY(ge, kGe)
#undef TORSHQ_BINARY

Tensor pow(const TensorOrScalar& base, const TensorOrScalar& exponent) {
  const auto holds_integers = [](const TensorOrScalar& operand) {
    return !operand.is_scalar() && !is_floating(operand.tensor().dtype()) && operand.tensor().dtype() != DType::boolean;
  };
  if (holds_integers(base) && holds_integers(exponent)) {
    return pointwise(detail::arithmetic_rules::kPowOfIntegers, base, exponent);
  }
  const bool stays_whole = exponent.is_scalar() && exponent.scalar().is_integer() && exponent.scalar().integer() >= 0 &&
                           base.tensor().defined() && !is_floating(base.tensor().dtype());
  return pointwise(stays_whole ? detail::arithmetic_rules::kIntegerPow : detail::arithmetic_rules::kPow, base,
                   exponent);
}

Tensor atan2(const TensorOrScalar& y, const TensorOrScalar& x) {
  return pointwise(detail::arithmetic_rules::kAtan2, y, x);
}
Tensor clamp(const Tensor& x, const TensorOrScalar& lo, const TensorOrScalar& hi) {
  return pointwise(detail::arithmetic_rules::kClamp, x, lo, hi);
}
Tensor clamp_min(const Tensor& x, const TensorOrScalar& lo) {
  return pointwise(detail::arithmetic_rules::kClampMin, x, lo);
}
Tensor clamp_max(const Tensor& x, const TensorOrScalar& hi) {
  return pointwise(detail::arithmetic_rules::kClampMax, x, hi);
}

Tensor where(const Tensor& condition, const TensorOrScalar& a, const TensorOrScalar& b) {
  detail::arithmetic_rules::require_boolean("where", "condition", condition);
  return pointwise(detail::arithmetic_rules::kWhere, condition, a, b);
}

Tensor masked_fill(const Tensor& x, const Tensor& mask, Scalar value) {
  detail::arithmetic_rules::require_boolean("masked_fill", "mask", mask);
  const Shape shape = detail::value_of(x, "masked_fill").shape();
  if (detail::broadcast_shapes("masked_fill", shape, detail::peek_shape(mask)) != shape) {
    detail::fail("masked_fill: a mask of shape ", mask.shape(), " does not broadcast to ", shape);
  }
  // A real number would take the integers that stay through f32.
  if (!is_floating(x.dtype()) && !value.is_integer()) return where(mask, full({}, value, x.dtype(), x.device()), x);
  const Tensor result = where(mask, value, x);
  return result.dtype() == x.dtype() ? result : result.to(x.dtype());
}

Tensor logical_and(const Tensor& a, const Tensor& b) { return pointwise(detail::arithmetic_rules::kAnd, a, b); }
Tensor logical_or(const Tensor& a, const Tensor& b) { return pointwise(detail::arithmetic_rules::kOr, a, b); }
Tensor logical_xor(const Tensor& a, const Tensor& b) { return pointwise(detail::arithmetic_rules::kXor, a, b); }
Tensor logical_not(const Tensor& x) { return pointwise(detail::arithmetic_rules::kNot, x); }
Tensor isnan(const Tensor& x) { return pointwise(detail::arithmetic_rules::kIsNan, x); }
Tensor isinf(const Tensor& x) { return pointwise(detail::arithmetic_rules::kIsInf, x); }
Tensor isfinite(const Tensor& x) { return pointwise(detail::arithmetic_rules::kIsFinite, x); }

}  // namespace torshq
