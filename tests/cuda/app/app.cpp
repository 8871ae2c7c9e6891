// A user's program: on the GPU if there is one, and otherwise on the CPU.
#define TORSHQ_IMPLEMENTATION
#include <cstdio>

#include "torshq.hpp"

#ifndef TORSHQ_CUDA
#error "the build did not define TORSHQ_CUDA"
#endif

int main() {
  const torshq::Device device = torshq::Device::cuda_if_available();
  const torshq::Tensor x = torshq::tensor({1, 2, 3, 4, 5, 6}, {2, 3}, device);
  const float total = sum(matmul(x, transpose(x, 0, 1))).item();
  std::printf("%g on %s\n", total, device.str().c_str());
  return total == 155 ? 0 : 1;
}
