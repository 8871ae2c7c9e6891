#include "cpu/cpu_backend.hpp"

#include <cfenv>
#include <cstring>

#include "base/error.hpp"
#include "base/host.hpp"
#include "base/instances.hpp"
#include "cpu/core_kernels.hpp"
#include "cpu/isa/isa.hpp"

#if TORSHQ_X86
#include <xmmintrin.h>
#endif

namespace torshq::detail {
namespace {

// The bits of the control register that choose rounding, flushing to zero and traps, and their IEEE defaults.
#if TORSHQ_X86
constexpr std::uint64_t kFloatModeBits = 0xFFC0, kIeeeFloatMode = 0x1F80;
std::uint64_t read_float_mode() { return _mm_getcsr(); }
void write_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
constexpr std::uint64_t kFloatModeBits = ~std::uint64_t{0}, kIeeeFloatMode = 0;
std::uint64_t read_float_mode() {
  std::uint64_t mode = 0;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void write_float_mode(std::uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
constexpr std::uint64_t kFloatModeBits = ~std::uint64_t{0}, kIeeeFloatMode = FE_TONEAREST;
std::uint64_t read_float_mode() { return static_cast<std::uint64_t>(std::fegetround()); }
void write_float_mode(std::uint64_t mode) { std::fesetround(static_cast<int>(mode)); }
#endif

// Sets the host's floating-point mode aside. Workers never have any but the default.
class IeeeFloatMode : Pinned {
 public:
  IeeeFloatMode() {
    if (differs()) write_float_mode(kIeeeFloatMode);
  }
  ~IeeeFloatMode() {
    if (differs()) write_float_mode(host_mode_);
  }

 private:
  bool differs() const { return (host_mode_ & kFloatModeBits) != kIeeeFloatMode; }

  std::uint64_t host_mode_ = read_float_mode();
};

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
  void operator()(const PackWeights& kernel) const { run_pack_weights(kernel, call); }
  void operator()(const UnpackWeights& kernel) const { run_unpack_weights(kernel, call); }
  void operator()(const IntegerLayer& kernel) const { run_integer_layer(kernel, call); }
};

class CpuBackend final : public Backend {
 public:
  void* allocate(std::size_t bytes) override { return host_allocate(bytes); }
  void release(void* memory) noexcept override { host_release(memory); }

  void upload(void* target, const void* host, std::size_t bytes) override {
    if (bytes > 0) std::memcpy(target, host, bytes);
  }
  void download(void* host, const void* source, std::size_t bytes) override { upload(host, source, bytes); }

  bool fused_attention() const override { return true; }
  bool integer_attention(const IntegerAttention& /*kernel*/, std::int64_t /*width*/,
                         std::int64_t /*out*/) const override {
    return true;
  }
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
