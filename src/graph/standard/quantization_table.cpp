// Between floats and codes.
#include "graph/node_call.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

// A scale or a zero point as f32, in a shape that broadcasts over the first input.
Tensor spread_over_input(const NodeCall& call, std::size_t position) {
  if (!call.has(position)) return zeros({}, call.device);
  const Tensor values = in_dtype(call.input(position), DType::f32);
  const Shape shape = call.shape(0);
  if (values.numel() == 1) return values.rank() == 0 ? values : reshape(values, {});
  const int axis = call.axis(1);
  const std::int64_t block = window_size("block_size", call.integer("block_size"));
  Shape expected = block == 0 ? Shape{shape[axis]} : shape;
  if (block != 0) expected[axis] = (shape[axis] + block - 1) / block;
  if (values.shape() != expected) fail("input ", position, " has shape ", values.shape(), ", not ", expected);
  if (block == 0) return reshape(values, shape_along(axis, shape.rank()));
  const Shape blocks =
      joined(joined(sub_shape(expected, 0, axis + 1), {block}), sub_shape(shape, axis + 1, shape.rank()));
  return slice(flatten(expand(unsqueeze(values, axis + 1), blocks), axis, axis + 1), axis, 0, shape[axis]);
}

void run_quantize_linear(NodeCall& call) {
  const auto named = static_cast<Element>(call.integer("output_dtype"));
  const DType dtype = call.has(2) ? call.dtype(2) : holding_dtype(named).value_or(DType::u8);
  if (dtype != DType::i8 && dtype != DType::u8) fail("codes of ", dtype, " are not supported");
  const bool four_bits = call.has(2) ? call.operand(2).four_bits : element_bits(named) == 4;
  const float count = four_bits ? 16 : 256;
  QuantizeOp op;
  op.codes.lo = dtype == DType::i8 ? -count / 2 : 0;
  op.codes.hi = op.codes.lo + count - 1;
  const Tensor x = in_dtype(call.input(0), DType::f32);
  call.give(GraphValue{apply_one(op, {x, spread_over_input(call, 1), spread_over_input(call, 2)}), nullptr, four_bits});
}

void run_dequantize_linear(NodeCall& call) {
  const Tensor values =
      apply_one(DequantizeOp(), {call.input(0), spread_over_input(call, 1), spread_over_input(call, 2)});
  call.give(in_dtype(values, dtype_of(static_cast<Element>(call.integer("output_dtype"))).value_or(call.dtype(1))));
}

void run_dynamic_quantize_linear(NodeCall& call) {
  const Tensor x = call.input(0);
  const QuantizeOp op;
  const Grid grid = track_range(x, {}, {}, first_axes(x.rank()), op.codes, 0).grid;
  call.give(apply_one(op, {x, grid.scale, grid.zero}));
  call.give(grid.scale, 1);
  call.give(grid.zero.to(DType::u8), 2);
}

// As a layer rounds its input to affine bytes.
void run_rounded(NodeCall& call) { call.give(through_bytes(call.input(0), {call.input(1), call.input(2)})); }

constexpr StandardOp kQuantizationStandardOps[] = {
    {"QuantizeLinear", run_quantize_linear, 2, 3, "axis block_size saturate output_dtype=0|2|3|21|22 precision=0|1"},
    {"DequantizeLinear", run_dequantize_linear, 2, 3, "axis block_size output_dtype=0|1|10|16"},
    {"DynamicQuantizeLinear", run_dynamic_quantize_linear, 1, 1, "", 3},
    {":rounded", run_rounded, 3, 3},
};

}  // namespace

Span<StandardOp> quantization_standard_ops() { return {kQuantizationStandardOps, std::size(kQuantizationStandardOps)}; }

}  // namespace torshq::detail
