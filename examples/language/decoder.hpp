// What the programs ask of a model.
//
// It takes {tokens [batch, time]} and gives {logits [batch, time, vocabulary]}. Or it takes {tokens, their consecutive
// positions [time], the tensors of a KeyValueCache...} and gives {the last token's logits, the cache's tensors...}.
#pragma once
#include <utility>

#include "files.hpp"

namespace language {

using torshq::Module;
using torshq::Tensor;
using torshq::Tensors;

struct Decoder {
  std::int64_t vocabulary = 0, context = 0, blocks = 0, key_heads = 0, head_width = 0;
  torshq::DType cache = torshq::DType::f32;
};

inline Tensor positions_among(const Tensors& inputs, std::size_t blocks) {
  if (inputs.empty() || inputs[0].rank() != 2 ||
      (inputs.size() > 1 && (inputs.size() < 3 || (inputs.size() - 2) % blocks != 0)))
    throw Error("the model takes tokens [batch, time], alone or with their positions and a cache");
  return inputs.size() > 1 ? inputs[1] : torshq::arange(inputs[0].size(1), inputs[0].device());
}

// Each block takes {x, shared..., its part of the cache...} and gives {x, that part...}. This gives the model's
// outputs, with the last block's result in the place of the logits.
inline Tensors through_blocks(torshq::nn::ModuleList& blocks, const Tensor& x, const Tensors& shared,
                              const Tensors& inputs) {
  const auto each = static_cast<std::ptrdiff_t>(inputs.size() > 1 ? (inputs.size() - 2) / blocks.size() : 0);
  auto cache = inputs.end() - each * static_cast<std::ptrdiff_t>(blocks.size());
  Tensors outputs = {x};
  for (Module* block : blocks) {
    Tensors given = {outputs[0]};
    given.insert(given.end(), shared.begin(), shared.end());
    given.insert(given.end(), cache, cache + each);
    cache += each;
    // A tape then keeps one block's values at a time.
    const auto run = [block](const Tensors& own) { return block->call(own); };
    const Tensors next = each > 0 ? run(given) : torshq::checkpoint(run, given);
    outputs[0] = next[0];
    outputs.insert(outputs.end(), next.begin() + 1, next.end());
  }
  if (each > 0) outputs[0] = select(outputs[0], 1, -1);
  return outputs;
}

// A block of that kind: attention and then the feed-forward layers, each after its norm and added to its input.
inline Tensors residual_block(Tensors inputs, Module& first_norm, Module& attention, Module& second_norm,
                              Module& feed_forward) {
  const Tensor given = std::exchange(inputs[0], first_norm(inputs[0]));
  Tensors outputs = attention.call(inputs);
  const Tensor x = outputs[0] + given;
  outputs[0] = feed_forward(second_norm(x)) + x;
  return outputs;
}

// Causal attention among {queries, keys, values} [batch, heads, time, width], and over one block's cache unless that is
// empty. A token sees `window` tokens, itself included, unless that is 0. Gives {[batch, time, heads * width],
// cache...}.
inline Tensors attend(const Tensors& parts, const Tensor& positions, Tensors cached, std::int64_t window = 0) {
  torshq::AttentionOptions options;
  options.causal = true;
  if (window > 0) {
    const Tensor keys = cached.empty() ? positions : torshq::arange(cached[0].size(2), positions.device());
    options.mask = keys > unsqueeze(positions, 1) - window;
  }
  Tensors outputs;
  if (cached.empty()) {
    outputs = {scaled_dot_product_attention(parts[0], parts[1], parts[2], options)};
  } else {
    torshq::KeyValueCache cache(std::move(cached));
    outputs = {cache.attend(0, parts[0], parts[1], parts[2], positions, options)};
    outputs.insert(outputs.end(), cache.tensors().begin(), cache.tensors().end());
  }
  outputs[0] = flatten(transpose(outputs[0], 1, 2), 2);
  return outputs;
}

// Its weights take no memory until a load gives them values.
template <class Model, class Config>
std::shared_ptr<Model> without_weights(const Config& config) {
  const torshq::ShapesOnlyScope shapes_only;
  return std::make_shared<Model>(config);
}

// A family whose files hold their settings has an overload.
template <class Config>
void require_own_settings(const Config& /*config*/, const Module& /*loaded*/, const std::string& /*path*/) {}

// The float weights never exist.
template <class Model, class Config>
std::shared_ptr<torshq::QuantizedModel> load_quantized(const Config& config, const std::string& path) {
  auto model = std::make_shared<torshq::QuantizedModel>(without_weights<Model>(config));
  model->load(path);
  require_own_settings(config, *model, path);
  return model;
}

// All that the layers under this prefix store, scales and repairs included, over the number of their weights.
inline double bits_per_weight(const torshq::QuantizedModel& model, const std::string& prefix) {
  double bits = 0;
  double weights = 0;
  for (const torshq::QuantizedLayerInfo& layer : model.layers()) {
    if (layer.name.compare(0, prefix.size(), prefix) != 0) continue;
    bits += 8 * static_cast<double>(layer.bytes);
    weights += static_cast<double>(layer.weight_shape.numel());
  }
  return bits / weights;
}

}  // namespace language
