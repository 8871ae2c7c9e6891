// How several processes, the ranks, share one job.
#pragma once
#include <cstddef>

#include "base/device.hpp"

namespace torshq {

// Implement it over MPI, NCCL or the like; examples/ranks/mpi.hpp is one. Every rank makes the same calls in the same
// order, from the thread that called the library. A call that fails should throw. The others are then waiting for this
// rank, so an exception on any rank must end the whole job.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual int rank() const = 0;  // from 0
  virtual int size() const = 0;
  // Replaces each value by its sum over the ranks, with the same bits on all of them.
  virtual void sum(float* values, std::size_t count, Device device) = 0;
  // Gives every rank the bytes of rank `root`. They are in the host's memory.
  virtual void broadcast(void* bytes, std::size_t count, int root) = 0;
  // Whether sum() takes this device's memory. It must take the CPU's, through which other devices' values then pass.
  virtual bool reaches(Device device) const { return device.is_cpu(); }

 protected:
  Collectives() = default;
  Collectives(const Collectives&) = default;
  Collectives& operator=(const Collectives&) = default;
};

}  // namespace torshq
