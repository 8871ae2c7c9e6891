// Matrix products.
#pragma once
#include "kernels/precision.hpp"
#include "tensor/tensor.hpp"

namespace torshq {

// As NumPy's: leading axes are batches and broadcast, and a vector stands for a row or a column.
Tensor matmul(const Tensor& a, const Tensor& b);
// x [..., in] times the transpose of weight [out, in], plus bias [out].
Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias = {});

// For all threads, and for convolutions too. The default is f32.
void set_matmul_precision(MatmulPrecision precision);
MatmulPrecision matmul_precision();

}  // namespace torshq
