// Layers in QDQ form, as the integer kernels take them.
#include <map>
#include <set>
#include <tuple>
#include "formats/integer_layer.hpp"
#include "onnx/import/importer.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"

#include "graph/layer_site.hpp"

namespace torshq::detail::onnx {
namespace {

bool holds_codes(const GraphValue& operand) { return operand.dtype() == DType::i8 || operand.dtype() == DType::u8; }

bool are_usable_scales(const Tensor& scales) {
  return all(logical_and(scales >= kSmallestScale, scales <= kLargestScale)).item<bool>();
}

// The weight [rows, channels, ...] that a DequantizeLinear of constants gives, if the kernels can hold it.
class DequantizedWeight {
 public:
  DequantizedWeight(const Translation& in, const Node& step, bool transposed)
      : in_(in), step_(step), stored_(in.graph.constants[step.inputs[0]]), transposed_(transposed) {}

  std::optional<WeightCodes> codes_for(const LayerGeometry& geometry) const {
    const Shape shape = stored_.shape();
    if (!holds_codes(stored_) || in_.graph.constants[step_.inputs[1]].dtype() != DType::f32) return std::nullopt;
    WeightCodes codes;
    codes.bits = stored_.four_bits ? 4 : 8;
    Tensor scales = in_.constant(step_.inputs[1]);
    if (scales.numel() > 1) {
      const std::int64_t block = step_.integer_or("block_size", 0);
      const int axis = axis_among(step_.integer_or("axis", 1), shape.rank());
      // Scales go with rows, and blocks run along them without crossing from one tap of a kernel to the next.
      if (axis != (transposed_ == (block == 0) ? 1 : 0)) return std::nullopt;
      if (block != 0 && geometry.taps() > 1 && shape[1] % block != 0) return std::nullopt;
      codes.group_size = static_cast<int>(block);
    }
    if (!are_usable_scales(scales)) return std::nullopt;

    const bool blocked = codes.group_size != 0;
    const int middle = stored_.dtype() == DType::u8 ? 1 << (codes.bits - 1) : 0;
    Tensor zero_points = step_.input(2) != kNoSlot ? in_.constant(step_.input(2)).to(DType::f32) : zeros({});
    zero_points = expand(zero_points.numel() == 1 ? reshape(zero_points, {}) : zero_points, scales.shape()) - middle;
    const auto as_matrix = [&](const Tensor& x) { return blocked ? as_rows(x) : reshape(x, {-1, 1}); };
    Tensor centered = as_rows(in_.constant(step_.inputs[0]).to(DType::i32) - middle);
    codes.scales = as_matrix(scales);
    if (any(zero_points != 0).item<bool>()) codes.zeros = as_matrix(zero_points);
    if (blocked && codes.zeros.defined()) {
      // Groups have no zero points, but a 4-bit code less its zero point fits a byte.
      if (!stored_.four_bits) return std::nullopt;
      const Tensor spread = flatten(expand(unsqueeze(codes.zeros, 2), {-1, -1, codes.group_size}), 1);
      centered = centered - slice(spread, 1, 0, centered.size(1)).to(DType::i32);
      codes.zeros = {};
      codes.bits = 8;
    }
    codes.codes = centered.to(DType::i8);
    return codes;
  }

 private:
  // With the channels last, as a convolution's rows are.
  Tensor as_rows(const Tensor& x) const {
    if (x.rank() == 2) return transposed_ ? transpose(x, 0, 1) : x;
    return flatten(transpose(flatten(x, 2), 1, 2), 1);
  }

  const Translation& in_;
  const Node& step_;
  const GraphValue& stored_;
  bool transposed_;
};

// The one scale and zero point of a QuantizeLinear or a DequantizeLinear.
struct TensorGrid {
  static std::optional<TensorGrid> of(const Translation& in, const Translation::Entry* entry) {
    if (entry == nullptr) return std::nullopt;
    const auto single = [&](Slot slot) {
      const Numbers* known = in.graph.constants[slot].known.get();
      return known != nullptr && known->values.size() == 1 ? known : nullptr;
    };
    const Numbers* scale = single(entry->step.inputs[1]);
    if (scale == nullptr || scale->dtype != DType::f32) return std::nullopt;
    const double step = scale->values[0].real();
    if (!(step >= kSmallestScale && step <= kLargestScale)) return std::nullopt;
    if (entry->step.input(2) == kNoSlot) {
      // Then only a QuantizeLinear says what the codes are.
      const Translation::Entry* source =
          entry->is("QuantizeLinear") ? entry : in.producer(entry->step.inputs[0], "QuantizeLinear");
      if (source == nullptr || source->step.input(2) != kNoSlot) return std::nullopt;
      const auto type = static_cast<Element>(source->step.integer_or("output_dtype", 0));
      return TensorGrid{step, 0, holding_dtype(type) == DType::i8, element_bits(type) == 4};
    }
    const GraphValue& zero = in.graph.constants[entry->step.input(2)];
    if (single(entry->step.input(2)) == nullptr || !holds_codes(zero)) return std::nullopt;
    return TensorGrid{step, zero.known->values[0].real(), zero.dtype() == DType::i8, zero.four_bits};
  }

  bool operator==(const TensorGrid& other) const {
    return scale == other.scale && zero == other.zero && is_signed == other.is_signed && four_bits == other.four_bits;
  }

