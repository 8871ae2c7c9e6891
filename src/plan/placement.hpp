// Where a plan's results lie in memory.
#pragma once
#include <cstddef>
#include <cstdint>
#include <vector>

#include "plan/draft.hpp"

namespace torshq::detail {

struct Placement {
  // A held result that is written over the input which it replaces.
  struct Donation {
    std::size_t result, donor, step;
  };
  struct Temporary {
    std::size_t slot, offset;
  };

  std::vector<Donation> donations;
  std::vector<Temporary> temporaries;  // in the arena, where those whose lives do not overlap share memory
  std::size_t arena_bytes = 0;
};

// The CPU's integer layers read a residual before they write in its place, which spares a third of their traffic.
enum class Residuals { kept, overwritten };

// The draft has no gaps.
Placement place_results(const Draft& draft, Residuals residuals = Residuals::kept);

}  // namespace torshq::detail
