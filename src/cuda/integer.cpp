// Packed weights, and the layers that use them.
//
// cuBLASLt multiplies only signed bytes, and its epilogues round differently from the CPU's, so the tiles are our own.
#include <algorithm>
#include <numeric>

#include "base/error.hpp"
#include "cuda/integer_code.hpp"
#include "cuda/lower.hpp"
#include "cuda/pipeline_code.hpp"
#include "cuda/product.hpp"
#include "cuda/product_code.hpp"
#include "cuda/rounded_weights_code.hpp"

namespace torshq::detail::gpu {
namespace {

constexpr std::int64_t kCodeRun = 16, kFewRows = 32, kShallowDepth = 256;
constexpr int kSmallBlockThreads = 128;

// Where the parts of packed weights lie, in bytes: a flag for zero points, the codes row by row in 1, 2, 4 or 8 bits,
// then pairs of a scale and a sum of codes [groups, rows], and zero points [rows].
struct DeviceLayout {
  explicit DeviceLayout(const CodeMatrix& matrix)
      : bits(1 << log2_up(matrix.bits)), row_words(round_up(matrix.depth * bits, 256) / 32) {
    const auto bytes_of = [&](std::int64_t words_per_row) { return round_up(4 * matrix.rows * words_per_row, 16); };
    groups_at = codes_at + bytes_of(row_words);
    zeros_at = groups_at + bytes_of(2 * matrix.scales_per_row());
    bytes = zeros_at + bytes_of(1) + 16;  // scales are read four rows at a time, even past the last
  }

