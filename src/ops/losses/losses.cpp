#include "ops/losses/losses.hpp"

#include <algorithm>
#include <limits>

#include "ops/building_blocks.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/losses/loss_ops.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

using LossKind = ElementLossOp::Kind;
constexpr float kUnboundedLoss = std::numeric_limits<float>::infinity();

// What the sum of terms of this shape is divided by.
double loss_divisor(Reduction reduction, const Shape& terms) {
  if (reduction == Reduction::mean) return static_cast<double>(terms.numel());
  return reduction == Reduction::batch_mean && !terms.empty() ? static_cast<double>(terms[0]) : 1;
}

AxisMask loss_axes(Reduction reduction, const Shape& terms) {
  return reduction == Reduction::none ? 0 : axis_range(0, terms.rank());
}

// Submits the map, and gives its terms as they are or reduced. A mean divides by the sum of the weights, if there are
// any, which is then kept.
void give_loss(Lowering& call, MapBuilder& map, Expr terms, Reduction reduction, DType dtype,
               const Expr* weights = nullptr) {
  if (reduction == Reduction::none) return call.give(sole_result(map, terms, dtype));
  const bool weighs = reduction == Reduction::mean && weights != nullptr;
  const double divisor = loss_divisor(reduction, map.shape());
  const Value total_weight = weighs ? reshaped(map.fold(*weights, Fold::sum), {}) : Value{};
  const Value total = reshaped(sole_sum(map, terms), {});
  MapBuilder last({&total});
  const Expr sum = last.load(total);
  call.give(sole_result(last, weighs ? sum / last.load(total_weight) : sum / divisor, dtype));
  if (weighs && call.differentiated) call.keep(total_weight);
}

// The numbers travel as constants, so that a step uploads nothing.
Value constant_vector(DeviceState& device, const std::vector<float>& numbers) {
  constexpr std::size_t kPerKernel = 24;
  Value vector;
  for (std::size_t first = 0; first < numbers.size(); first += kPerKernel) {
    MapBuilder map(device, {static_cast<std::int64_t>(numbers.size())});
    const Expr position = map.position();
    Expr number = vector.present() ? map.load(vector) : map.constant(0);
    for (std::size_t index = first; index < std::min(first + kPerKernel, numbers.size()); ++index) {
      number = choose(position == index, map.constant(numbers[index]), number);
    }
    vector = sole_result(map, number);
  }
  return vector;
}

// One element's loss and its slopes.
class LossTerm : Pinned {
 public:
  // `extra` is the quantiles, or the weight of the positive class.
  LossTerm(const ElementLossOp& op, MapBuilder& map, const Value& output, const Value& target, const Value& extra)
      : op_(op),
        output_(load_real(map, output)),
        target_(load_real(map, target)),
        extra_(extra.present() ? load_real(map, extra) : map.constant(1)) {}

  Expr loss() const {
    switch (op_.kind) {
      case LossKind::mse: {
        const Expr error = output_ - target_;
        return error * error;
      }
      case LossKind::l1: return unary(Opcode::abs, output_ - target_);
      case LossKind::huber: return huber();
      case LossKind::smooth_l1:
        return op_.threshold > 0 ? huber() / op_.threshold : unary(Opcode::abs, output_ - target_);
      case LossKind::quantile: return (output_ - target_) * by_output();
      case LossKind::binary: return (target_ - 1) * log_complement() - target_ * log_probability();
      case LossKind::binary_with_logits:
        return (1 - target_) * soft_relu(output_) + extra_ * target_ * soft_relu(-output_);
      case LossKind::kl: return zero_with_target(target_ * (unary(Opcode::log, target_) - output_));
      default: return unary(Opcode::exp, target_) * (target_ - output_);
    }
  }

  Expr by_output() const {
    switch (op_.kind) {
      case LossKind::mse: return (output_ - target_) * 2;
      case LossKind::l1: return unary(Opcode::sign, output_ - target_);
      case LossKind::huber: return clipped_error();
      case LossKind::smooth_l1:
        return op_.threshold > 0 ? clipped_error() / op_.threshold : unary(Opcode::sign, output_ - target_);
      case LossKind::quantile: return (unary(Opcode::sign, output_ - target_) + 1) * 0.5 - extra_;
      case LossKind::binary: return (output_ - target_) / clip(output_ * (1 - output_), 1e-12F, kUnboundedLoss);
      case LossKind::binary_with_logits:
        return (1 - target_) * unary(Opcode::sigmoid, output_) - extra_ * target_ * unary(Opcode::sigmoid, -output_);
      case LossKind::kl: return -target_;
      default: return -unary(Opcode::exp, target_);
    }
  }

