// The table of number formats. A Scheme is one of its rows, a number of bits and perhaps a group size.
#pragma once
#include <cstdint>
#include <optional>

#include "base/dtype.hpp"
#include "base/span.hpp"
#include "formats/bit_packing.hpp"
#include "formats/scheme.hpp"

namespace torshq::detail {

struct NumberFormat {
  // The values that codes take.
  struct Levels {
    Scheme::Codes kind;
    std::int32_t (*least)(int bits);
    std::int32_t (*greatest)(int bits);
    bool uneven = false;  // from the least up, they number the bytes of uneven_levels()
  };
  enum class ScaleRule : std::uint8_t {
    range,           // the levels cover what a Range method chooses
    mean_magnitude,  // of all values: the best for their signs
    kept_magnitude,  // of the values whose code is not 0
    searched,        // with a sign, together with the codes (quant/passes/group_rounding.hpp)
  };
  struct Scales {
    Scheme::Granularity granularity;
    ScaleRule rule;
    DType type;
    bool zero_points;      // one byte beside each scale
    bool nested = false;   // a row has one scale of that type, and each group a multiple of kMultipleBits
    bool offsets = false;  // and a byte, which is added to its multiplied levels
  };
  struct Kernels {
    int pair_safe_bits;          // the width at which weights can be made pair-safe; 0 for none
    std::optional<DType> input;  // what a layer's input reaches its kernel as; empty if no kernel takes it
  };

  static Span<NumberFormat> all();
  static const NumberFormat& of(const Scheme& scheme) { return *scheme.format_; }
  Scheme scheme(int bits, int group_size = 0) const { return {*this, bits, group_size}; }

  bool has_groups() const { return scales.granularity == Scheme::Granularity::group; }
  // Of the integers that ONNX's DequantizeLinear is given.
  int exported_bits(int bits) const { return bits <= most_bits_as_int4 ? 4 : 8; }

  // Files hold these two, so they never change. Either may be empty, and rows with other widths may share a family.
  const char* family;  // takes arguments: "per_group" in "per_group(4, 32)"
  const char* word;    // stands alone: "ternary"
  const char* label;   // follows "w4" in a table
  int fewest_bits, most_bits;
  Levels levels;
  Scales scales;
  const CodePacking* packing;
  Kernels kernels;
  int most_bits_as_int4;
};

inline bool is_scaled_by_range(const Scheme& scheme) {
  return NumberFormat::of(scheme).scales.rule == NumberFormat::ScaleRule::range;
}
inline bool can_be_pair_safe(const Scheme& scheme) {
  return NumberFormat::of(scheme).kernels.pair_safe_bits == scheme.bits();
}
inline bool is_searched(const Scheme& scheme) {
  return NumberFormat::of(scheme).scales.rule == NumberFormat::ScaleRule::searched;
}
inline bool is_nested(const Scheme& scheme) { return NumberFormat::of(scheme).scales.nested; }
inline bool has_offsets(const Scheme& scheme) { return NumberFormat::of(scheme).scales.offsets; }
// What a file holds for this matrix.
std::int64_t scheme_bytes(const Scheme& scheme, std::int64_t rows, std::int64_t depth);

}  // namespace torshq::detail
