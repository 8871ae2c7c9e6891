#include "formats/integer_layer.hpp"

#include <algorithm>

#include "formats/rotation.hpp"
#include "kernels/levels.hpp"
#include "ops/layers/products.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "plan/frozen_draft.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {

CodeMatrix code_matrix_of(const LayerGeometry& geometry, const WeightCodes& codes) {
  CodeMatrix matrix;
  matrix.rows = geometry.rows();
  matrix.depth = geometry.depth();
  matrix.bits = codes.bits;
  matrix.group_size = codes.group_size < matrix.depth ? codes.group_size : 0;
  matrix.taps = static_cast<std::int32_t>(geometry.taps());
  matrix.conv_groups = static_cast<std::int32_t>(geometry.groups());
  return matrix;
}

Value spread_f32(const Tensor& tensor, const Shape& shape) {
  const Value& value = value_of(tensor);
  return dense_f32(value.viewed(value.layout.broadcast_to(shape)));
}

namespace {

void check_weight_codes(const CodeMatrix& matrix, const WeightCodes& codes) {
  if (matrix.bits < 1 || matrix.bits > 8 || matrix.group_size < 0) {
    fail("integer weights cannot have ", matrix.bits, " bits in groups of ", matrix.group_size);
  }
  const Shape shape = {matrix.rows, matrix.depth};
  if (codes.codes.dtype() != DType::i8 || codes.codes.shape() != shape) {
    fail("integer weights: the codes are ", codes.codes.dtype(), " ", codes.codes.shape(), ", not i8 ", shape);
  }
  const Shape scales = {matrix.rows, matrix.scales_per_row()};
  if (codes.scales.shape() != scales && codes.scales.shape() != Shape{1, 1}) {
    fail("integer weights: the scales have shape ", codes.scales.shape(), ", not ", scales, " or [1, 1]");
  }
  if (codes.zeros.defined() && (matrix.group_size != 0 || codes.zeros.shape() != codes.scales.shape())) {
    fail("integer weights: zero points must have the scales' shape ", codes.scales.shape(), ", and no groups");
  }
}

// All rows, or those of `indices`.
Value unpack_values(const PackedWeights& weights, const Value& indices) {
  KernelTask task(weights.packed().device(), UnpackWeights{weights.matrix()});
  task.input(UnpackWeights::kPacked, weights.packed());
  task.input(UnpackWeights::kRows, indices);
  const std::int64_t rows = indices.present() ? indices.numel() : weights.matrix().rows;
  Value values = task.output(UnpackWeights::kValues, {rows, weights.matrix().depth}, DType::f32);
  task.submit();
  return values;
}

Value look_up_rows(const char* op, const PackedWeights& weights, const Value& indices) {
  require_indices(op, "the indices", indices, 0, weights.matrix().rows - 1);
  const Value values = unpack_values(weights, reshaped(dense(indices), {indices.numel()}));
  return reshaped(values, joined(indices.shape(), {weights.matrix().depth}));
}

// Runs the kernel on x, whose first `sample_axes` axes count samples and whose order is the kernel's.
class IntegerProduct {
 public:
  IntegerProduct(const IntegerForm& layer, const Value& x, int sample_axes) : layer_(layer) {
    const InputQuantization& input = layer.input;
    const bool dynamic = input.mode == InputQuantization::Mode::dynamic;
    finds_codes_ = dynamic && input.codes.affine && input.codes.lo == 0 && input.codes.hi == 255 &&
                   !layer.geometry.slides() && layer.geometry.groups() == 1 && sample_axes + 1 == x.rank() &&
                   x.device().backend.dynamic_inputs() && !traces_for_c();
    if (input.mode == InputQuantization::Mode::none || finds_codes_) {
      x_ = dense_f32(x);
      return;
    }
    const Grid grid = input.mode == InputQuantization::Mode::fixed
                          ? input.grid
                          : dynamic_grid(x, first_axes(x.rank()) & ~first_axes(dynamic ? sample_axes : 0), input.codes);
    const auto flat = [](const Tensor& tensor) { return value_of(tensor).viewed(Layout::dense({tensor.numel()})); };
    scale_ = flat(grid.scale);
    zero_ = flat(grid.zero);
    const auto codes = [&](MapBuilder& map, DType type) {
      const Expr value = load_f32(map, x);
      const Expr scale = map.load(dynamic ? value_of(grid.scale) : scale_);
      const Expr zero = map.load(dynamic ? value_of(grid.zero) : zero_);
      return map.emit(Opcode::quantize, type, {value, scale, zero}, input.codes.lo, input.codes.hi);
    };
    MapBuilder map(x.device(), x.shape());
    const bool is_wide = input.codes.hi > 255;
    x_ = map.store(is_wide ? cast(codes(map, DType::f32), DType::u8) : codes(map, DType::u8));  // the cast wraps
    map.submit();
    if (!is_wide) return;

    const auto upper_byte = [](Expr code) { return unary(Opcode::floor, code * 0x1p-8); };
    MapBuilder upper(x.device(), x.shape());
    upper_x_ = upper.store(cast(upper_byte(codes(upper, DType::f32)), DType::u8));
    upper.submit();
    MapBuilder grids(x.device(), scale_.shape());
    const Expr zero = grids.load(zero_), upper_zero = upper_byte(zero);
    upper_scale_ = grids.store(grids.load(scale_) * 256);
    upper_zero_ = grids.store(upper_zero);
    zero_ = grids.store(zero - upper_zero * 256);
    grids.submit();
  }

