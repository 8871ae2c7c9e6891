// Keeping work off the tapes.
#pragma once
#include "base/scoped.hpp"

namespace torshq {

// Tapes that exist record nothing while it lives. One made inside it records as usual.
class NoGradScope : detail::Pinned {
 public:
  [[nodiscard]] NoGradScope();
  ~NoGradScope();
};

}  // namespace torshq
