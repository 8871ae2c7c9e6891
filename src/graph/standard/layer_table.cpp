// Products, convolution, pooling and normalization.
#include <algorithm>
#include <array>

#include "formats/integer_layer.hpp"
#include "graph/standard/windows.hpp"
#include "ops/layers/convolution.hpp"
#include "ops/layers/normalization.hpp"
#include "ops/layers/pooling.hpp"
#include "ops/layers/products.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

// Module::to(DType) converts the weights, and not the graph's other constants. So a layer follows its weight.
Tensor layer_input(const NodeCall& call) {
  const bool has_weight = call.node.module != nullptr || !call.node.layers.empty();
  const bool follows = has_weight && is_floating(call.dtype(0)) && is_floating(call.dtype(1));
  return follows ? in_dtype(call.input(0), call.dtype(1)) : call.input(0);
}

// With `transposed` the weight is [in, out].
void run_linear(NodeCall& call) {
  const Tensor weight = call.input(1);
  call.give(
      linear(layer_input(call), call.integer("transposed") != 0 ? transpose(weight, 0, 1) : weight, call.input(2)));
}

void run_gemm(NodeCall& call) {
  const Tensor a = layer_input(call), b = call.input(1);
  if (b.rank() != 2) fail("its second input has shape ", b.shape(), ", and is no matrix");
  Tensor y = matmul(call.integer("transA") != 0 && a.rank() > 1 ? transpose(a, -2, -1) : a,
                    call.integer("transB") != 0 ? transpose(b, 0, 1) : b);
  const float alpha = call.real("alpha", 1), beta = call.real("beta", 1);
  if (alpha != 1) y = y * alpha;
  call.give(call.has(2) && beta != 0 ? y + call.input(2) * beta : y);
}

// A sliding window over two axes. One over a single axis has a height of 1. One over three is taken apart: into the
// plane of its last two, and its first, the depth, as a single axis.
class SlidingWindow {
 public:
  using Pair = std::array<int, 2>;
  enum class Part : std::uint8_t { plane, depth };

  // The shape of a weight as an image, or none to take the size from the attribute.
  SlidingWindow(const NodeCall& call, const Shape& weight, Part part = Part::plane)
      : call_(call), axes_(call.shape(0).rank() - 2), last_(part == Part::depth ? 0 : axes_ - 1) {
    const Shape x = call.shape(0);
    if (axes_ < 1 || axes_ > 3) fail("only one to three spatial axes are supported, and x has shape ", x);
    extent = {last_ == 0 ? 1 : x[last_ + 1], x[last_ + 2]};
    size = listed("kernel_shape", 1);
    if (!weight.empty()) {
      const Pair own = {window_size("a kernel's size", weight[2]), window_size("a kernel's size", weight[3])};
      if (call.node.find("kernel_shape") != nullptr && own != size) fail("kernel_shape is not the weight's");
      size = own;
    }
    stride = listed("strides", 1);
    dilation = listed("dilations", 1);
    if (stride[0] == 0 || stride[1] == 0) fail("a stride is 0");
    if (padding_mode() != "NOTSET") return;
    before = listed("pads", 0, 0, 2);
    after = listed("pads", 0, 1, 2);
  }

  // Part `part` of a list that has `parts` numbers for each axis.
  Pair listed(const char* attribute, int otherwise, std::size_t part = 0, std::size_t parts = 1) const {
    const auto axes = static_cast<std::size_t>(axes_);
    const Integers values = call_.list(attribute, Integers(axes * parts, otherwise));
    if (values.size() != axes * parts) fail(attribute, " has ", values.size(), " numbers, not ", axes * parts);
    const std::size_t last = axes * part + static_cast<std::size_t>(last_);
    return {last_ == 0 ? otherwise : window_size(attribute, values[last - 1]), window_size(attribute, values[last])};
  }

