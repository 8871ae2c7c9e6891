// Matrix products by cuBLASLt.
#pragma once
#include <cublasLt.h>

#include <cstdint>

#include "cuda/routine.hpp"
#include "cuda/runtime.hpp"

namespace torshq::detail::gpu {

void check_quietly(cublasStatus_t status, const char* action) noexcept;

template <auto kDestroy>
struct BlasDestroyer {
  template <class Handle>
  void operator()(Handle handle) const noexcept {
    check_quietly(kDestroy(handle), "releasing a cuBLASLt descriptor");
  }
};
template <class Handle, auto kDestroy>
using BlasOwned = std::unique_ptr<std::remove_pointer_t<Handle>, BlasDestroyer<kDestroy>>;

using BlasHandle = BlasOwned<cublasLtHandle_t, cublasLtDestroy>;
BlasHandle make_blas_handle();

// A shape, with the algorithm chosen for it.
class BlasProduct : Pinned {
 public:
  BlasProduct(cublasLtHandle_t handle, const BlasShape& shape);
  // `addresses` are those of a, b, c and the workspace.
  void launch(const std::uint64_t* addresses, cudaStream_t stream) const;

 private:
  using MatrixLayout = BlasOwned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
  static MatrixLayout transposed_layout(const BlasShape& shape, const BlasShape::Matrix& matrix, std::int64_t rows,
                                        std::int64_t columns);
  void choose_algorithm(const BlasShape& shape);

  cublasLtHandle_t handle_;
  BlasOwned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation_;
  MatrixLayout a_, b_, c_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

}  // namespace torshq::detail::gpu
