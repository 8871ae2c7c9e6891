// The lock that guards what threads share: caches and counters.
#pragma once
#ifndef TORSHQ_NO_THREADS
#include <mutex>
#endif

namespace torshq::detail {

#ifdef TORSHQ_NO_THREADS
struct GraphMutex {};
struct GraphLock {
  explicit GraphLock(GraphMutex& /*mutex*/) {}
};
#else
using GraphMutex = std::mutex;
using GraphLock = std::lock_guard<std::mutex>;
#endif

}  // namespace torshq::detail
