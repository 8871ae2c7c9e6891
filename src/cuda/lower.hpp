// How each kind of kernel becomes launches.
#pragma once
#include "cuda/draft.hpp"

namespace torshq::detail::gpu {

void lower(const Map& map, Lowering& lowering);
void lower(const Matmul& matmul, Lowering& lowering);
void lower(const Conv& conv, Lowering& lowering);
void lower(const Pooling& pooling, Lowering& lowering);
void lower(const Softmax& softmax, Lowering& lowering);
void lower(const Normalize& normalize, Lowering& lowering);
void lower(const Gather& gather, Lowering& lowering);
void lower(const ScatterAdd& scatter, Lowering& lowering);
void lower(const Paste& paste, Lowering& lowering);
void lower(const Histogram& histogram, Lowering& lowering);
void lower(const PackWeights& pack, Lowering& lowering);
void lower(const UnpackWeights& unpack, Lowering& lowering);
void lower(const IntegerLayer& layer, Lowering& lowering);
void lower(const Attention& attention, Lowering& lowering);

// The view itself if it is dense, else a copy in the workspace.
View made_dense(const View& view, Lowering& lowering);

}  // namespace torshq::detail::gpu
