// Ops that read their inputs and work on the host. Most give a shape that depends on the values.
#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/bytes.hpp"
#include "graph/node_call.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "plan/frozen_trace.hpp"

namespace torshq::detail {
namespace {

std::int64_t length_of_list(const Integers& list) { return static_cast<std::int64_t>(list.size()); }

Tensor list_as_tensor(const Integers& list, Device device) {
  return index_tensor(list, {length_of_list(list)}, device);
}

// NaN is the largest.
bool sorts_before(Scalar a, Scalar b) {
  if (a.is_integer()) return a.integer() < b.integer();
  return std::isnan(b.real()) ? !std::isnan(a.real()) : a.real() < b.real();
}

// In the order of sorts_before(), with no read: one pass along the last axis for each place.
Tensor top_places_by_passes(const Tensor& rows, std::int64_t count, bool largest) {
  constexpr std::int64_t kMostPasses = 64;
  if (count > kMostPasses)
    fail("a Runner and generated C take a k of at most ", kMostPasses, ", since each costs a pass, but k is ", count);
  const Tensor places = arange(rows.size(-1), rows.device()), is_nan = ne(rows, rows);
  const Tensor numbers = where(is_nan, zeros_like(rows), rows);
  const Tensor worst = largest ? amin(numbers, -1, true) : amax(numbers, -1, true);
  Tensor taken = full(rows.shape(), 0, DType::boolean, rows.device());
  Tensors chosen;
  for (std::int64_t pass = 0; pass < count; ++pass) {
    const Tensor left = where(logical_or(taken, is_nan), worst, rows);
    const Tensor is_best = eq(rows, largest ? amax(left, -1, true) : amin(left, -1, true));
    const Tensor merit = where(taken, 0, where(is_nan, largest ? 3 : 1, where(is_best, 2, 0)));
    chosen.push_back(argmax(merit, -1, true));
    taken = logical_or(taken, eq(places, chosen.back()));
  }
  return concat(chosen, -1);
}

// Equal elements keep their order.
Tensor top_places(const Tensor& rows, std::int64_t count, bool largest, Device device) {
  const bool has_places = count > 0 && rows.numel() > 0;
  if (has_places && freezes_model() && value_of(rows).buffer->symbolic)
    return top_places_by_passes(rows, count, largest);
  const std::vector<Scalar> values = has_places ? read_numbers(rows) : std::vector<Scalar>();
  Integers chosen, order(values.empty() ? 0 : static_cast<std::size_t>(rows.size(-1)));
  for (std::size_t first = 0; first < values.size(); first += order.size()) {
    const Scalar* row = &values[first];
    std::iota(order.begin(), order.end(), 0);
    const auto cut = order.begin() + static_cast<std::ptrdiff_t>(count);
    std::partial_sort(order.begin(), cut, order.end(), [&](std::int64_t a, std::int64_t b) {
      return sorts_before(row[a], row[b]) ? !largest : sorts_before(row[b], row[a]) ? largest : a < b;
    });
    chosen.insert(chosen.end(), order.begin(), cut);
  }
  Shape shape = rows.shape();
  shape[-1] = count;
  return index_tensor(chosen, shape, device);
}

void run_top_k(NodeCall& call) {
  const int axis = call.axis(-1);
  const Tensor x = call.input(0), rows = transpose(x, axis, -1);
  const std::int64_t count = call.number(1).integer(), width = rows.size(-1);
  if (count < 0 || count > width) fail("there are no top ", count, " of ", width, " elements");
  const Tensor indices = transpose(top_places(rows, count, call.integer("largest", 1) != 0, call.device), axis, -1);
  call.give(gather(x, axis, indices));
  call.give(indices, 1);
}

// 0 to count, in a stable order.
Integers order_by(std::int64_t count, FunctionRef<bool(std::int64_t, std::int64_t)> before) {
  Integers order(static_cast<std::size_t>(count));
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(), before);
  return order;
}

void run_non_zero(NodeCall& call) {
  const Shape shape = call.shape(0);
  const std::vector<std::uint8_t> marks = (call.input(0) != 0).to_vector<std::uint8_t>();
  Integers found, places;
  for (std::size_t at = 0; at < marks.size(); ++at) {
    if (marks[at] != 0) found.push_back(static_cast<std::int64_t>(at));
  }
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const std::int64_t stride = sub_shape(shape, axis + 1, shape.rank()).numel();
    for (const std::int64_t at : found) places.push_back(at / stride % shape[axis]);
  }
  call.give(index_tensor(places, {shape.rank(), length_of_list(found)}, call.device));
}

