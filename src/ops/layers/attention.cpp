#include "ops/layers/attention.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/building_blocks.hpp"
#include "ops/layers/attention_ops.hpp"
#include "ops/layers/products.hpp"
#include "ops/layers/rounded_attention.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/views.hpp"
#include "plan/frozen_draft.hpp"
#include "plan/queue.hpp"
#include "tensor/hooks.hpp"

namespace torshq::detail {
namespace {

Shape attention_batch(const Shape& operand) { return sub_shape(operand, 0, operand.rank() - 2); }

Value causal_mask(DeviceState& device, std::int64_t queries, std::int64_t keys) {
  const Value rows = along_axis(counting(device, queries), 0, 2);
  const Value columns = counting(device, keys);
  MapBuilder map(device, {queries, keys});
  return sole_result(map, map.load(columns) - map.load(rows) <= keys - queries, DType::boolean);
}

Value under_mask(const Value& scores, const Value& mask) {
  MapBuilder map({&scores});
  const Expr score = map.load(scores);
  const Expr entry = map.load(mask);
  if (mask.dtype != DType::boolean) return sole_result(map, score + entry);
  return sole_result(map, choose(entry, score, map.constant(-std::numeric_limits<float>::infinity())));
}

Tensor in_f32(const Tensor& x) { return TensorAccess::make(converted(value_of(x), DType::f32)); }

AttentionWeightsOp weights_op(const char* name, const AttentionOptions& options) {
  if (!(options.dropout >= 0 && options.dropout <= 1))
    fail(name, ": dropout must be within [0, 1], but is ", options.dropout);
  AttentionWeightsOp op;
  op.called_as = name;
  op.causal = options.causal;
  if (options.scale) op.scale = *options.scale;
  return op;
}

Tensor weigh_keys(const char* name, const Tensor& query, const Tensor& key, const AttentionOptions& options) {
  const Tensor weights = apply_one(weights_op(name, options), {query, key, options.mask});
  return options.dropout > 0 ? dropout(weights, options.dropout, true) : weights;
}

// How many query heads share each head of the keys. It is 1 where the heads broadcast, or do not fit.
std::int64_t heads_to_a_key(const char* name, const Tensor& query, const Tensor& key) {
  const Shape &asking = peek_shape(query, name), &given = peek_shape(key, name);
  const bool shares = asking.rank() > 3 && given.rank() > 2 && given[-3] > 1 && asking[-3] % given[-3] == 0;
  return shares ? std::max<std::int64_t>(asking[-3] / given[-3], 1) : 1;
}

// [..., heads, rows, columns] to [..., key heads, the heads that share one, rows, columns].
Tensor by_key_head(const Tensor& x, std::int64_t key_heads) {
  if (!x.defined() || x.rank() < 3) return x;
  return x.size(-3) % key_heads == 0 ? unflatten(x, -3, {key_heads, x.size(-3) / key_heads}) : unsqueeze(x, -3);
}

AttentionOptions by_key_head(AttentionOptions options, std::int64_t key_heads) {
  options.mask = by_key_head(options.mask, key_heads);
  return options;
}

// A cache may be kept in half precision.
Tensor as_wide_as(const Tensor& query, const Tensor& x) {
  const bool widens = query.defined() && x.defined() && query.dtype() == DType::f32 && is_floating(x.dtype());
  return widens && x.dtype() != DType::f32 ? x.to(DType::f32) : x;
}

// Inputs: query, key, optional mask, value. It never forms the weights, so it serves only where nothing wants them.
struct FusedAttentionOp final : OpOf<FusedAttentionOp> {
  Attention kernel;

  // Tapes want the weights, and a value that is a weight makes their product a layer.
  static bool serves(const Value& key, const Tensor& value) {
    return key.device().backend.fused_attention() && is_floating(key.dtype) && key.numel() > 0 &&
           op_hooks().recorders.empty() && value.defined() && !is_weight_operand(value) &&
           (key.dtype == DType::f32 || !traces_for_c());
  }