  Expr by_target() const {
    switch (op_.kind) {
      case LossKind::binary: return log_complement() - log_probability();
      case LossKind::binary_with_logits: return extra_ * soft_relu(-output_) - soft_relu(output_);
      case LossKind::kl: return zero_with_target(unary(Opcode::log, target_) + 1 - output_);
      case LossKind::kl_with_log_target: return unary(Opcode::exp, target_) * (target_ + 1 - output_);
      default: return -by_output();
    }
  }

 private:
  Expr clipped_error() const { return clip(output_ - target_, -op_.threshold, op_.threshold); }
  Expr huber() const {
    const Expr near_part = clipped_error();
    return near_part * (output_ - target_ - near_part * 0.5);
  }
  Expr log_probability() const { return clip(unary(Opcode::log, output_), -100, kUnboundedLoss); }
  Expr log_complement() const { return clip(unary(Opcode::log1p, -output_), -100, kUnboundedLoss); }
  Expr zero_with_target(Expr value) const { return choose(target_ == 0, constant_like(value, 0), value); }

  const ElementLossOp& op_;
  Expr output_, target_, extra_;
};

Value extra_loss_operand(const ElementLossOp& op, DeviceState& device, const Tensor& positive_weight) {
  return op.kind == LossKind::quantile ? constant_vector(device, op.quantiles) : optional_value(positive_weight);
}

void check_element_loss(const ElementLossOp& op, const Lowering& call) {
  const Shape& output = call.value(0).shape();
  const Shape& target = call.value(1).shape();
  require_floating(call.op, "the output", call.value(0));
  require_floating(call.op, "the target", call.value(1));
  Shape expected = output;
  if (op.kind == LossKind::quantile) {
    if (output.empty() || op.quantiles.empty() || output[-1] != static_cast<std::int64_t>(op.quantiles.size())) {
      fail(call.op, ": the output has shape ", output, ", whose last axis does not match ", op.quantiles.size(),
           " quantiles");
    }
    for (const float quantile : op.quantiles) {
      if (!(quantile >= 0 && quantile <= 1)) fail(call.op, ": the quantile ", quantile, " is not within [0, 1]");
    }
    expected[-1] = 1;
  }
  if (target != expected) fail(call.op, ": the output has shape ", output, ", but the target has ", target);
  if (op.kind == LossKind::huber ? !(op.threshold > 0) : !(op.threshold >= 0)) {
    fail(call.op, op.kind == LossKind::huber ? ": delta must be above 0" : ": beta must be at least 0", ", but is ",
         op.threshold);
  }
  for (std::size_t weight = 2; weight < 4; ++weight) {
    if (call.has(weight) && broadcast_shapes(call.op, output, call.value(weight).shape()) != output) {
      fail(call.op, ": a weight of shape ", call.value(weight).shape(), " does not broadcast to the output's, ",
           output);
    }
  }
}

ElementLossOp element_loss(LossKind kind, Reduction reduction, float threshold = 1) {
  ElementLossOp op;
  op.kind = kind;
  op.reduction = reduction;
  op.threshold = threshold;
  return op;
}

Tensor apply_loss(const ElementLossOp& op, const Tensor& output, const Tensor& target, const Tensor& weight = {},
                  const Tensor& positive_weight = {}) {
  return apply_one(op, {output, target, weight, positive_weight});
}

// Scores [outer, classes, inner], with a label for each [outer, 1, inner].
struct ClassAxes {
  explicit ClassAxes(const Shape& shape) : axis(shape.rank() == 1 ? 0 : 1) {
    const Shape front = sub_shape(shape, 0, axis);
    const Shape back = sub_shape(shape, axis + 1, shape.rank());
    given_labels = joined(front, back);
    scores = {front.numel(), shape[axis], back.numel()};
    labels = {front.numel(), 1, back.numel()};
  }

