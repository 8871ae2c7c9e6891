// The config.json of a model of the Llama family.
#pragma once
#include <algorithm>

#include "../language/decoder.hpp"

namespace llm {

using namespace language;

// How far each pair of a head turns from one position to the next.
struct Rotation {
  std::string type = "default";
  float base = 10000, factor = 1;
  float low = 1, high = 4, first_context = 8192;  // of the type "llama3"

  // The older files have rope_theta beside rope_scaling, and the newer ones both in rope_parameters.
  explicit Rotation(const JsonObject& config) {
    const JsonObject given(config.has("rope_scaling")      ? config["rope_scaling"]
                           : config.has("rope_parameters") ? config["rope_parameters"]
                                                           : "{}");
    for (const JsonObject* source : {&config, &given}) {
      if (source->has("rope_theta")) base = source->real("rope_theta");
      if (source->has("partial_rotary_factor") && source->real("partial_rotary_factor") != 1)
        throw Error("a partial_rotary_factor is not supported");
    }
    for (const char* key : {"type", "rope_type"}) type = given.has(key) ? given.string(key) : type;
    if (type == "default") return;
    if (type != "linear" && type != "llama3")
      throw Error("the rope_type is \"" + type + "\", but only default, linear and llama3 are supported");
    factor = given.real("factor");
    if (type == "llama3") {
      low = given.real("low_freq_factor");
      high = given.real("high_freq_factor");
      first_context = given.real("original_max_position_embeddings");
    }
    if (!(factor > 0 && high > low))
      throw Error("the rope factor must be positive, and high_freq_factor above low_freq_factor");
  }

  // Llama 3 slows only the pairs that turn a few times, or less, within the context that it was first trained on.
  Tensor frequencies(std::int64_t width, torshq::Device device = torshq::Device::cpu()) const {
    const Tensor plain = torshq::rotary_frequencies(width, base, device);
    if (type != "llama3") return plain / factor;
    const Tensor kept = clamp((plain * (first_context / 6.283185307179586) - low) / (high - low), 0, 1);
    return plain * ((1 - kept) / factor + kept);
  }
};

struct Config : Decoder {
  explicit Config(const JsonObject& given) : family(family_of(given)), rotation(given) {
    given.require_value("hidden_act", "\"silu\"");
    if (given.has("quantization_config")) throw Error("it has a quantization_config, but float weights are needed");
    vocabulary = given.size("vocab_size");
    context = given.size("max_position_embeddings");
    blocks = given.size("num_hidden_layers", 1024);
    width = given.size("hidden_size");
    inner_width = given.size("intermediate_size");
    heads = given.size("num_attention_heads");
    key_heads = given.has("num_key_value_heads") ? given.size("num_key_value_heads") : heads;
    head_width = given.has("head_dim") ? given.size("head_dim") : family == "qwen3" ? 128 : width / heads;
    if (heads % key_heads != 0) throw Error("num_attention_heads is not a multiple of num_key_value_heads");
    if (head_width == 0 || head_width % 2 != 0)
      throw Error("a head's width must be even, but is " + std::to_string(head_width));
    if (given.has("rms_norm_eps")) eps = given.real("rms_norm_eps");
    tied = given.flag("tie_word_embeddings");
    output_bias = (family == "llama" || family == "qwen3") && given.flag("attention_bias");
    input_bias = output_bias || family == "qwen2";
    inner_bias = family == "llama" && given.flag("mlp_bias");
    read_windows(given);
  }
  static Config load(const std::string& folder) {
    return parse_file(folder + "/config.json", [](std::string_view json) { return Config(JsonObject(json)); });
  }

  std::string family;
  Rotation rotation;
  std::int64_t width = 0, inner_width = 0, heads = 0;
  float eps = 1e-6F;
  bool tied = false;
  bool input_bias = false, output_bias = false, inner_bias = false;  // of attention's projections, and the others
  std::vector<std::int64_t> windows;  // for each block: how many tokens one sees, or 0 for all

 private:
  static std::string family_of(const JsonObject& given) {
    std::string type = given.string("model_type");
    if (type != "llama" && type != "mistral" && type != "qwen2" && type != "qwen3")
      throw Error("model_type is \"" + type + "\", but only llama, mistral, qwen2 and qwen3 are supported");
    return type;
  }

  void read_windows(const JsonObject& given) {
    windows.resize(static_cast<std::size_t>(blocks));
    const bool slides = family == "mistral" || (family != "llama" && given.flag("use_sliding_window"));
    if (!slides || (given.mentions("sliding_window") && !given.has("sliding_window"))) return;
    const std::int64_t window = given.has("sliding_window") ? given.size("sliding_window") : 4096;
    const std::int64_t first = family == "mistral" ? 0
                               : given.has("max_window_layers")
                                   ? whole_number("max_window_layers", given["max_window_layers"], 0)
                                   : 28;
    const std::vector<std::string_view> types = json_list(given.has("layer_types") ? given["layer_types"] : "[]");
    for (std::size_t block = 0; block < windows.size(); ++block) {
      if (block < types.size() ? types[block] == "\"sliding_attention\"" : block >= static_cast<std::size_t>(first))
        windows[block] = window;
    }
  }
};

}  // namespace llm
