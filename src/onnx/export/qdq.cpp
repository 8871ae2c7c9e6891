#include "onnx/export/qdq.hpp"

#include <algorithm>

#include "formats/number_format.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"
#include "runtime/module.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

bool fits_a_nibble(const WeightCodes& weights, const Scheme& scheme) {
  if (NumberFormat::of(scheme).exported_bits(weights.bits) > 4) return false;
  const std::vector<float> zeros = weights.zeros.defined() ? weights.zeros.to_vector() : std::vector<float>();
  return std::all_of(zeros.begin(), zeros.end(), [](float zero) { return zero >= -8 && zero <= 7; });
}

Shape convolution_weight_shape(const LayerGeometry& geometry, bool one_dimensional) {
  const Shape& shape = geometry.weight_shape;
  return one_dimensional ? Shape{shape[0], shape[1], shape[3]} : shape;
}

}  // namespace

void Findings::add(const std::string& cause, const std::string& name) {
  std::vector<std::string>& names = entries_[cause];
  if (std::find(names.begin(), names.end(), name) == names.end()) names.push_back(name);
}

std::vector<std::string> Findings::lines() const {
  constexpr std::size_t kShown = 4;
  std::vector<std::string> all;
  for (const auto& [cause, names] : entries_) {
    std::string line = cause + " (in ";
    for (std::size_t index = 0; index < std::min(names.size(), kShown); ++index) {
      line += (index == 0 ? "" : ", ") + (names[index].empty() ? "the model itself" : '"' + names[index] + '"');
    }
    all.push_back(line + (names.size() > kShown ? text(" and ", names.size() - kShown, " more)") : ")"));
  }
  return all;
}

void Findings::throw_if_any() const {
  if (empty()) return;
  std::string list;
  for (const std::string& line : lines()) list += "\n  " + line;
  fail("save_onnx: the model cannot be exported:", list);
}

std::vector<std::int64_t> axes_in(AxisMask mask, int rank) {
  std::vector<std::int64_t> axes;
  for (int axis = 0; axis < rank; ++axis) {
    if ((mask >> axis & 1U) != 0) axes.push_back(axis - rank);
  }
  return axes;
}

Wire QdqWriter::code_constant(const std::string& name, const Tensor& codes, Element type) {
  Bytes bytes = type == Element::u8 ? bytes_as(codes.to(DType::f32) + 128, type) : bytes_as(codes, Element::i8);
  if (type == Element::i4) {
    std::uint8_t* pairs = nullptr;
    Bytes packed = allocate_bytes((bytes.size + 1) / 2, pairs);
    for (std::size_t index = 0; index < bytes.size; index += 2) {
      const unsigned high = index + 1 < bytes.size ? bytes.data[index + 1] : 0U;
      pairs[index / 2] = static_cast<std::uint8_t>((bytes.data[index] & 15U) | high << 4U);
    }
    bytes = std::move(packed);
  }
  return out_.constant(name, type, dims_of(codes.shape()), std::move(bytes));
}

const QdqWriter::Stored& QdqWriter::stored(const std::string& layer, const PackedWeights& weights, bool transposed,
                                           const LayerGeometry* convolution, bool one_dimensional) {
  const Shape filters = convolution != nullptr ? convolution_weight_shape(*convolution, one_dimensional) : Shape();
  Stored& entry = stored_[{&weights, filters.size()}];
  if (entry.codes.present()) return entry;

  WeightCodes given = weights.unpacked();
  // Without VNNI, runtimes add pairs of u8 by i8 products in 16 bits, which affine bytes overflow. Two u8s do not.
  const Element byte = given.bits == 8 && given.zeros.defined() ? Element::u8 : Element::i8;
  const Element type = fits_a_nibble(given, weights.scheme()) ? Element::i4 : byte;
  if (given.bits != element_bits(type)) {
    widened_.add(text(given.bits, "-bit weights are widened to ", element_name(type), ", with the same values"), layer);
  }
  if (convolution != nullptr) given.codes = reshape(convolution->from_matrix(given.codes), filters);
  if (transposed) given.codes = transpose(given.codes, 0, 1);

  const std::string stem = dotted(layer, "weight");
  std::vector<Setting>& attributes = entry.attributes;
  if (given.group_size != 0) {
    attributes = {{"axis", transposed ? 0 : 1}, {"block_size", given.group_size}};
    if (transposed) given.scales = transpose(given.scales, 0, 1);
  } else {
    const Shape shape = given.scales.numel() == 1 ? Shape() : Shape{given.scales.numel()};
    if (!shape.empty())
      attributes = {
          {"axis", transposed || (convolution != nullptr && convolution->kind == LayerKind::conv_transpose) ? 1 : 0}};
    given.scales = reshape(given.scales, shape);
    entry.zeros =
        code_constant(stem + "_zero_point", given.zeros.defined() ? reshape(given.zeros, shape) : zeros(shape), type);
  }
  entry.codes = code_constant(stem + "_quantized", given.codes, type);
  entry.scales = out_.constant(stem + "_scale", given.scales);
  entry.transposed = transposed;
  return entry;
}

