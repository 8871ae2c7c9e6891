// Calling a model with large state over and over, as a decoder is for each token.
#pragma once
#include <memory>

#include "runtime/module.hpp"

namespace torshq {

// A CPU model in eval() that takes {inputs..., state...} and gives {outputs..., state...}. Its ops are issued once, at
// these shapes and with the weights that it has now, and each step runs their plan. Unlike a Runner it uses all
// threads, and its state is tensors, which it updates in place once nobody else holds them.
class Stepper {
 public:
  // Throws if the model reads a tensor that depends on its inputs or its state, or draws random numbers.
  Stepper(Module& model, const Tensors& example_inputs, const Tensors& state);
  Stepper(Stepper&& other) noexcept;
  Stepper& operator=(Stepper&& other) noexcept;
  ~Stepper();

  // Gives the outputs. If a kernel refuses its data, the state may be partly updated.
  Tensors step(const Tensors& inputs);
  Tensors state() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace torshq
