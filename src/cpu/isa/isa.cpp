#include "cpu/isa/isa.hpp"

#include <atomic>

#include "base/error.hpp"
#include "base/host.hpp"
#include "cpu/cpu_isa.hpp"
#include "cpu/isa/amx.hpp"

#if TORSHQ_X86 && defined(_MSC_VER) && !defined(__clang__)
#include <intrin.h>
#elif TORSHQ_NEON && defined(__linux__)
#include <sys/auxv.h>
#elif TORSHQ_AMX
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#endif

namespace torshq {
namespace detail {
namespace {

// amx comes before avx512, and so is never the default, until it has run on a real processor.
constexpr const char* kIsaNames[] = {"portable", "neon",      "neon_dot", "neon_i8mm", "avx2",
                                     "avx_vnni", "avx512_bw", "amx",      "avx512"};
constexpr unsigned kIsaCount = sizeof kIsaNames / sizeof kIsaNames[0];

constexpr unsigned isa_bit(Isa isa) { return 1U << static_cast<unsigned>(isa); }

#if TORSHQ_X86
struct CpuidLeaf {
  std::uint32_t eax, ebx, ecx, edx;
};

#if defined(_MSC_VER) && !defined(__clang__)
CpuidLeaf read_cpuid(int leaf, int subleaf) {
  CpuidLeaf result;
  __cpuidex(reinterpret_cast<int*>(&result), leaf, subleaf);
  return result;
}
std::uint32_t registers_that_the_system_saves() { return static_cast<std::uint32_t>(_xgetbv(0)); }
#else
CpuidLeaf read_cpuid(int leaf, int subleaf) {
  CpuidLeaf result{};
  __asm__("cpuid" : "=a"(result.eax), "=b"(result.ebx), "=c"(result.ecx), "=d"(result.edx) : "a"(leaf), "c"(subleaf));
  return result;
}
std::uint32_t registers_that_the_system_saves() {
  std::uint32_t low = 0;
  __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
}
#endif

unsigned detect_vector_isas() {
  constexpr std::uint32_t kFma = 1U << 12U, kXgetbv = 1U << 27U, kAvx = 1U << 28U, kF16c = 1U << 29U;  // leaf 1, ecx
  constexpr std::uint32_t kAvx2 = 1U << 5U, kAvx512FDqBwVl = 0xC0030000U;                              // leaf 7, ebx
  constexpr std::uint32_t kAvx512Vnni = 1U << 11U;                                                     // leaf 7, ecx
  constexpr std::uint32_t kAvxVnni = 1U << 4U;                                                         // leaf 7.1, eax
  constexpr std::uint32_t kAmxTileInt8 = 3U << 24U;                                                    // leaf 7, edx
  constexpr std::uint32_t kYmmState = 0x06U, kZmmState = 0xE6U, kTileState = 3U << 17U;
  const auto has = [](std::uint32_t word, std::uint32_t wanted) { return (word & wanted) == wanted; };

  if (read_cpuid(0, 0).eax < 7 || !has(read_cpuid(1, 0).ecx, kFma | kXgetbv | kAvx | kF16c)) return 0;
  const std::uint32_t saved = registers_that_the_system_saves();
  const CpuidLeaf features = read_cpuid(7, 0);
  if (!has(saved, kYmmState) || !has(features.ebx, kAvx2)) return 0;
  unsigned found = isa_bit(Isa::avx2);
  if (features.eax >= 1 && has(read_cpuid(7, 1).eax, kAvxVnni)) found |= isa_bit(Isa::avx_vnni);
  if (!has(saved, kZmmState) || !has(features.ebx, kAvx512FDqBwVl)) return found;
  found |= isa_bit(Isa::avx512_bw);
  if (!has(features.ecx, kAvx512Vnni)) return found;
  found |= isa_bit(Isa::avx512);
  if (TORSHQ_AMX != 0 && has(saved, kTileState) && has(features.edx, kAmxTileInt8)) found |= isa_bit(Isa::amx);
  return found;
}
#elif TORSHQ_NEON
bool has_dot_product() {
#if defined(__ARM_FEATURE_DOTPROD)
  return true;
#elif defined(__linux__)
  constexpr unsigned long kAsimdDotProduct = 1UL << 20U;
  return (getauxval(AT_HWCAP) & kAsimdDotProduct) != 0;
#else
  return false;
#endif
}

bool has_matrix_product() {
#if defined(__ARM_FEATURE_MATMUL_INT8)
  return true;
#elif defined(__linux__)
  constexpr unsigned long kI8mm = 1UL << 13U;
  return (getauxval(AT_HWCAP2) & kI8mm) != 0;
#else
  return false;
#endif
}

unsigned detect_vector_isas() {
  if (!has_dot_product()) return isa_bit(Isa::neon);
  return isa_bit(Isa::neon) | isa_bit(Isa::neon_dot) | (has_matrix_product() ? isa_bit(Isa::neon_i8mm) : 0);
}
#else
unsigned detect_vector_isas() { return 0; }
#endif

bool isa_is_available(unsigned isa) {
  static std::atomic<unsigned> available{0};  // a guarded static could hang a child process
  if (available == 0) available = isa_bit(Isa::portable) | detect_vector_isas();
  return (available >> isa & 1U) != 0;
}

unsigned isa_named(const char* asker, const std::string& name) {
  std::string choices;
  for (unsigned isa = 0; isa < kIsaCount; ++isa) {
    if (!isa_is_available(isa)) continue;
    if (name == kIsaNames[isa]) return isa;
    choices += text(choices.empty() ? "" : ", ", kIsaNames[isa]);
  }
  fail(asker, ": \"", name, "\" is not an instruction set of this processor, which has ", choices);
}

unsigned isa_made_ready(const char* asker, const std::string& name) {
  const unsigned isa = isa_named(asker, name);
#if TORSHQ_AMX
  if (static_cast<Isa>(isa) == Isa::amx) request_tile_permission(asker);
#endif
  return isa;
}

TORSHQ_NOINLINE unsigned default_isa() {
  const std::string forced = environment_variable("TORSHQ_ISA");
  return isa_made_ready("TORSHQ_ISA", forced.empty() ? available_cpu_isas().back() : forced);
}

std::atomic<unsigned> chosen_isa{kIsaCount};

}  // namespace

#if TORSHQ_AMX
void request_tile_permission(const char* asker) {
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return;
  const int cause = errno;
  fail(asker, ": Linux refuses this process the registers of \"amx\": ",
       cause == ENOSPC ? "a thread's signal stack is too small to save them" : std::generic_category().message(cause));
}
#endif

Isa active_isa() {
  unsigned isa = chosen_isa.load(std::memory_order_relaxed);
  if (isa == kIsaCount) {
    chosen_isa.compare_exchange_strong(isa, default_isa());
    isa = chosen_isa.load();
  }
  return static_cast<Isa>(isa);
}

}  // namespace detail

std::string cpu_isa() { return detail::kIsaNames[static_cast<int>(detail::active_isa())]; }

std::vector<std::string> available_cpu_isas() {
  std::vector<std::string> names;
  for (unsigned isa = 0; isa < detail::kIsaCount; ++isa) {
    if (detail::isa_is_available(isa)) names.emplace_back(detail::kIsaNames[isa]);
  }
  return names;
}

void set_cpu_isa(const std::string& name) { detail::chosen_isa.store(detail::isa_made_ready("set_cpu_isa", name)); }

}  // namespace torshq
