// Steps whose operands stay in place from run to run. A small step costs less to compute than to set up, so here it is
// set up once, as calls of the innermost loops, and a run of the smallest as one kernel. The bits are the same.
#pragma once
#include <memory>
#include <vector>

#include "kernels/backend.hpp"

namespace torshq::detail {

class DirectPlan : Pinned {
 public:
  // An address is null for a slot that moves between runs. A weight's values never change. A step that gathers taps
  // does so only for the convolution after it, which may read them in place instead.
  DirectPlan(std::vector<Step> steps, Span<char> gathers_taps, Span<void*> addresses, Span<char> is_weight,
             Span<Constant> constants);
  ~DirectPlan();

  // On one thread at a time, and within an IeeeFloatMode.
  void run(const Launch& launch);

 private:
  class Calls;
  std::unique_ptr<Calls> calls_;
};

}  // namespace torshq::detail