  // Codes of more than 8 bits take one product for each of their two bytes.
  Value run(const Shape& x_shape, const Shape& y_shape, const Window& window, const Tensor& bias) {
    Value lower = run_bytes(x_shape, y_shape, window, bias);
    if (!upper_x_.present()) return lower;
    x_ = std::move(upper_x_), scale_ = std::move(upper_scale_), zero_ = std::move(upper_zero_);
    const Value upper = run_bytes(x_shape, y_shape, window, {});
    MapBuilder map(lower.device(), y_shape);
    Value sum = map.store(map.load(lower) + map.load(upper));
    map.submit();
    return sum;
  }

 private:
  Value run_bytes(const Shape& x_shape, const Shape& y_shape, const Window& window, const Tensor& bias) {
    KernelTask task(
        x_.device(),
        IntegerLayer{layer_.weights->matrix(), x_shape.rank() == 4, window, {}, matmul_precision(), finds_codes_});
    const std::int64_t offset = x_.layout.offset;
    x_.layout = Layout::dense(x_shape);
    x_.layout.offset = offset;
    task.input(IntegerLayer::kX, std::move(x_));
    task.input(IntegerLayer::kXScale, std::move(scale_));
    task.input(IntegerLayer::kXZero, std::move(zero_));
    task.input(IntegerLayer::kPacked, layer_.weights->packed());
    if (bias.defined()) task.input(Epilogue::kBias, dense_f32(value_of(bias)));
    Value y = task.output(Epilogue::kValues, y_shape, DType::f32);
    task.submit();
    return y;
  }