  int bits;
  std::int64_t row_words, codes_at = 128, groups_at, zeros_at, bytes;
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
    for (const std::int64_t word : {matrix.rows, matrix.rows / matrix.conv_groups, matrix.depth, layout.row_words,
                                    matrix.scales_per_row(), layout.codes_at, layout.groups_at, layout.zeros_at}) {
      draft.put(word);
    }
    draft.put_divisor(matrix.group_size != 0 ? matrix.group_size : matrix.depth);
  };
  return factor;
}

LaunchList draft_with_weights(const char* name, const View& packed, const CodeMatrix& matrix,
                              const KernelLowering& lowering, int threads = kBlockThreads) {
  const Factor weights = packed_factor(packed, matrix);
  LaunchList draft = lowering.draft(name, threads);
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

// Whether any window reaches outside the images.
bool is_padded(const Window& window, const View& images, const View& result) {
  const auto along = [&](int axis) {
    const std::int64_t last = (result.extent(axis + 1) - 1) * window.stride[axis] +
                              std::int64_t{window.size[axis] - 1} * window.dilation[axis];
    return window.padding[axis] != 0 || last >= images.extent(axis + 1);
  };
  return along(0) || along(1);
}

Tiling tiling_of(const CodeMatrix& matrix, const DeviceProduct& product, const Target& target) {
  Tiling tiling(Tiling::Operands::codes, product, target.multiprocessors - target.multiprocessors / 8, target);
  const bool few = product.rows <= kFewRows, warpgroups = tiling.core == Tiling::Core::warpgroup;
  tiling.swapped = few || DeviceLayout(matrix).bits < 8 || matrix.group_size != 0;
  if (tiling.swapped) {
    // Groups need a second register for each result.
    tiling.rows =
        few ? std::max(1 << log2_up(product.rows), 8) : std::min(tiling.rows, matrix.group_size != 0 ? 64 : 128);
    tiling.columns = std::clamp(tiling.columns, warpgroups ? 64 : 32, few || !target.has_tensor_cores() ? 64 : 128);
    tiling.warp_rows = tiling.rows;
    tiling.warp_columns = 16;
  }
  return tiling;
}

void lower_tiles(const IntegerLayer& layer, const DeviceProduct& product, std::int64_t piece_bytes,
                 const Destination& destination, KernelLowering& lowering) {
  constexpr std::int64_t kSpanDepth = 128, kBytesPerRow = 16, kGroupBytes = 8, kSwizzleBytes = 1024;
  const DeviceLayout layout(layer.matrix);
  // Few rows are bound by latency, which is longer for a warpgroup.
  Target target = lowering.target;
  if (product.rows <= kFewRows) target.native = false;
  const Tiling tiling = tiling_of(layer.matrix, product, target);
  const bool grouped = layer.matrix.group_size != 0, warpgroups = target.has_warpgroups();
  const std::int64_t period = std::gcd(layer.matrix.group_size, kSpanDepth);
  const std::int64_t column_bytes = kSpanDepth * layout.bits / 8 + (grouped ? kSpanDepth / period * kGroupBytes : 0);
  const std::int64_t span_bytes = kSpanDepth * tiling.rows + column_bytes * tiling.columns;
  // Small tiles are made deeper, while three turns fit in what every card of their kind has.
  const std::int64_t room = (warpgroups ? 108 : target.has_tensor_cores() ? 96 : 60) * 1024;
  std::int64_t spans = 1;
  while (tiling.swapped && spans < 4 && 6 * spans * span_bytes <= room && 2 * spans * kSpanDepth < product.depth)
    spans *= 2;
  const std::int64_t turn_bytes = round_up(spans * span_bytes, kSwizzleBytes);
  const std::int64_t stages = std::min<std::int64_t>(room / turn_bytes, 4);
  const std::int64_t rows_at = std::max(std::min(stages, divide_up(product.depth, spans * kSpanDepth)) * turn_bytes,
                                        static_cast<std::int64_t>(tiling.shared_bytes(0)));
  // With several blocks at once, one multiplies while another scales or writes its sums.
  int resident = product.rows <= kFewRows ? 1 : 0;
  if (warpgroups) resident = tiling.swapped || product.depth > kShallowDepth ? 2 : std::min(256 / tiling.columns, 4);

  LaunchList draft = draft_of_layer("integer_tiles", tiling.threads(), product, lowering);
  draft.fixed("kStages", stages);
  draft.fixed("kOverlap", warpgroups && !tiling.swapped && stages > 3);
  draft.fixed("kSpans", spans);
  draft.fixed("kPieceBytes", piece_bytes);
  draft.fixed("kTurnBytes", turn_bytes);
  draft.fixed("kRowChunks", layout.row_words / 4);
  draft.fixed("kGroupSize", layer.matrix.group_size);
  draft.fixed("kPeriod", period);
  draft.fixed("kAsynchronous", target.has_tensor_cores());
  draft.fixed("kPadded",
              layer.convolution && is_padded(layer.window, lowering.inputs[IntegerLayer::kX], destination.result()));
  draft.fixed("kRowsAt", rows_at);
  destination.declare(draft, product.columns);
  tiling.declare(draft, product, target);
  draft.code(text(kIntegerTileCode, kSpanCode, grouped ? kGroupedRowsCode : kWholeRowsCode));
  lowering.add(
      draft.finish(tiling.tiles(product), 1, static_cast<std::size_t>(rows_at + kBytesPerRow * tiling.rows), resident));
}

constexpr int kStreamSide = 128;

// Whether x is a plain matrix for the copy engine, and there are tiles enough for each multiprocessor to overlap some.
bool streams(const IntegerLayer& layer, const DeviceProduct& product, std::int64_t run, const Destination& destination,
             const KernelLowering& lowering) {
  const std::int64_t tiles = divide_up(product.rows, kStreamSide) * divide_up(product.columns, kStreamSide);
  return lowering.target.has_warpgroups() && !layer.convolution && run == kCodeRun &&
         DeviceLayout(layer.matrix).bits == 8 && layer.matrix.group_size == 0 &&
         destination.width(product.columns) == 4 &&
         std::min({product.rows, product.columns, product.depth}) >= kStreamSide &&
         tiles > lowering.target.multiprocessors;
}

void lower_stream(const CodeMatrix& matrix, const DeviceProduct& product, const Destination& destination,
                  KernelLowering& lowering) {
  constexpr int kStages = 5, kWorkers = 16, kTableBytes = 8 * kStreamSide * 4;
  constexpr int kBarriersAt = kStages * 2 * kStreamSide * 128 + kWorkers * kTableBytes;
  const DeviceLayout layout(matrix);
  Tiling tiling(Tiling::Operands::codes, product, 0, lowering.target);
  tiling.rows = tiling.columns = tiling.warp_columns = kStreamSide;
  View codes = lowering.inputs[IntegerLayer::kPacked];
  codes.offset += static_cast<std::size_t>(layout.codes_at);
  LaunchList draft = draft_of_layer("integer_stream", 32 * (kWorkers + 4), product, lowering);
  draft.fixed("kStages", kStages);
  draft.fixed("kBarriersAt", kBarriersAt);
  draft.index("tiles", tiling.tiles(product));
  draft.tiled("x_tiles", lowering.inputs[IntegerLayer::kX], {product.rows, matrix.depth, matrix.depth, kStreamSide});
  draft.tiled("code_tiles", codes, {matrix.rows, matrix.depth, 4 * layout.row_words, kStreamSide});
  destination.declare(draft, product.columns);
  tiling.declare(draft, product, lowering.target);
  draft.code(text(kRingCode, kIntegerStreamCode));
  lowering.add(draft.finish(lowering.target.multiprocessors, 1, kBarriersAt + 16 * (kStages + 1), 1));
}

// With only as many threads as run at once, since each starts by loading its weights.
void lower_windows(const Window& window, const DeviceProduct& product, const Destination& destination,
                   KernelLowering& lowering) {
  const std::int64_t inputs = product.depth / window.size[0] / window.size[1], width = destination.result().extent(2);
  const bool depthwise = inputs == 1 && product.columns == 1 && is_aligned(lowering.inputs[IntegerLayer::kX], 4);
  const int resident = depthwise ? 4 : 3;
  const std::int64_t run = window.dilation[1] == 1 && window.stride[1] <= 2 ? 4 : 1;
  const std::int64_t runs = product.rows / std::max<std::int64_t>(width, 1) * divide_up(width, run);
  LaunchList draft = draft_of_layer("integer_windows", kSmallBlockThreads, product, lowering);
  const std::int64_t team_size =
      product.layers * product.columns / destination.declare(draft, depthwise ? product.layers : product.columns);
  const std::int64_t threads = std::int64_t{lowering.target.multiprocessors} * resident * kSmallBlockThreads;
  const std::int64_t teams = std::min(runs, std::max<std::int64_t>(threads / team_size, 1));
  draft.alias("Down", axis_type(window, 0));
  draft.alias("Across", axis_type(window, 1));
  draft.fixed("kRun", run);
  draft.fixed("kDepthwise", depthwise);
  draft.fixed("kInputs", inputs);
  draft.index("runs", runs);
  draft.divisor("line_runs", divide_up(width, run));
  draft.index("teams", teams);
  draft.divisor("team_size", team_size);
  draft.code(kWindowCode);
  lowering.add(draft.finish(divide_up(teams * team_size, kSmallBlockThreads), 1, 0, resident));
}

void lower_weight_dots(const CodeMatrix& matrix, const DeviceProduct& product, const Destination& destination,
                       KernelLowering& lowering) {
  constexpr std::int64_t kPiece = IntegerLayer::kPiece;
  const std::int64_t group = std::max<std::int64_t>(matrix.group_size != 0 ? matrix.group_size : matrix.depth, 1);
  const std::int64_t group_pieces = divide_up(group, kPiece);
  const std::int64_t pieces = matrix.depth / group * group_pieces + divide_up(matrix.depth % group, kPiece);
  const std::int64_t chunk = 128 / DeviceLayout(matrix).bits;  // the codes in 16 bytes
  const std::int64_t run = product.b.runs == Factor::Runs::none ? 1 : matrix.group_size % chunk == 0 ? chunk : 4;
  const int rows = 1 << std::min(log2_up(product.rows), 3);
  // A warp's channels share each load of x, where that leaves enough blocks and no thread without a piece.
  int columns = 32;
  while (columns > 8 && product.columns < 2 * columns * lowering.target.multiprocessors &&
         pieces > kBlockThreads / columns) {
    columns /= 2;
  }
  LaunchList draft = lowering.draft("weight_dots");
  product.declare(draft);
  destination.declare(draft, 1);
  draft.fixed("kRows", rows);
  draft.fixed("kColumns", columns);
  draft.fixed("kPiece", kPiece);
  draft.fixed("kRun", run);
  draft.fixed("kRagged", matrix.depth % run != 0);
  draft.fixed("kRunsAtOnce", std::clamp<std::int64_t>(std::min(group, kPiece) / run / rows, 1, 4));
  draft.index("pieces", pieces);
  draft.divisor("group_pieces", group_pieces);
  draft.divisor("column_parts", divide_up(product.columns, columns));
  draft.code(kWeightDotCode);
  lowering.add(draft.finish(divide_up(product.rows, rows) * divide_up(product.columns, columns)));
}

constexpr char kChunkCode[] = "using Chunk = Pack<u32, 4>;\n";

// A launch that lays x out in `spread`, in 16 bits and in the order of the codes.
LaunchList draft_spreading(const char* name, const View& spread, const CodeMatrix& matrix, DType type,
                           KernelLowering& lowering) {
  const View& x = lowering.inputs[IntegerLayer::kX];
  LaunchList draft = lowering.draft(name, kSmallBlockThreads);
  draft.types(kFactorCode);
  add_matrix(draft, "x", is_aligned(x, kFloatRun) ? x : copied_as(x, DType::f32, lowering));
  draft.fixed("kPlanes", 8 / DeviceLayout(matrix).bits);
  draft.pointer("spread", spread, "void");
  draft.code(kChunkCode + half_instructions(type, lowering.target));
  return draft;
}

void declare_span_weights(LaunchList& draft, const View& spread, std::int64_t spans, DType type, const Target& target) {
  draft.fixed("kOne", type == DType::f16 ? 0x3C00 : 0x3F80);
  draft.fixed("kCarrier", type == DType::f16 ? 0x6400 : 0x4300);
  draft.fixed("kCarrierValue", type == DType::f16 ? 1024 : 128);
  draft.index("spans", spans);
  draft.pointer("spread", spread, "void");
  draft.code(kChunkCode + half_instructions(type, target) + kSpanWeightsCode);
}

// The weights go from memory to the tensor cores through registers alone, so the time is that of reading the codes.
void lower_rounded_rows(const CodeMatrix& matrix, DType type, const Destination& destination,
                        KernelLowering& lowering) {
  constexpr int kThreads = 512;
  const std::int64_t rows = lowering.inputs[IntegerLayer::kX].extent(0), planes = 8 / DeviceLayout(matrix).bits;
  const std::int64_t spans = divide_up(matrix.depth, 64 * planes);
  const std::int64_t blocks = std::min(1 << log2_up(divide_up(rows, 8)), 4), slices = divide_up(rows, 8 * blocks);
  // A warp's tiles share each load of x, where that leaves enough blocks.
  std::int64_t tiles = blocks * planes > 4 ? 2 : 4;
  while (tiles > 1 && 4 * divide_up(matrix.rows, 16 * tiles) * slices < 3 * lowering.target.multiprocessors) tiles /= 2;
  const View spread = lowering.temporary(DType::i32, {spans, slices * blocks, 128, 2 * planes});

  LaunchList spreading = draft_spreading("spread_rows", spread, matrix, type, lowering);
  spreading.divisor("row_blocks", slices * blocks);
  spreading.admit_next_at_once();
  spreading.code(kSpreadRowsCode);
  lowering.add(spreading.finish(spans * slices * blocks));

  LaunchList draft =
      draft_with_weights("rounded_weights", lowering.inputs[IntegerLayer::kPacked], matrix, lowering, kThreads);
  draft.fixed("kTiles", tiles);
  draft.fixed("kBlocks", blocks);
  draft.fixed("kScalesSums", matrix.group_size % (64 * planes) == 0);
  draft.index("rows", rows);
  declare_span_weights(draft, spread, spans, type, lowering.target);
  destination.declare(draft, 1);
  draft.code(kRoundedWeightCode);
  const std::int64_t shared_floats = kThreads / 32 * 8 * blocks * (16 * tiles + 4);
  lowering.add(
      draft.finish(divide_up(matrix.rows, 16 * tiles), slices, static_cast<std::size_t>(4 * shared_floats), 1));
}

// The same for many rows, on warpgroups.
void lower_rounded_tiles(const CodeMatrix& matrix, const DeviceProduct& product, DType type,
                         const Destination& destination, KernelLowering& lowering) {
  constexpr std::int64_t kStages = 6;
  const Target& target = lowering.target;
  const std::int64_t planes = 8 / DeviceLayout(matrix).bits, spans = divide_up(matrix.depth, 64 * planes);
  Tiling tiling(type == DType::f16 ? Tiling::Operands::f16 : Tiling::Operands::bf16, product, 0, target);
  tiling.swapped = true;
  tiling.columns = 128;
  tiling.warp_columns = 16;
  tiling.rows = product.rows > 128 ? 256 : 128;
  while (tiling.rows > 64 && 2 * tiling.tiles(product) <= target.multiprocessors) tiling.rows /= 2;
  tiling.warp_rows = tiling.rows;
  const View spread = lowering.temporary(type, {round_up(product.rows, tiling.rows), spans * planes, 64});

  LaunchList spreading = draft_spreading("spread_tiles", spread, matrix, type, lowering);
  spreading.fixed("kRows", tiling.rows);
  spreading.divisor("turns", spans * planes);
  spreading.code(kSpreadTilesCode);
  lowering.add(spreading.finish_for(spread.numel() / 16));

  LaunchList draft = lowering.draft("rounded_tiles", tiling.threads());
  const std::int64_t barriers_at = kStages * tiling.rows * 128;
  product.declare(draft);
  draft.fixed("kStages", kStages);
  draft.fixed("kBarriersAt", barriers_at);
  destination.declare(draft, product.columns);
  tiling.declare(draft, product, target);
  declare_span_weights(draft, spread, spans, type, target);
  draft.code(text(kRingCode, kRoundedTileCode));
  lowering.add(draft.finish(tiling.tiles(product), 1, static_cast<std::size_t>(barriers_at + 16 * kStages), 1));
}

// Otherwise many rows repay writing the weights out, for cuBLASLt.
void lower_widened(const IntegerLayer& layer, DType type, const Destination& destination, KernelLowering& lowering) {
  const CodeMatrix& matrix = layer.matrix;
  View widened = lowering.temporary(type, {matrix.rows, matrix.depth});
  LaunchList draft = draft_with_weights("widen_weights", lowering.inputs[IntegerLayer::kPacked], matrix, lowering);
  draft.divisor("row_runs", matrix.depth / 8);
  draft.pointer("widened", widened, "void");
  draft.code(kChunkCode + half_instructions(type, lowering.target) + kWidenWeightsCode);
  lowering.add(draft.finish_for(widened.numel() / 8));
  widened.layout = widened.layout.permuted({1, 0});
  const View x = copied_as(lowering.inputs[IntegerLayer::kX], type, lowering);
  lower_matmul({layer.precision, {}}, x, widened, destination, lowering);
}

// False where the precision or the layer's sizes leave it to the exact kernels.
bool lower_on_tensor_cores(const IntegerLayer& layer, const DeviceProduct& product, const Destination& destination,
                           KernelLowering& lowering) {
  constexpr std::int64_t kMostRoundedRows = 96, kMostWeights = std::int64_t{1} << 30;
  const CodeMatrix& matrix = layer.matrix;
  const std::int64_t rows = lowering.inputs[IntegerLayer::kX].extent(0);
  const DType type = layer.precision == MatmulPrecision::f16 ? DType::f16 : DType::bf16;
  if (layer.precision == MatmulPrecision::f32 || layer.precision == MatmulPrecision::tf32 ||
      !lowering.target.has_tensor_cores() || matrix.depth == 0 || matrix.depth % 8 != 0 || matrix.group_size % 8 != 0 ||
      matrix.rows * matrix.depth > kMostWeights) {
    return false;
  }
  const int bits = DeviceLayout(matrix).bits;
  const bool in_spans = (bits == 2 || bits == 4) && matrix.group_size % (128 / bits) == 0;
  if (in_spans && rows <= kMostRoundedRows) {
    lower_rounded_rows(matrix, type, destination, lowering);
  } else if (in_spans && lowering.target.has_warpgroups()) {
    lower_rounded_tiles(matrix, product, type, destination, lowering);
  } else if (rows > kFewRows / 4) {
    lower_widened(layer, type, destination, lowering);
  } else {
    return false;
  }
  return true;
}

// Tiles end a piece only between their steps of 8.
void lower_weight_only(const CodeMatrix& matrix, DeviceProduct product, const Destination& destination,
                       KernelLowering& lowering) {
  if (product.rows <= kFewRows || matrix.group_size % 8 != 0 || matrix.depth == 0)
    return lower_weight_dots(matrix, product, destination, lowering);
  product.exact = true;
  product.group_size = matrix.group_size != 0 ? matrix.group_size : round_up(matrix.depth, 8);
  lower_float_product(product, MatmulPrecision::f32, destination, lowering);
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
  constexpr std::int64_t kDeepestWindow = 64;       // whose weights fit in registers
  const View& x = lowering.inputs[IntegerLayer::kX];
  const CodeMatrix& matrix = layer.matrix;
  const Destination destination(layer.epilogue, lowering);
  const std::int64_t inputs = matrix.depth / matrix.taps;
  std::int64_t run = x.dtype == DType::f32 ? kFloatRun : kCodeRun;
  while (run > 4 && (inputs % run != 0 || !is_aligned(x, run))) run /= 2;
  const DeviceProduct product{layer.convolution ? patch_factor(x, destination.result().layout.shape,
                                                               {layer.window, matrix.conv_groups, inputs}, run)
                                                : matrix_factor(x, run),
                              packed_factor(lowering.inputs[IntegerLayer::kPacked], matrix),
                              matrix.conv_groups,
                              destination.result().numel() / matrix.rows,
                              matrix.rows / matrix.conv_groups,
                              matrix.depth,
                              true};
  if (x.dtype == DType::f32 && lower_on_tensor_cores(layer, product, destination, lowering)) return;
  if (x.dtype == DType::f32) return lower_weight_only(matrix, product, destination, lowering);
  if (layer.convolution && inputs > 0 && inputs < 4 && matrix.depth <= kDeepestWindow && matrix.group_size == 0) {
    return lower_windows(layer.window, product, destination, lowering);
  }
  const std::int64_t summed = matrix.group_size != 0 ? matrix.group_size : matrix.depth;
  const bool in_runs = summed > 0 && summed <= kDeepestIn32Bits && matrix.group_size % kCodeRun == 0;
  // A tile goes through the whole depth in turns, which takes longer than a small layer is worth.
  const bool dots = in_runs && product.has_few_rows() && !layer.convolution && run == kCodeRun &&
                    product.count() * product.depth <= (matrix.group_size != 0 ? 1 << 21 : 1 << 23);
  if (in_runs && streams(layer, product, run, destination, lowering))
    return lower_stream(matrix, product, destination, lowering);
  if (in_runs && !dots && !product.is_thin()) return lower_tiles(layer, product, run, destination, lowering);
  LaunchList draft = draft_of_layer(dots ? "integer_dots" : "integer_cells", kBlockThreads, product, lowering);
  const int lanes = dots ? 32 : 1;
  draft.fixed("kLanes", lanes);
  destination.declare(draft, 1);
  draft.code(text(kCellCode, dots ? kIntegerDotCode : kIntegerCellCode));
  lowering.add(draft.finish_for(product.count() * lanes));
}

}  // namespace torshq::detail::gpu