Wire QdqWriter::values(const Stored& entry) {
  return out_.node("DequantizeLinear", {entry.codes, entry.scales, entry.zeros}, entry.attributes, Element::f32);
}

// With groups of either kind, no one axis of the weight runs along the scales.
Wire QdqWriter::transposed_filters(const std::string& layer, const IntegerForm& form, bool one_dimensional) {
  const LayerGeometry& geometry = form.geometry;
  if (form.weights->matrix().group_size == 0 && geometry.groups() == 1)
    return values(stored(layer, *form.weights, false, &geometry, one_dimensional));
  Integers backwards;
  for (std::int64_t tap = geometry.taps(); tap-- > 0;) backwards.push_back(tap);
  const Wire rows = out_.reshape(matrix(layer, *form.weights, false),
                                 {geometry.groups(), geometry.weight_shape[1], geometry.taps(), -1});
  const Wire taps = out_.node("Gather", {rows, out_.integers(backwards)}, {{"axis", 2}});
  return out_.reshape(out_.transpose(taps, {0, 3, 1, 2}), dims_of(convolution_weight_shape(geometry, one_dimensional)));
}

Wire QdqWriter::matrix(const std::string& layer, const PackedWeights& weights, bool transposed) {
  const Stored& entry = stored(layer, weights, transposed);
  return entry.transposed == transposed ? values(entry) : out_.transpose(values(entry), {1, 0});
}

Wire QdqWriter::weight(const std::string& layer, const IntegerForm& form, bool one_dimensional) {
  const LayerGeometry& geometry = form.geometry;
  const PackedWeights& weights = *form.weights;
  Shape shape = geometry.weight_shape;
  if (geometry.kind == LayerKind::conv_transpose) return transposed_filters(layer, form, one_dimensional);
  if (geometry.kind == LayerKind::convolution) {
    if (weights.matrix().group_size == 0) return values(stored(layer, weights, false, &geometry, one_dimensional));
    // Groups run along the channels-last row, so the blocks are those of the matrix.
    const Wire rows = matrix(layer, weights, false);
    if (one_dimensional) return out_.transpose(out_.reshape(rows, {shape[0], shape[3], shape[1]}), {0, 2, 1});
    return out_.transpose(out_.reshape(rows, {shape[0], shape[2], shape[3], shape[1]}), {0, 3, 1, 2});
  }
  const bool transposed = geometry.kind == LayerKind::matmul && shape.rank() > 1;
  if (shape.rank() == 2) return matrix(layer, weights, transposed);
  if (transposed) std::swap(shape[-1], shape[-2]);
  const Wire stack = out_.reshape(matrix(layer, weights, false), dims_of(shape));
  return transposed ? out_.swap_last_axes(stack, shape.rank()) : stack;
}

