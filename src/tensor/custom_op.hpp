// Ops that users define, and finding the op that makes a NaN.
#pragma once
#include <functional>
#include <string>

#include "base/scoped.hpp"
#include "tensor/tensor.hpp"

namespace torshq {

// Both functions may call any op, and may read tensors to compute on the host. A tape that holds one runs its backward
// op by op, and says so in backward_path().
struct CustomOp {
  std::string name;
  std::function<Tensors(const Tensors& inputs)> forward;
  // One gradient for each input; an undefined one means zero. Without this function no gradient flows.
  std::function<Tensors(const Tensors& inputs, const Tensors& outputs, const Tensors& output_gradients)> backward;

  Tensors operator()(const Tensors& inputs) const;
};

// While it lives, each result of this thread's ops, forward and backward, is computed and looked at. The first op that
// gives a NaN throws an Error that names it.
class NanCheckScope : detail::Pinned {
 public:
  [[nodiscard]] NanCheckScope();
  ~NanCheckScope();

 private:
  bool outer_;
};

}  // namespace torshq
