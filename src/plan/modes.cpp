#include "plan/modes.hpp"

#include <iterator>

#include "plan/queue.hpp"

namespace torshq {

ModeScope::ModeScope(Mode mode) : outer_(std::exchange(detail::graph_thread().mode, mode)) {}
ModeScope::~ModeScope() { detail::graph_thread().mode = outer_; }
Mode current_mode() { return detail::graph_thread().mode; }

ShapesOnlyScope::ShapesOnlyScope() : outer_(std::exchange(detail::graph_thread().shapes_only, true)) {}
ShapesOnlyScope::~ShapesOnlyScope() { detail::graph_thread().shapes_only = outer_; }

ExactScope::ExactScope(bool wanted) : outer_(detail::graph_thread().exact) {
  detail::graph_thread().exact = outer_ || wanted;
}
ExactScope::~ExactScope() { detail::graph_thread().exact = outer_; }

void drain() { detail::launch_nodes(detail::nodes_to_drain(), detail::LaunchSite::deferred_graph); }

LaunchStats launch_stats() {
  static constexpr const char* kSites[] = {"op", "deferred graph", "graph backward"};
  const detail::GraphThread& thread = detail::graph_thread();
  LaunchStats stats = thread.stats;
  for (std::size_t site = 0; site < std::size(kSites); ++site) stats.by_site[kSites[site]] = thread.launches[site];
  return stats;
}

void reset_launch_stats() {
  detail::GraphThread& thread = detail::graph_thread();
  LaunchStats fresh;
  fresh.epoch = thread.stats.epoch;
  thread.stats = fresh;
  for (std::int64_t& count : thread.launches) count = 0;
}

detail::DeferScope::DeferScope()
    : caller_is_eager_(current_mode() == Mode::eager), mode_(caller_is_eager_ ? Mode::deferred : current_mode()) {}

void detail::DeferScope::finish() const {
  if (caller_is_eager_) drain();
}

}  // namespace torshq
