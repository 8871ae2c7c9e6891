// Ops that pick elements by their indices.
#include <algorithm>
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
  call.give(index_select(table, 0, with_bounds(rows, table.size(0))));
}

// Row i of the updates replaces row targets[i] of x, or is combined with it.
Tensor scattered_rows(const std::string& reduction, Tensor x, const Integers& targets, const Tensor& updates) {
  if (x.numel() == 0) return x;
  const std::int64_t rows = x.size(0), count = updates.size(0);
  const Device device = x.device();
  if (reduction == "mean") {
    std::vector<float> counts(static_cast<std::size_t>(rows), 1);
    for (const std::int64_t target : targets) ++counts[static_cast<std::size_t>(target)];
    const DType wide = is_floating(x.dtype()) ? DType::f32 : DType::i64;
    const Tensor terms = in_dtype(tensor(counts, {rows, 1}, device), wide);
    const Tensor total = scattered_rows("add", in_dtype(x, wide), targets, in_dtype(updates, wide));
    return in_dtype(wide == DType::f32 ? total / terms : trunc_divide(total - remainder(total, terms), terms),
                    x.dtype());
  }
  if (reduction == "add" && is_floating(x.dtype()))
    return scatter_add(x, 0, expand(index_tensor(targets, {count, 1}, device), updates.shape()), updates);
  // In each round a row takes at most one update.
  Integers waiting(targets.size());
  std::iota(waiting.begin(), waiting.end(), 0);
  while (!waiting.empty()) {
    Integers sources(static_cast<std::size_t>(rows)), later;
    std::iota(sources.begin(), sources.end(), 0);
    for (const std::int64_t update : waiting) {
      std::int64_t& source = sources[static_cast<std::size_t>(targets[static_cast<std::size_t>(update)])];
      if (source >= rows && reduction != "none") later.push_back(source - rows);
      source = rows + update;
    }
    const Tensor places = index_tensor(sources, {rows}, device);
    const Tensor taken = index_select(concat({x, updates}, 0), 0, places);
    const auto combine = reduction == "add"   ? torshq::add
                         : reduction == "mul" ? mul
                         : reduction == "max" ? maximum
                                              : minimum;
    x = reduction == "none" ? taken : where(unsqueeze(places, 1) < rows, x, combine(x, taken));
    waiting = std::move(later);
  }
  return x;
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
  call.give(reshape(
      scattered_rows(call.string("reduction", "none"), x, targets, reshape(call.input(2), {lead.numel(), row.numel()})),
      shape));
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
  call.give(
      reshape(scattered_rows(call.string("reduction", "none"), x, targets, reshape(call.input(2), {places.numel(), 1})),
              shape));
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

// Inputs: a cache, an update, and for each sample the place along the axis at which the update begins.
void run_tensor_scatter(NodeCall& call) {
  const Tensor cache = call.input(0), update = call.input(1);
  const int axis = call.axis(-2), rank = cache.rank();
  const std::int64_t room = cache.size(axis), length = update.size(axis);
  Shape shape = cache.shape();
  shape[axis] = length;
  if (axis == 0 || update.shape() != shape || length > room || (call.has(2) && call.shape(2) != Shape{shape[0]}))
    fail("an update of shape ", update.shape(), ", or its places, do not fit a cache of shape ", cache.shape());
  if (length == 0) return call.give(cache);
  const bool wraps = call.string("mode", "linear") == "circular";
  Tensor sources = reshape(arange(room, call.device), shape_along(axis, rank));
  if (call.has(2) && !wraps) require_indices("TensorScatter", "the places", value_of(call.input(2)), 0, room - length);
  if (call.has(2)) sources = remainder(sources - reshape(call.input(2), shape_along(0, rank)), room);
  const Tensor rows = expand(with_bounds(clamp_max(sources, length - 1), length), cache.shape());
  call.give(where(sources < length, gather(update, axis, rows), cache));
}

constexpr StandardOp kIndexingStandardOps[] = {
    {"Gather", run_gather, 2, 2, "axis"},
    {"GatherElements", run_gather_elements, 2, 2, "axis"},
    {"GatherND", run_gather_nd, 2, 2, "batch_dims"},
    {"ScatterND", run_scatter_nd, 3, 3, "reduction=none|add|mul|max|min|mean"},
    {"ScatterElements", run_scatter_elements, 3, 3, "axis reduction=none|add|mul|max|min|mean"},
    {"OneHot", run_one_hot, 3, 3, "axis"},
    {"TensorScatter", run_tensor_scatter, 2, 3, "axis mode=linear|circular"},
};

}  // namespace

Span<StandardOp> indexing_standard_ops() { return {kIndexingStandardOps, std::size(kIndexingStandardOps)}; }

}  // namespace torshq::detail
