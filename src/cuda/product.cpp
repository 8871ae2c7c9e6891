#include "cuda/product.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "cuda/product_code.hpp"
#include "cuda/tile_code.hpp"

namespace torshq::detail::gpu {
namespace {

const char* activation_call(Epilogue::Activation activation) {
  switch (activation) {
    case Epilogue::Activation::clip: return "clip(v, p.clip_lo, p.clip_hi)";
    case Epilogue::Activation::gelu: return "exact::gelu(v)";
    case Epilogue::Activation::gelu_tanh: return "exact::gelu_tanh(v)";
    case Epilogue::Activation::silu: return "exact::silu(v)";
    case Epilogue::Activation::hardswish: return "exact::hardswish(v)";
    default: return "v";
  }
}

// Null where the activation itself is cheap.
const char* estimate_call(Epilogue::Activation activation) {
  switch (activation) {
    case Epilogue::Activation::gelu: return "rough_gelu(v)";
    case Epilogue::Activation::gelu_tanh: return "rough_gelu_tanh(v)";
    case Epilogue::Activation::silu: return "rough_silu(v)";
    default: return nullptr;
  }
}

// The tile's side that wastes least of `extent`, and the larger one when there is little in it.
int tile_side(std::int64_t extent, int largest) {
  int side = largest;
  while (side > 32 && 8 * round_up(extent, side / 2) < 7 * round_up(extent, side)) side /= 2;
  return side;
}

// How the tensor cores' instructions are spelt for each type of operand.
struct Spelling {
  int depth;
  const char *sum, *constraint, *a, *b, *warpgroup_options;
};

Spelling spelling_of(Tiling::Operands operands) {
  switch (operands) {
    case Tiling::Operands::codes: return {32, "s32", "r", "u8", "s8", ""};
    case Tiling::Operands::bf16: return {16, "f32", "f", "bf16", "bf16", ", 1, 1, 0"};
    case Tiling::Operands::f16: return {16, "f32", "f", "f16", "f16", ", 1, 1, 0"};
    default: return {8, "f32", "f", "tf32", "tf32", ", 1, 1"};
  }
}

std::string warp_instruction(const Spelling& types, const Target& target) {
  // At compute capability 7.5, the instruction for codes takes a quarter of the same fragments.
  if (!target.has_tensor_cores()) {
    return text(
        "inline void mma(int (&d)[4], const Chunk& a, u32 b0, u32 b1) {\n#pragma unroll\nfor (int i = 0; i < 4; ++i)\n",
        "asm(\"mma.sync.aligned.m8n8k16.row.col.s32.", types.a, '.', types.b,
        R"(.s32 {%0, %1}, {%2}, {%3}, {%0, %1};" : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1]))",
        R"( : "r"(a.at[i]), "r"(i < 2 ? b0 : b1)); })");
  }
  std::string sums;
  for (int place = 0; place < 4; ++place)
    sums += text(place > 0 ? ", \"+" : "\"+", types.constraint, "\"(d[", place, "])");
  return text("template <class T> inline void mma(T (&d)[4], const Chunk& a, u32 b0, u32 b1) {\n",
              "asm(\"mma.sync.aligned.m16n8k", types.depth, ".row.col.", types.sum, '.', types.a, '.', types.b, '.',
              types.sum, " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};\"\n: ", sums,
              R"( : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1)); })");
}

std::string warpgroup_instruction(const Spelling& types, int columns, bool from_registers) {
  const int count = columns / 2;
  const bool transposes_either = types.depth == 16 && !from_registers;  // which is one more option
  std::string places, sums;
  for (int place = 0; place < count; ++place) {
    places += text(place > 0 ? ", %" : "%", place);
    sums += text(place > 0 ? ", \"+" : "\"+", types.constraint, "\"(d[", place / 4, "][", place % 4, "])");
  }
  const std::string a = from_registers
                            ? text("{%", count + 1, ", %", count + 2, ", %", count + 3, ", %", count + 4, '}')
                            : text('%', count + 1);
  return text("template <class T, class A> __forceinline__ void wgmma(T (*d)[4], A a, u64 b) {\n",
              "asm volatile(\"{ .reg .pred add; setp.eq.b32 add, 0, 0; wgmma.mma_async.sync.aligned.m64n", columns, 'k',
              types.depth, '.', types.sum, '.', types.a, '.', types.b, " {", places, "}, ", a, ", %", count, ", add",
              types.warpgroup_options, transposes_either ? ", 0" : "", "; }\"\n: ", sums, R"( : "l"(b), )",
              from_registers ? R"("r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]))" : R"("l"(a))",
              R"( : "memory"); })");
}

}  // namespace

