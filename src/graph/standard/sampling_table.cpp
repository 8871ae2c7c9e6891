// Ops that read an image between its pixels.
#include <algorithm>
#include <cmath>

#include "graph/standard/windows.hpp"
#include "ops/layers/convolution.hpp"
#include "ops/layers/products.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

// The two pieces of Keys's cubic kernel, for distances up to 1 and from 1 to 2.
template <class Value>
Value cubic_weight(const Value& distance, double slope, bool inner) {
  return inner ? (distance * (slope + 2) - (slope + 3)) * distance * distance + 1
               : (((distance - 5) * distance + 8) * distance - 4) * slope;
}

// Resizes along one axis.
struct Resampler {
  Tensor operator()(const Tensor& x, int axis) const {
    const bool nearest = mode == "nearest", cubic = mode == "cubic", excludes = call.integer("exclude_outside") != 0;
    const double density = call.integer("antialias") != 0 ? std::min(scale, 1.0) : 1;
    const double slope = call.real("cubic_coeff_a", -0.75F);
    const int reach = window_size("a filter", held_as(DType::i64, std::ceil((cubic ? 2 : 1) / density)).integer());
    std::vector<Integers> indices(nearest ? 1 : 2 * static_cast<std::size_t>(reach));
    std::vector<std::vector<float>> weights(indices.size());
    const auto last = static_cast<double>(from - 1);
    Integers outside;
    for (std::int64_t place = 0; place < to; ++place) {
      const double source = source_of(static_cast<double>(place));
      const double first = nearest ? nearest_to(source) : std::floor(source) + 1 - reach;
      double total = 0;
      for (std::size_t tap = 0; tap < indices.size(); ++tap) {
        const double index = first + static_cast<double>(tap);
        const double distance = std::fabs(source - index) * density;
        const bool counts = distance < (cubic ? 2 : 1) && !(excludes && (index < 0 || index > last));
        const double weight = !counts ? 0 : cubic ? cubic_weight(distance, slope, distance <= 1) : 1 - distance;
        indices[tap].push_back(std::clamp<std::int64_t>(held_as(DType::i64, index).integer(), 0, from - 1));
        weights[tap].push_back(static_cast<float>(weight));
        total += weight;
      }
      for (std::vector<float>& tap : weights) tap.back() = static_cast<float>(total != 0 ? tap.back() / total : 0);
      outside.push_back(source < 0 || source > last ? 1 : 0);
    }
    const Shape spread = shape_along(axis, x.rank());
    Tensor total;
    for (std::size_t tap = 0; tap < indices.size(); ++tap) {
      Tensor term = index_select(x, axis, index_tensor(indices[tap], {to}, call.device));
      if (!nearest) term = term * reshape(tensor(weights[tap], {to}, call.device), spread);
      total = tap == 0 ? term : total + term;
    }
    if (coordinates != "tf_crop_and_resize") return total;
    return where(reshape(index_tensor(outside, {to}, call.device), spread) != 0, call.real("extrapolation_value", 0),
                 total);
  }

  // A ratio of sizes is exact. A given scale is an f32, and so is the quotient by it, as in the runtimes.
  double unscaled(double place) const {
    return is_ratio ? place * static_cast<double>(from) / static_cast<double>(to) : static_cast<float>(place / scale);
  }
  double source_of(double place) const {
    const auto last = static_cast<double>(from - 1), steps = static_cast<double>(to - 1);
    if (coordinates == "asymmetric") return unscaled(place);
    if (coordinates == "tf_half_pixel_for_nn") return unscaled(place + 0.5);
    if (coordinates == "align_corners") return to == 1 ? 0 : place * last / steps;
    if (coordinates == "tf_crop_and_resize")
      return crop[0] * last + (crop[1] - crop[0]) * last * (to == 1 ? 0.5 : place / steps);
    if (coordinates == "pytorch_half_pixel" && to == 1) return 0;
    const double shift = coordinates == "half_pixel_symmetric" ? (last + 1 - unscaled(steps + 1)) / 2 : 0;
    return shift + unscaled(place + 0.5) - 0.5;
  }
  double nearest_to(double source) const {
    if (rounding == "floor") return std::floor(source);
    if (rounding == "ceil") return std::ceil(source);
    return rounding == "round_prefer_ceil" ? std::floor(source + 0.5) : std::ceil(source - 0.5);
  }

