#include "onnx/export/qdq.hpp"

#include <algorithm>

#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

bool fits_a_nibble(const WeightCodes& weights) {
  if (weights.bits > 4) return false;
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
  Bytes bytes = bytes_as(codes, Element::i8);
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
  if (entry.values.present()) return entry;

  WeightCodes given = weights.unpacked();
  const Element type = fits_a_nibble(given) ? Element::i4 : Element::i8;
  if (given.bits != element_bits(type)) {
    widened_.add(text(given.bits, "-bit weights are widened to ", element_name(type), ", with the same values"), layer);
  }
  if (convolution != nullptr) given.codes = reshape(convolution->from_matrix(given.codes), filters);
  if (transposed) given.codes = transpose(given.codes, 0, 1);

  const std::string stem = dotted(layer, "weight");
  std::vector<Setting> attributes;
  if (given.group_size != 0) {
    attributes = {{"axis", transposed ? 0 : 1}, {"block_size", given.group_size}};
    if (transposed) given.scales = transpose(given.scales, 0, 1);
  } else {
    const Shape shape = given.scales.numel() == 1 ? Shape() : Shape{given.scales.numel()};
    if (!shape.empty()) attributes = {{"axis", transposed ? 1 : 0}};
    given.scales = reshape(given.scales, shape);
    entry.zeros =
        code_constant(stem + "_zero_point", given.zeros.defined() ? reshape(given.zeros, shape) : zeros(shape), type);
  }
  entry.codes = code_constant(stem + "_quantized", given.codes, type);
  entry.scales = out_.constant(stem + "_scale", given.scales);
  entry.values = out_.node("DequantizeLinear", {entry.codes, entry.scales, entry.zeros}, attributes, Element::f32);
  entry.transposed = transposed;
  return entry;
}

Wire QdqWriter::matrix(const std::string& layer, const PackedWeights& weights, bool transposed) {
  const Stored& entry = stored(layer, weights, transposed);
  return entry.transposed == transposed ? entry.values : out_.transpose(entry.values, {1, 0});
}

Wire QdqWriter::weight(const std::string& layer, const IntegerForm& form, bool one_dimensional) {
  const LayerGeometry& geometry = form.geometry;
  const PackedWeights& weights = *form.weights;
  Shape shape = geometry.weight_shape;
  if (geometry.kind == LayerKind::convolution) {
    if (weights.matrix().group_size == 0) return stored(layer, weights, false, &geometry, one_dimensional).values;
    // Groups run along the channels-last row, so the blocks are those of the matrix.
    const Wire values = matrix(layer, weights, false);
    if (one_dimensional) return out_.transpose(out_.reshape(values, {shape[0], shape[3], shape[1]}), {0, 2, 1});
    return out_.transpose(out_.reshape(values, {shape[0], shape[2], shape[3], shape[1]}), {0, 3, 1, 2});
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
  if (entry.transposed || entry.codes.type != Element::i8 || !entry.zeros.present()) {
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
  const float step = input.grid.scale.item();
  const float zero_code = input.grid.zero.item();
  if (range.hi - range.lo < 254) widened_.add("inputs below 8 bits are widened to uint8, with the same values", layer);
  Wire clipped = x;
  if (range.lo > 0 || range.hi < 255) {
    clipped =
        out_.node("Clip", {x, out_.number((range.lo - zero_code) * step), out_.number((range.hi - zero_code) * step)});
  }
  return out_.formula("DequantizeLinear(QuantizeLinear(a, b, c), b, c)",
                      {clipped, out_.number(step), out_.number(zero_code, Element::u8)});
}

}  // namespace torshq::detail::onnx::exporting
