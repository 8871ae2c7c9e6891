// Attention, and rotary position embeddings.
#include <algorithm>
#include <cmath>

#include "graph/attention_nodes.hpp"
#include "graph/node_call.hpp"
#include "graph/spelled_attention.hpp"
#include "ops/layers/attention.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/layers/products.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

Tensor attention_of_node(const Node& node, const Tensor& query, const Tensor& key, const Tensor& value,
                         const AttentionOptions& options) {
  const AttentionBits bits = attention_bits_of(node);
  if (!bits.any()) return scaled_dot_product_attention(query, key, value, options);
  AttentionWeightsOp weights;
  if (options.scale) weights.scale = *options.scale;
  return apply_one(on_integers(weights, bits), {query, key, options.mask, value});
}

ProductOrders spelled_orders(const NodeCall& call, const char* attribute, bool gives_scores) {
  if (call.node.find(attribute) == nullptr) return {};
  const std::string equation = call.string(attribute, "");
  const std::optional<ProductOrders> orders = product_orders_of(equation, gives_scores);
  if (!orders) fail("the equation ", equation, " is no product of matrices");
  return *orders;
}

Tensor with_last_axes_in(const Integers& order, const Tensor& x) {
  if (order.empty()) return x;
  const int leading = x.rank() - static_cast<int>(order.size());
  if (leading < 0) fail("an operand of shape ", x.shape(), " has too few axes for its equation");
  std::vector<int> axes;
  for (int axis = 0; axis < leading; ++axis) axes.push_back(axis);
  for (const std::int64_t axis : order) axes.push_back(leading + static_cast<int>(axis));
  return permute(x, axes);
}

// A masking step with its operands. A reshape has none, and a fill has both.
struct Masking {
  MaskingStep step;
  Tensor operand, fill;
};

std::vector<Masking> maskings_of(const NodeCall& call) {
  std::vector<Masking> maskings;
  for (const MaskingStep& step : masking_steps_of(call.node)) {
    maskings.push_back({step, step.reshapes() ? Tensor() : call.input(step.input),
                        step.fills() ? call.input(step.input + 1) : Tensor()});
  }
  return maskings;
}

Shape reshaped_scores(const NodeCall& call, const MaskingStep& step, const Shape& scores) {
  return shape_after_reshape(scores, call.integers(step.input), step.kind == MaskingStep::kReshapeAllowingZero);
}

// Undefined scores stand for zeros, and so give the one additive mask that does the same.
Tensor after_masking(const NodeCall& call, const std::vector<Masking>& maskings, Tensor scores) {
  for (const auto& [step, operand, fill] : maskings) {
    if (step.reshapes()) {
      if (scores.defined()) scores = reshape(scores, reshaped_scores(call, step, scores.shape()));
    } else if (step.fills()) {
      const Tensor kept = scores.defined() ? scores : zeros_like(fill);
      scores = step.kind == MaskingStep::kFillWhere ? where(operand, fill, kept) : where(operand, kept, fill);
    } else {
      scores = scores.defined() ? scores + operand : operand;
    }
  }
  return scores;
}

// A row that is filled whole does not depend on its scores, which an additive mask would let through.
Tensor without_filled_rows(const std::vector<Masking>& maskings, const Tensor& query) {
  Tensor seen;
  for (const auto& [step, condition, fill] : maskings) {
    if (!step.fills()) continue;
    const Tensor kept = step.kind == MaskingStep::kFillWhere ? logical_not(condition) : condition;
    seen = seen.defined() ? logical_and(seen, kept) : kept;
  }
  if (!seen.defined()) return query;
  return where(seen.rank() == 0 ? seen : sum(seen.to(DType::f32), {-1}, true) > 0, query, 0.0);
}

// The operands of one attention, which reshapes nothing.
struct PlainAttention {
  Tensor query, keys, value;
  std::vector<Masking> maskings;
  Shape scores, last_scores;  // its own, and those that the file's softmax sees
};