  const NodeCall& call;
  std::int64_t from, to;
  double scale;
  bool is_ratio;
  double crop[2];
  std::string mode = call.string("mode", "nearest"), rounding = call.string("nearest_mode", "round_prefer_floor");
  std::string coordinates = call.string("coordinate_transformation_mode", "half_pixel");
};

void run_resize(NodeCall& call) {
  Tensor x = call.input(0);
  const DType dtype = x.dtype();
  if (!is_floating(dtype) && call.string("mode", "nearest") != "nearest") fail(dtype, " cannot be interpolated");
  std::vector<int> axes = axes_among(call.list("axes"), x.rank());
  for (int axis = 0; call.node.find("axes") == nullptr && axis < x.rank(); ++axis) axes.push_back(axis);
  std::vector<Scalar> scales = call.numbers(2), crop;
  const Integers sizes = call.integers(3);
  if (scales.empty() == sizes.empty() || scales.size() + sizes.size() != axes.size()) {
    fail("it needs either a scale or a size for each of ", axes.size(), " axes");
  }
  if (call.string("coordinate_transformation_mode", "") == "tf_crop_and_resize") {
    crop = call.numbers(1);
    if (crop.size() != 2 * axes.size()) fail("it needs a start and an end for each of ", axes.size(), " axes");
  }
  for (const std::int64_t size : sizes)
    scales.emplace_back(static_cast<double>(size) / static_cast<double>(x.size(axes[scales.size()])));
  const std::string policy = sizes.empty() ? "" : call.string("keep_aspect_ratio_policy", "stretch");
  double common = policy == "not_larger" ? HUGE_VAL : 0;
  for (const Scalar scale : scales)
    common = policy == "not_larger" ? std::min(common, scale.real()) : std::max(common, scale.real());
  for (std::size_t at = 0; at < axes.size(); ++at) {
    const std::int64_t from = x.size(axes[at]);
    const bool is_ratio = policy == "stretch";
    const double scale = is_ratio || sizes.empty() ? scales[at].real() : common;
    const double extent = static_cast<double>(from) * scale;
    const std::int64_t to =
        is_ratio ? sizes[at]
                 : held_as(DType::i64, sizes.empty() ? held_as(DType::f32, extent) : extent + 0.5).integer();
    const double start = crop.empty() ? 0 : crop[at].real(), end = crop.empty() ? 1 : crop[axes.size() + at].real();
    if ((is_ratio ? to == from : scale == 1) && start == 0 && end == 1) continue;
    if (from == 0 || window_size("a new extent", to) == 0) fail("an extent of ", from, " cannot become ", to);
    x = Resampler{call, from, to, scale, is_ratio, {start, end}}(x, axes[at]);
  }
  call.give(in_dtype(x, dtype));
}

struct ImageTap {
  Tensor place, weight;
};

// x [n, c, ...] at positions [n, 1, count], one for each of its axes and in pixels. It gives [n, c, count].
Tensor sampled_image(const NodeCall& call, const Tensor& x, const Tensors& positions) {
  const std::string mode = call.string("mode", "linear"), padding = call.string("padding_mode", "zeros");
  const std::int64_t shared_edge = call.integer("align_corners") != 0 ? 1 : 0;
  const int reach = mode == "cubic" ? 2 : 1;
  std::vector<ImageTap> taps = {{full({}, 0, DType::i64, call.device), ones({}, call.device)}};
  int axis = 2;
  for (const Tensor& position : positions) {
    const std::int64_t extent = x.size(axis++), period = std::max<std::int64_t>(2 * (extent - shared_edge), 1);
    if (extent == 0) fail("an image of shape ", x.shape(), " has no pixels");
    const Tensor base = mode == "nearest" ? torshq::round(position) : torshq::floor(position);
    std::vector<ImageTap> wider;
    for (int step = 1 - reach; step <= (mode == "nearest" ? 0 : reach); ++step) {
      const Tensor distance = torshq::abs(position - base - step);
      Tensor weight = mode == "nearest" ? ones_like(base)
                      : reach == 2      ? cubic_weight(distance, -0.75, step == 0 || step == 1)
                                        : 1 - distance;
      Tensor place = clamp(base + step, -0x1p40, 0x1p40).to(DType::i64);
      if (padding == "zeros") weight = where(logical_and(place >= 0, place < extent), weight, 0);
      if (padding == "reflection") {
        place = remainder(place, period);
        place = where(place < extent, place, period - 1 + shared_edge - place);
      }
      place = clamp(place, 0, extent - 1);
      for (const ImageTap& tap : taps) wider.push_back({tap.place * extent + place, tap.weight * weight});
    }
    taps = std::move(wider);
  }
  const Tensor pixels = flatten(x, 2);
  Tensor total;
  for (const ImageTap& tap : taps) {
    const Tensor places = expand(with_bounds(tap.place, pixels.size(2)), {-1, x.size(1), -1});
    const Tensor term = gather(pixels, 2, places) * tap.weight;
    total = total.defined() ? total + term : term;
  }
  return in_dtype(total, x.dtype());
}

