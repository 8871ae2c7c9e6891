#include "cuda/runtime.hpp"

#include "base/error.hpp"
#include "base/host.hpp"

namespace torshq::detail::gpu {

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

CardScope::CardScope(int index) : index_(index) {
  check(cudaGetDevice(&previous_), "finding the current GPU");
  if (previous_ != index_) check(cudaSetDevice(index_), "selecting the GPU");
}

CardScope::~CardScope() {
  if (previous_ != index_) check_quietly(cudaSetDevice(previous_), "restoring the current GPU");
}

}  // namespace torshq::detail::gpu
