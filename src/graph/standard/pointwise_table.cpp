// Ops that work element by element.
#include <algorithm>
#include <cmath>

#include "graph/node_call.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

// clang-format off
enum class Pairing {
  plus, minus, times, over, modulo, c_modulo, least, greatest,
  same, below, at_most, above, at_least, both, either, one_of  // these give booleans
};
// clang-format on

bool is_host_dtype(DType dtype) { return dtype == DType::boolean || dtype_size(dtype) >= 4; }

template <class Number>
Scalar ordered(Pairing pairing, Number a, Number b) {
  switch (pairing) {
    case Pairing::least: return b != b ? b : std::min(a, b);
    case Pairing::greatest: return b != b ? b : std::max(a, b);
    case Pairing::same: return a == b;
    case Pairing::below: return a < b;
    case Pairing::at_most: return a <= b;
    case Pairing::above: return a > b;
    case Pairing::at_least: return a >= b;
    case Pairing::both: return a != 0 && b != 0;
    case Pairing::either: return a != 0 || b != 0;
    default: return (a != 0) != (b != 0);
  }
}

template <class Number>
Number with_sign_of(Number divisor, Number rest) {
  return rest != 0 && (rest < 0) != (divisor < 0) ? rest + divisor : rest;
}

// As the kernels do: it wraps around, and gives 0 for a divisor of 0.
Scalar paired_integers(Pairing pairing, std::int64_t a, std::int64_t b) {
  const auto left = static_cast<std::uint64_t>(a), right = static_cast<std::uint64_t>(b);
  const bool divides = b != 0 && b != -1;
  switch (pairing) {
    case Pairing::plus: return left + right;
    case Pairing::minus: return left - right;
    case Pairing::times: return left * right;
    case Pairing::over: return divides ? a / b : static_cast<std::int64_t>(left * right);
    case Pairing::modulo: return divides ? with_sign_of(b, a % b) : 0;
    case Pairing::c_modulo: return divides ? a % b : 0;
    default: return ordered(pairing, a, b);
  }
}

Scalar paired_reals(Pairing pairing, float a, float b) {
  switch (pairing) {
    case Pairing::plus: return a + b;
    case Pairing::minus: return a - b;
    case Pairing::times: return a * b;
    case Pairing::over: return a / b;
    case Pairing::modulo: return with_sign_of(b, std::fmod(a, b));
    case Pairing::c_modulo: return std::fmod(a, b);
    default: return ordered(pairing, a, b);
  }
}

// The shape to which these broadcast, if all are known and each has it or is a single number.
std::optional<Shape> common_known_shape(Span<const Numbers*> operands) {
  Shape shape;
  for (const Numbers* operand : operands) {
    if (operand == nullptr || !is_host_dtype(operand->dtype)) return std::nullopt;
    shape = broadcast_shapes("broadcast", shape, operand->shape);
  }
  for (const Numbers* operand : operands) {
    if (operand->values.size() != 1 && operand->shape.numel() != shape.numel()) return std::nullopt;
  }
  return shape;
}

Scalar element_of(const Numbers* numbers, std::int64_t index) {
  return numbers->values[numbers->values.size() == 1 ? 0 : static_cast<std::size_t>(index)];
}

// A known number becomes part of the kernel, if `other` alone gives the result its shape and dtype.
bool is_number_beside(const GraphValue& operand, const GraphValue& other) {
  return operand.known != nullptr && operand.known->values.size() == 1 && operand.dtype() == other.dtype() &&
         operand.dtype() != DType::boolean && operand.shape().rank() <= other.shape().rank();
}

struct OperandPair {
  OperandPair(Device device, const GraphValue& first, const GraphValue& second)
      : b(is_number_beside(second, first) ? TensorOrScalar(second.known->values[0]) : tensor_on(device, second)),
        a(!b.is_scalar() && is_number_beside(first, second) ? TensorOrScalar(first.known->values[0])
                                                            : tensor_on(device, first)) {}
  TensorOrScalar b, a;
};