  const IntegerForm& layer_;
  bool finds_codes_ = false;
  Value x_, scale_, zero_, upper_x_, upper_scale_, upper_zero_;
};

Value integer_convolution(const IntegerForm& layer, const Value& x, const Tensor& bias, const Shape& result) {
  const Value images = x.permuted({0, 2, 3, 1});
  return channels_first(
      IntegerProduct(layer, images, 1)
          .run(images.shape(), {result[0], result[2], result[3], result[1]}, layer.geometry.conv.window, bias));
}

// The plain convolution whose channels are a transposed one's, at each place in a stride.
LayerGeometry phase_geometry(const LayerGeometry& transposed) {
  const Window& window = transposed.conv.window;
  LayerGeometry phased = transposed.as_convolution();
  for (int axis = 0; axis < 2; ++axis) {
    phased.weight_shape[0] *= window.stride[axis];
    phased.weight_shape[2 + axis] = divide_up(window.size[axis], window.stride[axis]);
    phased.conv.window.size[axis] = static_cast<std::int32_t>(phased.weight_shape[2 + axis]);
    phased.conv.window.padding[axis] = phased.conv.window.size[axis] - 1;
  }
  return phased;
}

// Scales for groups would not follow their codes, and a stride beyond the kernel would store mostly zeros.
bool has_phases(const LayerGeometry& geometry, const CodeMatrix& matrix) {
  const Window& window = geometry.conv.window;
  bool fits = geometry.kind == LayerKind::conv_transpose && matrix.group_size == 0;
  for (int axis = 0; fits && axis < 2; ++axis) {
    fits = window.size[axis] == geometry.weight_shape[2 + axis] && window.dilation[axis] == 1 &&
           window.stride[axis] > 0 && window.stride[axis] <= window.size[axis];
  }
  return fits && std::max(window.stride[0], window.stride[1]) > 1;
}

// From a value for each channel to one for each row, which run over [group, place in a stride, channel].
Tensor for_each_phase(const LayerGeometry& transposed, const Tensor& values) {
  if (!values.defined()) return values;
  const std::int64_t groups = transposed.groups(),
                     places = std::int64_t{transposed.conv.window.stride[0]} * transposed.conv.window.stride[1];
  return flatten(expand(reshape(values, {groups, 1, -1}), {groups, places, values.numel() / groups}));
}

WeightCodes phase_codes(const LayerGeometry& geometry, const WeightCodes& codes) {
  const LayerGeometry phased = phase_geometry(geometry);
  const std::int32_t *size = geometry.conv.window.size, *stride = geometry.conv.window.stride;
  const std::int64_t rows = geometry.rows(), groups = geometry.groups(), down = phased.weight_shape[2],
                     across = phased.weight_shape[3];
  const auto by_phase = [&](const Tensor& values) {
    return values.defined() && values.numel() > 1 ? unsqueeze(for_each_phase(geometry, values), 1) : values;
  };
  const Tensor floats = codes.codes.to(DType::f32);
  const Tensor taps = pad(reshape(codes.zeros.defined() ? floats - codes.zeros : floats, {rows, size[0], size[1], -1}),
                          {0, 0, across * stride[1] - size[1], 0, down * stride[0] - size[0], 0});
  const Tensor places = flip(reshape(taps, {groups, rows / groups, down, stride[0], across, stride[1], -1}), {3, 5});
  const Tensor matrix = reshape(permute(places, {0, 3, 5, 1, 2, 4, 6}), {phased.rows(), phased.depth()});
  const Tensor zeros = by_phase(codes.zeros);
  return {std::max(codes.bits, 2), 0, (zeros.defined() ? matrix + zeros : matrix).to(DType::i8), by_phase(codes.scales),
          zeros};
}

Value integer_conv_transpose(const IntegerForm& layer, const Tensor& x, const Tensor& bias, const Shape& result) {
  const Window& window = layer.geometry.conv.window;
  const auto convolved = [](const IntegerForm& plain, const Tensor& images, const Tensor& added) {
    return as_tensor(
        integer_convolution(plain, value_of(images), added, plain.geometry.result_shape(images.shape(), {})));
  };
  Tensor whole;
  if (const PackedWeights* phases = layer.weights->phases(window)) {
    IntegerForm phased{phase_geometry(layer.geometry), layer.input, {layer.weights, phases}};
    for (int axis = 0; axis < 2; ++axis) {
      const std::int64_t strides = divide_up(window.padding[axis] + result[2 + axis], window.stride[axis]);
      phased.geometry.conv.far_padding[axis] =
          static_cast<std::int32_t>(std::max<std::int64_t>(strides - x.size(2 + axis), 0));
    }
    const std::int64_t groups = layer.geometry.groups();
    const Tensor y = convolved(phased, x, for_each_phase(layer.geometry, bias));
    const Tensor places = permute(unflatten(y, 1, {groups, window.stride[0], window.stride[1], result[1] / groups}),
                                  {0, 5, 2, 6, 3, 1, 4});
    whole = permute(reshape(places, {y.size(0), y.size(2) * window.stride[0], y.size(3) * window.stride[1], result[1]}),
                    {0, 3, 1, 2});
  } else {
    whole =
        convolved({layer.geometry.as_convolution(), layer.input, layer.weights}, layer.geometry.spread_input(x), bias);
  }
  return value_of(narrow(narrow(whole, 2, window.padding[0], result[2]), 3, window.padding[1], result[3]));
}

// A stack of matrices is one grouped convolution, over images of one pixel.
Value integer_rows(const IntegerForm& layer, const Value& x, const Tensor& bias, const Shape& result) {
  const CodeMatrix& matrix = layer.weights->matrix();
  const InputRowsView rows(layer.geometry, x);
  const Shape samples = matrix.conv_groups == 1 ? Shape{rows.count()} : Shape{rows.count(), 1, 1};
  const Value product =
      IntegerProduct(layer, rows.values(), rows.sample_axes())
          .run(joined(samples, {matrix.conv_groups * matrix.depth}), joined(samples, {matrix.rows}), Window(), bias);
  return rows.result(product, result);
}

Tensor moved_if_defined(const Tensor& tensor, Device device) {
  return tensor.defined() ? as_tensor(transferred("to", value_of(tensor), device_state(device))) : tensor;
}

}  // namespace