  std::string padding_mode() const { return call_.string("auto_pad", "NOTSET"); }
  bool pads_to_same() const { return padding_mode().rfind("SAME", 0) == 0; }
  std::int64_t reach(std::size_t axis) const { return std::int64_t{size[axis] - 1} * dilation[axis] + 1; }

  void share_padding(std::size_t axis, std::int64_t total) {
    const int all = window_size("the padding", total);
    before[axis] = padding_mode() == "SAME_UPPER" ? all / 2 : all - all / 2;
    after[axis] = all - before[axis];
  }
  SlidingWindow& with_automatic_padding() {
    for (std::size_t axis = 0; pads_to_same() && axis < 2; ++axis) {
      const std::int64_t last_start = (extent[axis] - 1) / stride[axis] * stride[axis];
      share_padding(axis, std::max<std::int64_t>(last_start + reach(axis) - extent[axis], 0));
    }
    return *this;
  }

  static Size2d both(const Pair& pair) { return {pair[0], pair[1]}; }
  Padding2d padding() const { return {before[0], before[1], after[0], after[1]}; }
  static Tensor as_image(const Tensor& x) { return x.rank() == 3 ? unsqueeze(x, 2) : x; }
  Tensor result(const Tensor& image) const { return axes_ == 1 ? squeeze(image, 2) : image; }

  std::array<std::int64_t, 2> extent = {};
  Pair size = {}, stride = {}, dilation = {}, before = {}, after = {};

 private:
  const NodeCall& call_;
  int axes_, last_;  // of the node's spatial axes: how many, and the one that the width runs along
};

Tensor convolution_weight(const NodeCall& call) {
  if (call.shape(1).rank() != call.shape(0).rank() || call.shape(1).rank() < 3) {
    fail("a weight of shape ", call.shape(1), " does not fit an input of shape ", call.shape(0));
  }
  return SlidingWindow::as_image(call.input(1));
}

Tensor convolved(const NodeCall& call, const SlidingWindow& window, const Tensor& image, const Tensor& weight) {
  return conv2d(image, weight, call.input(2), SlidingWindow::both(window.stride), window.padding(),
                SlidingWindow::both(window.dilation), window_size("group", call.integer("group", 1)));
}

// Each plane of the result is an image, whose channels are the planes under the kernel. So it is one layer.
Tensor convolved_volume(const NodeCall& call, const Tensor& weight) {
  SlidingWindow depth(call, {1, 1, 1, weight.size(2)}, SlidingWindow::Part::depth);
  SlidingWindow plane(call, sub_shape(weight.shape(), 1, 5));
  depth.with_automatic_padding();
  const Tensor x = pad(layer_input(call), {0, 0, 0, 0, depth.before[1], depth.after[1]});
  const std::int64_t starts = x.size(2) - depth.reach(1) + 1;
  if (starts < 1 || depth.size[1] == 0 || depth.dilation[1] == 0) {
    fail("a weight of shape ", weight.shape(), " does not fit the depth of an input of shape ", call.shape(0));
  }
  Tensors taps;
  for (std::int64_t first = 0; first < depth.reach(1); first += depth.dilation[1]) {
    taps.push_back(transpose(slice(x, 2, first, first + starts, depth.stride[1]), 1, 2));
  }
  const Tensor images = flatten(flatten(stack(taps, 3), 2, 3), 0, 1);
  const Tensor planes = convolved(call, plane.with_automatic_padding(), images, flatten(weight, 1, 2));
  return transpose(unflatten(planes, 0, sub_shape(taps[0].shape(), 0, 2)), 1, 2);
}

void run_conv(NodeCall& call) {
  const Tensor weight = convolution_weight(call);
  if (weight.rank() == 5) return call.give(convolved_volume(call, weight));
  SlidingWindow window(call, weight.shape());
  window.with_automatic_padding();
  call.give(window.result(convolved(call, window, SlidingWindow::as_image(layer_input(call)), weight)));
}

