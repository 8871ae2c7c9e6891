#include "cpu/cpu_backend.hpp"

#include <cstring>

#include "base/error.hpp"
#include "base/host.hpp"
#include "base/instances.hpp"
#include "cpu/core_kernels.hpp"
#include "cpu/float_mode.hpp"

namespace torshq::detail {
namespace {

struct CpuKernelRunner {
  const KernelCall& call;

  void operator()(const Map& kernel) const { run_map(kernel, call); }
  void operator()(const Pooling& kernel) const { run_pooling(kernel, call); }
  void operator()(const Softmax& kernel) const { run_softmax(kernel, call); }
  void operator()(const Normalize& kernel) const { run_normalize(kernel, call); }
  void operator()(const Gather& /*no fields*/) const { run_gather(call); }
  void operator()(const ScatterAdd& /*no fields*/) const { run_scatter_add(call); }
  void operator()(const Paste& kernel) const { run_paste(kernel, call); }
  void operator()(const Histogram& /*no fields*/) const {
    if constexpr (!kRuntimeOnly) return run_histogram(call);
    fail("TORSHQ_RUNTIME_ONLY leaves out histograms");
  }
  void operator()(const Matmul& kernel) const { run_matmul(kernel, call); }
  void operator()(const Conv& kernel) const { run_conv(kernel, call); }
  void operator()(const Attention& kernel) const { run_attention(kernel, call); }
  void operator()(const IntegerAttention& kernel) const { run_integer_attention(kernel, call); }
  void operator()(const RoundedAttention& /*kernel*/) const {
    fail("the CPU has no attention that rounds its operands");
  }
  void operator()(const PackWeights& kernel) const { run_pack_weights(kernel, call); }
  void operator()(const UnpackWeights& kernel) const { run_unpack_weights(kernel, call); }
  void operator()(const IntegerLayer& kernel) const { run_integer_layer(kernel, call); }
  void operator()(const Repeat& kernel) const { run_repeat(kernel, call); }
};

class CpuBackend final : public Backend {
 public:
  void* allocate(std::size_t bytes) override { return host_allocate(bytes); }
  void release(void* memory) noexcept override { host_release(memory); }

  void upload(void* target, const void* host, std::size_t bytes) override {
    if (bytes > 0) std::memcpy(target, host, bytes);
  }
  void download(void* host, const void* source, std::size_t bytes) override { upload(host, source, bytes); }

  bool half_weights() const override { return true; }
  bool dynamic_inputs() const override { return true; }
  bool byte_values() const override { return true; }
  bool fused_attention() const override { return true; }
  bool repeats() const override { return true; }
  bool integer_attention(const IntegerAttention& /*kernel*/, std::int64_t /*width*/,
                         std::int64_t /*out*/) const override {
    return true;
  }
  bool coded_results() const override { return true; }
  bool codes_beside_norms() const override { return true; }
  std::size_t packed_bytes(const CodeMatrix& matrix) const override { return cpu_packed_bytes(matrix); }

  void execute(const Kernel& kernel, const KernelCall& call) override {
    const IeeeFloatMode mode;
    const Scratch::Frame frame(call.team.scratch());
    std::visit(CpuKernelRunner{call}, kernel);
  }
};

}  // namespace

Backend& cpu_backend() { return process_instance<CpuBackend>(); }

}  // namespace torshq::detail
