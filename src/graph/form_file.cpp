#include "graph/form_file.hpp"

#include <algorithm>

#include "base/bytes.hpp"
#include "formats/number_format.hpp"
#include "formats/rotation.hpp"
#include "formats/stored_codes.hpp"
#include "kernels/levels.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

Tensor packed_code_tensor(const std::vector<std::int8_t>& codes, int bits, const CodePacking& packing) {
  const std::int64_t size = packing.bytes(static_cast<std::int64_t>(codes.size()), bits);
  std::uint8_t* writable = nullptr;
  const Bytes bytes = allocate_bytes(static_cast<std::uint64_t>(size), writable);
  packing.pack(codes.data(), codes.size(), bits, writable);
  return wrap_memory(bytes.data, {size}, DType::u8, bytes.owner);
}

// The codes never pass through the cache of tensor memory, which would keep their room.
Tensor unpacked_code_tensor(const Tensor& packed, const Shape& shape, int bits, const CodePacking& packing) {
  const Value source = value_of(lasting(
      packed.device().is_cpu() && value_of(packed).layout.is_dense() ? packed : contiguous(packed).to(Device::cpu())));
  const auto* first = reinterpret_cast<const std::uint8_t*>(source.buffer->data) + source.layout.offset;
  if (bits == 8) return wrap_memory(first, shape, DType::i8, source.buffer);
  std::uint8_t* writable = nullptr;
  const Bytes codes = allocate_bytes(static_cast<std::uint64_t>(shape.numel()), writable);
  packing.unpack(first, codes.size, bits, reinterpret_cast<std::int8_t*>(writable));
  return wrap_memory(codes.data, shape, DType::i8, codes.owner);
}

}  // namespace

const std::string& FormWriter::write(const std::string& prefix, const IntegerForm& form) {
  const auto [entry, is_new] = prefixes_.emplace(&form, prefix);
  if (!is_new) return entry->second;
  if (form.input.mode == InputQuantization::Mode::fixed) put_grid(prefix + "input_", form.input.grid, DType::u8);
  put(prefix + "input_factors", form.input_factors);
  put(prefix + "column_means", form.column_means);
  put(prefix + "bias_offset", form.bias_offset);
  put_grid(prefix + "result_", form.result, DType::u8);
  if (form.weights != nullptr) write_codes(prefix, *form.weights);
  return entry->second;
}

void FormWriter::write_codes(const std::string& prefix, const PackedWeights& weights) {
  if (!prefixes_.emplace(&weights, prefix).second) return;
  const WeightCodes plain = weights.unpacked();
  const Scheme scheme = weights.stored_scheme();
  const NumberFormat& format = NumberFormat::of(scheme);
  if (plain.stored.is_float()) {
    put(prefix + "codes", packed_code_tensor(plain.codes.to_vector<std::int8_t>(), plain.bits, *format.packing));
    return put_grid(prefix + "weight_", {plain.scales, plain.zeros}, DType::i8);
  }
  const StoredCodes stored(plain);
  put(prefix + "codes", packed_code_tensor(stored.codes, stored.scheme.bits(), *format.packing));
  put(prefix + "weight_scale", plain.scales.to(format.scales.type));
  if (format.scales.nested)
    put(prefix + "weight_multiples", packed_code_tensor(stored.multiples, kMultipleBits, *format.packing));
  put(prefix + "weight_group_offsets", plain.offsets);
}

void FormWriter::put(const std::string& name, const Tensor& tensor) {
  if (tensor.defined() && !tensors_.emplace(name, snapshot(lasting(tensor))).second) {
    fail("state: two tensors are named '", name, "'");
  }
}

void FormWriter::put_grid(const std::string& of, const Grid& grid, DType zero_type) {
  put(of + "scale", grid.scale);
  if (!grid.zero.defined()) return;
  const bool is_wide = zero_type == DType::u8 && grid.zero.numel() == 1 && grid.zero.item() > 255;
  put(of + "zero_point", grid.zero.to(is_wide ? DType::i32 : zero_type));
}

FormOutline FormOutline::of(const IntegerForm& form) {
  const int rotation = form.rotation.defined() ? static_cast<int>(form.rotation.size(0)) : 0;
  if (const Scheme stored = form.weights != nullptr ? form.weights->stored_scheme() : Scheme::float32();
      is_searched(stored))
    return {form.geometry, form.input, stored.bits(), stored.group_size(), stored, Target::torshq, rotation};
  const CodeMatrix* matrix = form.weights != nullptr ? &form.weights->matrix() : nullptr;
  return {form.geometry,
          form.input,
          matrix != nullptr ? matrix->bits : 0,
          matrix != nullptr ? matrix->group_size : 0,
          Scheme::float32(),
          form.target,
          rotation};
}

