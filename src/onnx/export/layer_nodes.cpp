// Products, windows, norms and quantized layers, in ONNX.
#include <limits>

#include "onnx/export/translation.hpp"
#include "ops/layers/attention_ops.hpp"
#include "ops/layers/normalization_ops.hpp"
#include "ops/layers/window_ops.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

struct WindowPlace {
  const Window& window;
  const std::int32_t* far_padding;
};

constexpr std::size_t kPadsAttribute = 3;

template <class Class, class Getter>
std::vector<Setting> window_attributes(Call& call, const Class& op, const Getter& place_of) {
  constexpr const char* kNames[] = {"kernel_shape", "strides", "dilations", "pads", "pads"};
  std::vector<Setting> attributes;
  for (std::size_t field = 0; field < 5; ++field) {
    if (field <= kPadsAttribute) attributes.push_back({kNames[field], Shape{}});
    for (int axis = 0; axis < 2; ++axis) {
      const Series values = call.series(op, [&](const Class& each) {
        const auto& [window, far_padding] = place_of(each);
        const std::int32_t* fields[] = {window.size, window.stride, window.dilation, window.padding, far_padding};
        return fields[field][axis];
      });
      call.require_steady(values, "window");
      attributes.back().integers.push_back(static_cast<std::int64_t>(values[0]));
    }
  }
  return attributes;
}

// Of a ConvOp, or of an IntegerLayerOp.
const ConvOp& convolution_in(const Op& op) {
  const auto* integer = op.as<IntegerLayerOp>();
  return integer != nullptr ? integer->layer->geometry.conv : static_cast<const ConvOp&>(op);
}

Wire convolve(Call& call, const Wire& x, const Wire& weight, const Wire& bias) {
  std::vector<Setting> attributes = window_attributes(call, call.op(), [](const Op& each) {
    return WindowPlace{convolution_in(each).window, convolution_in(each).far_padding};
  });
  attributes.push_back({"group", convolution_in(call.op()).groups});
  return call.out.node("Conv", {x, weight, bias}, attributes);
}

Wire plus_optional(Writer& out, const Wire& x, const Wire& term) {
  return term.present() ? out.node("Add", {x, term}) : x;
}

Wire affine(Writer& out, const Wire& x, const Wire& weight, const Wire& bias) {
  return plus_optional(out, weight.present() ? out.node("Mul", {x, weight}) : x, bias);
}

Wire gemm(Writer& out, const Wire& x, const Wire& weight, const Wire& bias) {
  return out.node("Gemm", {x, weight, bias}, {{"transB", 1}});
}

Wire translate_linear(Call& call) {
  Writer& out = call.out;
  if (call.rank(0) == 2) return gemm(out, call.input(0), call.input(1), call.input(2));
  return plus_optional(out, out.node("MatMul", {call.input(0), out.transpose(call.input(1), {1, 0})}), call.input(2));
}

Wire translate_integer_layer(const IntegerForm& form, Call& call) {
  Writer& out = call.out;
  const LayerGeometry& geometry = form.geometry;
  if (geometry.kind == LayerKind::embedding) return call.qdq.rows(call.path, *form.weights, call.input(0));
  const int rank = call.rank(0);
  const Wire x = call.qdq.rounded(call.path, call.input(0), form.input, axes_in(geometry.dynamic_axes(rank), rank));
  const Wire bias = call.input(1);
  // Runtimes know blocked weights as the second operand of a MatMul.
  if (geometry.kind == LayerKind::linear && (rank != 2 || form.weights->matrix().group_size != 0)) {
    return plus_optional(out, out.node("MatMul", {x, call.qdq.matrix(call.path, *form.weights, true)}), bias);
  }
  const Wire weight = call.qdq.weight(call.path, form);
  if (geometry.kind == LayerKind::linear) return gemm(out, x, weight, bias);
  if (geometry.kind == LayerKind::convolution) return convolve(call, x, weight, bias);
  const Wire product = out.formula(geometry.kind == LayerKind::matmul ? "MatMul(a, b)" : "MatMul(b, a)", {x, weight});
  return plus_optional(out, product, bias.present() ? out.reshape(bias, dims_of(geometry.over_result(rank))) : bias);
}

