// Ops that pick elements by their indices, and resizing, which does so too.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "formats/integer_layer.hpp"
#include "graph/node_call.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "tensor/lowering.hpp"

namespace torshq::detail {
namespace {

void run_gather(NodeCall& call) {
  const int axis = call.axis(0);
  const Shape shape = call.shape(0);
  const Numbers *x = call.known(0), *places = call.known(1);
  if (x != nullptr && places != nullptr && shape.rank() == 1) {
    Numbers result{x->dtype, places->shape, {}};
    for (const std::int64_t index : call.integers(1)) {
      result.values.push_back(x->values[static_cast<std::size_t>(index_from_front(index, shape[0]))]);
    }
    return call.give(std::move(result));
  }
  const bool is_table = call.node.module != nullptr || !call.node.layers.empty();
  if (places != nullptr && places->shape.empty() && !is_table) {
    return call.give(select(call.input(0), axis, index_from_front(call.integers(1)[0], shape[axis])));
  }
  const Tensor indices = indices_from_front(call.input(1), shape[axis]);
  call.give(is_table ? embedding(indices, call.input(0)) : index_select(call.input(0), axis, indices));
}

void run_gather_elements(NodeCall& call) {
  const int axis = call.axis(0);
  call.give(gather(call.input(0), axis, indices_from_front(call.input(1), call.shape(0)[axis])));
}

// How many axes of x, after `batch` of them, a tuple along the last axis of the indices stands for.
int tuple_length(const Shape& x, const Shape& indices, int batch) {
  if (indices.rank() <= batch || indices[-1] < 1 || indices[-1] > x.rank() - batch ||
      sub_shape(x, 0, batch) != sub_shape(indices, 0, batch)) {
    fail("indices of shape ", indices, " do not fit data of shape ", x);
  }
  return static_cast<int>(indices[-1]);
}

void run_gather_nd(NodeCall& call) {
  const Tensor x = call.input(0), tuples = call.input(1);
  const int batch = window_size("batch_dims", call.integer("batch_dims"));
  const int indexed = batch + tuple_length(x.shape(), tuples.shape(), batch);
  Shape samples = sub_shape(x.shape(), 0, batch);
  while (samples.rank() < tuples.rank() - 1) samples.push_back(1);
  Tensor rows = reshape(arange(samples.numel(), call.device), samples);
  for (int axis = batch; axis < indexed; ++axis) {
    rows = rows * x.size(axis) + indices_from_front(select(tuples, -1, axis - batch), x.size(axis));
  }
  const Tensor table = flatten(x, 0, indexed - 1);
  if (!value_of(rows).buffer->symbolic) value_of(rows).buffer->bounds = IntegerBounds{0, table.size(0) - 1};
  call.give(index_select(table, 0, rows));
}

// Row i of the updates replaces row targets[i] of x, or is added to it.
Tensor scattered_rows(const NodeCall& call, const Tensor& x, const Integers& targets, const Tensor& updates) {
  if (x.numel() == 0) return x;
  const std::int64_t rows = x.size(0), count = updates.size(0);
  if (call.string("reduction", "none") == "add") {
    const Tensor places = index_tensor(targets, {count, 1}, call.device);
    return scatter_add(x, 0, expand(places, updates.shape()), updates);
  }
  Integers sources(static_cast<std::size_t>(rows));
  std::iota(sources.begin(), sources.end(), 0);
  for (std::int64_t update = 0; update < count; ++update) {
    sources[static_cast<std::size_t>(targets[static_cast<std::size_t>(update)])] = rows + update;
  }
  return index_select(concat({x, updates}, 0), 0, index_tensor(sources, {rows}, call.device));
}

void run_scatter_nd(NodeCall& call) {
  const Shape shape = call.shape(0), tuples = call.shape(1);
  const int indexed = tuple_length(shape, tuples, 0);
  const Shape lead = sub_shape(tuples, 0, tuples.rank() - 1), row = sub_shape(shape, indexed, shape.rank());
  if (call.shape(2) != joined(lead, row)) fail("the updates have shape ", call.shape(2), ", not ", joined(lead, row));
  Integers targets;
  int axis = 0;
  for (const std::int64_t index : call.integers(1)) {
    if (axis == 0) targets.push_back(0);
    targets.back() = targets.back() * shape[axis] + index_from_front(index, shape[axis]);
    axis = (axis + 1) % indexed;
  }
  const Tensor x = reshape(call.input(0), {sub_shape(shape, 0, indexed).numel(), row.numel()});
  call.give(reshape(scattered_rows(call, x, targets, reshape(call.input(2), {lead.numel(), row.numel()})), shape));
}

void run_scatter_elements(NodeCall& call) {
  const Shape shape = call.shape(0), places = call.shape(1);
  const int along = call.axis(0);
  if (places.rank() != shape.rank() || places != call.shape(2)) {
    fail("the indices ", places, " and the updates ", call.shape(2), " do not fit data of shape ", shape);
  }
  Integers targets = call.integers(1);
  for (std::size_t element = 0; element < targets.size(); ++element) {
    std::int64_t rest = static_cast<std::int64_t>(element), target = 0, stride = 1;
    for (int axis = shape.rank(); axis-- > 0; stride *= shape[axis]) {
      target += stride * index_from_front(axis == along ? targets[element] : rest % places[axis], shape[axis]);
      rest /= places[axis];
    }
    targets[element] = target;
  }
  const Tensor x = reshape(call.input(0), {shape.numel(), 1});
  call.give(reshape(scattered_rows(call, x, targets, reshape(call.input(2), {places.numel(), 1})), shape));
}

void run_one_hot(NodeCall& call) {
  const Tensor indices = in_dtype(call.input(0), DType::i64), values = call.input(2);
  const std::int64_t depth = held_as(DType::i64, call.number(1)).integer();
  const int rank = indices.rank() + 1, axis = axis_among(call.integer("axis", -1), rank);
  if (depth < 1 || values.shape() != Shape{2}) fail("it needs a positive depth and two values");
  const Tensor classes = reshape(arange(depth, call.device), shape_along(axis, rank));
  const Tensor hot = unsqueeze(where(indices < 0, indices + depth, indices), axis) == classes;
  call.give(where(hot, select(values, 0, 1), select(values, 0, 0)));
}

// The order is found on the host. NaN is the largest, and equal elements keep their order.
void run_top_k(NodeCall& call) {
  const int axis = call.axis(-1);
  const Tensor x = call.input(0), rows = transpose(x, axis, -1);
  const std::int64_t count = call.number(1).integer(), width = rows.size(-1);
  if (count < 0 || count > width) fail("there are no top ", count, " of ", width, " elements");
  const bool largest = call.integer("largest", 1) != 0;
  const auto below = [](Scalar a, Scalar b) {
    if (a.is_integer()) return a.integer() < b.integer();
    return std::isnan(b.real()) ? !std::isnan(a.real()) : a.real() < b.real();
  };
  const std::vector<Scalar> values = read_numbers(rows);
  Integers chosen, order(values.empty() ? 0 : static_cast<std::size_t>(width));
  for (std::size_t first = 0; first < values.size(); first += order.size()) {
    const Scalar* row = &values[first];
    std::iota(order.begin(), order.end(), 0);
    const auto cut = order.begin() + static_cast<std::ptrdiff_t>(count);
    std::partial_sort(order.begin(), cut, order.end(), [&](std::int64_t a, std::int64_t b) {
      return below(row[a], row[b]) ? !largest : below(row[b], row[a]) ? largest : a < b;
    });
    chosen.insert(chosen.end(), order.begin(), cut);
  }
  Shape shape = rows.shape();
  shape[-1] = count;
  const Tensor indices = transpose(index_tensor(chosen, shape, call.device), axis, -1);
  call.give(gather(x, axis, indices));
  call.give(indices, 1);
}

// Resizes along one axis.
class Resampler {
 public:
  Resampler(const NodeCall& call, std::int64_t from, std::int64_t to, double scale)
      : call_(call),
        mode_(call.string("mode", "nearest")),
        coordinates_(call.string("coordinate_transformation_mode", "half_pixel")),
        rounding_(call.string("nearest_mode", "round_prefer_floor")),
        from_(from),
        to_(to),
        scale_(scale) {}

