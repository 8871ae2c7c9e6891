#include "nn/transformer.hpp"

#include <cmath>
#include <limits>

#include "nn/layer_support.hpp"
#include "nn/layers.hpp"
#include "nn/norm_layers.hpp"
#include "ops/layers/attention.hpp"
#include "ops/layers/products.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "tensor/hooks.hpp"

namespace torshq::nn {
namespace {

template <class... Parts>
[[noreturn]] void fail_in_attention_layer(const Parts&... parts) {
  detail::fail(detail::running_layer("MultiheadAttention"), ": ", parts...);
}

Tensor xavier_uniform_matrix(std::int64_t rows, std::int64_t columns) {
  return detail::uniform_within(std::sqrt(6 / static_cast<double>(rows + columns)), {rows, columns});
}

Tensor as_score_offsets(const Tensor& mask, DType dtype) {
  if (is_floating(mask.dtype())) return mask;
  if (mask.dtype() != DType::boolean) fail_in_attention_layer("a mask must be boolean or float, not ", mask.dtype());
  const Tensor none = full(detail::carried_extents("shape", mask, 0, mask.rank()), 0, dtype, mask.device());
  return masked_fill(none, mask, -std::numeric_limits<float>::infinity());
}

}  // namespace

MultiheadAttention::MultiheadAttention(std::int64_t width, std::int64_t heads, const MultiheadAttentionOptions& options)
    : width_(detail::positive_size("MultiheadAttention", "the width", width)),
      heads_(detail::positive_size("MultiheadAttention", "the heads", heads)),
      options_(options) {
  if (width % heads != 0)
    detail::fail("MultiheadAttention: a width of ", width, " does not divide into ", heads, " heads");
  detail::dropout_probability("MultiheadAttention", options.dropout);
  for (std::int64_t* other : {&options_.key_width, &options_.value_width}) {
    *other = detail::positive_size("MultiheadAttention", "the key and value widths", *other == 0 ? width : *other);
  }
  if (options_.key_width == width && options_.value_width == width) {
    weights_ = {add_parameter("in_proj_weight", xavier_uniform_matrix(3 * width, width))};
  } else {
    weights_ = {add_parameter("q_proj_weight", xavier_uniform_matrix(width, width)),
                add_parameter("k_proj_weight", xavier_uniform_matrix(width, options_.key_width)),
                add_parameter("v_proj_weight", xavier_uniform_matrix(width, options_.value_width))};
  }
  if (options.bias) bias_ = add_parameter("in_proj_bias", zeros({3 * width}));
  out_proj_ = &add<Linear>("out_proj", detail::uniform_for_fan_in(width, {width, width}),
                           options.bias ? zeros({width}) : Tensor());
}

void MultiheadAttention::check_sequences(const Tensors& sequences) const {
  using detail::peek_shape;
  const Shape query = peek_shape(sequences[0]), key = peek_shape(sequences[1]), value = peek_shape(sequences[2]);
  const int rank = query.rank();
  const int batch_axis = options_.batch_first ? 0 : 1;
  if ((rank == 2 || rank == 3) && key.rank() == rank && value.rank() == rank && query[-1] == width_ &&
      key[-1] == options_.key_width && value[-1] == options_.value_width &&
      detail::sub_shape(key, 0, rank - 1) == detail::sub_shape(value, 0, rank - 1) &&
      (rank == 2 || query[batch_axis] == key[batch_axis])) {
    return;
  }
  fail_in_attention_layer("it takes ", options_.batch_first ? "[batch, time, width]" : "[time, batch, width]",
                          " with widths ", width_, ", ", options_.key_width, " and ", options_.value_width,
                          ", not query ", query, ", key ", key, " and value ", value);
}

Tensors MultiheadAttention::projected(const Tensors& sequences) const {
  if (weights_.size() == 1 && sequences[0].is_same(sequences[1]) && sequences[0].is_same(sequences[2])) {
    return chunk(linear(sequences[0], weights_[0], bias_), 3, -1);
  }
  const Tensors weights = weights_.size() == 1 ? chunk(weights_[0], 3, 0) : weights_;
  const Tensors biases = bias_.defined() ? chunk(bias_, 3, 0) : Tensors(3);
  Tensors results;
  for (std::size_t index = 0; index < 3; ++index)
    results.push_back(linear(sequences[index], weights[index], biases[index]));
  return results;
}

// To [batch, heads, time, width / heads].
Tensor MultiheadAttention::split_heads(const Tensor& sequence) const {
  const Tensor split = unflatten(sequence, -1, {heads_, width_ / heads_});
  if (sequence.rank() == 2) return unsqueeze(transpose(split, 0, 1), 0);
  return options_.batch_first ? transpose(split, 1, 2) : permute(split, {1, 2, 0, 3});
}

Tensor MultiheadAttention::joint_mask(const Tensor& of_padding, const Tensor& of_pairs, const Tensor& query,
                                      const Tensor& key) const {
  using detail::peek_shape;
  const std::int64_t batch = peek_shape(query)[0], queries = peek_shape(query)[2], keys = peek_shape(key)[2];
  Tensor mask;
  if (of_pairs.defined()) {
    const Shape shared = {queries, keys}, by_head = {batch * heads_, queries, keys};
    if (peek_shape(of_pairs) != shared && peek_shape(of_pairs) != by_head) {
      fail_in_attention_layer("the attention mask must have shape ", shared, " or ", by_head, ", not ",
                              of_pairs.shape());
    }
    mask = as_score_offsets(of_pairs.rank() == 2 ? of_pairs : unflatten(of_pairs, 0, {-1, heads_}), query.dtype());
  }
  if (!of_padding.defined()) return mask;
  if (peek_shape(of_padding) != Shape{batch, keys} && !(batch == 1 && peek_shape(of_padding) == Shape{keys})) {
    fail_in_attention_layer("the key padding mask must have shape ", Shape{batch, keys}, ", not ", of_padding.shape());
  }
  const Tensor offsets = as_score_offsets(unsqueeze(unsqueeze(of_padding, -2), -2), query.dtype());
  return mask.defined() ? mask + offsets : offsets;
}

Tensors MultiheadAttention::forward_many(const Tensors& inputs) {
  if (inputs.empty() || inputs.size() == 2 || inputs.size() > 5) {
    fail_in_attention_layer("it takes 1 input, or 3 and up to 2 masks, but was given ", inputs.size());
  }
  const Tensors sequences = inputs.size() == 1 ? Tensors(3, inputs[0]) : Tensors(inputs.begin(), inputs.begin() + 3);
  check_sequences(sequences);
  const Tensors parts = projected(sequences);
  const Tensor query = split_heads(parts[0]), key = split_heads(parts[1]), value = split_heads(parts[2]);
  const AttentionOptions how{
      joint_mask(detail::optional_input(inputs, 3), detail::optional_input(inputs, 4), query, key),
      options_.causal,
      is_training() ? options_.dropout : 0,
      {}};
  const Tensor weights = options_.return_weights ? attention_weights(query, key, how) : Tensor();
  const Tensor attended =
      weights.defined() ? matmul(weights, value) : scaled_dot_product_attention(query, key, value, how);

  const Tensor heads_last = options_.batch_first ? transpose(attended, 1, 2) : permute(attended, {2, 0, 1, 3});
  const Tensor rows = flatten(heads_last, 2);
  Tensors outputs = {(*out_proj_)(sequences[0].rank() == 2 ? flatten(rows, 0, 1) : rows)};
  if (weights.defined()) outputs.push_back(sequences[0].rank() == 2 ? mean(weights, {0, 1}) : mean(weights, 1));
  return outputs;
}

TransformerEncoderLayer::TransformerEncoderLayer(std::int64_t width, std::int64_t heads,
                                                 const TransformerLayerOptions& options)
    : options_(options),
      self_attn_(add<MultiheadAttention>(
          "self_attn", width, heads,
          MultiheadAttentionOptions{options.dropout, options.bias, options.batch_first, options.causal})),
      linear1_(add<Linear>("linear1", width, options.feedforward, options.bias)),
      linear2_(add<Linear>("linear2", options.feedforward, width, options.bias)),
      norm1_(add<LayerNorm>("norm1", width, options.eps, true, options.bias)),
      norm2_(add<LayerNorm>("norm2", width, options.eps, true, options.bias)) {
  if (!options_.activation) options_.activation = relu;
}

Tensors TransformerEncoderLayer::forward_many(const Tensors& inputs) {
  if (inputs.empty() || inputs.size() > 3) {
    detail::fail(detail::running_layer("TransformerEncoderLayer"),
                 ": it takes 1 input and up to 2 masks, but was given ", inputs.size());
  }
  const auto dropped = [&](const Tensor& x) { return dropout(x, options_.dropout, is_training()); };
  const auto attend = [&](const Tensor& x) {
    return dropped(self_attn_({x, x, x, detail::optional_input(inputs, 2), detail::optional_input(inputs, 1)}));
  };
  const auto feed_forward = [&](const Tensor& x) {
    return dropped(linear2_(dropped(options_.activation(linear1_(x)))));
  };
  const Tensor& x = inputs[0];
  if (options_.norm_first) {
    const Tensor mixed = x + attend(norm1_(x));
    return {mixed + feed_forward(norm2_(mixed))};
  }
  const Tensor mixed = norm1_(x + attend(x));
  return {norm2_(mixed + feed_forward(mixed))};
}

}  // namespace torshq::nn