std::string conv_transpose_refusal(const Node& node) {
  for (const char* sizes : {"kernel_shape", "strides", "dilations", "output_padding", "output_shape"}) {
    if (node.find(sizes) != nullptr && node.find(sizes)->integers.size() == 3) return "a window of 3 axes";
  }
  return {};
}

void run_conv_transpose(NodeCall& call) {
  const Tensor weight = convolution_weight(call);
  if (weight.rank() == 5) fail("a window of 3 axes is not supported");
  SlidingWindow window(call, weight.shape());
  SlidingWindow::Pair extra = window.listed("output_padding", 0);
  const bool has_shape = call.node.find("output_shape") != nullptr;
  for (std::size_t axis = 0; (has_shape || window.pads_to_same()) && axis < 2; ++axis) {
    const std::int64_t extent = window_size("an extent", window.extent[axis]);
    const std::int64_t wanted = has_shape ? window.listed("output_shape", 1)[axis] : extent * window.stride[axis];
    const std::int64_t excess = (extent - 1) * window.stride[axis] + window.reach(axis) + extra[axis] - wanted;
    window.share_padding(axis, std::max<std::int64_t>(excess, 0));
    if (excess < 0) extra[axis] += window_size("the output's padding", -excess);
  }
  call.give(window.result(conv_transpose2d(SlidingWindow::as_image(layer_input(call)), weight, call.input(2),
                                           SlidingWindow::both(window.stride), window.padding(),
                                           SlidingWindow::both(extra), window_size("group", call.integer("group", 1)),
                                           SlidingWindow::both(window.dilation))));
}

// Automatic padding fixes the result's extent by itself.
bool rounds_extent_up(const NodeCall& call) {
  return call.integer("ceil_mode") != 0 && call.string("auto_pad", "NOTSET") == "NOTSET";
}

// Both kinds of pool are separable, so a volume is pooled plane by plane and then along its depth.
Tensor pooled(const NodeCall& call, const Tensor& x,
              Tensor (*pool)(const NodeCall&, const SlidingWindow&, const Tensor&)) {
  SlidingWindow window(call, {});
  window.with_automatic_padding();
  if (x.rank() != 5) return window.result(pool(call, window, SlidingWindow::as_image(x)));
  const Tensor planes = unflatten(pool(call, window, flatten(x, 1, 2)), 1, sub_shape(x.shape(), 1, 3));
  SlidingWindow depth(call, {}, SlidingWindow::Part::depth);
  const Tensor columns = pool(call, depth.with_automatic_padding(), transpose(flatten(planes, 3), 2, 3));
  return unflatten(transpose(columns, 2, 3), 3, sub_shape(planes.shape(), 3, 5));
}

Tensor window_maxima(const NodeCall& call, const SlidingWindow& window, const Tensor& image) {
  return max_pool2d(image, SlidingWindow::both(window.size), SlidingWindow::both(window.stride), window.padding(),
                    SlidingWindow::both(window.dilation), rounds_extent_up(call));
}

Tensor window_means(const NodeCall& call, const SlidingWindow& window, const Tensor& image) {
  return avg_pool2d(image, SlidingWindow::both(window.size), SlidingWindow::both(window.stride), window.padding(),
                    rounds_extent_up(call), call.integer("count_include_pad") != 0);
}

void run_max_pool(NodeCall& call) {
  const DType dtype = call.dtype(0);
  const Tensor x = dtype_size(dtype) == 1 ? call.input(0).to(DType::f32) : call.input(0);
  call.give(in_dtype(pooled(call, x, window_maxima), dtype));
  if (call.wants(1)) call.give(places_of_window_maxima(call), 1);
}

void run_average_pool(NodeCall& call) {
  const Integers dilations = call.list("dilations");
  const bool dilated = std::any_of(dilations.begin(), dilations.end(), [](std::int64_t step) { return step != 1; });
  call.give(dilated ? dilated_window_means(call) : pooled(call, call.input(0), window_means));
}

std::vector<int> axes_from(int first, int rank) {
  std::vector<int> axes;
  for (int axis = first; axis < rank; ++axis) axes.push_back(axis);
  return axes;
}

