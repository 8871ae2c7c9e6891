// An integer layer's activations as the rows of a matrix: one for each output pixel, or each sample of a linear layer.
#pragma once
#include <cstdint>

#include "cpu/integer/packed_weights.hpp"
#include "kernels/backend.hpp"

namespace torshq::detail {

// Steps along the depth that lie together in a row. A step is a quad, or one tap of a depthwise convolution.
struct DepthRun {
  std::int64_t offset;  // bytes from the row's origin
  std::int32_t steps;
  bool flushes;  // the sums leave their registers after this run, and then:
  bool opens;    // they are the first of a span
  bool closes;   // they are the last of a span
};

struct InputRows {
  InputRows from(std::int64_t row, std::int64_t how_many) const {
    return {origins + row, scales + row * step, lifts + row * step, step, how_many};
  }

  const std::uint8_t* const* origins;
  const float* scales;
  const std::int32_t* lifts;  // neutral - zero point: what each weight code adds to the sum by itself
  std::int64_t step;          // of scales and lifts: 0 when all rows share one
  std::int64_t count;
};

// Rows are read where they lie if they can be; else from a padded copy of the lines that they cover; and only where
// quads would straddle taps or groups are they gathered from that copy, each into one piece.
class LayerInput {
 public:
  // `neutral` is the byte that the multiply-add takes for zero.
  LayerInput(const IntegerLayer& kernel, const PackedLayout& layout, const KernelCall& call, std::uint8_t neutral);

  std::int64_t rows() const { return images_ * out_height_ * out_width_; }
  bool depthwise() const { return depthwise_; }
  float scale_of(std::int64_t image) const { return scale_.as<const float>()[scale_.numel() == 1 ? 0 : image]; }
  int zero_of(std::int64_t image) const;
  // How many rows to take at a time, so that they stay in cache while this many blocks of weights pass over them.
  std::int64_t rows_at_a_time(std::int64_t blocks) const;

  // The walk along any row. Sums are flushed at each span's end, and after `limit` steps.
  Span<DepthRun> runs(std::int64_t limit, Scratch& scratch) const;

  InputRows read(std::int64_t first, std::int64_t count, Scratch& scratch) const;
  // What `runs` describes: the part of those rows that one of a convolution's groups reads.
  InputRows select(const InputRows& rows, std::int64_t conv_group, Scratch& scratch) const;

 private:
  struct Stretch {
    std::int64_t offset, bytes;
  };
  // Where the code at `position` along the depth finds its activation, and how many more follow it.
  Stretch locate(std::int64_t position) const;
  Stretch locate_step(std::int64_t group, std::int64_t step) const;
  std::int64_t top_line(std::int64_t row) const;
  const std::uint8_t* padded_lines(std::int64_t first, std::int64_t count, Scratch& scratch) const;
  void gather(const InputRows& rows, std::int64_t shift, std::uint8_t* target, std::int64_t stride) const;

  const PackedLayout& layout_;
  const std::uint8_t* x_;
  const Operand &scale_, &zero_;
  Window window_;
  std::uint8_t neutral_;
  std::int64_t images_, height_ = 1, width_ = 1, channels_, out_height_ = 1, out_width_ = 1;
  std::int64_t group_channels_, segment_bytes_;
  std::int64_t padded_height_, padded_width_, pixel_bytes_;
  bool depthwise_, gathered_, copied_;
};

// The sum of (byte - neutral) over each span of a row.
void sum_row_spans(const std::uint8_t* origin, Span<DepthRun> runs, std::uint8_t neutral, std::int32_t* sums);

}  // namespace torshq::detail
