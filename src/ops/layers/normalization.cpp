#include "ops/layers/normalization.hpp"

#include <algorithm>
#include <limits>

#include "ops/building_blocks.hpp"
#include "ops/layers/normalization_ops.hpp"

namespace torshq::detail {
namespace {

bool norm_saves(std::size_t input, Span<bool> needs) {
  return input == 0 ? needs[0] || needs[1] : input == 1 && needs[0];
}

void check_norm_operands(const Lowering& call, const Shape& parameter_shape, float eps) {
  require_floating(call.op, "x", call.value(0));
  require_optional_shape(call, 1, "the weight", parameter_shape);
  require_optional_shape(call, 2, "the bias", parameter_shape);
  if (!(eps >= 0)) fail(call.op, ": eps must be at least 0, but is ", eps);
}

std::int64_t channel_count(const Lowering& call) {
  const Shape& shape = call.value(0).shape();
  if (shape.rank() < 2) fail(call.op, ": x has shape ", shape, ", but must be [batch, channels, ...]");
  return shape[1];
}

// A channel with no spread and no eps gets 0, so that it gives its bias.
Expr inverse_deviation(Expr variance, float eps) {
  const Expr spread = clip(variance, 0, std::numeric_limits<float>::infinity()) + eps;
  return choose(spread == 0, constant_like(spread, 0), 1 / unary(Opcode::sqrt, spread));
}

// `value` times the weight plus the bias, each where present.
Expr weighted(MapBuilder& map, Expr value, const Value& weight, const Value& bias = {}) {
  if (weight.present() && bias.present()) {
    return map.emit(Opcode::scale_shift, DType::f32, {value, map.load(weight), map.load(bias)});
  }
  if (weight.present()) value = value * map.load(weight);
  return bias.present() ? value + map.load(bias) : value;
}

// One input of batch norm, to broadcast along x's channels.
Value per_channel(const Tensor& vector, int rank) { return along_axis(optional_value(vector), 1, rank); }

AxisMask all_but_channels(int rank) { return axis_range(0, rank) & ~2U; }

void lower_frozen_batch_norm(const BatchNormOp& op, Lowering& call) {
  const Value& x = call.value(BatchNormOp::kX);
  const auto input = [&](std::size_t position) { return per_channel(call.inputs[position], x.rank()); };
  const Value mean = input(BatchNormOp::kRunningMean);
  const Value bias = input(BatchNormOp::kBias);

  MapBuilder channels({&mean});
  const Expr inverse = inverse_deviation(load_real(channels, input(BatchNormOp::kRunningVariance)), op.eps);
  const Expr factor = weighted(channels, inverse, input(BatchNormOp::kWeight));
  const Expr offset = channels.load(mean) * factor;
  const Value scale = channels.store(factor);
  const Value shift = channels.store(bias.present() ? channels.load(bias) - offset : -offset);
  const Value kept = call.differentiated ? channels.store(inverse) : Value{};
  channels.submit();

  MapBuilder map({&x});
  call.give(sole_result(map, weighted(map, map.load(x), scale, shift), x.dtype));
  if (!call.differentiated) return;
  call.keep(mean);
  call.keep(kept);
}

// Sums about a pivot take one pass over x. The pivot is the mean of a 32nd of the batch, whose squared distance from
// the whole mean is at most 32 variances: so at most 5 bits cancel, wherever the mean lies.
struct PivotedSums {
  Value pivot, sum, sum_of_squares;
};

PivotedSums pivoted_sums(const Value& x, AxisMask axes) {
  PivotedSums sums;
  const Value sample = x.viewed(x.layout.narrowed(0, 0, (x.shape()[0] + 31) / 32));
  MapBuilder rough({&sample}, axes);
  const auto sampled = static_cast<double>(std::max<std::int64_t>(count_over(sample.shape(), axes), 1));
  sums.pivot = sole_sum(rough, rough.load(sample) * (1 / sampled));

  MapBuilder map({&x}, axes);
  const Expr distance = map.load(x) - map.load(sums.pivot);
  sums.sum = map.fold(distance, Fold::sum);
  sums.sum_of_squares = map.fold(distance * distance, Fold::sum);
  map.submit();
  return sums;
}

void lower_training_batch_norm(const BatchNormOp& op, Lowering& call) {
  const Value& x = call.value(BatchNormOp::kX);
  const auto input = [&](std::size_t position) { return per_channel(call.inputs[position], x.rank()); };
  const std::int64_t count = count_over(x.shape(), all_but_channels(x.rank()));
  if (count == 1) fail(call.op, ": training needs more than one value in each channel, but x has shape ", x.shape());
  const PivotedSums sums = pivoted_sums(x, all_but_channels(x.rank()));

  MapBuilder channels(x.device(), sums.pivot.shape());
  const auto values = static_cast<double>(std::max<std::int64_t>(count, 2));
  const Expr offset = channels.load(sums.sum) / values;
  const Expr batch_mean = channels.load(sums.pivot) + offset;
  const Expr variance =
      clip(channels.load(sums.sum_of_squares) / values - offset * offset, 0, std::numeric_limits<float>::infinity());
  const Expr inverse = inverse_deviation(variance, op.eps);
  const Value mean = channels.store(batch_mean);
  const Value scale = channels.store(weighted(channels, inverse, input(BatchNormOp::kWeight)));
  const Value kept = call.differentiated ? channels.store(inverse) : Value{};
  SmallVector<Value, 2> updated;
  const auto update = [&](std::size_t position, Expr latest) {
    if (!call.has(position) || count == 0) return;
    const Value running = input(position);
    const Expr next = channels.load(running) * (1.0 - op.momentum) + latest * op.momentum;
    updated.push_back(reshaped(channels.store(cast(next, running.dtype)), {x.shape()[1]}));
  };
  update(BatchNormOp::kRunningMean, batch_mean);
  update(BatchNormOp::kRunningVariance, variance * (values / (values - 1)));
  channels.submit();

  MapBuilder map({&x});
  call.give(sole_result(map, weighted(map, map.load(x) - map.load(mean), scale, input(BatchNormOp::kBias)), x.dtype));
  for (const Value& statistic : updated) call.give(statistic);
  if (!call.differentiated) return;
  call.keep(mean);
  call.keep(kept);
}

// The derivative of y = (x - mean) * inverse * weight + bias, where the weight varies within what one mean covers.
// All values broadcast to dy's shape.
struct StandardizedGradient {
  Value dy, x, mean, inverse, weight;  // no mean: RMS
  AxisMask statistic_axes, parameter_axes;

