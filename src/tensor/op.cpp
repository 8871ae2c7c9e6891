#include "tensor/op.hpp"

#include <algorithm>

#include "plan/queue.hpp"
#include "tensor/hooks.hpp"
#include "tensor/map_builder.hpp"

namespace torshq::detail {
namespace {

void launch_as_one_op(const Lowering& call) {
  SmallVector<Buffer*, 8> buffers;
  for (const Results* tensors : {&call.results, &call.fields}) {
    for (const Tensor& tensor : *tensors) {
      Buffer* buffer = value_of(tensor).buffer.get();
      if (!buffer->symbolic) buffers.push_back(buffer);
    }
  }
  compute(buffers, LaunchSite::op);
}

bool holds_nan(const Tensor& tensor) {
  if (!tensor.defined() || !is_floating(tensor.dtype())) return false;
  if (is_placeholder(tensor) || value_of(tensor).buffer->symbolic) return false;
  const Value& value = value_of(tensor);
  MapBuilder map({&value}, (1U << value.shape().size()) - 1);
  const Expr element = map.load(value);
  const Tensor found = TensorAccess::make(map.fold(binary(Opcode::not_equal, element, element), Fold::max));
  map.submit();
  return value.numel() > 0 && found.item<bool>();
}

void refuse_nan(const Lowering& call, OpHooks& hooks) {
  const Override unseen(hooks.in_lowering, true);
  const PoolScope outside(nullptr);
  if (std::none_of(call.results.begin(), call.results.end(), holds_nan)) return;
  std::string where = hooks.derivative_of != nullptr ? text(" in the derivative of ", hooks.derivative_of) : "";
  const std::string path = hooks.module_path != nullptr ? hooks.module_path() : "";
  if (!path.empty()) where += text(" in module \"", path, "\"");
  const auto* tainted = std::find_if(call.inputs.begin(), call.inputs.end(), holds_nan);
  fail(call.op, " gave a NaN", where,
       tainted == call.inputs.end() ? "; none of its inputs has one"
                                    : text("; its input ", tainted - call.inputs.begin(), " already had one"));
}

void issue_with_hooks(const Op& op, Lowering& call, OpHooks& hooks) {
  GraphThread& thread = graph_thread();
  const Op::Form form = op.form();
  thread.begin_op(call.op);
  if (form == Op::Form::user_defined) {
    const UnhookedScope unseen;
    op.lower(call);
  } else {
    const bool fuses = form == Op::Form::composite && thread.mode == Mode::eager;
    const Override nested(hooks.in_lowering, true);
    const Override mode(thread.mode, fuses ? Mode::deferred : thread.mode);
    op.lower(call);
    if (fuses) launch_as_one_op(call);
  }

  if (form == Op::Form::view) {
    require_live(call.op, *call.value(0).buffer);
    const Tensor parameter = parameter_behind(call.inputs[0]);
    for (const Tensor& result : call.results) TensorAccess::identity(result)->view_of = parameter;
  } else if (hooks.checks_nan) {
    refuse_nan(call, hooks);
  }
  if (thread.mode == Mode::checked) drain();
  if (thread.queue.size() >= thread.prune_at) drain_if_overlong(thread);
}

}  // namespace

void Op::derive(Derivation& /*step*/) const { fail(name(), " has no derivative"); }

void issue_op(const Op& op, Lowering& call) { issue_with_hooks(op, call, op_hooks()); }

void add_gradient(Derivation& step, std::size_t input, Value gradient) {
  OpHooks& hooks = op_hooks();
  const Tensor result = TensorAccess::make(std::move(gradient));
  if (hooks.checks_nan) {
    Lowering call("a kernel", {&step.grad(), 1}, false);
    call.results.push_back(result);
    refuse_nan(call, hooks);
  }
  step.add(input, result);
  graph_thread().begin_op(hooks.derivative_of);
}

Results apply_op(const Op& op, Span<Tensor> inputs) {
  OpHooks& hooks = op_hooks();
  Lowering call(op.name(), inputs, false);
  if (hooks.in_lowering) {
    op.lower(call);
    return std::move(call.results);
  }
  if (Interceptor* interceptor = hooks.interceptor) {
    const Override unseen(hooks.interceptor, nullptr);
    if (interceptor->intercept(op, inputs, call.results)) return std::move(call.results);
  }
  if (op.form() == Op::Form::compound) {
    const Override inside(hooks.in_compound, true);
    const auto issue = [&] { op.lower(call); };
    Tracer::active != nullptr ? Tracer::active->record_whole(op, call, issue) : issue();
    return std::move(call.results);
  }
  for (const auto& recorder : hooks.recorders) {
    call.differentiated = call.differentiated || recorder->differentiates(op, inputs);
  }
  issue_with_hooks(op, call, hooks);
  for (const auto& recorder : hooks.recorders) recorder->record(op, call);
  if (Tracer::active != nullptr) Tracer::active->record(op, call);
  return std::move(call.results);
}

void Tracer::record_whole(const Op& op, Lowering& call, FunctionRef<void()> issue) {
  if (fixes_sizes_) return issue();
  {
    const Override inside(in_whole_, true);
    issue();
  }
  record(op, call);
}

Shape carried_extents(const char* attribute, const Tensor& x, int first, int last) {
  for (int axis = first; Tracer::active != nullptr && axis < last; ++axis) {
    Tracer::active->carry_extent(attribute, axis - first, x, axis);
  }
  return sub_shape(peek_shape(x), first, last);
}

UnhookedScope::UnhookedScope()
    : interceptor_(op_hooks().interceptor, nullptr),
      recorders_(op_hooks().recorders, std::vector<std::shared_ptr<Recorder>>()) {}
UnhookedScope::~UnhookedScope() = default;

AsideScope::AsideScope() = default;
AsideScope::~AsideScope() = default;

void remove_recorder(const Recorder* recorder) noexcept {
  auto& recorders = op_hooks().recorders;
  const auto is_it = [&](const auto& entry) { return entry.get() == recorder; };
  recorders.erase(std::remove_if(recorders.begin(), recorders.end(), is_it), recorders.end());
}

}  // namespace torshq::detail