PackedWeights::PackedWeights(const LayerGeometry& geometry, const WeightCodes& codes)
    : PackedWeights(code_matrix_of(geometry, codes), codes) {
  if (!has_phases(geometry, matrix_)) return;
  const AsideScope aside;
  phases_ = std::make_shared<PackedWeights>(phase_geometry(geometry), phase_codes(geometry, codes));
  phased_window_ = geometry.conv.window;
}

const PackedWeights* PackedWeights::phases(const Window& window) const {
  const bool fits = std::equal(window.stride, window.stride + 2, phased_window_.stride) &&
                    std::equal(window.dilation, window.dilation + 2, phased_window_.dilation);
  return fits ? phases_.get() : nullptr;
}

PackedWeights::PackedWeights(const CodeMatrix& matrix, const WeightCodes& codes)
    : matrix_(matrix),
      one_scale_(codes.scales.numel() == 1),
      has_zeros_(codes.zeros.defined()),
      stored_(codes.stored),
      multiples_(codes.multiples),
      offsets_(codes.offsets) {
  check_weight_codes(matrix, codes);
  const AsideScope aside;
  DeviceState& device = value_of(codes.codes).device();
  const int run = stored_.group_size();
  const bool as_levels =
      multiples_.defined() && device.device.is_cpu() && run % kLevelRun == 0 && matrix.depth % run == 0;
  matrix_.level_bits = as_levels ? stored_.bits() : 0;
  matrix_.level_group = as_levels ? run : 0;
  matrix_.level_offsets = as_levels && offsets_.defined();
  KernelTask task(device, PackWeights{matrix_});
  if (matrix_.level_offsets) task.input(PackWeights::kOffsets, value_of(offsets_));
  if (as_levels) task.input(PackWeights::kMultiples, value_of(multiples_));
  task.input(PackWeights::kCodes, dense(value_of(codes.codes)));
  task.input(PackWeights::kScales, spread_f32(codes.scales, {matrix.rows, matrix.scales_per_row()}));
  if (has_zeros_) task.input(PackWeights::kZeros, reshaped(spread_f32(codes.zeros, {matrix.rows, 1}), {matrix.rows}));
  const Value pending = task.output(0, {static_cast<std::int64_t>(device.backend.packed_bytes(matrix_))}, DType::u8);
  task.submit();
  packed_ = value_of(lasting(as_tensor(pending)));
}

WeightCodes PackedWeights::unpacked() const {
  const AsideScope aside;
  KernelTask task(packed_.device(), UnpackWeights{matrix_});
  task.input(UnpackWeights::kPacked, packed_);
  const Value codes = task.output(UnpackWeights::kCodes, {matrix_.rows, matrix_.depth}, DType::i8);
  const Value scales = task.output(UnpackWeights::kScales, {matrix_.rows, matrix_.scales_per_row()}, DType::f32);
  const Value zeros = has_zeros_ ? task.output(UnpackWeights::kZeros, {matrix_.rows}, DType::f32) : Value();
  task.submit();
  const Layout layout = Layout::dense(one_scale_ ? Shape{1, 1} : scales.shape());
  return {matrix_.bits,
          matrix_.group_size,
          as_tensor(codes),
          as_tensor(scales.viewed(layout)),
          has_zeros_ ? as_tensor(zeros.viewed(layout)) : Tensor(),
          stored_,
          multiples_,
          offsets_};
}

Scheme PackedWeights::scheme() const {
  if (matrix_.group_size != 0) return Scheme::per_group(matrix_.bits, matrix_.group_size);
  if (has_zeros_) return (one_scale_ ? Scheme::per_tensor_affine : Scheme::per_channel_affine)(matrix_.bits);
  return (one_scale_ ? Scheme::per_tensor_symmetric : Scheme::per_channel_symmetric)(matrix_.bits);
}

Scheme InputQuantization::scheme() const {
  int bits = 1;
  while (static_cast<float>(1 << bits) <= codes.hi - codes.lo) ++bits;
  if (mode == Mode::none) return Scheme::float32();
  return (codes.affine ? Scheme::per_tensor_affine : Scheme::per_tensor_symmetric)(bits);
}

