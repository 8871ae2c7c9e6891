// Counter-based random numbers: an element's value depends on its op's key and its index alone, so every mode, thread
// count and device draws the same ones.
#pragma once
#include <cstdint>

namespace torshq {

// Seeds this thread, and threads that have not drawn yet.
void manual_seed(std::uint64_t seed);

struct RandomState {
  std::uint64_t seed = 0;
  std::uint64_t draws = 0;  // random ops issued since seeding
};
RandomState random_state();
void set_random_state(const RandomState& state);

namespace detail {

// The key of the next random op on this thread.
std::uint64_t next_random_key();

// The first word of Threefry-2x32 with 13 rounds (Salmon et al., 2011). It needs only add, rotate and xor, which
// every vector unit has.
constexpr std::uint32_t random_bits(std::uint64_t key, std::uint64_t index) {
  constexpr unsigned kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const auto key_low = static_cast<std::uint32_t>(key);
  const auto key_high = static_cast<std::uint32_t>(key >> 32U);
  const std::uint32_t keys[] = {key_low, key_high, 0x1BD11BDAU ^ key_low ^ key_high};
  std::uint32_t a = static_cast<std::uint32_t>(index) + key_low;
  std::uint32_t b = static_cast<std::uint32_t>(index >> 32U) + key_high;
  for (unsigned round = 0; round < 13; ++round) {
    a += b;
    b = ((b << kRotations[round % 8]) | (b >> (32 - kRotations[round % 8]))) ^ a;
    if (round % 4 == 3) {
      const unsigned injection = round / 4 + 1;
      a += keys[injection % 3];
      b += keys[(injection + 1) % 3] + injection;
    }
  }
  return a;
}

// In [0, 1), a multiple of 2^-24.
constexpr float random_uniform(std::uint64_t key, std::uint64_t index) {
  return static_cast<float>(random_bits(key, index) >> 8U) * 0x1p-24F;
}

// SplitMix64's output for this seed and position.
constexpr std::uint64_t mix_bits(std::uint64_t seed, std::uint64_t position) {
  std::uint64_t bits = seed + (position + 1) * 0x9E3779B97F4A7C15ULL;
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31U);
}

}  // namespace detail
}  // namespace torshq
