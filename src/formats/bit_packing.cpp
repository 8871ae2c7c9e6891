#include "formats/bit_packing.hpp"

#include <algorithm>

namespace torshq::detail {

// Eight codes fill exactly `bits` bytes.
void pack_code_bits(const std::int8_t* codes, std::size_t count, int bits, std::uint8_t* bytes) {
  const auto width = static_cast<unsigned>(bits);
  const unsigned mask = (1U << width) - 1;
  for (std::size_t first = 0; first < count; first += 8) {
    const std::size_t taken = std::min<std::size_t>(8, count - first);
    std::uint64_t word = 0;
    for (std::size_t place = 0; place < taken; ++place) {
      const std::int8_t code = codes[first + place];
      const std::uint64_t field = width == 1 ? static_cast<unsigned>(code > 0) : static_cast<std::uint8_t>(code) & mask;
      word |= field << (place * width);
    }
    for (std::size_t bit = 0; bit < taken * width; bit += 8) *bytes++ = static_cast<std::uint8_t>(word >> bit);
  }
}

void unpack_code_bits(const std::uint8_t* bytes, std::size_t count, int bits, std::int8_t* codes) {
  const auto width = static_cast<unsigned>(bits);
  const unsigned mask = (1U << width) - 1;
  std::int8_t code_of[256] = {-1, 1};
  for (unsigned field = 0; width > 1 && field <= mask; ++field) {
    code_of[field] = static_cast<std::int8_t>(static_cast<int>(field) - (field > mask / 2 ? 1 << width : 0));
  }
  for (std::size_t first = 0; first < count; first += 8) {
    const std::size_t taken = std::min<std::size_t>(8, count - first);
    std::uint64_t word = 0;
    for (std::size_t bit = 0; bit < taken * width; bit += 8) word |= std::uint64_t{*bytes++} << bit;
    for (std::size_t place = 0; place < taken; ++place, word >>= width) codes[first + place] = code_of[word & mask];
  }
}

}  // namespace torshq::detail
