// How higher layers take part in this thread's ops. Set a field with an Override.
#pragma once
#include <memory>
#include <string>
#include <vector>

#include "base/instances.hpp"
#include "plan/memory.hpp"
#include "plan/modes.hpp"
#include "tensor/op.hpp"

namespace torshq {
class Module;
}  // namespace torshq

namespace torshq::detail {

// Sees an op before it is checked or lowered, and may issue others in its place. It does not see those.
class Interceptor : Pinned {
 public:
  // False lets the op run as it is.
  virtual bool intercept(const Op& op, Span<Tensor> inputs, Results& results) = 0;

 protected:
  Interceptor() = default;
  ~Interceptor() = default;
};

// Sees the ops that run, after any interceptor.
class Recorder : Pinned {
 public:
  virtual ~Recorder() = default;
  // Whether it will take the op's derivative.
  virtual bool differentiates(const Op& op, Span<Tensor> inputs) const = 0;
  virtual void record(const Op& op, const Lowering& call) = 0;
  // The ops between these two are to be recomputed rather than saved. They nest.
  virtual void begin_checkpoint() {}
  virtual void end_checkpoint() noexcept {}
};

struct OpHooks {
  Interceptor* interceptor = nullptr;
  std::vector<std::shared_ptr<Recorder>> recorders;
  int no_grad_depth = 0;  // a tape records only at the depth at which it was made
  const Substitutes* substitutes = nullptr;

  const Module* module = nullptr;          // the innermost one that is running
  std::string (*module_path)() = nullptr;  // its name, for messages
  const char* derivative_of = nullptr;     // the op whose derivative is being issued
  bool checks_nan = false;
  bool in_lowering = false;
};

inline OpHooks& op_hooks() { return thread_instance<OpHooks>(); }
void remove_recorder(const Recorder* recorder) noexcept;

// While it lives, the interceptor and the recorders that exist see nothing.
class UnhookedScope : Pinned {
 public:
  [[nodiscard]] UnhookedScope()
      : interceptor_(op_hooks().interceptor, nullptr),
        recorders_(op_hooks().recorders, std::vector<std::shared_ptr<Recorder>>()) {}

 private:
  Override<Interceptor*> interceptor_;
  Override<std::vector<std::shared_ptr<Recorder>>> recorders_;
};

// For work on the side of a forward pass: no tape, capture, interceptor or pool sees it, and it is fused.
class AsideScope : Pinned {
 public:
  [[nodiscard]] AsideScope();
  ~AsideScope();

 private:
  UnhookedScope unhooked_;
  PoolScope pool_{nullptr};
  DeferScope defer_;
};

}  // namespace torshq::detail
