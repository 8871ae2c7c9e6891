// Pointwise ops, conversions, reductions and new tensors, in ONNX.
#include <cstring>

#include "onnx/export/translation.hpp"
#include "ops/pointwise/pointwise_ops.hpp"
#include "ops/pointwise/reduction_ops.hpp"
#include "ops/shape/creation_ops.hpp"
#include "tensor/conversion_ops.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

struct PointwiseFormula {
  const char* op;
  const char* formula;
  const char* for_integers = nullptr;  // where it differs
};

constexpr PointwiseFormula kPointwiseFormulas[] = {
    {"add", "Add(a, b)"},
    {"sub", "Sub(a, b)"},
    {"mul", "Mul(a, b)"},
    {"div", "Div(a, b)"},
    {"trunc_divide", "Mul(Sign(Div(a, b)), Floor(Abs(Div(a, b))))",
     "Mul(Div(a, Where(Equal(b, 0), 1, b)), Abs(Sign(b)))"},
    {"fmod", "Fmod(a, b)", "Mul(Sign(a), Mod(Abs(a), Max(Abs(b), 1)))"},
    {"remainder", "Where(Less(Mul(Sign(Fmod(a, b)), Sign(b)), 0), Add(Fmod(a, b), b), Fmod(a, b))",
     "Mod(a, Where(Equal(b, 0), 1, b))"},
    {"pow", "Pow(a, b)"},
    {"integer_pow", "Pow(a, b)"},
    {"pow_of_integers", "Pow(a, b)"},
    {"minimum", "Min(a, b)"},
    {"maximum", "Max(a, b)"},
    {"clamp_min", "Max(a, b)"},
    {"clamp_max", "Min(a, b)"},
    {"clamp", "Min(Max(a, b), c)"},
    {"atan2",
     "Add(Atan(Div(a, Where(And(Equal(a, 0), Equal(b, 0)), 1, b))), "
     "Where(Less(b, 0), Where(Less(a, 0), -3.141592653589793, 3.141592653589793), 0))"},
    {"where", "Where(a, b, c)"},
    {"eq", "Equal(a, b)"},
    {"ne", "Not(Equal(a, b))"},
    {"lt", "Less(a, b)"},
    {"le", "LessOrEqual(a, b)"},
    {"gt", "Greater(a, b)"},
    {"ge", "GreaterOrEqual(a, b)"},
    {"logical_and", "And(a, b)"},
    {"logical_or", "Or(a, b)"},
    {"logical_xor", "Xor(a, b)"},
    {"logical_not", "Not(a)"},
    {"isnan", "IsNaN(Float(a))"},
    {"isinf", "IsInf(Float(a))"},
    {"isfinite", "Not(Or(IsNaN(Float(a)), IsInf(Float(a))))"},
    {"neg", "Neg(a)"},
    {"abs", "Abs(a)"},
    {"square", "Mul(a, a)"},
    {"sign", "Sign(a)"},
    {"floor", "Floor(a)", "a"},
    {"ceil", "Ceil(a)", "a"},
    {"round", "Round(a)", "a"},
    {"trunc", "Mul(Sign(a), Floor(Abs(a)))", "a"},
    {"reciprocal", "Reciprocal(a)"},
    {"sqrt", "Sqrt(a)"},
    {"rsqrt", "Reciprocal(Sqrt(a))"},
    {"exp", "Exp(a)"},
    // Near 0 the plain forms lose their digits, and the series has them.
    {"expm1", "Where(Less(Abs(a), 0.01), Mul(a, Add(1, Mul(a, Add(0.5, Div(a, 6))))), Sub(Exp(a), 1))"},
    {"log1p", "Where(Less(Abs(a), 0.01), Mul(a, Sub(1, Mul(a, Sub(0.5, Div(a, 3))))), Log(Add(a, 1)))"},
    {"log", "Log(a)"},
    {"log2", "Mul(Log(a), 1.4426950408889634)"},
    {"log10", "Mul(Log(a), 0.4342944819032518)"},
    {"sin", "Sin(a)"},
    {"cos", "Cos(a)"},
    {"tan", "Tan(a)"},
    {"asin", "Asin(a)"},
    {"acos", "Acos(a)"},
    {"atan", "Atan(a)"},
    {"sinh", "Sinh(a)"},
    {"cosh", "Cosh(a)"},
    {"tanh", "Tanh(a)"},
    {"erf", "Erf(a)"},
    {"relu", "Relu(a)", "Max(a, 0)"},
    {"hardtanh", "Clip(a, b, c)"},
    {"leaky_relu", "PRelu(a, b)"},
    {"elu", "Where(Greater(a, 0), a, Mul(Elu(a), b))"},
    {"selu", "Selu(a)"},
    {"gelu", "Gelu(a)"},
    {"gelu_tanh", "GeluTanh(a)"},
    {"silu", "Mul(a, Sigmoid(a))"},
    {"mish", "Mish(a)"},
    {"sigmoid", "Sigmoid(a)"},
    {"logsigmoid", "Neg(Softplus(Neg(a)))"},
    {"hardsigmoid", "Div(Clip(Add(a, 3), 0, 6), 6)"},
    {"hardswish", "HardSwish(a)"},
    {"softplus", "Softplus(a)"},
    {"softsign", "Softsign(a)"},
};

Element operand_type(const PointwiseOp& op, const OpExport& call) {
  if (std::strncmp(op.name(), "logical_", 8) == 0) return Element::boolean;
  bool real = is_floating(call.type(OpExport::kResult).dtype);
  for (std::size_t place = 0; op.rule->gives == PointwiseRule::Gives::boolean && place < call.node.inputs.size();
       ++place) {
    real = real || (op.scalars[place] ? !op.scalars[place]->is_integer() : is_floating(call.type(place).dtype));
  }
  return real ? Element::f32 : Element::i64;
}

