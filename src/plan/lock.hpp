// The lock that guards what threads share: caches and counters. No child process inherits one that is taken for good.
#pragma once
#ifndef TORSHQ_NO_THREADS
#include <mutex>
#endif

#include "base/scoped.hpp"

namespace torshq::detail {

// fork() waits for a mutex that is held briefly. One that is held while the user's code runs could keep it waiting for
// ever, so it is left as it is, and if another thread had it, locking it in the child throws.
enum class MutexHold { brief, around_user_code };

#ifdef TORSHQ_NO_THREADS
struct GraphMutex {
  GraphMutex() = default;
  explicit GraphMutex(MutexHold /*hold*/) {}
  void lock() {}
  void unlock() {}
};
struct GraphLock {
  explicit GraphLock(GraphMutex& /*mutex*/) {}
};
#else
class GraphMutex : Pinned {
 public:
  GraphMutex() : GraphMutex(MutexHold::brief) {}
  explicit GraphMutex(MutexHold hold);
  ~GraphMutex();

  void lock() {
    if (orphaned_) refuse_orphan();
    mutex_.lock();
  }
  void unlock() {
    if (orphaned_) orphaned_ = false;  // it was this thread that forked while holding it
    mutex_.unlock();
  }

 private:
  friend class MutexRegistry;
  [[noreturn]] static void refuse_orphan();

  std::mutex mutex_;
  MutexHold hold_;
  bool orphaned_ = false;
  GraphMutex *previous_ = nullptr, *next_ = nullptr;
};
using GraphLock = std::lock_guard<GraphMutex>;
#endif

// Lets go of a mutex that this thread holds, for as long as it lives.
class GraphUnlock : Pinned {
 public:
  explicit GraphUnlock(GraphMutex& mutex) : mutex_(mutex) { mutex_.unlock(); }
  ~GraphUnlock() { mutex_.lock(); }

 private:
  GraphMutex& mutex_;
};

}  // namespace torshq::detail