  const char* name() const override { return "scaled_dot_product_attention"; }
  bool differentiable() const override { return false; }

  void lower(Lowering& call) const override {
    const Shape scores = check_attention_operands(call);
    const Shape shape = check_attention_values(call.op, scores, call.value(1), call.value(3));
    call.give(converted(fused_attention(kernel, call, scores, shape), call.value(1).dtype));
  }
};

}  // namespace

Shape check_attention_operands(const Lowering& call) {
  const Shape& query = call.value(0).shape();
  const Shape& key = call.value(1).shape();
  require_floating(call.op, "the query", call.value(0));
  require_same_dtype(call.op, call.value(0), call.value(1));
  if (query.rank() < 2 || key.rank() < 2 || query[-1] != key[-1]) {
    fail(call.op, ": the query ", query, " and the key ", key, " must be [..., queries, width] and [..., keys, width]");
  }
  const Shape scores =
      joined(broadcast_shapes(call.op, attention_batch(query), attention_batch(key)), {query[-2], key[-2]});
  if (!call.has(2)) return scores;
  const Value& mask = call.value(2);
  if (mask.dtype != DType::boolean && !is_floating(mask.dtype))
    fail(call.op, ": the mask must be boolean or floating, but is ", mask.dtype);
  if (broadcast_shapes(call.op, scores, mask.shape()) != scores) {
    fail(call.op, ": the mask ", mask.shape(), " does not broadcast to the scores ", scores);
  }
  return scores;
}

Shape check_attention_values(const char* op, const Shape& scores, const Value& key, const Value& value) {
  require_same_dtype(op, key, value);
  if (value.rank() < 2 || value.shape()[-2] != scores[-1]) {
    fail(op, ": the value ", value.shape(), " must have a row for each row of the key ", key.shape());
  }
  return joined(broadcast_shapes(op, attention_batch(scores), attention_batch(value.shape())),
                {scores[-2], value.shape()[-1]});
}

Tensor weigh_values(const char* name, const Tensor& weights, const Tensor& key, const Tensor& value) {
  check_attention_values(name, peek_shape(weights), value_of(key), value_of(value, name));
  return matmul(weights, value);
}

bool is_weight_operand(const Tensor& value) {
  return value.defined() && (parameter_behind(value).defined() || is_placeholder(value));
}

Value masked_scores(const Value& scores, const Value& mask, bool causal) {
  const Shape& shape = scores.shape();
  // A single query is the last one, and sees every key.
  const Value order = causal && shape[-2] > 1 ? causal_mask(scores.device(), shape[-2], shape[-1]) : Value{};
  const Value masked = mask.present() ? under_mask(scores, mask) : scores;
  return order.present() ? under_mask(masked, order) : masked;
}

Value fused_attention(const Kernel& kernel, const Lowering& call, const Shape& scores, const Shape& result) {
  KernelTask task(call.value(0).device(), kernel);
  const auto set = [&](Attention::Input position, const Value& operand, const Shape& matrices) {
    // A value in half precision makes an Attention round its weights to that type, as the steps that it stands for do.
    const bool stays =
        position == Attention::kValue ? std::holds_alternative<Attention>(kernel) : operand.dtype == DType::boolean;
    const Value given = stays ? operand : converted(operand, DType::f32);
    task.input(position,
               given.viewed(given.layout.broadcast_to(joined(attention_batch(result), {matrices[-2], matrices[-1]}))));
  };
  set(Attention::kQuery, call.value(0), call.value(0).shape());
  set(Attention::kKey, call.value(1), call.value(1).shape());
  if (call.has(3)) set(Attention::kValue, call.value(3), call.value(3).shape());
  if (call.has(2)) set(Attention::kMask, call.value(2), scores);
  Value output = task.output(0, result, DType::f32);
  task.submit();
  return output;
}

float AttentionWeightsOp::scale_for(const Shape& query) const {
  const auto width = static_cast<double>(query.empty() ? 1 : std::max<std::int64_t>(query[-1], 1));
  return static_cast<float>(scale ? scale->real() : 1 / std::sqrt(width));
}

void AttentionOp::lower(Lowering& call) const {
  if (FusedAttentionOp::serves(call.value(1), call.inputs[3])) {
    FusedAttentionOp fused;
    fused.kernel = {weights.scale_for(call.value(0).shape()), weights.causal, graph_thread().exact};
    call.results = apply_op(fused, call.inputs);
  } else if (const DType type = RoundedAttentionOp::type_for(call.value(0), call.value(1), call.inputs[3]);
             type != DType::f32) {
    RoundedAttentionOp rounded;
    rounded.kernel = {type, weights.scale_for(call.value(0).shape()), weights.causal};
    rounded.batch =
        attention_batch(check_attention_values(call.op, check_attention_operands(call), call.value(1), call.value(3)));
    call.results = apply_op(rounded, call.inputs);
  } else {
    call.results = {weigh_values(call.op, apply_one(weights, {call.inputs.data(), 3}), call.inputs[1], call.inputs[3])};
  }
}

void AttentionWeightsOp::lower(Lowering& call) const {
  check_attention_operands(call);
  const Value products = value_of(
      matmul(in_f32(call.inputs[0]) * scale_for(call.value(0).shape()), transpose(in_f32(call.inputs[1]), -2, -1)));
  const Value scores = masked_scores(products, optional_value(call.inputs[2]), causal);
  call.give(converted(softmax_values(scores, scores.rank() - 1, false), call.value(0).dtype));
}

void AttentionWeightsOp::derive(Derivation& step) const {
  const Value& weights = value_of(step.result(0));
  const Tensor by_scores =
      TensorAccess::make(softmax_gradient(weights, value_of(step.grad()), weights.rank() - 1, false));
  if (step.needs(2)) step.add(2, by_scores);
  if (step.needs(0)) step.add(0, matmul(by_scores, in_f32(step.input(1))) * scale_for(step.shape(0)));
  if (step.needs(1))
    step.add(1, matmul(transpose(by_scores, -2, -1), in_f32(step.input(0))) * scale_for(step.shape(0)));
}

}  // namespace torshq::detail

