// Mathematical functions of one operand.
#include "ops/pointwise/pointwise_ops.hpp"
#include "ops/shape/creation.hpp"

namespace torshq {
namespace detail::function_rules {

using Rule = PointwiseRule;
using In = const PointwiseOperands&;
using At = const PointwiseStep&;

template <Opcode kOpcode>
Expr plainly(In v) {
  return unary(kOpcode, v.a);
}
template <Opcode kOpcode>
Expr rounding(In v) {
  return is_floating(v.a.type) ? unary(kOpcode, v.a) : v.a;
}
Expr towards_zero(In v) { return choose(v.a < 0, rounding<Opcode::ceil>(v), rounding<Opcode::floor>(v)); }

constexpr Rule real(const char* name, Expr (*lower)(In), unsigned saves, Tensor (*derive)(At)) {
  return {name, Rule::Gives::floating, lower, {saves}, derive};
}
constexpr Rule any_number(const char* name, Expr (*lower)(In), unsigned saves, Tensor (*derive)(At)) {
  return {name, Rule::Gives::promoted, lower, {saves}, derive};
}
constexpr Rule staircase(const char* name, Expr (*lower)(In)) {
  return any_number(name, lower, Rule::kNothing, [](At d) { return zeros_like(d.g); });
}

constexpr double kLog2OfE = 1.4426950408889634;
constexpr double kLog10OfE = 0.4342944819032518;
constexpr double kErfSlope = 1.1283791670955126;  // 2 / sqrt(pi)

constexpr Rule kNeg = any_number("neg", plainly<Opcode::neg>, Rule::kNothing, [](At d) { return -d.g; });
constexpr Rule kAbs = any_number("abs", plainly<Opcode::abs>, Rule::kA, [](At d) { return d.g * sign(d.x()); });
constexpr Rule kSquare = any_number(
    "square", [](In v) { return v.a * v.a; }, Rule::kA, [](At d) { return d.g * (d.x() * 2); });
constexpr Rule kSign = staircase("sign", plainly<Opcode::sign>);
constexpr Rule kFloor = staircase("floor", rounding<Opcode::floor>);
constexpr Rule kCeil = staircase("ceil", rounding<Opcode::ceil>);
constexpr Rule kRound = staircase("round", rounding<Opcode::round>);
constexpr Rule kTrunc = staircase("trunc", towards_zero);

constexpr Rule kReciprocal = real(
    "reciprocal", [](In v) { return 1 / v.a; }, Rule::kResult, [](At d) { return -d.g * square(d.y()); });
constexpr Rule kSqrt = real("sqrt", plainly<Opcode::sqrt>, Rule::kResult, [](At d) { return d.g / (d.y() * 2); });
constexpr Rule kRsqrt = real(
    "rsqrt", [](In v) { return 1 / unary(Opcode::sqrt, v.a); }, Rule::kResult,
    [](At d) { return d.g * pow(d.y(), 3) * -0.5; });
constexpr Rule kExp = real("exp", plainly<Opcode::exp>, Rule::kResult, [](At d) { return d.g * d.y(); });
constexpr Rule kExpm1 = real("expm1", plainly<Opcode::expm1>, Rule::kA, [](At d) { return d.g * exp(d.x()); });
constexpr Rule kLog = real("log", plainly<Opcode::log>, Rule::kA, [](At d) { return d.g / d.x(); });
constexpr Rule kLog1p = real("log1p", plainly<Opcode::log1p>, Rule::kA, [](At d) { return d.g / (d.x() + 1); });
constexpr Rule kLog2 = real(
    "log2", [](In v) { return unary(Opcode::log, v.a) * kLog2OfE; }, Rule::kA,
    [](At d) { return d.g * kLog2OfE / d.x(); });
constexpr Rule kLog10 = real(
    "log10", [](In v) { return unary(Opcode::log, v.a) * kLog10OfE; }, Rule::kA,
    [](At d) { return d.g * kLog10OfE / d.x(); });
constexpr Rule kSin = real("sin", plainly<Opcode::sin>, Rule::kA, [](At d) { return d.g * cos(d.x()); });
constexpr Rule kCos = real("cos", plainly<Opcode::cos>, Rule::kA, [](At d) { return -d.g * sin(d.x()); });
constexpr Rule kTan = real("tan", plainly<Opcode::tan>, Rule::kResult, [](At d) { return d.g * (square(d.y()) + 1); });
constexpr Rule kAsin =
    real("asin", plainly<Opcode::asin>, Rule::kA, [](At d) { return d.g * rsqrt(1 - square(d.x())); });
constexpr Rule kAcos =
    real("acos", plainly<Opcode::acos>, Rule::kA, [](At d) { return -d.g * rsqrt(1 - square(d.x())); });
constexpr Rule kAtan = real("atan", plainly<Opcode::atan>, Rule::kA, [](At d) { return d.g / (square(d.x()) + 1); });
constexpr Rule kSinh = real(
    "sinh",
    [](In v) {
      const Expr rising = unary(Opcode::expm1, v.a);
      return (rising - unary(Opcode::expm1, -v.a)) * 0.5;
    },
    Rule::kA, [](At d) { return d.g * cosh(d.x()); });
constexpr Rule kCosh = real(
    "cosh",
    [](In v) {
      const Expr rising = unary(Opcode::exp, v.a);
      return (rising + unary(Opcode::exp, -v.a)) * 0.5;
    },
    Rule::kA, [](At d) { return d.g * sinh(d.x()); });
constexpr Rule kTanh =
    real("tanh", plainly<Opcode::tanh>, Rule::kResult, [](At d) { return d.g * (1 - square(d.y())); });
constexpr Rule kErf =
    real("erf", plainly<Opcode::erf>, Rule::kA, [](At d) { return d.g * exp(-square(d.x())) * kErfSlope; });

}  // namespace detail::function_rules

void detail::visit_function_rules(SavedRulesVisitor visit) {
  using namespace function_rules;
  visit({"t", {&kNeg,  &kAbs,   &kSign, &kFloor, &kCeil, &kRound, &kTrunc, &kSquare, &kReciprocal,
               &kSqrt, &kRsqrt, &kExp,  &kExpm1, &kLog,  &kLog1p, &kLog2,  &kLog10,  &kSin,
               &kCos,  &kTan,   &kAsin, &kAcos,  &kAtan, &kSinh,  &kCosh,  &kTanh,   &kErf}});
}

Tensor neg(const Tensor& x) { return pointwise(detail::function_rules::kNeg, x); }
Tensor abs(const Tensor& x) { return pointwise(detail::function_rules::kAbs, x); }
Tensor sign(const Tensor& x) { return pointwise(detail::function_rules::kSign, x); }
Tensor floor(const Tensor& x) { return pointwise(detail::function_rules::kFloor, x); }
Tensor ceil(const Tensor& x) { return pointwise(detail::function_rules::kCeil, x); }
Tensor round(const Tensor& x) { return pointwise(detail::function_rules::kRound, x); }
Tensor trunc(const Tensor& x) { return pointwise(detail::function_rules::kTrunc, x); }
Tensor square(const Tensor& x) { return pointwise(detail::function_rules::kSquare, x); }
Tensor reciprocal(const Tensor& x) { return pointwise(detail::function_rules::kReciprocal, x); }
Tensor sqrt(const Tensor& x) { return pointwise(detail::function_rules::kSqrt, x); }
Tensor rsqrt(const Tensor& x) { return pointwise(detail::function_rules::kRsqrt, x); }
Tensor exp(const Tensor& x) { return pointwise(detail::function_rules::kExp, x); }
Tensor expm1(const Tensor& x) { return pointwise(detail::function_rules::kExpm1, x); }
Tensor log(const Tensor& x) { return pointwise(detail::function_rules::kLog, x); }
Tensor log1p(const Tensor& x) { return pointwise(detail::function_rules::kLog1p, x); }
Tensor log2(const Tensor& x) { return pointwise(detail::function_rules::kLog2, x); }
Tensor log10(const Tensor& x) { return pointwise(detail::function_rules::kLog10, x); }
Tensor sin(const Tensor& x) { return pointwise(detail::function_rules::kSin, x); }
Tensor cos(const Tensor& x) { return pointwise(detail::function_rules::kCos, x); }
Tensor tan(const Tensor& x) { return pointwise(detail::function_rules::kTan, x); }
Tensor asin(const Tensor& x) { return pointwise(detail::function_rules::kAsin, x); }
Tensor acos(const Tensor& x) { return pointwise(detail::function_rules::kAcos, x); }
Tensor atan(const Tensor& x) { return pointwise(detail::function_rules::kAtan, x); }
Tensor sinh(const Tensor& x) { return pointwise(detail::function_rules::kSinh, x); }
Tensor cosh(const Tensor& x) { return pointwise(detail::function_rules::kCosh, x); }
Tensor tanh(const Tensor& x) { return pointwise(detail::function_rules::kTanh, x); }
Tensor erf(const Tensor& x) { return pointwise(detail::function_rules::kErf, x); }

}  // namespace torshq