  void add_to(Derivation& step) const {
    if (step.needs(2)) add_gradient(step, 2, reshaped(summed_over(dy, parameter_axes), step.shape(2)));
    if (step.needs(1)) {
      MapBuilder map({&x}, parameter_axes);
      add_gradient(step, 1, reshaped(sole_sum(map, map.load(dy) * standardized(map)), step.shape(1)));
    }
    if (step.needs(0)) add_gradient(step, 0, reshaped(by_input(), step.shape(0)));
  }

  Expr standardized(MapBuilder& map) const {
    return (mean.present() ? map.load(x) - map.load(mean) : map.load(x)) * map.load(inverse);
  }

  Value by_input() const {
    MapBuilder sums({&x}, statistic_axes);
    const Expr share =
        weighted(sums, sums.load(dy), weight) * (1 / static_cast<double>(count_over(x.shape(), statistic_axes)));
    const Value along_x = sums.fold(share * standardized(sums), Fold::sum);
    const Value along_ones = mean.present() ? sums.fold(share, Fold::sum) : Value{};
    sums.submit();

    MapBuilder map({&x});
    const Expr direct = weighted(map, map.load(dy), weight);
    Expr rest = direct - standardized(map) * map.load(along_x);
    if (mean.present()) rest = rest - map.load(along_ones);
    return sole_result(map, rest * map.load(inverse));
  }
};

// [n, c, ...] as [n, groups, c / groups, ...], and a vector of channels to match.
struct ChannelGroups {
  ChannelGroups(const Shape& x, std::int64_t groups)
      : shape(joined({x[0], groups, x[1] / groups}, sub_shape(x, 2, x.rank()))) {}

  Value split(const Value& x) const { return x.present() ? reshaped(x, shape) : x; }
  Value parameter(const Tensor& vector) const {
    if (!vector.defined()) return {};
    Shape extents = {shape[1], shape[2]};
    while (extents.rank() < shape.rank() - 1) extents.push_back(1);
    return reshaped(value_of(vector), extents);
  }
  AxisMask within_group() const { return axis_range(2, shape.rank()); }