void run_grid_sample(NodeCall& call) {
  const Tensor x = call.input(0), grid = in_dtype(call.input(1), DType::f32);
  const int axes = x.rank() - 2;
  if (axes < 1 || grid.rank() != x.rank() || grid.size(-1) != axes || grid.size(0) != x.size(0))
    fail("a grid of shape ", grid.shape(), " does not fit an image of shape ", x.shape());
  Tensors positions;
  for (int axis = 0; axis < axes; ++axis) {
    const Tensor from_edge = unsqueeze(flatten(select(grid, -1, axes - 1 - axis), 1), 1) + 1;
    const std::int64_t extent = x.size(axis + 2);
    positions.push_back(call.integer("align_corners") != 0 ? from_edge / 2 * (extent - 1)
                                                           : (from_edge * extent - 1) / 2);
  }
  call.give(unflatten(sampled_image(call, x, positions), 2, sub_shape(grid.shape(), 1, axes + 1)));
}

void run_affine_grid(NodeCall& call) {
  const Shape size = checked_shape(call.integers(1));
  const int axes = size.rank() - 2;
  if (axes < 1 || call.shape(0) != Shape{size[0], axes, axes + 1})
    fail("matrices of shape ", call.shape(0), " do not fit an image of shape ", size);
  const Shape image = sub_shape(size, 2, size.rank());
  Tensors parts;
  for (int axis = axes; axis-- > 0;) {
    const double edge = call.integer("align_corners") != 0 ? 1 : 1 - 1 / static_cast<double>(image[axis]);
    parts.push_back(expand(reshape(linspace(-edge, edge, image[axis], call.device), shape_along(axis, axes)), image));
  }
  parts.push_back(ones(image, call.device));
  const Tensor points = flatten(stack(parts, -1), 0, -2), matrices = in_dtype(call.input(0), DType::f32);
  call.give(in_dtype(unflatten(matmul(points, transpose(matrices, 1, 2)), 1, image), call.dtype(0)));
}

// What each tap reads becomes channels, and the convolution is then one of a single tap.
void run_deform_conv(NodeCall& call) {
  const Tensor x = call.input(0), weight = call.input(1);
  if (x.rank() < 3 || weight.rank() != x.rank())
    fail("a weight of shape ", weight.shape(), " does not fit ", x.shape());
  const Shape kernel = sub_shape(weight.shape(), 2, x.rank());
  const auto windows = AxisWindow::of(call, sub_shape(x.shape(), 2, x.rank()), {kernel.begin(), kernel.end()});
  Shape result;
  for (const AxisWindow& window : windows) result.push_back(window.count);
  const Shape all = joined(kernel, result);
  const Tensor images =
      flatten(unflatten(x, 1, {window_size("offset_group", call.integer("offset_group", 1)), -1}), 0, 1);
  const Tensor offsets = reshape(call.input(2), {images.size(0), kernel.numel(), kernel.rank(), result.numel()});
  Tensors positions;
  for (const AxisWindow& window : windows) {
    const int axis = window.axis - 2;
    const Tensor base = reshape(arange(window.size, call.device), shape_along(axis, all.rank())) * window.dilation +
                        reshape(arange(window.count, call.device), shape_along(axis, result.rank())) * window.stride;
    positions.push_back(unsqueeze(in_dtype(flatten(select(offsets, 2, axis), 1), DType::f32), 1) +
                        flatten(expand(base - window.before, all)));
  }
  Tensor columns = sampled_image(call, images, positions);
  if (call.has(4)) columns = columns * reshape(call.input(4), positions[0].shape());
  const Tensor y =
      conv1d(reshape(columns, {x.size(0), x.size(1) * kernel.numel(), result.numel()}),
             unsqueeze(flatten(weight, 1), 2), call.input(3), 1, 0, 1, window_size("group", call.integer("group", 1)));
  call.give(unflatten(y, 2, result));
}

