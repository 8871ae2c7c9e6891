#include "ops/pointwise/activations.hpp"

#include <limits>

#include "base/random.hpp"
#include "ops/building_blocks.hpp"
#include "ops/layers/products.hpp"
#include "ops/layers/rounded_attention.hpp"
#include "ops/pointwise/pointwise_ops.hpp"
#include "ops/shape/view_ops.hpp"
#include "ops/shape/views.hpp"
#include "tensor/conversion_ops.hpp"
#include "tensor/hooks.hpp"

namespace torshq {
namespace detail {
namespace activation_rules {

using Rule = PointwiseRule;
using In = const PointwiseOperands&;
using At = const PointwiseStep&;

constexpr Rule activation(const char* name, Expr (*lower)(In), unsigned saves, Tensor (*derive)(At)) {
  return {name, Rule::Gives::floating, lower, {saves}, derive};
}

Expr hard_gate(Expr x) { return clip(x + 3, 0, 6) / 6; }
Expr exponential_linear(Expr x, Expr alpha) { return choose(x > 0, x, unary(Opcode::expm1, x) * alpha); }
Tensor where_between(const Tensor& x, double lo, double hi, const Tensor& inside) {
  return where(logical_and(x > lo, x < hi), inside, 0);
}

// Its slope is smooth, so in mixed precision it is taken at x rounded as the products round theirs. A graph's node
// outlives the precision, and saves x whole.
Tensor smooth_gate(const Rule& rule, const Tensor& x) {
  PointwiseOp op(rule);
  const Value& value = value_of(x, rule.name);
  if (value.dtype == DType::f32 && value.device().backend.rounded_attention() && Tracer::active == nullptr)
    op.saved_as = operand_type(matmul_precision());
  return apply_one(op, {x});
}

constexpr double kSeluAlpha = 1.6732632423543772;
constexpr double kSeluScale = 1.0507009873554805;
constexpr double kRootHalf = 0.7071067811865476;
constexpr double kRootTwoOverPi = 0.7978845608028654;
constexpr double kGeluCubic = 0.044715;

// The result comes first, so that the gradient lies in memory as the forward pass did.
constexpr Rule kReluGradient{
    "relu_gradient", Rule::Gives::floating, [](In v) { return choose(v.a <= 0, v.number(0), v.b); }, {}, nullptr};

constexpr Rule kRelu{"relu",
                     Rule::Gives::promoted,
                     [](In v) {
                       if (!is_floating(v.a.type)) return binary(Opcode::max, v.a, v.number(0));
                       return clip(v.a, 0, std::numeric_limits<float>::infinity());
                     },
                     {Rule::kResult},
                     [](At d) { return pointwise(kReluGradient, d.y(), d.g); }};

constexpr Rule kHardtanh = activation(
    "hardtanh",
    [](In v) {
      return clip(v.a, static_cast<float>(v.op.scalars[1]->real()), static_cast<float>(v.op.scalars[2]->real()));
    },
    Rule::kResult, [](At d) { return where_between(d.y(), d.number(1), d.number(2), d.g); });

constexpr Rule kLeakyRelu = activation(
    "leaky_relu", [](In v) { return choose(v.a > 0, v.a, v.a * v.b); }, Rule::kA,
    [](At d) { return where(d.x() > 0, d.g, d.g * d.number(1)); });

constexpr Rule kElu = activation(
    "elu", [](In v) { return exponential_linear(v.a, v.b); }, Rule::kA,
    [](At d) { return where(d.x() > 0, d.g, d.g * exp(d.x()) * d.number(1)); });

constexpr Rule kSelu = activation(
    "selu", [](In v) { return exponential_linear(v.a, v.number(kSeluAlpha)) * kSeluScale; }, Rule::kA,
    [](At d) { return where(d.x() > 0, d.g, d.g * exp(d.x()) * kSeluAlpha) * kSeluScale; });

constexpr Rule kGelu = activation(
    "gelu", [](In v) { return unary(Opcode::gelu, v.a); }, Rule::kA,
    [](At d) {
      const Tensor density = exp(square(d.x()) * -0.5) * kRootTwoOverPi;
      return d.g * (erf(d.x() * kRootHalf) + 1 + d.x() * density) * 0.5;
    });

constexpr Rule kGeluTanh = activation(
    "gelu_tanh", [](In v) { return unary(Opcode::gelu_tanh, v.a); }, Rule::kA,
    [](At d) {
      const Tensor x = d.x().to(DType::f32);  // in f16 the square overflows at 256, and the slope would be NaN
      const Tensor cubic = square(x) * kGeluCubic;
      const Tensor scaled = x * kRootTwoOverPi;
      const Tensor gate = tanh(scaled * (cubic + 1));
      return d.g * (gate + 1 + (1 - square(gate)) * scaled * (cubic * 3 + 1)) * 0.5;
    });

constexpr Rule kSilu = activation(
    "silu", [](In v) { return unary(Opcode::silu, v.a); }, Rule::kA,
    [](At d) {
      const Tensor gate = sigmoid(d.x());
      return d.g * gate * (d.x() * (1 - gate) + 1);
    });

constexpr Rule kMish = activation(
    "mish", [](In v) { return v.a * unary(Opcode::tanh, soft_relu(v.a)); }, Rule::kA,
    [](At d) {
      const Tensor gate = tanh(softplus(d.x()));
      return d.g * (gate + d.x() * sigmoid(d.x()) * (1 - square(gate)));
    });

constexpr Rule kSigmoid = activation(
    "sigmoid", [](In v) { return unary(Opcode::sigmoid, v.a); }, Rule::kResult,
    [](At d) { return d.g * d.y() * (1 - d.y()); });

constexpr Rule kLogsigmoid = activation(
    "logsigmoid", [](In v) { return -soft_relu(-v.a); }, Rule::kA, [](At d) { return d.g * sigmoid(-d.x()); });

constexpr Rule kHardsigmoid = activation(
    "hardsigmoid", [](In v) { return hard_gate(v.a); }, Rule::kA,
    [](At d) { return where_between(d.x(), -3, 3, d.g / 6); });

constexpr Rule kHardswish = activation(
    "hardswish", [](In v) { return unary(Opcode::hardswish, v.a); }, Rule::kA,
    [](At d) { return where(d.x() >= 3, d.g, where_between(d.x(), -3, 3, d.g * (d.x() / 3 + 0.5))); });

constexpr Rule kSoftplus = activation(
    "softplus", [](In v) { return soft_relu(v.a); }, Rule::kA, [](At d) { return d.g * sigmoid(d.x()); });

constexpr Rule kSoftsign = activation(
    "softsign", [](In v) { return v.a / (unary(Opcode::abs, v.a) + 1); }, Rule::kA,
    [](At d) { return d.g / square(abs(d.x()) + 1); });

}  // namespace activation_rules

void DropoutOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  MapBuilder map(x.device(), x.shape(), order);
  const Expr kept = map.load(x) * (probability < 1 ? 1 / (1 - probability) : 0);
  const Expr dropped = map.uniform(key) < probability;
  call.give(map.store(cast(choose(dropped, map.constant(0), kept), x.dtype)));
  map.submit();
}

}  // namespace detail

