// Layers in QDQ form, as the integer kernels take them.
#include <map>
#include <set>

#include "base/half.hpp"
#include "formats/integer_layer.hpp"
#include "graph/layer_site.hpp"
#include "onnx/import/integer_inputs.hpp"
#include "onnx/import/rewrite/rewrite.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail::onnx {
namespace {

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
    const bool is_plain = shape.rank() == 2 || geometry.kind == LayerKind::convolution;
    WeightCodes codes;
    codes.bits = stored_.four_bits ? 4 : 8;
    Tensor scales = in_.constant(step_.inputs[1]);
    if (scales.numel() > 1) {
      const std::int64_t block = step_.integer_or("block_size", 0);
      const int axis = axis_among(step_.integer_or("axis", 1), shape.rank());
      const bool has_row_axis = geometry.kind == LayerKind::conv_transpose && geometry.groups() == 1 && block == 0;
      if (!is_plain && !has_row_axis) return std::nullopt;
      // Scales go with rows, and blocks run along them without crossing from one tap of a kernel to the next.
      if (axis != (!is_plain || transposed_ == (block == 0) ? 1 : 0)) return std::nullopt;
      if (block != 0 && shape.rank() > 2 && geometry.taps() > 1 && shape[1] % block != 0) return std::nullopt;
      codes.group_size = static_cast<int>(block);
    }
    if (!are_usable_scales(scales)) return std::nullopt;

    const bool blocked = codes.group_size != 0;
    const int middle = stored_.dtype() == DType::u8 ? 1 << (codes.bits - 1) : 0;
    Tensor zero_points = step_.input(2) != kNoSlot ? in_.constant(step_.input(2)).to(DType::f32) : zeros({});
    zero_points = expand(zero_points.numel() == 1 ? reshape(zero_points, {}) : zero_points, scales.shape()) - middle;
    const auto as_matrix = [&](const Tensor& x) { return blocked ? as_rows(x) : reshape(x, {-1, 1}); };
    Tensor centered = in_.constant(step_.inputs[0]).to(DType::i32) - middle;
    centered = is_plain ? as_rows(centered) : geometry.to_matrix(reshape(centered, geometry.weight_shape));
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

// With the weight at this input.
std::optional<LayerGeometry> geometry_of_layer(const Node& step, std::size_t position, const Shape& weight) {
  LayerGeometry geometry{LayerKind::linear, is_transposed(step) ? Shape{weight[1], weight[0]} : weight};
  if (step.is("MatMul")) geometry.kind = position == 0 ? LayerKind::matmul_left : LayerKind::matmul;
  if (step.is("Gather")) geometry.kind = LayerKind::embedding;
  if (step.is("Conv") || step.is("ConvTranspose")) {
    if (weight.rank() < 3 || weight.rank() > 4) return std::nullopt;
    geometry = {step.is("Conv") ? LayerKind::convolution : LayerKind::conv_transpose,
                {weight[0], weight[1], weight.rank() == 4 ? weight[2] : 1, weight[-1]}};
    geometry.conv.groups = window_size("group", step.integer_or("group", 1));
  }
  // Its weights are packed for its stride.
  if (const Attribute* strides = step.is("ConvTranspose") ? step.find("strides") : nullptr) {
    if (strides->integers.size() + 2 != weight.size()) return std::nullopt;
    for (int axis = 4 - weight.rank(); axis < 2; ++axis) {
      geometry.conv.window.size[axis] = window_size("a kernel's size", geometry.weight_shape[2 + axis]);
      geometry.conv.window.stride[axis] = window_size("a stride", strides->integers.end()[axis - 2]);
    }
  }
  return geometry.is_valid() && step.integer_or("axis", 0) == 0 ? std::optional(geometry) : std::nullopt;
}

class IntegerLayerFinder {
 public:
  explicit IntegerLayerFinder(Translation& in) : in_(in) {}

  void give_integer_weights(Translation::Entry& entry, std::size_t position) {
    const Slot weight = entry.step.inputs[position];
    if (!is_f32_constant(weight) || !entry.step.layers.empty()) return;
    const std::optional<LayerGeometry> geometry = geometry_of_layer(entry.step, position, in_.constant_shape(weight));
    if (!geometry) return;
    if (std::optional<Source> source = source_of(weight)) {
      const bool has_columns = is_transposed(entry.step) || geometry->kind == LayerKind::matmul;
      source->transposed = source->transposed != (has_columns && geometry->weight_shape.rank() == 2);
      attach(entry, position, *geometry, *source);
    } else if (const std::optional<Source> matrix = matrix_behind(weight, *geometry)) {
      attach(entry, position, *geometry, *matrix);
    }
  }

