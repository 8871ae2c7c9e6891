#include "plan/lock.hpp"

#ifndef TORSHQ_NO_THREADS
#include <atomic>
#include <thread>

#include "base/error.hpp"
#include "base/instances.hpp"

namespace torshq::detail {

// Every GraphMutex that exists, for the handlers of fork().
class MutexRegistry {
 public:
  static bool watch_forks() {
    static std::atomic<bool> watching{false};
    if (watching.exchange(true)) return true;
    at_fork([] { process_instance<MutexRegistry>().lock_all(); },
            [] { process_instance<MutexRegistry>().unlock_before(nullptr); },
            [] { process_instance<MutexRegistry>().resume_in_child(); });
    return true;
  }

  void add(GraphMutex& mutex) {
    const std::lock_guard<std::mutex> lock(mutex_);
    mutex.next_ = std::exchange(first_, &mutex);
    if (mutex.next_ != nullptr) mutex.next_->previous_ = &mutex;
  }

  void remove(GraphMutex& mutex) {
    const std::lock_guard<std::mutex> lock(mutex_);
    (mutex.previous_ != nullptr ? mutex.previous_->next_ : first_) = mutex.next_;
    if (mutex.next_ != nullptr) mutex.next_->previous_ = mutex.previous_;
  }

 private:
  // All or none, since the holder of one may be waiting for another.
  void lock_all() {
    for (;; std::this_thread::yield()) {
      mutex_.lock();
      GraphMutex* at = first_;
      while (at != nullptr && (at->hold_ != MutexHold::brief || at->mutex_.try_lock())) at = at->next_;
      if (at == nullptr) return;
      unlock_before(at);
    }
  }

  void unlock_before(const GraphMutex* end) {
    for (GraphMutex* at = first_; at != end; at = at->next_) {
      if (at->hold_ == MutexHold::brief) at->mutex_.unlock();
    }
    mutex_.unlock();
  }

  void resume_in_child() {
    for (GraphMutex* at = first_; at != nullptr; at = at->next_) {
      if (at->hold_ == MutexHold::brief) continue;
      at->orphaned_ = !at->mutex_.try_lock();
      if (!at->orphaned_) at->mutex_.unlock();
    }
    unlock_before(nullptr);
  }

  std::mutex mutex_;
  GraphMutex* first_ = nullptr;
};

namespace {
// At start-up as well as at first use, because a fork() that is under way ignores new handlers.
[[maybe_unused]] const bool kForksAreWatched = MutexRegistry::watch_forks();
}  // namespace

GraphMutex::GraphMutex(MutexHold hold) : hold_(hold) {
  MutexRegistry::watch_forks();
  process_instance<MutexRegistry>().add(*this);
}

GraphMutex::~GraphMutex() { process_instance<MutexRegistry>().remove(*this); }

void GraphMutex::refuse_orphan() {
  fail("this model was in use when the process forked, so the child cannot use it; convert() it before fork()");
}

}  // namespace torshq::detail
#endif