  int axis;
  Shape given_labels, scores, labels;
};

ClassAxes checked_class_axes(const char* op, const Value& scores, const Tensor& weight, float smoothing) {
  require_floating(op, "the scores", scores);
  if (scores.rank() == 0) fail(op, ": the scores have shape [], but must be [classes] or [batch, classes, ...]");
  const ClassAxes axes(scores.shape());
  if (weight.defined() && weight.shape() != Shape{axes.scores[1]}) {
    fail(op, ": the class weights have shape ", weight.shape(), ", but there are ", axes.scores[1], " classes");
  }
  if (!(smoothing >= 0 && smoothing <= 1)) fail(op, ": label smoothing must be within [0, 1], but is ", smoothing);
  return axes;
}

// The labels, checked, with class 0 in place of those that are ignored.
Value usable_labels(const LabelLossOp& op, const Value& labels, std::int64_t classes) {
  const std::optional<IntegerBounds>& bounds = labels.buffer->bounds;
  const bool may_ignore = !bounds || (bounds->lo <= op.ignore_index && op.ignore_index <= bounds->hi);
  Value usable = labels;
  if (may_ignore && in_integer_lane(labels.dtype)) {
    MapBuilder map({&labels});
    const Expr label = map.load(labels);
    usable = sole_result(map, choose(label == op.ignore_index, constant_like(label, 0), label), DType::i64);
    if (bounds) {
      const std::int64_t lo = bounds->lo == op.ignore_index ? bounds->lo_of_rest : bounds->lo;
      const std::int64_t hi = bounds->hi == op.ignore_index ? bounds->hi_of_rest : bounds->hi;
      usable.buffer->bounds = IntegerBounds{std::min<std::int64_t>(lo, 0), std::max<std::int64_t>(hi, 0)};
    }
  }
  require_indices(op.name(), "the labels", usable, 0, classes - 1);
  return usable;
}

Tensor loss_against_probabilities(const LabelLossOp& op, const Tensor& scores, const Tensor& target,
                                  const Tensor& weight) {
  const ClassAxes axes = checked_class_axes(op.name(), value_of(scores, op.name()), weight, op.label_smoothing);
  if (target.shape() != scores.shape()) {
    fail(op.name(), ": floating targets are probabilities, and must have the scores' shape, ", scores.shape(),
         ", but have ", target.shape(), ". Labels are i32 or i64");
  }
  Tensor shares = target;
  if (op.label_smoothing > 0)
    shares = shares * (1.0 - op.label_smoothing) + op.label_smoothing / static_cast<double>(axes.scores[1]);
  if (weight.defined()) {
    shares = shares * reshape(weight.detach(), along_axis(value_of(weight), axes.axis, scores.rank()).shape());
  }
  const Tensor terms = -sum((op.from_logits ? log_softmax(scores, axes.axis) : scores) * shares, axes.axis);
  return op.reduction == Reduction::none ? terms : sum(terms) / loss_divisor(op.reduction, axes.given_labels);
}

Tensor class_loss(bool from_logits, const Tensor& scores, const Tensor& target, const ClassLossOptions& options) {
  LabelLossOp op;
  op.from_logits = from_logits;
  op.reduction = options.reduction;
  op.ignore_index = options.ignore_index;
  op.label_smoothing = options.label_smoothing;
  if (is_floating(value_of(target, op.name()).dtype))
    return loss_against_probabilities(op, scores, target, options.weight);
  return apply_one(op, {scores, target, options.weight});
}

}  // namespace

const char* ElementLossOp::name() const {
  constexpr const char* kNames[] = {"mse_loss",
                                    "l1_loss",
                                    "huber_loss",
                                    "smooth_l1_loss",
                                    "quantile_loss",
                                    "binary_cross_entropy",
                                    "binary_cross_entropy_with_logits",
                                    "kl_div",
                                    "kl_div"};
  return kNames[static_cast<int>(kind)];
}

