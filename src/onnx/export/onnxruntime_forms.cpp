// The spellings of a layer that ONNX Runtime runs on its integer kernels, and computes as torshq does.
#include "onnx/export/qdq.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/views.hpp"
#include "runtime/module.hpp"

namespace torshq::detail::onnx::exporting {

// Unsigned, with each row filled up to `width` by the code of 0.
std::pair<Wire, Wire> QdqWriter::blocks(const std::string& layer, const PackedWeights& weights, const Integers& dims) {
  std::pair<Wire, Wire>& entry = blocks_[{&weights, dims.size()}];
  if (entry.first.present()) return entry;
  const WeightCodes given = weights.unpacked();
  const std::vector<std::int8_t> codes = given.codes.to_vector<std::int8_t>();
  const auto rows = static_cast<std::size_t>(dims[0]), depth = codes.size() / rows;
  const auto row_bytes = static_cast<std::size_t>(Shape(dims).numel()) / rows;
  const std::size_t per_byte = given.bits <= 4 ? 2 : 1;
  if (given.bits != 4 && given.bits != 8)
    widened_.add(text(given.bits, "-bit weights are widened to ", 8 / per_byte, " bits, with the same values"), layer);
  std::uint8_t* packed = nullptr;
  Bytes bytes = allocate_bytes(rows * row_bytes, packed);
  for (std::size_t row = 0; row < rows; ++row) {
    const auto code = [&](std::size_t at) { return at < depth ? int{codes[row * depth + at]} : 0; };
    for (std::size_t at = 0; at < row_bytes; ++at) {
      const int byte = per_byte == 1 ? code(at) + 128 : code(2 * at) + 8 + (code(2 * at + 1) + 8) * 16;
      packed[row * row_bytes + at] = static_cast<std::uint8_t>(byte);
    }
  }
  const std::string stem = dotted(layer, "weight");
  return entry = {out_.constant(stem + "_quantized", Element::u8, dims, std::move(bytes)),
                  out_.constant(stem + "_scale", given.scales)};
}

Wire QdqWriter::runtime_op(const char* op, Span<Wire> inputs, std::vector<AttributeProto> attributes) {
  has_runtime_ops = true;
  return out_.append({op, {}, {}, std::move(attributes), {}, kRuntimeDomain}, inputs, {Element::f32})[0];
}

Wire QdqWriter::rows_of_blocks(const std::string& layer, const PackedWeights& weights, const Wire& indices) {
  const CodeMatrix& matrix = weights.matrix();
  const int bits = matrix.bits <= 4 ? 4 : 8;
  if (matrix.depth * bits % 8 != 0) return {};
  const auto [codes, scales] = blocks(layer, weights, {matrix.rows, matrix.depth * bits / 8});
  return runtime_op("GatherBlockQuantized", {codes, indices, scales},
                    {Attribute::of_integer("bits", bits), Attribute::of_integer("block_size", matrix.group_size)});
}

Wire QdqWriter::runtime_product(const LayerUse& use, const Wire& x) {
  const IntegerForm& form = *use.form;
  if (form.target != Target::onnxruntime || form.weights == nullptr || !form.geometry.is_plain_matrix()) return {};
  const CodeMatrix& matrix = form.weights->matrix();
  if (matrix.group_size == 0 && form.input.mode != InputQuantization::Mode::whole) return {};
  const Wire input = times_factors(use, out_.cast(x, Element::f32), {matrix.depth});
  if (matrix.group_size != 0) {
    const int bits = matrix.bits <= 4 ? 4 : 8;
    const bool rounds = form.input.mode == InputQuantization::Mode::groups;
    const auto [codes, scales] =
        blocks(use.name, *form.weights, {matrix.rows, matrix.scales_per_row(), matrix.group_size * bits / 8});
    return out_.cast(
        runtime_op("MatMulNBits", {input, codes, scales},
                   {Attribute::of_integer("K", matrix.depth), Attribute::of_integer("N", matrix.rows),
                    Attribute::of_integer("bits", bits), Attribute::of_integer("block_size", matrix.group_size),
                    Attribute::of_integer("accuracy_level", rounds ? 4 : 1)}),
        x.type);
  }
  const Stored& entry = stored(use.name, form, true);
  const Wire codes = out_.cast(entry.codes, Element::i8);
  const std::vector<Wire> measured =
      out_.nodes("DynamicQuantizeLinear", {input}, {Element::u8, Element::f32, Element::u8});
  const Wire sums =
      out_.node("MatMulInteger",
                {measured[0], entry.transposed ? codes : out_.transpose(codes, {1, 0}), measured[2], entry.zeros}, {},
                Element::i32);
  return out_.cast(out_.formula("Mul(Float(a), Mul(b, c))", {sums, measured[1], entry.scales}), x.type);
}

Wire QdqWriter::integer_bias(const LayerUse& use, const Wire& bias, bool is_operand) {
  const Tensor &unit = use.form->bias_unit, &offset = use.form->bias_offset;
  const Tensor given = bias.present() ? constant_behind_(bias) : Tensor();
  const std::string stem = dotted(use.name, "bias");
  if (bias.present() && (!given.defined() || given.shape() != Shape{use.form->geometry.rows()})) {
    const Wire total =
        out_.plus(out_.cast(bias, Element::f32), offset.defined() ? out_.constant(stem + "_offset", offset) : Wire());
    return out_.formula("Mul(Round(Div(a, b)), b)", {total, out_.constant(stem + "_scale", unit)});
  }
  const Tensor total = bias_plus_offset(given.defined() ? given.to(unit.device()) : given, offset).to(DType::f32);
  const Tensor units = round(total / unit), fits = abs(units) < kMostBiasUnits;
  if (!is_operand || !all(fits).item<bool>()) return out_.constant(stem, where(fits, units * unit, total));
  return out_.node("DequantizeLinear",
                   {out_.constant(stem + "_quantized", units.to(DType::i32)),
                    out_.constant(stem + "_scale", unit.numel() == 1 ? reshape(unit, {}) : unit)},
                   {{"axis", 0}});
}

}  // namespace torshq::detail::onnx::exporting