  Tensor operator()(const Tensor& x, int axis) const {
    const int taps = mode_ == "nearest" ? 1 : mode_ == "linear" ? 2 : 4;
    Tensor total;
    for (int tap = 0; tap < taps; ++tap) {
      Integers indices;
      std::vector<float> weights;
      for (std::int64_t place = 0; place < to_; ++place) {
        const double source = source_of(static_cast<double>(place));
        const double index = taps == 1 ? nearest_to(source) : std::floor(source) + tap - (taps == 4 ? 1 : 0);
        indices.push_back(std::clamp<std::int64_t>(held_as(DType::i64, index).integer(), 0, from_ - 1));
        weights.push_back(static_cast<float>(weight_at(std::fabs(source - index))));
      }
      Tensor term = index_select(x, axis, index_tensor(indices, {to_}, call_.device));
      if (taps > 1) term = term * reshape(tensor(weights, {to_}, call_.device), shape_along(axis, x.rank()));
      total = tap == 0 ? term : total + term;
    }
    return total;
  }

 private:
  double source_of(double place) const {
    const auto from = static_cast<double>(from_), to = static_cast<double>(to_);
    if (coordinates_ == "asymmetric") return place / scale_;
    if (coordinates_ == "align_corners") return to_ == 1 ? 0 : place * (from - 1) / (to - 1);
    if (coordinates_ == "pytorch_half_pixel" && to_ == 1) return 0;
    const double shift = coordinates_ == "half_pixel_symmetric" ? from / 2 * (1 - to / (scale_ * from)) : 0;
    return shift + (place + 0.5) / scale_ - 0.5;
  }
  double nearest_to(double source) const {
    if (rounding_ == "floor") return std::floor(source);
    if (rounding_ == "ceil") return std::ceil(source);
    return rounding_ == "round_prefer_ceil" ? std::floor(source + 0.5) : std::ceil(source - 0.5);
  }
  double weight_at(double distance) const {
    if (mode_ != "cubic") return 1 - distance;
    const double slope = call_.real("cubic_coeff_a", -0.75F);
    if (distance <= 1) return ((slope + 2) * distance - (slope + 3)) * distance * distance + 1;
    return slope * (((distance - 5) * distance + 8) * distance - 4);
  }

