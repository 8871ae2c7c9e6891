// The interface between the graph and whatever computes. A back end sees descriptors and addresses, never a tensor.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/scoped.hpp"
#include "base/span.hpp"
#include "base/threads.hpp"
#include "kernels/kept_forms.hpp"
#include "kernels/kernel.hpp"

namespace torshq::detail {

// For the branches that inference never takes. amalgamate.py lists the whole files that the macro leaves out.
#ifdef TORSHQ_RUNTIME_ONLY
[[maybe_unused]] constexpr bool kRuntimeOnly = true;
#else
[[maybe_unused]] constexpr bool kRuntimeOnly = false;
#endif

// `data` is the first element, with the layout's offset already applied, and is aligned to its dtype only.
struct Operand {
  void* data = nullptr;
  const Layout* layout = nullptr;
  DType dtype = DType::f32;
  KeptForms* kept = nullptr;  // only for a constant of a plan that will run again

  bool present() const { return layout != nullptr; }
  std::int64_t extent(int axis) const { return layout->shape[axis]; }
  std::int64_t stride(int axis) const { return layout->strides[axis]; }
  std::int64_t numel() const { return layout->numel(); }
  // Null when absent.
  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

// The arguments of one kernel.
struct KernelCall {
  Span<Operand> inputs, outputs;
  Span<Constant> constants;  // on the host
  const Team& team;
};

// An operand within a plan. Plans hold slots, not addresses.
struct SlotUse {
  static constexpr std::int32_t kAbsent = -1;
  std::int32_t slot = kAbsent;
  DType dtype = DType::f32;
  Layout layout;

  bool present() const { return slot != kAbsent; }
};

struct Step {
  Kernel kernel;
  std::vector<SlotUse> inputs, outputs;
};

// The memory that a plan takes for it.
std::size_t bytes_held_by(const Step& step);

// One run of a plan. Any address and any constant may differ from the last run's.
struct Launch {
  Span<void*> slots;
  Span<Constant> constants;
  const Team& team;
  // Kept up to date by the back end, so that after a failure the graph knows what may have been overwritten.
  std::size_t steps_started = 0;
  Span<KeptForms*> kept = {};  // by slot, or empty
};

// A plan, ready to run. Several threads may run one at once.
class Executable : Pinned {
 public:
  virtual ~Executable() = default;
  virtual void run(Launch& launch) = 0;
};

// Work is ordered: each call sees the effects of those before it, and memory may be reused as soon as the last call
// that names it has returned. Every failure is an Error that gives the back end's status.
class Backend : Pinned {
 public:
  virtual ~Backend() = default;

  // Aligned to kAlignment at least. Null when there is no memory. The graph caches blocks, so this may be slow.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void release(void* memory) noexcept = 0;
  // The host's memory may be reused as soon as these return.
  virtual void upload(void* target, const void* host, std::size_t bytes) = 0;
  virtual void download(void* host, const void* source, std::size_t bytes) = 0;
  // Waits for all work so far.
  virtual void synchronize() {}

  virtual bool half_matmul() const { return false; }
  virtual bool half_weights() const { return false; }
  virtual bool dynamic_inputs() const { return false; }
  virtual bool byte_values() const { return false; }
  virtual bool fused_attention() const { return false; }
  // For keys and values of these widths. The second is 0 where there is no value.
  virtual bool integer_attention(const IntegerAttention& /*kernel*/, std::int64_t /*width*/,
                                 std::int64_t /*out*/) const {
    return false;
  }
  virtual bool coded_results() const { return false; }
  virtual bool codes_beside_norms() const { return false; }
  virtual bool rounded_attention() const { return false; }
  virtual bool repeats() const { return false; }
  // f16 or bf16 if the step rounds this f32 input to that type before all else, and so takes it in either; else f32. A
  // back end that ever says so also writes the first result of a product or a norm, and attention's, in that type.
  virtual DType rounded_type(const Step& /*step*/, std::size_t /*input*/) const { return DType::f32; }
  virtual std::size_t packed_bytes(const CodeMatrix& matrix) const = 0;

  virtual void execute(const Kernel& kernel, const KernelCall& call) = 0;
  // Does whatever can fail and be retried. The default runs execute() on each step.
  virtual std::unique_ptr<Executable> compile(std::vector<Step> steps);
};

// Calls `backend.execute` on one step, with its slots resolved.
void execute_step(Backend& backend, const Step& step, const Launch& launch);

// Defined by torshq_cuda.cu. Null when there is no such GPU, with the cause in `why_not`. Never destroyed.
Backend* cuda_backend(int index, std::string& why_not);

}  // namespace torshq::detail
