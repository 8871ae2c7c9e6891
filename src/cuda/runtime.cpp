#include "cuda/runtime.hpp"

#include <cstring>

#include "base/error.hpp"
#include "base/half.hpp"
#include "base/host.hpp"

namespace torshq::detail::gpu {
namespace {

// The driver is not linked, so that programs start without one.
template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), "calling the driver");
  if (function == nullptr) fail("cuda: the driver has no ", name);
  return reinterpret_cast<Function*>(function);
}

struct ContextCalls {
  decltype(cuDevicePrimaryCtxRetain)* retain =
      driver_function<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain");
  decltype(cuCtxPushCurrent)* push = driver_function<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent");
  decltype(cuCtxPopCurrent)* pop = driver_function<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent");
};

const ContextCalls& context_calls() {
  static const ContextCalls calls;
  return calls;
}

}  // namespace

std::string describe(cudaError_t status) {
  static_cast<void>(cudaGetLastError());
  return text(cudaGetErrorString(status), " (", cudaGetErrorName(status), ")");
}

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("cuda: ", action, " failed: ", describe(status));
}

void check_quietly(cudaError_t status, const char* action) noexcept {
  // The runtime unloads before the destructors of globals run, and takes its resources with it.
  if (status == cudaSuccess || status == cudaErrorCudartUnloading) return;
  warn(text("cuda: ", action, " failed: ", describe(status)));
}

void check(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS) fail("cuda: ", action, " failed: ", cublasLtGetStatusString(status));
}

void check_quietly(cublasStatus_t status, const char* action) noexcept {
  if (status != CUBLAS_STATUS_SUCCESS) warn(text("cuda: ", action, " failed: ", cublasLtGetStatusString(status)));
}

Stream make_stream(unsigned flags) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, flags), "creating a stream");
  return Stream(stream);
}

void describe_matrices(const Task& task, std::uint64_t* words) {
  for (const TiledMatrix& matrix : task.matrices) {
    static auto* const encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
    const cuuint64_t extents[] = {static_cast<cuuint64_t>(matrix.depth), static_cast<cuuint64_t>(matrix.rows)};
    const auto pitch = static_cast<cuuint64_t>(matrix.pitch);
    const cuuint32_t tile[] = {128, static_cast<cuuint32_t>(matrix.tile_rows)}, steps[] = {1, 1};
    CUtensorMap map;
    static_assert(sizeof map == TiledMatrix::kWords * sizeof *words);
    check(static_cast<cudaError_t>(encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT8, 2,
                                          bit_cast<void*>(words[matrix.word + TiledMatrix::kWords]), extents, &pitch,
                                          tile, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                          CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)),
          "describing a matrix");
    std::memcpy(words + matrix.word, &map, sizeof map);
  }
}

CUcontext primary_context(int index) {
  CUcontext context = nullptr;
  // The driver and the runtime number their statuses alike.
  check(static_cast<cudaError_t>(context_calls().retain(&context, index)), "opening the GPU");
  return context;
}

// This fails only once the driver has shut down or the card has failed, which the next call reports.
CardScope::CardScope(CUcontext context) noexcept : entered_(context_calls().push(context) == CUDA_SUCCESS) {}

CardScope::~CardScope() {
  CUcontext ours = nullptr;
  if (entered_) check_quietly(static_cast<cudaError_t>(context_calls().pop(&ours)), "restoring the current GPU");
}

}  // namespace torshq::detail::gpu
