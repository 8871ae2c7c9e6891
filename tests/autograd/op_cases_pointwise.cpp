// Cases for arithmetic, activations, creation and reductions.
#include <algorithm>

#include "op_cases.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"

namespace torshq::op_cases {
namespace {

using Real = double;

Real logistic(Real x) { return 1 / (1 + std::exp(-x)); }
Real soft_plus(Real x) { return std::log1p(std::exp(x)); }
Real truth(bool value) { return value ? 1 : 0; }
Real floored_remainder(Real a, Real b) { return a - b * std::floor(a / b); }

void add_unary(Table& table, const char* name, Tensor (*op)(const Tensor&), Real (*definition)(Real), Real lo = -4,
               Real hi = 4, std::optional<DType> dtype = std::nullopt) {
  table.add(
      name, {Input({kBatch, 2, 7}, lo, hi)}, [op](const Tensors& x) { return op(x[0]); },
      [definition](const Arrays& x) {
        return generate(x[0].shape, [&](const Index& i) { return definition(x[0](i)); });
      },
      dtype);
}

void add_functions(Table& t) {
  add_unary(t, "neg", neg, [](Real x) { return -x; });
  add_unary(t, "abs", abs, std::fabs);
  add_unary(t, "sign", sign, [](Real x) { return truth(x > 0) - truth(x < 0); });
  add_unary(t, "floor", floor, std::floor);
  add_unary(t, "ceil", ceil, std::ceil);
  add_unary(t, "round", round, std::nearbyint);
  add_unary(t, "trunc", trunc, std::trunc);
  add_unary(t, "square", square, [](Real x) { return x * x; });
  add_unary(
      t, "reciprocal", reciprocal, [](Real x) { return 1 / x; }, 0.2);
  add_unary(t, "sqrt", sqrt, std::sqrt, 0.1);
  add_unary(
      t, "rsqrt", rsqrt, [](Real x) { return 1 / std::sqrt(x); }, 0.1);
  add_unary(t, "exp", exp, std::exp);
  add_unary(t, "expm1", expm1, std::expm1);
  add_unary(t, "log", log, std::log, 0.1);
  add_unary(t, "log1p", log1p, std::log1p, -0.9);
  add_unary(t, "log2", log2, std::log2, 0.1);
  add_unary(t, "log10", log10, std::log10, 0.1);
  add_unary(t, "sin", sin, std::sin);
  add_unary(t, "cos", cos, std::cos);
  add_unary(t, "tan", tan, std::tan, -1.3, 1.3);
  add_unary(t, "asin", asin, std::asin, -0.9, 0.9);
  add_unary(t, "acos", acos, std::acos, -0.9, 0.9);
  add_unary(t, "atan", atan, std::atan);
  add_unary(t, "sinh", sinh, std::sinh);
  add_unary(t, "cosh", cosh, std::cosh);
  add_unary(t, "tanh", tanh, std::tanh);
  add_unary(t, "erf", erf, std::erf);
  add_unary(
      t, "isnan", [](const Tensor& x) { return isnan(sqrt(x)); }, [](Real x) { return truth(x < 0); }, -4, 4,
      DType::boolean);
  add_unary(
      t, "isinf", [](const Tensor& x) { return isinf(x / relu(x)); }, [](Real x) { return truth(x < 0); }, -4, 4,
      DType::boolean);
  add_unary(
      t, "isfinite", [](const Tensor& x) { return isfinite(log(trunc(x))); }, [](Real x) { return truth(x >= 1); }, -4,
      4, DType::boolean);
  add_unary(
      t, "scalars on both sides", [](const Tensor& x) { return (2 - x) * 3 + 1 / x - 0.5; },
      [](Real x) { return (2 - x) * 3 + 1 / x - 0.5; }, 0.5);
  add_unary(
      t, "pow by a whole number", [](const Tensor& x) { return pow(x, 3); }, [](Real x) { return x * x * x; });
  add_unary(
      t, "pow by a half", [](const Tensor& x) { return pow(x, 0.5); }, std::sqrt, 0.1);
  add_unary(
      t, "pow of a scalar", [](const Tensor& x) { return pow(2, x); }, std::exp2);
  add_unary(
      t, "clamp by scalars", [](const Tensor& x) { return clamp(x, -1, 2.5); },
      [](Real x) { return std::clamp(x, -1.0, 2.5); });
  add_unary(
      t, "clamp_min", [](const Tensor& x) { return clamp_min(x, -1); }, [](Real x) { return std::max(x, -1.0); });
  add_unary(
      t, "clamp_max", [](const Tensor& x) { return clamp_max(x, 1.5); }, [](Real x) { return std::min(x, 1.5); });
  add_unary(
      t, "one tensor used twice", [](const Tensor& x) { return x * x + x; }, [](Real x) { return x * x + x; });
  add_unary(
      t, "to f32", [](const Tensor& x) { return x.to(DType::f32); }, [](Real x) { return x; }, -4, 4, DType::f32);
  add_unary(
      t, "to i8", [](const Tensor& x) { return x.to(DType::i8); }, std::trunc, -100, 100, DType::i8);
  add_unary(
      t, "full_like", [](const Tensor& x) { return x * ones_like(x) + zeros_like(x) + full_like(x, 2.5); },
      [](Real x) { return x + 2.5; });
}

void add_activations(Table& t) {
  add_unary(t, "relu", relu, [](Real x) { return std::max(x, 0.0); });
  add_unary(
      t, "relu6", relu6, [](Real x) { return std::clamp(x, 0.0, 6.0); }, -4, 10);
  add_unary(
      t, "hardtanh", [](const Tensor& x) { return hardtanh(x, -0.5F, 2); },
      [](Real x) { return std::clamp(x, -0.5, 2.0); });
  add_unary(
      t, "leaky_relu", [](const Tensor& x) { return leaky_relu(x, 0.25F); }, [](Real x) { return x > 0 ? x : x / 4; });
  add_unary(
      t, "elu", [](const Tensor& x) { return elu(x, 1.5F); }, [](Real x) { return x > 0 ? x : 1.5 * std::expm1(x); });
  add_unary(t, "selu", selu,
            [](Real x) { return 1.0507009873554805 * (x > 0 ? x : 1.6732632423543772 * std::expm1(x)); });
  add_unary(
      t, "gelu", [](const Tensor& x) { return gelu(x); }, [](Real x) { return x / 2 * std::erfc(-x / std::sqrt(2)); });
  add_unary(
      t, "gelu by tanh", [](const Tensor& x) { return gelu(x, GeluForm::tanh); },
      [](Real x) { return x / 2 * (1 + std::tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))); });
  add_unary(t, "silu", silu, [](Real x) { return x * logistic(x); });
  add_unary(t, "mish", mish, [](Real x) { return x * std::tanh(soft_plus(x)); });
  add_unary(t, "sigmoid", sigmoid, logistic);
  add_unary(
      t, "logsigmoid", logsigmoid, [](Real x) { return -soft_plus(-x); }, -30, 30);
  add_unary(t, "hardsigmoid", hardsigmoid, [](Real x) { return std::clamp(x / 6 + 0.5, 0.0, 1.0); });
  add_unary(t, "hardswish", hardswish, [](Real x) { return x * std::clamp(x / 6 + 0.5, 0.0, 1.0); });
  add_unary(t, "softplus", softplus, soft_plus, -30, 30);
  add_unary(t, "softsign", softsign, [](Real x) { return x / (1 + std::fabs(x)); });
  add_unary(
      t, "dropout in evaluation", [](const Tensor& x) { return dropout(x, 0.5F, false); }, [](Real x) { return x; });
  t.add(
      "glu", {{kBatch, 4, 5}}, [](const Tensors& x) { return glu(x[0], 1); },
      [](const Arrays& x) {
        return generate(with(x[0].shape, 1, 2),
                        [&](const Index& i) { return x[0](i) * logistic(x[0](with(i, 1, i[1] + 2))); });
      });
}

