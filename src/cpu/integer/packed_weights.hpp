// The one form in which the CPU keeps quantized weights, whatever the instruction set.
//
// Rows are taken 16 at a time (a panel) and depth 4 at a time (a quad). A unit is 64 bytes: four for each row of a
// panel. At 8 bits a unit holds one quad of signed codes. At 4, 2 or 1 it holds 8 / bits quads, the first in the low
// bits of each byte, as unsigned fields: code + 2^(bits - 1), or (code + 1) / 2 at one bit. Three bits are stored as
// four, and five to seven as eight. Each group of scales starts a new quad.
//
// Bytes that are levels times multiples are kept as the levels' numbers, in `level_bits` units for each run of 8 quads.
// First come the numbers' low 4 or 2 bits, as fields. Each further bit has a unit, with quad q in bit q of its bytes.
// All else is as at 8 bits.
//
// A panel is pair-safe when |code[2i] + code[2i + 1]| <= 128 in all its rows, with i counted from the start of the row
// [kh, kw, c / groups]. Taps are not padded, so with an odd channel count a pair spans two taps; an odd row's last code
// stands alone. Only groups of an odd size differ: there i is counted from the start of each group. Results are exact
// either way; a panel that is not pair-safe takes a slower route where the byte multiply-add saturates (AVX2).
#pragma once
#include <algorithm>
#include <cstdint>

#include "kernels/kernel.hpp"

namespace torshq::detail {

inline constexpr int kPanelRows = 16;
inline constexpr int kUnitBytes = 4 * kPanelRows;
// A span is the part of a group that is summed in 32 bits: 4 * 8192 * 255 * 255 < 2^31.
inline constexpr std::int64_t kSpanQuads = 8192;

// Of a level's number: the bits that are kept as a field.
constexpr int level_field_bits(int level_bits) { return level_bits < 4 ? 2 : 4; }

// The sections, in order, each a panel after another:
//   codes   [units][64]
//   scales  [groups][16] f32
//   sums    [groups * spans_per_group][16], of code - zero; i16 when short_sums, else i32
//   zeros   [16] i8, without groups only
//   traits  one byte
//   multiples  [depth / kLevelRun][16] i8, with levels only; with offsets, each 16 are followed by theirs
struct PackedLayout {
  enum Trait : std::uint8_t { kPairsOverflow = 1, kHasZeros = 2 };

  explicit PackedLayout(const CodeMatrix& matrix);

  std::int64_t depth_of(std::int64_t group) const { return std::min(group_depth, depth - group * group_depth); }
  std::int64_t quads_of(std::int64_t group) const { return divide_up(depth_of(group), 4); }
  // Whether a code's place in the stored row is its place in the matrix's.
  bool in_plain_order() const { return groups <= 1 || group_depth % 4 == 0; }
  int fields() const { return 8 / bits; }
  int field_offset() const { return 1 << (bits - 1); }
  std::int64_t multiples_step() const { return kPanelRows * (level_offsets ? 2 : 1); }  // from run to run
  std::int64_t span_bytes() const { return kPanelRows * (short_sums ? 2 : 4); }

  std::int64_t rows, depth, panels;
  int bits;  // as stored
  bool grouped, short_sums;
  int level_bits, level_group;
  bool level_offsets;
  std::int64_t groups, group_depth, group_quads, spans_per_group;
  std::int64_t quads, units;                              // of one panel
  std::int64_t codes_stride, scales_stride, sums_stride;  // bytes from one panel to the next
  std::int64_t stored_stride, multiples_stride;           // the first is codes_stride, but for levels
  std::int64_t scales_at, sums_at, zeros_at, traits_at, multiples_at, bytes;
};

// Packed weights from some panel on.
struct CodePanels {
  CodePanels(const PackedLayout& whole, const std::uint8_t* packed, std::int64_t first, int how_many);

  bool any_has(PackedLayout::Trait trait) const {
    return std::any_of(traits, traits + count, [trait](std::uint8_t found) { return (found & trait) != 0; });
  }
  float scale(std::int64_t row, std::int64_t group) const;
  int zero(std::int64_t row) const { return layout->grouped ? 0 : zeros[row]; }
  // Writes the row's `depth` codes, and up to three bytes more.
  void read_row(std::int64_t row, std::int8_t* target) const;

  const PackedLayout* layout;
  int count;
  const std::uint8_t *codes, *scales, *sums, *traits;
  const std::int8_t *zeros, *multiples;
};

}  // namespace torshq::detail
