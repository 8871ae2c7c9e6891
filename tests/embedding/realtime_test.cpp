#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <atomic>
#include <csignal>
#include <cstddef>
#include <map>
#include <thread>

#include "embedding/child_process.hpp"
#include "embedding/heap.hpp"
#include "embedding/job.hpp"
#include "io/file.hpp"
#include "support/temporary_folder.hpp"

namespace {
thread_local std::int64_t locks_taken = 0;
}  // namespace

// The linker's --wrap sends this program's calls here.
extern "C" int real_mutex_lock(pthread_mutex_t* mutex) __asm__("__real_pthread_mutex_lock");
extern "C" int counted_mutex_lock(pthread_mutex_t* mutex) __asm__("__wrap_pthread_mutex_lock");
int counted_mutex_lock(pthread_mutex_t* mutex) {
  ++locks_taken;
  return real_mutex_lock(mutex);
}

namespace torshq::testing {
namespace {

// Large enough that its kernels would be shared among the workers.
std::shared_ptr<Module> wide_network() {
  auto model = std::make_shared<nn::Sequential>();
  model->append<nn::Conv2d>(3, 32, 3, 1, 1);
  model->append<nn::BatchNorm2d>(32);
  model->append<nn::ReLU>();
  model->append<nn::MaxPool2d>(2);
  model->append<nn::Flatten>();
  model->append<nn::Linear>(32 * 8 * 8, 10);
  model->eval();
  return model;
}

std::vector<std::shared_ptr<Module>> shipped_models(const Tensor& input) {
  Precision dynamic;
  dynamic.dynamic = true;
  std::vector<std::shared_ptr<Module>> models = {wide_network()};
  for (const Precision& precision : {Precision{}, dynamic, Precision::weight_only(Scheme::per_group(4, 32))}) {
    models.push_back(converted(models[0], input, {{}, {{"5", precision}}}));
  }
  return models;
}

// From here on, any system call but the one that exits raises SIGSYS.
bool forbid_system_calls() {
  sock_filter rules[] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                         BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_exit_group, 0, 1),
                         BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP)};
  const sock_fprog program{std::size(rules), rules};
  return prctl(PR_SET_DUMPABLE, 0, 0, 0, 0) == 0 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program) == 0;
}

TEST_CASE("a runner takes no lock and no memory, from its first run on a thread that is new to the library") {
  const CountedTensorMemory counted;
  const Tensor input = randn({8, 3, 16, 16});
  const std::string given = bits_of(input);
  for (const std::shared_ptr<Module>& model : shipped_models(input)) {
    const std::int64_t locks_before = locks_taken;
    const std::string expected = bits_of((*model)(input));
    CHECK(locks_taken > locks_before);
    Runner runner(*model, {zeros(input.shape())});
    std::string taken(expected.size(), '\0');
    const void* source = given.data();
    void* target = taken.data();
    std::int64_t locks = -1, allocations = -1;
    std::thread([&] {
      const std::int64_t before = allocations_so_far();
      if (!runner.run(&source, &target)) return;
      allocations = allocations_so_far() - before;
      locks = locks_taken;
    }).join();
    CHECK(locks == 0);
    CHECK(allocations == 0);
    CHECK(taken == expected);
  }
}

// A sanitizer makes system calls of its own.
TEST_CASE("a runner makes no system call" * doctest::skip(kSanitizer)) {
  REQUIRE(in_child([] { return forbid_system_calls() ? sched_yield() : 2; }).ending == ended_by(SIGSYS));
  const Tensor input = randn({8, 3, 16, 16});
  const std::string given = bits_of(input);
  for (const std::shared_ptr<Module>& model : shipped_models(input)) {
    const std::string expected = bits_of((*model)(input));
    Runner runner(*model, {zeros(input.shape())});
    std::string taken(expected.size(), '\0');
    const void* source = given.data();
    void* target = taken.data();
    check_in_child([&] { return forbid_system_calls() && runner.run(&source, &target) && taken == expected; });
  }
}

TEST_CASE("several threads run one model at once, from its first call on, and get the bits of one thread") {
  constexpr std::size_t kThreads = 4;
  Tensors inputs;
  for (std::int64_t batch = 1; inputs.size() < kThreads; ++batch) inputs.push_back(randn({batch, 3, 16, 16}));
  for (const std::shared_ptr<Module>& model : shipped_models(inputs.back())) {
    std::vector<std::vector<std::string>> results(kThreads);
    std::vector<std::thread> threads;
    std::atomic<std::size_t> started{0};
    for (std::vector<std::string>& mine : results) {
      threads.emplace_back([&, own = &mine] {
        for (++started; started < kThreads;) std::this_thread::yield();
        for (std::size_t call = 0; call < 5 * kThreads; ++call)
          own->push_back(bits_of((*model)(inputs[call % kThreads])));
      });
    }
    for (std::thread& thread : threads) thread.join();
    std::vector<std::string> expected;
    for (std::size_t call = 0; call < 5 * kThreads; ++call)
      expected.push_back(bits_of((*model)(inputs[call % kThreads])));
    for (const std::vector<std::string>& mine : results) CHECK(mine == expected);
  }
}

TEST_CASE("the whole job prints nothing" * doctest::skip(kThreadSanitizer)) {
  const TemporaryFolder folder;
  check_in_child([&] { return Job(folder / "model.safetensors").run_all().output.size() == 18; });
}

// For each thread, its state and how often it has left a core.
std::map<std::string, std::string> thread_activity() {
  std::map<std::string, std::string> activity;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    const std::string status = detail::read_file(task.path() / "status");
    activity[task.path().filename()] =
        status.substr(status.find("State:\t") + 7, 1) + status.substr(status.find("voluntary_ctxt"));
  }
  return activity;
}

// A child has no thread but its workers.
TEST_CASE("idle workers sleep, and nothing wakes them" * doctest::skip(kThreadSanitizer)) {
  check_in_child([] {
    set_num_threads(3);
    if (sum(ones({1 << 20})).item() != 1 << 20) return false;
    std::map<std::string, std::string> earlier;
    for (int look = 0; look < 300; ++look) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      std::map<std::string, std::string> workers = thread_activity();
      workers.erase(std::to_string(getpid()));
      if (workers.size() != 2) return false;
      if (workers == earlier && workers.begin()->second[0] == 'S' && workers.rbegin()->second[0] == 'S') return true;
      earlier = workers;
    }
    return false;
  });
}

}  // namespace
}  // namespace torshq::testing
