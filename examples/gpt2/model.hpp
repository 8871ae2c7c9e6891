// GPT-2 as an ordinary Module, under the names of its published weights. Nothing here knows of quantization.
#pragma once
#include "../language/decoder.hpp"

namespace gpt2 {

using namespace language;

struct Config : Decoder {
  std::int64_t width = 0, inner_width = 0, heads = 0;
  float eps = 1e-5F;

  static Config parse(std::string_view json) {
    const JsonObject given(json);
    given.require_value("model_type", "\"gpt2\"");
    given.require_value("activation_function", "\"gelu_new\"");
    given.require_value("scale_attn_weights", "true");
    given.require_value("scale_attn_by_inverse_layer_idx", "false");
    given.require_value("tie_word_embeddings", "true");
    Config config;
    config.vocabulary = given.size("vocab_size");
    config.context = given.size("n_positions");
    config.width = given.size("n_embd");
    config.heads = config.key_heads = given.size("n_head");
    config.blocks = given.size("n_layer", 1024);
    config.inner_width = given.has("n_inner") ? given.size("n_inner") : 4 * config.width;
    if (given.has("layer_norm_epsilon")) config.eps = given.real("layer_norm_epsilon");
    if (config.width % config.heads != 0) throw Error("n_embd is not a multiple of n_head");
    config.head_width = config.width / config.heads;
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

// Takes {x, positions, cache...} and gives {y, cache...}.
class Attention : public Module {
 public:
  explicit Attention(const Config& config)
      : heads_(config.heads),
        c_attn_(add<Projection>("c_attn", config.width, 3 * config.width)),
        c_proj_(add<Projection>("c_proj", config.width, config.width)) {}

 protected:
  Tensors forward_many(const Tensors& inputs) override {
    // The queries, keys and values, each [batch, heads, time, width / heads].
    const Tensors parts = unbind(permute(unflatten(c_attn_(inputs[0]), 2, {3, heads_, -1}), {2, 0, 3, 1, 4}));
    Tensors outputs = attend(parts, inputs[1], {inputs.begin() + 2, inputs.end()});
    outputs[0] = c_proj_(outputs[0]);
    return outputs;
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
  Tensors forward_many(const Tensors& inputs) override { return residual_block(inputs, ln_1_, attn_, ln_2_, mlp_); }

 private:
  Module &ln_1_, &attn_, &ln_2_, &mlp_;
};

// decoder.hpp gives its inputs and outputs.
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

 protected:
  Tensors forward_many(const Tensors& inputs) override {
    const Tensor positions = positions_among(inputs, blocks_.size());
    const Tensor words = wte_(inputs[0]);
    Tensors outputs = through_blocks(blocks_, words + wpe_(positions), {positions}, inputs);
    outputs[0] = lm_head_(ln_f_(outputs[0]));
    return outputs;
  }

 private:
  torshq::nn::Embedding &wte_, &wpe_;
  torshq::nn::ModuleList& blocks_;
  Module &ln_f_, &lm_head_;
};

// Some files put "transformer." before each name, and older ones hold each block's causal mask.
inline std::shared_ptr<Model> load_float(const Config& config, const std::string& path) {
  constexpr std::string_view kPrefix = "transformer.";
  torshq::TensorMap weights;
  for (const auto& [name, weight] : torshq::load_tensors(path)) {
    if (name.find(".attn.bias") != std::string::npos || name.find(".attn.masked_bias") != std::string::npos) continue;
    weights[name.substr(name.compare(0, kPrefix.size(), kPrefix) == 0 ? kPrefix.size() : 0)] = weight;
  }
  std::shared_ptr<Model> model = without_weights<Model>(config);
  model->load_state(weights);
  model->eval();
  return model;
}

}  // namespace gpt2
