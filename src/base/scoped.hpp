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

}  // namespace torshq::detail
