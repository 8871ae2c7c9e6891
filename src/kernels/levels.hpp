// Uneven levels: the bytes that the codes of such formats stand for. Files depend on them, so they never change.
#pragma once
#include <cstdint>

namespace torshq::detail {

inline constexpr int kMultipleBits = 6;
inline constexpr int kLevelRun = 32;  // codes that a kernel decodes with one multiple

// The 2^bits levels, rising, for 2 to 6 bits. They are denser near 0, and reach further below it, since a signed scale
// puts a group's extreme there.
inline const std::int8_t* uneven_levels(int bits) {
  // clang-format off
  static constexpr std::int8_t kLevels[] = {
      -127, -40, 16, 82,
      -127, -72, -41, -16, 7, 31, 60, 101,
      -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113,  // those of GGUF's IQ4_NL
      -127, -114, -101, -90, -79, -70, -61, -53, -46, -39, -32, -27, -21, -16, -11, -6,
      -1, 3, 8, 13, 18, 23, 29, 35, 41, 48, 56, 64, 73, 83, 94, 106,
      -127, -120, -114, -108, -102, -96, -90, -85, -80, -75, -71, -66, -62, -58, -54, -50,
      -46, -43, -40, -36, -33, -30, -28, -25, -22, -20, -17, -14, -12, -10, -7, -5,
      -3, 0, 2, 4, 7, 9, 11, 14, 16, 19, 21, 24, 27, 30, 32, 36,
      39, 42, 45, 49, 53, 56, 61, 65, 69, 74, 78, 83, 89, 94, 100, 106};
  // clang-format on
  return kLevels + (1 << bits) - 4;
}

// A level times its group's multiple, from -32 to 31, over 32. Halves go up.
constexpr std::int8_t multiplied_level(int level, int multiple) {
  return static_cast<std::int8_t>((level * multiple + 16 + 4096) / 32 - 128);
}

// A group's offset is added within a byte. The rounding keeps clear of its ends, but any file has a meaning.
constexpr std::int8_t wrapped_byte(int value) { return static_cast<std::int8_t>((value + 384) % 256 - 128); }

// For each multiple and each byte that it gives, the number of a level that gives it. Any other byte has kNone.
class LevelNumbers {
 public:
  static constexpr std::uint8_t kNone = 0xFF;
  static constexpr int kWhole = 32;  // the multiple that leaves a level as it is

  explicit LevelNumbers(int bits) {
    for (int multiple = -kWhole; multiple <= kWhole; ++multiple) {
      for (std::uint8_t& number : numbers_[multiple + kWhole]) number = kNone;
      for (int number = 0; number < 1 << bits; ++number) {
        const std::int8_t value = multiplied_level(uneven_levels(bits)[number], multiple);
        numbers_[multiple + kWhole][value + 128] = static_cast<std::uint8_t>(number);
      }
    }
  }
  std::uint8_t of(std::int8_t value, int multiple, int offset) const {
    return numbers_[multiple + kWhole][wrapped_byte(value - offset) + 128];
  }

 private:
  std::uint8_t numbers_[2 * kWhole + 1][256];
};

}  // namespace torshq::detail
