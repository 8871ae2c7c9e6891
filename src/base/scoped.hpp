// Small lifetime helpers.
#pragma once
#include <utility>

namespace torshq::detail {

// The bases of public classes live apart, so that argument-dependent lookup never brings the rest of detail into a
// user's calls.
namespace bases {

class Pinned {
 public:
  Pinned(const Pinned&) = delete;
  Pinned& operator=(const Pinned&) = delete;

 protected:
  Pinned() = default;
  ~Pinned() = default;
};

}  // namespace bases
using bases::Pinned;

// Gives a variable another value until the end of the scope.
template <class T>
class Override : Pinned {
 public:
  template <class From>
  [[nodiscard]] Override(T& variable, From&& value)
      : variable_(variable), saved_(std::exchange(variable, std::forward<From>(value))) {}
  ~Override() { variable_ = std::move(saved_); }

 private:
  T& variable_;
  T saved_;
};

template <class Action>
class AtExit : Pinned {
 public:
  [[nodiscard]] explicit AtExit(Action action) : action_(std::move(action)) {}
  ~AtExit() { action_(); }

 private:
  Action action_;
};

// The one T of the process. It is never destroyed, so that the destructors of globals can still use it.
template <class T>
T& process_wide() {
  static T* const instance = new T;
  return *instance;
}

// This thread's T. One that is asked for after the thread's clean-up (from the destructor of a global) is made again
// and left to the operating system.
template <class T>
T& per_thread() {
  static thread_local T* instance = nullptr;
  if (instance == nullptr) {
    instance = new T;
    static thread_local const AtExit cleanup([] { delete std::exchange(instance, nullptr); });
  }
  return *instance;
}

}  // namespace torshq::detail
