// The worker threads that CPU kernels share.
#pragma once
#include <cstdint>

#include "base/scratch.hpp"
#include "base/span.hpp"

namespace torshq {

// 1 starts no thread. Default: TORSHQ_THREADS, else the cores this process may use. No result depends on it.
void set_num_threads(int count);
int num_threads();

namespace detail {

// The threads and working memory that one launch may use.
class Team {
 public:
  // The shared workers, and the calling thread's scratch.
  Team();
  // The calling thread alone: no lock and no system call, and no allocation once `scratch` has grown.
  explicit Team(Scratch& scratch) : scratch_(scratch), size_(1) {}

  int size() const { return size_; }
  Scratch& scratch() const { return scratch_; }

  // Calls task(index, scratch) for each index in [0, count), each within a Frame of its thread's scratch, and returns
  // when all are done. A caller that finds the workers busy runs them all itself. The first error is rethrown here.
  void run(std::int64_t count, FunctionRef<void(std::int64_t, Scratch&)> task) const;

 private:
  Scratch& scratch_;
  int size_;
};

}  // namespace detail
}  // namespace torshq