  // An embedding whose rows are picked as codes, and dequantized afterwards: with one scale, or each with its own.
  void give_integer_rows(Translation::Entry& entry) {
    Node dequantizer = entry.step;
    SpelledForm form(in_);
    const bool by_row = entry.is("Mul");
    if (by_row && !(form.matches(entry.step.outputs[0],
                                 "Mul(Sub(Float(p),Unsqueeze(Float(Gather(z,i)),e)),Unsqueeze(Gather(s,i),e))") &&
                    are_last_axes(in_, form['e'], 1)))
      return;
    const Translation::Entry* picked = in_.producer(by_row ? form['p'] : entry.step.inputs[0], "Gather");
    if (picked == nullptr || (by_row && picked->step.inputs[1] != form['i'])) return;
    if (by_row)
      dequantizer =
          standard_node("DequantizeLinear", {kNoSlot, form['s'], form['z']}, {}, {Attribute::of_integer("axis", 0)});
    dequantizer.inputs[0] = picked->step.inputs[0];
    if (dequantizer.integer_or("output_dtype", 0) > 1) return;
    for (const Slot& slot : dequantizer.inputs) {
      if (!in_.is_constant(slot) || in_.values[slot].replaceable) return;
      const Shape shape = in_.constant_shape(slot), codes = in_.constant_shape(dequantizer.inputs[0]);
      if (&slot == dequantizer.inputs.data() ? shape.rank() != 2 : shape != (by_row ? Shape{codes[0]} : Shape()))
        return;
    }
    Translation::Entry rows = *picked;
    rows.step.outputs = entry.step.outputs;
    if (const auto geometry = geometry_of_layer(rows.step, 0, in_.constant_shape(dequantizer.inputs[0])))
      attach(rows, 0, *geometry, as_stored({dequantizer, false}));
    if (!rows.step.layers.empty()) entry = std::move(rows);
  }

  // The weights [directions, gates, depth] at this input, if they are rows of dequantized matrices. Each product that
  // the node issues is a layer.
  void give_recurrent_weights(Translation::Entry& entry, std::size_t position) {
    Node& step = entry.step;
    const Translation::Entry* folded = in_.producer(step.inputs[position], "Reshape");
    if (folded == nullptr || !is_f32_constant(step.inputs[position])) return;
    const Shape shape = in_.constant_shape(step.inputs[position]);
    const Translation::Entry* joint = in_.producer(folded->step.inputs[0], "Concat");
    if (shape.rank() != 3 || shape.numel() == 0 || (joint != nullptr && joint->step.integer_or("axis", 1) != 0)) return;
    const std::int64_t gates = shape[1], depth = shape[2];
    const bool is_cut = position == 2 && entry.is("GRU") && step.integer_or("linear_before_reset", 0) == 0;
    const Tensor values = as_tensor(placeholder(shape, DType::f32, device_state(Device::cpu())));
    InputQuantization input;
    if (find_property(entry.source->metadata, kQuantizesInputs) != nullptr) input.mode = InputQuantization::Mode::whole;
    std::vector<LayerUse> uses;
    std::int64_t row = 0;
    for (Slot part : joint != nullptr ? joint->step.inputs : std::vector<Slot>{folded->step.inputs[0]}) {
      const Shape size = in_.constant_shape(part);
      Tensor factors;
      if (const Translation::Entry* smoothed = in_.producer(part, "Mul"); smoothed != nullptr && !source_of(part)) {
        factors = lasting(in_.constant(smoothed->step.inputs[1]));
        part = smoothed->step.inputs[0];
      }
      const std::optional<Source> source = source_of(part);
      if (!source || size.rank() != 2 || size[1] != depth || size != in_.constant_shape(part) || size[0] == 0) return;
      if (factors.defined() && (factors.shape() != Shape{depth} || !are_usable_scales(factors))) return;
      const auto all =
          DequantizedWeight(in_, source->dequantizer, source->transposed).codes_for({LayerKind::linear, size});
      for (std::int64_t first = 0, count = 0; first < size[0]; first += count, row += count) {
        count = is_cut && row % gates == 0 ? gates / 3 * 2 : gates - row % gates;
        if (!all || count == 0 || first + count > size[0]) return;
        WeightCodes codes = *all;
        for (Tensor* rows : {&codes.codes, &codes.scales, &codes.zeros}) {
          if (rows->defined() && rows->size(0) > 1) *rows = narrow(*rows, 0, first, count);
        }
        const LayerGeometry geometry{LayerKind::linear, {count, depth}};
        Layout view = without_idle_strides(Layout::dense(geometry.weight_shape));
        view.offset = row * depth;
        const IntegerForm form{geometry, input, std::make_shared<PackedWeights>(geometry, codes), factors};
        uses.push_back({name_for(entry, in_.values[source->dequantizer.inputs[0]].name), values, view,
                        std::make_shared<IntegerForm>(form)});
      }
    }
    step.layers.insert(step.layers.end(), uses.begin(), uses.end());
    step.inputs[position] = add_weight(values);
  }

