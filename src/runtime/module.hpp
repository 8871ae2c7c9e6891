// A model, or a part of one: named parameters, buffers and children, and a forward function.
#pragma once
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "base/scoped.hpp"
#include "tensor/tensor.hpp"

namespace torshq {
class Module;
class QuantizedModel;
namespace detail {
class ModuleRestorer;
class StateLoader;
// Which function a lone input goes to. A layer of the library names the one that it does not override: the default then
// leads to the other, so a class derived from the layer may override either.
enum class ModuleEntry { as_called, forward, forward_many };
enum class ModuleMode : std::uint8_t { as_made, train, eval };  // a new module trains, though nobody has asked it to
// Whether nothing but their parents keeps the module's descendants alive.
bool owns_descendants_alone(const Module& model);
// Null for a module of another class. It knows the classes that override class_tag().
template <class Class>
Class* module_as(Module& module);
template <class Class>
inline char module_class_tag = 0;  // not const, so that no linker folds two of them
}  // namespace detail

using TensorMap = std::map<std::string, Tensor>;
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;
using NamedModules = std::vector<std::pair<std::string, Module*>>;

// Several threads may run one module in eval() at once, as long as none of them changes it.
class Module : detail::Pinned {
 public:
  virtual ~Module();

  Tensor operator()(const Tensor& x);
  Tensor operator()(const Tensors& inputs);  // the first output, which is also what losses see
  Tensors call(const Tensors& inputs);       // every output: recurrent state and caches travel this way

  // These reach every descendant. A new module is in train().
  void train(bool training = true);
  void eval() { train(false); }
  bool is_training() const;

  // Parameters and buffers keep their identities, so optimizers stay valid. If either throws, nothing has changed.
  void to(Device device);
  void to(DType dtype);  // the float ones
  // That of the first parameter or buffer, or the CPU when there is none.
  virtual Device device() const;

  // The tensors themselves, in the order of registration, under dotted names as in PyTorch. One that is registered
  // twice (a tied weight) is listed once, under its first name.
  Tensors parameters() const;
  Tensors buffers() const;
  NamedTensors named_parameters() const;
  NamedTensors named_buffers() const;
  // This module's alone, tied or not.
  const NamedTensors& own_parameters() const { return parameters_; }
  const NamedTensors& own_buffers() const { return buffers_; }
  std::int64_t parameter_count() const;  // in elements
  void set_requires_grad(bool required);
  void zero_grad();

  std::vector<Module*> children() const;
  NamedModules named_children() const;
  // This module under "", then its descendants depth first. One that is adopted twice is listed once.
  NamedModules named_modules();
  // These throw for a name that is not there.
  Module& submodule(const std::string& path);
  Tensor get_parameter(const std::string& name) const;

  // Snapshots, which later training leaves alone. A tied weight appears under each of its names.
  TensorMap state() const;
  // Keeps identities, devices and dtypes: floats are converted. A tied weight needs only one of its names, and
  // PyTorch's num_batches_tracked is ignored. Lists every missing, unexpected or misshapen name in one Error, and then
  // has changed nothing.
  void load_state(const TensorMap& state);

 protected:
  Module() = default;

  // Override either one: every way of calling reaches it.
  virtual Tensor forward(const Tensor& x);
  virtual Tensors forward_many(const Tensors& inputs);

  template <class Child, class... Args>
  Child& add(const std::string& name, Args&&... args) {
    return static_cast<Child&>(adopt(name, std::make_shared<Child>(std::forward<Args>(args)...)));
  }
  Module& adopt(const std::string& name, std::shared_ptr<Module> child);
  // A tensor that is already a parameter (or, for add_buffer, a buffer) is registered as it is, which ties the two.
  // To start from its value instead, pass its detach(). Names may hold dots.
  Tensor add_parameter(const std::string& name, const Tensor& initial);
  Tensor add_buffer(const std::string& name, const Tensor& initial);

 private:
  friend class detail::ModuleRestorer;
  friend class ModuleModeScope;
  friend class QuantizedModel;
  friend class detail::StateLoader;
  friend bool detail::owns_descendants_alone(const Module& model);
  template <class Class>
  friend Class* detail::module_as(Module& module);
  virtual const void* class_tag() const { return nullptr; }
  virtual detail::ModuleEntry entry_of_one_input() const { return detail::ModuleEntry::as_called; }

  // For the library's modules that keep more than their registered tensors. Each is called on every module of the tree,
  // parents first, and deals with that module alone. `prefix` is empty or ends in a dot.
  virtual void before_mode_change(bool /*training*/) {}  // may throw, and then no mode changes
  virtual void after_move(Device /*device*/) {}
  virtual void save_own_state(const std::string& prefix, TensorMap& state) const;
  virtual void load_own_state(const std::string& prefix, detail::StateLoader& loader);
  // Before a forward pass in train() that is only planned. Destroying the result undoes what that pass changed.
  virtual std::shared_ptr<void> preserve_own_state();

  Tensors enter(const Tensors& inputs);
  void require_new_name(const std::string& name) const;
  NamedTensors named_tensors(NamedTensors Module::*kind) const;

  NamedTensors parameters_, buffers_;
  std::vector<std::pair<std::string, std::shared_ptr<Module>>> children_;
  detail::ModuleMode mode_ = detail::ModuleMode::as_made;
};

// Calls train(training), and at its end gives each module of the tree the mode that it had.
class ModuleModeScope : detail::Pinned {
 public:
  [[nodiscard]] ModuleModeScope(Module& model, bool training);
  ~ModuleModeScope();

 private:
  std::vector<std::pair<Module*, detail::ModuleMode>> saved_;
};

namespace detail {

template <class Class>
Class* module_as(Module& module) {
  return module.class_tag() == &module_class_tag<Class> ? static_cast<Class*>(&module) : nullptr;
}

// While it lives, is_training() of every module gives this answer on this thread. No module is changed, so it suits a
// model that others share. The innermost one counts.
class TrainingOverride : Pinned {
 public:
  // frozen: batch norm uses its running statistics and leaves them alone, even while training.
  enum class Statistics { follow_mode, frozen };
  [[nodiscard]] explicit TrainingOverride(bool training, Statistics statistics = Statistics::follow_mode);
  ~TrainingOverride();

  static const TrainingOverride* current();  // null when there is none
  bool training() const { return training_; }
  bool freezes_statistics() const { return statistics_ == Statistics::frozen; }

 private:
  bool training_;
  Statistics statistics_;
  const TrainingOverride* outer_;
};

// Whether its batch norm uses the batch's statistics now.
bool learns_statistics(const Module& module);

// The dotted path of the module that this thread is running, within the outermost one that holds it.
std::string running_module_path();

// "a.b", or either part alone when the other is empty.
std::string dotted(const std::string& path, const std::string& name);

}  // namespace detail
}  // namespace torshq