GraphValue paired(Pairing pairing, Device device, const GraphValue& first, const GraphValue& second) {
  const DType dtype = first.dtype();
  const Numbers *left = first.known.get(), *right = second.known.get();
  if (const std::optional<Shape> shape = common_known_shape({left, right}); shape && dtype == second.dtype()) {
    Numbers result{pairing >= Pairing::same ? DType::boolean : dtype, *shape, {}};
    for (std::int64_t index = 0; index < shape->numel(); ++index) {
      const Scalar a = element_of(left, index), b = element_of(right, index);
      const Scalar value = is_floating(dtype)
                               ? paired_reals(pairing, static_cast<float>(a.real()), static_cast<float>(b.real()))
                               : paired_integers(pairing, a.integer(), b.integer());
      result.values.push_back(held_as(result.dtype, value));
    }
    return known_value(std::move(result));
  }
  if (pairing >= Pairing::both) {
    const auto logic = pairing == Pairing::both ? logical_and : pairing == Pairing::either ? logical_or : logical_xor;
    return {logic(tensor_on(device, first), tensor_on(device, second))};
  }
  using Function = Tensor (*)(const TensorOrScalar&, const TensorOrScalar&);
  constexpr Function kFunctions[] = {torshq::add,  torshq::sub,     torshq::mul,     torshq::div, torshq::remainder,
                                     torshq::fmod, torshq::minimum, torshq::maximum, torshq::eq,  torshq::lt,
                                     torshq::le,   torshq::gt,      torshq::ge};
  const bool truncates = pairing == Pairing::over && !is_floating(dtype);
  const OperandPair pair(device, first, second);
  return {(truncates ? trunc_divide : kFunctions[static_cast<std::size_t>(pairing)])(pair.a, pair.b)};
}

GraphValue paired_in_turn(const NodeCall& call, Pairing pairing) {
  GraphValue result = call.operand(0);
  for (std::size_t position = 1; position < call.input_count(); ++position) {
    result = paired(pairing, call.device, result, call.operand(position));
  }
  return result;
}

template <Pairing kPairing>
void run_paired(NodeCall& call) {
  call.give(paired_in_turn(call, kPairing));
}

void run_mod(NodeCall& call) {
  call.give(paired_in_turn(call, call.integer("fmod") != 0 ? Pairing::c_modulo : Pairing::modulo));
}

void run_mean(NodeCall& call) {
  call.give(tensor_on(call.device, paired_in_turn(call, Pairing::plus)) / call.input_count());
}

void run_pow(NodeCall& call) {
  const Tensor base = call.input(0);
  const Numbers* exponent = call.known(1);
  const bool is_number = exponent != nullptr && exponent->values.size() == 1 && exponent->shape.rank() <= base.rank();
  if (is_floating(base.dtype()) || !is_floating(call.dtype(1))) {
    const bool is_plain = is_number && (is_floating(base.dtype()) || exponent->values[0].integer() >= 0);
    const Tensor power = torshq::pow(base, is_plain ? TensorOrScalar(exponent->values[0]) : call.input(1));
    return call.give(in_dtype(power, base.dtype()));
  }
  // An f32 would not hold an integer's real power, so that is made on the host.
  const Shape shape = broadcast_shapes("pow", base.shape(), call.shape(1));
  Integers values = expand(base, shape).to_vector<std::int64_t>();
  const std::vector<double> powers = expand(call.input(1), shape).to_vector<double>();
  for (std::size_t at = 0; at < values.size(); ++at) {
    const double power = std::pow(static_cast<double>(values[at]), powers[at]);
    if (!(std::fabs(power) <= 0x1p53)) fail(values[at], " to the power ", powers[at], " is no integer up to 2^53");
    values[at] = static_cast<std::int64_t>(power);
  }
  call.give(in_dtype(index_tensor(values, shape, call.device), base.dtype()));
}

