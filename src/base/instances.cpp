#include "base/instances.hpp"

#if !defined(TORSHQ_NO_THREADS) && (defined(__unix__) || defined(__APPLE__))
#include <pthread.h>
#endif

namespace torshq::detail {
namespace {

void delete_thread_owned(void* newest) {
  for (auto* owned = static_cast<ThreadOwned*>(newest); owned != nullptr;) delete std::exchange(owned, owned->older);
}

#if !defined(TORSHQ_NO_THREADS) && (defined(__unix__) || defined(__APPLE__))
// A key's destructor runs after those of the thread_local variables, and not at all in the thread that calls exit().
bool give_to_thread_key(ThreadOwned* owned) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  static pthread_key_t key;
  static bool has_key = false;
  pthread_once(&once, [] { has_key = pthread_key_create(&key, delete_thread_owned) == 0; });
  if (!has_key) return false;
  owned->older = static_cast<ThreadOwned*>(pthread_getspecific(key));
  return pthread_setspecific(key, owned) == 0;
}
#else
bool give_to_thread_key(ThreadOwned* /*owned*/) { return false; }
#endif

// The thread that constructs the globals is taken for the one that will destroy them.
thread_local bool thread_made_globals = false;
[[maybe_unused]] const bool kGlobalsThreadIsMarked = thread_made_globals = true;

thread_local ThreadOwned* owned_without_key = nullptr;

}  // namespace

void at_fork([[maybe_unused]] void (*before)(), [[maybe_unused]] void (*in_parent)(),
             [[maybe_unused]] void (*in_child)()) {
#if !defined(TORSHQ_NO_THREADS) && (defined(__unix__) || defined(__APPLE__)) && !defined(__EMSCRIPTEN__)
  pthread_atfork(before, in_parent, in_child);
#endif
}

void give_to_thread(ThreadOwned* owned) noexcept {
  // Until this has run, a shared library stays loaded, and with it the code of the key's destructor.
  static thread_local const AtExit at_end([] {
    if (!thread_made_globals) delete_thread_owned(std::exchange(owned_without_key, nullptr));
  });
  if (!give_to_thread_key(owned)) owned->older = std::exchange(owned_without_key, owned);
}

}  // namespace torshq::detail
