#include "base/out_of_memory.hpp"

#include <new>

namespace torshq::detail {

std::optional<std::string> failure_of(FunctionRef<void()> work) {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  try {
    work();
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const OutOfMemory&) {
    throw;
  } catch (const std::exception& error) {
    return error.what();
  }
#else
  work();
#endif
  return std::nullopt;
}

}  // namespace torshq::detail