void ElementLossOp::lower(Lowering& call) const {
  check_element_loss(*this, call);
  const Value& output = call.value(0);
  const Value& target = call.value(1);
  const Value extra = extra_loss_operand(*this, output.device(), call.inputs[3]);
  MapBuilder map({&output}, loss_axes(reduction, output.shape()));
  Expr terms = LossTerm(*this, map, output, target, extra).loss();
  if (call.has(2)) terms = terms * map.load(call.value(2));
  give_loss(call, map, terms, reduction, promoted(output.dtype, target.dtype));
}

void ElementLossOp::derive(Derivation& step) const {
  const Value& output = value_of(step.input(0));
  const Value extra = extra_loss_operand(*this, output.device(), step.input(3));
  for (std::size_t input = 0; input < 2; ++input) {
    if (!step.needs(input)) continue;
    MapBuilder map({&output});
    const LossTerm term(*this, map, output, value_of(step.input(1)), extra);
    Expr share = map.load(value_of(step.grad())) * (1 / loss_divisor(reduction, output.shape()));
    if (step.input(2).defined()) share = share * map.load(value_of(step.input(2)));
    add_gradient(step, input, sole_result(map, share * (input == 0 ? term.by_output() : term.by_target())));
  }
}

// With smoothing e and class weights w, a label y stands for the targets t[c] = (1 - e) w[y] [c = y] + e w[c] /
// classes, and its loss is -sum(t * log p). Keeps the total weight for a mean, then log p for logits, then w[y] for
// weights.
void LabelLossOp::lower(Lowering& call) const {
  const Value& scores = call.value(0);
  const Value& given = call.value(1);
  const ClassAxes axes = checked_class_axes(call.op, scores, call.inputs[2], label_smoothing);
  if (given.shape() != axes.given_labels) {
    fail(call.op, ": scores of shape ", scores.shape(), " need labels of shape ", axes.given_labels, ", but got ",
         given.shape());
  }
  const std::int64_t classes = axes.scores[1];
  const Value labels = usable_labels(*this, given, classes);
  const Value arranged = reshaped(scores, axes.scores);
  const Value logs = from_logits ? softmax_values(arranged, 1, true) : arranged;
  const Value picked = reshaped(gathered(logs, reshaped(labels, axes.labels)), given.shape());
  Value label_weights;
  if (call.has(2)) label_weights = reshaped(taken(call.value(2), 0, reshaped(labels, {labels.numel()})), given.shape());
  Value smoothed;
  if (label_smoothing > 0) {
    MapBuilder row({&logs}, 2U);
    const Expr log = row.load(logs);
    smoothed =
        reshaped(sole_sum(row, call.has(2) ? log * row.load(along_axis(call.value(2), 1, 3)) : log), given.shape());
  }

  MapBuilder map({&picked}, loss_axes(reduction, given.shape()));
  const Expr counts = map.load(given) != ignore_index;
  const Expr weight = call.has(2) ? load_real(map, label_weights) : map.constant(1);
  Expr term = map.load(picked) * weight * (label_smoothing - 1.0);
  if (label_smoothing > 0) term = term - map.load(smoothed) * (label_smoothing / static_cast<double>(classes));
  const Expr zero = map.constant(0);
  const Expr counted_weight = choose(counts, weight, zero);
  give_loss(call, map, choose(counts, term, zero), reduction, scores.dtype, &counted_weight);
  if (!call.differentiated) return;
  if (from_logits) call.keep(logs);
  if (call.has(2)) call.keep(label_weights);
}

