// Runs integer layers on the CPU, with kernels of a test's choosing.
#pragma once
#include "cpu/cpu_backend.hpp"
#include "cpu/integer/block_kernels.hpp"

namespace harness {

class IntegerLayerBackend final : public torshq::detail::Backend {
 public:
  explicit IntegerLayerBackend(torshq::detail::IntegerKernels (*kernels)()) : kernels_(kernels) {}

  void* allocate(std::size_t bytes) override { return cpu_.allocate(bytes); }
  void release(void* memory) noexcept override { cpu_.release(memory); }
  void upload(void* target, const void* host, std::size_t bytes) override { cpu_.upload(target, host, bytes); }
  void download(void* host, const void* source, std::size_t bytes) override { upload(host, source, bytes); }
  std::size_t packed_bytes(const torshq::detail::CodeMatrix& matrix) const override {
    return cpu_.packed_bytes(matrix);
  }

  void execute(const torshq::detail::Kernel& kernel, const torshq::detail::KernelCall& call) override {
    const torshq::detail::Scratch::Frame frame(call.team.scratch());
    run_integer_layer(std::get<torshq::detail::IntegerLayer>(kernel), call, kernels_());
  }

 private:
  torshq::detail::Backend& cpu_ = torshq::detail::cpu_backend();
  torshq::detail::IntegerKernels (*kernels_)();
};

}  // namespace harness