using BinaryOp = Tensor (*)(const TensorOrScalar&, const TensorOrScalar&);

void add_binary(Table& table, const std::string& name, BinaryOp op, Real (*definition)(Real, Real), const Input& a,
                const Input& b, std::optional<DType> dtype = std::nullopt) {
  table.add(
      name, {a, b}, [op](const Tensors& x) { return op(x[0], x[1]); },
      [definition](const Arrays& x) {
        return generate(common_shape(x), [&](const Index& i) { return definition(x[0](i), x[1](i)); });
      },
      dtype);
}

void add_arithmetic(Table& t) {
  struct Rule {
    const char* name;
    BinaryOp op;
    Real (*definition)(Real, Real);
    std::optional<DType> of_integers = DType::i64;
    std::optional<DType> of_floats = std::nullopt;
  };
  constexpr DType kTruth = DType::boolean;
  const Rule rules[] = {
      {"add", add, [](Real a, Real b) { return a + b; }},
      {"sub", sub, [](Real a, Real b) { return a - b; }},
      {"mul", mul, [](Real a, Real b) { return a * b; }},
      {"div", div, [](Real a, Real b) { return a / b; }, DType::f32},
      {"trunc_divide", trunc_divide, [](Real a, Real b) { return std::trunc(a / b); }},
      {"fmod", fmod, std::fmod},
      {"remainder", remainder, floored_remainder},
      {"minimum", minimum, std::fmin},
      {"maximum", maximum, std::fmax},
      {"atan2", atan2, std::atan2, DType::f32},
      {"eq", eq, [](Real a, Real b) { return truth(a == b); }, kTruth, kTruth},
      {"ne", ne, [](Real a, Real b) { return truth(a != b); }, kTruth, kTruth},
      {"lt", lt, [](Real a, Real b) { return truth(a < b); }, kTruth, kTruth},
      {"le", le, [](Real a, Real b) { return truth(a <= b); }, kTruth, kTruth},
      {"gt", gt, [](Real a, Real b) { return truth(a > b); }, kTruth, kTruth},
      {"ge", ge, [](Real a, Real b) { return truth(a >= b); }, kTruth, kTruth},
  };
  for (const Rule& rule : rules) {
    const std::string name = rule.name;
    add_binary(t, name, rule.op, rule.definition, {kBatch, 4, 5}, positive({kBatch, 4, 5}), rule.of_floats);
    add_binary(t, name + ", both broadcast", rule.op, rule.definition, {kBatch, 1, 5}, Input({2, 1}, -2, -0.5),
               rule.of_floats);
    add_binary(t, name + " of integers", rule.op, rule.definition, integers({kBatch, 11}, -5, 5, DType::i32),
               integers({11}, 1, 4), rule.of_integers);
  }
  add_binary(t, "pow", pow, std::pow, positive({kBatch, 5}), {5});
  add_binary(
      t, "add of a float and a byte", add, [](Real a, Real b) { return a + b; }, {kBatch, 5},
      integers({5}, 0, 9, DType::u8));
  add_binary(
      t, "mul by a tensor with no axes", mul, [](Real a, Real b) { return a * b; }, {kBatch, 5}, Input(Shape()));
}