void detail::visit_activation_rules(SavedRulesVisitor visit) {
  using namespace activation_rules;
  visit({"t",
         {&kRelu, &kSelu, &kGelu, &kGeluTanh, &kSilu, &kMish, &kSigmoid, &kLogsigmoid, &kHardsigmoid, &kHardswish,
          &kSoftplus, &kSoftsign}});
  visit({"tn", {&kLeakyRelu, &kElu}});
  visit({"tnn", {&kHardtanh}});
}

Tensor relu(const Tensor& x) { return pointwise(detail::activation_rules::kRelu, x); }
Tensor relu6(const Tensor& x) { return hardtanh(x, 0, 6); }

Tensor hardtanh(const Tensor& x, float lo, float hi) {
  if (!(lo <= hi)) detail::fail("hardtanh: the lower bound ", lo, " must not exceed the upper bound ", hi);
  return pointwise(detail::activation_rules::kHardtanh, x, lo, hi);
}

Tensor leaky_relu(const Tensor& x, float negative_slope) {
  return pointwise(detail::activation_rules::kLeakyRelu, x, negative_slope);
}
Tensor elu(const Tensor& x, float alpha) { return pointwise(detail::activation_rules::kElu, x, alpha); }
Tensor gelu(const Tensor& x, GeluForm form) {
  namespace rules = detail::activation_rules;
  return rules::smooth_gate(form == GeluForm::exact ? rules::kGelu : rules::kGeluTanh, x);
}
Tensor selu(const Tensor& x) { return pointwise(detail::activation_rules::kSelu, x); }
Tensor silu(const Tensor& x) { return detail::activation_rules::smooth_gate(detail::activation_rules::kSilu, x); }
Tensor mish(const Tensor& x) { return pointwise(detail::activation_rules::kMish, x); }
Tensor sigmoid(const Tensor& x) { return pointwise(detail::activation_rules::kSigmoid, x); }
Tensor logsigmoid(const Tensor& x) { return pointwise(detail::activation_rules::kLogsigmoid, x); }
Tensor hardsigmoid(const Tensor& x) { return pointwise(detail::activation_rules::kHardsigmoid, x); }
Tensor hardswish(const Tensor& x) { return pointwise(detail::activation_rules::kHardswish, x); }
Tensor softplus(const Tensor& x) { return pointwise(detail::activation_rules::kSoftplus, x); }
Tensor softsign(const Tensor& x) { return pointwise(detail::activation_rules::kSoftsign, x); }

Tensor glu(const Tensor& x, int axis) {
  const Shape shape = detail::value_of(x, "glu").shape();
  const std::int64_t extent = shape[detail::checked_axis("glu", axis, shape)];
  if (extent % 2 != 0) detail::fail("glu: axis ", axis, " of shape ", shape, " cannot be halved");
  const Tensors halves = detail::equal_parts("glu", x, 2, axis);
  return halves[0] * sigmoid(halves[1]);
}

Tensor dropout(const Tensor& x, float probability, bool training) {
  const detail::Value& value = detail::value_of(x, "dropout");
  if (!(probability >= 0 && probability <= 1))
    detail::fail("dropout: the probability ", probability, " is not in [0, 1]");
  if (!training || probability == 0) return apply_one(detail::IdentityOp(), {x});
  require_floating("dropout", "the input", value);
  detail::DropoutOp op;
  op.probability = probability;
  op.key = detail::next_random_key();
  op.order = value.layout.memory_order();
  return apply_one(op, {x});
}

}  // namespace torshq