 private:
  struct Source {
    Node dequantizer;
    bool transposed;
    bool quantizes_groups = false;
  };

  bool is_f32_constant(Slot slot) const {
    return in_.is_constant(slot) && in_.graph.constants[slot].dtype() == DType::f32;
  }

  // Behind a matrix's transpose too.
  std::optional<Source> source_of(Slot weight) const {
    if (!is_f32_constant(weight)) return std::nullopt;
    const Translation::Entry* turned = in_.producer(weight, "Transpose");
    if (turned != nullptr) {
      const Attribute* order = turned->step.find("perm");
      if (in_.constant_shape(weight).rank() != 2 || (order != nullptr && order->integers != Integers{1, 0}))
        return std::nullopt;
    }
    if (turned != nullptr) weight = turned->step.inputs[0];
    if (const std::optional<Node> spelled = spelled_dequantizer(weight))
      return as_stored({*spelled, turned != nullptr});
    const Translation::Entry* widened = in_.producer(weight, "DequantizeLinear");
    if (widened == nullptr || !widened->folded) return std::nullopt;
    const bool is_marked =
        widened->source != nullptr && find_property(widened->source->metadata, kQuantizesGroups) != nullptr;
    return as_stored({widened->step, turned != nullptr, is_marked});
  }

  // Signed codes as floats, times a scale for the whole or for each place along one axis.
  std::optional<Node> spelled_dequantizer(Slot weight) const {
    SpelledForm form(in_);
    if (!form.matches(weight, "Mul(Float(c),s)") || !in_.is_constant(form['c']) || in_.values[form['c']].replaceable ||
        in_.graph.constants[form['c']].dtype() != DType::i8)
      return std::nullopt;
    const Shape codes = in_.constant_shape(form['c']), spread = in_.constant_shape(form['s']);
    const std::int64_t axis =
        std::max_element(spread.begin(), spread.end()) - spread.begin() + codes.rank() - spread.rank();
    if (spread.rank() > codes.rank() || (spread.numel() != 1 && spread.numel() != codes[static_cast<int>(axis)]))
      return std::nullopt;
    return standard_node("DequantizeLinear", {form['c'], form['s']}, {}, {Attribute::of_integer("axis", axis)});
  }

  // Past a transpose of the codes, and their widening.
  Source as_stored(Source source) const {
    Node& step = source.dequantizer;
    const Translation::Entry* turned = in_.producer(step.inputs[0], "Transpose");
    if (const Attribute* order = turned != nullptr ? turned->step.find("perm") : nullptr;
        order != nullptr && order->integers == Integers{1, 0} && step.find("block_size") == nullptr) {
      step.inputs[0] = turned->step.inputs[0];
      step.attributes = {Attribute::of_integer("axis", step.integer_or("axis", 1) % 2 == 0 ? 1 : 0)};
      source.transposed = !source.transposed;
    }
    const Translation::Entry* cast = in_.producer(step.inputs[0], "Cast");
    const DType widened = in_.graph.constants[step.inputs[0]].dtype();
    if (cast != nullptr && (widened == DType::i8 || widened == DType::i32) &&
        in_.graph.constants[cast->step.inputs[0]].dtype() == DType::i8)
      step.inputs[0] = cast->step.inputs[0];
    return source;
  }

  // Where no axis of a weight runs along its scales, it is rearranged from the layer's matrix. The values prove that.
  std::optional<Source> matrix_behind(Slot weight, const LayerGeometry& geometry) const {
    Slot matrix = weight;
    for (int step = 0; step < 4; ++step) {
      for (const char* op : {"Reshape", "Transpose", "Gather"}) {
        if (const Translation::Entry* moved = in_.producer(matrix, op)) matrix = moved->step.inputs[0];
      }
    }
    const std::optional<Source> source = source_of(matrix);
    if (!source || geometry.kind == LayerKind::linear ||
        in_.constant_shape(matrix) != Shape{geometry.rows(), geometry.depth()})
      return std::nullopt;
    const Tensor wanted = geometry.to_matrix(reshape(in_.constant(weight), geometry.weight_shape));
    return equal(wanted, in_.constant(matrix)) ? source : std::nullopt;
  }

