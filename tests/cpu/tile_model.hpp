// AMX in software, after Intel's definition of each instruction. What the processor would fault on is thrown.
#pragma once
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>

#include "base/error.hpp"
#include "cpu/isa/amx.hpp"
#include "kernels/backend.hpp"

namespace harness {

// One thread's registers.
class TileRegisters {
 public:
  static constexpr int kTiles = 8, kMostRows = 16, kMostBytes = 64;

  // It reads the 64 bytes by their places, so that TileShapes' layout is checked too.
  void configure(const void* memory) {
    std::array<std::uint8_t, 64> bytes{};
    std::memcpy(bytes.data(), memory, bytes.size());
    release();
    if (bytes[0] == 0) return;
    require(bytes[0] == 1, "#GP: no such palette");
    for (std::size_t at = 2; at < bytes.size(); ++at) {
      require(bytes[at] == 0 || (at >= 16 && at < 32) || (at >= 48 && at < 56), "#GP: a reserved byte is set");
    }
    for (std::size_t index = 0; index < kTiles; ++index) {
      Tile& tile = tiles_[index];
      tile.bytes = bytes[16 + 2 * index] + 256 * bytes[17 + 2 * index];
      tile.rows = bytes[48 + index];
      require(tile.bytes <= kMostBytes && tile.rows <= kMostRows, "#GP: a tile is too large");
      require((tile.bytes == 0) == (tile.rows == 0), "#GP: a tile has one extent alone");
    }
    start_row_ = bytes[1];
    configured_ = true;
  }

  void release() { *this = {}; }
  bool configured() const { return configured_; }

  void zero(int index) {
    std::memset(valid(index).data, 0, sizeof(Tile::data));
    start_row_ = 0;
  }

  void load(int index, const void* from, std::int64_t stride) {
    Tile& tile = movable(index);
    for (; start_row_ < tile.rows; ++start_row_) {
      std::memcpy(tile.data[start_row_], static_cast<const char*>(from) + start_row_ * stride, tile.row_size());
    }
    start_row_ = 0;
  }

  void store(int index, void* to, std::int64_t stride) {
    const Tile& tile = movable(index);
    for (; start_row_ < tile.rows; ++start_row_) {
      std::memcpy(static_cast<char*>(to) + start_row_ * stride, tile.data[start_row_], tile.row_size());
    }
    start_row_ = 0;
  }

  // TDPBUSD. Sums wrap.
  void multiply_add(int sums, int unsigned_bytes, int signed_bytes) {
    require(sums != unsigned_bytes && sums != signed_bytes && unsigned_bytes != signed_bytes,
            "#UD: a tile is named twice");
    Tile& c = of_quads(sums);
    const Tile &a = of_quads(unsigned_bytes), &b = of_quads(signed_bytes);
    require(c.rows == a.rows && c.bytes == b.bytes && a.bytes == 4 * b.rows, "#UD: the tiles' shapes do not fit");
    for (int m = 0; m < c.rows; ++m) {
      for (int n = 0; n < c.bytes; n += 4) {
        std::uint32_t sum = 0;
        std::memcpy(&sum, &c.data[m][n], sizeof sum);
        for (int k = 0; k < a.bytes; ++k)
          sum += static_cast<std::uint32_t>(a.data[m][k] * static_cast<std::int8_t>(b.data[k / 4][n + k % 4]));
        std::memcpy(&c.data[m][n], &sum, sizeof sum);
      }
    }
    start_row_ = 0;
    ++products;
  }

  static inline std::atomic<std::int64_t> products{0};  // on all threads

 private:
  struct Tile {
    std::size_t row_size() const { return static_cast<std::size_t>(bytes); }

    int rows = 0, bytes = 0;
    std::uint8_t data[kMostRows][kMostBytes] = {};
  };

  static void require(bool holds, const char* fault) {
    if (!holds) torshq::detail::fail(fault);
  }
  Tile& valid(int index) {
    require(configured_, "#UD: the tiles are not configured");
    require(index < kTiles && tiles_[index].rows != 0, "#UD: no such tile");
    return tiles_[index];
  }
  Tile& of_quads(int index) {
    require(valid(index).bytes % 4 == 0, "#UD: a row is not of whole quads");
    return tiles_[index];
  }
  Tile& movable(int index) {
    require(start_row_ < of_quads(index).rows, "#UD: the first row is past the last");
    return tiles_[index];
  }

  Tile tiles_[kTiles];
  int start_row_ = 0;
  bool configured_ = false;
};

// Runs an integer layer as "amx" does, but on those registers and with the active set's vectors, which must be ones
// that take activations as unsigned.
torshq::detail::Backend& tile_model_backend();

}  // namespace harness
