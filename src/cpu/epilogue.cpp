#include "cpu/epilogue.hpp"

#include "cpu/map/loops.hpp"
#include "cpu/smooth_fit.hpp"
#include "kernels/operand_rules.hpp"

#define TORSHQ_KERNEL_TEXT "cpu/smooth_codes.inc"
#include "cpu/isa/each.inc"
#define TORSHQ_KERNEL_TEXT "cpu/epilogue.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {
namespace {

ByteQuantizer quantizer_of(const Epilogue& epilogue, const KernelCall& call) {
  if (!call.outputs[Epilogue::kCodes].present()) return {0, 0, 0, 0};
  const bool clips = epilogue.activation == Epilogue::Activation::clip;
  return {*call.inputs[Epilogue::kCodeScale].as<float>(),
          *call.inputs[Epilogue::kCodeZero].as<float>(),
          epilogue.code_lo,
          epilogue.code_hi,
          clips ? epilogue.clip_lo : -kInfiniteFloat,
          clips ? epilogue.clip_hi : kInfiniteFloat};
}

// A smooth activation needs all the registers, so it has a pass of its own over a piece in the first-level cache.
void finish_smoothly(const BoundEpilogue& stages, const ProductTile& tile) {
  constexpr std::int64_t kColumns = 64, kFloats = 48 * kColumns;
  alignas(64) float staged[kFloats];
  BoundEpilogue before = stages, after = stages;
  before.activation = after.activation = Epilogue::Activation::none;
  before.values = staged;
  before.codes = nullptr;
  after.bias = after.scale = after.shift = after.residual = nullptr;
  after.residual_codes = nullptr;
  const MapLoop activate = instruction_loop(activation_of(stages), DType::f32);
  for (std::int64_t column = 0; column < tile.columns; column += kColumns) {
    const std::int64_t columns = std::min(kColumns, tile.columns - column), most_rows = kFloats / columns;
    for (std::int64_t row = 0; row < tile.rows; row += most_rows) {
      ProductTile piece = tile;
      piece.products += row * tile.stride + column;
      if (tile.sums != nullptr) piece.sums += row * tile.stride + column;
      if (tile.column_scales != nullptr) piece.column_scales += column, piece.row_scales += row * tile.row_step;
      piece.rows = std::min(most_rows, tile.rows - row);
      piece.columns = piece.staging = columns;
      piece.channel += column;
      piece.position += row * tile.output_stride + column;
      TORSHQ_DISPATCH(finish_tile)(before, piece);
      activate(staged, staged, nullptr, nullptr, static_cast<int>(piece.rows * columns), {});
      TORSHQ_DISPATCH(finish_tile)
      (after, {staged, columns, piece.rows, columns, 0, piece.position, tile.output_stride});
    }
  }
}

}  // namespace

BoundEpilogue::BoundEpilogue(const Epilogue& epilogue, const KernelCall& call)
    : Epilogue(epilogue),
      bias(call.inputs[kBias].as<float>()),
      scale(call.inputs[kScale].as<float>()),
      shift(call.inputs[kShift].as<float>()),
      residual(call.inputs[kResidual].as<float>()),
      values(call.outputs[kValues].as<float>()),
      codes(call.outputs[kCodes].as<std::uint8_t>()),
      quantizer(quantizer_of(epilogue, call)) {
  if (residual == nullptr || call.inputs[kResidual].dtype != DType::u8) return;
  residual = nullptr;
  residual_codes = call.inputs[kResidual].as<std::uint8_t>();
  residual_scale = *call.inputs[IntegerLayer::kResidualScale].as<float>();
  residual_zero = *call.inputs[IntegerLayer::kResidualZero].as<float>();
}

bool apply_smooth_fit(Epilogue::Activation activation, float* values, std::int64_t count) {
  return TORSHQ_DISPATCH(apply_stand_in)(activation, values, count);
}

void finish_products(const BoundEpilogue& stages, const ProductTile& tile) {
  if (!TORSHQ_DISPATCH(finish_tile)(stages, tile)) finish_smoothly(stages, tile);
}

}  // namespace torshq::detail
