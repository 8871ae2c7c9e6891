#include "base/random.hpp"

#include <atomic>

namespace torshq {
namespace detail {
namespace {

std::atomic<std::uint64_t> process_seed{0};
std::atomic<std::uint64_t> threads_seeded{0};

struct ThreadRandom {
  RandomState state;
  bool seeded = false;
};
thread_local ThreadRandom thread_random;

RandomState& thread_random_state() {
  if (!thread_random.seeded) {
    // Threads that share a seed must not draw the same masks.
    const std::uint64_t order = threads_seeded++;
    set_random_state({order == 0 ? process_seed.load() : mix_bits(process_seed, ~order), 0});
  }
  return thread_random.state;
}

}  // namespace
}  // namespace detail

void manual_seed(std::uint64_t seed) {
  detail::process_seed = seed;
  detail::threads_seeded = 1;
  set_random_state({seed, 0});
}

RandomState random_state() { return detail::thread_random_state(); }

void set_random_state(const RandomState& state) { detail::thread_random = {state, true}; }

std::uint64_t detail::next_random_key() {
  RandomState& state = detail::thread_random_state();
  return mix_bits(mix_bits(state.seed, 0), state.draws++);
}

}  // namespace torshq