void LabelLossOp::derive(Derivation& step) const {
  if (!step.needs(0)) return;
  const ClassAxes axes(step.shape(0));
  const auto per_label = [&](const Value& value) { return value.rank() == 0 ? value : reshaped(value, axes.labels); };
  std::size_t fields = 0;
  const auto next_field = [&](bool kept) { return kept ? value_of(step.field(fields++)) : Value{}; };
  const Value total_weight = next_field(reduction == Reduction::mean);
  const Value logs = next_field(from_logits);
  const Value weights = along_axis(optional_value(step.input(2)), 1, 3);
  const Value label_weights = next_field(weights.present());
  const Value& dy = value_of(step.grad());
  const Value classes = along_axis(counting(dy.device(), axes.scores[1]), 1, 3);
  const bool smooths = label_smoothing > 0;
  const Value all_weights = smooths && weights.present() ? summed_over(weights, 2U) : Value{};

  MapBuilder map(dy.device(), axes.scores, logs.present() ? logs.layout.memory_order() : Shape{0, 1, 2});
  const Expr label = map.load(per_label(value_of(step.input(1))));
  const Expr zero = map.constant(0);
  const Expr spread = map.constant(label_smoothing / static_cast<double>(axes.scores[1]));
  Expr mass = map.constant(1.0 - label_smoothing);
  if (weights.present()) mass = mass * map.load(per_label(label_weights));
  Expr target = choose(map.load(classes) == label, mass, zero);
  if (smooths) {
    target = target + (weights.present() ? spread * map.load(weights) : spread);
    mass = mass + (weights.present() ? spread * map.load(all_weights) : map.constant(label_smoothing));
  }
  const Expr slope = from_logits ? unary(Opcode::exp, map.load(logs)) * mass - target : -target;
  const Expr divisor =
      total_weight.present() ? map.load(total_weight) : map.constant(loss_divisor(reduction, axes.given_labels));
  const Expr dx = choose(label != ignore_index, slope * (map.load(per_label(dy)) / divisor), zero);
  add_gradient(step, 0, reshaped(sole_result(map, dx), step.shape(0)));
}

}  // namespace torshq::detail

namespace torshq {

Tensor mse_loss(const Tensor& output, const Tensor& target, Reduction reduction) {
  return detail::apply_loss(detail::element_loss(detail::LossKind::mse, reduction), output, target);
}

Tensor l1_loss(const Tensor& output, const Tensor& target, Reduction reduction) {
  return detail::apply_loss(detail::element_loss(detail::LossKind::l1, reduction), output, target);
}

Tensor huber_loss(const Tensor& output, const Tensor& target, Reduction reduction, float delta) {
  return detail::apply_loss(detail::element_loss(detail::LossKind::huber, reduction, delta), output, target);
}

Tensor smooth_l1_loss(const Tensor& output, const Tensor& target, Reduction reduction, float beta) {
  return detail::apply_loss(detail::element_loss(detail::LossKind::smooth_l1, reduction, beta), output, target);
}

Tensor quantile_loss(const Tensor& output, const Tensor& target, const std::vector<float>& quantiles,
                     Reduction reduction) {
  detail::ElementLossOp op = detail::element_loss(detail::LossKind::quantile, reduction);
  op.quantiles = quantiles;
  const bool lacks_last_axis = detail::value_of(target, op.name()).rank() < detail::value_of(output, op.name()).rank();
  return detail::apply_loss(op, output, lacks_last_axis ? unsqueeze(target, -1) : target);
}

Tensor cross_entropy(const Tensor& logits, const Tensor& target, const ClassLossOptions& options) {
  return detail::class_loss(true, logits, target, options);
}

Tensor cross_entropy(const Tensor& logits, const Tensor& target, Reduction reduction) {
  return cross_entropy(logits, target, ClassLossOptions{reduction, {}});
}

Tensor nll_loss(const Tensor& log_probabilities, const Tensor& target, const ClassLossOptions& options) {
  return detail::class_loss(false, log_probabilities, target, options);
}

Tensor nll_loss(const Tensor& log_probabilities, const Tensor& target, Reduction reduction) {
  return nll_loss(log_probabilities, target, ClassLossOptions{reduction, {}});
}

Tensor binary_cross_entropy(const Tensor& probabilities, const Tensor& target, Reduction reduction,
                            const Tensor& weight) {
  return detail::apply_loss(detail::element_loss(detail::LossKind::binary, reduction), probabilities, target, weight);
}

Tensor binary_cross_entropy_with_logits(const Tensor& logits, const Tensor& target, Reduction reduction,
                                        const Tensor& weight, const Tensor& positive_weight) {
  return detail::apply_loss(detail::element_loss(detail::LossKind::binary_with_logits, reduction), logits, target,
                            weight, positive_weight);
}

Tensor kl_div(const Tensor& log_probabilities, const Tensor& target, Reduction reduction, bool log_target) {
  const auto kind = log_target ? detail::LossKind::kl_with_log_target : detail::LossKind::kl;
  return detail::apply_loss(detail::element_loss(kind, reduction), log_probabilities, target);
}

}  // namespace torshq
