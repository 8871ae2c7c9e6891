// The three passes of a convolution, as products whose factors are windows of images.
#include <algorithm>
#include <numeric>

#include "cuda/lower.hpp"
#include "cuda/product.hpp"

namespace torshq::detail::gpu {
namespace {

bool is_exact(const Conv& conv) {
  return conv.exact && conv.precision == MatmulPrecision::f32 && conv.pass != Conv::Pass::weight_gradient;
}

// Neighbouring taps read nearly the same pixels, which are still in the cache if each takes only a tile's depth.
Patching patching_of(const Conv& conv, const View& images) {
  constexpr std::int64_t kBlock = 32;
  const std::int64_t channels = images.extent(3) / conv.groups;
  return {conv.window, conv.groups,
          channels % kBlock == 0 && !is_exact(conv) ? kBlock : std::max<std::int64_t>(channels, 1),
          conv.pass == Conv::Pass::input_gradient};
}

// The weight [o, c / groups, kh, kw] as a dense factor whose depth is in the order of the patches.
Factor weight_factor(View weight, const Patching& patches, bool groups_last, KernelLowering& lowering) {
  const Shape extents = {weight.extent(0) / patches.groups, weight.extent(1)};
  const int summed = patches.backward ? 0 : 1, kept = 1 - summed;
  weight.layout = {{patches.groups, extents[kept], extents[summed] / patches.block, weight.extent(2), weight.extent(3),
                    patches.block},
                   {extents[0] * weight.stride(0), weight.stride(kept), patches.block * weight.stride(summed),
                    weight.stride(2), weight.stride(3), weight.stride(summed)}};
  const Shape shape = {patches.groups, extents[kept], extents[summed] * patches.taps()};
  // Neighbouring threads of a thin product take neighbouring groups.
  if (groups_last) weight.layout = weight.layout.permuted({1, 2, 3, 4, 5, 0});
  weight = made_dense(weight, lowering);
  weight.layout =
      groups_last ? Layout::dense({shape[1], shape[2], shape[0]}).permuted({2, 0, 1}) : Layout::dense(shape);
  return matrix_factor(weight, kFloatRun);
}

// A row for each pixel of `grid`, which is y going forward and dx going backward.
DeviceProduct windowed_product(const Conv& conv, const View& weight, const Shape& grid, KernelLowering& lowering) {
  const View& images = lowering.inputs[Conv::kFirst];
  const Patching patches = patching_of(conv, images);
  DeviceProduct product{{},
                        {},
                        conv.groups,
                        sub_shape(grid, 0, 3).numel(),
                        grid[3] / conv.groups,
                        patches.taps() * images.extent(3) / conv.groups,
                        true};
  product.exact = is_exact(conv);
  if (product.depth == 0) {
    View nothing = images;
    nothing.layout = {{0, 0}, {0, 0}};
    product.a = product.b = matrix_factor(nothing, kFloatRun);
  } else {
    product.a = patch_factor(images, grid, patches, kFloatRun);
    product.b = weight_factor(weight, patches, product.is_thin(), lowering);
  }
  return product;
}

void lower_weight_gradient(const Conv& conv, KernelLowering& lowering) {
  const View& dweight = lowering.outputs[0];
  View dy = lowering.inputs[Conv::kFirst];
  const Shape grid = dy.layout.shape;
  const std::int64_t pixels = sub_shape(grid, 0, 3).numel(), rows = grid[3] / conv.groups;
  const View& x = lowering.inputs[Conv::kSecond];
  const Patching patches = patching_of(conv, x);
  dy.layout = {{conv.groups, rows, pixels}, {rows, 1, grid[3]}};

  const DeviceProduct product{matrix_factor(dy, kFloatRun),
                              transposed(patch_factor(x, grid, patches, kFloatRun)),
                              conv.groups,
                              rows,
                              patches.taps() * dweight.extent(1),
                              pixels};
  lower_float_product(product, conv.precision, Destination(dweight), lowering, patches);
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
void lower_phases(const Conv& conv, KernelLowering& lowering) {
  for (int phase = 0; phase < conv.window.stride[0] * conv.window.stride[1]; ++phase) {
    Conv part = conv;
    View weight = lowering.inputs[Conv::kSecond], dx = lowering.outputs[0];
    select_phase(0, phase / conv.window.stride[1], part.window, weight, dx);
    select_phase(1, phase % conv.window.stride[1], part.window, weight, dx);
    if (dx.numel() == 0) continue;
    DeviceProduct product = windowed_product(part, weight, dx.layout.shape, lowering);
    product.row_places = Layout{sub_shape(dx.layout.shape, 0, 3), sub_shape(dx.layout.strides, 0, 3)};
    lower_float_product(product, conv.precision, Destination(dx), lowering);
  }
}

}  // namespace

void lower(const Conv& conv, KernelLowering& lowering) {
  constexpr std::int64_t kMostPhases = 16;  // each is a kernel to compile
  if (conv.pass == Conv::Pass::weight_gradient) return lower_weight_gradient(conv, lowering);
  const std::int64_t phases = std::int64_t{conv.window.stride[0]} * conv.window.stride[1];
  if (conv.pass == Conv::Pass::input_gradient && phases > 1 && phases <= kMostPhases)
    return lower_phases(conv, lowering);
  const Destination destination(conv.epilogue, lowering);
  const DeviceProduct product =
      windowed_product(conv, lowering.inputs[Conv::kSecond], destination.result().layout.shape, lowering);
  lower_float_product(product, conv.precision, destination, lowering);
}

}  // namespace torshq::detail::gpu
