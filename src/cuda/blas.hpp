// Matrix products by cuBLASLt.
#pragma once
#include <cstdint>

#include "cuda/routine.hpp"
#include "cuda/runtime.hpp"

namespace torshq::detail::gpu {

using BlasHandle = Owned<cublasLtHandle_t, cublasLtDestroy>;
BlasHandle make_blas_handle();

// A shape, with the algorithm chosen for it.
class BlasProduct : Pinned {
 public:
  BlasProduct(cublasLtHandle_t handle, const BlasShape& shape);
  // `addresses` are those of a, b, c, the workspace and any bias.
  void launch(const std::uint64_t* addresses, cudaStream_t stream) const;

 private:
  using MatrixLayout = Owned<cublasLtMatrixLayout_t, cublasLtMatrixLayoutDestroy>;
  static MatrixLayout transposed_layout(const BlasShape& shape, const BlasShape::Matrix& matrix, DType dtype,
                                        std::int64_t rows, std::int64_t columns);
  void choose_algorithm(const BlasShape& shape);

  cublasLtHandle_t handle_;
  bool adds_bias_;
  Owned<cublasLtMatmulDesc_t, cublasLtMatmulDescDestroy> operation_;
  MatrixLayout a_, b_, c_;
  cublasLtMatmulHeuristicResult_t choice_{};
};

}  // namespace torshq::detail::gpu