void run_where(NodeCall& call) {
  const Numbers *condition = call.known(0), *yes = call.known(1), *no = call.known(2);
  if (const std::optional<Shape> shape = common_known_shape({condition, yes, no}); shape && yes->dtype == no->dtype) {
    Numbers result{yes->dtype, *shape, {}};
    for (std::int64_t index = 0; index < shape->numel(); ++index) {
      result.values.push_back(element_of(element_of(condition, index).real() != 0 ? yes : no, index));
    }
    return call.give(std::move(result));
  }
  const OperandPair pair(call.device, call.operand(1), call.operand(2));
  call.give(where(call.input(0), pair.a, pair.b));
}

// False, with nothing given, unless the first input is known.
bool give_each_known(NodeCall& call, DType dtype, Scalar (*function)(Scalar)) {
  const Numbers* x = call.known(0);
  if (x == nullptr || !is_host_dtype(x->dtype) || !is_host_dtype(dtype)) return false;
  Numbers result{dtype, x->shape, {}};
  for (const Scalar value : x->values) result.values.push_back(held_as(dtype, function(value)));
  call.give(std::move(result));
  return true;
}

Scalar negated_number(Scalar x) { return x.is_integer() ? paired_integers(Pairing::minus, 0, x.integer()) : -x.real(); }
Scalar absolute_number(Scalar x) { return std::signbit(x.real()) ? negated_number(x) : x; }
Scalar root_of_number(Scalar x) { return std::sqrt(x.real()); }
Scalar floor_of_number(Scalar x) { return x.is_integer() ? x : std::floor(x.real()); }
Scalar ceiling_of_number(Scalar x) { return x.is_integer() ? x : std::ceil(x.real()); }
Scalar inverse_of_number(Scalar x) { return 1 / x.real(); }
Scalar is_number_zero(Scalar x) { return x.real() == 0; }

template <Tensor (*kFunction)(const Tensor&)>
void run_each(NodeCall& call) {
  call.give(kFunction(call.input(0)));
}

template <Tensor (*kFunction)(const Tensor&), Scalar (*kOnHost)(Scalar)>
void run_each_anywhere(NodeCall& call) {
  if (!give_each_known(call, call.dtype(0), kOnHost)) call.give(kFunction(call.input(0)));
}

void give_cast(NodeCall& call, DType dtype) {
  if (call.dtype(0) == dtype) return call.give(GraphValue{call.operand(0).tensor, call.operand(0).known});
  if (!give_each_known(call, dtype, [](Scalar x) { return x; })) call.give(call.input(0).to(dtype));
}

void run_cast(NodeCall& call) { give_cast(call, holding_dtype(static_cast<Element>(call.integer("to"))).value()); }

std::string cast_refusal(const Node& node) {
  const auto type = static_cast<Element>(node.find("to")->integers[0]);
  return dtype_of(type) || type == Element::f64 ? "" : "a cast to " + element_name(type);
}

void run_cast_like(NodeCall& call) {
  if (call.operand(1).four_bits) fail("a cast to a 4-bit type is not supported");
  give_cast(call, call.dtype(1));
}

void run_clip(NodeCall& call) {
  const auto is_bound = [&](std::size_t position) {
    return call.has(position) && is_number_beside(call.operand(position), call.operand(0));
  };
  Tensor x = call.input(0);
  if (is_floating(x.dtype()) && is_bound(1) && is_bound(2) && call.number(1).real() == 0 &&
      call.number(2).real() == 6) {
    return call.give(relu6(x));
  }
  if (call.has(1)) x = clamp_min(x, is_bound(1) ? TensorOrScalar(call.number(1)) : call.input(1));
  if (call.has(2)) x = clamp_max(x, is_bound(2) ? TensorOrScalar(call.number(2)) : call.input(2));
  call.give(x);
}