  Shape shape;
};

Tensor apply_layer_norm(Span<Tensor> inputs, const Shape& normalized_shape, bool centered, float eps) {
  LayerNormOp op;
  op.normalized_shape = normalized_shape;
  op.centered = centered;
  op.eps = eps;
  return apply_one(op, inputs);
}

Tensor apply_softmax(const Tensor& x, int axis, bool logarithmic) {
  SoftmaxOp op;
  op.axis = axis;
  op.logarithmic = logarithmic;
  return apply_one(op, {x});
}

}  // namespace

void BatchNormOp::lower(Lowering& call) const {
  const Shape channels = {channel_count(call)};
  check_norm_operands(call, channels, eps);
  require_optional_shape(call, kRunningMean, "the running mean", channels);
  require_optional_shape(call, kRunningVariance, "the running variance", channels);
  if (call.has(kRunningMean) != call.has(kRunningVariance) || (!training && !call.has(kRunningMean))) {
    fail(call.op, ": it needs both the running mean and the running variance", training ? ", or neither" : "");
  }
  if (training) {
    lower_training_batch_norm(*this, call);
  } else {
    lower_frozen_batch_norm(*this, call);
  }
}

bool BatchNormOp::saves_input(std::size_t input, Span<bool> needs) const {
  return input == kX && !training ? needs[kWeight] : norm_saves(input, needs);
}

// One pass for both sums, and one for dx = dy * scale + (x - mean) * slope + level.
void BatchNormOp::derive(Derivation& step) const {
  const Value& dy = value_of(step.grad());
  const Value x = optional_value(step.input(kX));
  const Value& mean = value_of(step.field(0));
  const Value& inverse = value_of(step.field(1));
  const AxisMask axes = all_but_channels(dy.rank());
  const bool through_statistics = training && step.needs(kX);
  const Value& leading = x.present() ? x : dy;

  Value sum, centered_sum;
  if (through_statistics || step.needs(kWeight) || step.needs(kBias)) {
    MapBuilder sums({&leading}, axes);
    const Expr gradient = load_real(sums, dy);
    sum = sums.fold(gradient, Fold::sum);
    if (x.present()) centered_sum = sums.fold(gradient * (sums.load(x) - sums.load(mean)), Fold::sum);
    sums.submit();
  }
  if (step.needs(kBias)) add_gradient(step, kBias, reshaped(sum, step.shape(kBias)));
  if (!step.needs(kX) && !step.needs(kWeight)) return;

  MapBuilder channels(dy.device(), inverse.shape());
  const Expr deviations = channels.load(inverse);
  const Expr factor = weighted(channels, deviations, per_channel(step.input(kWeight), dy.rank()));
  const Value scale = channels.store(factor);
  Value by_weight, slope, level;
  if (x.present()) {
    const Expr standardized_sum = channels.load(centered_sum) * deviations;
    by_weight = channels.store(standardized_sum);
    if (through_statistics) {
      const Expr each = factor / -static_cast<double>(count_over(dy.shape(), axes));
      slope = channels.store(each * standardized_sum * deviations);
      level = channels.store(each * channels.load(sum));
    }
  }
  channels.submit();
  if (step.needs(kWeight)) add_gradient(step, kWeight, reshaped(by_weight, step.shape(kWeight)));
  if (!step.needs(kX)) return;

  MapBuilder map({&leading});
  if (!through_statistics) return add_gradient(step, kX, sole_result(map, weighted(map, map.load(dy), scale)));
  const Expr indirect = weighted(map, map.load(x) - map.load(mean), slope, level);
  add_gradient(step, kX,
               sole_result(map, map.emit(Opcode::scale_shift, DType::f32, {map.load(dy), map.load(scale), indirect})));
}

void LayerNormOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  const int first = x.rank() - normalized_shape.rank();
  if (normalized_shape.empty() || first < 0 || sub_shape(x.shape(), first, x.rank()) != normalized_shape) {
    fail(call.op, ": x has shape ", x.shape(), ", which does not end with the normalized shape ", normalized_shape);
  }
  check_norm_operands(call, normalized_shape, eps);
  const Shape rows = {sub_shape(x.shape(), 0, first).numel(), normalized_shape.numel()};
  Shape statistics = x.shape();
  for (int axis = first; axis < x.rank(); ++axis) statistics[axis] = std::min<std::int64_t>(statistics[axis], 1);

  KernelTask task(x.device(), Normalize{centered, eps});
  task.input(Normalize::kX, reshaped(dense_f32(x), rows));
  if (call.has(1)) task.input(Normalize::kWeight, reshaped(dense_f32(call.value(1)), {rows[1]}));
  if (call.has(2)) task.input(Normalize::kBias, reshaped(dense_f32(call.value(2)), {rows[1]}));
  const Value y = task.output(Normalize::kY, rows, DType::f32);
  SmallVector<Value, 2> kept;
  if (call.differentiated) {
    kept.push_back(task.output(Normalize::kInverseDeviation, {statistics.numel()}, DType::f32));
    if (centered) kept.push_back(task.output(Normalize::kMean, {statistics.numel()}, DType::f32));
  }
  task.submit();
  call.give(converted(reshaped(y, x.shape()), x.dtype));
  for (const Value& statistic : kept) call.keep(reshaped(statistic, statistics));
}