  // The kernels' codes are unsigned, so signed ones move up by 128.
  InputQuantization as_input() const {
    const float count = four_bits ? 16 : 256;
    InputQuantization input;
    input.mode = InputQuantization::Mode::fixed;
    input.codes.lo = is_signed ? 128 - count / 2 : 0;
    input.codes.hi = input.codes.lo + count - 1;
    input.grid = {lasting(full({}, scale)), lasting(full({}, is_signed ? zero + 128 : zero))};
    return input;
  }

  double scale, zero;
  bool is_signed, four_bits;
};

// Dequantized values come back to their codes exactly, so the layer can quantize its input again. Better still, it
// takes what was quantized.
InputQuantization take_quantized_input(const Translation& in, Slot& x) {
  const Translation::Entry* widened = in.producer(x, "DequantizeLinear");
  const std::optional<TensorGrid> grid = TensorGrid::of(in, widened);
  if (!grid || widened->step.integer_or("output_dtype", 0) > 1) return {};
  const Translation::Entry* narrowed = in.producer(widened->step.inputs[0], "QuantizeLinear");
  if (TensorGrid::of(in, narrowed) == grid) x = narrowed->step.inputs[0];
  return grid->as_input();
}

std::optional<LayerGeometry> geometry_of_layer(const Translation::Entry& entry, const Shape& weight) {
  const Node& step = entry.step;
  if (weight.numel() == 0) return std::nullopt;
  if (entry.is(":linear"))
    return LayerGeometry{LayerKind::linear, is_transposed(step) ? Shape{weight[1], weight[0]} : weight};
  if (entry.is("Gather")) {
    if (weight.rank() != 2 || step.integer_or("axis", 0) != 0) return std::nullopt;
    return LayerGeometry{LayerKind::embedding, weight};
  }
  const std::int64_t groups = step.integer_or("group", 1);
  if (weight.rank() < 3 || weight.rank() > 4 || groups < 1 || weight[0] % groups != 0) return std::nullopt;
  LayerGeometry geometry{LayerKind::convolution,
                         {weight[0], weight[1], weight.rank() == 4 ? weight[2] : 1, weight[-1]}};
  geometry.conv.groups = static_cast<std::int32_t>(groups);
  return geometry;
}

class IntegerLayerFinder {
 public:
  explicit IntegerLayerFinder(Translation& in) : in_(in) {}

  // The node's weight becomes a shape alone, with a layer on it.
  void give_integer_weights(Translation::Entry& entry) {
    Node& step = entry.step;
    Slot& weight = step.inputs[entry.is("Gather") ? 0 : 1];
    const Translation::Entry* widened = in_.producer(weight, "DequantizeLinear");
    if (widened == nullptr || !widened->folded || in_.graph.constants[weight].dtype() != DType::f32) return;
    const std::optional<LayerGeometry> geometry = geometry_of_layer(entry, in_.constant_shape(weight));
    if (!geometry) return;
    std::shared_ptr<const PackedWeights>& packed = packed_[{weight, is_transposed(step), geometry->groups()}];
    if (packed == nullptr) {
      const auto codes = DequantizedWeight(in_, widened->step, is_transposed(step)).codes_for(*geometry);
      if (!codes) return;
      packed = std::make_shared<PackedWeights>(*geometry, *codes);
    }
    const InputQuantization input =
        entry.is("Gather") ? InputQuantization() : take_quantized_input(in_, step.inputs[0]);
    const Shape shape = entry.is("Conv") ? in_.constant_shape(weight) : geometry->weight_shape;
    const Tensor values = as_tensor(placeholder(shape, DType::f32, device_state(Device::cpu())));
    step.layers = {{name_for(entry, in_.values[widened->step.inputs[0]].name), values,
                    without_idle_strides(Layout::dense(geometry->weight_shape)),
                    std::make_shared<IntegerForm>(IntegerForm{*geometry, input, packed})}};
    if (entry.is(":linear")) step.attributes[0].integers = {0};  // "transposed"
    weight = in_.graph.add_slot({values});
    in_.values.emplace_back();
  }

 private:
  // Quantizers call the codes of "fc.weight" "fc.weight_quantized".
  std::string name_for(const Translation::Entry& entry, const std::string& codes) {
    std::string plain = codes.substr(0, codes.rfind("_quantized"));
    const std::size_t suffix = plain.rfind(".weight");
    plain = suffix != std::string::npos ? plain.substr(0, suffix) : traced_module_path(*entry.source);
    if (plain.empty()) plain = entry.step.name.empty() ? codes : entry.step.name;
    std::string name = plain;
    for (int repeat = 2; !names_.insert(name).second; ++repeat) name = text(plain, '#', repeat);
    return name;
  }

  Translation& in_;
  std::map<std::tuple<Slot, bool, std::int64_t>, std::shared_ptr<const PackedWeights>> packed_;
  std::set<std::string> names_;
};

}  // namespace

void recognise_integer_layers(Translation& translation) {
  IntegerLayerFinder finder(translation);
  for (Translation::Entry& entry : translation.entries) {
    if (entry.runs() && (entry.is(":linear") || entry.is("Conv") || entry.is("Gather")))
      finder.give_integer_weights(entry);
  }
}

}  // namespace torshq::detail::onnx
