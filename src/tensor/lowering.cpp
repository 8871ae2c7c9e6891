#include "tensor/lowering.hpp"

#include <algorithm>
#include <vector>

#include "plan/queue.hpp"
#include "tensor/hooks.hpp"

namespace torshq::detail {
namespace {

bool dtype_holds(DType dtype, const IntegerBounds& bounds) {
  switch (dtype) {
    case DType::i64: return true;
    case DType::i32: return bounds.lo >= INT32_MIN && bounds.hi <= INT32_MAX;
    case DType::u8: return bounds.lo >= 0 && bounds.hi <= UINT8_MAX;
    default: return false;
  }
}

Value copy_through(MapBuilder& map, const Value& value, DType dtype) {
  Value copy = map.store(cast(map.load(value), dtype));
  const std::optional<IntegerBounds>& bounds = value.buffer->bounds;
  if (bounds && dtype_holds(dtype, *bounds)) copy.buffer->bounds = bounds;
  map.submit();
  return copy;
}

}  // namespace

Value copied(const Value& value, DType dtype, const Shape& order) {
  MapBuilder map(value.device(), value.shape(), order);
  return copy_through(map, value, dtype);
}

Value copied(const Value& value) { return copied(value, value.dtype, {}); }

Value dense(const Value& value) {
  if (!value.layout.is_dense()) return copied(value);
  Value same = value.viewed(Layout::dense(value.shape()));  // whatever the strides of its axes of extent 1
  same.layout.offset = value.layout.offset;
  return same;
}

Value dense_f32(const Value& value) { return value.dtype == DType::f32 ? dense(value) : copied(value, DType::f32, {}); }

Value converted(const Value& value, DType dtype) {
  if (value.dtype == dtype) return value;
  MapBuilder map({&value});
  return copy_through(map, value, dtype);
}

Value reshaped(const Value& value, const Shape& shape) {
  const std::optional<Layout> layout = value.layout.reshaped(shape);
  return layout ? value.viewed(*layout) : copied(value).viewed(Layout::dense(shape));
}

void require_floating(const char* op, const char* what, const Value& value) {
  if (!is_floating(value.dtype)) fail(op, ": ", what, " must be f32, f16 or bf16, but is ", value.dtype);
}

void require_same_dtype(const char* op, const Value& a, const Value& b) {
  if (a.dtype != b.dtype) fail(op, ": the tensors have different dtypes, ", a.dtype, " and ", b.dtype);
}

void require_indices(const char* op, const char* what, const Value& indices, std::int64_t lo, std::int64_t hi) {
  if (!in_integer_lane(indices.dtype)) fail(op, ": ", what, " must be i32 or i64, but the dtype is ", indices.dtype);
  const Buffer& buffer = *indices.buffer;
  if (buffer.bounds && buffer.bounds->lo >= lo && buffer.bounds->hi <= hi) return;
  if (buffer.symbolic && op_hooks().index_checks != nullptr) op_hooks().index_checks->push_back({indices, lo, hi});
  if (buffer.symbolic || buffer.is(Buffer::State::placeholder)) return;
  Value distinct = indices;
  for (int axis = 0; axis < distinct.rank(); ++axis) {
    if (distinct.layout.strides[axis] == 0)
      distinct.layout.shape[axis] = std::min<std::int64_t>(indices.shape()[axis], 1);
  }
  std::vector<std::int64_t> values(static_cast<std::size_t>(distinct.numel()));
  const Override steers_nothing(graph_thread().host_reads, graph_thread().host_reads);
  read_value(op, distinct, DType::i64, values.data());
  for (std::size_t place = 0; place < values.size(); ++place) {
    if (values[place] < lo || values[place] > hi) {
      fail(op, ": ", what, " must be from ", lo, " to ", hi, ", but element ", place, " is ", values[place]);
    }
  }
}

}  // namespace torshq::detail
