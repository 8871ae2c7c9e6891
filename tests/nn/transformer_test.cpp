#include "nn/transformer.hpp"

#include "nn/helpers.hpp"
#include "ops/shape/indexing.hpp"

namespace torshq {
namespace {

void randomize(Module& layer) {
  for (Tensor& weight : layer.parameters()) weight.assign(noise(weight.shape()) * 0.5);
}

// One sample, head by head, for a layer of width 6 with 2 heads.
Tensor reference_attention(const Module& layer, const Tensors& sequences) {
  const Tensors weights = chunk(layer.get_parameter("in_proj_weight"), 3),
                biases = chunk(layer.get_parameter("in_proj_bias"), 3);
  Tensors heads;
  for (int head = 0; head < 2; ++head) {
    const auto part = [&](std::size_t which) {
      return narrow(linear(sequences[which], weights[which], biases[which]), 1, 3 * head, 3);
    };
    heads.push_back(matmul(softmax(matmul(part(0), transpose(part(1), 0, 1)) / std::sqrt(3.0)), part(2)));
  }
  return linear(concat(heads, 1), layer.get_parameter("out_proj.weight"), layer.get_parameter("out_proj.bias"));
}

TEST_CASE("multi-head attention agrees with a head-by-head reference in every layout") {
  const auto layer = on_device<nn::MultiheadAttention>(6, 2);
  randomize(*layer);
  const auto batch_major =
      on_device<nn::MultiheadAttention>(6, 2, nn::MultiheadAttentionOptions{0, true, true, false, true});
  batch_major->load_state(layer->state());
  const Tensor query = noise({4, 3, 6}), key = noise({5, 3, 6}), value = noise({5, 3, 6});
  const Tensors last = {select(query, 1, 2), select(key, 1, 2), select(value, 1, 2)};
  const Tensor expected = reference_attention(*layer, last);
  check_near(select((*layer)({query, key, value}), 1, 2), expected);
  check_near((*layer)(last), expected);
  check_near((*batch_major)(last), expected);
  check_near(select((*layer)(query), 1, 2), reference_attention(*layer, Tensors(3, last[0])));
  const Tensors outputs = batch_major->call({transpose(query, 0, 1), transpose(key, 0, 1), transpose(value, 0, 1)});
  check_near(select(outputs[0], 0, 2), expected);
  check_near(sum(outputs[1], 2), ones({3, 4}));
}

TEST_CASE("true in a mask hides a key") {
  const auto layer = on_device<nn::MultiheadAttention>(6, 2);
  const Tensor x = noise({4, 2, 6});
  const Tensor padding = values({0, 0, 0, 0, 0, 0, 1, 1}, {2, 4}).to(DType::boolean);
  const Tensor second = select(x, 1, 1), kept = slice(second, 0, 0, 2);
  check_near(select((*layer)({x, x, x, padding}), 1, 1), (*layer)({second, kept, kept}));

  const auto causal = on_device<nn::MultiheadAttention>(6, 2, nn::MultiheadAttentionOptions{0, true, false, true});
  causal->load_state(layer->state());
  const Tensor later = triu(ones({4, 4}, test_device()), 1);
  check_near((*layer)({x, x, x, padding, later.to(DType::boolean)}), (*causal)({x, x, x, padding}));
  check_near((*layer)({x, x, x, {}, expand(later * -1e9, {4, 4, 4})}), (*causal)(x));
}

TEST_CASE("attention has PyTorch's names, and refuses shapes that do not fit") {
  nn::MultiheadAttention layer(6, 2, {0, false, false, false, false, 4, 5});
  CHECK(names_of(layer.named_parameters()) ==
        Names{"q_proj_weight", "k_proj_weight", "v_proj_weight", "out_proj.weight"});
  const Tensor query = ones({3, 2, 6}), key = ones({7, 2, 4}), value = ones({7, 2, 5});
  CHECK(layer({query, key, value}).shape() == Shape{3, 2, 6});
  check_error([&] { layer(query); }, {"MultiheadAttention", "widths 6, 4 and 5", "[3, 2, 6]"});
  check_error([&] { layer({query, key, value, ones({7, 2})}); }, {"padding mask", "[2, 7], not [7, 2]"});
  check_error([&] { layer({query, key, value, {}, ones({7, 3})}); }, {"attention mask", "[3, 7]"});
  check_error([&] { layer({query, key}); }, {"given 2"});
  check_error([] { nn::MultiheadAttention(6, 4); }, {"6", "4 heads"});
}

TEST_CASE("an encoder layer normalizes after or before each branch") {
  const Tensor x = noise({4, 2, 6});
  for (const bool norm_first : {false, true}) {
    nn::TransformerLayerOptions options{10};
    options.norm_first = norm_first;
    const auto layer = on_device<nn::TransformerEncoderLayer>(6, 2, options);
    randomize(*layer);
    CHECK_FALSE(equal((*layer)(x), (*layer)(x)));
    layer->eval();
    const auto run = [&](const char* name, const Tensor& input) { return layer->submodule(name)(input); };
    const auto feed_forward = [&](const Tensor& input) { return run("linear2", relu(run("linear1", input))); };
    const Tensor mixed = norm_first ? x + run("self_attn", run("norm1", x)) : run("norm1", x + run("self_attn", x));
    check_near((*layer)(x),
               norm_first ? mixed + feed_forward(run("norm2", mixed)) : run("norm2", mixed + feed_forward(mixed)));
  }
}

}  // namespace
}  // namespace torshq