// Along one axis of a region: for each bin, the pixels on both sides of each of its samples.
ImageTap region_taps(const NodeCall& call, float first, float last, std::int64_t bins, std::int64_t extent) {
  const bool centered = call.string("coordinate_transformation_mode", "half_pixel") == "half_pixel";
  const float scale = call.real("spatial_scale", 1), start = first * scale - (centered ? 0.5F : 0);
  const float span = last * scale - first * scale,
              bin = (centered ? span : std::max(span, 1.0F)) / static_cast<float>(bins);
  std::int64_t samples = call.integer("sampling_ratio");
  if (samples <= 0) samples = std::max<std::int64_t>(held_as(DType::i64, std::ceil(bin)).integer(), 1);
  if (samples > 4096 / bins) fail("a region needs more than 4096 samples along an axis");
  const auto end = static_cast<float>(extent);
  const bool averages = call.string("mode", "avg") == "avg";
  Integers places;
  std::vector<float> weights;
  for (std::int64_t sample = 0; sample < bins * samples; ++sample) {
    const float position = start + (static_cast<float>(sample) + 0.5F) * bin / static_cast<float>(samples);
    const bool counts = position >= -1 && position <= end && (bin > 0 || call.integer("sampling_ratio") > 0);
    const float inside = counts ? std::clamp(position, 0.0F, end - 1) : 0, rest = inside - std::floor(inside);
    const float share = !counts ? 0 : averages ? 1 / static_cast<float>(samples) : 1;
    const auto low = static_cast<std::int64_t>(inside);
    places.insert(places.end(), {low, std::min(low + 1, extent - 1)});
    weights.insert(weights.end(), {(1 - rest) * share, rest * share});
  }
  return {index_tensor(places, {bins, 1, 2 * samples}, call.device),
          tensor(weights, {bins, 1, 2 * samples}, call.device)};
}

void run_roi_align(NodeCall& call) {
  const Tensor x = call.input(0);
  const Integers images = call.integers(2);
  const std::int64_t height = call.integer("output_height", 1), width = call.integer("output_width", 1);
  if (x.rank() != 4 || x.numel() == 0 || call.shape(1) != Shape{call.shape(2).numel(), 4} || height < 1 || width < 1)
    fail("regions of shape ", call.shape(1), " do not fit images of shape ", x.shape(), ", or have no bins");
  const std::vector<float> corners = call.input(1).to_vector();
  const Tensor pixels = transpose(flatten(x, 2), 1, 2);
  const auto across = [](const Tensor& part) { return unsqueeze(transpose(part, 0, 1), 2); };
  Tensors regions;
  for (const std::int64_t image : images) {
    const float* box = &corners[4 * regions.size()];
    const ImageTap rows = region_taps(call, box[1], box[3], height, x.size(2));
    const ImageTap columns = region_taps(call, box[0], box[2], width, x.size(3));
    const Tensor places = with_bounds(unsqueeze(rows.place, 3) * x.size(3) + across(columns.place), pixels.size(1));
    const Tensor terms = index_select(select(pixels, 0, index_from_front(image, x.size(0))), 0, places) *
                         unsqueeze(unsqueeze(rows.weight, 3) * across(columns.weight), 4);
    regions.push_back(call.string("mode", "avg") == "avg" ? sum(terms, {2, 3}) : amax(terms, {2, 3}));
  }
  const Tensor all = regions.empty() ? zeros({0, height, width, x.size(1)}, call.device) : stack(regions);
  call.give(in_dtype(permute(all, {0, 3, 1, 2}), x.dtype()));
}

constexpr StandardOp kSamplingStandardOps[] = {
    {"Resize", run_resize, 1, 4,
     "mode=nearest|linear|cubic nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil cubic_coeff_a:f axes:I "
     "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric|"
     "tf_half_pixel_for_nn|tf_crop_and_resize antialias exclude_outside extrapolation_value:f "
     "keep_aspect_ratio_policy=stretch|not_larger|not_smaller"},
    {"GridSample", run_grid_sample, 2, 2,
     "align_corners mode=linear|nearest|cubic padding_mode=zeros|border|reflection"},
    {"AffineGrid", run_affine_grid, 2, 2, "align_corners"},
    {"DeformConv", run_deform_conv, 3, 5, "pads:I strides:W dilations:W kernel_shape:W group offset_group"},
    {"RoiAlign", run_roi_align, 3, 3,
     "coordinate_transformation_mode=half_pixel|output_half_pixel mode=avg|max output_height output_width "
     "sampling_ratio spatial_scale:f"},
};

}  // namespace

Span<StandardOp> sampling_standard_ops() { return {kSamplingStandardOps, std::size(kSamplingStandardOps)}; }

}  // namespace torshq::detail
