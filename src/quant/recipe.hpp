// What to do with each layer of a model.
#pragma once
#include <map>
#include <optional>
#include <string>
#include <tuple>

#include "formats/scheme.hpp"
#include "formats/target.hpp"

namespace torshq {

struct Precision {
  static Precision float32();
  static Precision weight_only(Scheme weights);

  Scheme weights = Scheme::per_channel_symmetric();
  // Of the layer's input: float32, or per tensor (symmetric from 2 bits). An embedding has no use for it.
  Scheme activations = Scheme::per_tensor_affine();
  bool dynamic = false;   // activation ranges are taken at run time, per row, or per image of a convolution
  bool pair_safe = true;  // 8-bit symmetric weights: a little SNR for the fastest kernel

  bool is_float() const { return weights.is_float() && activations.is_float(); }
  std::string name() const;  // short, for tables: "w8 channel, a8", "w4 group 32, a8 dynamic", "binary", "float32"
  bool operator==(const Precision& other) const;
  bool operator!=(const Precision& other) const { return !(*this == other); }
};

// What calibrate() does about the quantization error, without labels. They apply to layers with quantized weights,
// other than embeddings. An embedding that is tied to a head, with the same scheme, reads the head's repaired codes.
struct Repairs {
  static Repairs all() { return {true, true, true, true}; }

  // Rounds each weight so as to make up for those rounded before it (GPTQ), at the best of several multiples of the
  // scale, and takes the mean error out through the bias.
  bool rounding = false;
  // Fits each channel's scale and bias to the float layer's outputs, by least squares.
  bool refit = false;
  // Moves magnitude between the input's channels and the weight's columns (SmoothQuant).
  bool smoothing = false;
  // Evens out channel ranges between two layers that both ask for it, where one feeds only the other.
  bool equalization = false;
  // Takes the layers in turn, and rounds each towards the float model's outputs from the inputs that the quantized
  // layers before it give. It adds no bias. It holds a layer's inputs for all of the data, so all() leaves it out.
  bool following = false;
  // Mixes runs of up to 32 input channels by a Hadamard matrix, and the weight's columns alike, so that none stands
  // out. It costs a small float product, and the input's range is then taken at run time. all() leaves it out.
  bool rotation = false;

  bool any() const { return rounding || refit || smoothing || equalization || following || rotation; }
  std::string name() const;  // "rounding, refit", or "none"
  bool operator==(const Repairs& other) const;
  bool operator!=(const Repairs& other) const { return !(*this == other); }

  template <std::size_t kMember>  // a structured binding takes the first four
  const bool& get() const {
    return std::get<kMember>(std::tie(rounding, refit, smoothing, equalization));
  }
  template <std::size_t kMember>
  bool& get() {
    return std::get<kMember>(std::tie(rounding, refit, smoothing, equalization));
  }
};

// A name may hold the wildcards * and ?, as in "encoder.*.fc2". A layer's own name comes before them, and of two
// patterns the one with more other characters.
struct Recipe {
#if defined(__GNUC__) && __cplusplus < 202002L  // later standards allow an aggregate no such lines
  // A shared copy of these could come from a file that was built for a newer processor.
  Recipe() = default;
  [[gnu::always_inline]] Recipe(const Recipe&) = default;
  [[gnu::always_inline]] Recipe(Recipe&&) = default;
  [[gnu::always_inline]] Recipe& operator=(const Recipe&) = default;
  [[gnu::always_inline]] Recipe& operator=(Recipe&&) = default;
  ~Recipe() = default;
#endif

  Precision others;                              // for every layer not named below
  std::map<std::string, Precision> layers = {};  // "fc1", "layer2.0.conv1", "lstm:weight_hh"
  Range weight_range = Range::min_max;
  Range activation_range = Range::min_max;
  float percentile = 99.99F;  // for Range::percentile
  Repairs repairs = {};       // for every layer not named below
  std::map<std::string, Repairs> layer_repairs = {};
  // Of attention's products, which are float unless they are named here: "h.0.attn:scores", "*:values", "*". The keys
  // or the values are the weights, at per_channel_symmetric(2 to 8). Each token's range is always taken at run time.
  std::map<std::string, Precision> attention = {};
  std::optional<Target> target = {};  // none: torshq, unless the command writes an ONNX file
  // What passes between convolutions with static inputs is rounded to bytes for all its readers, such as a residual
  // sum, and not for the next layer alone. It trades a little accuracy for speed and memory. Only for torshq's target.
  bool byte_activations = false;

  const Precision& precision_of(const std::string& layer) const;
  const Repairs& repairs_of(const std::string& layer) const;
  Precision attention_of(const std::string& product) const;

  // A member that the text leaves out keeps its default, and one that is not known is an error.
  std::string json() const;
  static Recipe from_json(const std::string& text);
  void save(const std::string& path) const;
  static Recipe load(const std::string& path);

  bool operator==(const Recipe& other) const;
  bool operator!=(const Recipe& other) const { return !(*this == other); }

  template <std::size_t kMember>  // a structured binding takes the first seven
  const auto& get() const {
    return std::get<kMember>(
        std::tie(others, layers, weight_range, activation_range, percentile, repairs, layer_repairs));
  }
  template <std::size_t kMember>
  auto& get() {
    return std::get<kMember>(
        std::tie(others, layers, weight_range, activation_range, percentile, repairs, layer_repairs));
  }
};

namespace detail {
inline Target target_of(const Recipe& recipe) { return recipe.target.value_or(Target::torshq); }
bool name_matches(const std::string& pattern, const std::string& name);
bool gives_precision(const Recipe& recipe, const std::string& layer);  // other than by `others`
bool gives_attention(const Recipe& recipe, const std::string& product);
}  // namespace detail

}  // namespace torshq

template <>
struct std::tuple_size<torshq::Repairs> : std::integral_constant<std::size_t, 4> {};
template <std::size_t kMember>
struct std::tuple_element<kMember, torshq::Repairs> {
  using type = bool;
};

template <>
struct std::tuple_size<torshq::Recipe> : std::integral_constant<std::size_t, 7> {};
template <std::size_t kMember>
struct std::tuple_element<kMember, torshq::Recipe> {
  using type = std::remove_reference_t<decltype(std::declval<torshq::Recipe&>().get<kMember>())>;
};
