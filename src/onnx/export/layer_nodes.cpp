// Products, windows, norms and quantized layers, in ONNX.
#include <limits>

#include "onnx/export/translation.hpp"
#include "ops/layers/attention_ops.hpp"
#include "ops/layers/normalization_ops.hpp"
#include "ops/layers/recurrence.hpp"
#include "ops/layers/window_ops.hpp"

namespace torshq::detail::onnx::exporting {
namespace {

constexpr std::size_t kPadsAttribute = 3;

std::vector<Setting> window_attributes(const Window& window, const std::int32_t (&far_padding)[2]) {
  const auto pair = [](const std::int32_t* numbers) { return Shape{numbers[0], numbers[1]}; };
  return {{"kernel_shape", pair(window.size)},
          {"strides", pair(window.stride)},
          {"dilations", pair(window.dilation)},
          {"pads", joined(pair(window.padding), pair(far_padding))}};
}

Wire affine(Writer& out, const Wire& x, const Wire& weight, const Wire& bias) {
  return out.plus(weight.present() ? out.node("Mul", {x, weight}) : x, bias);
}

// The input, the weight and the bias of either kind of convolution.
std::vector<Wire> convolution_operands(OpExport& call) {
  const LayerUse* use = call.layer();
  if (use == nullptr) return {call.input(0), call.input(1), call.input(2)};
  const IntegerForm& form = *use->form;
  return {call.qdq.layer_input(*use, call.input(0), 4),
          form.weights != nullptr ? call.qdq.weight(use->name, form) : call.input(1),
          call.qdq.corrected_bias(*use, call.input(2), {form.geometry.rows()}, Element::f32)};
}

Wire translate_conv(const ConvOp& op, OpExport& call) {
  std::vector<Setting> attributes = window_attributes(op.window, op.far_padding);
  attributes.push_back({"group", op.groups});
  return call.out.node("Conv", convolution_operands(call), attributes);
}

// `operands` have these ranks.
Wire translate_product(OpExport& call, const Wire (&operands)[2], const Shape& ranks) {
  const LayerUse* use = call.layer();
  if (use == nullptr) return call.out.node("MatMul", {operands[0], operands[1]});
  const LayerGeometry& geometry = use->form->geometry;
  const auto rank = static_cast<int>(ranks[static_cast<int>(geometry.input_position())]);
  if (rank == 1 && geometry.weight_shape.rank() > 2 && use->form->input_factors.defined()) {
    return call.refuse("a vector times a stack of matrices cannot be written with smoothing");
  }
  return call.qdq.product(*use, operands[geometry.input_position()], rank, operands[geometry.weight_position()]);
}

// Step by step, since ONNX's own recurrent ops cannot round the state.
std::vector<Wire> translate_recurrence(const RecurrenceOp& op, OpExport& call) {
  Writer& out = call.out;
  if (const std::string axis = call.whole.axis_behind(call.node.inputs[0], 0); !axis.empty()) {
    return {call.refuse("the axis \"" + axis +
                        "\" cannot be dynamic: the model runs other ops at each length of a recurrent layer")};
  }
  const std::int64_t length = call.type(0).shape[0], width = call.type(RecurrenceOp::kWeight).shape[1];
  const auto split = [&](const Wire& x, std::int64_t axis, std::int64_t count, std::int64_t size) {
    const auto pieces = static_cast<std::size_t>(count);
    return out.append({"Split", {}, {}, {Attribute::of_integer("axis", axis)}},
                      {x, out.integers(Integers(pieces, size))}, std::vector<Element>(pieces, Element::f32));
  };
  const Wire none = out.node("Expand", {out.number(0), call.joined({call.extent(0, 1), out.integers({width})})});
  const auto initial = [&](std::size_t input) { return call.has(input) ? call.input(input) : none; };
  Wire hidden = initial(RecurrenceOp::kState), cell = initial(RecurrenceOp::kState + 1);
  const LayerUse* use = call.layer();
  std::vector<Wire> steps = split(call.input(0), 0, length, 1);
  for (std::size_t done = 0; done < steps.size(); ++done) {
    Wire& step = steps[op.reverse ? steps.size() - 1 - done : done];
    const Wire from_input = out.node("Squeeze", {step, out.integers({0})});
    const Wire from_hidden =
        call.qdq.linear(use, hidden, true, call.input(RecurrenceOp::kWeight), false, call.input(RecurrenceOp::kBias));
    if (op.cell == RecurrenceOp::Cell::lstm) {
      const std::vector<Wire> gates = split(out.node("Add", {from_hidden, from_input}), 1, 4, width);
      cell = out.formula("Add(Mul(Sigmoid(b), d), Mul(Sigmoid(a), Tanh(c)))", {gates[0], gates[1], gates[2], cell});
      hidden = out.formula("Mul(Sigmoid(a), Tanh(b))", {gates[3], cell});
    } else {
      const std::vector<Wire> x = split(from_input, 1, 3, width), h = split(from_hidden, 1, 3, width);
      const Wire candidate = out.formula("Tanh(Add(c, Mul(Sigmoid(Add(a, b)), d)))", {x[0], h[0], x[2], h[2]});
      hidden = out.formula("Add(c, Mul(Sigmoid(Add(a, b)), Sub(d, c)))", {x[1], h[1], candidate, hidden});
    }
    step = out.node("Unsqueeze", {hidden, out.integers({0})});
  }
  return {out.node("Concat", steps, {{"axis", 0}}), hidden, cell};
}

Wire translate_fake_quantize(const FakeQuantizeOp& op, OpExport& call) {
  const Grid grid = {call.whole.graph.constants[call.node.inputs[1]].tensor,
                     call.whole.graph.constants[call.node.inputs[2]].tensor};
  const bool is_one_grid =
      grid.scale.defined() && grid.zero.defined() && grid.scale.numel() == 1 && grid.zero.numel() == 1;
  if (!is_one_grid || op.codes.binary || op.codes.lo < 0) {
    return call.qdq.rounded(call.input(0), call.input(1), call.input(2), op.codes);
  }
  return call.qdq.rounded(call.node.path.value_or(""), call.input(0), {InputQuantization::Mode::fixed, op.codes, grid},
                          {});
}

std::vector<Wire> translate_quantization(OpExport& call) {
  const Op& op = call.op();
  if (const auto* fake = op.as<FakeQuantizeOp>()) return {translate_fake_quantize(*fake, call)};
  if (const auto* dynamic = op.as<DynamicFakeQuantizeOp>()) {
    return {call.qdq.rounded(call.node.path.value_or(""), call.input(0),
                             {InputQuantization::Mode::dynamic, dynamic->codes}, axes_in(dynamic->axes, call.rank(0)))};
  }
  if (const auto* quantize = op.as<QuantizeOp>()) {
    return {call.qdq.codes(call.input(0), call.input(1), call.input(2), quantize->codes)};
  }
  if (op.as<DequantizeOp>() == nullptr) return {};
  return {call.out.formula("Mul(Sub(Float(a), c), b)", {call.input(0), call.input(1), call.input(2)})};
}

Wire translate_conv_transpose(const ConvTransposeOp& op, OpExport& call) {
  std::vector<Setting> attributes = window_attributes(op.window, op.far_padding);
  attributes.push_back({"group", op.groups});
  Writer& out = call.out;
  const std::vector<Wire> operands = convolution_operands(call);
  if (op.output_padding[0] < op.window.stride[0] && op.output_padding[1] < op.window.stride[1]) {
    attributes.push_back({"output_padding", Shape{op.output_padding[0], op.output_padding[1]}});
    return out.node("ConvTranspose", operands, attributes);
  }
  // Runtimes refuse the larger padding that dilation allows, so the far ends are cut or extended afterwards.
  attributes[kPadsAttribute] = {"pads", Shape{op.window.padding[0], op.window.padding[1], 0, 0}};
  const Wire ends = out.integers(
      {0, 0, 0, 0, 0, 0, op.output_padding[0] - op.far_padding[0], op.output_padding[1] - op.far_padding[1]});
  const Wire y = out.node("Pad", {out.node("ConvTranspose", {operands[0], operands[1]}, attributes), ends});
  return operands[2].present() ? out.node("Add", {y, out.reshape(operands[2], {-1, 1, 1})}) : y;
}

// [outputs, inputs] along one axis. Output i is the mean of the inputs j whose spans overlap its own.
Wire averaging_matrix(OpExport& call, int axis) {
  const Wire inputs = call.extent(0, axis), outputs = call.size("adaptive_size", static_cast<std::size_t>(axis - 2));
  Writer& out = call.out;
  const Wire column = out.integers({1});
  const Wire overlaps = out.formula(
      "Float(And(Greater(Mul(Add(b, 1), c), Mul(a, d)), Less(Mul(b, c), Mul(Add(a, 1), d))))",
      {out.node("Unsqueeze", {call.counting_to(outputs), column}), call.counting_to(inputs), outputs, inputs});
  return out.formula("Div(a, ReduceSum(a, b))", {overlaps, column});
}

Wire translate_pool(const PoolOp& op, OpExport& call) {
  Writer& out = call.out;
  const Wire x = call.input(0, Element::f32);
  if (op.pooling.adaptive) {
    if (!call.is_linked("adaptive_size") && op.adaptive_size[0] == 1 && op.adaptive_size[1] == 1)
      return out.node("GlobalAveragePool", {x});
    return out.formula("MatMul(b, MatMul(a, Transpose(c)))", {x, averaging_matrix(call, 2), averaging_matrix(call, 3)});
  }
  std::vector<Setting> attributes = window_attributes(op.pooling.window, op.far_padding);
  if (op.ceil_mode) attributes.push_back({"ceil_mode", 1});
  if (op.pooling.kind == Pooling::Kind::max) return out.node("MaxPool", {x}, attributes);
  attributes.push_back({"count_include_pad", op.pooling.counts_padding ? 1 : 0});
  return out.node("AveragePool", {x}, attributes);
}

Wire translate_interpolate(const InterpolateOp& op, OpExport& call) {
  const bool floors = op.mode == Interpolation::nearest;
  const std::vector<Setting> attributes = {{"mode", op.mode == Interpolation::bilinear ? "linear" : "nearest"},
                                           {"coordinate_transformation_mode", op.align_corners ? "align_corners"
                                                                              : floors         ? "asymmetric"
                                                                                               : "half_pixel"},
                                           {"nearest_mode", floors ? "floor" : "round_prefer_ceil"}};
  const Wire x = call.input(0, Element::f32);
  if (op.scale_factors.empty()) {
    return call.out.node("Resize", {x, {}, {}, call.joined({call.extents(0, 0, 2), call.sizes("size")})}, attributes);
  }
  std::vector<float> factors = {1, 1};
  for (const double factor : op.scale_factors) factors.push_back(static_cast<float>(factor));
  return call.out.node("Resize", {x, {}, call.out.reals(factors)}, attributes);
}

// The input, or else `value` in this shape.
Wire input_or_filled(OpExport& call, std::size_t position, float value, const Wire& shape) {
  return call.has(position) ? call.input(position) : call.out.node("Expand", {call.out.number(value), shape});
}

Wire translate_batch_norm(const BatchNormOp& op, OpExport& call) {
  if (op.training) return call.refuse("it uses the batch's own statistics, in eval() too");
  const Wire channels = call.extent(0, 1);
  return call.out.node("BatchNormalization",
                       {call.input(0), input_or_filled(call, BatchNormOp::kWeight, 1, channels),
                        input_or_filled(call, BatchNormOp::kBias, 0, channels), call.input(BatchNormOp::kRunningMean),
                        call.input(BatchNormOp::kRunningVariance)},
                       {{"epsilon", op.eps}});
}

Wire translate_layer_norm(const LayerNormOp& op, OpExport& call) {
  Writer& out = call.out;
  const int axes = op.normalized_shape.rank();
  const Wire shape = call.sizes("normalized_shape");
  if (!op.centered) {
    const Wire scaled = out.formula("Div(a, Sqrt(Add(ReduceMean(Mul(a, a), b), c)))",
                                    {call.input(0), out.integers(axes_in(first_axes(axes), axes)), out.number(op.eps)});
    return affine(out, scaled, call.input(1), call.input(2));
  }
  const Wire weight = input_or_filled(call, 1, 1, shape);
  return out.node("LayerNormalization", {call.input(0), weight, call.input(2)}, {{"axis", -axes}, {"epsilon", op.eps}});
}

Wire translate_group_norm(const GroupNormOp& op, OpExport& call) {
  Writer& out = call.out;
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

Wire translate_attention(const AttentionWeightsOp& op, OpExport& call) {
  Writer& out = call.out;
  const Wire never = out.number(-std::numeric_limits<float>::infinity());
  const Wire scale = !op.scale && call.whole.is_dynamic
                         ? out.formula("Reciprocal(Sqrt(Float(Squeeze(a))))", {call.extent(0, -1)})
                         : out.number(op.scale_for(call.type(0).shape));
  Wire scores =
      out.formula("MatMul(Mul(a, c), b)", {call.input(0), out.swap_last_axes(call.input(1), call.rank(1)), scale});
  if (call.has(2)) {
    const Wire mask = call.input(2);
    scores = out.formula(mask.type == Element::boolean ? "Where(b, a, c)" : "Add(a, b)", {scores, mask, never});
  }
  if (op.causal) {
    const Wire queries = call.extent(0, -2), keys = call.extent(1, -2);
    scores = out.formula(
        "Where(LessOrEqual(Sub(b, Unsqueeze(a, e)), Sub(d, c)), f, g)",
        {call.counting_to(queries), call.counting_to(keys), queries, keys, out.integers({1}), scores, never});
  }
  if (!call.has(2) && !op.causal) return out.node("Softmax", {scores});
  // A query that sees no key has weights of 0, where Softmax gives NaN.
  return out.formula("Where(Equal(ReduceMax(a, b), c), 0, Softmax(a))", {scores, out.integers({-1}), never});
}

}  // namespace

std::vector<Wire> translate_layer(OpExport& call) {
  const Op& op = call.op();
  Writer& out = call.out;
  if (op.as<LinearOp>() != nullptr)
    return {call.qdq.linear(call.layer(), call.input(0), call.rank(0) == 2, call.input(1), false, call.input(2))};
  if (op.as<MatmulOp>() != nullptr)
    return {translate_product(call, {call.input(0), call.input(1)}, {call.rank(0), call.rank(1)})};
  if (op.as<EmbeddingOp>() != nullptr) {
    const LayerUse* use = call.layer();
    return {use != nullptr ? call.qdq.embedded(*use, call.input(0))
                           : out.node("Gather", {call.input(1), call.input(0)})};
  }
  if (const auto* conv = op.as<ConvOp>()) return {translate_conv(*conv, call)};
  if (const auto* recurrence = op.as<RecurrenceOp>()) return translate_recurrence(*recurrence, call);
  if (const auto* attention = op.as<AttentionOp>()) {
    const Shape ranks = {std::max(call.rank(0), call.rank(1)), call.rank(3)};
    return {translate_product(call, {translate_attention(attention->weights, call), call.input(3)}, ranks)};
  }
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
