// The library's shared state. It is made at first use and outlasts the host's own, so that the constructors and
// destructors of globals and of thread_local variables can use it.
#pragma once
#include <atomic>
#include <memory>

#include "base/scoped.hpp"

namespace torshq::detail {

// The one T of the process, never destroyed. Threads that race may each make one, and all but one are dropped: a child
// process would wait for ever at the guard of a static that another thread was initializing.
template <class T>
T& process_instance() {
  static std::atomic<T*> instance{nullptr};
  T* known = instance.load(std::memory_order_acquire);
  if (known != nullptr) return *known;
  auto fresh = std::make_unique<T>();
  return instance.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

// As pthread_atfork(), and nothing where there is no fork().
void at_fork(void (*before)(), void (*in_parent)(), void (*in_child)());

struct ThreadOwned : Pinned {
  virtual ~ThreadOwned() = default;
  ThreadOwned* older = nullptr;
};
// Deletes it when this thread ends, unless the process ends with it.
void give_to_thread(ThreadOwned* owned) noexcept;

// This thread's T.
template <class T>
T& thread_instance() {
  static thread_local T* instance = nullptr;
  if (instance == nullptr) {
    struct Holder final : ThreadOwned {
      Holder() { instance = &value; }
      ~Holder() override { instance = nullptr; }
      T value;
    };
    give_to_thread(new Holder);
  }
  return *instance;
}

}  // namespace torshq::detail
