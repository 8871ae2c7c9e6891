// The three passes of a convolution, as products whose factors are windows of images.
#include <numeric>

#include "cuda/lower.hpp"
#include "cuda/product.hpp"

namespace torshq::detail::gpu {
namespace {

// The weight [o, c / groups, kh, kw] as a dense factor, with its axes [group, o, c, kh, kw] in this order.
Factor weight_factor(View weight, std::int64_t groups, const Shape& order, Lowering& lowering) {
  const Layout& layout = weight.layout;
  const std::int64_t group_outputs = layout.shape[0] / groups;
  weight.layout = Layout{joined({groups, group_outputs}, sub_shape(layout.shape, 1, 4)),
                         joined({group_outputs * layout.strides[0]}, layout.strides)}
                      .permuted(order);
  weight = made_dense(weight, lowering);
  weight.layout = Layout::dense({groups, weight.extent(1), sub_shape(weight.layout.shape, 2, 5).numel()});
  return matrix_factor(weight, kFloatRun);
}

// A row for each pixel of `grid`, which is y going forward and dx going backward.
Product windowed_product(const Conv& conv, const View& weight, const Shape& grid, Lowering& lowering) {
  const View& images = lowering.inputs[Conv::kFirst];
  const bool backward = conv.pass == Conv::Pass::input_gradient;
  const std::int64_t rows = sub_shape(grid, 0, 3).numel(), columns = grid[3] / conv.groups;
  const std::int64_t depth = weight.extent(2) * weight.extent(3) * images.extent(3) / conv.groups;
  if (depth == 0) {
    View nothing = images;
    nothing.layout = {{0, 0}, {0, 0}};
    return {matrix_factor(nothing, kFloatRun), matrix_factor(nothing, kFloatRun), conv.groups, rows, columns, 0, true};
  }
  return {patch_factor(images, grid, conv.window, conv.groups, backward, kFloatRun),
          weight_factor(weight, conv.groups, backward ? Shape{0, 2, 3, 4, 1} : Shape{0, 1, 3, 4, 2}, lowering),
          conv.groups,
          rows,
          columns,
          depth,
          true};
}

void lower_weight_gradient(const Conv& conv, Lowering& lowering) {
  const View& dweight = lowering.outputs[0];
  View dy = lowering.inputs[Conv::kFirst];
  const Shape grid = dy.layout.shape;
  const std::int64_t pixels = sub_shape(grid, 0, 3).numel(), rows = grid[3] / conv.groups;
  const std::int64_t taps = dweight.extent(2) * dweight.extent(3);
  dy.layout = {{conv.groups, rows, pixels}, {rows, 1, grid[3]}};
  const Factor patches = patch_factor(lowering.inputs[Conv::kSecond], grid, conv.window, conv.groups, false, kFloatRun);
  const Product product{
      matrix_factor(dy, kFloatRun), transposed(patches), conv.groups, rows, taps * dweight.extent(1), pixels};
  lower_float_product(product, conv.precision, Destination(dweight), lowering, taps);
}

// Keeps the places of dx that are `phase` modulo the stride, and the taps that reach them.
void select_phase(int axis, int phase, Window& window, View& weight, View& dx) {
  const int stride = window.stride[axis], dilation = window.dilation[axis], common = std::gcd(stride, dilation);
  const int origin = phase + window.padding[axis];
  int first = 0;
  while (first < window.size[axis] && (origin - first * dilation) % stride != 0) ++first;
  const std::int64_t taps = divide_up(window.size[axis] - first, stride / common);
  weight = weight.narrowed(2 + axis, first, taps, stride / common);
  dx = dx.narrowed(1 + axis, phase, divide_up(dx.extent(1 + axis) - phase, stride), stride);
  window.size[axis] = static_cast<std::int32_t>(taps);
  window.stride[axis] = 1;
  window.padding[axis] = (origin - first * dilation) / stride;
  window.dilation[axis] = dilation / common;
}

// With strides, most taps miss any one pixel of dx. Each phase is a smaller convolution in which none does.
void lower_phases(const Conv& conv, Lowering& lowering) {
  for (int phase = 0; phase < conv.window.stride[0] * conv.window.stride[1]; ++phase) {
    Conv part = conv;
    View weight = lowering.inputs[Conv::kSecond], dx = lowering.outputs[0];
    select_phase(0, phase / conv.window.stride[1], part.window, weight, dx);
    select_phase(1, phase % conv.window.stride[1], part.window, weight, dx);
    if (dx.numel() == 0) continue;
    Product product = windowed_product(part, weight, dx.layout.shape, lowering);
    product.row_places = Layout{sub_shape(dx.layout.shape, 0, 3), sub_shape(dx.layout.strides, 0, 3)};
    lower_float_product(product, conv.precision, Destination(dx), lowering);
  }
}

}  // namespace

void lower(const Conv& conv, Lowering& lowering) {
  constexpr std::int64_t kMostPhases = 16;  // each is a kernel to compile
  if (conv.pass == Conv::Pass::weight_gradient) return lower_weight_gradient(conv, lowering);
  const std::int64_t phases = std::int64_t{conv.window.stride[0]} * conv.window.stride[1];
  if (conv.pass == Conv::Pass::input_gradient && phases > 1 && phases <= kMostPhases)
    return lower_phases(conv, lowering);
  const Destination destination(conv.epilogue, lowering);
  const Product product =
      windowed_product(conv, lowering.inputs[Conv::kSecond], destination.result().layout.shape, lowering);
  lower_float_product(product, conv.precision, destination, lowering);
}

}  // namespace torshq::detail::gpu
