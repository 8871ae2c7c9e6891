// The Llama family as an ordinary Module, under the names of its published weights. Nothing here knows of quantization.
#pragma once
#include <filesystem>

#include "config.hpp"

namespace llm {

using torshq::nn::Linear;
using torshq::nn::RMSNorm;

// Takes {x, positions, cosines, sines, cache...} and gives {y, cache...}.
class Attention : public Module {
 public:
  Attention(const Config& config, std::int64_t window)
      : head_width_(config.head_width),
        window_(window),
        q_proj_(add<Linear>("q_proj", config.width, config.heads * head_width_, config.input_bias)),
        k_proj_(add<Linear>("k_proj", config.width, config.key_heads * head_width_, config.input_bias)),
        v_proj_(add<Linear>("v_proj", config.width, config.key_heads * head_width_, config.input_bias)),
        o_proj_(add<Linear>("o_proj", config.heads * head_width_, config.width, config.output_bias)) {
    if (config.family != "qwen3") return;
    q_norm_ = &add<RMSNorm>("q_norm", head_width_, config.eps);
    k_norm_ = &add<RMSNorm>("k_norm", head_width_, config.eps);
  }

 protected:
  Tensors forward_many(const Tensors& inputs) override {
    const auto heads_from = [&](Module& projection, Module* norm) {
      const Tensor heads = unflatten(projection(inputs[0]), 2, {-1, head_width_});
      return transpose(norm != nullptr ? (*norm)(heads) : heads, 1, 2);
    };
    const Tensors parts = {rotary_embedding(heads_from(q_proj_, q_norm_), inputs[2], inputs[3]),
                           rotary_embedding(heads_from(k_proj_, k_norm_), inputs[2], inputs[3]),
                           heads_from(v_proj_, nullptr)};
    Tensors outputs = attend(parts, inputs[1], {inputs.begin() + 4, inputs.end()}, window_);
    outputs[0] = o_proj_(outputs[0]);
    return outputs;
  }

 private:
  std::int64_t head_width_, window_;
  Module &q_proj_, &k_proj_, &v_proj_, &o_proj_;
  Module *q_norm_ = nullptr, *k_norm_ = nullptr;
};

class FeedForward : public Module {
 public:
  explicit FeedForward(const Config& config)
      : gate_proj_(add<Linear>("gate_proj", config.width, config.inner_width, config.inner_bias)),
        up_proj_(add<Linear>("up_proj", config.width, config.inner_width, config.inner_bias)),
        down_proj_(add<Linear>("down_proj", config.inner_width, config.width, config.inner_bias)) {}

 protected:
  Tensor forward(const Tensor& x) override {
    const Tensor gate = silu(gate_proj_(x));
    return down_proj_(gate * up_proj_(x));
  }

 private:
  Module &gate_proj_, &up_proj_, &down_proj_;
};

// Its inputs and outputs are Attention's.
class Block : public Module {
 public:
  Block(const Config& config, std::int64_t window)
      : first_norm_(add<RMSNorm>("input_layernorm", config.width, config.eps)),
        attention_(add<Attention>("self_attn", config, window)),
        second_norm_(add<RMSNorm>("post_attention_layernorm", config.width, config.eps)),
        mlp_(add<FeedForward>("mlp", config)) {}

 protected:
  Tensors forward_many(const Tensors& inputs) override {
    return residual_block(inputs, first_norm_, attention_, second_norm_, mlp_);
  }

 private:
  Module &first_norm_, &attention_, &second_norm_, &mlp_;
};

// What the results depend on and no weight's shape shows. A quantized file holds it as a buffer.
inline Tensor settings_of(const Config& config) {
  const Rotation& rotation = config.rotation;
  std::vector<float> settings = {rotation.base,
                                 rotation.factor,
                                 rotation.low,
                                 rotation.high,
                                 rotation.first_context,
                                 rotation.type == "llama3" ? 1.0F : 0.0F,
                                 static_cast<float>(config.eps),
                                 static_cast<float>(config.head_width)};
  for (const std::int64_t window : config.windows) settings.push_back(static_cast<float>(window));
  return torshq::tensor(settings, {static_cast<std::int64_t>(settings.size())});
}

inline void require_own_settings(const Config& config, const Module& loaded, const std::string& path) {
  if (!equal(loaded.state().at("settings"), settings_of(config)))
    throw Error(
        path + " was made from a folder whose config.json has another rope, rms_norm_eps, head size or sliding window");
}

// decoder.hpp gives its inputs and outputs.
class Model : public Module {
 public:
  explicit Model(const Config& config)
      : config_(config),
        table_(add<torshq::nn::Embedding>("embed_tokens", config.vocabulary, config.width)),
        blocks_(add<torshq::nn::ModuleList>("layers")),
        norm_(add<RMSNorm>("norm", config.width, config.eps)),
        head_(config.tied ? add<Linear>("lm_head", table_.weight())
                          : add<Linear>("lm_head", config.width, config.vocabulary, false)) {
    for (const std::int64_t window : config.windows) blocks_.append<Block>(config, window);
    add_buffer("settings", settings_of(config));
  }

 protected:
  Tensors forward_many(const Tensors& inputs) override {
    const Tensor positions = positions_among(inputs, blocks_.size());
    const Tensor angles =
        unsqueeze(positions, 1) * config_.rotation.frequencies(config_.head_width, positions.device());
    Tensors outputs = through_blocks(blocks_, table_(inputs[0]), {positions, cos(angles), sin(angles)}, inputs);
    outputs[0] = head_(norm_(outputs[0]));
    return outputs;
  }

 private:
  Config config_;
  torshq::nn::Embedding& table_;
  torshq::nn::ModuleList& blocks_;
  Module &norm_, &head_;
};

// With `in_place`, the blocks' matrices keep the file's dtype, and so stay in the mapped file. Each use then widens
// them.
inline std::shared_ptr<Model> load_float(const Config& config, const std::string& folder, bool in_place = false) {
  constexpr std::string_view kPrefix = "model.";
  const std::string whole = folder + "/model.safetensors", index = whole + ".index.json";
  torshq::TensorMap weights;
  for (const auto& [name, weight] :
       torshq::load_tensors(std::filesystem::exists(index) && !std::filesystem::exists(whole) ? index : whole)) {
    if (name.find("rotary_emb.inv_freq") != std::string::npos || (config.tied && name == "lm_head.weight")) continue;
    weights[name.substr(name.compare(0, kPrefix.size(), kPrefix) == 0 ? kPrefix.size() : 0)] = weight;
  }
  std::shared_ptr<Model> model = without_weights<Model>(config);
  for (const auto& [name, module] : model->named_modules()) {
    const auto given = weights.find(name + ".weight");
    const torshq::ShapesOnlyScope shapes_only;
    if (in_place && name.find("_proj") != std::string::npos && given != weights.end())
      module->to(given->second.dtype());
  }
  weights["settings"] = settings_of(config);
  model->load_state(weights);
  model->eval();
  return model;
}

}  // namespace llm