Wire pointwise_operand(const PointwiseOp& op, OpExport& call, std::size_t place, Element type) {
  if (place == 0 && op.rule->gives == PointwiseRule::Gives::selected) return call.input(0, Element::boolean);
  if (!op.scalars[place]) return call.input(place, type);
  return call.scalar(place == 0 ? "a" : place == 1 ? "b" : "c", *op.scalars[place], type);
}

// So that bytes wrap around as they do here.
Wire narrowed_to_result(OpExport& call, const Wire& value) {
  return call.out.cast(value, element_of_dtype(call.type(OpExport::kResult).dtype));
}

Wire translate_pointwise(const PointwiseOp& op, OpExport& call) {
  const Element type = operand_type(op, call);
  std::vector<Wire> operands;
  for (std::size_t place = 0; place < call.node.inputs.size(); ++place) {
    operands.push_back(pointwise_operand(op, call, place, type));
  }
  for (const PointwiseFormula& entry : kPointwiseFormulas) {
    if (std::strcmp(entry.op, op.name()) != 0) continue;
    const bool differs = type == Element::i64 && entry.for_integers != nullptr;
    const Wire result = call.out.formula(differs ? entry.for_integers : entry.formula, operands);
    return dtype_size(call.type(OpExport::kResult).dtype) == 1 ? narrowed_to_result(call, result) : result;
  }
  return call.refuse("ONNX has no such op");
}

Wire reduce_keeping_axes(const ReduceOp& op, OpExport& call, const Wire& x, const std::vector<std::int64_t>& axes) {
  using Kind = ReduceOp::Kind;
  Writer& out = call.out;
  const Wire along = out.integers(axes);
  if (op.kind == Kind::argmax || op.kind == Kind::argmin) {
    return out.node(op.kind == Kind::argmax ? "ArgMax" : "ArgMin", {x}, {{"axis", axes[0]}});
  }
  if (op.kind == Kind::any || op.kind == Kind::all) {
    const Wire truths = out.cast(out.cast(x, Element::boolean), Element::i64);
    return out.formula(op.kind == Kind::any ? "Greater(ReduceSum(a, b), 0)" : "Equal(ReduceSum(Sub(1, a), b), 0)",
                       {truths, along});
  }
  if (op.kind == Kind::variance || op.kind == Kind::stddev) {
    const Wire variance = out.formula(
        "Div(ReduceSumSquare(Sub(a, ReduceMean(a, b)), b), Max(Sub(Float(ReduceProd(Gather(Shape(a), b))), c), 0))",
        {x, along, out.number(op.correction)});
    return op.kind == Kind::stddev ? out.node("Sqrt", {variance}) : variance;
  }
  constexpr const char* kOps[] = {"Sum", "Prod", "Mean", "", "", "L2", "LogSumExp", "Max", "Min"};
  return out.node(text("Reduce", kOps[static_cast<int>(op.kind)]), {x, along});
}

Wire translate_reduction(const ReduceOp& op, OpExport& call) {
  Writer& out = call.out;
  // To ONNX no axes mean all, so a reduction over none goes over a new one.
  const std::vector<std::int64_t> axes = op.axes != 0 ? axes_in(op.axes, call.rank(0)) : std::vector<std::int64_t>{-1};
  const Wire x = op.axes != 0 ? call.numbers(0) : out.node("Unsqueeze", {call.numbers(0), out.integers(axes)});
  const Wire reduced = reduce_keeping_axes(op, call, x, axes);
  return op.keepdim && op.axes != 0 ? reduced : out.node("Squeeze", {reduced, out.integers(axes)});
}

Wire translate_fill(const FillOp& op, OpExport& call) {
  using Pattern = FillOp::Pattern;
  Writer& out = call.out;
  const Element type = is_floating(op.dtype) ? Element::f32 : Element::i64;
  if (op.pattern >= Pattern::uniform) return call.refuse("it is random, in eval() too");
  const Wire shape = call.sizes("shape");
  if (op.pattern == Pattern::identity)
    return out.formula("Equal(Unsqueeze(a, b), a)", {call.counting_to(call.size("shape")), out.integers({1})});
  const Wire first = call.scalar("first", op.first, type), last = call.scalar("last", op.last, type);
  if (op.pattern == Pattern::constant) return out.node("Expand", {narrowed_to_result(call, first), shape});
  const Wire places = out.cast(call.counting_to(shape), type);
  if (op.pattern == Pattern::ramp)
    return out.formula("Add(Mul(a, b), c)", {places, call.scalar("step", op.step, type), first});
  return out.formula("Add(Mul(a, Div(Sub(c, b), Max(Sub(d, 1), 1))), b)", {places, first, last, out.cast(shape, type)});
}

}  // namespace

std::vector<Wire> translate_arithmetic(OpExport& call) {
  const Op& op = call.op();
  if (const auto* pointwise = op.as<PointwiseOp>()) return {translate_pointwise(*pointwise, call)};
  if (const auto* reduction = op.as<ReduceOp>()) return {translate_reduction(*reduction, call)};
  if (const auto* fill = op.as<FillOp>()) return {translate_fill(*fill, call)};
  if (op.as<CastOp>() != nullptr) return {narrowed_to_result(call, call.input(0))};
  if (op.as<IdentityOp>() != nullptr || op.as<DetachOp>() != nullptr || op.as<TransferOp>() != nullptr) {
    return {call.input(0)};
  }
  if (op.as<DropoutOp>() != nullptr) return {call.refuse("it is random, in eval() too")};
  return {};
}

}  // namespace torshq::detail::onnx::exporting
