// A computation planned once, to be run on the caller's memory with no allocation, lock or system call.
#pragma once
#include <memory>
#include <vector>

#include "plan/value.hpp"

namespace torshq::detail {

// A dense CPU value that stands for memory given later. What is computed from it is never run, and cannot be read.
Value symbolic_value(const Shape& shape, DType dtype);

class FrozenPlan : Pinned {
 public:
  // `inputs` come from symbolic_value(). Each output is a dense value with a buffer of its own, computed from them or
  // not. Whatever does not depend on the inputs is computed here, once. `examples` are values for a first run.
  FrozenPlan(const std::vector<Value>& inputs, const std::vector<Value>& outputs, const void* const* examples);
  ~FrozenPlan();

  // On the calling thread alone, and on one thread at a time. Throws if a kernel does.
  void run(const void* const* inputs, void* const* outputs);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace torshq::detail
