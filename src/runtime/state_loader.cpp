#include "runtime/state_loader.hpp"

#include "ops/shape/views.hpp"
#include "plan/memory.hpp"
#include "plan/queue.hpp"
#include "tensor/handle.hpp"
#include "tensor/no_grad.hpp"

namespace torshq::detail {
namespace {

bool is_pytorch_batch_counter(const std::string& name) {
  return name.substr(name.rfind('.') + 1) == "num_batches_tracked";
}

std::string listed_names(const std::vector<std::string>& names) {
  std::string list;
  for (const std::string& name : names) list += (list.empty() ? "'" : ", '") + name + "'";
  return list;
}

// NaNs are equal here: the question is whether two names hold one tensor.
bool hold_same_elements(const Tensor& a, const Tensor& b) {
  if (a.dtype() != b.dtype()) return false;
  if (value_of(a).buffer == value_of(b).buffer && value_of(a).layout == value_of(b).layout) return true;
  const auto bytes_of = [](const Tensor& tensor) {
    std::string bytes(static_cast<std::size_t>(tensor.numel()) * dtype_size(tensor.dtype()), '\0');
    tensor.copy_to(bytes.data());
    return bytes;
  };
  return bytes_of(a) == bytes_of(b);
}

}  // namespace

void StateLoader::expect_module(const std::string& prefix, Module& model) {
  model.load_own_state(prefix, *this);
  for (const auto& [name, child] : model.named_children()) expect_module(prefix + name + '.', *child);
}

void StateLoader::expect(const std::string& name, const Tensor& target) {
  const auto [position, is_new] = slot_of_.emplace(TensorAccess::identity(target), slots_.size());
  if (is_new) slots_.push_back({target, {}, name});
  Slot& slot = slots_[position->second];
  const Tensor value = take(name);
  if (!value.defined()) return;
  if (fits(name, value, target.shape())) {
    if (value.dtype() != target.dtype() && !(is_floating(value.dtype()) && is_floating(target.dtype()))) {
      complain(text("'", name, "' is ", value.dtype(), ", but ", target.dtype(), " is expected"));
    } else if (slot.value.defined() && problems_.empty() && !hold_same_elements(slot.value, value)) {
      complain(text("'", slot.name, "' and '", name, "' differ, but they are tied in the model"));
    }
  }
  slot = {target, value, name};
}

Tensor StateLoader::take(const std::string& name) {
  const auto found = given_.find(name);
  if (found == given_.end()) return {};
  taken_.insert(name);
  return found->second;
}

Tensor StateLoader::require(const std::string& name, const Shape& shape) {
  const Tensor value = take(name);
  if (!value.defined()) missing_.push_back(name);
  return value.defined() && fits(name, value, shape) ? value : Tensor();
}

bool StateLoader::fits(const std::string& name, const Tensor& value, const Shape& shape) {
  if (value.shape() != shape) {
    complain(text("'", name, "' has shape ", value.shape(), ", but ", shape, " is expected"));
    return false;
  }
  if (is_placeholder(value)) complain(text("'", name, "' has a shape but no values"));
  return !is_placeholder(value);
}

void StateLoader::complain(const std::string& problem) { problems_.push_back(problem); }

void StateLoader::on_commit(std::function<void()> action) { actions_.push_back(std::move(action)); }

void StateLoader::replace_tensors(Module& model, NamedTensors parameters, NamedTensors buffers) {
  on_commit([&model, parameters = std::move(parameters), buffers = std::move(buffers)]() mutable {
    model.parameters_ = std::move(parameters);
    model.buffers_ = std::move(buffers);
  });
}

void StateLoader::leave_in_eval(Module& model) {
  for (const auto& entry : model.named_modules()) {
    entry.second->before_mode_change(false);
    on_commit([changed = entry.second] { changed->mode_ = ModuleMode::eval; });
  }
}

std::string StateLoader::report() {
  for (Slot& slot : slots_) {
    if (!slot.value.defined() && handle_of(slot.target).may_be_unsaved) slot.value = slot.target;
    if (!slot.value.defined()) missing_.push_back(slot.name);
  }
  std::vector<std::string> unexpected;
  for (const auto& entry : given_) {
    if (taken_.count(entry.first) == 0 && !is_pytorch_batch_counter(entry.first)) unexpected.push_back(entry.first);
  }
  std::string lines;
  if (!missing_.empty()) lines += "\n  missing: " + listed_names(missing_);
  if (!unexpected.empty()) lines += "\n  unexpected: " + listed_names(unexpected);
  for (const std::string& problem : problems_) lines += "\n  " + problem;
  return lines;
}

void StateLoader::prepare(const std::string& what) {
  const std::string lines = report();
  if (!lines.empty()) fail(what, ": the tensors do not fit, so nothing was loaded", lines);
  for (Slot& slot : slots_) slot.value = settled(slot.value, slot.target.dtype(), slot.target.device());
}

void StateLoader::commit() {
  for (const Slot& slot : slots_) rebind(slot.target, slot.value);
  for (const auto& action : actions_) action();
}

Tensor settled(const Tensor& source, DType dtype, Device device) {
  if (is_placeholder(source)) return TensorAccess::make(placeholder(source.shape(), dtype, device_state(device)));
  const NoGradScope unrecorded;
  const PoolScope outside_pools(nullptr);
  const ModeScope at_once(Mode::eager);
  const Override with_values(graph_thread().shapes_only, false);
  Tensor value = snapshot(source);
  if (!value_of(value).layout.is_dense()) value = contiguous(value);
  if (value.dtype() != dtype) value = value.to(dtype);
  if (value.device() != device) value = value.to(device);
  return snapshot(make_state(value, Role::buffer));
}

StateRestorer::StateRestorer(const Tensors& tensors) {
  for (const Tensor& tensor : tensors) saved_.push_back({tensor, snapshot(tensor), handle_of(tensor).grad});
}

StateRestorer::~StateRestorer() { restore(); }

void StateRestorer::while_restored(FunctionRef<void()> action) const {
  Tensors targets;
  for (const Saved& saved : saved_) targets.push_back(saved.target);
  const StateRestorer present(targets);
  restore();
  action();
}

void StateRestorer::restore() const {
  // Other threads may be running the model, so what has not changed is not written.
  for (const Saved& saved : saved_) {
    Handle& handle = handle_of(saved.target);
    const Value& old = value_of(saved.value);
    if (handle.value.buffer != old.buffer || !(handle.value.layout == old.layout)) handle.value = old;
    if (!handle.grad.is_same(saved.gradient)) handle.grad = saved.gradient;
  }
}

Tensors call_leaving_state(const std::string& asker, const NamedTensors& state, FunctionRef<Tensors()> forward) {
  Tensors tensors;
  std::vector<const Buffer*> before;
  for (const auto& entry : state) {
    tensors.push_back(entry.second);
    before.push_back(value_of(entry.second).buffer.get());
  }
  const StateRestorer restorer(tensors);
  Tensors outputs = forward();
  for (std::size_t index = 0; index < state.size(); ++index) {
    if (value_of(tensors[index]).buffer.get() == before[index]) continue;
    fail(asker, "the model assigns '", state[index].first,
         "' in eval(); pass state in as an input, and take it back as an output");
  }
  return outputs;
}

ModuleRestorer::ModuleRestorer(Module& model) : parameters_(model.parameters()), buffers_(model.buffers()) {
  for (const auto& entry : model.named_modules()) of_modules_.push_back(entry.second->preserve_own_state());
}

}  // namespace torshq::detail
