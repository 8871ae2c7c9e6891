// Pools that the kernels lack, and the ops that undo a window.
#include <algorithm>
#include <cmath>

#include "graph/standard/windows.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"

namespace torshq::detail {
namespace {

Shape image_extents(const NodeCall& call) {
  if (call.shape(0).rank() < 3) fail("shape ", call.shape(0), " has no spatial axis");
  return sub_shape(call.shape(0), 2, call.shape(0).rank());
}

std::vector<AxisWindow> pool_windows(const NodeCall& call) {
  return AxisWindow::of(call, image_extents(call), call.list("kernel_shape"));
}

Tensor sums_in_window(const AxisWindow& window, const Tensor& x) { return sum(stack(window.taps(x, 0), 0), 0); }

Tensor window_totals(const NodeCall& call, Tensor x) {
  for (const AxisWindow& window : pool_windows(call)) x = sums_in_window(window, x);
  return x;
}

void run_lp_pool(NodeCall& call) {
  const std::int64_t p = call.integer("p", 2);
  if (p < 1) fail("p is ", p);
  const Tensor powers = torshq::pow(torshq::abs(in_dtype(call.input(0), DType::f32)), p);
  Tensor totals = call.node.is("LpPool") ? window_totals(call, powers) : powers;
  for (int axis = 2; call.node.is("GlobalLpPool") && axis < powers.rank(); ++axis) totals = sum(totals, axis, true);
  call.give(in_dtype(torshq::pow(totals, 1 / static_cast<double>(p)), call.dtype(0)));
}

// Each of a window's numbers, for each axis.
Integers per_axis(const NodeCall& call, const char* attribute, std::size_t count, std::int64_t otherwise) {
  Integers values = call.list(attribute, Integers(count, otherwise));
  if (values.size() != count) fail(attribute, " has ", values.size(), " numbers, not ", count);
  for (const std::int64_t value : values) {
    if (window_size(attribute, value) < otherwise) fail(attribute, " holds 0");
  }
  return values;
}

void run_max_unpool(NodeCall& call) {
  const std::size_t axes = image_extents(call).size();
  const Integers sizes = per_axis(call, "kernel_shape", axes, 1), strides = per_axis(call, "strides", axes, 1);
  const Integers pads = per_axis(call, "pads", 2 * axes, 0);
  const Shape from = call.shape(0);
  Integers extents(from.begin(), from.end());
  for (std::size_t at = 0; at < axes; ++at) {
    const std::int64_t steps = window_size("an extent", extents[at + 2]) - 1;
    extents[at + 2] = steps * strides[at] + sizes[at] - pads[at] - pads[axes + at];
  }
  const Shape shape = checked_shape(call.has(2) ? call.integers(2) : extents);
  // Windows that overlap give one place, and the same value, several times.
  const auto added = [&](const Tensor& values) {
    return scatter_add(full({shape.numel()}, 0, values.dtype(), call.device), 0, flatten(call.input(1)),
                       flatten(values));
  };
  call.give(reshape(added(call.input(0)) / clamp_min(added(ones_like(call.input(0))), 1), shape));
}

// Each element goes back to where a window's tap would take it from. The padding has a place of its own, at the end.
void run_col_to_im(NodeCall& call) {
  const Shape image = checked_shape(call.integers(1)), from = call.shape(0);
  Tensor places = reshape(arange(image.numel(), call.device), joined({1, 1}, image));
  for (const AxisWindow& window : AxisWindow::of(call, image, call.integers(2)))
    places = flatten(stack(window.taps(places, image.numel()), 2), 1, 2);
  if (from.rank() != 3 || from[1] % places.size(1) != 0 || from[2] * places.size(1) != places.numel())
    fail("columns of shape ", from, " do not fit the image and the blocks");
  const Shape lead = {from[0], from[1] / places.size(1)};
  const Tensor columns = reshape(call.input(0), joined(lead, {places.numel()}));
  const Tensor sums = scatter_add(full(joined(lead, {image.numel() + 1}), 0, columns.dtype(), call.device), 2,
                                  expand(with_bounds(flatten(places), image.numel() + 1), columns.shape()), columns);
  call.give(reshape(slice(sums, 2, 0, image.numel()), joined(lead, image)));
}

constexpr StandardOp kWindowStandardOps[] = {
    {"LpPool", run_lp_pool, 1, 1,
     "auto_pad=NOTSET|SAME_UPPER|SAME_LOWER|VALID pads:I strides:I dilations:I !kernel_shape:I ceil_mode p"},
    {"GlobalLpPool", run_lp_pool, 1, 1, "p"},
    {"MaxUnpool", run_max_unpool, 2, 3, "!kernel_shape:I pads:I strides:I"},
    {"Col2Im", run_col_to_im, 3, 3, "pads:I strides:I dilations:I"},
};

}  // namespace

std::vector<AxisWindow> AxisWindow::of(const NodeCall& call, const Shape& extents, const Integers& sizes) {
  const std::size_t axes = extents.size();
  const Integers strides = per_axis(call, "strides", axes, 1), dilations = per_axis(call, "dilations", axes, 1);
  const Integers pads = per_axis(call, "pads", 2 * axes, 0);
  if (sizes.size() != axes) fail("a window of ", sizes.size(), " axes does not fit extents of ", extents);
  const std::string mode = call.string("auto_pad", "NOTSET");
  std::vector<AxisWindow> windows;
  for (std::size_t at = 0; at < axes; ++at) {
    const int axis = static_cast<int>(at);
    const std::int64_t extent = extents[axis], stride = strides[at];
    const std::int64_t reach = (window_size("a window's size", sizes[at]) - 1) * dilations[at] + 1;
    std::int64_t before = mode == "NOTSET" ? pads[at] : 0, after = mode == "NOTSET" ? pads[axes + at] : 0;
    if (mode[0] == 'S') {
      const std::int64_t total = std::max<std::int64_t>((extent - 1) / stride * stride + reach - extent, 0);
      before = mode == "SAME_UPPER" ? total / 2 : total - total / 2;
      after = total - before;
    }
    const std::int64_t room = extent + before + after - reach;
    if (sizes[at] == 0 || room < 0) fail("a window of ", reach, " does not fit an extent of ", extent);
    std::int64_t count = room / stride + 1;
    if (call.integer("ceil_mode") != 0 && mode == "NOTSET" && room % stride != 0 && count * stride < extent + before)
      ++count;
    windows.push_back({axis + 2, extent, sizes[at], stride, dilations[at], before, after, count});
  }
  return windows;
}

Tensors AxisWindow::taps(const Tensor& x, Scalar filler) const {
  Integers amounts(2 * static_cast<std::size_t>(x.rank() - 1 - axis));
  amounts.insert(amounts.end(), {before, after + stride});
  const Tensor padded = pad(x, amounts, PadMode::constant, filler);
  if (size > 4096) fail("a window of ", size, " taps along one axis is not supported");
  Tensors all;
  for (std::int64_t first = 0; first < size * dilation; first += dilation)
    all.push_back(slice(padded, axis, first, first + (count - 1) * stride + 1, stride));
  return all;
}

Tensor dilated_window_means(const NodeCall& call) {
  Tensor means = window_totals(call, in_dtype(call.input(0), DType::f32));
  for (AxisWindow window : pool_windows(call)) {
    if (call.integer("count_include_pad") != 0) {
      window.extent += std::exchange(window.before, 0) + std::exchange(window.after, 0);
      if ((window.count - 1) * window.stride + (window.size - 1) * window.dilation >= window.extent)
        fail(
            "runtimes disagree on a dilated window that counts the padding and ends beyond it, so it is not supported");
    }
    const int axis = std::exchange(window.axis, 0);
    means =
        means / reshape(sums_in_window(window, ones({window.extent}, call.device)), shape_along(axis, means.rank()));
  }
  return in_dtype(means, call.dtype(0));
}

// From the last axis back, so that the first of equal elements wins.
Tensor places_of_window_maxima(const NodeCall& call) {
  Tensor x = in_dtype(call.input(0), DType::f32);
  std::vector<int> order = {0, 1};
  for (int axis = 2; axis < x.rank(); ++axis)
    order.push_back(call.integer("storage_order") != 0 ? x.rank() + 1 - axis : axis);
  Tensor places = permute(reshape(arange(x.numel(), call.device), permute(x, order).shape()), order);
  const std::vector<AxisWindow> windows = pool_windows(call);
  for (auto window = windows.rbegin(); window != windows.rend(); ++window) {
    const Tensor values = stack(window->taps(x, -HUGE_VAL), 0);
    places =
        squeeze(gather(stack(window->taps(places, -1), 0), 0, with_bounds(argmax(values, 0, true), window->size)), 0);
    x = amax(values, 0);
  }
  return places;
}

Span<StandardOp> window_standard_ops() { return {kWindowStandardOps, std::size(kWindowStandardOps)}; }

}  // namespace torshq::detail