// A runtime dequantizes the whole table at each run, so where the format allows it the rows are picked first.
Wire QdqWriter::rows(const std::string& layer, const PackedWeights& weights, const Wire& indices) {
  const Stored& entry = stored(layer, weights, false);
  if (entry.transposed || entry.codes.type == Element::i4 || !entry.zeros.present()) {
    return out_.node("Gather", {matrix(layer, weights, false), indices});
  }
  const Wire picked = out_.node("Gather", {entry.codes, indices});
  if (weights.unpacked().scales.numel() == 1) {
    return out_.node("DequantizeLinear", {picked, entry.scales, entry.zeros}, {}, Element::f32);
  }
  return out_.formula("Mul(Sub(Float(a), Unsqueeze(Float(Gather(c, d)), e)), Unsqueeze(Gather(b, d), e))",
                      {picked, entry.scales, entry.zeros, indices, out_.integers({-1})});
}

Wire QdqWriter::codes(const Wire& x, const Wire& scale, const Wire& zero, const CodeRange& range) {
  if (range.binary) return out_.formula("Where(Less(a, 0), -1, 1)", {x});
  return out_.formula("Clip(Add(Round(Div(a, b)), c), d, e)",
                      {x, scale, zero, out_.number(range.lo), out_.number(range.hi)});
}

Wire QdqWriter::rounded(const Wire& x, const Wire& scale, const Wire& zero, const CodeRange& range) {
  return out_.formula(range.binary ? "Mul(a, b)" : "Mul(Sub(a, c), b)", {codes(x, scale, zero, range), scale, zero});
}

// DynamicQuantizeLinear has one range for the whole batch, where a sample's result must not depend on the others.
Wire QdqWriter::dynamically_rounded(const Wire& x, const CodeRange& range, Span<std::int64_t> axes) {
  const Wire along = out_.integers(axes);
  const Wire below = out_.formula("Neg(Min(ReduceMin(a, b), 0))", {x, along});
  const Wire above = out_.formula("Max(ReduceMax(a, b), 0)", {x, along});
  const Wire step = out_.formula(range.affine ? "Div(Add(a, b), c)" : "Div(Max(a, b), c)",
                                 {above, below, out_.number(range.steps())});
  const Wire scale = out_.formula("Where(Equal(a, 0), 1, Clip(a, b, c))",
                                  {step, out_.number(kSmallestScale), out_.number(kLargestScale)});
  const Wire zero = range.affine ? out_.formula("Round(Div(a, b))", {below, scale}) : out_.number(range.center);
  return rounded(x, scale, zero, range);
}

Wire QdqWriter::rounded(const std::string& layer, const Wire& x, const InputQuantization& input,
                        Span<std::int64_t> axes) {
  if (input.mode == InputQuantization::Mode::none) return x;
  const CodeRange& range = input.codes;
  if (input.mode == InputQuantization::Mode::dynamic) return dynamically_rounded(x, range, axes);
  if (input.mode == InputQuantization::Mode::whole) {
    return out_.node("DequantizeLinear",
                     out_.append({"DynamicQuantizeLinear"}, {x}, {Element::u8, Element::f32, Element::u8}));
  }
  const float step = input.grid.scale.item();
  const float zero_code = input.grid.zero.item();
  if (range.hi - range.lo < 254) {
    widened_.add(text("inputs below 8 bits are widened to ", range.affine ? "uint8" : "int8", ", with the same values"),
                 layer);
  }
  Wire clipped = x;
  if (range.lo > 0 || range.hi < 255) {
    clipped =
        out_.node("Clip", {x, out_.number((range.lo - zero_code) * step), out_.number((range.hi - zero_code) * step)});
  }
  // Some runtimes take only int8 with a zero point of 0.
  const Wire zero = range.affine ? out_.number(zero_code, Element::u8) : out_.number(0, Element::i8);
  return out_.formula("DequantizeLinear(QuantizeLinear(a, b, c), b, c)", {clipped, out_.number(step), zero});
}

Wire QdqWriter::times_factors(const LayerUse& use, const Wire& x, const Shape& spread) {
  const Tensor& factors = use.form->input_factors;
  return factors.defined()
             ? out_.node("Mul", {x, out_.constant(dotted(use.name, "input_factors"), reshape(factors, spread))})
             : x;
}