bool LayerNormOp::saves_input(std::size_t input, Span<bool> needs) const { return norm_saves(input, needs); }

void LayerNormOp::derive(Derivation& step) const {
  const int rank = step.shape(0).rank();
  const int first = rank - normalized_shape.rank();
  StandardizedGradient{
      value_of(step.grad()),   optional_value(step.input(0)), centered ? value_of(step.field(1)) : Value{},
      value_of(step.field(0)), optional_value(step.input(1)), axis_range(first, rank),
      axis_range(0, first)}
      .add_to(step);
}

void GroupNormOp::lower(Lowering& call) const {
  const std::int64_t channels = channel_count(call);
  check_norm_operands(call, {channels}, eps);
  if (groups < 1 || channels % groups != 0)
    fail(call.op, ": ", channels, " channels cannot be divided into ", groups, " groups");
  const ChannelGroups grouped(call.value(0).shape(), groups);
  const Value x = grouped.split(call.value(0));
  const auto count = static_cast<double>(std::max<std::int64_t>(count_over(x.shape(), grouped.within_group()), 1));

  const Value sum = summed_over(x, grouped.within_group());
  MapBuilder means({&sum});
  const Value mean = sole_result(means, means.load(sum) / count);
  MapBuilder squares({&x}, grouped.within_group());
  const Expr distance = squares.load(x) - squares.load(mean);
  const Value sum_of_squares = sole_sum(squares, distance * distance);
  MapBuilder deviations({&sum_of_squares});
  const Value inverse = sole_result(deviations, inverse_deviation(deviations.load(sum_of_squares) / count, eps));

  MapBuilder map({&x});
  const Expr standardized = weighted(map, map.load(x) - map.load(mean), inverse);
  const Expr y = weighted(map, standardized, grouped.parameter(call.inputs[1]), grouped.parameter(call.inputs[2]));
  call.give(reshaped(sole_result(map, y, x.dtype), call.value(0).shape()));
  if (!call.differentiated) return;
  call.keep(inverse);
  call.keep(mean);
}

bool GroupNormOp::saves_input(std::size_t input, Span<bool> needs) const { return norm_saves(input, needs); }

void GroupNormOp::derive(Derivation& step) const {
  const ChannelGroups grouped(step.shape(0), groups);
  StandardizedGradient{grouped.split(value_of(step.grad())),
                       grouped.split(optional_value(step.input(0))),
                       value_of(step.field(1)),
                       value_of(step.field(0)),
                       grouped.parameter(step.input(1)),
                       grouped.within_group(),
                       1U | axis_range(3, grouped.shape.rank())}
      .add_to(step);
}

void SoftmaxOp::lower(Lowering& call) const {
  const Value& x = call.value(0);
  require_floating(call.op, "x", x);
  call.give(converted(softmax_values(x, checked_axis(call.op, axis, x.shape()), logarithmic), x.dtype));
}

void SoftmaxOp::derive(Derivation& step) const {
  const int along = checked_axis(name(), axis, step.shape(0));
  add_gradient(step, 0, softmax_gradient(value_of(step.result(0)), value_of(step.grad()), along, logarithmic));
}

}  // namespace torshq::detail

namespace torshq {

Tensor batch_norm(const Tensor& x, const Tensor& running_mean, const Tensor& running_var, const Tensor& weight,
                  const Tensor& bias, bool training, float momentum, float eps) {
  detail::BatchNormOp op;
  op.training = training;
  op.momentum = momentum;
  op.eps = eps;
  const detail::Results results = detail::apply_op(op, {x, weight, bias, running_mean, running_var});
  if (results.size() > 1 && !detail::is_placeholder(results[1])) {
    Tensor(running_mean).assign(results[1]);
    Tensor(running_var).assign(results[2]);
  }
  return results[0];
}

Tensor layer_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, const Tensor& bias, float eps) {
  return detail::apply_layer_norm({x, weight, bias}, normalized_shape, true, eps);
}

Tensor rms_norm(const Tensor& x, const Shape& normalized_shape, const Tensor& weight, float eps) {
  return detail::apply_layer_norm({x, weight, Tensor()}, normalized_shape, false, eps);
}

Tensor group_norm(const Tensor& x, std::int64_t groups, const Tensor& weight, const Tensor& bias, float eps) {
  detail::GroupNormOp op;
  op.groups = groups;
  op.eps = eps;
  return detail::apply_one(op, {x, weight, bias});
}

Tensor softmax(const Tensor& x, int axis) { return detail::apply_softmax(x, axis, false); }
Tensor log_softmax(const Tensor& x, int axis) { return detail::apply_softmax(x, axis, true); }

}  // namespace torshq
