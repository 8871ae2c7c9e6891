// The error that says nothing about the work that met it, so that code which records failures and goes on lets it by.
#pragma once
#include <optional>

#include "base/error.hpp"
#include "base/span.hpp"

namespace torshq::detail {

class OutOfMemory : public Error {
 public:
  using Error::Error;
};

template <class... Parts>
[[noreturn]] void fail_for_memory(const Parts&... parts) {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  throw OutOfMemory(text(parts...));
#else
  fail(parts...);
#endif
}

// The message of what `work` throws, if it does. Running out of memory is no fault of the work, and is thrown on.
std::optional<std::string> failure_of(FunctionRef<void()> work);
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
inline constexpr bool kSurvivesFailure = true;
#else
inline constexpr bool kSurvivesFailure = false;
#endif

}  // namespace torshq::detail