// Reshapes that only split or join batch axes, as around the masks of shifted windows, are met by giving all the
// operands the finest batch among them. Biases between other reshapes become one, as large as the scores.
std::optional<PlainAttention> without_reshapes(const NodeCall& call, PlainAttention given) {
  std::vector<Shape> shapes = {given.scores};  // before each step, and after the last
  bool reshapes = false, fills = false;
  for (const auto& [step, operand, fill] : given.maskings) {
    const Shape before = shapes.back();
    reshapes = reshapes || step.reshapes();
    fills = fills || step.fills();
    shapes.push_back(step.reshapes() ? reshaped_scores(call, step, before)
                                     : broadcast_shapes("add", before, operand.shape()));
  }
  if (!reshapes) return given;
  const Shape finest = *std::max_element(shapes.begin(), shapes.end(),
                                         [](const Shape& a, const Shape& b) { return a.rank() < b.rank(); });
  bool fits = true;
  const auto split = [&](const Tensor& x, const Shape& scores) {
    const std::optional<Shape> shape = with_batch_split(x.shape(), scores, finest);
    fits = fits && shape;
    return shape ? reshape(x, *shape) : x;
  };
  PlainAttention plain{split(given.query, shapes[0]),
                       split(given.keys, shapes[0]),
                       split(given.value, shapes.back()),
                       {},
                       finest,
                       shapes.back()};
  for (std::size_t at = 0; at < given.maskings.size(); ++at) {
    const auto& [step, operand, fill] = given.maskings[at];
    if (!step.reshapes()) plain.maskings.push_back({step, split(operand, shapes[at]), fill});
  }
  if (fits) return plain;
  if (fills || shapes.back() != given.scores) return std::nullopt;
  given.maskings = {{{}, after_masking(call, given.maskings, zeros(given.scores, call.device)), {}}};
  return given;
}

// Inputs: query, transposed key, value, and those of the masking steps. Only now is it known whether the shapes are
// attention's.
void run_spelled_attention(NodeCall& call) {
  const ProductOrders first = spelled_orders(call, "scores_equation", true);
  const ProductOrders second = spelled_orders(call, "values_equation", false);
  const DType type = call.dtype(0) == call.dtype(2) ? call.dtype(0) : DType::f32;
  const Tensor query = in_dtype(with_last_axes_in(first.left, call.input(0)), type);
  const Tensor keys = in_dtype(with_last_axes_in(first.right, call.input(1)), type);
  const Tensor value = in_dtype(with_last_axes_in(second.right, call.input(2)), type);
  const auto give = [&](const Tensor& result) {
    call.give(in_dtype(with_last_axes_in(second.result, result), call.dtype(2)));
  };
  const std::vector<Masking> maskings = maskings_of(call);
  const Shape scores = MatmulOp::result_shape(query.shape(), keys.shape());
  std::optional<PlainAttention> plain;
  if (std::min({query.rank(), keys.rank(), value.rank()}) >= 2)
    plain = without_reshapes(call, {query, keys, value, maskings, scores, scores});
  AttentionOptions options;
  options.scale = call.real("scale", 1);
  if (plain) options.mask = after_masking(call, plain->maskings, {});
  if (plain && axis_among(call.integer("axis"), plain->last_scores.rank()) == plain->last_scores.rank() - 1 &&
      (!options.mask.defined() || (is_floating(options.mask.dtype()) &&
                                   broadcast_shapes("add", plain->scores, options.mask.shape()) == plain->scores))) {
    const Tensor result = attention_of_node(call.node, without_filled_rows(plain->maskings, plain->query),
                                            transpose(plain->keys, -2, -1), plain->value, options);
    Shape shape = plain->last_scores;
    shape[-1] = value.size(-1);
    return give(plain->last_scores == plain->scores ? result : reshape(result, shape));
  }
  const Tensor sums = after_masking(call, maskings, matmul(query, keys) * *options.scale);
  give(matmul(in_dtype(softmax(sums, axis_among(call.integer("axis"), sums.rank())), type), value));
}

// As [batch, heads, time, width].
Tensor split_into_heads(const NodeCall& call, std::size_t position, const char* attribute) {
  Tensor x = call.input(position);
  if (x.rank() == 4) return x;
  if (x.rank() != 3 || call.integer(attribute) < 1) fail("an input of shape ", x.shape(), " needs ", attribute);
  return transpose(unflatten(x, 2, {call.integer(attribute), -1}), 1, 2);
}

Tensor joined_like_input(const NodeCall& call, const Tensor& heads) {
  return call.shape(0).rank() == 4 ? heads : flatten(transpose(heads, 1, 2), 2);
}

