#include "base/threads.hpp"

#include <algorithm>
#include <atomic>
#include <string>

#include "base/error.hpp"
#include "base/host.hpp"
#include "base/instances.hpp"

#if !defined(TORSHQ_NO_THREADS)
#include <cfenv>
#include <chrono>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <memory>
#include <mutex>
#include <thread>
#if defined(__linux__)
#include <sched.h>
#endif
#if defined(_MSC_VER)
#include <intrin.h>
#endif
#endif

namespace torshq {
namespace detail {
namespace {

using TeamTask = FunctionRef<void(std::int64_t, Scratch&)>;

constexpr int kMostThreads = 1024;

#if defined(TORSHQ_NO_THREADS)

int thread_count() { return 1; }

void choose_thread_count(int count) {
  if (count > 1) fail("set_num_threads: ", count, " threads were asked for, but TORSHQ_NO_THREADS is defined");
}

bool run_on_workers(std::int64_t /*count*/, TeamTask /*task*/, Scratch& /*scratch*/) { return false; }

#else

#if defined(__linux__) && !defined(TORSHQ_NO_FILES)
// What follows `prefix` on the first line that starts with it; empty when there is none.
std::string line_of_system_file(const std::string& path, const std::string& prefix = "") {
  std::FILE* file = std::fopen(path.c_str(), "re");
  if (file == nullptr) return "";
  const AtExit close([&] { std::fclose(file); });
  char buffer[512];
  while (std::fgets(buffer, sizeof buffer, file) != nullptr) {
    const std::string line = buffer;
    if (line.rfind(prefix, 0) == 0) return line.substr(prefix.size(), line.find('\n') - prefix.size());
  }
  return "";
}

// "quota period", in microseconds; "max" and -1 mean no limit.
long long cores_in_quota(const std::string& limit) {
  char* rest = nullptr;
  const long long quota = std::strtoll(limit.c_str(), &rest, 10);
  const long long period = std::strtoll(rest, nullptr, 10);
  return quota > 0 && period > 0 ? (quota + period - 1) / period : kMostThreads;
}

long long cores_in_control_group() {
  const std::string root = "/sys/fs/cgroup";
  long long cores = cores_in_quota(line_of_system_file(root + "/cpu/cpu.cfs_quota_us") + ' ' +
                                   line_of_system_file(root + "/cpu/cpu.cfs_period_us"));
  // In version 2, any ancestor of this process's group may hold the limit.
  for (std::string group = root + line_of_system_file("/proc/self/cgroup", "0::"); group.size() >= root.size();
       group.erase(group.rfind('/'))) {
    cores = std::min(cores, cores_in_quota(line_of_system_file(group + "/cpu.max")));
  }
  return cores;
}
#endif

int usable_cores() {
  long long cores = std::thread::hardware_concurrency();
#if defined(__linux__)
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) == 0) cores = CPU_COUNT(&allowed);
#endif
#if defined(__linux__) && !defined(TORSHQ_NO_FILES)
  cores = std::min(cores, cores_in_control_group());
#endif
  return static_cast<int>(std::clamp<long long>(cores, 1, kMostThreads));
}

int default_thread_count() {
  const std::string setting = environment_variable("TORSHQ_THREADS");
  if (setting.empty()) return usable_cores();
  const bool digits = setting.find_first_not_of("0123456789") == std::string::npos;
  const long count = digits ? std::strtol(setting.c_str(), nullptr, 10) : 0;
  if (count < 1 || count > kMostThreads) {
    fail("TORSHQ_THREADS is \"", setting, "\", but must be a whole number from 1 to ", kMostThreads);
  }
  return static_cast<int>(count);
}

std::atomic<int> chosen_thread_count{0};

int thread_count() {
  int count = chosen_thread_count.load(std::memory_order_relaxed);
  if (count == 0) chosen_thread_count.compare_exchange_strong(count, default_thread_count());
  return chosen_thread_count.load(std::memory_order_relaxed);
}

void pause_while_spinning() {
#if defined(_MSC_VER) && (defined(_M_X64) || defined(_M_IX86))
  _mm_pause();
#elif defined(__x86_64__) || defined(__i386__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

// Spins for about the gap between two kernels of a step. False when the wait is turning out longer than that.
template <class Condition>
bool spin_until(const Condition& condition) {
  if (condition()) return true;
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::microseconds(200);
  do {
    for (int spin = 0; spin < 128; ++spin) {
      if (condition()) return true;
      pause_while_spinning();
    }
    std::this_thread::yield();  // with more threads than cores, the awaited one may need this core
  } while (std::chrono::steady_clock::now() < deadline);
  return false;
}

// Runs `action`, and returns what it threw.
template <class Action>
std::exception_ptr thrown_by(const Action& action) {
#if defined(__cpp_exceptions) || defined(_CPPUNWIND)
  try {
    action();
  } catch (...) {
    return std::current_exception();
  }
#else
  action();
#endif
  return nullptr;
}

// Each thread starts on its own share of a job's tasks, which keeps data in one core's cache from kernel to kernel, and
// then helps with the others'. The caller never waits for a worker to wake: one that comes late finds the job closed.
class WorkerPool : Pinned {
 public:
  bool try_run(std::int64_t count, TeamTask task, Scratch& scratch) {
    if (busy_.exchange(true, std::memory_order_acquire)) return false;
    const AtExit release([&] { busy_.store(false, std::memory_order_release); });
    if (size_ != thread_count()) restart(thread_count());
    for (int place = 0; place < size_; ++place) {
      const auto start_of = [&](int share) {
        return count / size_ * share + std::min<std::int64_t>(count % size_, share);
      };
      members_[place].next.store(start_of(place), std::memory_order_relaxed);
      members_[place].end = start_of(place + 1);
    }
    task_ = &task;
    open_job();
    work(0, scratch);
    close_job();
    if (failed_.load(std::memory_order_relaxed)) {
      failed_.store(false, std::memory_order_relaxed);
      std::rethrow_exception(std::exchange(error_, nullptr));
    }
    return true;
  }

  // Joins the workers, so that a plug-in can be unloaded. Busy ones are replaced at their next job instead.
  void try_stop() {
    if (busy_.exchange(true, std::memory_order_acquire)) return;
    stop();
    busy_.store(false, std::memory_order_release);
  }

 private:
  struct alignas(2 * kAlignment) Member {
    std::atomic<std::int64_t> next{0};
    std::int64_t end = 0;
    std::thread thread;  // none for the caller
  };

  // state_ holds the job's number, whether it may still be joined, and how many workers are in it.
  static constexpr std::uint64_t kOpen = 1U << 15U, kNextJob = 2 * kOpen, kJoined = kOpen - 1;

  void open_job() {
    state_.fetch_add(kNextJob + kOpen);
    if (sleepers_.load() > 0) wake(job_opened_);
  }

  void close_job() {
    state_.fetch_sub(kOpen);
    wait(job_left_, waiting_callers_, [&] { return (state_.load() & kJoined) == 0; });
  }

  void wake(std::condition_variable& signal) {
    { const std::lock_guard<std::mutex> lock(mutex_); }
    signal.notify_all();
  }

  template <class Condition>
  void wait(std::condition_variable& signal, std::atomic<int>& waiting, const Condition& condition) {
    if (spin_until(condition)) return;
    std::unique_lock<std::mutex> lock(mutex_);
    ++waiting;
    signal.wait(lock, condition);
    --waiting;
  }

  void work(int place, Scratch& scratch) {
    const std::exception_ptr error = thrown_by([&] {
      for (int step = 0; step < size_; ++step) {
        Member& owner = members_[(place + step) % size_];
        while (owner.next.load(std::memory_order_relaxed) < owner.end && !failed_.load(std::memory_order_relaxed)) {
          const std::int64_t index = owner.next.fetch_add(1, std::memory_order_relaxed);
          if (index >= owner.end) break;
          const Scratch::Frame frame(scratch);
          (*task_)(index, scratch);
        }
      }
    });
    if (error && !failed_.exchange(true)) error_ = error;
  }

  void serve(int place, std::uint64_t last_job) {
    std::fesetenv(FE_DFL_ENV);  // a new thread inherits the host's rounding and flush-to-zero modes
    Scratch scratch;
    for (;;) {
      std::uint64_t state = 0;
      wait(job_opened_, sleepers_, [&] { return (state = state_.load()) / kNextJob != last_job; });
      if (stopping_.load()) return;
      const bool open = (state & kOpen) != 0;
      if (open && !state_.compare_exchange_weak(state, state + 1)) continue;
      last_job = state / kNextJob;
      if (!open) continue;
      work(place, scratch);
      state_.fetch_sub(1);
      if (waiting_callers_.load() > 0) wake(job_left_);
    }
  }

  void stop() {
    stopping_.store(true);
    state_.fetch_add(kNextJob);
    wake(job_opened_);
    for (int place = 1; place < size_; ++place) {
      if (members_[place].thread.joinable()) members_[place].thread.join();
    }
    stopping_.store(false);
    size_ = 0;
  }

  void restart(int size) {
    stop();
    storage_ = std::make_unique<Member[]>(static_cast<std::size_t>(size));
    members_ = storage_.get();
    size_ = size;
    const std::uint64_t last_job = state_.load() / kNextJob;
    for (int place = 1; place < size; ++place) {
      if (thrown_by(
              [&] { members_[place].thread = std::thread([this, place, last_job] { serve(place, last_job); }); })) {
        warn(text("only ", place, " of ", size, " threads could be started; they will share the work"));
        return;
      }
    }
  }

  alignas(2 * kAlignment) std::atomic<std::uint64_t> state_{0};
  const TeamTask* task_ = nullptr;
  Member* members_ = nullptr;
  int size_ = 0;
  alignas(2 * kAlignment) std::atomic<bool> failed_{false};
  std::atomic<bool> stopping_{false};
  std::atomic<int> sleepers_{0}, waiting_callers_{0};
  alignas(2 * kAlignment) std::atomic<bool> busy_{false};
  std::unique_ptr<Member[]> storage_;
  std::exception_ptr error_;
  std::mutex mutex_;
  std::condition_variable job_opened_, job_left_;
};

// Never destroyed, so that the destructors of globals can still use it.
std::atomic<WorkerPool*> shared_worker_pool{nullptr};

WorkerPool& worker_pool() {
  WorkerPool* pool = shared_worker_pool.load(std::memory_order_acquire);
  if (pool != nullptr) return *pool;
  // A child has none of the threads, and perhaps a lock that one of them held: it abandons the pool.
  at_fork(nullptr, nullptr, [] { shared_worker_pool.store(nullptr); });
  auto fresh = std::make_unique<WorkerPool>();
  return shared_worker_pool.compare_exchange_strong(pool, fresh.get()) ? *fresh.release() : *pool;
}

void choose_thread_count(int count) {
  WorkerPool* pool = shared_worker_pool.load(std::memory_order_acquire);
  if (chosen_thread_count.exchange(count) != count && pool != nullptr) pool->try_stop();
}

bool run_on_workers(std::int64_t count, TeamTask task, Scratch& scratch) {
  return worker_pool().try_run(count, task, scratch);
}

#endif

}  // namespace

Team::Team() : scratch_(thread_instance<Scratch>()), size_(thread_count()) {}

void Team::run(std::int64_t count, FunctionRef<void(std::int64_t, Scratch&)> task) const {
  if (size_ > 1 && count > 1 && run_on_workers(count, task, scratch_)) return;
  for (std::int64_t index = 0; index < count; ++index) {
    const Scratch::Frame frame(scratch_);
    task(index, scratch_);
  }
}

}  // namespace detail

void set_num_threads(int count) {
  if (count < 1 || count > detail::kMostThreads) {
    detail::fail("set_num_threads: the count must be from 1 to ", detail::kMostThreads, ", not ", count);
  }
  detail::choose_thread_count(count);
}

int num_threads() { return detail::thread_count(); }

}  // namespace torshq
