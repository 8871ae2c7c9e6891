// Seeded damage, for the property tests of parsers.
#pragma once
#include <cstdint>
#include <string>

#include "base/random.hpp"

namespace torshq::testing {

// One to three edits: a flipped bit, an extreme byte or a run of them, a digit, a piece cut out or copied elsewhere.
inline std::string mutated(std::string bytes, std::uint64_t seed) {
  std::uint64_t draws = 0;
  const auto below = [&](std::size_t limit) {
    return static_cast<std::size_t>(detail::mix_bits(seed, draws++) % limit);
  };
  for (std::size_t edits = 1 + below(3); edits > 0 && !bytes.empty(); --edits) {
    const std::size_t at = below(bytes.size());
    const std::size_t length = 1 + below(8);
    switch (below(5)) {
      case 0: bytes[at] = static_cast<char>(bytes[at] ^ (1 << below(8))); break;
      case 1: bytes.replace(at, length, length, "\x00\x7F\x80\xFF"[below(4)]); break;
      case 2: bytes[at] = static_cast<char>('0' + below(10)); break;
      case 3: bytes.erase(at, length); break;
      default: bytes.insert(at, bytes.substr(below(bytes.size()), length));
    }
  }
  return bytes;
}

}  // namespace torshq::testing
