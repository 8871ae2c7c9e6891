// The CPU kernels other than products.
#pragma once
#include <algorithm>
#include <cstdint>

#include "kernels/backend.hpp"

namespace torshq::detail {

void run_map(const Map& map, const KernelCall& call);
void run_pooling(const Pooling& pooling, const KernelCall& call);
void run_softmax(const Softmax& softmax, const KernelCall& call);
void run_normalize(const Normalize& normalize, const KernelCall& call);
void run_gather(const KernelCall& call);
void run_scatter_add(const KernelCall& call);
void run_paste(const Paste& paste, const KernelCall& call);
void run_histogram(const KernelCall& call);

constexpr std::int64_t pieces_to_cover(std::int64_t total, std::int64_t piece) { return (total + piece - 1) / piece; }

// Covers [0, count) with calls of task(first, last, scratch), on as many threads as the work is worth. An item costs
// about `item_cost` simple operations on single elements. The ranges depend on the team, so no result may depend on
// them.
void share_items(const Team& team, std::int64_t count, std::int64_t item_cost,
                 FunctionRef<void(std::int64_t, std::int64_t, Scratch&)> task);

}  // namespace torshq::detail