  const NodeCall& call_;
  std::string mode_, coordinates_, rounding_;
  std::int64_t from_, to_;
  double scale_;
};

void run_resize(NodeCall& call) {
  Tensor x = call.input(0);
  const DType dtype = x.dtype();
  if (!is_floating(dtype) && call.string("mode", "nearest") != "nearest") fail(dtype, " cannot be interpolated");
  std::vector<int> axes = axes_among(call.list("axes"), x.rank());
  for (int axis = 0; call.node.find("axes") == nullptr && axis < x.rank(); ++axis) axes.push_back(axis);
  const std::vector<Scalar> scales = call.numbers(2);
  const Integers sizes = call.integers(3);
  if (scales.empty() == sizes.empty() || scales.size() + sizes.size() != axes.size()) {
    fail("it needs either a scale or a size for each of ", axes.size(), " axes");
  }
  for (std::size_t at = 0; at < axes.size(); ++at) {
    const std::int64_t from = x.size(axes[at]);
    if (sizes.empty() ? scales[at].real() == 1 : sizes[at] == from) continue;
    const auto extent = static_cast<double>(from);
    const double scale = sizes.empty() ? scales[at].real() : static_cast<double>(sizes[at]) / extent;
    const std::int64_t to = sizes.empty() ? held_as(DType::i64, extent * scale).integer() : sizes[at];
    if (from == 0 || window_size("a new extent", to) == 0) fail("an extent of ", from, " cannot become ", to);
    x = Resampler(call, from, to, scale)(x, axes[at]);
  }
  call.give(in_dtype(x, dtype));
}

constexpr StandardOp kIndexingStandardOps[] = {
    {"Gather", run_gather, 2, 2, "axis"},
    {"GatherElements", run_gather_elements, 2, 2, "axis"},
    {"GatherND", run_gather_nd, 2, 2, "batch_dims"},
    {"ScatterND", run_scatter_nd, 3, 3, "reduction=none|add"},
    {"ScatterElements", run_scatter_elements, 3, 3, "axis reduction=none|add"},
    {"OneHot", run_one_hot, 3, 3, "axis"},
    {"TopK", run_top_k, 2, 2, "axis largest sorted", 2},
    // The region of interest and the extrapolation value belong to a mode that is refused.
    {"Resize", run_resize, 1, 4,
     "mode=nearest|linear|cubic nearest_mode=round_prefer_floor|round_prefer_ceil|floor|ceil cubic_coeff_a:f axes:I "
     "coordinate_transformation_mode=half_pixel|half_pixel_symmetric|pytorch_half_pixel|align_corners|asymmetric "
     "antialias=0 exclude_outside=0 keep_aspect_ratio_policy=stretch extrapolation_value:f"},
};

}  // namespace

Span<StandardOp> indexing_standard_ops() { return {kIndexingStandardOps, std::size(kIndexingStandardOps)}; }

}  // namespace torshq::detail
