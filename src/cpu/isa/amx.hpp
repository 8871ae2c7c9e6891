// Intel's matrix instructions, one function for each. There are eight tile registers, of up to 16 rows of 64 bytes.
#pragma once
#include <cstdint>

#include "cpu/isa/isa.hpp"

namespace torshq::detail {

// The shape of each tile, as LDTILECFG reads it.
struct alignas(64) TileShapes {
  std::uint8_t palette = 1, start_row = 0;
  std::uint8_t reserved[14] = {};
  std::uint16_t row_bytes[16] = {};
  std::uint8_t rows[16] = {};
};

#if TORSHQ_AMX
// Linux ends a process that touches a tile without having asked. The permission covers all of its threads.
void request_tile_permission(const char* asker);

// In assembly, since the intrinsics would need a target of their own, and GCC's do not say that they touch memory.
struct AmxTiles {
  static TORSHQ_INLINE void configure(const TileShapes& shapes) {
    __asm__ volatile("ldtilecfg {(%0)|[%0]}" : : "r"(&shapes) : "memory");
  }
  static TORSHQ_INLINE void release() { __asm__ volatile("tilerelease"); }

  template <int kTile>
  static TORSHQ_INLINE void zero() {
    __asm__ volatile("tilezero {%%tmm%c0|tmm%c0}" : : "i"(kTile));
  }
  template <int kTile>
  static TORSHQ_INLINE void load(const void* from, std::int64_t stride) {
    __asm__ volatile("tileloadd {(%1,%2), %%tmm%c0|tmm%c0, [%1+%2]}" : : "i"(kTile), "r"(from), "r"(stride) : "memory");
  }
  template <int kTile>
  static TORSHQ_INLINE void store(void* to, std::int64_t stride) {
    __asm__ volatile("tilestored {%%tmm%c0, (%1,%2)|[%1+%2], tmm%c0}" : : "i"(kTile), "r"(to), "r"(stride) : "memory");
  }
  // sums[m][n] += the four products of the quads unsigned[m][k] and signed[k][n], for each k.
  template <int kSums, int kUnsigned, int kSigned>
  static TORSHQ_INLINE void multiply_add() {
    __asm__ volatile("tdpbusd {%%tmm%c2, %%tmm%c1, %%tmm%c0|tmm%c0, tmm%c1, tmm%c2}"
                     :
                     : "i"(kSums), "i"(kUnsigned), "i"(kSigned));
  }
};
#endif

}  // namespace torshq::detail
