// Where each kind of kernel enters the CPU's code.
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
void run_matmul(const Matmul& matmul, const KernelCall& call);
void run_conv(const Conv& conv, const KernelCall& call);
void run_attention(const Attention& attention, const KernelCall& call);
void run_integer_attention(const IntegerAttention& attention, const KernelCall& call);
std::size_t cpu_packed_bytes(const CodeMatrix& matrix);
void run_pack_weights(const PackWeights& kernel, const KernelCall& call);
void run_unpack_weights(const UnpackWeights& kernel, const KernelCall& call);
void run_integer_layer(const IntegerLayer& layer, const KernelCall& call);
void run_repeat(const Repeat& repeat, const KernelCall& call);

// Covers [0, count) with calls of task(first, last, scratch), on as many threads as the work is worth. An item costs
// about `item_cost` simple operations on single elements. The ranges depend on the team, so no result may depend on
// them.
void share_items(const Team& team, std::int64_t count, std::int64_t item_cost,
                 FunctionRef<void(std::int64_t, std::int64_t, Scratch&)> task);

}  // namespace torshq::detail