  Slot add_weight(const Tensor& values) {
    in_.values.emplace_back();
    return in_.graph.add_slot({values});
  }

  // The node's weight becomes a shape alone, with a layer on it.
  void attach(Translation::Entry& entry, std::size_t position, const LayerGeometry& geometry, const Source& source) {
    Node& step = entry.step;
    const Node& dequantizer = source.dequantizer;
    const std::string form = text(dequantizer.integer_or("axis", 1), ' ', dequantizer.integer_or("block_size", 0), ' ',
                                  source.transposed ? 't' : ' ', geometry.groups(), ' ', geometry.taps(),
                                  geometry.slides() ? layer_kind_name(geometry.kind) : "");
    std::shared_ptr<const PackedWeights>& packed = packed_[{dequantizer.inputs, form}];
    if (packed == nullptr) {
      const auto codes = DequantizedWeight(in_, dequantizer, source.transposed).codes_for(geometry);
      if (!codes) return;
      packed = std::make_shared<PackedWeights>(geometry, *codes);
    }
    const Shape shape = geometry.slides() ? in_.constant_shape(step.inputs[position]) : geometry.weight_shape;
    const int dynamic_axes = geometry.slides()                                                        ? shape.rank() - 1
                             : geometry.dynamic_axes(Shape::kMaxRank) == 1U << (Shape::kMaxRank - 1U) ? 1
                                                                                                      : 0;
    InputQuantization input;
    if (source.quantizes_groups && geometry.is_plain_matrix()) {
      const int group = packed->matrix().group_size;
      input = {group != 0 ? InputQuantization::Mode::groups : InputQuantization::Mode::dynamic,
               CodeRange::of_input(Scheme::per_tensor_symmetric()),
               {},
               group};
    } else if (!entry.is("Gather")) {
      input = take_quantized_input(in_, step.inputs[1 - position], dynamic_axes);
    }
    // Calls of one weight that quantize their inputs alike are one layer, as the steps of an unrolled LSTM are.
    std::string kind = text(layer_kind_name(geometry.kind), shape, static_cast<int>(input.mode), ' ', input.codes.lo,
                            ' ', input.codes.hi, ' ', input.codes.center);
    if (input.grid.scale.defined())
      kind += text(' ', bit_cast<std::uint32_t>(input.grid.scale.item()), ' ', input.grid.zero.item());
    auto& [use, slot] = layers_[{packed.get(), kind}];
    if (use.form == nullptr) {
      const Tensor values = as_tensor(placeholder(shape, DType::f32, device_state(Device::cpu())));
      use = {name_for(entry, in_.values[dequantizer.inputs[0]].name), values,
             without_idle_strides(Layout::dense(geometry.weight_shape)),
             std::make_shared<IntegerForm>(IntegerForm{geometry, input, packed})};
      slot = add_weight(values);
    }
    step.layers = {use};
    if (entry.is(":linear")) step.attributes[0].integers = {0};  // "transposed"
    step.inputs[position] = slot;
  }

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
  std::map<std::pair<std::vector<Slot>, std::string>, std::shared_ptr<const PackedWeights>> packed_;
  std::map<std::pair<const PackedWeights*, std::string>, std::pair<LayerUse, Slot>> layers_;
  std::set<std::string> names_;
};

}  // namespace

void recognise_integer_layers(Translation& translation) {
  IntegerLayerFinder finder(translation);
  for (Translation::Entry& entry : translation.entries) {
    if (!entry.runs()) continue;
    if (entry.is(":linear") || entry.is("Conv") || entry.is("ConvTranspose") || entry.is("MatMul"))
      finder.give_integer_weights(entry, 1);
    if (entry.is("Gather") || entry.is("MatMul")) finder.give_integer_weights(entry, 0);
    if (entry.is("DequantizeLinear") || entry.is("Mul")) finder.give_integer_rows(entry);
    for (std::size_t position = 1; position < 3 && (entry.is("RNN") || entry.is("GRU") || entry.is("LSTM")); ++position)
      finder.give_recurrent_weights(entry, position);
  }
}

}  // namespace torshq::detail::onnx
