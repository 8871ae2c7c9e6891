// Loading named tensors in two phases, so that a load which fails changes nothing.
#pragma once
#include <functional>
#include <set>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "base/span.hpp"
#include "runtime/module.hpp"

namespace torshq::detail {

struct Handle;

class StateLoader : Pinned {
 public:
  explicit StateLoader(const TensorMap& given) : given_(given) {}

  const TensorMap& given() const { return given_; }
  // Everything that `model` and its descendants ask for, under names that begin with `prefix`.
  void expect_module(const std::string& prefix, Module& model);
  // `target` will take the tensor of this name, which must be there and fit it.
  void expect(const std::string& name, const Tensor& target);
  // Marks the name as known. Undefined when it is not there.
  Tensor take(const std::string& name);
  // As take(), but a name that is missing or has another shape is a complaint, and gives an undefined tensor.
  Tensor require(const std::string& name, const Shape& shape);
  void complain(const std::string& problem);
  // Runs after the expected tensors have their values. It must not fail, so it may not allocate.
  void on_commit(std::function<void()> action);
  // These too take effect at the commit.
  void replace_tensors(Module& model, NamedTensors parameters, NamedTensors buffers);
  void leave_in_eval(Module& model);

  // Throws one Error, beginning with `what`, that lists every problem and every name that nobody took. Otherwise
  // converts the tensors for their targets. Changes nothing.
  void prepare(const std::string& what);
  void commit();

 private:
  struct Slot {
    Tensor target, value;
    std::string name;  // that gave the value, or else the first that was looked for
  };

  bool fits(const std::string& name, const Tensor& value, const Shape& shape);
  std::string report();

  const TensorMap& given_;
  std::set<std::string> taken_;
  std::vector<Slot> slots_;
  std::unordered_map<const Handle*, std::size_t> slot_of_;
  std::vector<std::string> missing_, problems_;
  std::vector<std::function<void()>> actions_;
};

// The value of `source` as a tensor to keep: computed, dense, outside any pool and seen by no tape.
Tensor settled(const Tensor& source, DType dtype, Device device);

// At its end, gives the tensors back the values and gradients that they had at its start.
class StateRestorer : Pinned {
 public:
  [[nodiscard]] explicit StateRestorer(const Tensors& tensors);
  ~StateRestorer();

  // Goes back for as long as the action takes.
  void while_restored(FunctionRef<void()> action) const;

 private:
  void restore() const;

  struct Saved {
    Tensor target, value, gradient;
  };
  std::vector<Saved> saved_;
};

// The outputs of `forward`, which must assign none of `state`: a frozen model would keep one value of it for ever.
Tensors call_leaving_state(const std::string& asker, const NamedTensors& state, FunctionRef<Tensors()> forward);

// The same as StateRestorer, for all that a step of training changes in a model.
class ModuleRestorer : Pinned {
 public:
  [[nodiscard]] explicit ModuleRestorer(Module& model);

 private:
  StateRestorer parameters_, buffers_;
  std::vector<std::shared_ptr<void>> of_modules_;
};

}  // namespace torshq::detail
