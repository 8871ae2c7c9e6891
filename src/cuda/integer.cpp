// Packed weights, and the layers that use them.
//
// cuBLASLt multiplies only signed bytes, and its epilogues round differently from the CPU's, so the tiles are our own.
#include <algorithm>

#include "base/error.hpp"
#include "cuda/integer_code.hpp"
#include "cuda/lower.hpp"
#include "cuda/product.hpp"
#include "cuda/product_code.hpp"

namespace torshq::detail::gpu {
namespace {

constexpr std::int64_t kStepDepth = 32, kCodeRun = 16;

// Where the parts of packed weights lie, in bytes: a flag for zero points, the codes row by row in 1, 2, 4 or 8 bits,
// then scales [groups, rows], zero points [rows] and the sums of codes [groups, rows].
struct DeviceLayout {
  explicit DeviceLayout(const CodeMatrix& matrix)
      : bits(1 << log2_up(matrix.bits)), row_words(round_up(matrix.depth, kStepDepth) * bits / 32) {
    const auto bytes_of = [&](std::int64_t words_per_row) { return round_up(4 * matrix.rows * words_per_row, 16); };
    scales_at = codes_at + bytes_of(row_words);
    zeros_at = scales_at + bytes_of(matrix.scales_per_row());
    sums_at = zeros_at + bytes_of(1);
    bytes = sums_at + bytes_of(matrix.scales_per_row());
  }

