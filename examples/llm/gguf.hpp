// A model as llama.cpp names it and lays it out.
#pragma once
#include "gguf_file.hpp"
#include "model.hpp"
#include "tokenizer.hpp"

namespace llm {

struct GgufType {
  static constexpr std::int64_t kBlock = 32;

  static GgufType named(const std::string& name) {
    using torshq::Scheme;
    if (name == "f16") return {Scheme::float32(), 1, 1};
    if (name == "q8_0") return {Scheme::signed_groups(8), 8, 7};
    if (name == "q5_0") return {Scheme::signed_groups(5), 6, 8};
    if (name == "q4_0") return {Scheme::signed_groups(4), 2, 2};
    if (name == "iq4_nl") return {Scheme::uneven_groups(4), 20, 25};
    throw Error("--type must be q8_0, q5_0, q4_0, iq4_nl or f16, but is '" + name + "'");
  }

  torshq::Scheme scheme;
  std::uint32_t of_tensor, of_file;
};

// Asked before the long work.
inline void require_fit_for_gguf(const Config& config, const GgufType& type) {
  for (const std::int64_t width : {config.width, config.inner_width, config.heads * config.head_width}) {
    if (!type.scheme.is_float() && width % GgufType::kBlock != 0)
      throw Error("GGUF's blocks hold 32 weights, but this model has rows of " + std::to_string(width));
  }
  if (config.family.rfind("qwen", 0) == 0 && (config.output_bias || config.rotation.type == "llama3"))
    throw Error("llama.cpp has no " + config.family + " with attention_bias or the rope_type llama3");
}

class GgufModel {
 public:
  // `state` is the float model's, or that of a converted one whose layers have this type, or 8 bits.
  GgufModel(const Config& config, const GgufType& type, torshq::TensorMap state)
      : config_(config),
        type_(type),
        state_(std::move(state)),
        architecture_(config.family == "mistral" ? "llama" : config.family) {}

  void save(const Tokenizer& tokenizer, const std::string& name, const std::string& path) {
    file_.set("general.architecture", architecture_);
    file_.set("general.name", name);
    file_.set("general.file_type", type_.of_file);
    file_.set("general.quantization_version", std::uint32_t{2});
    describe_sizes();
    describe(tokenizer);
    add_tensors();
    file_.save(path);
  }

 private:
  void describe_sizes() {
    // llama.cpp gives these families no sliding window, so it is right only within one.
    std::int64_t context = config_.context;
    for (const std::int64_t window : config_.windows) context = window > 0 ? std::min(context, window) : context;
    const std::pair<const char*, std::int64_t> sizes[] = {{".vocab_size", config_.vocabulary},
                                                          {".context_length", context},
                                                          {".block_count", config_.blocks},
                                                          {".embedding_length", config_.width},
                                                          {".feed_forward_length", config_.inner_width},
                                                          {".attention.head_count", config_.heads},
                                                          {".attention.head_count_kv", config_.key_heads},
                                                          {".attention.key_length", config_.head_width},
                                                          {".attention.value_length", config_.head_width},
                                                          {".rope.dimension_count", config_.head_width}};
    for (const auto& [key, size] : sizes) file_.set(architecture_ + key, static_cast<std::uint32_t>(size));
    file_.set(architecture_ + ".attention.layer_norm_rms_epsilon", config_.eps);
    file_.set(architecture_ + ".rope.freq_base", config_.rotation.base);
    if (config_.rotation.type != "linear") return;
    file_.set(architecture_ + ".rope.scaling.type", config_.rotation.type);
    file_.set(architecture_ + ".rope.scaling.factor", config_.rotation.factor);
  }

  void describe(const Tokenizer& tokenizer) {
    Tokenizer::Description given = tokenizer.description();
    if (tokenizer.size() > config_.vocabulary) throw Error("the tokenizer has more tokens than the model's vocab_size");
    given.entries.resize(static_cast<std::size_t>(config_.vocabulary));
    std::vector<std::string> spellings;
    std::vector<std::int32_t> kinds;
    std::vector<float> scores;
    const std::string key = "tokenizer.ggml.";
    for (const Tokenizer::Description::Entry& entry : given.entries) {
      const auto token = static_cast<std::uint32_t>(spellings.size());
      if (entry.kind == Tokenizer::Description::unknown) file_.set(key + "unknown_token_id", token);
      spellings.push_back(entry.spelling.empty() ? "[PAD" + std::to_string(token) + "]" : entry.spelling);
      kinds.push_back(entry.kind);
      scores.push_back(entry.score);
    }
    file_.set(key + "model", std::string(given.words.empty() ? "llama" : "gpt2"));
    file_.set(key + "pre", given.words.empty() ? "default" : given.words);
    file_.set(key + "tokens", spellings);
    file_.set(key + "token_type", kinds);
    given.words.empty() ? file_.set(key + "scores", scores) : file_.set(key + "merges", given.merges);
    file_.set(key + "add_space_prefix", given.adds_blank);
    file_.set(key + "add_bos_token", !tokenizer.opening().empty());
    file_.set(key + "bos_token_id",
              static_cast<std::uint32_t>(given.start >= 0 ? given.start : tokenizer.end_of_text()));
    file_.set(key + "eos_token_id", static_cast<std::uint32_t>(tokenizer.end_of_text()));
    if (!given.chat_template.empty()) file_.set("tokenizer.chat_template", given.chat_template);
  }

