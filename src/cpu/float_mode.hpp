// The processor's floating-point mode, which a host may have changed.
#pragma once
#include <cfenv>
#include <cstdint>

#include "base/scoped.hpp"
#include "cpu/isa/isa.hpp"

#if TORSHQ_X86
#include <xmmintrin.h>
#endif

namespace torshq::detail {

// The bits of the control register that choose rounding, flushing to zero and traps, and their IEEE defaults.
#if TORSHQ_X86
inline constexpr std::uint64_t kFloatModeBits = 0xFFC0, kIeeeFloatMode = 0x1F80;
inline std::uint64_t read_float_mode() { return _mm_getcsr(); }
inline void write_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
inline constexpr std::uint64_t kFloatModeBits = ~std::uint64_t{0}, kIeeeFloatMode = 0;
inline std::uint64_t read_float_mode() {
  std::uint64_t mode = 0;
  __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
inline void write_float_mode(std::uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
inline constexpr std::uint64_t kFloatModeBits = ~std::uint64_t{0}, kIeeeFloatMode = FE_TONEAREST;
inline std::uint64_t read_float_mode() { return static_cast<std::uint64_t>(std::fegetround()); }
inline void write_float_mode(std::uint64_t mode) { std::fesetround(static_cast<int>(mode)); }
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

}  // namespace torshq::detail
