#include <map>
#include <thread>

#include "embedding/child_process.hpp"
#include "embedding/heap.hpp"
#include "embedding/job.hpp"
#include "plan/plan_cache.hpp"
#include "support/temporary_folder.hpp"

namespace torshq::testing {
namespace {

using detail::FunctionRef;

void empty_caches() {
  detail::forget_cached_plans();
  release_cached_memory();
  backward_fallbacks(true);
}

// What the library keeps for a thread goes with it.
void on_new_thread(FunctionRef<void()> work) {
  std::exception_ptr thrown;
  std::thread([&] {
    try {
      work();
    } catch (...) {
      thrown = std::current_exception();
    }
  }).join();
  if (thrown) std::rethrow_exception(thrown);
}

// Blocks and file descriptors. The first run of anything may leave some for good, so `warm_up` comes first.
void check_no_leak(FunctionRef<void()> warm_up, FunctionRef<void()> work) {
  const auto held_after = [](FunctionRef<void()> action) {
    on_new_thread(action);
    empty_caches();
    const auto descriptors = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    return std::pair(live_blocks(), descriptors);
  };
  const auto before = held_after(warm_up);
  const auto after = held_after(work);
  CHECK(after.first == before.first);
  CHECK(after.second == before.second);
}

// Any other exception than these two fails the test.
bool runs_out_of_memory(Heap heap, std::int64_t granted, FunctionRef<void()> work) {
  empty_caches();
  try {
    const AllocationFault fault(heap, granted);
    // A new thread has no scratch memory yet, and so must ask the Allocator for that too.
    heap == Heap::allocator ? on_new_thread(work) : work();
    return false;
  } catch (const std::bad_alloc&) {
    if (heap != Heap::operator_new) throw;
  } catch (const Error& error) {
    if (heap != Heap::allocator || std::string(error.what()).find("out of memory") == std::string::npos) throw;
  }
  return true;
}

// Every one, but the time goes with the square of their number. So operator new fails at ever wider intervals in the
// extra steps, and under a sanitizer.
std::int64_t next_to_fail(Heap heap, const Job::Step& step, std::int64_t last) {
  if (heap == Heap::allocator) return last + 1;
  return last + 1 + (step.is_extra ? last / 16 : kSanitizer ? last / 64 : 0);
}

// Fails the step's allocations in turn, on the same objects, until it gets through.
void fail_each_allocation(Heap heap, Job& job, const Job::Step& step, const std::string& expected) {
  INFO(step.name);
  const std::string before = job.bits();
  for (std::int64_t granted = 0;; granted = next_to_fail(heap, step, granted)) {
    if (runs_out_of_memory(heap, granted, [&] { step.run(job); })) {
      if (step.all_or_nothing && job.bits() != before) FAIL("a change was left when allocation ", granted, " failed");
      continue;
    }
    if (job.bits() != expected) FAIL("the bits differ after ", granted, " allocations were granted");
    if (!fault_struck()) {
      CHECK((granted > 0 || heap == Heap::allocator));  // a step may need no tensor memory
      return;
    }
    // Only the backward pass has another way to go, and it says when it takes it.
    if (backward_fallbacks().empty()) FAIL("the failure of allocation ", granted, " was hidden");
  }
}

void check_whole_job(Heap heap) {
  const TemporaryFolder folder;
  const std::string path = folder / "model.safetensors";
  const CountedTensorMemory counted;
  const detail::AtExit restore([threads = num_threads()] { set_num_threads(threads); });
  set_num_threads(1);
  std::map<std::string, std::string> bits_after;
  const auto undisturbed = [&] {
    Job job(path);
    for (const Job::Step& step : Job::steps()) {
      step.run(job);
      bits_after[step.name] = job.bits();
    }
  };
  check_no_leak(undisturbed, [&] {
    Job job(path);
    for (const Job::Step& step : Job::steps()) fail_each_allocation(heap, job, step, bits_after.at(step.name));
  });
  CHECK(folder.file_count() == 4);
}

TEST_CASE("whichever request the Allocator refuses, the job throws, leaks nothing, and goes on to the same bits") {
  check_whole_job(Heap::allocator);
}

TEST_CASE("whichever operator new fails, the job throws, leaks nothing, and goes on to the same bits") {
  check_whole_job(Heap::operator_new);
}

TEST_CASE("whichever operator new fails while the workers start, the work is done or throws, and can be done again") {
  const detail::AtExit restore([threads = num_threads()] { set_num_threads(threads); });
  const auto count = [] { return sum(ones({1 << 19})).item<int>(); };
  const auto restart_workers = [&](std::int64_t granted) {
    set_num_threads(1);
    set_num_threads(3);
    int counted = 0;
    if (!runs_out_of_memory(Heap::operator_new, granted, [&] { counted = count(); })) CHECK(counted == 1 << 19);
    CHECK(count() == 1 << 19);
    set_num_threads(1);
  };
  check_no_leak([&] { restart_workers(INT64_MAX); },
                [&] {
                  std::int64_t granted = 0;
                  do restart_workers(granted++);
                  while (fault_struck());
                  CHECK(granted > 3);
                });
}

}  // namespace
}  // namespace torshq::testing
