#include "onnx/export/qdq.hpp"

#include <algorithm>

#include "formats/number_format.hpp"
#include "graph/node_call.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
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

const QdqWriter::Stored& QdqWriter::stored(const std::string& layer, const IntegerForm& form, bool transposed,
                                           const LayerGeometry* convolution, bool one_dimensional) {
  const PackedWeights& weights = *form.weights;
  const Shape filters = convolution != nullptr ? convolution_weight_shape(*convolution, one_dimensional) : Shape();
  Stored& entry = stored_[{&weights, filters.size()}];
  if (entry.codes.present()) return entry;

  WeightCodes given = weights.unpacked();
  // Without VNNI, runtimes add pairs of u8 by i8 products in 16 bits, which affine bytes overflow. Two u8s do not.
  const Element byte = given.bits == 8 && given.zeros.defined() ? Element::u8 : Element::i8;
  // OpenVINO misreads a row of four-bit codes that begins in the middle of a byte.
  const bool is_misread = form.target == Target::openvino && form.input.mode == InputQuantization::Mode::none &&
                          !form.geometry.slides() && (form.geometry.rows() % 2 != 0 || form.geometry.depth() % 2 != 0);
  const bool has_nibbles = !is_misread && (given.group_size != 0 || (form.target != Target::tensorrt && !keeps_opset));
  const Element type = has_nibbles && fits_a_nibble(given, weights.scheme()) ? Element::i4 : byte;
  // Seven bits are how OpenVINO is kept from saturating.
  if (given.bits != element_bits(type) && (given.bits != 7 || form.target != Target::openvino)) {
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
    const int axis = transposed || (convolution != nullptr && convolution->kind == LayerKind::conv_transpose) ? 1 : 0;
    if (!shape.empty()) {
      attributes = {{"axis", axis}};
      entry.spread = shape_along(axis, given.codes.rank());
    }
    given.scales = reshape(given.scales, shape);
    entry.zeros =
        code_constant(stem + "_zero_point", given.zeros.defined() ? reshape(given.zeros, shape) : zeros(shape),
                      form.target == Target::onnxruntime ? byte : type);
  }
  entry.codes = code_constant(stem + "_quantized", given.codes, type);
  entry.scales = out_.constant(stem + "_scale", given.scales);
  entry.transposed = transposed;
  return entry;
}

// As it loads a file, ONNX Runtime folds a Cast and a Mul, but never a DequantizeLinear. Its integer kernels take
// bytes.
Wire QdqWriter::values(const Stored& entry, const IntegerForm& form, bool is_recurrent) {
  const bool for_runtime = form.target == Target::onnxruntime && entry.zeros.present();
  if (for_runtime && !form.bias_unit.defined()) {
    const Wire scales = entry.spread.rank() > 1 ? out_.reshape(entry.scales, dims_of(entry.spread)) : entry.scales;
    return out_.formula("Mul(Float(a), b)", {entry.codes, scales});
  }
  // So do OpenVINO's. It folds int32 codes without a zero point, and its recurrent ops refuse what is not folded.
  const bool for_openvino = form.target == Target::openvino;
  const bool is_matrix = form.geometry.is_plain_matrix() && !is_recurrent;
  const bool takes_bytes = for_runtime || (for_openvino && form.input.mode == InputQuantization::Mode::fixed &&
                                           (is_matrix || form.geometry.slides()));
  const bool is_folded = for_openvino && !takes_bytes && !is_matrix && form.geometry.kind != LayerKind::embedding;
  const Wire codes = out_.cast(entry.codes, takes_bytes ? Element::i8 : is_folded ? Element::i32 : entry.codes.type);
  const Wire floats = out_.node("DequantizeLinear", {codes, entry.scales, for_openvino ? Wire() : entry.zeros},
                                entry.attributes, Element::f32);
  if (for_runtime) integer_weights.emplace(floats.name);
  return floats;
}

// With groups of either kind, no one axis of the weight runs along the scales.
Wire QdqWriter::transposed_filters(const std::string& layer, const IntegerForm& form, bool one_dimensional) {
  const LayerGeometry& geometry = form.geometry;
  if (form.weights->matrix().group_size == 0 && geometry.groups() == 1)
    return values(stored(layer, form, false, &geometry, one_dimensional), form);
  Integers backwards;
  for (std::int64_t tap = geometry.taps(); tap-- > 0;) backwards.push_back(tap);
  const Wire rows =
      out_.reshape(matrix(layer, form, false), {geometry.groups(), geometry.weight_shape[1], geometry.taps(), -1});
  const Wire taps = out_.node("Gather", {rows, out_.integers(backwards)}, {{"axis", 2}});
  return out_.reshape(out_.transpose(taps, {0, 3, 1, 2}), dims_of(convolution_weight_shape(geometry, one_dimensional)));
}

