// Reverse-mode gradients.
#pragma once
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "base/scoped.hpp"
#include "tensor/no_grad.hpp"
#include "tensor/tensor.hpp"

namespace torshq {
namespace detail {
class TapeLog;
}  // namespace detail

// The tensor memory that a tape keeps alive, or will once it is computed. A buffer counts once.
struct TapeMemory {
  struct Op {
    std::string op;
    std::int64_t nodes = 0;
    std::size_t bytes = 0;
  };
  std::int64_t nodes = 0;
  std::size_t bytes_total = 0;
  std::size_t bytes_inputs = 0;     // came from outside the tape: clearing it frees none of this
  std::size_t bytes_snapshots = 0;  // results of recorded ops
  std::size_t bytes_fields = 0;     // saved only for a derivative: masks, indices, statistics
  std::vector<Op> by_op;            // heaviest first
  std::string str() const;
};

// graph: all derivatives are fused and launched as one plan, or only queued in deferred mode. closures: they run one by
// one, which is also the fallback when the graph is refused or cannot be built.
enum class BackwardPath { graph, closures };

// Records this thread's ops until stop(), backward() or its end. Several may record at once.
class Tape : detail::Pinned {
 public:
  [[nodiscard]] Tape();
  ~Tape();

  void stop();
  // Forgets what was recorded. A tape that was recording goes on.
  void clear();
  // Follows a tensor that is not a parameter, so that gradients() can be asked about it.
  void watch(const Tensor& tensor);

  // Adds into each parameter's grad(), and releases what the tape held. If it throws, it has done neither.
  void backward(const Tensor& loss, BackwardPath path = BackwardPath::graph);
  // The same pass, but it returns the gradients by these tensors (parameters, watched tensors or recorded results) and
  // changes no grad(). One that the loss does not depend on is zeros.
  Tensors gradients(const Tensor& loss, const Tensors& by, BackwardPath path = BackwardPath::graph);

  std::string backward_path() const;  // of the last pass: "graph", or "closures (<reason>)"
  TapeMemory memory() const;          // after backward(): what it held just before

 private:
  std::shared_ptr<detail::TapeLog> log_;
};

// Calls `function` once. A tape keeps only what enters it, and recomputes the rest during backward by running the
// recorded ops again: dropout masks are the same, and observers and running statistics are fed once.
Tensor checkpoint(const std::function<Tensor(const Tensor&)>& function, const Tensor& input);
Tensors checkpoint(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs);

// How often each "closures (<reason>)" was taken, unasked, in this process.
std::map<std::string, std::int64_t> backward_fallbacks(bool reset = false);
// In strict mode an error while building the graph is thrown rather than fallen back from. Returns the old setting.
// The default is TORSHQ_BACKWARD_STRICT.
bool set_backward_strict(bool strict);

}  // namespace torshq
