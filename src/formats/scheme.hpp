// How real values become integer codes, and how the range that the codes cover is chosen.
#pragma once
#include <cstdint>
#include <string>

namespace torshq {
namespace detail {
struct NumberFormat;
}

// Bits run from 1 to 8. Affine codes are 0 to 2^bits - 1 with a zero point. Symmetric ones have zero point 0, and at
// one bit are the sign.
class Scheme {
 public:
  enum class Codes : std::uint8_t { none, affine, symmetric, ternary, binary };
  enum class Granularity : std::uint8_t { tensor, channel, group };

  static Scheme float32();
  static Scheme per_tensor_affine(int bits = 8);
  static Scheme per_tensor_symmetric(int bits = 8);
  static Scheme per_channel_affine(int bits = 8);
  static Scheme per_channel_symmetric(int bits = 8);
  // Symmetric, with a scale for each run of `group_size` along the contracted axis. The last run may be shorter.
  static Scheme per_group(int bits, int group_size);
  // In the next four, a group's scale is searched for and has a sign, so that every code is of use. They ignore Range.
  // An f16 scale for each group, at 2 to 8 bits. With groups of 32 they are GGUF's Q4_0, Q5_0 and Q8_0.
  static Scheme signed_groups(int bits, int group_size = 32);
  // The same with levels that are denser near 0, at 2 to 6 bits. At 4, with groups of 32, it is GGUF's IQ4_NL.
  static Scheme uneven_groups(int bits, int group_size = 32);
  // Those levels times 6 bits for each group, rounded to a byte, under one scale for a channel.
  static Scheme nested_groups(int bits, int group_size = 32);
  // The same plus a byte for each group, which suits weights that do not lie about 0.
  static Scheme offset_groups(int bits, int group_size = 32);
  // Codes -1, 0 and 1, or the sign with 0 positive. Each channel has the scale that minimizes the squared error.
  static Scheme ternary();
  static Scheme binary();
  // The inverse of name().
  static Scheme parse(const std::string& name);

  int bits() const { return bits_; }  // of a stored code: 2 for ternary, 32 for float32
  // "float32", "per_channel_symmetric(8)", "per_group(4, 32)", "ternary": the call that makes it.
  std::string name() const;
  Codes codes() const;
  Granularity granularity() const;
  int group_size() const { return group_size_; }  // 0 without groups
  bool is_float() const { return codes() == Codes::none; }
  std::int32_t qmin() const;
  std::int32_t qmax() const;

  bool operator==(const Scheme& other) const {
    return format_ == other.format_ && bits_ == other.bits_ && group_size_ == other.group_size_;
  }
  bool operator!=(const Scheme& other) const { return !(*this == other); }

 private:
  friend struct detail::NumberFormat;
  Scheme(const detail::NumberFormat& format, int bits, int group_size);

  const detail::NumberFormat* format_;
  int bits_, group_size_;
};

// Ternary and binary scales have their own rule, and ignore this.
enum class Range {
  min_max,         // all finite values seen
  moving_average,  // of each batch's least and greatest value
  percentile,      // leaves out the tails
  mse,             // the least squared error
  entropy,         // the least Kullback-Leibler divergence between the values' distribution and the codes'
};
const char* range_name(Range range);
Range parse_range(const std::string& name);

}  // namespace torshq