Wire translate_fake_quantize(const FakeQuantizeOp& op, Call& call) {
  const Grid grid = {call.entry(1).constant, call.entry(2).constant};
  const bool is_one_grid =
      grid.scale.defined() && grid.zero.defined() && grid.scale.numel() == 1 && grid.zero.numel() == 1;
  if (!is_one_grid || op.codes.binary || op.codes.lo < 0) {
    return call.qdq.rounded(call.input(0), call.input(1), call.input(2), op.codes);
  }
  return call.qdq.rounded(call.path, call.input(0), {InputQuantization::Mode::fixed, op.codes, grid}, {});
}

std::vector<Wire> translate_quantization(Call& call) {
  const Op& op = call.op();
  if (const auto* integer = op.as<IntegerLayerOp>()) return {translate_integer_layer(*integer->layer, call)};
  if (const auto* fake = op.as<FakeQuantizeOp>()) return {translate_fake_quantize(*fake, call)};
  if (const auto* dynamic = op.as<DynamicFakeQuantizeOp>()) {
    return {call.qdq.rounded(call.path, call.input(0), {InputQuantization::Mode::dynamic, dynamic->codes},
                             axes_in(dynamic->axes, call.rank(0)))};
  }
  if (const auto* quantize = op.as<QuantizeOp>()) {
    return {call.qdq.codes(call.input(0), call.input(1), call.input(2), quantize->codes)};
  }
  if (op.as<DequantizeOp>() == nullptr) return {};
  return {call.out.formula("Mul(Sub(Float(a), c), b)", {call.input(0), call.input(1), call.input(2)})};
}

Wire translate_conv_transpose(const ConvTransposeOp& op, Call& call) {
  std::vector<Setting> attributes = window_attributes(call, op, [](const ConvTransposeOp& each) {
    return WindowPlace{each.window, each.far_padding};
  });
  for (const int axis : {0, 1}) {
    call.require_steady(call.series(op, [&](const ConvTransposeOp& each) { return each.output_padding[axis]; }),
                        "padding");
  }
  attributes.push_back({"group", op.groups});
  Writer& out = call.out;
  if (op.output_padding[0] < op.window.stride[0] && op.output_padding[1] < op.window.stride[1]) {
    attributes.push_back({"output_padding", Shape{op.output_padding[0], op.output_padding[1]}});
    return out.node("ConvTranspose", {call.input(0), call.input(1), call.input(2)}, attributes);
  }
  // Runtimes refuse the larger padding that dilation allows, so the far ends are cut or extended afterwards.
  attributes[kPadsAttribute] = {"pads", Shape{op.window.padding[0], op.window.padding[1], 0, 0}};
  const Wire ends = out.integers(
      {0, 0, 0, 0, 0, 0, op.output_padding[0] - op.far_padding[0], op.output_padding[1] - op.far_padding[1]});
  const Wire y = out.node("Pad", {out.node("ConvTranspose", {call.input(0), call.input(1)}, attributes), ends});
  return call.has(2) ? out.node("Add", {y, out.reshape(call.input(2), {-1, 1, 1})}) : y;
}

// [outputs, inputs] along one axis. Output i is the mean of the inputs j whose spans overlap its own.
Wire averaging_matrix(Call& call, int axis) {
  const Series inputs = call.extents(0, axis);
  const Series outputs = call.extents(Call::kResult, axis);
  Writer& out = call.out;
  const Wire column = out.integers({1});
  const Wire overlaps =
      out.formula("Float(And(Greater(Mul(Add(b, 1), c), Mul(a, d)), Less(Mul(b, c), Mul(Add(a, 1), d))))",
                  {out.node("Unsqueeze", {counting_to(call, outputs), column}), counting_to(call, inputs),
                   call.sizes({outputs}), call.sizes({inputs})});
  return out.formula("Div(a, ReduceSum(a, b))", {overlaps, column});
}

