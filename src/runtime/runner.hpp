// Inference for real-time threads.
#pragma once
#include <cstddef>
#include <memory>
#include <vector>

#include "runtime/module.hpp"

namespace torshq {
namespace detail {
class FrozenPlan;
}  // namespace detail

// An output that is the next call's input, each by its position.
struct StateLink {
  std::size_t output = 0, input = 0;
};

// What a loaded model's file declares. Any other module has none.
std::vector<StateLink> declared_state(Module& model);

// A CPU model in eval(), frozen at fixed shapes with the weights that it has now. Runners share the weights, and keep
// them alive. Each belongs to one thread at a time.
class Runner {
 public:
  struct Port {
    Shape shape;
    DType dtype = DType::f32;
    std::size_t bytes = 0;
  };

  // Throws if the model reads a tensor that depends on the inputs, or assigns one to its own state.
  Runner(Module& model, const Tensors& example_inputs);
  // It keeps this state, or else the declared one. State starts as the examples' values, and is not among inputs() and
  // outputs(). With any, the arithmetic is that of an ExactScope.
  Runner(Module& model, const Tensors& example_inputs, const std::vector<StateLink>& state);
  Runner(Runner&& other) noexcept;
  Runner& operator=(Runner&& other) noexcept;
  ~Runner();

  const std::vector<Port>& inputs() const { return inputs_; }
  const std::vector<Port>& outputs() const { return outputs_; }

  // On dense, row-major buffers that do not overlap, with no allocation, lock or system call. False if a pointer is
  // null or misaligned, or a kernel refuses its data (a token outside an embedding, say).
  bool run(const void* const* inputs, void* const* outputs) noexcept;
  // Any number of calls, 0 too. Each buffer holds their values one call after another.
  bool run_block(const void* const* inputs, void* const* outputs, std::size_t calls) noexcept;
  void reset() noexcept;  // the state starts afresh

 private:
  std::vector<Port> inputs_, outputs_;
  std::unique_ptr<detail::FrozenPlan> plan_;
};

}  // namespace torshq
