// Element types.
#pragma once
#include <cstddef>
#include <cstdint>

namespace torshq {

enum class DType { f32, f16, bf16, i8, u8, i32, i64, boolean };

constexpr std::size_t dtype_size(DType dtype) {
  switch (dtype) {
    case DType::i64: return 8;
    case DType::f32:
    case DType::i32: return 4;
    case DType::f16:
    case DType::bf16: return 2;
    default: return 1;
  }
}

constexpr const char* dtype_name(DType dtype) {
  constexpr const char* kNames[] = {"f32", "f16", "bf16", "i8", "u8", "i32", "i64", "boolean"};
  return kNames[static_cast<int>(dtype)];
}

constexpr bool is_floating(DType dtype) { return dtype == DType::f32 || dtype == DType::f16 || dtype == DType::bf16; }

}  // namespace torshq