Wire translate_pool(const PoolOp& op, Call& call) {
  Writer& out = call.out;
  const Wire x = call.input(0, Element::f32);
  if (op.pooling.adaptive) {
    const auto is_one = [&](int axis) {
      return is_steady(call.extents(Call::kResult, axis)) && op.adaptive_size[axis - 2] == 1;
    };
    if (is_one(2) && is_one(3)) return out.node("GlobalAveragePool", {x});
    return out.formula("MatMul(b, MatMul(a, Transpose(c)))", {x, averaging_matrix(call, 2), averaging_matrix(call, 3)});
  }
  std::vector<Setting> attributes = window_attributes(call, op, [](const PoolOp& each) {
    return WindowPlace{each.pooling.window, each.far_padding};
  });
  if (op.ceil_mode) attributes.push_back({"ceil_mode", 1});
  if (op.pooling.kind == Pooling::Kind::max) return out.node("MaxPool", {x}, attributes);
  attributes.push_back({"count_include_pad", op.pooling.counts_padding ? 1 : 0});
  return out.node("AveragePool", {x}, attributes);
}

Wire translate_interpolate(const InterpolateOp& op, Call& call) {
  const bool floors = op.mode == Interpolation::nearest;
  const std::vector<Setting> attributes = {{"mode", op.mode == Interpolation::bilinear ? "linear" : "nearest"},
                                           {"coordinate_transformation_mode", op.align_corners ? "align_corners"
                                                                              : floors         ? "asymmetric"
                                                                                               : "half_pixel"},
                                           {"nearest_mode", floors ? "floor" : "round_prefer_ceil"}};
  const Wire x = call.input(0, Element::f32);
  if (op.scale_factors.empty()) {
    return call.out.node("Resize", {x, {}, {}, call.sizes(call.extents(Call::kResult))}, attributes);
  }
  std::vector<float> factors = {1, 1};
  for (std::size_t axis = 0; axis < op.scale_factors.size(); ++axis) {
    call.require_steady(call.series(op, [&](const InterpolateOp& each) { return each.scale_factors[axis]; }), "factor");
    factors.push_back(static_cast<float>(op.scale_factors[axis]));
  }
  return call.out.node("Resize", {x, {}, call.out.reals(factors)}, attributes);
}

// The input, or else `value` in this shape.
Wire input_or_filled(Call& call, std::size_t position, float value, Span<Series> shape) {
  return call.has(position) ? call.input(position)
                            : call.out.node("Expand", {call.out.number(value), call.sizes(shape)});
}

Wire translate_batch_norm(const BatchNormOp& op, Call& call) {
  if (op.training) return call.refuse("it uses the batch's own statistics, in eval() too");
  const Series channels = call.extents(0, 1);
  return call.out.node("BatchNormalization",
                       {call.input(0), input_or_filled(call, BatchNormOp::kWeight, 1, {channels}),
                        input_or_filled(call, BatchNormOp::kBias, 0, {channels}), call.input(BatchNormOp::kRunningMean),
                        call.input(BatchNormOp::kRunningVariance)},
                       {{"epsilon", op.eps}});
}

Wire translate_layer_norm(const LayerNormOp& op, Call& call) {
  Writer& out = call.out;
  const int axes = op.normalized_shape.rank();
  if (!op.centered) {
    const Wire scaled = out.formula("Div(a, Sqrt(Add(ReduceMean(Mul(a, a), b), c)))",
                                    {call.input(0), out.integers(axes_in(first_axes(axes), axes)), out.number(op.eps)});
    return affine(out, scaled, call.input(1), call.input(2));
  }
  const std::vector<Series> shape = call.extents(0);
  const Wire weight = input_or_filled(call, 1, 1, Span<Series>(shape).from(shape.size() - op.normalized_shape.size()));
  return out.node("LayerNormalization", {call.input(0), weight, call.input(2)}, {{"axis", -axes}, {"epsilon", op.eps}});
}

