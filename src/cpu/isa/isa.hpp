// The instruction sets that kernels are compiled for, and the choice among them. See each.inc for how to write a
// kernel.
#pragma once
#include <cstdint>

#include "base/inline.hpp"

#if defined(__FAST_MATH__) || defined(_M_FP_FAST) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || \
    (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error \
    "torshq needs exact IEEE arithmetic: compile the one file that defines TORSHQ_IMPLEMENTATION with -fno-fast-math (MSVC: /fp:precise). Other files may keep their flags."
#endif

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define TORSHQ_X86 1
#else
#define TORSHQ_X86 0
#endif

#if defined(__aarch64__) && defined(__ARM_NEON) && !defined(__ARM_BIG_ENDIAN)
#define TORSHQ_NEON 1
#else
#define TORSHQ_NEON 0
#endif

// Older compilers come with assemblers that know neither AVX-VNNI nor AMX. The first then runs AVX2's routes, and the
// second is not offered.
#if TORSHQ_X86 && (defined(__clang__) ? __clang_major__ >= 13 : (__GNUC__ >= 12 || _MSC_VER >= 1930))
#define TORSHQ_AVX_VNNI 1
#else
#define TORSHQ_AVX_VNNI 0
#endif
#if TORSHQ_AVX_VNNI && defined(__linux__) && defined(__LP64__)
#define TORSHQ_AMX 1
#else
#define TORSHQ_AMX 0
#endif

#define TORSHQ_PRAGMA(text) _Pragma(#text)

// Functions defined between TORSHQ_BEGIN_* and TORSHQ_END_TARGET may use those instructions, whatever the flags.
#if defined(__clang__)
#define TORSHQ_BEGIN_TARGET(list) \
  TORSHQ_PRAGMA(clang attribute push(__attribute__((target(list))), apply_to = function))
#define TORSHQ_END_TARGET TORSHQ_PRAGMA(clang attribute pop)
#elif defined(__GNUC__)
#define TORSHQ_BEGIN_TARGET(list) TORSHQ_PRAGMA(GCC push_options) TORSHQ_PRAGMA(GCC target(list))
#define TORSHQ_END_TARGET TORSHQ_PRAGMA(GCC pop_options)
#else
#define TORSHQ_BEGIN_TARGET(list)
#define TORSHQ_END_TARGET
#endif

#define TORSHQ_BEGIN_AVX2 TORSHQ_BEGIN_TARGET("avx2,fma,f16c")
#define TORSHQ_BEGIN_AVX512 TORSHQ_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")

// GCC 12 reports the deliberately undefined vectors within its own intrinsics, unless the warning is off where they are
// defined or where they are called. The host may have included their header first.
#if defined(__GNUC__) && !defined(__clang__)
#define TORSHQ_IGNORE(warning) TORSHQ_PRAGMA(GCC diagnostic ignored warning)
#define TORSHQ_BEGIN_INTRINSICS \
  TORSHQ_PRAGMA(GCC diagnostic push) TORSHQ_IGNORE("-Wuninitialized") TORSHQ_IGNORE("-Wmaybe-uninitialized")
#define TORSHQ_END_INTRINSICS TORSHQ_PRAGMA(GCC diagnostic pop)
#else
#define TORSHQ_BEGIN_INTRINSICS
#define TORSHQ_END_INTRINSICS
#endif

// TORSHQ_OPAQUE hides from the compiler where the value in a vector register came from.
#if defined(__GNUC__) || defined(__clang__)
#define TORSHQ_NOINLINE __attribute__((noinline))
#define TORSHQ_UNROLL_BY(count) TORSHQ_PRAGMA(GCC unroll count)
#define TORSHQ_OPAQUE(constraint, value) __asm__("" : constraint(value))
#else
#define TORSHQ_NOINLINE __declspec(noinline)
#define TORSHQ_UNROLL_BY(count)
#define TORSHQ_OPAQUE(constraint, value) static_cast<void>(value)
#endif

// With a check at each step, unrolling doubles the time to compile, and gains nothing.
#if defined(__has_feature)
#if __has_feature(address_sanitizer)
#undef TORSHQ_UNROLL_BY
#define TORSHQ_UNROLL_BY(count)
#endif
#endif
#define TORSHQ_UNROLL TORSHQ_UNROLL_BY(32)

// Keeps a product in plain C++ from being contracted with a sum, on the targets that could.
#if defined(__wasm__) || (TORSHQ_X86 && !defined(__FMA__) && !defined(__FMA4__) && !defined(__AVX512F__))
#define TORSHQ_KEEP_ROUNDED(product) static_cast<void>(product)
#else
#define TORSHQ_KEEP_ROUNDED(product) TORSHQ_OPAQUE("+m", product)
#endif

namespace torshq::detail {

// The last that a processor has is the default. avx2 includes FMA and F16C; avx512_bw includes DQ and VL; avx512 adds
// VNNI. A namespace's code is compiled for the least of its family (neon, avx2, avx512_bw) and runs on all of it,
// except where a kernel asks active_isa() and has something better.
enum class Isa : std::uint8_t { portable, neon, neon_dot, neon_i8mm, avx2, avx_vnni, avx512_bw, amx, avx512 };

Isa active_isa();

template <class T>
T for_active_isa(T for_portable, T for_avx2, T for_avx512) {
  const Isa isa = active_isa();
  return isa >= Isa::avx512_bw ? for_avx512 : isa >= Isa::avx2 ? for_avx2 : for_portable;
}

template <class T>
T for_active_isa(T for_portable, T for_neon) {
  return active_isa() == Isa::portable ? for_portable : for_neon;
}

}  // namespace torshq::detail

// The active instruction set's version of a function or constant that a kernel text defines.
#if TORSHQ_X86
#define TORSHQ_DISPATCH(name) for_active_isa(portable::name, avx2::name, avx512::name)
#elif TORSHQ_NEON
#define TORSHQ_DISPATCH(name) for_active_isa(portable::name, neon::name)
#else
#define TORSHQ_DISPATCH(name) portable::name
#endif
