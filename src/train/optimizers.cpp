#include "train/optimizers.hpp"

#include <cmath>
#include <unordered_set>

#include "autograd/tape.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "plan/memory.hpp"
#include "runtime/state_loader.hpp"
#include "tensor/conversion_ops.hpp"
#include "tensor/handle.hpp"
#include "tensor/lowering.hpp"

namespace torshq {
namespace detail {
namespace {

void require_not_negative(const std::string& who, const char* what, double value) {
  if (!(value >= 0) || std::isinf(value)) fail(who, ": ", what, " must be finite and at least 0, not ", value);
}

void require_decay_factor(const char* who, const char* what, double value) {
  if (!(value >= 0 && value < 1)) fail(who, ": ", what, " must be in [0, 1), not ", value);
}

Tensor with_weight_decay(const Tensor& gradient, const Tensor& value, double decay) {
  return decay == 0 ? gradient : gradient + value * decay;
}

// Value, gradient and both moments -> the new value and moments. As a dozen ops for each parameter, issuing them would
// be most of a small model's step on a GPU.
struct AdamUpdateOp : OpOf<AdamUpdateOp> {
  const char* name() const override { return "adam"; }
  bool differentiable() const override { return false; }
  void lower(Lowering& call) const override {
    MapBuilder map({&call.value(0)});
    const Expr value = map.load(call.value(0)), plain = map.load(call.value(1));
    const Expr gradient = decay ? plain + value * *decay : plain;
    const Expr gradient_sum = map.load(call.value(2)) * beta1 + gradient;
    const Expr square_sum = map.load(call.value(3)) * beta2 + gradient * gradient;
    const Expr start = shrink ? value * *shrink : value;
    call.give(map.store(start - gradient_sum * rate / (unary(Opcode::sqrt, square_sum) + eps)));
    call.give(map.store(gradient_sum));
    call.give(map.store(square_sum));
    map.submit();
  }