std::string warp_instruction(Tiling::Operands operands, const Target& target) {
  return warp_instruction(spelling_of(operands), target);
}

std::string half_instructions(DType type, const Target& target) {
  const char* const name = dtype_name(type);
  return text(warp_instruction(type == DType::f16 ? Tiling::Operands::f16 : Tiling::Operands::bf16, target),
              "\ninline u32 rounded_pair(f32 low, f32 high) {\nu32 pair;\nasm(\"cvt.rn.", name,
              R"(x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low)); return pair; })",
              "\ninline u32 fused_pairs(u32 a, u32 b, u32 c) {\nasm(\"fma.rn.", name,
              R"(x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c)); return a; })");
}

Factor matrix_factor(const View& view, std::int64_t run) {
  const Layout layers = batch_axes(view.layout);
  const int outer_axes = std::max(layers.rank() - 1, 0);
  Factor factor;
  factor.deep = view.stride(-1) == 1;
  factor.type = text("Matrix<", device_type(view.dtype), ", ", outer_axes, ">");
  if (view.dtype != DType::u8 && has_runs(view, -2, run)) factor.runs = Factor::Runs::along_rows;
  if (has_runs(view, -1, run)) factor.runs = Factor::Runs::along_depth;
  factor.put_words = [=](LaunchList& draft) {
    draft.put_address(view);
    for (const std::int64_t word : {view.extent(-2), view.extent(-1), view.stride(-2), view.stride(-1)})
      draft.put(word);
    draft.put_walk(layers, outer_axes);
  };
  return factor;
}

void add_matrix(LaunchList& draft, const char* name, const View& view) {
  const Factor matrix = matrix_factor(view, 1);
  draft.member(text(matrix.type, ' ', name));
  matrix.put_words(draft);
}

Factor patch_factor(const View& images, const Shape& grid, const Patching& patching, std::int64_t run) {
  const std::int64_t group_channels = images.extent(3) / patching.groups;
  const Window& window = patching.window;
  Factor factor;
  factor.type = text("Patches<", device_type(images.dtype), ", ", axis_type(window, 0), ", ", axis_type(window, 1),
                     ", ", images.extent(3), ", ", group_channels, ", ", std::max<std::int64_t>(patching.block, 1),
                     ", ", int{patching.backward}, ">");
  if (group_channels % run == 0 && is_aligned(images, run)) factor.runs = Factor::Runs::along_depth;
  factor.put_words = [=](LaunchList& draft) {
    draft.put_address(images);
    for (const std::int64_t word : {grid[0] * grid[1] * grid[2], images.extent(1), images.extent(2)}) draft.put(word);
    draft.put_divisor(grid[1]);
    draft.put_divisor(grid[2]);
  };
  return factor;
}

Factor transposed(Factor factor) {
  factor.type = text("Transposed<", factor.type, ">");
  if (factor.runs == Factor::Runs::along_depth) factor.runs = Factor::Runs::along_rows;
  return factor;
}

Destination::Destination(const Epilogue& stages, const KernelLowering& lowering) : epilogue(stages) {
  std::copy_n(lowering.inputs.begin(), Epilogue::kInputs, inputs);
  std::copy_n(lowering.outputs.begin(), std::min<std::size_t>(lowering.outputs.size(), Epilogue::kOutputs), outputs);
}

bool Destination::has_stages() const {
  return epilogue.activation != Epilogue::Activation::none ||
         std::any_of(std::begin(inputs), std::end(inputs), [](const View& view) { return view.present(); });
}

std::int64_t Destination::width(std::int64_t run) const {
  const auto in_fours = [](const View& view) { return is_aligned(view, 4); };
  return run % 4 == 0 && std::all_of(std::begin(outputs), std::end(outputs), in_fours) &&
                 std::all_of(inputs, inputs + Epilogue::kCodeScale, in_fours)
             ? 4
             : 1;
}