void run_global_average_pool(NodeCall& call) {
  const Tensor x = call.input(0);
  call.give(x.rank() == 4 ? adaptive_avg_pool2d(x, 1) : mean(x, axes_from(2, x.rank()), true));
}

void run_global_max_pool(NodeCall& call) { call.give(amax(call.input(0), axes_from(2, call.shape(0).rank()), true)); }

float epsilon_of(const NodeCall& call) { return call.real("epsilon", 1e-5F); }

// It follows the module's mode, as the layer that was exported did.
void run_batch_norm(NodeCall& call) {
  const Tensor running_mean = call.input(3), running_variance = call.input(4);
  const auto is_buffer = [](const Tensor& x) { return TensorAccess::identity(x)->role == Role::buffer; };
  const auto learns = op_hooks().module_learns_statistics;
  const bool uses_batch = call.node.module != nullptr && learns != nullptr && learns(*call.node.module) &&
                          is_buffer(running_mean) && is_buffer(running_variance);
  call.give(batch_norm(call.input(0), running_mean, running_variance, call.input(1), call.input(2), uses_batch,
                       1 - call.real("momentum", 0.9F), epsilon_of(call)));
}

// The scale and the bias may have any shape that broadcasts.
template <bool kCentered>
void run_layer_norm(NodeCall& call) {
  const Tensor x = call.input(0), scale = call.input(1), bias = call.input(2);
  const int axis = call.axis(-1);
  const Shape shape = sub_shape(x.shape(), axis, x.rank());
  const bool fits = (!scale.defined() || scale.shape() == shape) && (!bias.defined() || bias.shape() == shape);
  Tensor y = kCentered ? layer_norm(x, shape, fits ? scale : Tensor(), fits ? bias : Tensor(), epsilon_of(call))
                       : rms_norm(x, shape, fits ? scale : Tensor(), epsilon_of(call));
  if (!fits && scale.defined()) y = y * scale;
  call.give(!fits && bias.defined() ? y + bias : y);
  const std::vector<int> axes = axes_from(axis, x.rank());
  if (call.wants(1)) call.give(mean(in_dtype(x, DType::f32), axes, true), 1);
  if (call.wants(2)) call.give(rsqrt(variance(in_dtype(x, DType::f32), axes, true) + epsilon_of(call)), 2);
}

// Before opset 21 the scale and the bias have one value for each group.
void run_group_norm(NodeCall& call) {
  const std::int64_t channels = call.shape(0)[1], groups = call.integer("num_groups", channels);
  const auto by_channel = [&](const Tensor& values) {
    if (groups <= 0 || groups == channels || values.shape() != Shape{groups}) return values;
    return flatten(expand(unsqueeze(values, 1), {groups, channels / groups}));
  };
  call.give(group_norm(call.input(0), groups, by_channel(call.input(1)), by_channel(call.input(2)), epsilon_of(call)));
}

// Inputs: x, an optional scale and bias that broadcast, and the shape that the graph gives the normalized groups.
void run_spelled_group_norm(NodeCall& call) {
  const std::int64_t groups = call.integer("num_groups");
  const Shape shape = checked_shape(call.integers(3));
  const auto is_by_channel = [&](std::size_t position) {
    return call.has(position) && call.shape(position).rank() == shape.rank() - 1 &&
           call.shape(position)[0] == shape[1] && call.shape(position).numel() == shape[1];
  };
  const bool fits = shape == call.shape(0) && shape.rank() > 1 && groups > 0 && shape[1] % groups == 0;
  if (fits && is_by_channel(1) && is_by_channel(2)) {
    return call.give(
        group_norm(call.input(0), groups, flatten(call.input(1)), flatten(call.input(2)), epsilon_of(call)));
  }
  Tensor y = reshape(
      group_norm(reshape(call.input(0), {call.shape(0)[0], groups, -1}), groups, {}, {}, epsilon_of(call)), shape);
  if (call.has(1)) y = y * call.input(1);
  call.give(call.has(2) ? y + call.input(2) : y);
}

