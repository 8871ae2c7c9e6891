#include "cpu/core_kernels.hpp"

namespace torshq::detail {

void share_items(const Team& team, std::int64_t count, std::int64_t item_cost,
                 FunctionRef<void(std::int64_t, std::int64_t, Scratch&)> task) {
  constexpr std::int64_t kLeastTaskCost = 1 << 16;  // a few microseconds
  constexpr std::int64_t kTasksPerThread = 8;       // so that a thread that starts late or runs slowly holds nobody up
  if (count <= 0) return;
  const std::int64_t least_items = divide_up(kLeastTaskCost, std::max<std::int64_t>(item_cost, 1));
  std::int64_t tasks =
      team.size() == 1 ? 1 : std::clamp<std::int64_t>(count / least_items, 1, team.size() * kTasksPerThread);
  if (tasks > team.size()) tasks -= tasks % team.size();
  const auto start_of = [&](std::int64_t index) { return count / tasks * index + std::min(count % tasks, index); };
  team.run(tasks, [&](std::int64_t index, Scratch& scratch) { task(start_of(index), start_of(index + 1), scratch); });
}

}  // namespace torshq::detail