Tensor attention_mask_of(const NodeCall& call, std::int64_t queries, std::int64_t keys) {
  Tensor mask = call.input(3);
  const auto hidden = [&] { return is_floating(mask.dtype()) ? -HUGE_VAL : 0.0; };
  if (mask.defined() && mask.size(-1) < keys) mask = pad(mask, {0, keys - mask.size(-1)}, PadMode::constant, hidden());
  const std::int64_t behind = call.integer("left_window_size", -1);
  const std::int64_t ahead = call.integer("is_causal") != 0 ? 0 : call.integer("right_window_size", -1);
  if (behind < 0 && ahead < 0 && !call.has(6)) return mask;
  const auto keep = [&](const Tensor& seen) {
    mask = !mask.defined() ? seen : is_floating(mask.dtype()) ? where(seen, mask, hidden()) : logical_and(seen, mask);
  };
  const Tensor columns = arange(keys, call.device);
  Tensor lead = columns - unsqueeze(arange(queries, call.device), 1) - (call.has(4) ? call.shape(4)[2] : 0);
  if (call.has(6)) {
    const Tensor lengths = reshape(call.input(6), {-1, 1, 1, 1});
    keep(columns < lengths);
    lead = lead - (lengths - queries);
  }
  if (ahead >= 0) keep(lead <= ahead);
  if (behind >= 0) keep(lead >= -behind);
  return mask;
}

// Step by step, since the scores are capped or are an output.
Tensor stepwise_attention(NodeCall& call, const Tensor& query, const Tensor* remembered, const Tensor& mask) {
  const float scale = call.real("scale", 1 / std::sqrt(static_cast<float>(query.size(3)))),
              cap = call.real("softcap", 0);
  Tensors stages = {matmul(in_dtype(query, DType::f32), transpose(in_dtype(remembered[0], DType::f32), 2, 3)) * scale};
  stages.push_back(cap > 0 ? torshq::tanh(stages[0] / cap) * cap : stages[0]);
  stages.push_back(!mask.defined()             ? stages[1]
                   : is_floating(mask.dtype()) ? stages[1] + mask
                                               : where(mask, stages[1], -HUGE_VAL));
  stages.push_back(softmax(stages[2]));
  call.give(in_dtype(stages[static_cast<std::size_t>(call.integer("qk_matmul_output_mode"))], query.dtype()), 3);
  return in_dtype(matmul(stages[3], in_dtype(remembered[1], DType::f32)), query.dtype());
}

void run_attention(NodeCall& call) {
  const Tensor query = split_into_heads(call, 0, "q_num_heads");
  Tensor remembered[2];
  for (std::size_t which = 0; which < 2; ++which) {
    Tensor x = split_into_heads(call, 1 + which, "kv_num_heads");
    if (call.has(4 + which)) x = concat({call.input(4 + which), x}, 2);
    call.give(x, 1 + which);
    const std::int64_t heads = x.size(1);
    if (heads > 1 && heads < query.size(1)) {
      x = flatten(expand(unsqueeze(x, 2), {-1, -1, query.size(1) / heads, -1, -1}), 1, 2);
    }
    remembered[which] = x;
  }
  AttentionOptions options;
  options.mask = attention_mask_of(call, query.size(2), remembered[0].size(2));
  if (call.node.find("scale") != nullptr) options.scale = call.real("scale", 1);
  call.give(joined_like_input(call, call.wants(3) || call.real("softcap", 0) > 0
                                        ? stepwise_attention(call, query, remembered, options.mask)
                                        : attention_of_node(call.node, query, remembered[0], remembered[1], options)));
}

void run_rotary_embedding(NodeCall& call) {
  const Tensor x = split_into_heads(call, 0, "num_heads");
  const std::int64_t given = call.integer("rotary_embedding_dim"), turned = given == 0 ? x.size(3) : given;
  const auto table = [&](std::size_t position) {
    return unsqueeze(call.has(3) ? index_select(call.input(position), 0, call.input(3)) : call.input(position), 1);
  };
  const Tensor cosines = table(1), sines = table(2);
  const int pair_axis = call.integer("interleaved") != 0 ? 4 : 3;
  const Tensor pairs = unflatten(narrow(x, 3, 0, turned), 3, pair_axis == 4 ? Shape{-1, 2} : Shape{2, -1});
  const Tensor a = select(pairs, pair_axis, 0), b = select(pairs, pair_axis, 1);
  const Tensor rotated = flatten(stack({a * cosines - b * sines, a * sines + b * cosines}, pair_axis), 3);
  call.give(joined_like_input(call, turned == x.size(3) ? rotated : concat({rotated, slice(x, 3, turned)}, 3)));
}