Wire QdqWriter::matrix(const std::string& layer, const IntegerForm& form, bool transposed) {
  Stored entry = stored(layer, form, transposed);
  if (entry.transposed == transposed) return values(entry, form);
  if (!form.bias_unit.defined()) return out_.transpose(values(entry, form), {1, 0});
  // Nothing may stand between the DequantizeLinear and its layer.
  entry.codes = out_.transpose(out_.cast(entry.codes, Element::i8), {1, 0});
  if (!entry.attributes.empty()) entry.attributes = {{"axis", transposed ? 1 : 0}};
  return values(entry, form);
}

Wire QdqWriter::recurrent_matrix(const std::string& layer, const IntegerForm& form) {
  const Stored& entry = stored(layer, form, false);
  return entry.transposed ? out_.transpose(values(entry, form, true), {1, 0}) : values(entry, form, true);
}

Wire QdqWriter::weight(const std::string& layer, const IntegerForm& form, bool one_dimensional) {
  const LayerGeometry& geometry = form.geometry;
  const PackedWeights& weights = *form.weights;
  Shape shape = geometry.weight_shape;
  if (geometry.kind == LayerKind::conv_transpose) return transposed_filters(layer, form, one_dimensional);
  if (geometry.kind == LayerKind::convolution) {
    if (weights.matrix().group_size == 0) return values(stored(layer, form, false, &geometry, one_dimensional), form);
    // Groups run along the channels-last row, so the blocks are those of the matrix.
    const Wire rows = matrix(layer, form, false);
    if (one_dimensional) return out_.transpose(out_.reshape(rows, {shape[0], shape[3], shape[1]}), {0, 2, 1});
    return out_.transpose(out_.reshape(rows, {shape[0], shape[2], shape[3], shape[1]}), {0, 3, 1, 2});
  }
  const bool transposed = geometry.kind == LayerKind::matmul && shape.rank() > 1;
  if (shape.rank() == 2) return matrix(layer, form, transposed);
  if (transposed) std::swap(shape[-1], shape[-2]);
  const Wire stack = out_.reshape(matrix(layer, form, false), dims_of(shape));
  return transposed ? out_.swap_last_axes(stack, shape.rank()) : stack;
}

