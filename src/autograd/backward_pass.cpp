#include "autograd/backward_pass.hpp"

#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reduction_ops.hpp"
#include "ops/shape/creation.hpp"
#include "plan/queue.hpp"

namespace torshq::detail {
namespace {

bool is_broadcast_of(const Shape& wide, const Shape& narrow) {
  if (wide.rank() < narrow.rank()) return false;
  for (int axis = -narrow.rank(); axis < 0; ++axis) {
    if (narrow[axis] != 1 && narrow[axis] != wide[axis]) return false;
  }
  return true;
}

class BackwardPass final : public Derivation {
 public:
  BackwardPass(const Recording& recording, const std::vector<VariableIndex>& by)
      : recording_(recording), sums_(recording.variables.size()), roles_(recording.variables.size()) {
    for (const VariableIndex variable : by) roles_[variable] = Need::returned;
    for (const Recording::Entry& entry : recording.entries) {
      enter(entry);
      if (!needs_any()) continue;
      for (std::size_t place = 0; place < entry.results; ++place) {
        const VariableIndex variable = result_operand(place).variable;
        if (variable != kNoVariable && roles_[variable] == Need::none) roles_[variable] = Need::passed_on;
      }
    }
  }

  void run(VariableIndex loss, Tensor seed) {
    sums_[loss] = std::move(seed);
    for (std::size_t index = recording_.entries.size(); index-- > 0;) {
      const Recording::Entry& entry = recording_.entries[index];
      enter(entry);
      if (!needs_any() || !has_gradient()) continue;
      if (entry.checkpoint != replayed_checkpoint_) replay_checkpoint(index);
      const Override naming(op_hooks().derivative_of, entry.op->name());
      graph_thread().begin_op(entry.op->name());  // for kernels that the derivative submits itself
      entry.op->derive(*this);
      release_results();
    }
  }

  const Tensor& gradient(VariableIndex variable) const { return sums_[variable]; }

  const Tensor& grad(std::size_t result) override {
    const Recording::Operand& operand = result_operand(result);
    if (operand.variable == kNoVariable) return undefined_;
    Tensor& sum = sums_[operand.variable];
    const TensorType& type = recording_.types[operand.type];
    if (!sum.defined()) sum = full(type.shape, 0, type.dtype, type.device);
    return sum;
  }
  std::size_t input_count() const override { return entry_->inputs; }
  std::size_t result_count() const override { return entry_->results; }
  bool needs(std::size_t input) const override {
    return operands_[input].variable != kNoVariable && roles_[operands_[input].variable] != Need::none;
  }
  const Shape& shape(std::size_t input) const override { return type(input).shape; }
  Device device(std::size_t input) const override { return type(input).device; }
  const Tensor& input(std::size_t position) const override { return saved(position); }
  const Tensor& result(std::size_t position) const override { return saved(entry_->inputs + position); }
  const Tensor& field(std::size_t position) const override {
    return position < entry_->fields ? saved(entry_->inputs + entry_->results + position) : undefined_;
  }

  void add(std::size_t input, const Tensor& gradient) override {
    const TensorType& wanted = type(input);
    const Value& given = value_of(gradient, entry_->op->name());
    if (!is_broadcast_of(given.shape(), wanted.shape) || given.device().device != wanted.device ||
        !is_floating(given.dtype)) {
      fail(entry_->op->name(), ": the gradient of input ", input, " is ", given.dtype, " ", given.shape(), " on ",
           given.device().device, ", but that input is ", wanted.dtype, " ", wanted.shape, " on ", wanted.device);
    }
    Tensor term = given.shape() == wanted.shape ? gradient : sum_to_shape(gradient, wanted.shape);
    if (given.dtype != wanted.dtype) term = term.to(wanted.dtype);
    Tensor& sum = sums_[operands_[input].variable];
    sum = sum.defined() ? sum + term : std::move(term);
  }

  Tensor take_sum(std::size_t input) override { return std::exchange(sums_[operands_[input].variable], {}); }