void run_lp_normalization(NodeCall& call) {
  const Tensor x = call.input(0);
  const int axis = call.axis(-1);
  const Tensor length = call.integer("p", 2) == 1 ? sum(torshq::abs(x), axis, true) : torshq::norm(x, axis, true);
  call.give(x / where(length == 0, 1, length));
}

// ONNX asks for a small relative error also in the logarithm of a probability near 1. That comes from the sum of the
// others, which adding it to 1 would round away.
Tensor precise_log_softmax(const Tensor& x, int axis) {
  const Tensor logs = log_softmax(in_dtype(x, DType::f32), axis);
  const Tensor dominates = logs > -0.5;
  const Tensor others = sum(where(dominates, 0, torshq::exp(logs)), axis, true);
  return in_dtype(where(dominates, torshq::log1p(-clamp_max(others, 0.5)), logs), x.dtype());
}

// Before opset 13 it runs over all the axes from `axis` on.
template <Tensor (*kFunction)(const Tensor&, int)>
void run_softmax(NodeCall& call) {
  const Tensor x = call.input(0);
  const int axis = call.axis(call.opset < 13 ? 1 : -1);
  const bool flattens = call.opset < 13 && axis != x.rank() - 1;
  call.give(flattens ? reshape(kFunction(flatten(x, axis), axis), x.shape()) : kFunction(x, axis));
}

#define TORSHQ_WINDOW_ATTRIBUTES "auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID pads:I strides:W dilations:W "

constexpr StandardOp kLayerStandardOps[] = {
    {":linear", run_linear, 2, 3, "transposed matrices"},  // with `matrices` its input has two axes
    {":grouped", run_spelled_group_norm, 4, 4, "!num_groups epsilon:f"},
    {"MatMul", [](NodeCall& call) { call.give(product_of_any_dtype(layer_input(call), call.input(1))); }, 2, 2},
    {"Gemm", run_gemm, 2, 3, "alpha:f beta:f transA transB"},
    {"Conv", run_conv, 2, 3, TORSHQ_WINDOW_ATTRIBUTES "kernel_shape:W group"},
    {"ConvTranspose", run_conv_transpose, 2, 3,
     TORSHQ_WINDOW_ATTRIBUTES "kernel_shape:W group output_padding:W output_shape:W", 1, conv_transpose_refusal},
    {"MaxPool", run_max_pool, 1, 1, TORSHQ_WINDOW_ATTRIBUTES "!kernel_shape:W ceil_mode storage_order", 2},
    {"AveragePool", run_average_pool, 1, 1, TORSHQ_WINDOW_ATTRIBUTES "!kernel_shape:W ceil_mode count_include_pad"},
    {"GlobalAveragePool", run_global_average_pool},
    {"GlobalMaxPool", run_global_max_pool},
    {"BatchNormalization", run_batch_norm, 5, 5, "epsilon:f momentum:f training_mode=0"},
    {"LayerNormalization", run_layer_norm<true>, 2, 3, "axis epsilon:f stash_type=1", 3},
    {"RMSNormalization", run_layer_norm<false>, 2, 2, "axis epsilon:f stash_type=1"},
    {"GroupNormalization", run_group_norm, 3, 3, "!num_groups epsilon:f stash_type=1"},
    {"InstanceNormalization", run_group_norm, 3, 3, "epsilon:f"},
    {"LpNormalization", run_lp_normalization, 1, 1, "axis p=1|2"},
    {"Softmax", run_softmax<softmax>, 1, 1, "axis"},
    {"LogSoftmax", run_softmax<precise_log_softmax>, 1, 1, "axis"},
};

#undef TORSHQ_WINDOW_ATTRIBUTES

}  // namespace

Span<StandardOp> layer_standard_ops() { return {kLayerStandardOps, std::size(kLayerStandardOps)}; }

}  // namespace torshq::detail
