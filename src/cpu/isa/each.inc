// Compiles one generic kernel text once for each instruction set, in that set's namespace. Include cpu/isa/vector.hpp
// and all other headers first. Then, at file scope, define TORSHQ_KERNEL_TEXT as the text's quoted path, include this
// file, and call TORSHQ_DISPATCH(function)(arguments).
//
// A text includes no header and opens no named namespace. Whatever touches a vector must be defined within a text or
// a target region: a template or a friend from outside cannot inline the vocabulary. Keep vectors out of static
// storage. A text can tell the sets apart by kIsa, or by which of the TORSHQ_IN_* macros is defined.

#define TORSHQ_IN_PORTABLE
namespace torshq::detail::portable {
#include TORSHQ_KERNEL_TEXT
}  // namespace torshq::detail::portable
#undef TORSHQ_IN_PORTABLE

#if TORSHQ_NEON
#define TORSHQ_IN_NEON
namespace torshq::detail::neon {
#include TORSHQ_KERNEL_TEXT
}  // namespace torshq::detail::neon
#undef TORSHQ_IN_NEON
#endif

#if TORSHQ_X86
#define TORSHQ_IN_AVX2
TORSHQ_BEGIN_AVX2
namespace torshq::detail::avx2 {
#include TORSHQ_KERNEL_TEXT
}  // namespace torshq::detail::avx2
TORSHQ_END_TARGET
#undef TORSHQ_IN_AVX2

#define TORSHQ_IN_AVX512
TORSHQ_BEGIN_AVX512
namespace torshq::detail::avx512 {
#include TORSHQ_KERNEL_TEXT
}  // namespace torshq::detail::avx512
TORSHQ_END_TARGET
#undef TORSHQ_IN_AVX512
#endif

#undef TORSHQ_KERNEL_TEXT
