// What kernels make of a constant operand and keep from call to call, such as a weight packed for their tiles.
#pragma once
#include <cstddef>
#include <cstdint>

#include "base/scoped.hpp"
#include "base/span.hpp"

namespace torshq::detail {

// It belongs to one buffer. Several threads may use it at once.
class KeptForms : Pinned {
 public:
  // The memory that `fill` filled for this key, now or in an earlier call. The key says all that the contents depend
  // on, besides the buffer's values.
  virtual void* find(Span<std::int64_t> key, std::size_t bytes, FunctionRef<void(void*)> fill) = 0;

 protected:
  KeptForms() = default;
  ~KeptForms() = default;
};

}  // namespace torshq::detail
