// The packing of codes in files: one stream of fields, the first in the low bits of the first byte.
#pragma once
#include <cstddef>
#include <cstdint>

namespace torshq::detail {

struct CodePacking {
  std::int64_t (*bytes)(std::int64_t count, int bits);
  void (*pack)(const std::int8_t* codes, std::size_t count, int bits, std::uint8_t* bytes);
  void (*unpack)(const std::uint8_t* bytes, std::size_t count, int bits, std::int8_t* codes);
};

constexpr std::int64_t packed_code_bytes(std::int64_t count, int bits) { return (count * bits + 7) / 8; }

// Fields are two's complement, except at one bit, where 1 is +1 and 0 is -1. Spare bits of the last byte are 0.
void pack_code_bits(const std::int8_t* codes, std::size_t count, int bits, std::uint8_t* bytes);
void unpack_code_bits(const std::uint8_t* bytes, std::size_t count, int bits, std::int8_t* codes);

}  // namespace torshq::detail