namespace torshq {

Tensor attention_weights(const Tensor& query, const Tensor& key, const AttentionOptions& options) {
  const char* const name = "attention_weights";
  if (detail::heads_to_a_key(name, query, key) == 1)
    return detail::weigh_keys(name, query, detail::as_wide_as(query, key), options);
  const auto grouped = [heads = key.size(-3)](const auto& part) { return detail::by_key_head(part, heads); };
  return flatten(attention_weights(grouped(query), grouped(key), grouped(options)), -4, -3);
}

Tensor scaled_dot_product_attention(const Tensor& query, const Tensor& key, const Tensor& value,
                                    const AttentionOptions& options) {
  const char* const name = "scaled_dot_product_attention";
  if (const Tensor keys = detail::as_wide_as(query, key), values = detail::as_wide_as(query, value);
      !keys.is_same(key) || !values.is_same(value)) {
    return scaled_dot_product_attention(query, keys, values, options);
  }
  if (detail::heads_to_a_key(name, query, key) > 1) {
    const auto grouped = [heads = key.size(-3)](const auto& part) { return detail::by_key_head(part, heads); };
    return flatten(scaled_dot_product_attention(grouped(query), grouped(key), grouped(value), grouped(options)), -4,
                   -3);
  }
  if (options.dropout != 0)
    return detail::weigh_values(name, detail::weigh_keys(name, query, key, options), key, value);
  detail::AttentionOp op;
  op.weights = detail::weights_op(name, options);
  return apply_one(op, {query, key, options.mask, value});
}

}  // namespace torshq
