// Layers in QDQ form, as the integer kernels take them.
#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "base/half.hpp"
#include "formats/integer_layer.hpp"
#include "graph/layer_site.hpp"
#include "onnx/import/rewrite/rewrite.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"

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
      if (block != 0 && shape.rank() > 2 && geometry.taps() > 1 && shape[1] % block != 0) return std::nullopt;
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

// Matches nested calls, as in "Mul(a,Add(b,1))", of nodes with no attributes. Each letter stands for one slot.
class SpelledForm {
 public:
  explicit SpelledForm(const Translation& in) : in_(in) {}

  bool matches(Slot slot, std::string_view form) {
    const std::map<char, Slot> before = slots_;
    if (take(slot, form)) return true;
    slots_ = before;
    return false;
  }
  Slot operator[](char letter) { return slots_[letter]; }
  // NaN unless it is a constant with no axes.
  double number(Slot slot) const {
    const Numbers* known = in_.graph.constants[slot].known.get();
    return known != nullptr && known->shape.empty() ? known->values[0].real() : std::nan("");
  }

 private:
  bool take(Slot slot, std::string_view& form) {
    const std::string word(form.substr(0, form.find_first_of("(,)")));
    form.remove_prefix(word.size());
    if (word.size() == 1)
      return word[0] <= '9' ? number(slot) == word[0] - '0' : slots_.emplace(word[0], slot).first->second == slot;
    const Translation::Entry* entry = in_.producer(slot, word == "Float" ? "Cast" : word.c_str());
    if (entry == nullptr || (word == "Float" ? entry->step.integer_or("to", 0) != 1 : !entry->step.attributes.empty()))
      return false;
    for (const Slot input : entry->step.inputs) {
      if (form[0] == ')') return false;
      form.remove_prefix(1);
      if (!take(input, form)) return false;
    }
    const bool ends = form[0] == ')';
    form.remove_prefix(1);
    return ends;
  }

  const Translation& in_;
  std::map<char, Slot> slots_;
};

// Whether the constant lists the last `count` axes.
bool are_last_axes(const Translation& in, Slot slot, std::int64_t count) {
  const Numbers* axes = in.graph.constants[slot].known.get();
  if (axes == nullptr || axes->shape != Shape{count}) return false;
  return std::all_of(axes->values.begin(), axes->values.end(), [&](Scalar axis) { return axis.integer() == -count--; });
}

// A range for each sample, over its last `axes` axes, as save_onnx() spells it out.
InputQuantization take_dynamic_input(const Translation& in, Slot& x, int axes) {
  SpelledForm form(in);
  if (!form.matches(x, "Mul(Sub(Clip(Add(Round(Div(x,s)),z),l,h),z),s)") ||
      !form.matches(form['s'], "Where(Equal(t,0),1,Clip(t,i,j))"))
    return {};
  const bool affine = form.matches(form['z'], "Round(Div(b,s))");
  if (!form.matches(form['t'], affine ? "Div(Add(a,b),n)" : "Div(Max(a,b),n)") ||
      !form.matches(form['a'], "Max(ReduceMax(x,r),0)") || !form.matches(form['b'], "Neg(Min(ReduceMin(x,r),0))"))
    return {};
  const auto number = [&](char letter) { return static_cast<float>(form.number(form[letter])); };
  const CodeRange codes{number('l'), number('h'), affine, affine ? 0 : number('z')};
  const bool is_usual =
      codes.steps() >= 1 && codes.hi <= 255 && codes.hi == std::floor(codes.hi) &&
      (affine ? codes.lo == 0
              : codes.center == 128 && codes.lo >= 0 && codes.lo <= 128 && codes.lo == std::floor(codes.lo));
  if (!is_usual || number('n') != codes.steps() || number('i') != kSmallestScale || number('j') != kLargestScale ||
      !are_last_axes(in, form['r'], axes))
    return {};
  x = form['x'];
  return {InputQuantization::Mode::dynamic, codes};
}

