// For code that would read a tensor which has no values yet.
#pragma once

namespace torshq::detail {

// Whether this thread is tracing a model for a Runner or for C.
inline bool& freezes_model() {
  static thread_local bool freezes = false;
  return freezes;
}

}  // namespace torshq::detail
