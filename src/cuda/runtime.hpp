// The statuses and handles of the CUDA runtime and cuBLASLt.
#pragma once
#include <cublasLt.h>
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <memory>
#include <string>
#include <type_traits>

#include "base/scoped.hpp"
#include "cuda/routine.hpp"

#if CUDART_VERSION < 12080
#error "torshq_cuda.cu needs CUDA Toolkit 12.8 or newer"
#endif

namespace torshq::detail::gpu {

// Also clears the runtime's last error, which the program around us would otherwise take for its own.
std::string describe(cudaError_t status);
void check(cudaError_t status, const char* action);
void check(cublasStatus_t status, const char* action);
// For clean-up, which cannot throw: a failure goes to the log sink.
void check_quietly(cudaError_t status, const char* action) noexcept;
void check_quietly(cublasStatus_t status, const char* action) noexcept;

template <auto kDestroy>
struct Destroyer {
  template <class Handle>
  void operator()(Handle handle) const noexcept {
    check_quietly(kDestroy(handle), "releasing a resource");
  }
};

template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
using Event = Owned<cudaEvent_t, cudaEventDestroy>;
using Graph = Owned<cudaGraph_t, cudaGraphDestroy>;

Stream make_stream(unsigned flags);

// Completes a launch's words, once they have their addresses.
void describe_matrices(const Task& task, std::uint64_t* words);

// The context that the runtime uses for an open card. It is never released.
CUcontext primary_context(int index);

// Makes a card this thread's current one, and then restores the caller's, or none. Every call of the runtime needs one,
// since it opens GPU 0 for a thread that has no card. So would going back with cudaSetDevice.
class CardScope : Pinned {
 public:
  [[nodiscard]] explicit CardScope(CUcontext context) noexcept;
  ~CardScope();

 private:
  bool entered_;
};

}  // namespace torshq::detail::gpu
