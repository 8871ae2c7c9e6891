#include "formats/integer_attention.hpp"

#include <algorithm>
#include <limits>

#include "base/bytes.hpp"
#include "formats/quantize_ops.hpp"
#include "ops/building_blocks.hpp"
#include "ops/layers/products.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/views.hpp"
#include "plan/frozen_draft.hpp"
#include "plan/modes.hpp"

namespace torshq::detail {
namespace {

AxisMask token_axis_of(const Value& x) { return axis_range(x.rank() - 1, x.rank()); }

CodeRange token_codes(int bits) {
  const auto qmax = static_cast<float>((1 << (bits - 1)) - 1);
  return {-qmax, qmax, false};
}

Value swapped_axes(const Value& x) { return value_of(transpose(as_tensor(x), -2, -1)); }

Value largest_in_rows(MapBuilder& map, Expr terms) {
  Value largest = map.fold(terms, Fold::max);
  map.submit();
  return largest;
}

// As f32, less the zero point.
Value centred_codes(const Value& x, const Grid& grid, const CodeRange& codes) {
  MapBuilder map(x.device(), x.shape());
  const GridExpr own = load_grid(map, grid);
  const Expr code = map.emit(Opcode::quantize, DType::f32, {map.load(x), own.scale, own.zero}, codes.lo, codes.hi);
  return sole_result(map, code - own.zero);
}

// Of codes, rounded once. A float product of so few terms is exact in any order, and at any MatmulPrecision.
Value product_of_codes(const Value& a, const Value& b) {
  constexpr std::int64_t kExactTerms = 512;
  const std::int64_t depth = a.shape()[-1];
  const Tensor rows = as_tensor(a), columns = as_tensor(b);
  if (depth <= kExactTerms) return value_of(matmul(rows, columns) + 0);
  Tensor total;
  for (std::int64_t first = 0; first < depth; first += kExactTerms) {
    const std::int64_t count = std::min(kExactTerms, depth - first);
    const Tensor part = matmul(narrow(rows, -1, first, count), narrow(columns, -2, first, count)).to(DType::i64);
    total = total.defined() ? total + part : part;
  }
  return converted(value_of(total), DType::f32);
}

Value integer_scores(const Value& query, const Value& key, int bits) {
  const Grid of_query = dynamic_grid(query, token_axis_of(query), {});
  const Grid of_key = dynamic_grid(key, token_axis_of(key), token_codes(bits));
  const Value sums =
      product_of_codes(centred_codes(query, of_query, {}), swapped_axes(centred_codes(key, of_key, token_codes(bits))));
  MapBuilder map({&sums});
  const Expr scales = map.load(value_of(of_query.scale)) * map.load(swapped_axes(value_of(of_key.scale)));
  return sole_result(map, map.load(sums) * scales);
}

Grid value_grid(const Value& value, const CodeRange& codes) {
  const Bounds bounds = bounds_along(value, token_axis_of(value));
  MapBuilder map(value.device(), bounds.lo.shape());
  const Expr size = binary(Opcode::max, 0 - map.load(bounds.lo), map.load(bounds.hi));
  Grid grid{as_tensor(map.store(clip(size / codes.hi, kSmallestScale, kLargestScale))),
            as_tensor(map.store(map.constant(0)))};
  map.submit();
  return grid;
}

Value integer_weighing(const Value& scores, const Value& value, int bits) {
  const Grid grid = value_grid(value, token_codes(bits));
  const Value scales = swapped_axes(value_of(grid.scale));
  const Value logarithms = value_of(log(as_tensor(scales)));
  const Value peaks = value_of(amax(as_tensor(scores), -1, true));
  const Value tops = value_of(amax(as_tensor(scores) + as_tensor(logarithms), -1, true));
  // The peak's weight is 1 before it is divided by the total.
  const Value weights = softmax_values(scores, scores.rank() - 1, false);
  MapBuilder totals({&weights}, token_axis_of(weights));
  const Value inverse_totals = largest_in_rows(totals, totals.load(weights));

  MapBuilder rows(scores.device(), tops.shape());
  const Expr largest = rows.load(peaks);
  const Expr peak = choose(largest == -std::numeric_limits<float>::infinity(), rows.constant(0), largest);
  const Expr step = clip(unary(Opcode::exp, rows.load(tops) - peak) / 255, kSmallestScale, kLargestScale);
  const Value offsets = rows.store(peak), inverse_steps = rows.store(1 / step);
  const Value factors = rows.store(step * rows.load(inverse_totals));
  rows.submit();

  MapBuilder map({&scores, &scales});
  const Expr weight = unary(Opcode::exp, map.load(scores) - map.load(offsets));
  const Expr steps = weight * map.load(scales) * map.load(inverse_steps);
  const Value codes =
      sole_result(map, map.emit(Opcode::quantize, DType::f32, {steps, map.constant(1), map.constant(0)}, 0, 255));
  return value_of(as_tensor(product_of_codes(codes, centred_codes(value, grid, token_codes(bits)))) *
                  as_tensor(factors));
}

// The inputs are an IntegerAttentionOp's. The gradient passes straight through each rounding.
struct AttentionInBytesOp final : OpOf<AttentionInBytesOp> {
  IntegerAttentionOp whole;

