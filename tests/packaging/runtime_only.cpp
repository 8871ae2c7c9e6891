// A program on torshq::runtime. A transposed convolution is the one use that inference has for a gradient's kernel.
#include <cstdio>
#include <torshq.hpp>

int main() try {
  using namespace torshq;
  const Tensor spread = conv_transpose2d(ones({1, 1, 2, 2}), ones({1, 1, 3, 3}));
  const float total = sum(max_pool2d(relu(spread), 2)).item();
  std::printf("%g\n", static_cast<double>(total));
  return total == 16 ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "runtime_only: %s\n", error.what());
  return 1;
}
