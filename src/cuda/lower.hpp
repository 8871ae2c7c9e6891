// How each kind of kernel becomes launches.
#pragma once
#include "cuda/launch_list.hpp"

namespace torshq::detail::gpu {

void lower(const Map& map, KernelLowering& lowering);
void lower(const Matmul& matmul, KernelLowering& lowering);
void lower(const Conv& conv, KernelLowering& lowering);
void lower(const Pooling& pooling, KernelLowering& lowering);
void lower(const Softmax& softmax, KernelLowering& lowering);
void lower(const Normalize& normalize, KernelLowering& lowering);
void lower(const Gather& gather, KernelLowering& lowering);
void lower(const ScatterAdd& scatter, KernelLowering& lowering);
void lower(const Paste& paste, KernelLowering& lowering);
void lower(const Histogram& histogram, KernelLowering& lowering);
void lower(const PackWeights& pack, KernelLowering& lowering);
void lower(const UnpackWeights& unpack, KernelLowering& lowering);
void lower(const IntegerLayer& layer, KernelLowering& lowering);
void lower(const Attention& attention, KernelLowering& lowering);
void lower(const IntegerAttention& attention, KernelLowering& lowering);
void lower(const RoundedAttention& attention, KernelLowering& lowering);
void lower(const Repeat& repeat, KernelLowering& lowering);

// Defines Writer, which turns floats into the first output's type, or into its codes.
void declare_writer(const CodedResult& coded, LaunchList& draft, const KernelLowering& lowering);

// Whether the kernel takes keys and values of these widths.
bool fuses(const IntegerAttention& attention, std::int64_t width, std::int64_t out, const Target& target);
// The type to which a matmul of f32 [m, k] and [k, n] rounds whole operands before it starts, or f32.
DType rounded_type(const Matmul& matmul, const Shape& a, const Shape& b, const Target& target);

// A copy in the workspace, with its axes in `order` in memory, or row-major. Batch axes that repeat still do.
View copied_as(const View& view, DType dtype, KernelLowering& lowering, Shape order = {});
// The view itself if it is dense, else a copy in the workspace.
View made_dense(const View& view, KernelLowering& lowering);

}  // namespace torshq::detail::gpu