void FormOutline::fields(Fields& show) {
  show("kind", geometry.kind, "linear|matmul|matmul_left|convolution|embedding|conv_transpose")("shape",
                                                                                                geometry.weight_shape);
  show("bits", bits)("group_size", group_size)("input", input.mode, "float|fixed|dynamic|whole|groups");
  if (target != Target::torshq || show.is_given("target"))
    show("target", target, "torshq|onnxruntime|openvino|tensorrt");
  if (input.mode == InputQuantization::Mode::groups) {
    show("input_group_size", input.group_size);
    if (input.group_size < 1 || input.group_size > geometry.weight_shape.numel() || !geometry.is_plain_matrix() ||
        bits == 0)
      fail_on_input("its input cannot be rounded in groups of ", input.group_size);
  }
  // Files without these formats stay as the releases before them can read.
  if (!stored.is_float() || show.is_given("family")) {
    constexpr Scheme (*kFamilies[])(int, int) = {Scheme::signed_groups, Scheme::uneven_groups, Scheme::nested_groups,
                                                 Scheme::offset_groups};
    int family = is_nested(stored) ? 2 + int{has_offsets(stored)} : int{NumberFormat::of(stored).levels.uneven};
    show("family", family, "signed_groups|uneven_groups|nested_groups|offset_groups");
    if (bits < 2 || bits > (family == 0 ? 8 : 6) || group_size < 1)
      fail_on_input("its family has no format of ", bits, " bits in groups of ", group_size);
    stored = kFamilies[family](bits, group_size);
  }
  if (geometry.slides()) geometry.conv.fields(show);
  if (geometry.kind == LayerKind::conv_transpose) show("output_padding", geometry.output_padding);
  if (input.mode != InputQuantization::Mode::none) input.codes.fields(show);
  check_extents((ErrorSubject::prefix() + "its weight").c_str(), geometry.weight_shape);
  const bool is_table = geometry.kind == LayerKind::embedding;
  if (!geometry.is_valid() || bits < (is_table ? 1 : 0) || bits > 8 || group_size < 0 || input.codes.lo < 0 ||
      input.codes.binary) {
    fail_on_input("no kernel runs a weight of shape ", geometry.weight_shape, " at ", bits,
                  " bits, with input codes from ", input.codes.lo);
  }
  if (rotation == 0 && !show.is_given("rotation")) return;
  show("rotation", rotation);
  if (rotation != rotation_size(geometry) || input.mode == InputQuantization::Mode::fixed || target != Target::torshq)
    fail_on_input("its input cannot be rotated in runs of ", rotation);
}

const Tensor& FormReader::take(const std::string& name, const Shape& shape, DType dtype) {
  if (!has(name)) fail_on_input("a tensor is missing: '", name, "'");
  const Tensor& tensor = tensors_.at(name);
  if (tensor.shape() != shape || tensor.dtype() != dtype) {
    fail_on_input("'", name, "' is ", tensor.dtype(), ' ', tensor.shape(), ", but ", dtype, ' ', shape, " is expected");
  }
  taken.push_back(name);
  return tensor;
}

Tensor FormReader::required(const std::string& name, const Shape& shape, float lo, float hi, DType dtype) {
  const std::vector<float> values = take(name, shape, dtype).to_vector();
  for (const float value : values) {
    if (!(value >= lo && value <= hi))
      fail_on_input("'", name, "' holds ", value, ", which is not between ", lo, " and ", hi);
  }
  return lasting(tensor(values, shape, device_));
}

Tensor FormReader::optional(const std::string& name, const Shape& shape, float lo, float hi, DType dtype) {
  return has(name) ? required(name, shape, lo, hi, dtype) : Tensor();
}

Grid FormReader::grid(const std::string& of, const Shape& shape, const CodeRange& codes) {
  const float lo = codes.affine ? codes.lo : codes.center, hi = codes.affine ? codes.hi : codes.center;
  const std::string zero = of + "zero_point";
  const bool is_wide = hi > 255 && has(zero) && tensors_.at(zero).dtype() == DType::i32;
  return {required(of + "scale", shape, kSmallestScale / 2),
          required(zero, shape, lo, hi, is_wide ? DType::i32 : DType::u8)};
}

WeightCodes FormReader::read_stored_codes(const Scheme& scheme, const Shape& shape, const std::string& prefix) {
  const NumberFormat& format = NumberFormat::of(scheme);
  const auto fields = [&](const char* name, std::int64_t count, int bits) {
    const Tensor& packed = take(prefix + name, {format.packing->bytes(count, bits)}, DType::u8);
    return unpacked_code_tensor(packed, {count}, bits, *format.packing).to_vector<std::int8_t>();
  };
  StoredCodes stored(scheme, 0, shape[1]);
  stored.codes = fields("codes", shape.numel(), scheme.bits());
  stored.rows = shape[0];
  if (format.scales.nested) stored.multiples = fields("weight_multiples", shape[0] * stored.groups(), kMultipleBits);
  if (format.scales.offsets)
    stored.offsets =
        take(prefix + "weight_group_offsets", {shape[0], stored.groups()}, DType::i8).to_vector<std::int8_t>();
  stored.scales =
      required(prefix + "weight_scale", stored.scales_shape(), -kLargest, kLargest, format.scales.type).to_vector();
  return stored.widened(device_);
}

