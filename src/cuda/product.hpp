// What float and integer products share when they are lowered.
#pragma once
#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "cuda/launch_list.hpp"

namespace torshq::detail::gpu {

inline constexpr std::int64_t kFloatRun = 4;

// One side of a product, as a struct of product_code.hpp.
struct Factor {
  // Along which axis neighbours can be read in one access.
  enum class Runs { none, along_depth, along_rows };
  std::string type;
  Runs runs = Runs::none;
  bool deep = false;  // neighbours in depth are neighbours in memory, whatever their alignment
  std::function<void(LaunchList&)> put_words;
  const char* type_code = "";  // defines the type, if product_code.hpp does not
};

// `view` is [layers..., rows, depth]. Runs are `run` elements long.
Factor matrix_factor(const View& view, std::int64_t run);
// Such a matrix as a member of the arguments.
void add_matrix(LaunchList& draft, const char* name, const View& view);
// How the windows of images make a factor's depth.
struct Patching {
  Window window;
  std::int64_t groups = 1;
  std::int64_t block = 1;  // the channels that a tap takes before the next tap does
  bool backward = false;

  std::int64_t taps() const { return std::int64_t{window.size[0]} * window.size[1]; }
};
// The windows of dense `images` [n, h, w, c] for each pixel of `grid` [n, gh, gw, any].
Factor patch_factor(const View& images, const Shape& grid, const Patching& patching, std::int64_t run);
Factor transposed(Factor factor);

// The operands of an Epilogue, at its positions.
struct Destination {
  Epilogue epilogue;
  View inputs[Epilogue::kInputs];
  View outputs[Epilogue::kOutputs];

  // Those of the kernel being lowered.
  Destination(const Epilogue& stages, const KernelLowering& lowering);
  // No stage at all.
  explicit Destination(const View& values) { outputs[Epilogue::kValues] = values; }

  const View& result() const { return outputs[outputs[Epilogue::kValues].present() ? 0 : 1]; }
  bool has_stages() const;
  // `run` channels of a result lie together. Both give kWidth, the channels that a thread writes at once.
  std::int64_t width(std::int64_t run) const;
  std::int64_t declare(LaunchList& draft, std::int64_t run) const;
};

struct DeviceProduct {
  Factor a, b;
  std::int64_t layers = 1, rows = 0, columns = 0, depth = 0;
  // The result is [rows, layers, columns], as a convolution's is, and otherwise [layers, rows, columns].
  bool layers_are_channels = false;
  // Where the rows start, if they are scattered through the result. Such a product is never cut into slices.
  std::optional<Layout> row_places = std::nullopt;
  // Each result is one chain of multiply-adds, on the plain cores.
  bool exact = false;
  // If not 0, the second factor is packed weights, and the chain starts anew with each of their pieces. Groups have
  // this size, a multiple of 8.
  std::int64_t group_size = 0;

  std::int64_t count() const { return layers * rows * columns; }
  // Too thin for tiles: the groups of a depthwise convolution.
  bool is_thin() const;
  // So few that the time goes into reading the other factor once.
  bool has_few_rows() const { return layers == 1 && rows <= 4; }
  void declare(LaunchList& draft) const;
};

// The rows and columns that a block computes, and the cores that it uses.
struct Tiling {
  enum class Core { plain, warp, warpgroup };
  // The first four are those of MatmulPrecision.
  enum class Operands { f32, tf32, bf16, f16, codes };
  Operands operands;
  Core core = Core::plain;
  int rows = 0, columns = 0, warp_rows = 0, warp_columns = 0;
  bool swapped = false;  // the second factor is the instruction's first, and comes from registers

  // Halves the tile while there are fewer than `wanted` of them.
  Tiling(Operands types, const DeviceProduct& product, std::int64_t wanted, const Target& target);

  int threads() const { return rows / warp_rows * (columns / warp_columns) * 32; }
  std::int64_t tiles(const DeviceProduct& product) const;
  std::size_t shared_bytes(int stages) const;
  void declare(LaunchList& draft, const DeviceProduct& product, const Target& target) const;
};

// Defines mma(), a warp's instruction for these operands.
std::string warp_instruction(Tiling::Operands operands, const Target& target);

// For f16 or bf16: mma(), rounded_pair(low, high) and fused_pairs(a, b, c), which is a * b + c.
std::string half_instructions(DType type, const Target& target);

// a [layers..., m, k] times `right` [layers..., k, n], by cuBLASLt or by tiles.
void lower_matmul(const Matmul& matmul, View a, View right, const Destination& destination, KernelLowering& lowering);
// Columns that are the depth of `patches` are written in the order [channel, tap].
void lower_float_product(const DeviceProduct& product, MatmulPrecision precision, const Destination& destination,
                         KernelLowering& lowering, const Patching& patches = {});

}  // namespace torshq::detail::gpu
