// What winograd_layer.cpp asks of an instruction set.
#pragma once
#include <cstdint>

#include "cpu/integer/packed_weights.hpp"

namespace torshq::detail {

inline constexpr int kWinogradPositions = 36;  // a tile of 4x4 results reads 6x6 pixels
inline constexpr int kWinogradStrip = 12;      // tiles at a time
inline constexpr int kWinogradPairs = 64;      // of channels, at most, at a time
// The odd cache lines keep the positions, and the lines, out of each other's cache sets.
inline constexpr int kWinogradInputStride = kWinogradStrip * kWinogradPairs + 16;
inline constexpr int kWinogradLineStride = 4 * kWinogradStrip * 64 + 16;  // of a strip's sums: [line][pixel][64]

// Some output channels and some input channels of a layer, and the memory for their transforms.
struct WinogradBlock {
  std::int64_t position_stride() const { return channels / 2 * panels.count * kPanelRows + 16; }

  CodePanels panels;
  std::int64_t first_channel, channels;  // multiples of 16
  std::int32_t* weights;                 // [position][pair][column]
  std::int32_t* inputs;                  // [position][tile][pair]
  std::int32_t* products;                // the route's own, with a position to spare for each tile
};

using WinogradPixels = const std::uint8_t* [6][6];

struct WinogradRoute {
  void (*multiply)(const WinogradBlock& block, int tiles, int first_vector) = nullptr;  // null where there is none
  void (*transform_weights)(const WinogradBlock& block) = nullptr;
  void (*transform_tile)(const WinogradBlock& block, const WinogradPixels& pixels, int tile) = nullptr;
  // Adds to a tile's 4x4 sums. The first channels instead start them, from `lift` times the sums of the codes.
  void (*collect_tile)(const WinogradBlock& block, int tile, std::int32_t lift, std::int32_t* sums) = nullptr;
  int block_columns = 0;
  bool has_dot_product = false;  // then bytes multiply twice as fast as 16-bit numbers, and else a third faster
};

}  // namespace torshq::detail