// Dequantized values come back to their codes exactly, so the layer can quantize its input again. Better still, it
// takes what was quantized.
InputQuantization take_quantized_input(const Translation& in, Slot& x, int dynamic_axes) {
  const Translation::Entry* widened = in.producer(x, "DequantizeLinear");
  if (widened == nullptr) return take_dynamic_input(in, x, dynamic_axes);
  if (const Translation::Entry* measured = in.producer(widened->step.inputs[0], "DynamicQuantizeLinear");
      measured != nullptr && measured->step.outputs == widened->step.inputs && measured->step.outputs.size() == 3 &&
      widened->step.integer_or("output_dtype", 0) <= 1) {
    x = measured->step.inputs[0];
    return {InputQuantization::Mode::whole, {}};
  }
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

  void give_integer_weights(Translation::Entry& entry) {
    const Slot weight = entry.step.inputs[entry.is("Gather") ? 0 : 1];
    if (!is_f32_constant(weight)) return;
    if (const std::optional<Source> source = source_of(weight, entry.is("Conv")))
      attach(entry, *source->dequantizer, in_.constant_shape(weight), source->transposed != is_transposed(entry.step));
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
    attach(rows, dequantizer, in_.constant_shape(dequantizer.inputs[0]), false);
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
      if (const Translation::Entry* smoothed = in_.producer(part, "Mul")) {
        factors = lasting(in_.constant(smoothed->step.inputs[1]));
        part = smoothed->step.inputs[0];
      }
      const std::optional<Source> source = source_of(part, false);
      if (!source || size.rank() != 2 || size[1] != depth || size != in_.constant_shape(part) || size[0] == 0) return;
      if (factors.defined() && (factors.shape() != Shape{depth} || !are_usable_scales(factors))) return;
      const auto all =
          DequantizedWeight(in_, *source->dequantizer, source->transposed).codes_for({LayerKind::linear, size});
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
        uses.push_back({name_for(entry, in_.values[source->dequantizer->inputs[0]].name), values, view,
                        std::make_shared<IntegerForm>(form)});
      }
    }
    step.layers.insert(step.layers.end(), uses.begin(), uses.end());
    step.inputs[position] = add_weight(values);
  }

 private:
  struct Source {
    const Node* dequantizer;
    bool transposed;
  };

  bool is_f32_constant(Slot slot) const {
    return in_.is_constant(slot) && in_.graph.constants[slot].dtype() == DType::f32;
  }

  // Behind a matrix's transpose too. A convolution's blocks are those of its matrix, which has the channels last.
  std::optional<Source> source_of(Slot weight, bool is_kernel) const {
    const Translation::Entry* turned = in_.producer(weight, "Transpose");
    if (!is_f32_constant(weight)) return std::nullopt;
    const Shape shape = in_.constant_shape(weight);
    if (turned != nullptr) {
      const Attribute* order = turned->step.find("perm");
      const Integers wanted = !is_kernel          ? Integers{1, 0}
                              : shape.rank() == 3 ? Integers{0, 2, 1}
                                                  : Integers{0, 3, 1, 2};
      const Translation::Entry* spread = in_.producer(weight = turned->step.inputs[0], "Reshape");
      if (order != nullptr ? order->integers != wanted : is_kernel || shape.rank() != 2) return std::nullopt;
      if (is_kernel) weight = spread != nullptr ? spread->step.inputs[0] : kNoSlot;
      if (is_kernel &&
          (weight == kNoSlot || in_.constant_shape(weight).rank() != 2 || in_.constant_shape(weight)[0] != shape[0]))
        return std::nullopt;
    }
    const Translation::Entry* widened = in_.producer(weight, "DequantizeLinear");
    if (widened == nullptr || !widened->folded) return std::nullopt;
    return Source{&widened->step, turned != nullptr && !is_kernel};
  }

  Slot add_weight(const Tensor& values) {
    in_.values.emplace_back();
    return in_.graph.add_slot({values});
  }

  // The node's weight becomes a shape alone, with a layer on it.
  void attach(Translation::Entry& entry, const Node& dequantizer, const Shape& given, bool transposed) {
    Node& step = entry.step;
    const std::optional<LayerGeometry> geometry = geometry_of_layer(entry, given);
    if (!geometry) return;
    std::shared_ptr<const PackedWeights>& packed =
        packed_[{dequantizer.inputs, dequantizer.integer_or("axis", 1), dequantizer.integer_or("block_size", 0),
                 transposed, geometry->groups(), geometry->taps()}];
    if (packed == nullptr) {
      const auto codes = DequantizedWeight(in_, dequantizer, transposed).codes_for(*geometry);
      if (!codes) return;
      packed = std::make_shared<PackedWeights>(*geometry, *codes);
    }
    const InputQuantization input =
        entry.is("Gather") ? InputQuantization() : take_quantized_input(in_, step.inputs[0], given.rank() - 1);
    const Shape shape = entry.is("Conv") ? given : geometry->weight_shape;
    // Calls of one weight that quantize their inputs alike are one layer, as the steps of an unrolled LSTM are.
    std::string kind = text(layer_kind_name(geometry->kind), shape, static_cast<int>(input.mode), ' ', input.codes.lo,
                            ' ', input.codes.hi, ' ', input.codes.center);
    if (input.grid.scale.defined())
      kind += text(' ', bit_cast<std::uint32_t>(input.grid.scale.item()), ' ', input.grid.zero.item());
    auto& [use, slot] = layers_[{packed.get(), kind}];
    if (use.form == nullptr) {
      const Tensor values = as_tensor(placeholder(shape, DType::f32, device_state(Device::cpu())));
      use = {name_for(entry, in_.values[dequantizer.inputs[0]].name), values,
             without_idle_strides(Layout::dense(geometry->weight_shape)),
             std::make_shared<IntegerForm>(IntegerForm{*geometry, input, packed})};
      slot = add_weight(values);
    }
    step.layers = {use};
    if (entry.is(":linear")) step.attributes[0].integers = {0};  // "transposed"
    step.inputs[entry.is("Gather") ? 0 : 1] = slot;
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
  std::map<std::tuple<std::vector<Slot>, std::int64_t, std::int64_t, bool, std::int64_t, std::int64_t>,
           std::shared_ptr<const PackedWeights>>
      packed_;
  std::map<std::pair<const PackedWeights*, std::string>, std::pair<LayerUse, Slot>> layers_;
  std::set<std::string> names_;
};

}  // namespace

void recognise_integer_layers(Translation& translation) {
  IntegerLayerFinder finder(translation);
  for (Translation::Entry& entry : translation.entries) {
    if (!entry.runs()) continue;
    if (entry.is(":linear") || entry.is("Conv") || entry.is("Gather")) finder.give_integer_weights(entry);
    if (entry.is("DequantizeLinear") || entry.is("Mul")) finder.give_integer_rows(entry);
    for (std::size_t position = 1; position < 3 && (entry.is("RNN") || entry.is("GRU") || entry.is("LSTM")); ++position)
      finder.give_recurrent_weights(entry, position);
  }
}

}  // namespace torshq::detail::onnx