 private:
  enum class Need : std::uint8_t { none, passed_on, returned };

  void enter(const Recording::Entry& entry) {
    entry_ = &entry;
    operands_ = recording_.operands_of(entry);
  }
  const Recording::Operand& result_operand(std::size_t place) const { return operands_[entry_->inputs + place]; }
  const TensorType& type(std::size_t input) const { return recording_.types[operands_[input].type]; }
  const Tensor& saved(std::size_t place) const {
    return entry_->checkpoint ? replayed_[entry_->first_operand + place - first_replayed_operand_]
                              : operands_[place].saved;
  }

  bool needs_any() const {
    for (std::size_t input = 0; input < entry_->inputs; ++input) {
      if (needs(input)) return true;
    }
    return false;
  }

  bool has_gradient() const {
    for (std::size_t place = 0; place < entry_->results; ++place) {
      const VariableIndex variable = result_operand(place).variable;
      if (variable != kNoVariable && sums_[variable].defined()) return true;
    }
    return false;
  }

  void release_results() {
    for (std::size_t place = 0; place < entry_->results; ++place) {
      const VariableIndex variable = result_operand(place).variable;
      if (variable != kNoVariable && roles_[variable] != Need::returned) sums_[variable] = {};
    }
    if (entry_->checkpoint) replayed_.resize(entry_->first_operand - first_replayed_operand_);
  }

  // Runs the present entry's checkpoint again, if it has one, from its first entry to this one.
  void replay_checkpoint(std::size_t last) {
    replayed_.clear();
    replayed_checkpoint_ = entry_->checkpoint;
    if (!replayed_checkpoint_) return;
    first_replayed_operand_ = recording_.entries[*replayed_checkpoint_].first_operand;
    std::unordered_map<VariableIndex, Tensor> recomputed;
    for (std::size_t index = *replayed_checkpoint_; index <= last; ++index) {
      const Recording::Entry& entry = recording_.entries[index];
      const Recording::Operand* operands = recording_.operands_of(entry);
      replayed_.resize(entry.first_operand - first_replayed_operand_);
      for (std::size_t place = 0; place < entry.inputs; ++place) {
        const Recording::Operand& operand = operands[place];
        const bool is_kept = operand.saved.defined() || operand.variable == kNoVariable;
        replayed_.push_back(is_kept ? operand.saved : recomputed[operand.variable]);
      }
      Lowering call(entry.op->name(), {replayed_.data() + replayed_.size() - entry.inputs, entry.inputs}, true);
      const bool kept_results = entry.op->form() == Op::Form::user_defined;
      if (!kept_results) issue_op(*entry.op, call);
      for (std::size_t place = 0; place < entry.results; ++place) {
        const Recording::Operand& result = operands[entry.inputs + place];
        if (kept_results) call.results.push_back(result.saved);
        recomputed[result.variable] = call.results[place];
      }
      replayed_.insert(replayed_.end(), call.results.begin(), call.results.end());
      replayed_.insert(replayed_.end(), call.fields.begin(), call.fields.end());
    }
  }

  const Recording& recording_;
  Tensors sums_;  // of each variable
  std::vector<Need> roles_;
  const Recording::Entry* entry_ = nullptr;
  const Recording::Operand* operands_ = nullptr;
  Tensor undefined_;

  std::optional<std::uint32_t> replayed_checkpoint_;
  std::size_t first_replayed_operand_ = 0;
  Tensors replayed_;  // the operands of that checkpoint's entries
};

}  // namespace

Tensors issue_gradients(const Recording& recording, const Tensor& loss, const std::vector<VariableIndex>& by) {
  BackwardPass pass(recording, by);
  pass.run(recording.find(loss), ones_like(loss));
  Tensors gradients;
  gradients.reserve(by.size());
  for (const VariableIndex variable : by) gradients.push_back(pass.gradient(variable));
  return gradients;
}

}  // namespace torshq::detail