// A runtime dequantizes the whole table at each run, so where the format allows it the rows are picked first.
Wire QdqWriter::rows(const std::string& layer, const IntegerForm& form, const Wire& indices) {
  const PackedWeights& weights = *form.weights;
  const bool for_runtime = form.target == Target::onnxruntime;
  if (for_runtime && weights.matrix().group_size != 0) {
    if (const Wire picked = rows_of_blocks(layer, weights, indices); picked.present()) return picked;
  }
  const Stored& entry = stored(layer, form, false);
  if (entry.transposed || (entry.codes.type == Element::i4 && !for_runtime) || !entry.zeros.present() ||
      form.target == Target::tensorrt) {
    return out_.node("Gather", {matrix(layer, form, false), indices});
  }
  const Wire picked = out_.node("Gather", {out_.cast(entry.codes, entry.zeros.type), indices});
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
  if (input.mode == InputQuantization::Mode::groups) {
    widened_.add("only a target of onnxruntime rounds inputs in groups, so those are widened to float", layer);
    return x;
  }
  if (input.mode == InputQuantization::Mode::whole) {
    return out_.node("DequantizeLinear",
                     out_.nodes("DynamicQuantizeLinear", {x}, {Element::u8, Element::f32, Element::u8}));
  }
  const float step = input.grid.scale.item();
  const float zero_code = input.grid.zero.item();
  if (range.hi > 255) {
    widened_.add("inputs above 8 bits are rounded in float arithmetic, with the same values", layer);
    return rounded(x, out_.number(step), out_.number(zero_code), range);
  }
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

Wire QdqWriter::to_bytes_and_back(const Wire& x, const Grid& grid) {
  return out_.cast(rounded({}, out_.cast(x, Element::f32), {InputQuantization::Mode::fixed, {}, grid}, {}), x.type);
}

void QdqWriter::warn_without_target(const LayerUse& use) {
  const IntegerForm& form = *use.form;
  if (form.target != Target::torshq || form.weights == nullptr || form.input.mode == InputQuantization::Mode::none)
    return;
  const CodeMatrix& matrix = form.weights->matrix();
  const auto warn = [&](const char* fault) { widened_.add(text(fault, "; make that runtime the target"), use.name); };
  if (form.input.mode != InputQuantization::Mode::fixed)
    return warn("runtimes run this form of a dynamic range more slowly than the float model");
  if (form.geometry.kind == LayerKind::convolution)
    warn("ONNX Runtime runs a convolution in float unless its result is quantized too");
  if (matrix.group_size != 0 && matrix.bits > 4 && !form.geometry.slides())
    warn(
        "ONNX Runtime's default optimizations throw or give wrong results for groups of over 4 bits with a static "
        "input");
  if (matrix.bits != 8 || matrix.group_size != 0) return;
  const Tensor codes = form.weights->unpacked().codes.to(DType::f32);
  const Tensor pairs = slice(codes, 1, 0, matrix.depth - 1, 2) + slice(codes, 1, 1, matrix.depth, 2);
  if (form.weights->has_zeros() || any(abs(pairs) > 128).item<bool>())
    warn("runtimes may refuse weights that are affine or not pair-safe, or saturate on them without VNNI");
}

Wire QdqWriter::times_factors(const LayerUse& use, const Wire& x, const Shape& spread) {
  const Tensor& factors = use.form->input_factors;
  return factors.defined()
             ? out_.node("Mul", {x, out_.constant(dotted(use.name, "input_factors"), reshape(factors, spread))})
             : x;
}

Wire QdqWriter::rotated(const LayerUse& use, const Wire& x, bool one_dimensional) {
  const Tensor& rotation = use.form->rotation;
  if (!rotation.defined()) return x;
  const bool slides = use.form->geometry.slides();
  const Wire runs = slides ? out_.transpose(x, one_dimensional ? Shape{0, 2, 1} : Shape{0, 2, 3, 1}) : x;
  const Wire y = out_.formula(
      "Reshape(MatMul(Reshape(a, b), c), Shape(a))",
      {runs, out_.integers({-1, rotation.size(0)}), out_.constant(dotted(use.name, "rotation"), rotation)});
  return slides ? out_.transpose(y, one_dimensional ? Shape{0, 2, 1} : Shape{0, 3, 1, 2}) : y;
}

Wire QdqWriter::layer_input(const LayerUse& use, const Wire& x, int rank, bool one_dimensional) {
  const IntegerForm& form = *use.form;
  warn_without_target(use);
  if (!form.input_factors.defined() && !form.rotation.defined() && form.input.mode == InputQuantization::Mode::none)
    return x;
  const Shape spread = one_dimensional ? Shape{form.geometry.input_channels(), 1} : form.geometry.over_input(rank);
  const std::vector<std::int64_t> axes =
      one_dimensional ? axes_in(3, 2) : axes_in(form.geometry.dynamic_axes(rank), rank);
  const Wire input = rotated(use, times_factors(use, out_.cast(x, Element::f32), spread), one_dimensional);
  return out_.cast(rounded(use.name, input, form.input, axes), x.type);
}

Wire QdqWriter::corrected_bias(const LayerUse& use, const Wire& bias, const Shape& spread, Element type,
                               bool is_operand) {
  if (use.form->bias_unit.defined() && (bias.present() || use.form->bias_offset.defined()))
    return out_.cast(integer_bias(use, bias, is_operand), type);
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
  const Wire scaled = times_factors(use, rows(use.name, form, indices), {form.geometry.depth()});
  return form.column_means.defined()
             ? out_.node("Add", {scaled, out_.constant(dotted(use.name, "column_means"), form.column_means)})
             : scaled;
}

Wire QdqWriter::product(const LayerUse& use, const Wire& x, int rank, const Wire& float_weight) {
  const IntegerForm& form = *use.form;
  Wire y = runtime_product(use, x);
  if (!y.present()) {
    const Wire weights = form.weights != nullptr ? out_.cast(weight(use.name, form), x.type) : float_weight;
    y = out_.formula(form.geometry.kind == LayerKind::matmul ? "MatMul(a, b)" : "MatMul(b, a)",
                     {layer_input(use, x, rank), weights});
  }
  return plus_means(use, x, out_.plus(y, corrected_bias(use, {}, form.geometry.over_result(rank), x.type, false)));
}

Wire QdqWriter::linear(const LayerUse* use, const Wire& x, bool is_matrix, const Wire& weight, bool transposed,
                       const Wire& bias) {
  const PackedWeights* codes = use != nullptr ? use->form->weights.get() : nullptr;
  // Runtimes know blocked weights as the second operand of a MatMul.
  const bool as_gemm = is_matrix && (codes == nullptr || codes->matrix().group_size == 0);
  const Wire added = use != nullptr ? corrected_bias(*use, bias, {use->form->geometry.rows()}, x.type, as_gemm) : bias;
  if (const Wire own = use != nullptr ? runtime_product(*use, x) : Wire(); own.present())
    return plus_means(*use, x, out_.plus(own, added));
  const Wire input = use != nullptr ? layer_input(*use, x, 2) : x;
  Wire y = codes != nullptr        ? out_.cast(matrix(use->name, *use->form, !as_gemm), x.type)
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
