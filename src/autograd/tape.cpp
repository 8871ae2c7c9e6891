#include "autograd/tape.hpp"

#include "autograd/backward_pass.hpp"
#include "base/bytes.hpp"
#include "base/host.hpp"
#include "base/instances.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "plan/lock.hpp"
#include "plan/queue.hpp"
#include "tensor/lowering.hpp"

namespace torshq {
namespace detail {
namespace {

bool strict_by_environment() {
  const std::string setting = lower_case(environment_variable("TORSHQ_BACKWARD_STRICT"));
  if (setting.empty() || setting == "0" || setting == "false" || setting == "off" || setting == "no") return false;
  if (setting == "1" || setting == "true" || setting == "on" || setting == "yes") return true;
  fail("TORSHQ_BACKWARD_STRICT must be 0 or 1, but is \"", setting, "\"");
}

struct BackwardSettings {
  bool is_strict() const { return strict ? *strict : strict_by_environment(); }

  GraphMutex mutex;
  std::optional<bool> strict;
  std::map<std::string, std::int64_t> fallbacks;
};

// Empty if `build` succeeds.
std::string reason_for_failure(FunctionRef<void()> build) {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  try {
    build();
  } catch (const std::exception& error) {
    auto& settings = process_instance<BackwardSettings>();
    const GraphLock lock(settings.mutex);
    if (settings.is_strict()) fail("backward: strict mode forbids falling back from the graph after: ", error.what());
    return text("error: ", error.what());
  }
#else
  build();
#endif
  return {};
}

void compute_gradients(const Tensors& gradients) {
  std::vector<Buffer*> buffers;
  for (const Tensor& gradient : gradients) {
    if (gradient.defined() && !value_of(gradient).buffer->symbolic) buffers.push_back(value_of(gradient).buffer.get());
  }
  compute(buffers, LaunchSite::graph_backward);
}

// `finish` turns each variable's gradient, undefined for zero, into what the caller will commit. The tape is spent only
// if this returns.
Tensors run_backward(TapeLog& log, const Tensor& loss, const std::vector<VariableIndex>& by, BackwardPath path,
                     FunctionRef<Tensor(std::size_t, const Tensor&)> finish) {
  const UnhookedScope unseen;
  const PoolScope outside(nullptr);
  Tensors results;
  const auto issue = [&] {
    Tensors gradients = issue_gradients(log.recording, loss, by);
    for (std::size_t place = 0; place < by.size(); ++place) {
      const Tensor finished = finish(place, gradients[place]);
      gradients[place] =
          finished.defined() ? TensorAccess::make(lasting_value("backward", value_of(finished))) : finished;
    }
    results = std::move(gradients);
  };

  std::string reason = path == BackwardPath::closures ? "forced" : log.recording.refusal;
  if (reason.empty()) {
    const DeferScope defer;
    reason = reason_for_failure(issue);
  }
  if (!reason.empty()) {
    const ModeScope one_by_one(Mode::eager);
    issue();
  }
  if (current_mode() != Mode::deferred) compute_gradients(results);

  log.last_path = reason.empty() ? "graph" : "closures (" + reason + ")";
  if (!reason.empty() && path != BackwardPath::closures) {
    auto& settings = process_instance<BackwardSettings>();
    const GraphLock lock(settings.mutex);
    ++settings.fallbacks[log.last_path];
  }
  log.released = holdings_of(log.recording);
  return results;
}

void check_loss(const char* op, TapeLog& log, const Tensor& loss) {
  const Value& value = value_of(loss, op);
  if (value.numel() != 1) fail(op, ": the loss must be one element, but has shape ", value.shape());
  require_floating(op, "the loss", value);
  require_live(op, *value.buffer);
  if (log.released) fail(op, ": this tape has already run its backward pass and released what it held");
  if (loss.requires_grad()) log.follow(loss);
  if (log.recording.find(loss) == kNoVariable) {
    fail(op,
         ": this tape did not record the loss, or the loss depends on no parameter; make the Tape before the "
         "forward pass, and outside any NoGradScope that the pass is not in");
  }
}

}  // namespace
}  // namespace detail

Tape::Tape() : log_(std::make_shared<detail::TapeLog>()) { detail::op_hooks().recorders.push_back(log_); }

Tape::~Tape() {
  stop();
  log_->forget();
}

void Tape::stop() {
  log_->stopped = true;  // which is enough for a list on another thread, or one that is set aside
  detail::remove_recorder(log_.get());
}

void Tape::clear() {
  log_->forget();
  log_->released.reset();
}

void Tape::watch(const Tensor& tensor) {
  require_floating("watch", "the tensor", detail::value_of(tensor, "watch"));
  log_->follow(tensor);
}

void Tape::backward(const Tensor& loss, BackwardPath path) {
  detail::check_loss("backward", *log_, loss);
  const std::vector<detail::Recording::Leaf>& leaves = log_->recording.leaves;
  std::vector<detail::VariableIndex> by;
  by.reserve(leaves.size());
  for (const auto& leaf : leaves) by.push_back(leaf.variable);
  const auto handle = [&](std::size_t leaf) { return detail::TensorAccess::identity(leaves[leaf].parameter); };

  Tensors sums = detail::run_backward(*log_, loss, by, path, [&](std::size_t leaf, const Tensor& gradient) {
    if (!gradient.defined()) return gradient;
    const Device device = handle(leaf)->value.device().device;  // it may have moved since the forward pass
    const Tensor term = gradient.device() == device ? gradient : gradient.to(device);
    return handle(leaf)->grad.defined() ? handle(leaf)->grad + term : term;
  });
  for (std::size_t leaf = 0; leaf < leaves.size(); ++leaf) {
    if (sums[leaf].defined()) handle(leaf)->grad = std::move(sums[leaf]);
  }
  stop();
  log_->forget();
}

Tensors Tape::gradients(const Tensor& loss, const Tensors& by, BackwardPath path) {
  detail::check_loss("gradients", *log_, loss);
  std::vector<detail::VariableIndex> variables;
  for (const Tensor& tensor : by) {
    variables.push_back(detail::handle_of(tensor, "gradients").requires_grad ? log_->follow(tensor)
                                                                             : log_->recording.find(tensor));
    if (variables.back() == detail::kNoVariable) {
      detail::fail("gradients: tensor ", variables.size() - 1,
                   " is not a parameter or a recorded result; watch() it before using it");
    }
  }
  Tensors gradients = detail::run_backward(
      *log_, loss, variables, path,
      [&](std::size_t place, const Tensor& gradient) { return gradient.defined() ? gradient : zeros_like(by[place]); });
  stop();
  log_->forget();
  return gradients;
}

std::string Tape::backward_path() const { return log_->last_path; }

TapeMemory Tape::memory() const {
  return memory_report(log_->released ? *log_->released : holdings_of(log_->recording));
}

Tensors checkpoint(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs) {
  const auto recorders = detail::op_hooks().recorders;
  for (const auto& recorder : recorders) recorder->begin_checkpoint();
  const detail::AtExit end([&] {
    for (const auto& recorder : recorders) recorder->end_checkpoint();
  });
  return function(inputs);
}

Tensor checkpoint(const std::function<Tensor(const Tensor&)>& function, const Tensor& input) {
  return checkpoint([&](const Tensors& inputs) { return Tensors{function(inputs[0])}; }, Tensors{input})[0];
}

std::map<std::string, std::int64_t> backward_fallbacks(bool reset) {
  auto& settings = detail::process_instance<detail::BackwardSettings>();
  const detail::GraphLock lock(settings.mutex);
  return reset ? std::exchange(settings.fallbacks, {}) : settings.fallbacks;
}

bool set_backward_strict(bool strict) {
  auto& settings = detail::process_instance<detail::BackwardSettings>();
  const detail::GraphLock lock(settings.mutex);
  const bool before = settings.is_strict();
  settings.strict = strict;
  return before;
}

}  // namespace torshq