void add_logical(Table& table, const char* name, Tensor (*op)(const Tensor&, const Tensor&),
                 bool (*definition)(bool, bool)) {
  table.add(
      name, {booleans({kBatch, 9}), integers({9}, -1, 1)}, [op](const Tensors& x) { return op(x[0], x[1]); },
      [definition](const Arrays& x) {
        return generate(x[0].shape, [&](const Index& i) { return truth(definition(x[0](i) != 0, x[1](i) != 0)); });
      },
      DType::boolean);
}

void add_choices(Table& t) {
  add_logical(t, "logical_and", logical_and, [](bool a, bool b) { return a && b; });
  add_logical(t, "logical_or", logical_or, [](bool a, bool b) { return a || b; });
  add_logical(t, "logical_xor", logical_xor, [](bool a, bool b) { return a != b; });
  add_logical(
      t, "logical_not", [](const Tensor& a, const Tensor& b) { return logical_and(a, logical_not(b)); },
      [](bool a, bool b) { return a && !b; });
  t.add(
      "where", {booleans({kBatch, 4, 1}), {4, 5}, {kBatch, 1, 5}},
      [](const Tensors& x) { return where(x[0], x[1], x[2]); },
      [](const Arrays& x) {
        return generate(common_shape(x), [&](const Index& i) { return x[0](i) != 0 ? x[1](i) : x[2](i); });
      });
  t.add(
      "masked_fill", {{kBatch, 4, 5}, booleans({4, 5})}, [](const Tensors& x) { return masked_fill(x[0], x[1], -7); },
      [](const Arrays& x) {
        return generate(x[0].shape, [&](const Index& i) { return x[1](i) != 0 ? -7 : x[0](i); });
      });
  t.add(
      "clamp by tensors", {{kBatch, 4, 5}, Input({5}, -1, 0), Input({4, 1}, 0.1, 1)},
      [](const Tensors& x) { return clamp(x[0], x[1], x[2]); },
      [](const Arrays& x) {
        return generate(x[0].shape, [&](const Index& i) { return std::clamp(x[0](i), x[1](i), x[2](i)); });
      });
}

