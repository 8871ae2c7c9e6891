// GPT-2 as an ordinary Module, under the names of its published weights. Nothing here knows of quantization.
#pragma once
#include <map>
#include <vector>

#include "files.hpp"

namespace gpt2 {

using torshq::Module;
using torshq::Tensor;
using torshq::Tensors;

struct Config {
  std::int64_t vocabulary = 0, context = 0, width = 0, inner_width = 0, heads = 0, blocks = 0;
  float eps = 1e-5F;

  static Config parse(std::string_view json) {
    std::map<std::string, std::string> given;
    for (JsonMembers member(json); member.next();) {
      if (member.value != "null") given[member.key] = member.value;
    }
    constexpr const char* kFixed[][2] = {{"model_type", "\"gpt2\""},
                                         {"activation_function", "\"gelu_new\""},
                                         {"scale_attn_weights", "true"},
                                         {"scale_attn_by_inverse_layer_idx", "false"},
                                         {"tie_word_embeddings", "true"}};
    for (const auto& [key, value] : kFixed) {
      if (given.count(key) != 0 && given[key] != value) {
        throw Error(std::string(key) + " is " + given[key] + ", but only " + value + " is supported");
      }
    }
    const auto size = [&](const std::string& key, std::int64_t most = 1 << 24) {
      if (given.count(key) == 0) throw Error(key + " is missing");
      return whole_number(key, given[key], 1, most);
    };
    Config config{size("vocab_size"), size("n_positions"), size("n_embd"), 0, size("n_head"), size("n_layer", 1024)};
    config.inner_width = given.count("n_inner") != 0 ? size("n_inner") : 4 * config.width;
    if (given.count("layer_norm_epsilon") != 0)
      config.eps = real_number("layer_norm_epsilon", given["layer_norm_epsilon"]);
    if (config.width % config.heads != 0) throw Error("n_embd is not a multiple of n_head");
    return config;
  }
  static Config load(const std::string& folder) { return parse_file(folder + "/config.json", parse); }
};

// A linear layer whose weight is [in, out], as GPT-2's files have it.
class Projection : public Module {
 public:
  Projection(std::int64_t in, std::int64_t out)
      : weight_(add_parameter("weight", torshq::randn({in, out}) * 0.02)),
        bias_(add_parameter("bias", torshq::zeros({out}))) {}

 protected:
  Tensor forward(const Tensor& x) override { return linear(x, transpose(weight_, 0, 1), bias_); }

 private:
  Tensor weight_, bias_;
};

// Takes {x} and gives {y}; or takes {x, mask, offset, keys, values} and gives {y, keys, values}.
class Attention : public Module {
 public:
  explicit Attention(const Config& config)
      : heads_(config.heads),
        c_attn_(add<Projection>("c_attn", config.width, 3 * config.width)),
        c_proj_(add<Projection>("c_proj", config.width, config.width)) {}

 protected:
  Tensors forward_many(const Tensors& inputs) override {
    // The queries, keys and values, each [batch, heads, time, width / heads].
    Tensors parts = unbind(permute(unflatten(c_attn_(inputs[0]), 2, {3, heads_, -1}), {2, 0, 3, 1, 4}));
    const bool cached = inputs.size() > 1;
    torshq::AttentionOptions options;
    options.causal = !cached;
    if (cached) {
      options.mask = inputs[1];
      parts[1] = slice_update(inputs[3], parts[1], 2, inputs[2]);
      parts[2] = slice_update(inputs[4], parts[2], 2, inputs[2]);
    }
    const Tensor y =
        c_proj_(flatten(transpose(scaled_dot_product_attention(parts[0], parts[1], parts[2], options), 1, 2), 2));
    return cached ? Tensors{y, parts[1], parts[2]} : Tensors{y};
  }

 private:
  std::int64_t heads_;
  Module &c_attn_, &c_proj_;
};

class FeedForward : public Module {
 public:
  explicit FeedForward(const Config& config)
      : c_fc_(add<Projection>("c_fc", config.width, config.inner_width)),
        c_proj_(add<Projection>("c_proj", config.inner_width, config.width)) {}

 protected:
  Tensor forward(const Tensor& x) override { return c_proj_(gelu(c_fc_(x), torshq::GeluForm::tanh)); }

