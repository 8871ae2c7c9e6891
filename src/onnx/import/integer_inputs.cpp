#include "onnx/import/integer_inputs.hpp"

#include <algorithm>
#include <cmath>

#include "ops/shape/creation.hpp"

namespace torshq::detail::onnx {
namespace {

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

// A range for each sample, over its last `axes` axes, as save_onnx() spells it out.
InputQuantization take_dynamic_input(const Translation& in, Slot& x, int axes) {
  SpelledForm form(in);
  if (axes == 0 || !form.matches(x, "Mul(Sub(Clip(Add(Round(Div(x,s)),z),l,h),z),s)") ||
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

}  // namespace

bool SpelledForm::matches(Slot slot, std::string_view form) {
  const std::map<char, Slot> before = slots_;
  if (take(slot, form)) return true;
  slots_ = before;
  return false;
}

double SpelledForm::number(Slot slot) const {
  const Numbers* known = in_.graph.constants[slot].known.get();
  return known != nullptr && known->shape.empty() ? known->values[0].real() : std::nan("");
}

bool SpelledForm::take(Slot slot, std::string_view& form) {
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

bool are_last_axes(const Translation& in, Slot slot, std::int64_t count) {
  const Numbers* axes = in.graph.constants[slot].known.get();
  if (axes == nullptr || axes->shape != Shape{count}) return false;
  return std::all_of(axes->values.begin(), axes->values.end(), [&](Scalar axis) { return axis.integer() == -count--; });
}

// Dequantized values come back to their codes exactly, so the layer can quantize its input again. Better still, it
// takes what was quantized.
InputQuantization take_quantized_input(const Translation& in, Slot& x, int dynamic_axes) {
  const Translation::Entry* copy = in.producer(x, "Sum");
  if (copy != nullptr && copy->step.inputs.size() == 1) x = copy->step.inputs[0];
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

}  // namespace torshq::detail::onnx
