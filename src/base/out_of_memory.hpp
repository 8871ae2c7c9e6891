// The error that says nothing about the work that met it, so that code which records failures and goes on lets it by.
#pragma once
#include "base/error.hpp"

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

}  // namespace torshq::detail