Tensor PackedWeights::values() const { return as_tensor(unpack_values(*this, {})); }

std::shared_ptr<const PackedWeights> PackedWeights::to(Device device) const {
  if (packed_.device().device == device) return std::make_shared<PackedWeights>(*this);
  WeightCodes codes = unpacked();
  for (Tensor* part : {&codes.codes, &codes.scales, &codes.zeros}) *part = moved_if_defined(*part, device);
  const auto moved = std::make_shared<PackedWeights>(PackedWeights(matrix_, codes));
  if (phases_ != nullptr) moved->phases_ = phases_->to(device);
  moved->phased_window_ = phased_window_;
  return moved;
}

void IntegerForm::set_target(Target runtime) {
  target = runtime;
  const bool has_integer_bias = target == Target::onnxruntime && weights != nullptr &&
                                input.mode == InputQuantization::Mode::fixed &&
                                (geometry.kind == LayerKind::convolution || geometry.is_plain_matrix());
  const AsideScope aside;
  bias_unit = has_integer_bias
                  ? lasting(clamp_min(flatten(weights->unpacked().scales * input.grid.scale), kSmallestScale))
                  : Tensor();
}

bool IntegerForm::reads_bytes() const {
  return input.mode == InputQuantization::Mode::fixed && input.codes.affine && input.codes.lo == 0 &&
         input.codes.hi == 255 && !input_factors.defined();
}

bool IntegerForm::is_on(Device device) const {
  if (weights != nullptr) return weights->packed().device().device == device;
  return !input.grid.scale.defined() || input.grid.scale.device() == device;
}

std::shared_ptr<const IntegerForm> IntegerForm::to(Device device) const {
  return to(device, weights != nullptr ? weights->to(device) : nullptr);
}

std::shared_ptr<const IntegerForm> IntegerForm::to(Device device, std::shared_ptr<const PackedWeights> moved) const {
  auto form = std::make_shared<IntegerForm>(*this);
  form->weights = std::move(moved);
  for (Tensor* part :
       {&form->input.grid.scale, &form->input.grid.zero, &form->input_factors, &form->bias_offset, &form->column_means,
        &form->result.scale, &form->result.zero, &form->bias_unit, &form->rotation}) {
    *part = moved_if_defined(*part, device);
  }
  for (auto& use : form->uses) use.second = use.second->to(device, form->weights);
  return form;
}

const char* IntegerLayerOp::name() const {
  constexpr const char* kNames[] = {"integer_linear", "integer_matmul",    "integer_matmul",
                                    "integer_conv",   "integer_embedding", "integer_conv_transpose"};
  return kNames[static_cast<std::size_t>(layer->geometry.kind)];
}

void IntegerLayerOp::lower(Lowering& call) const {
  const LayerGeometry& geometry = layer->geometry;
  const Value& x = call.value(0);
  if (geometry.kind == LayerKind::embedding) return call.give(look_up_rows(call.op, *layer->weights, x));

  require_floating(call.op, "x", x);
  const Tensor& bias = call.inputs[1];
  const Shape result = geometry.result_shape(x.shape(), bias);
  const bool convolution = geometry.slides();
  Value y;
  if (layer->input.mode == InputQuantization::Mode::none && (convolution || layer->weights->matrix().conv_groups > 1)) {
    // Float inputs meet packed weights only in the linear kernel. Here the weights are widened for the one call.
    const Tensor weight = geometry.from_matrix(layer->weights->values());
    y = value_of(geometry.apply(as_tensor(converted(x, DType::f32)), weight, bias));
  } else if (geometry.kind == LayerKind::conv_transpose) {
    y = integer_conv_transpose(*layer, call.inputs[0], bias, result);
  } else {
    y = convolution ? integer_convolution(*layer, x, bias, result) : integer_rows(*layer, x, bias, result);
  }
  call.give(x.dtype == DType::f32 ? std::move(y) : converted(y, x.dtype));
}

