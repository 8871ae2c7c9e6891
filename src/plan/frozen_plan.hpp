// A computation planned once, to be run on the caller's memory with no allocation, lock or system call.
#pragma once
#include <memory>
#include <vector>

#include "plan/frozen_draft.hpp"

namespace torshq::detail {

class FrozenPlan : Pinned {
 public:
  // The draft is optimized. The sizes are those of one call's buffers, and `examples` are values for a first run.
  FrozenPlan(FrozenDraft frozen, std::vector<std::size_t> input_bytes, std::vector<std::size_t> output_bytes,
             const void* const* examples);
  ~FrozenPlan();

  // Each buffer holds the values of `calls` calls in turn. On the calling thread alone, and on one thread at a time.
  // Throws if a kernel does.
  void run(const void* const* inputs, void* const* outputs, std::size_t calls);
  void reset() noexcept;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace torshq::detail
