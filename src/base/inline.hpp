// A linker keeps one copy of an inline function for the whole program, perhaps that of a file which was built for a
// newer processor. So a public function that touches floats or blocks of memory is forced inline, and leaves no copy,
// or is defined in the implementation.
#pragma once

#if defined(__GNUC__) || defined(__clang__)
#define TORSHQ_INLINE inline __attribute__((always_inline))
#else
#define TORSHQ_INLINE __forceinline
#endif