Tensor with_input_factors(const LayerGeometry& geometry, const Tensor& x, const Tensor& factors,
                          const Tensor& column_means, FunctionRef<Tensor(const Tensor&)> layer) {
  if (!factors.defined()) return layer(x);
  if (geometry.kind == LayerKind::embedding) {
    const Tensor rows = layer(x);
    return (column_means.defined() ? rows * factors + column_means : rows * factors).to(rows.dtype());
  }
  const Shape result = geometry.result_shape(x.shape(), {});
  // Each matrix of a stack has its own factors, so a vector cannot stay one.
  const bool spreads = x.rank() == 1 && geometry.weight_shape.rank() > 2;
  const Tensor matrix = spreads ? unsqueeze(x, geometry.kind == LayerKind::matmul ? 0 : 1) : x;
  const Tensor scaled = matrix * as_tensor(reshaped(value_of(factors), geometry.over_input(matrix.rank())));
  const Tensor y = layer(scaled.dtype() == x.dtype() ? scaled : scaled.to(x.dtype()));
  if (column_means.defined()) return (y + sum(x * column_means, -1, true)).to(y.dtype());
  return spreads ? reshape(y, result) : y;
}

Tensor bias_plus_offset(const Tensor& bias, const Tensor& offset) {
  if (!offset.defined()) return bias;
  return bias.defined() ? bias + offset : offset;
}

Tensor rounded_input(const LayerGeometry& geometry, const InputQuantization& input, const Tensor& x) {
  if (input.mode == InputQuantization::Mode::none) return x;
  if (input.mode == InputQuantization::Mode::fixed) return fake_quantized(x, input.grid, input.codes);
  geometry.result_shape(x.shape(), {});
  DynamicFakeQuantizeOp op;
  op.codes = input.codes;
  if (input.mode == InputQuantization::Mode::groups) {
    const std::int64_t depth = geometry.depth(), groups = divide_up(depth, std::int64_t{input.group_size});
    const Tensor runs = unflatten(pad(x, {0, groups * input.group_size - depth}), -1, {groups, input.group_size});
    op.axes = 1U << static_cast<unsigned>(x.rank());
    return narrow(flatten(apply_one(op, {runs}), -2), -1, 0, depth);
  }
  op.axes = input.mode == InputQuantization::Mode::whole ? first_axes(x.rank()) : geometry.dynamic_axes(x.rank());
  return apply_one(op, {x});
}

Tensor run_layer(const std::shared_ptr<const IntegerForm>& layer, const Tensor& x, const Tensor& bias,
                 const Tensor& weight) {
  const LayerGeometry& geometry = layer->geometry;
  // Other runtimes have integer kernels between f32 values alone.
  if (layer->target != Target::torshq && layer->weights != nullptr && is_floating(x.dtype()) && x.dtype() != DType::f32)
    return run_layer(layer, x.to(DType::f32), bias.defined() ? bias.to(DType::f32) : bias).to(x.dtype());
  Tensor total_bias = bias_plus_offset(bias, layer->bias_offset);
  if (total_bias.defined() && layer->bias_unit.defined()) {
    const Tensor units = total_bias / layer->bias_unit;
    total_bias = where(abs(units) < kMostBiasUnits, round(units) * layer->bias_unit, total_bias);
  }
  const Tensor y =
      with_input_factors(geometry, x, layer->input_factors, layer->column_means, [&](const Tensor& scaled) {
        const Tensor input = rotated_input(geometry, scaled, layer->rotation);
        if (layer->weights == nullptr)
          return geometry.apply(rounded_input(geometry, layer->input, input), weight, total_bias);
        IntegerLayerOp op;
        op.layer = layer;
        if (layer->input.mode != InputQuantization::Mode::groups) return apply_one(op, {input, total_bias});
        op.layer = std::make_shared<IntegerForm>(IntegerForm{geometry, {}, layer->weights});
        return apply_one(op, {rounded_input(geometry, layer->input, input), total_bias});
      });
  if (layer->result.scale.defined()) return through_bytes(y, layer->result);
  const bool narrows = geometry.kind == LayerKind::embedding && weight.defined() && weight.dtype() != DType::f32;
  return narrows ? y.to(weight.dtype()) : y;
}

Tensor run_layer(const std::shared_ptr<const IntegerForm>& layer, const Op& op, Span<Tensor> inputs) {
  const LayerGeometry& geometry = layer->geometry;
  const Tensor &x = inputs[geometry.input_position()], &weight = inputs[geometry.weight_position()];
  const Tensor bias = inputs.size() > 2 ? inputs[2] : Tensor();
  if (geometry.has_window_of(op)) return run_layer(layer, x, bias, weight);
  const auto windowed = std::make_shared<IntegerForm>(*layer);
  windowed->geometry = geometry.with_window_of(op);
  return run_layer(windowed, x, bias, weight);
}

}  // namespace torshq::detail
