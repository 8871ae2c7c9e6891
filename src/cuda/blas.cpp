// cuBLASLt's matrices are column-major, so it is asked for the transpose: c' = b' a'.
#include "cuda/blas.hpp"

#include "base/error.hpp"
#include "base/half.hpp"

namespace torshq::detail::gpu {
namespace {

template <class Set, class Descriptor, class Attribute, class Value>
void set_attribute(Set set, const Descriptor& descriptor, Attribute attribute, Value value) {
  check(set(descriptor.get(), attribute, &value, sizeof value), "describing a matmul to cuBLASLt");
}

cublasComputeType_t compute_type(const BlasShape& shape) {
  if (shape.dtype != DType::f32) return CUBLAS_COMPUTE_32F;
  switch (shape.precision) {
    case MatmulPrecision::tf32: return CUBLAS_COMPUTE_32F_FAST_TF32;
    case MatmulPrecision::bf16: return CUBLAS_COMPUTE_32F_FAST_16BF;
    case MatmulPrecision::f16: return CUBLAS_COMPUTE_32F_FAST_16F;
    default: return CUBLAS_COMPUTE_32F;
  }
}

}  // namespace

BlasHandle make_blas_handle() {
  cublasLtHandle_t handle = nullptr;
  check(cublasLtCreate(&handle), "starting cuBLASLt");
  return BlasHandle(handle);
}

BlasProduct::BlasProduct(cublasLtHandle_t handle, const BlasShape& shape)
    : handle_(handle),
      adds_bias_(shape.adds_bias),
      a_(transposed_layout(shape, shape.a, shape.dtype, shape.m, shape.k)),
      b_(transposed_layout(shape, shape.b, shape.dtype, shape.k, shape.n)),
      c_(transposed_layout(shape, shape.c, shape.result_dtype, shape.m, shape.n)) {
  cublasLtMatmulDesc_t operation = nullptr;
  check(cublasLtMatmulDescCreate(&operation, compute_type(shape), CUDA_R_32F), "describing a matmul to cuBLASLt");
  operation_.reset(operation);
  const auto set = cublasLtMatmulDescSetAttribute;
  set_attribute(set, operation_, CUBLASLT_MATMUL_DESC_TRANSA, shape.b.by_rows ? CUBLAS_OP_N : CUBLAS_OP_T);
  set_attribute(set, operation_, CUBLASLT_MATMUL_DESC_TRANSB, shape.a.by_rows ? CUBLAS_OP_N : CUBLAS_OP_T);
  if (adds_bias_) set_attribute(set, operation_, CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
  choose_algorithm(shape);
}

BlasProduct::MatrixLayout BlasProduct::transposed_layout(const BlasShape& shape, const BlasShape::Matrix& matrix,
                                                         DType dtype, std::int64_t rows, std::int64_t columns) {
  const cudaDataType type = dtype == DType::f16 ? CUDA_R_16F : dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_32F;
  cublasLtMatrixLayout_t created = nullptr;
  check(cublasLtMatrixLayoutCreate(&created, type, static_cast<std::uint64_t>(matrix.by_rows ? columns : rows),
                                   static_cast<std::uint64_t>(matrix.by_rows ? rows : columns), matrix.pitch),
        "describing a matrix to cuBLASLt");
  MatrixLayout layout(created);
  const auto set = cublasLtMatrixLayoutSetAttribute;
  set_attribute(set, layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, static_cast<std::int32_t>(shape.batch));
  set_attribute(set, layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride);
  return layout;
}

void BlasProduct::choose_algorithm(const BlasShape& shape) {
  cublasLtMatmulPreference_t created = nullptr;
  check(cublasLtMatmulPreferenceCreate(&created), "describing a matmul to cuBLASLt");
  const Owned<cublasLtMatmulPreference_t, cublasLtMatmulPreferenceDestroy> preference(created);
  const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
    set_attribute(cublasLtMatmulPreferenceSetAttribute, preference, attribute, value);
  };
  prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{shape.workspace_bytes});
  // Slices of the depth are summed in f32, in a fixed order.
  prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
         std::uint32_t{shape.may_slice ? CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE : CUBLASLT_REDUCTION_SCHEME_NONE});
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, static_cast<std::uint32_t>(shape.b.alignment));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, static_cast<std::uint32_t>(shape.a.alignment));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, static_cast<std::uint32_t>(shape.c.alignment));
  prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, static_cast<std::uint32_t>(shape.c.alignment));
  int found = 0;
  check(cublasLtMatmulAlgoGetHeuristic(handle_, operation_.get(), b_.get(), a_.get(), c_.get(), c_.get(), created, 1,
                                       &choice_, &found),
        "choosing a cuBLASLt algorithm");
  if (found == 0) {
    fail("cuda: cuBLASLt has no algorithm for ", shape.batch, " ", shape.dtype, " products of [", shape.m, ", ",
         shape.k, "] and [", shape.k, ", ", shape.n, "]");
  }
}

void BlasProduct::launch(const std::uint64_t* addresses, cudaStream_t stream) const {
  const float one = 1, zero = 0;
  const auto at = [&](int place) { return bit_cast<void*>(addresses[place]); };
  if (adds_bias_) set_attribute(cublasLtMatmulDescSetAttribute, operation_, CUBLASLT_MATMUL_DESC_BIAS_POINTER, at(4));
  check(cublasLtMatmul(handle_, operation_.get(), &one, at(1), b_.get(), at(0), a_.get(), &zero, at(2), c_.get(), at(2),
                       c_.get(), &choice_.algo, at(3), choice_.workspaceSize, stream),
        "a cuBLASLt matmul");
}

}  // namespace torshq::detail::gpu
