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
  // Whether it may be shown one turn of a loop, on tensors without values, to stand for all the turns.
  virtual bool treats_turns_alike() const { return false; }

 protected:
  Interceptor() = default;
  ~Interceptor() = default;
};

// Sees the ops that run, after any interceptor.
class Recorder : Pinned {
 public:
  virtual ~Recorder() = default;
  virtual bool is_recording() const = 0;  // not within a NoGradScope
  // Whether it will take the op's derivative.
  virtual bool differentiates(const Op& op, Span<Tensor> inputs) const = 0;
  virtual void record(const Op& op, const Lowering& call) = 0;
  // The ops between these two are to be recomputed rather than saved. They nest.
  virtual void begin_checkpoint() {}
  virtual void end_checkpoint() noexcept {}
};

struct LayerUse;
struct Node;

// Writes the ops that run into a graph, and hears of each extent that the code around them reads.
class Tracer : Pinned {
 public:
  virtual void record(const Op& op, const Lowering& call) = 0;
  virtual void read_extent(const Tensor& x, int axis) = 0;
  // This element of an attribute of the next op is that extent, whatever it will be.
  virtual void carry_extent(const char* attribute, int element, const Tensor& x, int axis) = 0;
  virtual void use_layer(const LayerUse& use) = 0;

  // Runs `issue`, which fills in the results, and records `op` in place of the ops that it issues.
  void record_whole(const Op& op, Lowering& call, FunctionRef<void()> issue);

  static inline thread_local Tracer* active = nullptr;

 protected:
  explicit Tracer(bool fixes_sizes) : fixes_sizes_(fixes_sizes) {}
  ~Tracer() = default;

  const bool fixes_sizes_;  // then nothing is kept whole, and extents are plain numbers
  bool in_whole_ = false;
};

// x's extents for the library's own checks. Unlike shape(), it leaves a saved graph free to run at other sizes, so no
// op may depend on what it gives.
inline const Shape& peek_shape(const Tensor& x, const char* op = "shape") { return value_of(x, op).shape(); }
// x's extents along [first, last), to begin an attribute of the very next op. A saved graph takes them afresh.
Shape carried_extents(const char* attribute, const Tensor& x, int first, int last);

// A range that symbolic indices must keep to, once they have values.
struct IndexCheck {
  Value indices;
  std::int64_t lo, hi;
};

struct OpHooks {
  Interceptor* interceptor = nullptr;
  std::vector<std::shared_ptr<Recorder>> recorders;
  int no_grad_depth = 0;  // a tape records only at the depth at which it was made
  const Substitutes* substitutes = nullptr;
  std::vector<IndexCheck>* index_checks = nullptr;

  const Module* module = nullptr;                             // the innermost one that is running
  std::string (*module_path)() = nullptr;                     // its name, for messages
  bool (*module_learns_statistics)(const Module&) = nullptr;  // from its batches, as batch norm does in training
  const char* derivative_of = nullptr;                        // the op whose derivative is being issued
  const Node* node = nullptr;                                 // of a graph, that is running
  bool checks_nan = false;
  bool in_compound = false;
  bool in_lowering = false;
};

inline OpHooks& op_hooks() { return thread_instance<OpHooks>(); }
void remove_recorder(const Recorder* recorder) noexcept;

// While it lives, the interceptor, the recorders and the tracer that exist see nothing.
class UnhookedScope : Pinned {
 public:
  [[nodiscard]] UnhookedScope();
  ~UnhookedScope();

 private:
  Override<Interceptor*> interceptor_;
  Override<std::vector<std::shared_ptr<Recorder>>> recorders_;
  Override<Tracer*> tracer_{Tracer::active, nullptr};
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
