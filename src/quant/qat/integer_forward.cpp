#include "quant/qat/integer_forward.hpp"

#include "formats/number_format.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/views.hpp"
#include "plan/queue.hpp"
#include "tensor/conversion_ops.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

// The first three inputs are the float op's, whose derivative this has.
struct IntegerForwardOp final : OpOf<IntegerForwardOp> {
  enum Input : std::uint8_t { kRoundedX, kRoundedWeight, kBias, kX, kXScale, kXZero, kCodes, kScales, kZeros };

  LayerGeometry geometry;
  CodeRange x_codes;
  AxisMask x_axes = 0;  // that share a range, where no grid is given
  CodeMatrix matrix;

  const char* name() const override { return "integer_forward"; }
  Form form() const override { return Form::composite; }
  bool saves_input(std::size_t input, Span<bool> needs) const override { return input < kBias && needs[1 - input]; }

  void lower(Lowering& call) const override {
    const Shape result = geometry.result_shape(call.value(kX).shape(), call.inputs[kBias]);
    const Grid grid = call.has(kXScale) ? Grid{call.inputs[kXScale], call.inputs[kXZero]}
                                        : dynamic_grid(call.value(kX), x_axes, x_codes);
    QuantizeOp quantize;
    quantize.codes = x_codes;
    const Value x = value_of(apply_one(quantize, {call.inputs[kX], grid.scale, grid.zero}));
    const bool slides = geometry.slides();
    const std::int64_t rows = result.numel() / matrix.rows;

    KernelTask task(x.device(), IntegerLayer{matrix, slides, geometry.conv.window, {}});
    task.input(IntegerLayer::kX, dense(slides ? x.permuted({0, 2, 3, 1}) : reshaped(x, {rows, matrix.depth})));
    task.input(IntegerLayer::kXScale, dense(value_of(reshape(grid.scale, {-1}))));
    task.input(IntegerLayer::kXZero, dense(value_of(reshape(grid.zero, {-1}))));
    task.input(IntegerLayer::kPacked, packed(call));
    task.input(Epilogue::kBias, bias_or_nan(call));
    const Value y =
        task.output(Epilogue::kValues,
                    slides ? Shape{result[0], result[2], result[3], result[1]} : Shape{rows, matrix.rows}, DType::f32);
    task.submit();
    call.give(slides ? channels_first(y) : reshaped(y, result));
  }

  // Unlike PackedWeights, these stay within the step's one plan.
  Value packed(const Lowering& call) const {
    DeviceState& device = call.value(kCodes).device();
    KernelTask task(device, PackWeights{matrix});
    task.input(PackWeights::kCodes, dense(call.value(kCodes)));
    task.input(PackWeights::kScales, spread_f32(call.inputs[kScales], {matrix.rows, matrix.scales_per_row()}));
    if (call.has(kZeros))
      task.input(PackWeights::kZeros, reshaped(spread_f32(call.inputs[kZeros], {matrix.rows, 1}), {matrix.rows}));
    Value bytes = task.output(0, {static_cast<std::int64_t>(device.backend.packed_bytes(matrix))}, DType::u8);
    task.submit();
    return bytes;
  }

  // No code stands for NaN, and a run that has diverged must not show a finite loss.
  Value bias_or_nan(const Lowering& call) const {
    const Tensor zero_or_nan = sum(call.inputs[kRoundedX] * 0) + sum(call.inputs[kRoundedWeight] * 0);
    return spread_f32(bias_plus_offset(call.inputs[kBias], zero_or_nan), {matrix.rows});
  }

  void derive(Derivation& step) const override {
    if (geometry.slides()) return geometry.conv.derive(step);
    if (geometry.kind == LayerKind::linear) return LinearOp().derive(step);
    MatmulOp().derive(step);
    if (step.needs(kBias)) step.add(kBias, step.grad());
  }
};

Tensor detached_if_defined(const Tensor& tensor) { return tensor.defined() ? tensor.detach() : tensor; }

}  // namespace

bool gains_by_integer_forward(const LayerGeometry& geometry, const InputQuantization& input, const Scheme& weights,
                              const Tensor& x, const Tensor& weight) {
  using Mode = InputQuantization::Mode;
  constexpr int kLeastGroup = 32;
  if (!geometry.is_plain_matrix() && geometry.kind != LayerKind::convolution) return false;
  if (geometry.groups() > 1 && geometry.depth() == geometry.taps()) return false;  // depthwise: no dot products
  if (input.mode == Mode::none || input.mode == Mode::groups || input.codes.binary || input.codes.hi > 255)
    return false;
  if (weights.is_float() || is_searched(weights) || (weights.group_size() != 0 && weights.group_size() < kLeastGroup))
    return false;
  // A graph holds the float op, and an exact one has the same bits on a GPU.
  if (Tracer::active != nullptr || graph_thread().exact) return false;
  const auto is_usable = [](const Tensor& operand) {
    return operand.device().is_cpu() && operand.dtype() == DType::f32;
  };
  if (!is_usable(x) || !is_usable(weight)) return false;

  // What each costs, as the number of multiply-adds that it takes to win that back.
  constexpr double kPerWeight = 64, kPerInput = 16, kPerOutput = 56, kPerCall = 4e6;
  const auto outputs = static_cast<double>(geometry.result_shape(peek_shape(x), {}).numel());
  const double cost = kPerWeight * static_cast<double>(weight.numel()) + kPerInput * static_cast<double>(x.numel()) +
                      kPerOutput * outputs + kPerCall;
  return outputs * static_cast<double>(geometry.depth()) > cost;
}

Tensor integer_forward(const LayerGeometry& geometry, const Tensor& rounded_x, const Tensor& rounded_weight,
                       const Tensor& bias, const Tensor& x, const InputQuantization& input, const WeightCodes& codes) {
  IntegerForwardOp op;
  op.geometry = geometry;
  op.x_codes = input.codes;
  op.x_axes = input.mode == InputQuantization::Mode::whole ? first_axes(x.rank()) : geometry.dynamic_axes(x.rank());
  op.matrix = code_matrix_of(geometry, codes);
  return apply_one(op, {rounded_x, rounded_weight, bias.defined() ? in_dtype(bias, DType::f32) : bias, x.detach(),
                        detached_if_defined(input.grid.scale), input.grid.zero, codes.codes, codes.scales.detach(),
                        detached_if_defined(codes.zeros)});
}

}  // namespace torshq::detail
