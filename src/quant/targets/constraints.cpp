#include "quant/targets/constraints.hpp"

#include <algorithm>
#include <map>

#include "base/bytes.hpp"
#include "base/host.hpp"
#include "formats/number_format.hpp"

namespace torshq::detail {
namespace {

class LayerConstraints {
 public:
  LayerConstraints(const Precision& asked, const Layer& layer) : result{asked}, layer_(layer) {
    if (is_table()) now().activations = Scheme::float32();
    if (now().weights.is_float()) use_float_input("it has no product of integer inputs and float weights");
    if (now().activations.bits() > 8) use_float_input("its integer kernels take inputs of at most 8 bits");
    if (layer.is_recurrent) use_float_input("ONNX's recurrent ops take float inputs");
    if (now().weights.codes() == Scheme::Codes::affine) {
      const bool has_one_scale = now().weights.granularity() == Scheme::Granularity::tensor;
      use_weights((has_one_scale ? Scheme::per_tensor_symmetric : Scheme::per_channel_symmetric)(bits()),
                  "its integer kernels take weights without zero points");
    }
    if (has_groups()) use_weights(Scheme::per_group(bits(), group()), "it has only even levels under float scales");
    if (has_groups() && group() >= depth()) now().weights = Scheme::per_channel_symmetric(bits());
  }

  void for_onnxruntime() {
    if (has_groups() && (is_matrix() || is_table())) {
      int size = 16;
      while (size < 256 && 2 * size <= group()) size *= 2;
      use_groups_of(size, "its groups have 16, 32, 64, 128 or 256 weights");
    } else if (rounds_input() && !now().dynamic) {
      use_channels("it has groups only in matrices and embeddings");
    }
    if (now().dynamic && !is_matrix()) use_float_input("its dynamic ranges are fast only before a matrix");
    if (has_groups() && rounds_input()) {
      if (!now().dynamic || now().activations.bits() != 8)
        result.reasons.push_back("it rounds the input of groups as it runs, to 8 bits");
      now().dynamic = true;
      now().activations = Scheme::per_tensor_symmetric();
      return;
    }
    use_unsigned_input(now().dynamic ? 8 : now().activations.bits());
    avoid_saturation();
  }

  void for_openvino() {
    if (now().dynamic) use_float_input("it has no dynamic range that a file can ask for");
    if (has_groups() && is_matrix()) use_float_input("its groups take float inputs");
    if (rounds_input()) use_channels("its integer kernels have no groups");
    if (has_groups()) {
      int size = group();
      while (depth() % size != 0) --size;
      use_groups_of(size < std::min(group(), 16) ? 0 : size, "it refuses a short last group");
    }
    use_unsigned_input(now().activations.bits());
    avoid_saturation();
    // It pads each tap's channels, so its pairs are not the neighbours that were made safe.
    const std::int64_t channels = depth() / layer_.geometry.taps();
    const bool is_depthwise = channels == 1 && layer_.geometry.groups() == layer_.geometry.rows();
    const bool pairs_otherwise =
        layer_.geometry.slides() && (is_depthwise ? layer_.geometry.groups() == 1 : channels % 4 != 0);
    if (rounds_input() && bits() == 8 && pairs_otherwise) now().weights = NumberFormat::of(now().weights).scheme(7);
  }

  void for_tensorrt() {
    if (has_groups()) {
      const int size = group() >= 128 && depth() % 128 == 0 ? 128 : 64;
      use_groups_of(is_matrix() && bits() <= 4 && depth() % size == 0 ? size : 0,
                    "its groups are whole runs of 64 or 128 four-bit weights in a matrix");
    }
    if (has_groups()) use_float_input("its groups take float inputs");
    if (now().dynamic) use_float_input("it has no dynamic range for integers");
    if (layer_.geometry.kind == LayerKind::conv_transpose && layer_.geometry.groups() > 1)
      use_float_input("the scales of a grouped transposed convolution lie along no axis");
    if (!rounds_input()) return;
    if (now().activations.bits() != 8) result.reasons.push_back("its inputs have 8 bits");
    now().activations = Scheme::per_tensor_symmetric();
    now().pair_safe = false;  // a GPU adds in 32 bits
  }

  TargetPrecision result;

 private:
  Precision& now() { return result.precision; }
  int bits() const { return result.precision.weights.bits(); }
  int group() const { return result.precision.weights.group_size(); }
  std::int64_t depth() const { return layer_.geometry.depth(); }
  bool has_groups() const { return group() != 0; }
  bool rounds_input() const { return !result.precision.activations.is_float(); }
  bool is_table() const { return layer_.geometry.kind == LayerKind::embedding; }
  bool is_matrix() const { return layer_.geometry.is_plain_matrix() && !layer_.is_recurrent; }

  void use_weights(const Scheme& weights, const char* reason) {
    if (std::exchange(now().weights, weights) != weights) result.reasons.push_back(reason);
  }
  void use_channels(const char* reason) {
    if (has_groups()) use_groups_of(0, reason);
  }
  void use_groups_of(int size, const char* reason) {
    const bool is_whole_row = size == 0 || size >= depth();
    use_weights(is_whole_row ? Scheme::per_channel_symmetric(bits()) : Scheme::per_group(bits(), size), reason);
  }
  void use_float_input(const char* reason) {
    if (rounds_input()) result.reasons.push_back(reason);
    now().activations = Scheme::float32();
    now().dynamic = false;
  }
  void use_unsigned_input(int input_bits) {
    if (!rounds_input()) return;
    const Scheme affine = Scheme::per_tensor_affine(input_bits);
    if (std::exchange(now().activations, affine) != affine)
      result.reasons.push_back("its fast kernels take unsigned bytes");
  }
  void avoid_saturation() {
    if (rounds_input() && can_be_pair_safe(now().weights) && !std::exchange(now().pair_safe, true))
      result.reasons.push_back("without VNNI it adds pairs of products in 16 bits");
  }

  const Layer& layer_;
};

}  // namespace

TargetPrecision precision_for(Target target, const Precision& asked, const Layer& layer) {
  if (target == Target::torshq) return {asked};
  LayerConstraints constraints(asked, layer);
  if (target == Target::onnxruntime) constraints.for_onnxruntime();
  if (target == Target::openvino) constraints.for_openvino();
  if (target == Target::tensorrt) constraints.for_tensorrt();
  return constraints.result;
}

void warn_of_constraints(const Recipe& recipe, const LayerIndex& index) {
  const Target target = target_of(recipe);
  std::map<std::string, std::vector<std::string>> changed;
  for (std::size_t layer = 0; layer < index.size(); ++layer) {
    const TargetPrecision given = precision_for(target, recipe.precision_of(index[layer].name), index[layer]);
    std::string words;
    for (const char* reason : given.reasons) words += text(words.empty() ? ", since " : ", and ", reason);
    if (!words.empty()) changed[given.precision.name() + words].push_back(index[layer].name);
  }
  for (const auto& [change, names] : changed)
    warn(text("for ", target_name(target), " these layers are ", change, ": ", quoted_list(names)));
}

}  // namespace torshq::detail