// The input gives the device.
void add_creation(Table& table, const char* name, Tensor (*make)(Device), const Array& expected, DType dtype) {
  Real values[6] = {};
  std::copy(expected.values.begin(), expected.values.end(), values);
  table.add(
      name, {booleans({1})}, [make](const Tensors& x) { return make(x[0].device()); },
      [shape = expected.shape, values](const Arrays&) {
        return Array{shape, Row(values, values + shape.numel())};
      },
      dtype);
}

void add_creations(Table& t) {
  add_creation(
      t, "zeros",
      [](Device on) {
        return zeros({1, 2}, on);
      },
      {{1, 2}, {0, 0}}, DType::f32);
  add_creation(
      t, "ones",
      [](Device on) {
        return ones({2, 1}, on);
      },
      {{2, 1}, {1, 1}}, DType::f32);
  add_creation(
      t, "full", [](Device on) { return full({3}, -7, DType::i32, on); }, {{3}, {-7, -7, -7}}, DType::i32);
  add_creation(
      t, "eye", [](Device on) { return eye(2, on); }, {{2, 2}, {1, 0, 0, 1}}, DType::f32);
  add_creation(
      t, "arange", [](Device on) { return arange(4, on); }, {{4}, {0, 1, 2, 3}}, DType::i64);
  add_creation(
      t, "arange downwards", [](Device on) { return arange(7, -1, -3, on); }, {{3}, {7, 4, 1}}, DType::i64);
  add_creation(
      t, "arange of reals", [](Device on) { return arange(1, 2, 0.3, on); }, {{4}, {1, 1.3, 1.6, 1.9}}, DType::f32);
  add_creation(
      t, "linspace", [](Device on) { return linspace(-1, 2, 5, on); }, {{5}, {-1, -0.25, 0.5, 1.25, 2}}, DType::f32);
  add_creation(
      t, "index_tensor",
      [](Device on) {
        return index_tensor({5, -6}, {2}, on);
      },
      {{2}, {5, -6}}, DType::i64);
}

using Combine = Real (*)(const Row&);
using ReductionOp = Tensor (*)(const Tensor&, const Axes&, bool);

void add_reduction(Table& table, const std::string& name, Tensor (*whole)(const Tensor&), ReductionOp over,
                   Combine combine, Input input = {}, std::optional<DType> dtype = std::nullopt) {
  input.shape = {2, 3, 4};
  table.add(
      name + " of all", {input}, [whole](const Tensors& x) { return whole(x[0]); },
      [combine](const Arrays& x) {
        return reduce(x[0], {0, 1, 2}, false, combine);
      },
      dtype);
  input.shape = {kBatch, 2, 4, 5};
  table.add(
      name + " over the last axis", {input}, [over](const Tensors& x) { return over(x[0], -1, false); },
      [combine](const Arrays& x) { return reduce(x[0], {3}, false, combine); }, dtype);
  table.add(
      name + " over two axes apart", {input},
      [over](const Tensors& x) {
        return over(x[0], {3, 1}, true);
      },
      [combine](const Arrays& x) {
        return reduce(x[0], {1, 3}, true, combine);
      },
      dtype);
}