void run_is_inf(NodeCall& call) {
  const Tensor x = call.input(0);
  Tensor found = torshq::isinf(x);
  if (call.integer("detect_negative", 1) == 0) found = logical_and(found, x > 0);
  if (call.integer("detect_positive", 1) == 0) found = logical_and(found, x < 0);
  call.give(found);
}

void run_prelu(NodeCall& call) {
  const Tensor x = call.input(0);
  call.give(where(x < 0, x * call.input(1), x));
}

void run_selu(NodeCall& call) {
  call.give(elu(call.input(0), call.real("alpha", 1.67326319F)) * call.real("gamma", 1.05070102F));
}

void run_celu(NodeCall& call) {
  const float alpha = call.real("alpha", 1);
  const Tensor x = call.input(0);
  call.give(relu(x) + clamp_max(torshq::expm1(x / alpha) * alpha, 0));
}

void run_thresholded_relu(NodeCall& call) {
  const Tensor x = call.input(0);
  call.give(where(x > call.real("alpha", 1), x, 0));
}

void run_hard_sigmoid(NodeCall& call) {
  call.give(clamp(call.input(0) * call.real("alpha", 0.2F) + call.real("beta", 0.5F), 0, 1));
}

void run_swish(NodeCall& call) {
  const float alpha = call.real("alpha", 1);
  const Tensor x = call.input(0);
  call.give(alpha == 1 ? silu(x) : x * sigmoid(x * alpha));
}

void run_gelu(NodeCall& call) {
  call.give(gelu(call.input(0), call.string("approximate", "none") == "tanh" ? GeluForm::tanh : GeluForm::exact));
}

void run_dropout(NodeCall& call) {
  if (call.number(2).real() != 0 && call.number(1, 0.5).real() != 0) {
    fail("training mode is not supported; export the model in eval()");
  }
  call.give(call.operand(0));
  if (call.wants(1)) call.give(full(call.shape(0), 1, DType::boolean, call.device), 1);
}

// These keep a small relative error near 0 or 1, and do not overflow.
Tensor inverse_sinh(const Tensor& x) {
  const Tensor size = torshq::abs(in_dtype(x, DType::f32));
  const Tensor moderate = torshq::log1p(size + square(size) / (torshq::sqrt(square(size) + 1) + 1));
  return in_dtype(torshq::sign(x) * where(size > 1e4, torshq::log(size) + std::log(2.0), moderate), x.dtype());
}
Tensor inverse_cosh(const Tensor& x) {
  return in_dtype(inverse_sinh(torshq::sqrt((in_dtype(x, DType::f32) - 1) / 2)) * 2, x.dtype());
}
Tensor inverse_tanh(const Tensor& x) { return (torshq::log1p(x) - torshq::log1p(-x)) / 2; }

Tensor flipped_bits(const Tensor& x) { return (x.dtype() == DType::u8 ? 255 : -1) - x; }

