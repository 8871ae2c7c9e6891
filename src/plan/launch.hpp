// Runs pending nodes as one plan.
#pragma once
#include "plan/queue.hpp"

namespace torshq::detail {

// The nodes are in the order of issue, with all that they wait for. If it throws, they stay pending, marked as failed.
void launch_on_one_device(QueuedTasks nodes, LaunchSite site);

}  // namespace torshq::detail