Real product_of(const Row& row) {
  Real product = 1;
  for (const Real value : row) product *= value;
  return product;
}
Real place_of_largest(const Row& row) {
  return static_cast<Real>(std::max_element(row.begin(), row.end()) - row.begin());
}
Real place_of_least(const Row& row) {
  return static_cast<Real>(std::min_element(row.begin(), row.end()) - row.begin());
}
Real largest_of(const Row& row) { return *std::max_element(row.begin(), row.end()); }
Real least_of(const Row& row) { return *std::min_element(row.begin(), row.end()); }

void add_reductions(Table& t) {
  add_reduction(t, "sum", sum, sum, sum_of);
  add_reduction(t, "sum of bytes", sum, sum, sum_of, integers({}, 0, 255, DType::u8), DType::i64);
  add_reduction(t, "prod", prod, prod, product_of, Input({}, 0.5, 1.5));
  add_reduction(t, "prod of integers", prod, prod, product_of, integers({}, 1, 2, DType::i32), DType::i64);
  add_reduction(t, "mean", mean, mean, mean_of);
  add_reduction(
      t, "variance", variance, [](const Tensor& x, const Axes& axes, bool keep) { return variance(x, axes, keep); },
      variance_of);
  add_reduction(
      t, "stddev", stddev, [](const Tensor& x, const Axes& axes, bool keep) { return stddev(x, axes, keep); },
      [](const Row& row) { return std::sqrt(variance_of(row)); });
  add_reduction(t, "norm", norm, norm, [](const Row& row) {
    return std::sqrt((variance_of(row) + std::pow(mean_of(row), 2)) * static_cast<Real>(row.size()));
  });
  add_reduction(t, "logsumexp", logsumexp, logsumexp, logsumexp_of);
  add_reduction(t, "amax", amax, amax, largest_of);
  add_reduction(t, "amin", amin, amin, least_of);
  add_reduction(t, "amax of integers", amax, amax, largest_of, integers({}, -99, -1, DType::i8), DType::i8);
  add_reduction(t, "any", any, any, largest_of, booleans({}), DType::boolean);
  add_reduction(t, "all", all, all, least_of, booleans({}), DType::boolean);

  t.add(
      "sum over the batch", {{kBatch, 5}}, [](const Tensors& x) { return sum(x[0], 0); },
      [](const Arrays& x) { return reduce(x[0], {0}, false, sum_of); });
  t.add(
      "variance with a correction", {{kBatch, 5}}, [](const Tensors& x) { return variance(x[0], 1, false, 1); },
      [](const Arrays& x) {
        return reduce(x[0], {1}, false, [](const Row& row) { return variance_of(row) * 5 / 4; });
      });
  t.add(
      "argmax of all", {{2, 3, 4}}, [](const Tensors& x) { return argmax(x[0]); },
      [](const Arrays& x) {
        return reduce(x[0], {0, 1, 2}, false, place_of_largest);
      },
      DType::i64);
  t.add(
      "argmin of all", {{2, 3, 4}}, [](const Tensors& x) { return argmin(x[0]); },
      [](const Arrays& x) {
        return reduce(x[0], {0, 1, 2}, false, place_of_least);
      },
      DType::i64);
  t.add(
      "argmax with ties", {integers({kBatch, 6, 4}, 0, 2)}, [](const Tensors& x) { return argmax(x[0], 1, true); },
      [](const Arrays& x) { return reduce(x[0], {1}, true, place_of_largest); }, DType::i64);
  t.add(
      "argmin", {{kBatch, 2, 7}}, [](const Tensors& x) { return argmin(x[0], -1); },
      [](const Arrays& x) { return reduce(x[0], {2}, false, place_of_least); }, DType::i64);
}

}  // namespace

void add_pointwise_cases(Table& table) {
  add_functions(table);
  add_activations(table);
  add_arithmetic(table);
  add_choices(table);
  add_creations(table);
  add_reductions(table);
}

}  // namespace torshq::op_cases