 private:
  Module &c_fc_, &c_proj_;
};

// Its inputs and outputs are Attention's.
class Block : public Module {
 public:
  explicit Block(const Config& config)
      : ln_1_(add<torshq::nn::LayerNorm>("ln_1", config.width, config.eps)),
        attn_(add<Attention>("attn", config)),
        ln_2_(add<torshq::nn::LayerNorm>("ln_2", config.width, config.eps)),
        mlp_(add<FeedForward>("mlp", config)) {}

 protected:
  Tensors forward_many(const Tensors& inputs) override {
    Tensors normalized = inputs;
    normalized[0] = ln_1_(inputs[0]);
    Tensors outputs = attn_.call(normalized);
    const Tensor x = outputs[0] + inputs[0];
    outputs[0] = mlp_(ln_2_(x)) + x;
    return outputs;
  }

 private:
  Module &ln_1_, &attn_, &ln_2_, &mlp_;
};

// Takes {tokens [batch, time]} and gives {logits [batch, time, vocabulary]}.
// Or takes {tokens, their consecutive positions [time], cache...} and gives {the last token's logits, cache...}.
class Model : public Module {
 public:
  explicit Model(const Config& config)
      : wte_(add<torshq::nn::Embedding>("wte", config.vocabulary, config.width)),
        wpe_(add<torshq::nn::Embedding>("wpe", config.context, config.width)),
        blocks_(add<torshq::nn::ModuleList>("h")),
        ln_f_(add<torshq::nn::LayerNorm>("ln_f", config.width, config.eps)),
        lm_head_(add<torshq::nn::Linear>("lm_head", wte_.weight())) {
    for (std::int64_t block = 0; block < config.blocks; ++block) blocks_.append<Block>(config);
  }

  // The keys and the values of each block, for one sequence of up to `capacity` tokens.
  static Tensors empty_cache(const Config& config, std::int64_t capacity, torshq::Device device) {
    Tensors cache(static_cast<std::size_t>(2 * config.blocks));
    for (Tensor& part : cache) part = torshq::zeros({1, config.heads, capacity, config.width / config.heads}, device);
    return cache;
  }

 protected:
  Tensors forward_many(const Tensors& inputs) override {
    if ((inputs.size() != 1 && inputs.size() != 2 + 2 * blocks_.size()) || inputs[0].rank() != 2) {
      throw Error("GPT-2 takes tokens [batch, time], alone or with their positions and a cache");
    }
    if (inputs.size() > 1) return continued(inputs);
    Tensor x = wte_(inputs[0]) + wpe_(torshq::arange(inputs[0].size(1), inputs[0].device()));
    for (Module* block : blocks_) x = (*block)(x);
    return {lm_head_(ln_f_(x))};
  }

 private:
  // The positions are data and the cache's shape is fixed, so one plan serves every token.
  Tensors continued(const Tensors& inputs) {
    const Tensor& positions = inputs[1];
    const Tensor mask = torshq::arange(inputs[2].size(2), positions.device()) <= unsqueeze(positions, 1);
    const Tensor offset = select(positions, 0, 0);
    Tensors outputs = {wte_(inputs[0]) + wpe_(positions)};
    for (std::size_t block = 0; block < blocks_.size(); ++block) {
      const Tensors next =
          blocks_[block].call({outputs[0], mask, offset, inputs[2 * block + 2], inputs[2 * block + 3]});
      outputs[0] = next[0];
      outputs.insert(outputs.end(), next.begin() + 1, next.end());
    }
    outputs[0] = lm_head_(ln_f_(select(outputs[0], 1, -1)));
    return outputs;
  }

  torshq::nn::Embedding &wte_, &wpe_;
  torshq::nn::ModuleList& blocks_;
  Module &ln_f_, &lm_head_;
};

// Its weights take no memory until a load gives them values.
inline std::shared_ptr<Model> empty_model(const Config& config) {
  const torshq::ShapesOnlyScope shapes_only;
  return std::make_shared<Model>(config);
}

// Some files put "transformer." before each name, and older ones hold each block's causal mask.
inline std::shared_ptr<Model> load_float(const Config& config, const std::string& path) {
  constexpr std::string_view kPrefix = "transformer.";
  torshq::TensorMap weights;
  for (const auto& [name, weight] : torshq::load_tensors(path)) {
    if (name.find(".attn.bias") != std::string::npos || name.find(".attn.masked_bias") != std::string::npos) continue;
    weights[name.substr(name.compare(0, kPrefix.size(), kPrefix) == 0 ? kPrefix.size() : 0)] = weight;
  }
  const std::shared_ptr<Model> model = empty_model(config);
  model->load_state(weights);
  model->eval();
  return model;
}

}  // namespace gpt2