std::shared_ptr<const PackedWeights> FormReader::read_codes(const FormOutline& outline, const std::string& prefix) {
  const LayerGeometry& geometry = outline.geometry;
  std::shared_ptr<const PackedWeights>& known = codes_[prefix];
  if (known != nullptr) {
    const CodeMatrix& matrix = known->matrix();
    if (matrix.rows != geometry.rows() || matrix.depth != geometry.depth() || matrix.taps != geometry.taps() ||
        matrix.conv_groups != geometry.groups()) {
      fail_on_input("its weight of shape ", geometry.weight_shape, " cannot share '", prefix, "codes'");
    }
    return known;
  }
  const Shape shape = {geometry.rows(), geometry.depth()};
  if (!outline.stored.is_float()) {
    known = std::make_shared<PackedWeights>(geometry, read_stored_codes(outline.stored, shape, prefix));
    consumed_();
    return known;
  }
  const Scheme scheme = outline.group_size != 0 ? Scheme::per_group(outline.bits, outline.group_size)
                                                : Scheme::per_channel_symmetric(outline.bits);
  const CodePacking& packing = *NumberFormat::of(scheme).packing;
  const Tensor& packed = take(prefix + "codes", {packing.bytes(shape.numel(), outline.bits)}, DType::u8);
  const bool has_one_scale = has(prefix + "weight_scale") && tensors_.at(prefix + "weight_scale").numel() == 1;
  const Shape scales =
      has_one_scale && outline.group_size == 0
          ? Shape{1, 1}
          : Shape{shape[0], CodeMatrix{shape[0], shape[1], outline.bits, outline.group_size}.scales_per_row()};
  const WeightCodes codes{outline.bits, outline.group_size,
                          unpacked_code_tensor(packed, shape, outline.bits, packing).to(device_),
                          required(prefix + "weight_scale", scales, kSmallestScale / 2),
                          optional(prefix + "weight_zero_point", scales, -128, 127, DType::i8)};
  known = std::make_shared<PackedWeights>(geometry, codes);
  consumed_();
  return known;
}

std::shared_ptr<const IntegerForm> FormReader::read(const FormOutline& outline, const std::string& prefix,
                                                    const std::string& prefix_of_codes) {
  const LayerGeometry& geometry = outline.geometry;
  const auto form = std::make_shared<IntegerForm>(
      IntegerForm{geometry, outline.input, outline.bits != 0 ? read_codes(outline, prefix_of_codes) : nullptr});
  if (form->input.mode == InputQuantization::Mode::fixed)
    form->input.grid = grid(prefix + "input_", {}, form->input.codes);
  form->input_factors = optional(prefix + "input_factors", {geometry.input_channels()}, kSmallestScale / 2);
  form->column_means = optional(prefix + "column_means", {geometry.depth()});
  form->bias_offset = optional(prefix + "bias_offset", {geometry.rows()});
  if (has(prefix + "result_scale")) form->result = grid(prefix + "result_", {}, CodeRange());
  form->rotation = hadamard_rotation(outline.rotation, device_);
  if (outline.target != Target::torshq) form->set_target(outline.target);
  return form;
}

std::size_t stored_form_bytes(const IntegerForm& form, std::vector<const PackedWeights*>& counted) {
  std::size_t bytes = form.input.mode == InputQuantization::Mode::fixed ? sizeof(float) + 1 : 0;
  if (form.result.scale.defined()) bytes += sizeof(float) + 1;
  for (const Tensor* part : {&form.input_factors, &form.column_means, &form.bias_offset})
    bytes += part->defined() ? stored_bytes(*part) : 0;
  const PackedWeights* weights = form.weights.get();
  if (weights == nullptr || std::count(counted.begin(), counted.end(), weights) != 0) return bytes;
  counted.push_back(weights);
  const CodeMatrix& matrix = weights->matrix();
  return bytes + static_cast<std::size_t>(scheme_bytes(weights->stored_scheme(), matrix.rows, matrix.depth));
}

std::size_t integer_layer_bytes(const Graph& graph) {
  std::size_t bytes = 0;
  std::vector<const PackedWeights*> counted;
  for (const LayerUse* use : graph.layers()) bytes += stored_form_bytes(*use->form, counted);
  std::vector<bool> is_counted(graph.constants.size());
  graph.visit_nodes([&](const Node& node) {
    const Tensor& bias = graph.constants[node.input(2)].tensor;
    if (node.layers.empty() || !bias.defined() || TensorAccess::identity(bias)->role != Role::result ||
        is_placeholder(bias) || is_counted[node.input(2)])
      return;
    is_counted[node.input(2)] = true;
    bytes += stored_bytes(bias);
  });
  return bytes;
}

}  // namespace torshq::detail
