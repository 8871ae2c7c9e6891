// Inputs for the network of cnn.hpp, and the printing of its outputs.
#pragma once
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <vector>

#include "torshq.hpp"

// From integer arithmetic, so that every platform has the same ones.
inline torshq::Tensor images(std::int64_t count) {
  std::vector<float> pixels(static_cast<std::size_t>(count) * 3 * 20 * 16);
  std::uint32_t state = 1;
  for (float& pixel : pixels) {
    state = state * 1664525U + 1013904223U;
    pixel = static_cast<float>(static_cast<int>(state >> 20U) - 1500) / 1024;
  }
  return torshq::tensor(pixels, {count, 3, 20, 16});
}

inline constexpr std::int64_t kImages = 12;

inline void print_bits(const std::vector<float>& values) {
  for (const float value : values) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    std::printf("%08x\n", static_cast<unsigned>(bits));
  }
}
