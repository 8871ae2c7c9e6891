// Walks a recording backwards, issuing each op's derivative.
#pragma once
#include "autograd/tape_log.hpp"

namespace torshq::detail {

// The gradients of `loss`, a variable with one element, by the variables `by`; undefined where the loss does not depend
// on one. The ops run in the thread's mode, and the recording is left as it was.
Tensors issue_gradients(const Recording& recording, const Tensor& loss, const std::vector<VariableIndex>& by);

}  // namespace torshq::detail
