// Making tensors.
#pragma once
#include <cstdint>
#include <memory>
#include <vector>

#include "tensor/tensor.hpp"

namespace torshq {

Tensor tensor(const std::vector<float>& values, const Shape& shape, Device device = Device::cpu());
// An i64 tensor: labels, token ids, offsets.
Tensor index_tensor(const std::vector<std::int64_t>& values, const Shape& shape, Device device = Device::cpu());
// Copies dense, row-major elements.
Tensor from_memory(const void* data, const Shape& shape, DType dtype, Device device = Device::cpu());
// A CPU tensor on the caller's memory, which must be aligned to the dtype. The library never writes to it. The caller
// leaves it alone while the tensor, a view of it, or pending work that reads it exists; `owner` is held for as long.
Tensor wrap_memory(const void* data, const Shape& shape, DType dtype, std::shared_ptr<const void> owner = nullptr);

Tensor zeros(const Shape& shape, Device device = Device::cpu());
Tensor ones(const Shape& shape, Device device = Device::cpu());
Tensor full(const Shape& shape, Scalar value, DType dtype = DType::f32, Device device = Device::cpu());
Tensor zeros_like(const Tensor& x);
Tensor ones_like(const Tensor& x);
Tensor full_like(const Tensor& x, Scalar value);
Tensor eye(std::int64_t size, Device device = Device::cpu());
// i64 if all three are integers, else f32.
Tensor arange(Scalar end, Device device = Device::cpu());
Tensor arange(Scalar start, Scalar end, Scalar step = 1, Device device = Device::cpu());
Tensor linspace(double start, double end, std::int64_t steps, Device device = Device::cpu());

Tensor rand(const Shape& shape, Device device = Device::cpu());  // uniform in [0, 1)
Tensor randn(const Shape& shape, Device device = Device::cpu());
// i64, uniform in [low, high).
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, Device device = Device::cpu());

// A leaf that collects gradients.
Tensor parameter(const Tensor& initial);

}  // namespace torshq