  double beta1 = 0, beta2 = 0, eps = 0, rate = 0;
  std::optional<double> decay, shrink;
};

// Each once, however often its parameter is listed.
std::vector<Tensor*> present_gradients(const Tensors& parameters) {
  std::vector<Tensor*> gradients;
  std::unordered_set<const void*> seen;
  for (const Tensor& tensor : parameters) {
    Tensor& gradient = handle_of(tensor, "clip").grad;
    if (gradient.defined() && seen.insert(&gradient).second) gradients.push_back(&gradient);
  }
  return gradients;
}

std::vector<std::string> rmsprop_moment_names(const RMSpropOptions& options) {
  std::vector<std::string> names = {"square_sum"};
  if (options.centered) names.emplace_back("gradient_sum");
  if (options.momentum != 0) names.emplace_back("momentum");
  return names;
}

}  // namespace
}  // namespace detail

Optimizer::Optimizer(std::string name, const Tensors& parameters, float learning_rate, float weight_decay,
                     std::vector<std::string> moment_names)
    : name_(std::move(name)), weight_decay_(weight_decay), moment_names_(std::move(moment_names)) {
  set_learning_rate(learning_rate);
  add_group({parameters});
}

Optimizer::~Optimizer() = default;

void Optimizer::set_learning_rate(float rate) {
  detail::require_not_negative(name_, "the learning rate", rate);
  learning_rate_ = rate;
}

void Optimizer::add_group(const ParameterGroup& group) {
  const float decay = group.weight_decay.value_or(weight_decay_);
  detail::require_not_negative(name_, "the weight decay", decay);
  detail::require_not_negative(name_, "the learning rate's factor", group.learning_rate_factor);
  std::unordered_set<const void*> seen;
  for (const Slot& slot : slots_) seen.insert(detail::TensorAccess::identity(slot.parameter));
  for (std::size_t index = 0; index < group.parameters.size(); ++index) {
    const Tensor& tensor = group.parameters[index];
    if (!tensor.defined() || !tensor.is_parameter()) detail::fail(name_, ": tensor ", index, " is not a parameter");
    if (seen.insert(detail::TensorAccess::identity(tensor)).second) continue;
    detail::fail(name_, ": parameter ", index, ", of shape ", tensor.shape(), ", is given twice");
  }
  slots_.reserve(slots_.size() + group.parameters.size());
  for (const Tensor& tensor : group.parameters) slots_.push_back({tensor, group.learning_rate_factor, decay});
}

Tensors Optimizer::parameters() const {
  Tensors found;
  for (const Slot& slot : slots_) found.push_back(slot.parameter);
  return found;
}

void Optimizer::zero_grad() {
  for (Slot& slot : slots_) slot.parameter.clear_grad();
}

void Optimizer::step() {
  const NoGradScope unrecorded;
  const PoolScope outside_pools(nullptr);
  for (Slot& slot : slots_) {
    if (slot.parameter.requires_grad() && detail::handle_of(slot.parameter).grad.defined()) update(slot);
  }
}

void Optimizer::update(Slot& slot) const {
  const Device device = slot.parameter.device();
  while (slot.moments.size() < moment_names_.size()) slot.moments.push_back(zeros(slot.parameter.shape(), device));
  for (Tensor& moment : slot.moments) {
    if (moment.device() != device) moment = detail::settled(moment, DType::f32, device);
  }
  Tensors moments = slot.moments;
  const Tensor value =
      updated({detail::in_dtype(slot.parameter, DType::f32),
               detail::in_dtype(detail::handle_of(slot.parameter).grad, DType::f32), moments, slot.steps + 1,
               static_cast<double>(learning_rate_) * slot.learning_rate_factor, slot.weight_decay});
  slot.parameter.assign(detail::in_dtype(value, slot.parameter.dtype()));
  for (std::size_t index = 0; index < moments.size(); ++index) slot.moments[index].assign(moments[index]);
  ++slot.steps;
}

TensorMap Optimizer::state() const {
  TensorMap found;
  for (std::size_t position = 0; position < slots_.size(); ++position) {
    const Slot& slot = slots_[position];
    found[detail::text(position, ".step")] = index_tensor({slot.steps}, {});
    for (std::size_t index = 0; slot.steps > 0 && index < slot.moments.size(); ++index) {
      found[detail::text(position, '.', moment_names_[index])] = detail::snapshot(slot.moments[index]);
    }
  }
  return found;
}

void Optimizer::plan_load(const std::string& prefix, detail::StateLoader& loader) {
  const auto loaded = std::make_shared<std::vector<Slot>>(slots_);
  for (std::size_t position = 0; position < slots_.size(); ++position) {
    Slot& slot = (*loaded)[position];
    const std::string stem = detail::text(prefix, position, '.');
    const bool is_absent = detail::handle_of(slot.parameter).may_be_unsaved && loader.given().count(stem + "step") == 0;
    const Tensor steps = is_absent ? Tensor() : loader.require(stem + "step", {});
    slot.steps = steps.defined() ? steps.item<std::int64_t>() : 0;
    if (slot.steps < 0 || slot.steps == INT64_MAX) loader.complain(detail::text("'", stem, "step' is ", slot.steps));
    slot.moments.clear();
    for (std::size_t index = 0; slot.steps > 0 && index < moment_names_.size(); ++index) {
      const detail::Value blank =
          detail::placeholder(slot.parameter.shape(), DType::f32, detail::device_state(slot.parameter.device()));
      slot.moments.push_back(detail::TensorAccess::make(blank));
      loader.expect(stem + moment_names_[index], slot.moments.back());
    }
  }
  loader.on_commit([this, loaded] { slots_.swap(*loaded); });
}

void Optimizer::load_state(const TensorMap& state) {
  detail::StateLoader loader(state);
  plan_load("", loader);
  loader.prepare(detail::text(name_, "::load_state"));
  loader.commit();
}

SGD::SGD(const Tensors& parameters, float learning_rate, const SGDOptions& options)
    : Optimizer("SGD", parameters, learning_rate, options.weight_decay,
                std::vector<std::string>(options.momentum != 0 ? 1 : 0, "momentum")),
      options_(options) {
  detail::require_not_negative("SGD", "the momentum", options.momentum);
  if (options.nesterov && options.momentum == 0) detail::fail("SGD: Nesterov's method needs a momentum above 0");
}

Tensor SGD::updated(const Update& update) const {
  Tensor direction = detail::with_weight_decay(update.gradient, update.value, update.weight_decay);
  if (options_.momentum != 0) {
    const Tensor& velocity = update.moments[0] = update.moments[0] * options_.momentum + direction;
    direction = options_.nesterov ? direction + velocity * options_.momentum : velocity;
  }
  return update.value - direction * update.learning_rate;
}

Adam::Adam(Decay decay, const Tensors& parameters, float learning_rate, const AdamOptions& options)
    : Optimizer(decay == Decay::decoupled ? "AdamW" : "Adam", parameters, learning_rate,
                options.weight_decay.value_or(decay == Decay::decoupled ? 0.01F : 0), {"gradient_sum", "square_sum"}),
      options_(options),
      decay_(decay) {
  detail::require_decay_factor("Adam", "beta1", options.beta1);
  detail::require_decay_factor("Adam", "beta2", options.beta2);
  detail::require_not_negative("Adam", "eps", options.eps);
}

Adam::Adam(const Tensors& parameters, float learning_rate, const AdamOptions& options)
    : Adam(Decay::in_gradient, parameters, learning_rate, options) {}

AdamW::AdamW(const Tensors& parameters, float learning_rate, const AdamOptions& options)
    : Adam(Decay::decoupled, parameters, learning_rate, options) {}

// The moments are decayed sums rather than averages. The factors that make them averages and correct their bias fold
// into two constants, which leaves ten ops and one division.
Tensor Adam::updated(const Update& update) const {
  const auto total_weight = [&](double beta) {
    return (1 - std::pow(beta, static_cast<double>(update.step))) / (1 - beta);
  };
  const double root = std::sqrt(total_weight(options_.beta2));
  detail::AdamUpdateOp op;
  op.beta1 = options_.beta1;
  op.beta2 = options_.beta2;
  op.eps = options_.eps * root;
  op.rate = update.learning_rate * root / total_weight(options_.beta1);
  if (update.weight_decay != 0) {
    if (decay_ == Decay::decoupled) op.shrink = 1 - update.learning_rate * update.weight_decay;
    if (decay_ == Decay::in_gradient) op.decay = update.weight_decay;
  }
  detail::Results results = detail::apply_op(op, {update.value, update.gradient, update.moments[0], update.moments[1]});
  update.moments[0] = std::move(results[1]);
  update.moments[1] = std::move(results[2]);
  return std::move(results[0]);
}

RMSprop::RMSprop(const Tensors& parameters, float learning_rate, const RMSpropOptions& options)
    : Optimizer("RMSprop", parameters, learning_rate, options.weight_decay, detail::rmsprop_moment_names(options)),
      options_(options) {
  detail::require_decay_factor("RMSprop", "alpha", options.alpha);
  detail::require_not_negative("RMSprop", "eps", options.eps);
  detail::require_not_negative("RMSprop", "the momentum", options.momentum);
}

// Decayed sums, as in Adam.
Tensor RMSprop::updated(const Update& update) const {
  const Tensor gradient = detail::with_weight_decay(update.gradient, update.value, update.weight_decay);
  Tensor spread = update.moments[0] = update.moments[0] * options_.alpha + gradient * gradient;
  if (options_.centered) {
    const Tensor& gradient_sum = update.moments[1] = update.moments[1] * options_.alpha + gradient;
    spread = clamp_min(spread - gradient_sum * gradient_sum * (1 - options_.alpha), 0);  // rounding can go below 0
  }
  const double root = std::sqrt(1 - options_.alpha);
  Tensor direction = gradient / (sqrt(spread) + options_.eps / root);
  if (options_.momentum != 0) direction = update.moments.back() = update.moments.back() * options_.momentum + direction;
  return update.value - direction * (update.learning_rate / root);
}

Tensor clip_grad_norm(const Tensors& parameters, float max_norm) {
  if (!(max_norm > 0)) detail::fail("clip_grad_norm: the limit must be above 0, not ", max_norm);
  const NoGradScope unrecorded;
  const PoolScope outside_pools(nullptr);
  const std::vector<Tensor*> gradients = detail::present_gradients(parameters);
  if (gradients.empty()) return zeros({}, parameters.empty() ? Device::cpu() : parameters[0].device());
  Tensor squares;
  for (const Tensor* gradient : gradients) {
    const Tensor part = sum(square(detail::in_dtype(*gradient, DType::f32)));
    squares = squares.defined() ? squares + part : part;
  }
  Tensor total = sqrt(squares);
  const Tensor factor = clamp_max(max_norm / (total + 1e-6), 1);
  for (Tensor* gradient : gradients) *gradient = detail::in_dtype(*gradient * factor, gradient->dtype());
  return total;
}

void clip_grad_value(const Tensors& parameters, float max_value) {
  if (!(max_value > 0)) detail::fail("clip_grad_value: the limit must be above 0, not ", max_value);
  const NoGradScope unrecorded;
  const PoolScope outside_pools(nullptr);
  for (Tensor* gradient : detail::present_gradients(parameters)) *gradient = clamp(*gradient, -max_value, max_value);
}

}  // namespace torshq
