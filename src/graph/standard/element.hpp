// The element types that standard ops name in their attributes.
#pragma once
#include <cstdint>
#include <optional>
#include <string>

#include "base/dtype.hpp"

namespace torshq::detail {

// With the numbers that ONNX gives them. A file may hold others.
// clang-format off
enum class Element : std::int32_t {
  undefined = 0, f32 = 1, u8 = 2, i8 = 3, u16 = 4, i16 = 5, i32 = 6, i64 = 7, string = 8, boolean = 9, f16 = 10,
  f64 = 11, u32 = 12, u64 = 13, bf16 = 16, u4 = 21, i4 = 22
};
// clang-format on
std::string element_name(Element type);  // as ONNX spells it: "float16"
int element_bits(Element type);          // 0 for one that has no enumerator, and for strings

Element element_of_dtype(DType dtype);
// Empty for a type that no tensor has.
std::optional<DType> dtype_of(Element type);
// Also double, which is held as f32, and the 4-bit types.
std::optional<DType> holding_dtype(Element type);

}  // namespace torshq::detail
