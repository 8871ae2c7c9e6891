// Finished plans, and the bounded cache through which all threads share them.
#pragma once
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "base/scoped.hpp"
#include "plan/placement.hpp"

namespace torshq::detail {

struct CachedWork {
  std::size_t bytes = 0;  // that it holds
};

struct Plan : CachedWork {
  Placement placement;
  std::unique_ptr<Executable> executable;
  std::int64_t kernels = 0;
};

// Fuses, places and compiles.
Plan make_plan(Backend& backend, Draft draft, bool profiled);

inline constexpr std::size_t kMostCachedPlans = 256, kMostCachedPlanBytes = std::size_t{32} << 20U;

// A key's first word is the address of its owner, which knows the work's type. Null when there is none.
std::shared_ptr<const CachedWork> find_cached_work(const std::vector<std::int64_t>& key);
// In place of any with that key. Drops the plans that were used longest ago, if there are then too many or they are too
// large.
void keep_work(const std::vector<std::int64_t>& key, std::shared_ptr<const CachedWork> work);
void forget_cached_plans_of(std::int64_t owner);
void forget_cached_plans();
std::size_t cached_plan_count();
std::size_t cached_plan_bytes();

// While one lives, only the plans' size bounds the cache, and not their number. It is for work that goes round many
// small plans, where dropping the one used longest ago would drop each just before its turn.
class RoomyPlanCache : Pinned {
 public:
  [[nodiscard]] RoomyPlanCache();
  ~RoomyPlanCache();
};

}  // namespace torshq::detail
