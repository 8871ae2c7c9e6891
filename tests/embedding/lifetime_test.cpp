// The library before main(), after it, at the end of a thread, and across fork().
#include <pthread.h>

#include <atomic>
#include <cstdlib>
#include <functional>
#include <mutex>
#include <thread>

#include "embedding/child_process.hpp"
#include "embedding/heap.hpp"
#include "embedding/job.hpp"

namespace torshq::testing {
namespace {

// Trains, quantizes and runs, with one op that is large enough for the workers.
std::string some_work() {
  const Dataset data = tiny_data();
  const std::shared_ptr<Module> model = tiny_network();
  Adam optimizer(model->parameters(), 0.01F);
  fit(*model, data, Loss::cross_entropy(), optimizer);
  const Tensor input = data[0].inputs[0];
  return bits_of((*converted(model, input))(input)) + bits_of(sum(randn({1 << 18})));
}

struct AtDestruction {
  ~AtDestruction() {
    if (action) action();
  }
  std::function<void()> action;
};

// The tests come first on the linker's command line, so these are made before any global of the library, and destroyed
// after it.
const std::string kResultBeforeMain = some_work();
AtDestruction last_global;

Tensor pending_six() {
  const ModeScope deferred(Mode::deferred);
  return sum(ones({3}) * 2);
}

TEST_CASE("the constructor of a global can use the library") { CHECK(kResultBeforeMain == some_work()); }

TEST_CASE("so can an atexit handler and the destructor of a global, and what was pending still is" *
          doctest::skip(kThreadSanitizer)) {
  const ChildOutcome outcome = in_child([]() -> int {
    const auto report = [] { std::fputs(some_work() == kResultBeforeMain ? "same, " : "different, ", stdout); };
    if (std::atexit(report) != 0) return 2;
    last_global.action = [report, pending = pending_six()] {
      std::printf("%g, ", pending.item<double>());
      report();
      std::fflush(stdout);
      _exit(0);  // before a leak checker misses the parent's threads
    };
    std::exit(3);
  });
  CHECK(outcome.ending == "exit 0");
  CHECK(outcome.printed == "same, 6, same, ");
}

TEST_CASE("so can the destructor of a thread_local, and the thread leaves nothing behind") {
  const auto end_a_thread = [] {
    bool right = false;
    std::thread([&] {
      thread_local AtDestruction last;  // made before the thread first uses the library
      last.action = [&, pending = pending_six()] { right = pending.item() == 6 && some_work() == kResultBeforeMain; };
    }).join();
    CHECK(right);
    return live_blocks();
  };
  const std::int64_t once = end_a_thread();
  CHECK(end_a_thread() == once);
}

// Repeats its work on another thread for as long as it lives.
class BusyThread {
 public:
  explicit BusyThread(std::function<void()> work)
      : thread_([this, work = std::move(work)] {
          while (!stopping_) work();
        }) {}
  ~BusyThread() {
    stopping_ = true;
    thread_.join();
  }

 private:
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

// The sanitizers' own allocators are not safe across such a fork.
TEST_CASE("a child can use the library and a converted model, whatever other threads were computing at the fork" *
          doctest::skip(kSanitizer)) {
  const Tensor input = tiny_data()[0].inputs[0];
  const auto model = converted(tiny_network(), input);
  const std::string expected = bits_of((*model)(input));
  const BusyThread training([] { some_work(); });
  const BusyThread running([&] { (*model)(input); });
  for (int child = 0; child < 20; ++child) {
    check_in_child([&] { return bits_of((*model)(input)) == expected && some_work() == kResultBeforeMain; });
  }
}

TEST_CASE("a child can allocate although another thread was inside the allocator at the fork" *
          doctest::skip(kSanitizer)) {
  std::atomic<bool> inside{false};
  release_cached_memory();
  set_allocator({[&](std::size_t bytes, std::size_t alignment) {
                   // Long enough that the fork happens meanwhile.
                   if (!inside.exchange(true)) std::this_thread::sleep_for(std::chrono::milliseconds(200));
                   return std::aligned_alloc(alignment, bytes);
                 },
                 [](void* memory, std::size_t /*bytes*/) { std::free(memory); }});
  const detail::AtExit restore([] { set_allocator({}); });
  std::thread other([] { tensor(std::vector<float>(1000), {1000}); });
  while (!inside) std::this_thread::yield();
  check_in_child([] { return some_work() == kResultBeforeMain; });
  other.join();
}

TEST_CASE("a fork goes through while the host's own handler holds up a thread inside its allocator" *
          doctest::skip(kSanitizer)) {
  static std::mutex pool;
  static std::atomic<bool> forking{false}, waiting{false};
  const auto wait_for_pool = [] {
    waiting = forking.load();
    const std::lock_guard lock(pool);
  };
  const auto allocate = [] { tensor(std::vector<float>(5000), {5000}); };
  const auto release = [] { release_cached_memory(); };
  for (void (*use_allocator)() : {+allocate, +release}) {
    check_in_child([&] {
      alarm(30);
      release_cached_memory();
      set_allocator({[&](std::size_t bytes, std::size_t alignment) {
                       wait_for_pool();
                       return std::aligned_alloc(alignment, bytes);
                     },
                     [&](void* memory, std::size_t /*bytes*/) {
                       wait_for_pool();
                       std::free(memory);
                     }});
      tensor(std::vector<float>(1000), {1000});  // leaves a block in the cache
      const auto before_fork = [] {
        pool.lock();
        for (forking = true; !waiting;) std::this_thread::yield();
      };
      pthread_atfork(
          before_fork, [] { pool.unlock(); }, [] { pool.unlock(); });
      std::thread other([&] {
        while (!forking) std::this_thread::yield();
        use_allocator();
      });
      const pid_t child = fork();
      if (child == 0) _exit(0);
      other.join();
      return waitpid(child, nullptr, 0) == child;
    });
  }
}

TEST_CASE("an unconverted model that another thread was running at the fork is refused in the child" *
          doctest::skip(kSanitizer)) {
  std::atomic<bool> inside{false}, forked{false};
  QuantizedModel model(std::make_shared<nn::Lambda>([&](const Tensor& x) {
    for (inside = true; !forked;) std::this_thread::yield();
    return x;
  }));
  std::thread other([&] { model(ones({1})); });
  while (!inside) std::this_thread::yield();
  check_child_threw(in_child([&] { return model(ones({1})).item<int>(); }), "in use when the process forked");
  forked = true;
  other.join();
  check_in_child([&] { return model(ones({1})).item() == 1; });
}

}  // namespace
}  // namespace torshq::testing