void run_unique(NodeCall& call) {
  const bool flattens = call.node.find("axis") == nullptr;
  const int axis = flattens ? 0 : call.axis(0);
  const Tensor x = flattens ? reshape(call.input(0), {call.shape(0).numel()}) : call.input(0);
  const std::vector<Scalar> values = read_numbers(squeeze(transpose(unsqueeze(x, 0), 0, axis + 1), axis + 1));
  const std::int64_t count = x.size(axis), width = x.numel() / std::max<std::int64_t>(count, 1);
  const auto before = [&](std::int64_t a, std::int64_t b) {
    const Scalar *first = values.data() + a * width, *second = values.data() + b * width;
    return std::lexicographical_compare(first, first + width, second, second + width, sorts_before);
  };
  std::vector<Integers> groups;  // of equal slices
  for (const std::int64_t at : order_by(count, before)) {
    if (groups.empty() || before(groups.back()[0], at)) groups.emplace_back();
    groups.back().push_back(at);
  }
  if (call.integer("sorted", 1) == 0) std::sort(groups.begin(), groups.end());
  Integers firsts, inverse(static_cast<std::size_t>(count)), counts;
  for (const Integers& group : groups) {
    for (const std::int64_t at : group) inverse[static_cast<std::size_t>(at)] = length_of_list(firsts);
    firsts.push_back(group[0]);
    counts.push_back(length_of_list(group));
  }
  call.give(index_select(x, axis, list_as_tensor(firsts, call.device)));
  std::size_t output = 0;
  for (const Integers* list : {&firsts, &inverse, &counts}) call.give(list_as_tensor(*list, call.device), ++output);
}

// Each box is its least corner and then its greatest.
float overlap_of_boxes(const float* a, const float* b) {
  float shared = 1;
  for (int axis = 0; axis < 2; ++axis)
    shared *= std::max(std::min(a[axis + 2], b[axis + 2]) - std::max(a[axis], b[axis]), 0.0F);
  return shared > 0 ? shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared) : 0;
}

void run_non_max_suppression(NodeCall& call) {
  const Shape shape = call.shape(1);
  if (shape.rank() != 3 || call.shape(0) != Shape{shape[0], shape[2], 4})
    fail("boxes of shape ", call.shape(0), " do not fit scores of shape ", shape);
  const Tensor a = narrow(call.input(0), 2, 0, 2), b = narrow(call.input(0), 2, 2, 2);
  const bool centered = call.integer("center_point_box") != 0;
  const std::vector<float> boxes =
      concat(centered ? Tensors{a - b / 2, a + b / 2} : Tensors{minimum(a, b), maximum(a, b)}, 2).to_vector();
  const std::vector<float> all_scores = call.input(1).to_vector();
  const std::int64_t most = call.number(2).integer();
  const double overlap = call.number(3).real(), least = call.number(4, -HUGE_VAL).real();
  Integers chosen;
  for (std::int64_t row = 0; shape[2] > 0 && row < shape[0] * shape[1]; ++row) {
    const float *scores = all_scores.data() + row * shape[2], *own = boxes.data() + row / shape[1] * shape[2] * 4;
    Integers candidates, kept;
    for (std::int64_t box = 0; box < shape[2]; ++box) {
      if (scores[box] > least) candidates.push_back(box);
    }
    const std::int64_t* listed = candidates.data();
    const auto before = [&](std::int64_t i, std::int64_t j) { return scores[listed[i]] > scores[listed[j]]; };
    for (const std::int64_t place : order_by(length_of_list(candidates), before)) {
      const std::int64_t box = listed[place];
      const auto hides = [&](std::int64_t other) { return overlap_of_boxes(own + 4 * box, own + 4 * other) > overlap; };
      if (length_of_list(kept) >= most || std::any_of(kept.begin(), kept.end(), hides)) continue;
      kept.push_back(box);
      chosen.insert(chosen.end(), {row / shape[1], row % shape[1], box});
    }
  }
  call.give(index_tensor(chosen, {length_of_list(chosen) / 3, 3}, call.device));
}