constexpr StandardOp kPointwiseStandardOps[] = {
    {"Add", run_paired<Pairing::plus>, 2, 2},
    {"Sub", run_paired<Pairing::minus>, 2, 2},
    {"Mul", run_paired<Pairing::times>, 2, 2},
    {"Div", run_paired<Pairing::over>, 2, 2},
    {"Mod", run_mod, 2, 2, "fmod=0|1"},
    {"Pow", run_pow, 2, 2},
    {"Sum", run_paired<Pairing::plus>, 1, StandardOp::kMany},
    {"Mean", run_mean, 1, StandardOp::kMany},
    {"Min", run_paired<Pairing::least>, 1, StandardOp::kMany},
    {"Max", run_paired<Pairing::greatest>, 1, StandardOp::kMany},
    {"Equal", run_paired<Pairing::same>, 2, 2},
    {"Less", run_paired<Pairing::below>, 2, 2},
    {"LessOrEqual", run_paired<Pairing::at_most>, 2, 2},
    {"Greater", run_paired<Pairing::above>, 2, 2},
    {"GreaterOrEqual", run_paired<Pairing::at_least>, 2, 2},
    {"And", run_paired<Pairing::both>, 2, 2},
    {"Or", run_paired<Pairing::either>, 2, 2},
    {"Xor", run_paired<Pairing::one_of>, 2, 2},
    {"Where", run_where, 3, 3},
    {"Clip", run_clip, 1, 3},
    // saturate and round_mode concern only the 8-bit floats.
    {"Cast", run_cast, 1, 1, "!to saturate round_mode:s", 1, cast_refusal},
    {"CastLike", run_cast_like, 2, 2, "saturate round_mode:s"},
    {"Not", run_each_anywhere<logical_not, is_number_zero>},
    {"Neg", run_each_anywhere<neg, negated_number>},
    {"Abs", run_each_anywhere<torshq::abs, absolute_number>},
    {"Sqrt", run_each_anywhere<torshq::sqrt, root_of_number>},
    {"Floor", run_each_anywhere<torshq::floor, floor_of_number>},
    {"Ceil", run_each_anywhere<torshq::ceil, ceiling_of_number>},
    {"Reciprocal", run_each_anywhere<reciprocal, inverse_of_number>},
    {"Round", run_each<torshq::round>},
    {"Sign", run_each<torshq::sign>},
    {"Exp", run_each<torshq::exp>},
    {"Expm1", run_each<torshq::expm1>},
    {"Log", run_each<torshq::log>},
    {"Log1p", run_each<torshq::log1p>},
    {"Sin", run_each<torshq::sin>},
    {"Cos", run_each<torshq::cos>},
    {"Tan", run_each<torshq::tan>},
    {"Asin", run_each<torshq::asin>},
    {"Acos", run_each<torshq::acos>},
    {"Atan", run_each<torshq::atan>},
    {"Sinh", run_each<torshq::sinh>},
    {"Cosh", run_each<torshq::cosh>},
    {"Tanh", run_each<torshq::tanh>},
    {"Asinh", run_each<inverse_sinh>},
    {"Acosh", run_each<inverse_cosh>},
    {"Atanh", run_each<inverse_tanh>},
    {"BitwiseNot", run_each<flipped_bits>},
    {"Erf", run_each<torshq::erf>},
    {"IsNaN", run_each<torshq::isnan>},
    {"IsInf", run_is_inf, 1, 1, "detect_negative detect_positive"},
    {"Relu", run_each<relu>},
    {"Sigmoid", run_each<sigmoid>},
    {"Softplus", run_each<softplus>},
    {"Softsign", run_each<softsign>},
    {"Mish", run_each<mish>},
    {"HardSwish", run_each<hardswish>},
    {"HardSigmoid", run_hard_sigmoid, 1, 1, "alpha:f beta:f"},
    {"LeakyRelu", [](NodeCall& call) { call.give(leaky_relu(call.input(0), call.real("alpha", 0.01F))); }, 1, 1,
     "alpha:f"},
    {"Elu", [](NodeCall& call) { call.give(elu(call.input(0), call.real("alpha", 1))); }, 1, 1, "alpha:f"},
    {"Selu", run_selu, 1, 1, "alpha:f gamma:f"},
    {"Celu", run_celu, 1, 1, "alpha:f"},
    {"PRelu", run_prelu, 2, 2},
    {"ThresholdedRelu", run_thresholded_relu, 1, 1, "alpha:f"},
    {"Swish", run_swish, 1, 1, "alpha:f"},
    {"Gelu", run_gelu, 1, 1, "approximate=none|tanh"},
    {"Dropout", run_dropout, 1, 3, "ratio:f seed", 2},
};

}  // namespace

Span<StandardOp> pointwise_standard_ops() { return {kPointwiseStandardOps, std::size(kPointwiseStandardOps)}; }

}  // namespace torshq::detail
