#include "runtime/module.hpp"

#include <algorithm>
#include <unordered_set>

#include "runtime/state_loader.hpp"
#include "tensor/hooks.hpp"

namespace torshq {
namespace detail {
namespace {

// One call of a module. They form this thread's stack.
class ModuleCall : Pinned {
 public:
  explicit ModuleCall(Module& running)
      : model(running),
        outer(innermost),
        module_hook_(op_hooks().module, &running),
        path_hook_(op_hooks().module_path, &running_module_path) {
    innermost = this;
  }
  ~ModuleCall() { innermost = outer; }

  static inline thread_local ModuleCall* innermost = nullptr;
  Module& model;
  ModuleCall* outer;
  Tensors later_outputs;  // those after the first, which Module::forward() cannot return

 private:
  Override<const Module*> module_hook_;
  Override<std::string (*)()> path_hook_;
};

thread_local const TrainingOverride* innermost_training_override = nullptr;
thread_local const Module* module_in_default_forward = nullptr;

// Under every path, so a module that is adopted twice is visited twice.
void visit_module_tree(const Module& root, const std::string& path,
                       FunctionRef<void(const std::string&, const Module&)> visit) {
  visit(path, root);
  for (const auto& [name, child] : root.named_children()) visit_module_tree(*child, dotted(path, name), visit);
}

std::string running_module_label() {
  const std::string path = running_module_path();
  return path.empty() ? "Module" : "Module '" + path + "'";
}

Tensor first_module_output(Tensors outputs) {
  if (outputs.empty()) fail(running_module_label(), ": forward_many() gave no output");
  return std::move(outputs[0]);
}

Tensors without_names(const NamedTensors& named) {
  Tensors tensors;
  for (const auto& entry : named) tensors.push_back(entry.second);
  return tensors;
}

template <class Entries>
auto find_by_name(Entries& entries, const std::string& name) {
  return std::find_if(entries.begin(), entries.end(), [&](const auto& entry) { return entry.first == name; });
}

// Makes every new value before it changes any.
void convert_module_tensors(const Module& model, FunctionRef<Tensor(const Tensor&)> convert) {
  Tensors targets = model.parameters();
  for (const Tensor& buffer : model.buffers()) targets.push_back(buffer);
  Tensors values, gradients;
  for (const Tensor& target : targets) {
    const Tensor& gradient = handle_of(target).grad;
    values.push_back(convert(target));
    gradients.push_back(gradient.defined() ? convert(gradient) : Tensor());
  }
  for (std::size_t index = 0; index < targets.size(); ++index) {
    rebind(targets[index], values[index]);
    handle_of(targets[index]).grad = gradients[index];
  }
}

Tensor registered_as(Role role, const std::string& name, const Tensor& initial) {
  if (!initial.defined()) fail("Module: the tensor given for '", name, "' is undefined");
  return TensorAccess::identity(initial)->role == role ? initial : make_state(initial, role);
}

}  // namespace
}  // namespace detail

Module::~Module() = default;

Tensor Module::operator()(const Tensor& x) {
  const detail::ModuleCall running(*this);
  if (entry_of_one_input() != detail::ModuleEntry::forward_many) return forward(x);
  return detail::first_module_output(forward_many({x}));
}

Tensor Module::operator()(const Tensors& inputs) {
  const detail::ModuleCall running(*this);
  return detail::first_module_output(enter(inputs));
}

Tensors Module::call(const Tensors& inputs) {
  const detail::ModuleCall running(*this);
  return enter(inputs);
}

Tensors Module::enter(const Tensors& inputs) {
  if (inputs.size() != 1 || entry_of_one_input() != detail::ModuleEntry::forward) return forward_many(inputs);
  Tensors outputs = {forward(inputs[0])};
  const Tensors& later = detail::ModuleCall::innermost->later_outputs;
  outputs.insert(outputs.end(), later.begin(), later.end());
  return outputs;
}

Tensor Module::forward(const Tensor& x) {
  const detail::Override<const Module*> here(detail::module_in_default_forward, this);
  Tensors outputs = forward_many({x});
  detail::ModuleCall* running = detail::ModuleCall::innermost;
  if (!outputs.empty() && running != nullptr && &running->model == this) {
    running->later_outputs.assign(outputs.begin() + 1, outputs.end());
  }
  return detail::first_module_output(std::move(outputs));
}

Tensors Module::forward_many(const Tensors& inputs) {
  if (detail::module_in_default_forward == this) {
    detail::fail(detail::running_module_label(), ": it overrides neither forward() nor forward_many()");
  }
  if (inputs.size() != 1)
    detail::fail(detail::running_module_label(), ": it takes 1 input, but was given ", inputs.size());
  return {forward(inputs[0])};
}

void Module::train(bool training) {
  const NamedModules tree = named_modules();
  for (const auto& entry : tree) entry.second->before_mode_change(training);
  for (const auto& entry : tree) entry.second->mode_ = training ? detail::ModuleMode::train : detail::ModuleMode::eval;
}

bool Module::is_training() const {
  return detail::innermost_training_override != nullptr ? detail::innermost_training_override->training()
                                                        : mode_ != detail::ModuleMode::eval;
}

void Module::to(Device device) {
  detail::convert_module_tensors(*this, [&](const Tensor& old) { return detail::settled(old, old.dtype(), device); });
  for (const auto& entry : named_modules()) entry.second->after_move(device);
}

void Module::to(DType dtype) {
  if (!is_floating(dtype)) detail::fail("Module::to: parameters are floats, so they cannot become ", dtype);
  detail::convert_module_tensors(*this, [&](const Tensor& old) {
    return detail::settled(old, is_floating(old.dtype()) ? dtype : old.dtype(), old.device());
  });
}

Device Module::device() const {
  if (!parameters_.empty()) return parameters_[0].second.device();
  if (!buffers_.empty()) return buffers_[0].second.device();
  for (const auto& entry : children_) {
    // A child with no tensors says "cpu" too, so look on.
    const Device found = entry.second->device();
    if (!found.is_cpu() || !entry.second->parameters().empty()) return found;
  }
  return Device::cpu();
}

NamedTensors Module::named_tensors(NamedTensors Module::*kind) const {
  NamedTensors found;
  std::unordered_set<const void*> seen;
  detail::visit_module_tree(*this, "", [&](const std::string& path, const Module& owner) {
    for (const auto& [name, tensor] : owner.*kind) {
      if (!seen.insert(detail::TensorAccess::identity(tensor)).second) continue;
      found.emplace_back(detail::dotted(path, name), tensor);
    }
  });
  return found;
}

NamedTensors Module::named_parameters() const { return named_tensors(&Module::parameters_); }
NamedTensors Module::named_buffers() const { return named_tensors(&Module::buffers_); }
Tensors Module::parameters() const { return detail::without_names(named_parameters()); }
Tensors Module::buffers() const { return detail::without_names(named_buffers()); }

std::int64_t Module::parameter_count() const {
  std::int64_t count = 0;
  for (const Tensor& tensor : parameters()) count += tensor.numel();
  return count;
}

void Module::set_requires_grad(bool required) {
  for (Tensor& tensor : parameters()) tensor.set_requires_grad(required);
}

void Module::zero_grad() {
  for (Tensor& tensor : parameters()) tensor.clear_grad();
}

std::vector<Module*> Module::children() const {
  std::vector<Module*> found;
  for (const auto& entry : children_) found.push_back(entry.second.get());
  return found;
}

NamedModules Module::named_children() const {
  NamedModules found;
  for (const auto& [name, child] : children_) found.emplace_back(name, child.get());
  return found;
}

NamedModules Module::named_modules() {
  NamedModules found, waiting = {{"", this}};
  std::unordered_set<const void*> seen;
  while (!waiting.empty()) {
    const auto [path, next] = std::move(waiting.back());
    waiting.pop_back();
    if (!seen.insert(next).second) continue;
    found.emplace_back(path, next);
    for (auto child = next->children_.rbegin(); child != next->children_.rend(); ++child) {
      waiting.emplace_back(detail::dotted(path, child->first), child->second.get());
    }
  }
  return found;
}

Module& Module::submodule(const std::string& path) {
  Module* found = path.empty() ? this : nullptr;
  detail::visit_module_tree(*this, "", [&](const std::string& parent_path, const Module& parent) {
    for (const auto& [name, child] : parent.children_) {
      if (detail::dotted(parent_path, name) == path) found = child.get();
    }
  });
  if (found == nullptr) detail::fail("submodule: there is no module named '", path, "'");
  return *found;
}

Tensor Module::get_parameter(const std::string& name) const {
  Tensor found;
  detail::visit_module_tree(*this, "", [&](const std::string& path, const Module& owner) {
    for (const auto& [own_name, tensor] : owner.parameters_) {
      if (detail::dotted(path, own_name) == name) found = tensor;
    }
  });
  if (!found.defined()) detail::fail("get_parameter: there is no parameter named '", name, "'");
  return found;
}

TensorMap Module::state() const {
  TensorMap found;
  detail::visit_module_tree(*this, "", [&](const std::string& path, const Module& owner) {
    owner.save_own_state(path.empty() ? path : path + '.', found);
  });
  return found;
}

void Module::load_state(const TensorMap& state) {
  detail::StateLoader loader(state);
  loader.expect_module("", *this);
  loader.prepare("load_state");
  loader.commit();
}

std::shared_ptr<void> Module::preserve_own_state() { return nullptr; }

void Module::save_own_state(const std::string& prefix, TensorMap& state) const {
  for (const NamedTensors* kind : {&parameters_, &buffers_}) {
    for (const auto& [name, tensor] : *kind) {
      if (state.emplace(prefix + name, detail::snapshot(tensor)).second) continue;
      detail::fail("state: two tensors are named '", prefix, name, "'");
    }
  }
}

void Module::load_own_state(const std::string& prefix, detail::StateLoader& loader) {
  for (const NamedTensors* kind : {&parameters_, &buffers_}) {
    for (const auto& [name, tensor] : *kind) loader.expect(prefix + name, tensor);
  }
}

void Module::require_new_name(const std::string& name) const {
  if (name.empty()) detail::fail("Module: a parameter, buffer or child needs a name");
  if (detail::find_by_name(parameters_, name) != parameters_.end() ||
      detail::find_by_name(buffers_, name) != buffers_.end() ||
      detail::find_by_name(children_, name) != children_.end()) {
    detail::fail("Module: the name '", name, "' is taken");
  }
}

Module& Module::adopt(const std::string& name, std::shared_ptr<Module> child) {
  require_new_name(name);
  if (child == nullptr) detail::fail("Module: the child given for '", name, "' is null");
  for (const auto& entry : child->named_modules()) {
    if (entry.second == this) detail::fail("Module: adopting '", name, "' would make it its own descendant");
  }
  children_.emplace_back(name, std::move(child));
  return *children_.back().second;
}

Tensor Module::add_parameter(const std::string& name, const Tensor& initial) {
  require_new_name(name);
  if (initial.defined() && !is_floating(initial.dtype())) {
    detail::fail("Module: the parameter '", name, "' must be a float tensor, not ", initial.dtype());
  }
  return parameters_.emplace_back(name, detail::registered_as(detail::Role::parameter, name, initial)).second;
}

Tensor Module::add_buffer(const std::string& name, const Tensor& initial) {
  require_new_name(name);
  return buffers_.emplace_back(name, detail::registered_as(detail::Role::buffer, name, initial)).second;
}

ModuleModeScope::ModuleModeScope(Module& model, bool training) {
  for (const auto& entry : model.named_modules()) saved_.emplace_back(entry.second, entry.second->mode_);
  model.train(training);
}

ModuleModeScope::~ModuleModeScope() {
  for (const auto& [changed, mode] : saved_) changed->mode_ = mode;
}

namespace detail {

TrainingOverride::TrainingOverride(bool training, Statistics statistics)
    : training_(training), statistics_(statistics), outer_(std::exchange(detail::innermost_training_override, this)) {}

TrainingOverride::~TrainingOverride() { detail::innermost_training_override = outer_; }

const TrainingOverride* TrainingOverride::current() { return detail::innermost_training_override; }

bool learns_statistics(const Module& module) {
  return module.is_training() &&
         (innermost_training_override == nullptr || !innermost_training_override->freezes_statistics());
}

std::string running_module_path() {
  std::string path;
  for (const detail::ModuleCall* running = detail::ModuleCall::innermost; running != nullptr;
       running = running->outer) {
    for (const auto& [name, descendant] : running->model.named_modules()) {
      if (descendant == op_hooks().module) path = name;
    }
  }
  return path;
}

bool owns_descendants_alone(const Module& model) {
  return std::all_of(model.children_.begin(), model.children_.end(), [](const auto& child) {
    return child.second.use_count() == 1 && owns_descendants_alone(*child.second);
  });
}

std::string dotted(const std::string& path, const std::string& name) {
  return path.empty() || name.empty() ? path + name : path + '.' + name;
}

}  // namespace detail
}  // namespace torshq
