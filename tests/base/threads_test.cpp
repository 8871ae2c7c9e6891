#include "base/threads.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#if defined(__linux__)
#include <sys/wait.h>
#include <unistd.h>
#endif

#include "base/error.hpp"

namespace torshq::detail {
namespace {

auto using_threads(int count) {
  const int before = num_threads();
  set_num_threads(count);
  return AtExit([before] { set_num_threads(before); });
}

bool runs_each_task_once(std::int64_t count) {
  std::vector<int> calls(static_cast<std::size_t>(count));
  Team().run(count, [&](std::int64_t index, Scratch& scratch) {
    int* increment = scratch.take<int>(1);
    *increment = 1;
    calls[static_cast<std::size_t>(index)] += *increment;
  });
  return std::count(calls.begin(), calls.end(), 1) == count;
}

// Ends only if every task is on a thread of its own at the same time.
void meet_on_all_threads(FunctionRef<void(std::int64_t)> then) {
  std::mutex mutex;
  std::condition_variable changed;
  const Team team;
  int arrived = 0;
  team.run(team.size(), [&](std::int64_t index, Scratch& /*unused*/) {
    std::unique_lock<std::mutex> lock(mutex);
    ++arrived;
    changed.notify_all();
    changed.wait(lock, [&] { return arrived == team.size(); });
    then(index);
  });
}

TEST_CASE("threads: every task runs once, whatever the counts") {
  for (const int threads : {1, 2, 5}) {
    const auto restore = using_threads(threads);
    for (std::int64_t count = 0; count < 300; ++count) CHECK(runs_each_task_once(count));
  }
}

TEST_CASE("threads: workers that have gone to sleep wake for the next job") {
  const auto restore = using_threads(3);
  int met = 0;
  for (int job = 0; job < 3; ++job) {
    meet_on_all_threads([&](std::int64_t /*index*/) { ++met; });
    std::this_thread::sleep_for(std::chrono::milliseconds(3));
  }
  CHECK(met == 9);
}

TEST_CASE("threads: a worker's error reaches the caller, and the workers go on") {
  const auto restore = using_threads(3);
  const std::thread::id caller = std::this_thread::get_id();
  const auto fail_on_workers = [&](std::int64_t /*index*/) {
    if (std::this_thread::get_id() != caller) fail("boom");
  };
  CHECK_THROWS_WITH_AS(meet_on_all_threads(fail_on_workers), "boom", Error);
  CHECK(runs_each_task_once(100));
}

TEST_CASE("threads: a caller that finds the workers busy runs its tasks itself") {
  const auto restore = using_threads(2);
  std::atomic<int> right{0};
  const auto call_often = [&] {
    for (int job = 0; job < 100; ++job)
      Team().run(3, [&](std::int64_t /*index*/, Scratch& /*unused*/) { right += runs_each_task_once(7) ? 1 : 0; });
  };
  std::thread other(call_often);
  call_often();
  other.join();
  CHECK(right == 600);
}

TEST_CASE("threads: a count below one is refused") {
  CHECK_THROWS_WITH_AS(set_num_threads(0), "set_num_threads: the count must be from 1 to 1024, not 0", Error);
}

#if defined(__linux__) && defined(__x86_64__) && !defined(__SANITIZE_THREAD__)
TEST_CASE("threads: a forked child starts workers of its own") {
  const auto restore = using_threads(2);
  REQUIRE(runs_each_task_once(10));
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    meet_on_all_threads([](std::int64_t /*index*/) {});
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
}
#endif

}  // namespace
}  // namespace torshq::detail
