// What the library builds from a Collectives.
#pragma once
#include <cstdint>
#include <string>
#include <vector>

#include "tensor/tensor.hpp"
#include "train/collectives.hpp"

namespace torshq::detail {

// The bytes that rank `root` passed.
std::string bytes_from(Collectives& ranks, int root, std::string own);
// Throws on every rank unless all have the same description of their job.
void require_same_job(const char* asker, Collectives& ranks, const std::string& description);
bool on_any_rank(Collectives& ranks, bool here);
// In order of rank.
double sum_over_ranks(Collectives& ranks, double own);

// A rank's mean loss over its samples, which may be none.
struct LossShare {
  Tensor loss;
  std::int64_t samples = 0;
};
// Gives the parameters the mean of all ranks' gradients, weighted by their samples, and returns that of their losses.
// A parameter that has no gradient on any rank is left without one. All of it travels in one sum.
LossShare share_gradients(Collectives& ranks, const Tensors& parameters, const LossShare& own, Device device);

}  // namespace torshq::detail