  void add_tensors() {
    const std::int64_t width = config_.width, inner = config_.inner_width;
    const std::int64_t queries = config_.heads * config_.head_width, keys = config_.key_heads * config_.head_width;
    if (config_.rotation.type == "llama3") {
      const Tensor plain = torshq::rotary_frequencies(config_.head_width, config_.rotation.base);
      add_floats("rope_freqs.weight", plain / config_.rotation.frequencies(config_.head_width));
    }
    add_layer("token_embd", "embed_tokens", {config_.vocabulary, width});
    for (std::int64_t block = 0; block < config_.blocks; ++block) {
      const std::string theirs = "blk." + std::to_string(block), ours = "layers." + std::to_string(block);
      const auto add_norm = [&](const char* name, const char* module) {
        const auto found = state_.find(ours + module + ".weight");
        if (found != state_.end()) add_floats(theirs + name + ".weight", found->second);
      };
      add_norm(".attn_norm", ".input_layernorm");
      add_layer(theirs + ".attn_q", ours + ".self_attn.q_proj", {queries, width}, architecture_ == "llama");
      add_layer(theirs + ".attn_k", ours + ".self_attn.k_proj", {keys, width}, architecture_ == "llama");
      add_layer(theirs + ".attn_v", ours + ".self_attn.v_proj", {keys, width});
      add_norm(".attn_q_norm", ".self_attn.q_norm");
      add_norm(".attn_k_norm", ".self_attn.k_norm");
      add_layer(theirs + ".attn_output", ours + ".self_attn.o_proj", {width, queries});
      add_norm(".ffn_norm", ".post_attention_layernorm");
      add_layer(theirs + ".ffn_gate", ours + ".mlp.gate_proj", {inner, width});
      add_layer(theirs + ".ffn_up", ours + ".mlp.up_proj", {inner, width});
      add_layer(theirs + ".ffn_down", ours + ".mlp.down_proj", {width, inner});
    }
    add_floats("output_norm.weight", state_.at("norm.weight"));
    if (!config_.tied) add_layer("output", "lm_head", {config_.vocabulary, width});
  }

  // For Llama, llama.cpp turns neighbours, where the published weights turn the two halves of a head.
  Tensor in_their_order(const Tensor& rows, bool turns) const {
    return turns ? flatten(transpose(unflatten(rows, 0, {-1, 2, config_.head_width / 2}), 1, 2), 0, 2) : rows;
  }

  static std::vector<std::uint16_t> half_bits(const Tensor& values) {
    std::vector<std::uint16_t> bits(static_cast<std::size_t>(values.numel()));
    values.to(torshq::DType::f16).copy_to(bits.data());
    return bits;
  }

  template <class Number>
  static std::string bytes_of(const std::vector<Number>& numbers) {
    std::string bytes;
    for (const Number number : numbers) GgufFile::put(bytes, number);
    return bytes;
  }

  // A block is its scale, with 5 bits the top bit of each code, and then bytes that each hold codes j and j + 16.
  // `fields` has the codes as the model file does: one stream, in two's complement.
  static std::string blocks_of(const std::vector<std::uint8_t>& fields, const std::vector<std::uint16_t>& scales,
                               unsigned bits) {
    std::string bytes;
    for (std::size_t block = 0; block < scales.size(); ++block) {
      const std::uint8_t* const own = &fields[4 * bits * block];
      GgufFile::put(bytes, scales[block]);
      if (bits == 8) {
        bytes.append(own, own + GgufType::kBlock);
        continue;
      }
      const auto from_least = [&](unsigned at) {
        const unsigned both = own[at * bits / 8] + 256U * own[(at * bits + bits - 1) / 8];
        return (both >> at * bits % 8 & ((1U << bits) - 1)) ^ 1U << (bits - 1);
      };
      std::uint32_t tops = 0;
      for (unsigned at = 0; at < GgufType::kBlock; ++at) tops |= from_least(at) >> 4U << at;
      if (bits == 5) GgufFile::put(bytes, tops);
      for (unsigned at = 0; at < 16; ++at)
        bytes += static_cast<char>((from_least(at) & 15U) | from_least(at + 16) << 4U);
    }
    return bytes;
  }

  void add_floats(const std::string& name, const Tensor& values) {
    file_.add(name, values.shape(), 0, 4 * values.numel(), [values] { return bytes_of(values.to_vector()); });
  }

  void add_layer(const std::string& name, const std::string& layer, const torshq::Shape& shape, bool turns = false) {
    if (type_.scheme.is_float()) {
      file_.add(name + ".weight", shape, type_.of_tensor, 2 * shape.numel(), [this, layer, turns] {
        return bytes_of(half_bits(in_their_order(state_.at(layer + ".weight"), turns)));
      });
    } else {
      const Tensor fields = state_.at(layer + "/codes"), scales = state_.at(layer + "/weight_scale");
      const auto bits = static_cast<unsigned>(8 * fields.numel() / shape.numel());
      const GgufType type = bits == 8 ? GgufType::named("q8_0") : type_;
      file_.add(name + ".weight", shape, type.of_tensor, fields.numel() + 2 * scales.numel(),
                [this, fields, scales, bits, turns] {
                  const Tensor rows = in_their_order(reshape(fields, {scales.size(0), -1}), turns);
                  return blocks_of(rows.to_vector<std::uint8_t>(), half_bits(in_their_order(scales, turns)), bits);
                });
    }
    if (state_.count(layer + ".bias") != 0)
      add_floats(name + ".bias", in_their_order(state_.at(layer + ".bias"), turns));
  }

  const Config& config_;
  GgufType type_;
  torshq::TensorMap state_;
  std::string architecture_;
  GgufFile file_;
};

}  // namespace llm