  int bits;
  std::int64_t row_words, codes_at = 128, scales_at, zeros_at, sums_at, bytes;
};

Factor packed_factor(const View& packed, const CodeMatrix& matrix) {
  if (packed.alignment < kVectorBytes) fail("cuda: packed weights must be aligned to ", kVectorBytes, " bytes");
  const DeviceLayout layout(matrix);
  Factor factor;
  factor.type = text("Packed<", layout.bits, ", ", int{matrix.group_size != 0}, ">");
  factor.type_code = kPackedCode;
  factor.deep = true;
  if (matrix.depth % 4 == 0 && matrix.group_size % 4 == 0) factor.runs = Factor::Runs::along_depth;
  factor.put_words = [=](LaunchList& draft) {
    draft.put_address(packed);
    for (const std::int64_t word :
         {matrix.rows, matrix.rows / matrix.conv_groups, matrix.depth, layout.row_words, matrix.scales_per_row(),
          layout.codes_at, layout.scales_at, layout.zeros_at, layout.sums_at}) {
      draft.put(word);
    }
    draft.put_divisor(matrix.group_size != 0 ? matrix.group_size : matrix.depth);
  };
  return factor;
}

LaunchList draft_with_weights(const char* name, const View& packed, const CodeMatrix& matrix,
                              const KernelLowering& lowering) {
  const Factor weights = packed_factor(packed, matrix);
  LaunchList draft = lowering.draft(name);
  draft.types(text(kFactorCode, weights.type_code));
  draft.member(weights.type + " weights");
  weights.put_words(draft);
  return draft;
}

LaunchList draft_of_layer(const char* name, int threads, const DeviceProduct& product, const KernelLowering& lowering) {
  const View& scale = lowering.inputs[IntegerLayer::kXScale];
  const View& zero = lowering.inputs[IntegerLayer::kXZero];
  const auto stride_of = [](const View& view) {
    return reach(view.layout) > 1 ? view.layout.coalesced().strides[0] : 0;
  };
  LaunchList draft = lowering.draft(name, threads);
  product.declare(draft);
  draft.fixed("kPerSample", stride_of(scale) + stride_of(zero) > 0);
  draft.divisor("sample_rows", product.rows / lowering.inputs[IntegerLayer::kX].extent(0));
  draft.pointer("x_scale", scale);
  draft.pointer("x_zero", zero);
  draft.index("x_scale_stride", stride_of(scale));
  draft.index("x_zero_stride", stride_of(zero));
  draft.code(kSampleCode);
  return draft;
}

void lower_tiles(const IntegerLayer& layer, const DeviceProduct& product, const Destination& destination,
                 KernelLowering& lowering) {
  constexpr std::size_t kBytesPerRow = 16;
  const bool grouped = layer.matrix.group_size != 0;
  // Groups take their sums out every few steps, which would stall a warpgroup.
  Target target = lowering.target;
  if (grouped) target.native = false;
  const Tiling tiling(Tiling::Operands::codes, product, target.multiprocessors - target.multiprocessors / 8, target);
  const int stages = tiling.core == Tiling::Core::plain ? 2 : tiling.core == Tiling::Core::warp ? 3 : 4;
  const std::size_t rows_at =
      tiling.shared_bytes(static_cast<int>(std::min<std::int64_t>(stages, divide_up(product.depth, 128))));

  LaunchList draft = draft_of_layer("integer_tiles", tiling.threads(), product, lowering);
  draft.fixed("kStages", stages);
  draft.fixed("kAsynchronous", target.has_tensor_cores());
  draft.fixed("kPadded", layer.convolution);
  draft.fixed("kRowsAt", static_cast<std::int64_t>(rows_at));
  destination.declare(draft, product.columns);
  tiling.declare(draft, product);
  draft.code(text(kIntegerTileCode, grouped ? kGroupedRowsCode : kWholeRowsCode));
  lowering.add(draft.finish(tiling.tiles(product), 1, rows_at + kBytesPerRow * static_cast<std::size_t>(tiling.rows)));
}

}  // namespace

std::size_t packed_size(const CodeMatrix& matrix) { return static_cast<std::size_t>(DeviceLayout(matrix).bytes); }

void lower(const PackWeights& pack, KernelLowering& lowering) {
  LaunchList draft = draft_with_weights("pack_weights", lowering.outputs[0], pack.matrix, lowering);
  draft.pointer("codes", lowering.inputs[PackWeights::kCodes]);
  draft.pointer("scales", lowering.inputs[PackWeights::kScales]);
  draft.pointer("zeros", lowering.inputs[PackWeights::kZeros]);
  draft.code(kPackCode);
  lowering.add(draft.finish_for(pack.matrix.rows * 32));
}

void lower(const UnpackWeights& unpack, KernelLowering& lowering) {
  const View& chosen = lowering.inputs[UnpackWeights::kRows];
  const std::int64_t lines = chosen.present() ? chosen.numel() : unpack.matrix.rows;
  const bool whole =
      lowering.outputs[UnpackWeights::kCodes].present() || lowering.outputs[UnpackWeights::kValues].present();
  const std::int64_t length = std::max<std::int64_t>(whole ? unpack.matrix.depth : unpack.matrix.scales_per_row(), 1);
  LaunchList draft =
      draft_with_weights("unpack_weights", lowering.inputs[UnpackWeights::kPacked], unpack.matrix, lowering);
  draft.index("lines", lines);
  draft.divisor("line_length", length);
  draft.pointer("chosen", chosen);
  draft.pointer("codes", lowering.outputs[UnpackWeights::kCodes]);
  draft.pointer("values", lowering.outputs[UnpackWeights::kValues]);
  draft.pointer("scales", lowering.outputs[UnpackWeights::kScales]);
  draft.pointer("zeros", lowering.outputs[UnpackWeights::kZeros]);
  draft.code(kUnpackCode);
  lowering.add(draft.finish_for(lines * length));
}

void lower(const IntegerLayer& layer, KernelLowering& lowering) {
  constexpr std::int64_t kDeepestIn32Bits = 32768;  // 255 * 255 of them stay below 2^31
  const View& x = lowering.inputs[IntegerLayer::kX];
  const CodeMatrix& matrix = layer.matrix;
  const Destination destination(layer.epilogue, lowering);
  const std::int64_t run = x.dtype == DType::f32 ? kFloatRun : kCodeRun;
  const DeviceProduct product{layer.convolution
                                  ? patch_factor(x, destination.result().layout.shape,
                                                 {layer.window, matrix.conv_groups, matrix.depth / matrix.taps}, run)
                                  : matrix_factor(x, run),
                              packed_factor(lowering.inputs[IntegerLayer::kPacked], matrix),
                              matrix.conv_groups,
                              destination.result().numel() / matrix.rows,
                              matrix.rows / matrix.conv_groups,
                              matrix.depth,
                              true};
  if (x.dtype == DType::f32) return lower_float_product(product, MatmulPrecision::f32, destination, lowering);

  const std::int64_t summed = matrix.group_size != 0 ? matrix.group_size : matrix.depth;
  const bool in_32_bits = summed > 0 && summed <= kDeepestIn32Bits;
  const bool dots = in_32_bits && product.has_few_rows() && !layer.convolution &&
                    product.a.runs == Factor::Runs::along_depth && matrix.group_size % kCodeRun == 0;
  if (!dots && in_32_bits && !product.is_thin() && matrix.group_size % kStepDepth == 0) {
    return lower_tiles(layer, product, destination, lowering);
  }
  LaunchList draft = draft_of_layer(dots ? "integer_dots" : "integer_cells", kBlockThreads, product, lowering);
  const int lanes = dots ? 32 : 1;
  draft.fixed("kLanes", lanes);
  destination.declare(draft, 1);
  draft.code(text(kCellCode, dots ? kIntegerDotCode : kIntegerCellCode));
  lowering.add(draft.finish_for(product.count() * lanes));
}

}  // namespace torshq::detail::gpu
