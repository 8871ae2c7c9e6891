// A function's ops, unlowered, so that they can be looked at and run again.
#pragma once
#include <cstddef>
#include <memory>
#include <vector>

#include "tensor/hooks.hpp"

namespace torshq::detail {

// Tensors are numbered in the order in which they appear. The function's own branches and loops are fixed as they ran,
// and assign() is not an op.
struct Capture {
  static constexpr std::size_t kAbsent = ~std::size_t{0};

  struct Call {
    std::shared_ptr<const Op> op;
    std::vector<std::size_t> inputs, results;
    const Module* module = nullptr;  // that issued it
  };
  struct Entry {
    Shape shape;
    DType dtype = DType::f32;
    Tensor constant;  // for one that is neither an input nor a result: the tensor itself, such as a parameter
  };

  std::vector<Call> calls;
  std::vector<Entry> tensors;
  std::vector<std::size_t> inputs, outputs;

  // A place for each tensor, with the inputs and the constants filled in.
  Tensors start(const Tensors& given) const;
  // Applies one call to `values`, as its module, through the hooks of the moment.
  void run(std::size_t call, Tensors& values) const;
  Tensors replay(const Tensors& given) const;
  // Which calls depend on the results of those marked, the marked ones included.
  std::vector<bool> downstream(std::vector<bool> marked) const;
};

// Calls `function` once. In deferred mode, work whose results are dropped costs nothing.
Capture capture(FunctionRef<Tensors(const Tensors&)> function, const Tensors& inputs);

}  // namespace torshq::detail
