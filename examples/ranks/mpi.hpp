// torshq's collectives over MPI. Make one at the top of main(), and build with mpicxx.
#pragma once
#include <mpi.h>

#include <algorithm>
#include <cstddef>
#include <exception>

#include "torshq.hpp"

// MPI's own error handler ends the job if a call fails, and mpirun ends it if a rank dies.
class MpiRanks : public torshq::Collectives {
 public:
  MpiRanks() {
    int provided = 0;
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
    MPI_Comm_size(MPI_COMM_WORLD, &size_);
    MPI_Comm neighbours = MPI_COMM_NULL;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &neighbours);
    MPI_Comm_rank(neighbours, &local_rank_);
    MPI_Comm_free(&neighbours);
  }
  MpiRanks(const MpiRanks&) = delete;
  MpiRanks& operator=(const MpiRanks&) = delete;
  // Finalizing waits for the other ranks, which may be waiting for this one. So an exception skips it, and mpirun ends
  // the job when this process exits.
  ~MpiRanks() override {
    if (std::uncaught_exceptions() == 0) MPI_Finalize();
  }

  int rank() const override { return rank_; }
  int size() const override { return size_; }
  int local_rank() const { return local_rank_; }  // on this machine, and so the number of its GPU

  void sum(float* values, std::size_t count, torshq::Device /*the CPU*/) override {
    in_parts(values, count, [](float* part, int length) {
      MPI_Allreduce(MPI_IN_PLACE, part, length, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    });
  }
  void broadcast(void* bytes, std::size_t count, int root) override {
    in_parts(static_cast<char*>(bytes), count,
             [&](char* part, int length) { MPI_Bcast(part, length, MPI_BYTE, root, MPI_COMM_WORLD); });
  }

 private:
  // MPI counts in int.
  template <class T, class Call>
  static void in_parts(T* first, std::size_t count, const Call& call) {
    constexpr std::size_t kMost = std::size_t{1} << 28U;
    for (std::size_t done = 0; done < count; done += kMost)
      call(first + done, static_cast<int>(std::min(kMost, count - done)));
  }

  int rank_ = 0, size_ = 1, local_rank_ = 0;
};
