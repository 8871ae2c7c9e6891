// Float products, and matmul.
//
// Large matmuls go to cuBLASLt. Small ones, whose time is all latency, and convolutions, which it lacks, go to our own
// tiles, which include the epilogue and take new addresses cheaply within a CUDA graph. So do exact ones, whose order
// cuBLASLt would not keep.
#include <algorithm>
#include <optional>
#include <utility>

#include "cuda/float_code.hpp"
#include "cuda/lower.hpp"
#include "cuda/product.hpp"
#include "cuda/product_code.hpp"

namespace torshq::detail::gpu {
namespace {

constexpr std::int64_t kTileDepth = 32;

// Into how many slices to cut the depth, so that the last wave of blocks is not mostly idle. Times are in turns of a
// block's loop.
std::int64_t best_slices(std::int64_t tiles, std::int64_t turns, std::int64_t blocks_at_once) {
  constexpr double kBlockOverhead = 3, kFinishOverhead = 4, kFinishPerWave = 2;
  std::int64_t best = 1;
  double least = static_cast<double>(divide_up(tiles, blocks_at_once)) * (static_cast<double>(turns) + kBlockOverhead);
  for (std::int64_t slices = 2; slices <= turns / 2 && tiles * slices <= 4 * blocks_at_once; ++slices) {
    const double waves = static_cast<double>(tiles * slices) / static_cast<double>(blocks_at_once);
    const double time = static_cast<double>(divide_up(tiles * slices, blocks_at_once)) *
                            (static_cast<double>(divide_up(turns, slices)) + kBlockOverhead) +
                        kFinishOverhead + kFinishPerWave * waves;
    if (time >= least) continue;
    least = time;
    best = slices;
  }
  return best;
}

// A thread's registers hold its sums, its part of the next tiles, and what its core needs.
int resident_blocks(const Tiling& tiling) {
  constexpr int kRegistersOfMultiprocessor = 65536;
  const int registers = (tiling.rows * tiling.columns + 48 * (tiling.rows + tiling.columns)) / tiling.threads() +
                        (tiling.core == Tiling::Core::warpgroup ? 16 : 32);
  return std::clamp(kRegistersOfMultiprocessor / (registers * tiling.threads()), 1, 4);
}

// `partials` is [slices, results], and a result has `channels` in a row.
void lower_finish(const View& partials, std::int64_t channels, const Patching& patches, const Destination& destination,
                  KernelLowering& lowering) {
  const std::int64_t slices = partials.extent(0), count = partials.extent(1);
  const std::int64_t lanes = slices > 64 && count < 16384 ? 32 : slices > 16 ? 8 : 1;
  LaunchList draft = lowering.draft("finish");
  draft.fixed("kLanes", lanes);
  draft.fixed("kTaps", patches.taps());
  draft.fixed("kBlock", patches.block);
  draft.index("count", count);
  draft.index("slices", slices);
  draft.divisor("channels", channels);
  draft.pointer("partials", partials);
  const std::int64_t width = destination.declare(draft, patches.taps() == 1 ? channels : 1);
  draft.code(kFinishCode);
  lowering.add(draft.finish_for(count / width * lanes));
}

std::optional<BlasShape::Matrix> blas_matrix(const View& view) {
  const Layout batch = batch_axes(view.layout);
  if (batch.rank() > 1) return std::nullopt;
  for (const int along : {-1, -2}) {
    const int other = -3 - along;
    const std::int64_t pitch = view.extent(other) == 1 ? view.extent(along) : view.stride(other);
    if ((view.stride(along) != 1 && view.extent(along) != 1) || pitch < view.extent(along)) continue;
    BlasShape::Matrix matrix{along == -1, pitch, batch.rank() == 0 ? 0 : batch.strides[0]};
    const auto steps = static_cast<std::uint64_t>(matrix.pitch | matrix.batch_stride);
    matrix.alignment = std::min(view.alignment, alignment_of(steps * dtype_size(view.dtype)));
    return matrix;
  }
  return std::nullopt;
}

constexpr double kWorthALibraryCall = 1 << 27;
constexpr std::int64_t kMostBlasLayers = 65535;

// False when the product is small, or has strides that cuBLASLt cannot express.
//
// A plan may give a product of rounded operands another type of result or a bias, for which cuBLASLt takes another
// algorithm. That changes no bits as long as it leaves the depth whole, and a deep product has just one form.
bool lower_with_blas(const DeviceProduct& product, const View& a, const View& b, MatmulPrecision precision,
                     bool rounded, Destination destination, KernelLowering& lowering) {
  constexpr std::int64_t kWorkspaceBytes = 32 << 20;
  const auto first = blas_matrix(a), second = blas_matrix(b);
  if (static_cast<double>(product.count()) * static_cast<double>(product.depth) < kWorthALibraryCall ||
      product.layers > kMostBlasLayers || !first || !second) {
    return false;
  }
  const bool whole = rounded && product.depth <= 2 * std::max(product.rows, product.columns);
  const View values = destination.outputs[Epilogue::kValues];
  View bias;
  if (whole && is_aligned(destination.inputs[Epilogue::kBias], kFloatRun))
    std::swap(bias, destination.inputs[Epilogue::kBias]);
  const bool plain = !destination.has_stages();
  const bool direct =
      values.present() && (!rounded || values.dtype == DType::f32 || (whole && plain && !bias.present()));
  View c = direct ? values : lowering.temporary(DType::f32, {product.count()});
  c.layout = Layout::dense({product.layers, product.rows, product.columns});
  const View workspace = lowering.temporary(DType::u8, {kWorkspaceBytes});

  Task task;
  task.name = "cublas";
  task.blas_shape = std::make_shared<const BlasShape>(
      BlasShape{product.layers, product.rows, product.columns, product.depth, *first, *second, *blas_matrix(c), a.dtype,
                c.dtype, precision, kWorkspaceBytes, bias.present(), !whole});
  for (const View* view : {&a, &b, &std::as_const(c), &workspace}) task.bind(*view);
  if (bias.present()) task.bind(bias);
  lowering.add(std::move(task));
  c.layout = Layout::dense({1, product.count()});
  if (!plain || !direct) lower_finish(c, product.columns, {}, destination, lowering);
  return true;
}

// A matrix stays by rows or by columns, so that it is rounded in one pass along its memory.
View rounded_operand(const View& view, DType type, KernelLowering& lowering) {
  if (view.dtype == type && blas_matrix(view)) return view;
  Shape order;
  while (order.rank() < view.layout.rank()) order.push_back(order.rank());
  if (view.stride(-2) < view.stride(-1)) std::swap(order[-2], order[-1]);
  return copied_as(view, type, lowering, order);
}

}  // namespace

void lower_float_product(const DeviceProduct& product, MatmulPrecision precision, const Destination& destination,
                         KernelLowering& lowering, const Patching& patches) {
  const Target& target = lowering.target;
  if (!target.has_tensor_cores()) precision = MatmulPrecision::f32;
  const int lanes = !product.exact && product.has_few_rows() && product.a.deep && product.b.deep ? 32 : 1;
  const bool cells = lanes > 1 || product.is_thin(), whole = product.exact || product.row_places;
  const std::int64_t turn = lanes > 1 ? kTileDepth * lanes : kTileDepth, turns = divide_up(product.depth, turn);
  Tiling tiling(static_cast<Tiling::Operands>(precision), product,
                target.multiprocessors / (whole ? 1 : std::max<std::int64_t>(turns / 8, 1)), target);
  // Pieces need a second register for each result.
  if (product.group_size != 0 && tiling.rows > 64) tiling.warp_rows = (tiling.rows = 64) / 2;
  const int resident = cells ? 8 : product.group_size != 0 ? 1 : resident_blocks(tiling);
  const std::int64_t blocks = cells ? divide_up(product.count() * lanes, kBlockThreads) : tiling.tiles(product);
  const std::int64_t wanted = whole ? 1 : best_slices(blocks, turns, std::int64_t{target.multiprocessors} * resident);
  const std::int64_t slice_depth = std::max<std::int64_t>(divide_up(turns, wanted), 1) * turn;
  const std::int64_t slices = std::max<std::int64_t>(divide_up(product.depth, slice_depth), 1);
  const bool direct = slices == 1 && patches.taps() == 1;
  const View partials = direct ? View{} : lowering.temporary(DType::f32, {slices, product.count()});

  LaunchList draft = cells ? lowering.draft("float_cells") : lowering.draft("float_tiles", tiling.threads());
  product.declare(draft);
  draft.index("slice_depth", slice_depth);
  draft.fixed("kExact", product.exact);
  (direct ? destination : Destination(partials)).declare(draft, cells ? 1 : product.columns);
  if (cells) {
    draft.fixed("kLanes", lanes);
    // A depthwise window is unrolled whole.
    draft.fixed("kShortDepth",
                product.layers_are_channels && lanes == 1 && product.depth <= 2 * kTileDepth ? product.depth : 0);
    draft.code(std::string(kCellCode) + kFloatCellCode);
    lowering.add(draft.finish(blocks, slices));
  } else {
    draft.fixed("kPrecision", static_cast<int>(precision));
    draft.fixed("kPiece", product.group_size != 0 ? IntegerLayer::kPiece : 0);
    draft.index("group_size", product.group_size);
    tiling.declare(draft, product, target);
    draft.code(kFloatTileCode);
    lowering.add(draft.finish(blocks, slices, tiling.shared_bytes(2), resident > 1 ? resident : 0));
  }
  if (direct) return;
  lower_finish(partials, product.columns * (product.layers_are_channels ? product.layers : 1), patches, destination,
               lowering);
}

// With a short side, rounding the other operand would take as long as the product does.
DType rounded_type(const Matmul& matmul, const Shape& a, const Shape& b, const Target& target) {
  constexpr std::int64_t kShortest = 128;
  const bool worth = target.has_tensor_cores() && std::min(a[-2], b[-1]) >= kShortest &&
                     static_cast<double>(a.numel()) * static_cast<double>(b[-1]) >= kWorthALibraryCall;
  if (worth && matmul.precision == MatmulPrecision::bf16) return DType::bf16;
  return worth && matmul.precision == MatmulPrecision::f16 ? DType::f16 : DType::f32;
}

void lower(const Matmul& matmul, KernelLowering& lowering) {
  lower_matmul(matmul, lowering.inputs[Matmul::kA], lowering.inputs[Matmul::kB], {matmul.epilogue, lowering}, lowering);
}

void lower_matmul(const Matmul& matmul, View a, View right, const Destination& destination, KernelLowering& lowering) {
  const DType type = rounded_type(matmul, a.layout.shape, right.layout.shape, lowering.target);
  const bool rounded = type != DType::f32 && (a.dtype == DType::f32 || a.dtype == type);
  if (rounded) {
    a = rounded_operand(a, type, lowering);
    right = rounded_operand(right, type, lowering);
  }
  View b = right;
  std::swap(b.layout.shape[-1], b.layout.shape[-2]);
  std::swap(b.layout.strides[-1], b.layout.strides[-2]);
  DeviceProduct product{matrix_factor(a, kFloatRun),
                        matrix_factor(b, kFloatRun),
                        sub_shape(a.layout.shape, 0, a.layout.rank() - 2).numel(),
                        a.extent(-2),
                        b.extent(-2),
                        a.extent(-1)};
  const MatmulPrecision precision = a.dtype == DType::f16    ? MatmulPrecision::f16
                                    : a.dtype == DType::bf16 ? MatmulPrecision::bf16
                                                             : matmul.precision;
  product.exact = matmul.exact && precision == MatmulPrecision::f32;
  // Before tensor cores for bf16, cuBLASLt has no product of that type.
  const bool supported = lowering.target.has_tensor_cores() || precision == MatmulPrecision::f32;
  if (supported && !product.exact && lower_with_blas(product, a, right, precision, rounded, destination, lowering))
    return;
  lower_float_product(product, precision, destination, lowering);
}

}  // namespace torshq::detail::gpu