// Each head's state is a matrix from keys to values. A token lets it decay, and writes its value or corrects it.
void run_linear_attention(NodeCall& call) {
  const std::int64_t given = call.integer("v_num_heads"), shared = call.integer("kv_num_heads");
  const std::int64_t heads = window_size("the number of heads", given != 0 ? given : shared);
  const std::int64_t readers = window_size("q_num_heads", call.integer("q_num_heads"));
  const std::string rule = call.string("update_rule", "gated_delta");
  if (shared < 1 || heads < 1 || heads % shared != 0 || readers < 1 || readers % shared != 0 ||
      (given != 0 && readers != shared))
    fail("its numbers of heads do not fit each other");
  if (call.has(4) != (rule[0] == 'g') || call.has(5) != (rule.back() == 'a'))
    fail("its decay and its beta do not fit the rule ", rule);
  // As [batch, time, heads, rows, width], where `count` heads are spread over those of the state.
  const auto in_heads = [&](std::size_t position, std::int64_t count) {
    const Tensor x = in_dtype(call.input(position), DType::f32);
    if (x.rank() != 3 || count == 0) fail("input ", position, " has shape ", x.shape());
    const std::int64_t own = std::min(count, heads);
    const Tensor split = unflatten(x, 2, {own, 1, count / own, x.size(2) / count});
    return flatten(expand(split, {-1, -1, -1, heads / own, -1, -1}), 2, 3);
  };
  const Tensor queries = in_heads(0, readers), keys = in_heads(1, shared), values = in_heads(2, heads);
  const Tensor decays = call.has(4) ? transpose(torshq::exp(in_heads(4, heads)), 3, 4) : Tensor();
  const Tensor rates = call.has(5) ? in_heads(5, call.shape(5)[-1]) : Tensor();
  const Shape shape = {keys.size(0), heads, keys.size(4), values.size(4)};
  Tensor state = call.has(3) ? in_dtype(call.input(3), DType::f32) : zeros(shape, call.device);
  if (state.shape() != shape) fail("the state has shape ", state.shape(), ", not ", shape);
  Tensors results = {zeros({shape[0], 0, heads, queries.size(3), shape[3]}, call.device)};
  Tensors states = {slice(unsqueeze(state, 1), 1, 0, 0)};
  for (std::int64_t time = 0; time < keys.size(1); ++time) {
    const Tensor key = select(keys, 1, time);
    Tensor value = select(values, 1, time);
    if (decays.defined()) state = state * select(decays, 1, time);
    if (rates.defined()) value = select(rates, 1, time) * (value - matmul(key, state));
    state = state + transpose(key, 2, 3) * value;
    results.push_back(unsqueeze(matmul(select(queries, 1, time), state), 1));
    if (call.wants(2)) states.push_back(unsqueeze(state, 1));
  }
  const float scale = call.real("scale", 0) != 0 ? call.real("scale", 0) : 1 / std::sqrt(static_cast<float>(shape[2]));
  const DType held = call.dtype(call.has(3) ? 3 : 0);
  call.give(in_dtype(flatten(concat(results, 1), 2) * scale, call.dtype(0)));
  call.give(in_dtype(state, held), 1);
  if (call.wants(2)) call.give(in_dtype(concat(states, 1), held), 2);
}

constexpr StandardOp kAttentionStandardOps[] = {
    // `guarded`: its file gave zeros for NaN. The bits, here and below, are set by quantizing.
    {":attention", run_spelled_attention, 3, 15,
     "scale:f axis guarded masking:s scores_equation:s values_equation:s "
     "key_bits=0|2|3|4|5|6|7|8 value_bits=0|2|3|4|5|6|7|8"},
    {"Attention", run_attention, 3, 7,
     "is_causal q_num_heads kv_num_heads scale:f softcap:f softmax_precision=1|10|11|16 qk_matmul_output_mode=0|1|2|3 "
     "left_window_size right_window_size key_bits=0|2|3|4|5|6|7|8 value_bits=0|2|3|4|5|6|7|8",
     4},
    {"LinearAttention", run_linear_attention, 3, 6,
     "!q_num_heads !kv_num_heads v_num_heads scale:f chunk_size update_rule=linear|gated|delta|gated_delta", 3},
    {"RotaryEmbedding", run_rotary_embedding, 3, 4, "interleaved num_heads rotary_embedding_dim"},
};

}  // namespace

Span<StandardOp> attention_standard_ops() { return {kAttentionStandardOps, std::size(kAttentionStandardOps)}; }

}  // namespace torshq::detail
