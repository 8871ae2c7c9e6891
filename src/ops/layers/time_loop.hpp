// The loop of a recurrent layer.
#pragma once
#include "base/span.hpp"
#include "tensor/tensor.hpp"

namespace torshq::detail {

// Takes one row of each sequence, replaces the state, and gives the output for that time. It issues the same ops at
// every time, and computes its output and each part of the state anew.
using TimeTurn = FunctionRef<Tensor(const Tensors& rows, Tensors& state)>;

// Runs `turn` along the first axis, which all the sequences share, and stacks its outputs. Where nothing needs to see
// each turn and the device can repeat a plan, it is issued and planned once, so that the length costs nothing but
// arithmetic. The bits are the same.
Tensor loop_over_time(const Tensors& sequences, Tensors& state, bool reverse, TimeTurn turn);

}  // namespace torshq::detail
