// A plan as a CUDA graph.
#pragma once
#include <memory>
#include <vector>

#include "cuda/card.hpp"
#include "kernels/backend.hpp"

namespace torshq::detail::gpu {

// The first two runs launch the steps one by one, since many plans run no more than that. The third builds a graph in
// which independent launches are parallel branches. Later ones rewrite the arguments that changed, and launch it.
std::unique_ptr<Executable> make_plan(Card& card, std::vector<Step> steps);

}  // namespace torshq::detail::gpu