  const char* name() const override { return whole.weights.name(); }
  Form form() const override { return Form::composite; }
  bool saves_input(std::size_t /*input*/, Span<bool> /*needs*/) const override { return true; }

  void lower(Lowering& call) const override {
    const Shape scores = check_attention_operands(call);
    const Shape shape = call.has(3) ? check_attention_values(call.op, scores, call.value(1), call.value(3)) : scores;
    const IntegerAttention kernel{whole.weights.scale_for(call.value(0).shape()), whole.weights.causal, whole.bits.keys,
                                  call.has(3) ? whole.bits.values : 0};
    const Value& key = call.value(1);
    const bool is_fused = !traces_for_c() && key.numel() > 0 &&
                          std::max(scores[-1], key.shape()[-1]) <= IntegerAttention::kMostTerms &&
                          key.device().backend.integer_attention(kernel, key.shape()[-1], call.has(3) ? shape[-1] : 0);
    call.give(converted(is_fused ? fused_attention(kernel, call, scores, shape) : in_steps(kernel, call), key.dtype));
  }

  static Value in_steps(const IntegerAttention& kernel, const Lowering& call) {
    const ExactScope exact;
    const auto in_f32 = [&](std::size_t input) { return converted(call.value(input), DType::f32); };
    const Tensor query = as_tensor(in_f32(0)) * kernel.scale;
    const Value products = kernel.key_bits != 0 ? integer_scores(value_of(query), in_f32(1), kernel.key_bits)
                                                : value_of(matmul(query, as_tensor(swapped_axes(in_f32(1)))));
    const Value scores = masked_scores(products, optional_value(call.inputs[2]), kernel.causal);
    if (kernel.value_bits != 0 && scores.numel() > 0) return integer_weighing(scores, in_f32(3), kernel.value_bits);
    const Value weights = softmax_values(scores, scores.rank() - 1, false);
    return call.has(3) ? value_of(matmul(as_tensor(weights), as_tensor(in_f32(3)))) : weights;
  }

  void derive(Derivation& step) const override {
    const auto rounded = [](const Tensor& x, bool quantized, const CodeRange& codes) {
      DynamicFakeQuantizeOp rounding;
      rounding.codes = codes;
      rounding.axes = token_axis_of(value_of(x));
      return quantized ? apply_one(rounding, {x}) : x;
    };
    const auto token = [&](std::size_t input, int bits) {
      return rounded(step.input(input).to(DType::f32), bits != 0, token_codes(std::max(bits, 2)));
    };
    const float scale = whole.weights.scale_for(step.shape(0));
    const Tensor query = rounded(step.input(0).to(DType::f32) * scale, whole.bits.keys != 0, {});
    const Tensor key = token(1, whole.bits.keys);
    AttentionWeightsOp unscaled = whole.weights;
    unscaled.scale = 1;
    const Tensor weights = apply_one(unscaled, {query, key, step.input(2)});
    Tensor by_weights = step.grad().to(DType::f32);
    if (step.input(3).defined()) {
      if (step.needs(3)) step.add(3, matmul(transpose(weights, -2, -1), by_weights));
      by_weights = matmul(by_weights, transpose(token(3, whole.bits.values), -2, -1));
    }
    const Tensor by_scores = weights * (by_weights - sum(by_weights * weights, -1, true));
    if (step.needs(2)) step.add(2, by_scores);
    if (step.needs(0)) step.add(0, matmul(by_scores, key) * scale);
    if (step.needs(1)) step.add(1, matmul(transpose(by_scores, -2, -1), query));
  }
};

}  // namespace

void IntegerAttentionOp::fields(Fields& show) {
  weights.fields(show("key_bits", bits.keys)("value_bits", bits.values));
  for (const std::int32_t width : {bits.keys, bits.values}) {
    if (width != 0 && (width < 2 || width > 8)) fail_on_input("attention cannot have codes of ", width, " bits");
  }
}

void IntegerAttentionOp::lower(Lowering& call) const {
  AttentionInBytesOp op;
  op.whole = *this;
  if (!is_weight_operand(call.inputs[3])) {
    call.results = apply_op(op, call.inputs);
    return;
  }
  const Tensor alone = apply_one(op, {call.inputs[0], call.inputs[1], call.inputs[2], Tensor()});
  call.results = {weigh_values(weights.name(), alone, call.inputs[1], call.inputs[3])};
}

const AttentionWeightsOp* float_attention_in(const Op& op) {
  const auto* whole = op.as<AttentionOp>();
  return whole != nullptr ? &whole->weights : op.as<AttentionWeightsOp>();
}

IntegerAttentionOp on_integers(const AttentionWeightsOp& weights, AttentionBits bits) {
  IntegerAttentionOp op;
  op.weights = weights;
  op.bits = bits;
  return op;
}

}  // namespace torshq::detail