Wire QdqWriter::layer_input(const LayerUse& use, const Wire& x, int rank, bool one_dimensional) {
  const IntegerForm& form = *use.form;
  if (form.weights != nullptr && form.input.mode == InputQuantization::Mode::fixed &&
      form.weights->matrix().group_size != 0 && form.weights->matrix().bits > 4 && !form.geometry.slides()) {
    widened_.add(
        "ONNX Runtime's default optimizations throw or give wrong results for groups of over 4 bits with a static "
        "input",
        use.name);
  }
  if (!form.input_factors.defined() && form.input.mode == InputQuantization::Mode::none) return x;
  const Shape spread = one_dimensional ? Shape{form.geometry.input_channels(), 1} : form.geometry.over_input(rank);
  const std::vector<std::int64_t> axes =
      one_dimensional ? axes_in(3, 2) : axes_in(form.geometry.dynamic_axes(rank), rank);
  return out_.cast(rounded(use.name, times_factors(use, out_.cast(x, Element::f32), spread), form.input, axes), x.type);
}

Wire QdqWriter::corrected_bias(const LayerUse& use, const Wire& bias, const Shape& spread, Element type) {
  if (!use.form->bias_offset.defined()) return bias;
  const Wire offset =
      out_.constant(dotted(use.name, "bias_offset"), type, dims_of(spread), bytes_as(use.form->bias_offset, type));
  return bias.present() ? out_.node("Add", {bias, offset}) : offset;
}

Wire QdqWriter::plus_means(const LayerUse& use, const Wire& x, const Wire& y) {
  if (!use.form->column_means.defined()) return y;
  const Wire means = out_.constant(dotted(use.name, "column_means"), use.form->column_means);
  const Wire common = out_.formula("ReduceSum(Mul(Float(a), b), c)", {x, means, out_.integers({-1})});
  return out_.node("Add", {y, out_.cast(common, y.type)});
}

Wire QdqWriter::embedded(const LayerUse& use, const Wire& indices) {
  const IntegerForm& form = *use.form;
  const Wire scaled = times_factors(use, rows(use.name, *form.weights, indices), {form.geometry.depth()});
  return form.column_means.defined()
             ? out_.node("Add", {scaled, out_.constant(dotted(use.name, "column_means"), form.column_means)})
             : scaled;
}

Wire QdqWriter::product(const LayerUse& use, const Wire& x, int rank, const Wire& float_weight) {
  const IntegerForm& form = *use.form;
  const Wire weights = form.weights != nullptr ? out_.cast(weight(use.name, form), x.type) : float_weight;
  const Wire y = out_.formula(form.geometry.kind == LayerKind::matmul ? "MatMul(a, b)" : "MatMul(b, a)",
                              {layer_input(use, x, rank), weights});
  return plus_means(use, x, out_.plus(y, corrected_bias(use, {}, form.geometry.over_result(rank), x.type)));
}

Wire QdqWriter::linear(const LayerUse* use, const Wire& x, bool is_matrix, const Wire& weight, bool transposed,
                       const Wire& bias) {
  const PackedWeights* codes = use != nullptr ? use->form->weights.get() : nullptr;
  const Wire input = use != nullptr ? layer_input(*use, x, 2) : x;
  const Wire added = use != nullptr ? corrected_bias(*use, bias, {use->form->geometry.rows()}, x.type) : bias;
  // Runtimes know blocked weights as the second operand of a MatMul.
  const bool as_gemm = is_matrix && (codes == nullptr || codes->matrix().group_size == 0);
  Wire y = codes != nullptr        ? out_.cast(matrix(use->name, *codes, !as_gemm), x.type)
           : as_gemm || transposed ? weight
                                   : out_.transpose(weight, {1, 0});
  if (as_gemm) {
    y = out_.node("Gemm", {input, y, added}, {{"transB", codes == nullptr && transposed ? 0 : 1}});
  } else {
    y = out_.plus(out_.node("MatMul", {input, y}), added);
  }
  return use != nullptr ? plus_means(*use, x, y) : y;
}

}  // namespace torshq::detail::onnx::exporting