std::int64_t Destination::declare(LaunchList& draft, std::int64_t run) const {
  static constexpr const char* kInputNames[] = {"bias", "scale", "shift", "residual", "code_scale", "code_zero"};
  for (int place = 0; place < Epilogue::kInputs; ++place) draft.pointer(kInputNames[place], inputs[place]);
  draft.alias("Result", device_type(outputs[Epilogue::kValues].dtype));
  draft.pointer("values", outputs[Epilogue::kValues]);
  draft.pointer("codes", outputs[Epilogue::kCodes], "u8");
  draft.real("clip_lo", epilogue.clip_lo);
  draft.real("clip_hi", epilogue.clip_hi);
  draft.real("code_lo", epilogue.code_lo);
  draft.real("code_hi", epilogue.code_hi);
  draft.fixed("kWidth", width(run));
  const char* const estimate = outputs[Epilogue::kValues].present() ? nullptr : estimate_call(epilogue.activation);
  draft.fixed("kEstimates", estimate != nullptr);
  draft.code(text("inline f32 estimate(f32 v) { return ", estimate != nullptr ? estimate : "v", "; }\n"));
  draft.code(text("inline f32 activation(const Arguments& p, f32 v) { return ", activation_call(epilogue.activation),
                  "; }\n", kEpilogueCode));
  return width(run);
}

bool DeviceProduct::is_thin() const {
  return layers > 1 && (layers_are_channels ? columns <= 2 : rows <= 2 && columns <= 64);
}

void DeviceProduct::declare(LaunchList& draft) const {
  constexpr std::int64_t kLongest = (std::int64_t{1} << 31) - 1024;
  if (std::max({layers, rows, columns, depth}) > kLongest) {
    fail("cuda: a product of ", layers, " x [", rows, ", ", depth, "] and [", depth, ", ", columns,
         "] has an extent above ", kLongest);
  }
  draft.types(text(kFactorCode, b.type_code));
  for (const Factor* factor : {&a, &b}) {
    draft.fixed(factor == &a ? "kRunsOfA" : "kRunsOfB", static_cast<int>(factor->runs));
    draft.member(factor->type + (factor == &a ? " a" : " b"));
    factor->put_words(draft);
  }
  draft.divisor("layers", layers);
  draft.index("rows", rows);
  draft.divisor("columns", columns);
  draft.index("depth", depth);
  draft.index("count", count());
  draft.walk("row_place", row_places.value_or(Layout{{rows}, {layers_are_channels ? layers * columns : columns}}));
  draft.index("layer_pitch", layers_are_channels ? columns : rows * columns);
  draft.index("layer_channels", layers_are_channels ? columns : 0);
}

Tiling::Tiling(Operands types, const DeviceProduct& product, std::int64_t wanted, const Target& target)
    : operands(types) {
  if (operands == Operands::codes || (operands != Operands::f32 && target.has_tensor_cores()))
    core = target.has_warpgroups() ? Core::warpgroup : Core::warp;
  const int fewest_rows = core == Core::warpgroup ? 64 : 32;
  // Cards of compute capability 7.5 have 64 KB of shared memory.
  rows = std::max(tile_side(product.rows, target.has_tensor_cores() ? 128 : 64), fewest_rows);
  columns = tile_side(product.columns, 128);
  while (tiles(product) < wanted && (rows > fewest_rows || columns > 32)) {
    (columns > rows || rows == fewest_rows ? columns : rows) /= 2;
  }
  warp_rows = core == Core::warpgroup ? 16 : rows / 2;
  warp_columns = core == Core::warpgroup ? columns : std::min(columns / 2, 32);
}

std::int64_t Tiling::tiles(const DeviceProduct& product) const {
  return product.layers * divide_up(product.rows, rows) * divide_up(product.columns, columns);
}

std::size_t Tiling::shared_bytes(int stages) const {
  return static_cast<std::size_t>(std::max(stages * (rows + columns) * 128, rows * (columns + 8) * 4));
}

void Tiling::declare(LaunchList& draft, const DeviceProduct& product, const Target& target) const {
  draft.fixed("kSteps", operands == Operands::bf16 || operands == Operands::f16 ? 2 : 4);
  draft.fixed("kRows", rows);
  draft.fixed("kColumns", columns);
  draft.fixed("kWarpRows", warp_rows);
  draft.fixed("kWarpColumns", warp_columns);
  draft.fixed("kSwapped", swapped);
  draft.fixed("kWarpgroups", core == Core::warpgroup);
  draft.divisor("row_tiles", divide_up(product.rows, rows));
  draft.divisor("column_tiles", divide_up(product.columns, columns));
  draft.code(text(kSwizzleCode, kTileCode));
  Spelling types = spelling_of(operands);
  if (swapped) std::swap(types.a, types.b);
  switch (core) {
    case Core::plain: return draft.code(kPlainCoreCode);
    case Core::warp: return draft.code(warp_instruction(types, target) + kWarpCoreCode);
    case Core::warpgroup:
      return draft.code(warpgroup_instruction(types, swapped ? rows : columns, swapped) + kWarpgroupCoreCode);
  }
}

}  // namespace torshq::detail::gpu