// The kernels have no operations on bits.
void give_bits(NodeCall& call, FunctionRef<std::int64_t(std::int64_t, std::int64_t)> combine) {
  if (is_floating(call.dtype(0)) || call.dtype(1) != call.dtype(0)) fail("it takes integers of one dtype");
  const Shape shape = broadcast_shapes("broadcast", call.shape(0), call.shape(1));
  Integers values = expand(call.input(0), shape).to_vector<std::int64_t>();
  const Integers others = expand(call.input(1), shape).to_vector<std::int64_t>();
  std::transform(values.begin(), values.end(), others.begin(), values.begin(), combine);
  call.give(in_dtype(index_tensor(values, shape, call.device), call.dtype(0)));
}

template <class Combine>
void run_bitwise(NodeCall& call) {
  give_bits(call, Combine());
}

void run_bit_shift(NodeCall& call) {
  const bool left = call.string("direction", "") == "LEFT";
  give_bits(call, [&](std::int64_t x, std::int64_t by) -> std::int64_t {
    if (by < 0 || by > 63) return !left && x < 0 ? -1 : 0;
    return left ? static_cast<std::int64_t>(static_cast<std::uint64_t>(x) << by) : x >> by;
  });
}

void run_bit_cast(NodeCall& call) {
  const DType dtype = dtype_of(static_cast<Element>(call.integer("to"))).value();
  const Tensor x = call.input(0);
  if (dtype_size(dtype) != dtype_size(x.dtype())) fail(x.dtype(), " and ", dtype, " differ in size");
  std::uint8_t* writable = nullptr;
  const Bytes bytes = allocate_bytes(static_cast<std::uint64_t>(x.numel()) * dtype_size(dtype), writable);
  x.copy_to(writable);
  call.give(from_memory(bytes.data, x.shape(), dtype, call.device));
}

// By elimination, with the largest pivot of each column.
void run_det(NodeCall& call) {
  const Shape shape = call.shape(0);
  if (shape.rank() < 2 || shape[-1] != shape[-2]) fail("shape ", shape, " does not hold square matrices");
  const Shape lead = sub_shape(shape, 0, shape.rank() - 2);
  const std::int64_t size = shape[-1];
  std::vector<double> all = call.input(0).to_vector<double>();
  std::vector<float> results;
  for (std::int64_t matrix = 0; matrix < window_size("the number of matrices", lead.numel()); ++matrix) {
    const auto row = [&](std::int64_t number) { return all.data() + (matrix * size + number) * size; };
    double product = 1;
    for (std::int64_t at = 0; at < size && product != 0; ++at) {
      std::int64_t best = at;
      for (std::int64_t other = at; other < size; ++other)
        best = std::fabs(row(other)[at]) > std::fabs(row(best)[at]) ? other : best;
      if (best != at) std::swap_ranges(row(at), row(at + 1), row(best));
      product *= best == at ? row(at)[at] : -row(at)[at];
      for (std::int64_t other = at + 1; other < size && product != 0; ++other) {
        const double factor = row(other)[at] / row(at)[at];
        for (std::int64_t column = at; column < size; ++column) row(other)[column] -= factor * row(at)[column];
      }
    }
    results.push_back(static_cast<float>(product));
  }
  call.give(in_dtype(tensor(results, lead, call.device), call.dtype(0)));
}

constexpr StandardOp kSelectionStandardOps[] = {
    {"TopK", run_top_k, 2, 2, "axis largest sorted", 2},
    {"NonZero", run_non_zero},
    {"Unique", run_unique, 1, 1, "axis sorted", 4},
    {"NonMaxSuppression", run_non_max_suppression, 2, 5, "center_point_box=0|1"},
    {"BitwiseAnd", run_bitwise<std::bit_and<>>, 2, 2},
    {"BitwiseOr", run_bitwise<std::bit_or<>>, 2, 2},
    {"BitwiseXor", run_bitwise<std::bit_xor<>>, 2, 2},
    {"BitShift", run_bit_shift, 2, 2, "!direction=LEFT|RIGHT"},
    {"BitCast", run_bit_cast, 1, 1, "!to=1|2|3|6|7|10|16"},
    {"Det", run_det},
};

}  // namespace

Span<StandardOp> selection_standard_ops() { return {kSelectionStandardOps, std::size(kSelectionStandardOps)}; }

}  // namespace torshq::detail
