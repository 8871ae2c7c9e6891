// f16 and bf16 as bit patterns. Narrowing rounds to even and keeps NaN; widening is exact.
#pragma once
#include <cstdint>
#include <cstring>

namespace torshq::detail {

template <class To, class From>
To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float bf16_to_float(std::uint16_t bits) { return bit_cast<float>(static_cast<std::uint32_t>(bits) << 16U); }

inline std::uint16_t float_to_bf16(float value) {
  const auto bits = bit_cast<std::uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return static_cast<std::uint16_t>((bits >> 16U) | 0x40U);
  return static_cast<std::uint16_t>((bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U);
}

inline float f16_to_float(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16U;
  const std::uint32_t rest = bits & 0x7FFFU;
  if (rest >= 0x7C00U) return bit_cast<float>(sign | 0x7F800000U | (rest << 13U));
  if (rest >= 0x0400U) return bit_cast<float>(sign | ((rest << 13U) + (112U << 23U)));
  return bit_cast<float>(sign | bit_cast<std::uint32_t>(static_cast<float>(rest) * 0x1p-24F));
}

inline std::uint16_t float_to_f16(float value) {
  const auto bits = bit_cast<std::uint32_t>(value);
  const std::uint32_t sign = (bits >> 16U) & 0x8000U;
  const std::uint32_t rest = bits & 0x7FFFFFFFU;
  std::uint32_t narrow = 0;
  if (rest > 0x7F800000U) {
    narrow = 0x7E00U;
  } else if (rest >= 0x477FF000U) {  // 65520 and above round to infinity
    narrow = 0x7C00U;
  } else if (rest >= 0x38800000U) {
    narrow = (rest - (112U << 23U) + 0xFFFU + ((rest >> 13U) & 1U)) >> 13U;
  } else {  // adding 0.5 leaves the rounded subnormal in the low bits
    narrow = bit_cast<std::uint32_t>(bit_cast<float>(rest) + 0.5F) - 0x3F000000U;
  }
  return static_cast<std::uint16_t>(sign | narrow);
}

}  // namespace torshq::detail
