// What lowerings share: arranging operands as kernels want them, and checking them.
#pragma once
#include <cstdint>

#include "tensor/map_builder.hpp"
#include "tensor/op.hpp"

namespace torshq::detail {

// A new buffer, with the axes in `order` in memory. The shape stays.
Value copied(const Value& value, DType dtype, const Shape& order);
Value copied(const Value& value);  // row-major

// Each of these gives the value itself where it already is as asked.
Value dense(const Value& value);
Value dense_f32(const Value& value);
Value converted(const Value& value, DType dtype);  // keeps the memory order
Value reshaped(const Value& value, const Shape& shape);

// Images are [n, c, h, w] to users and dense [n, h, w, c] to kernels. Results stay channels-last in memory.
inline Value channels_last(const Value& images) { return dense(images.permuted({0, 2, 3, 1})); }
inline Value channels_first(const Value& images) { return images.permuted({0, 3, 1, 2}); }

constexpr DType promoted(DType a, DType b) {
  if (a == b || b == DType::boolean) return a;
  if (a == DType::boolean) return b;
  if (is_floating(a) || is_floating(b)) return !is_floating(b) ? a : !is_floating(a) ? b : DType::f32;
  return a == DType::i64 || b == DType::i64 ? DType::i64 : DType::i32;
}

void require_floating(const char* op, const char* what, const Value& value);
void require_same_dtype(const char* op, const Value& a, const Value& b);
// Throws unless `indices` are i32 or i64 in [lo, hi]. They are read only if their bounds do not settle it, and not at
// all under a Runner, where the kernel checks them. An op that only moves integers about passes `bounds` on.
void require_indices(const char* op, const char* what, const Value& indices, std::int64_t lo, std::int64_t hi);

}  // namespace torshq::detail