Wire translate_group_norm(const GroupNormOp& op, Call& call) {
  Writer& out = call.out;
  call.require_steady(call.series(op, [](const GroupNormOp& each) { return each.groups; }), "number of groups");
  const std::vector<float> ones(static_cast<std::size_t>(op.groups), 1), zeros(ones.size());
  const Wire groups = out.node("InstanceNormalization",
                               {out.reshape(call.input(0), {0, op.groups, -1}), out.reals(ones), out.reals(zeros)},
                               {{"epsilon", op.eps}});
  std::vector<std::int64_t> per_channel(static_cast<std::size_t>(call.rank(0) - 1), 1);
  per_channel[0] = -1;
  const auto spread = [&](std::size_t input) {
    return call.has(input) ? out.reshape(call.input(input), per_channel) : Wire();
  };
  return affine(out, out.formula("Reshape(a, Shape(b))", {groups, call.input(0)}), spread(1), spread(2));
}

Wire translate_attention(const AttentionWeightsOp& op, Call& call) {
  Writer& out = call.out;
  call.require_steady(call.series(op, [](const AttentionWeightsOp& each) { return each.scale; }), "scale");
  const Wire never = out.number(-std::numeric_limits<float>::infinity());
  Wire scores = out.formula("MatMul(Mul(a, c), b)",
                            {call.input(0), out.swap_last_axes(call.input(1), call.rank(1)), out.number(op.scale)});
  if (call.has(2)) {
    const Wire mask = call.input(2);
    scores = out.formula(mask.type == Element::boolean ? "Where(b, a, c)" : "Add(a, b)", {scores, mask, never});
  }
  if (op.causal) {
    const Series queries = call.extents(0, -2);
    const Series keys = call.extents(1, -2);
    scores = out.formula("Where(LessOrEqual(Sub(b, Unsqueeze(a, e)), Sub(d, c)), f, g)",
                         {counting_to(call, queries), counting_to(call, keys), call.sizes({queries}),
                          call.sizes({keys}), out.integers({1}), scores, never});
  }
  if (!call.has(2) && !op.causal) return out.node("Softmax", {scores});
  // A query that sees no key has weights of 0, where Softmax gives NaN.
  return out.formula("Where(Equal(ReduceMax(a, b), c), 0, Softmax(a))", {scores, out.integers({-1}), never});
}

}  // namespace

std::vector<Wire> translate_layer(Call& call) {
  const Op& op = call.op();
  Writer& out = call.out;
  if (op.as<LinearOp>() != nullptr) return {translate_linear(call)};
  if (op.as<MatmulOp>() != nullptr) return {out.node("MatMul", {call.input(0), call.input(1)})};
  if (op.as<EmbeddingOp>() != nullptr) return {out.node("Gather", {call.input(1), call.input(0)})};
  if (op.as<ConvOp>() != nullptr) return {convolve(call, call.input(0), call.input(1), call.input(2))};
  if (const auto* softmax = op.as<SoftmaxOp>()) {
    return {out.node(softmax->logarithmic ? "LogSoftmax" : "Softmax", {call.input(0)}, {{"axis", softmax->axis}})};
  }
  if (const auto* transposed = op.as<ConvTransposeOp>()) return {translate_conv_transpose(*transposed, call)};
  if (const auto* pool = op.as<PoolOp>()) return {translate_pool(*pool, call)};
  if (const auto* resize = op.as<InterpolateOp>()) return {translate_interpolate(*resize, call)};
  if (const auto* norm = op.as<BatchNormOp>()) return {translate_batch_norm(*norm, call)};
  if (const auto* norm = op.as<LayerNormOp>()) return {translate_layer_norm(*norm, call)};
  if (const auto* norm = op.as<GroupNormOp>()) return {translate_group_norm(*norm, call)};
  if (const auto* attention = op.as<AttentionWeightsOp>()) return {translate_attention(*attention, call)};
  return translate_quantization(call);
}

}  // namespace torshq::detail::onnx::exporting
