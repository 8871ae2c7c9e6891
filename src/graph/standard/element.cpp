#include "graph/standard/element.hpp"

#include <iterator>

#include "base/error.hpp"

namespace torshq::detail {

std::string element_name(Element type) {
  constexpr const char* kNames[] = {
      "undefined", "float",      "uint8",      "int8",         "uint16",         "int16",      "int32",
      "int64",     "string",     "bool",       "float16",      "double",         "uint32",     "uint64",
      "complex64", "complex128", "bfloat16",   "float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz",
      "uint4",     "int4",       "float4e2m1", "float8e8m0",   "uint2",          "int2"};
  const auto number = static_cast<std::size_t>(type);
  return number < std::size(kNames) ? kNames[number] : text("type ", number);
}

int element_bits(Element type) {
  constexpr int kBits[] = {0, 32, 8, 8, 16, 16, 32, 64, 0, 8, 16, 64, 32, 64, 0, 0, 16, 0, 0, 0, 0, 4, 4};
  const auto number = static_cast<std::size_t>(type);
  return number < std::size(kBits) ? kBits[number] : 0;
}

Element element_of_dtype(DType dtype) {
  constexpr Element kElements[] = {Element::f32, Element::f16, Element::bf16, Element::i8,
                                   Element::u8,  Element::i32, Element::i64,  Element::boolean};
  return kElements[static_cast<std::size_t>(dtype)];
}

std::optional<DType> dtype_of(Element type) {
  for (int dtype = 0; dtype <= static_cast<int>(DType::boolean); ++dtype) {
    if (element_of_dtype(static_cast<DType>(dtype)) == type) return static_cast<DType>(dtype);
  }
  return std::nullopt;
}

std::optional<DType> holding_dtype(Element type) {
  if (type == Element::f64) return DType::f32;
  if (element_bits(type) == 4) return type == Element::i4 ? DType::i8 : DType::u8;
  return dtype_of(type);
}

}  // namespace torshq::detail
