#include "cpu/integer/layer_input.hpp"

#include <cmath>
#include <cstring>

#include "base/error.hpp"

namespace torshq::detail {
namespace {

// Copies and vector loads may run this far past the bytes that they need.
constexpr std::int64_t kInputSlack = 16;

// It may write up to 7 bytes past the end that it returns.
std::uint8_t* repeat_bytes(const std::uint8_t* source, std::int64_t count, std::int64_t repeats, std::uint8_t* target) {
  for (const std::uint8_t* const end = source + count; source != end; ++source, target += repeats) {
    const std::uint64_t eight = *source * std::uint64_t{0x0101010101010101};
    std::memcpy(target, &eight, sizeof eight);
    if (repeats > 8) std::fill_n(target, repeats, *source);
  }
  return target;
}

}  // namespace

LayerInput::LayerInput(const IntegerLayer& kernel, const PackedLayout& layout, const KernelCall& call,
                       std::uint8_t neutral)
    : layout_(layout),
      x_(call.inputs[IntegerLayer::kX].as<const std::uint8_t>()),
      scale_(call.inputs[IntegerLayer::kXScale]),
      zero_(call.inputs[IntegerLayer::kXZero]),
      window_(kernel.convolution ? kernel.window : Window{}),
      neutral_(neutral),
      images_(call.inputs[IntegerLayer::kX].extent(0)),
      channels_(call.inputs[IntegerLayer::kX].extent(-1)) {
  if (kernel.convolution) {
    const Operand& y = call.outputs[call.outputs[Epilogue::kValues].present() ? Epilogue::kValues : Epilogue::kCodes];
    height_ = call.inputs[IntegerLayer::kX].extent(1);
    width_ = call.inputs[IntegerLayer::kX].extent(2);
    out_height_ = y.extent(1);
    out_width_ = y.extent(2);
  }
  const std::int64_t conv_groups = kernel.convolution ? kernel.matrix.conv_groups : 1;
  group_channels_ = channels_ / conv_groups;
  depthwise_ = conv_groups > 1 && group_channels_ == 1;
  segment_bytes_ = conv_groups == 1 && window_.dilation[1] == 1 ? window_.size[1] * channels_ : group_channels_;
  gathered_ = !depthwise_ && (segment_bytes_ % 4 != 0 || !layout.in_plain_order());

  const auto reach = [&](int axis, std::int64_t outputs) {
    return (outputs - 1) * window_.stride[axis] + std::int64_t{window_.size[axis] - 1} * window_.dilation[axis] + 1;
  };
  copied_ = depthwise_ || gathered_ || window_.padding[0] != 0 || window_.padding[1] != 0 ||
            reach(0, out_height_) > height_ || reach(1, out_width_) > width_;
  padded_height_ = copied_ ? reach(0, out_height_) : height_;
  padded_width_ = copied_ ? reach(1, out_width_) : width_;
  pixel_bytes_ = depthwise_ ? layout.rows : channels_;  // a channel is repeated for each of its outputs
}

std::int64_t LayerInput::rows_at_a_time(std::int64_t blocks) const {
  constexpr std::int64_t kFirstCache = 24 << 10, kSecondCache = 192 << 10;
  const std::int64_t own = 1 + pixel_bytes_ * window_.stride[0] * window_.stride[1];
  const std::int64_t bytes = own + (gathered_ ? 4 * layout_.quads + kInputSlack : 0);
  return std::clamp<std::int64_t>((gathered_ && blocks == 1 ? kFirstCache : kSecondCache) / bytes, 96, 1024);
}

LayerInput::Stretch LayerInput::locate(std::int64_t position) const {
  const std::int64_t tap = position / group_channels_;
  const std::int64_t pixel =
      tap / window_.size[1] * window_.dilation[0] * padded_width_ + tap % window_.size[1] * window_.dilation[1];
  return {pixel * pixel_bytes_ + position % group_channels_, segment_bytes_ - position % segment_bytes_};
}

LayerInput::Stretch LayerInput::locate_step(std::int64_t group, std::int64_t step) const {
  if (depthwise_) return {locate(group * layout_.group_depth + step).offset, 4};
  const std::int64_t position = 4 * (group * layout_.group_quads + step);
  if (gathered_ || segment_bytes_ == layout_.depth) return {position, 4 * layout_.quads - position};
  return locate(position);
}

Span<DepthRun> LayerInput::runs(std::int64_t limit, Scratch& scratch) const {
  const std::int64_t span_steps = depthwise_ ? 4 * kSpanQuads : kSpanQuads;
  const std::int64_t taps = std::int64_t{window_.size[0]} * window_.size[1];
  auto* const all = scratch.take<DepthRun>(layout_.groups * layout_.spans_per_group + taps + 4 * layout_.quads / limit);
  std::size_t count = 0;
  for (std::int64_t group = 0; group < layout_.groups; ++group) {
    const std::int64_t steps = depthwise_ ? layout_.depth_of(group) : layout_.quads_of(group);
    for (std::int64_t span = 0; span < layout_.spans_per_group; ++span) {
      const std::int64_t first = std::min(steps, span * span_steps);
      const std::int64_t last = std::min(steps, first + span_steps);
      if (first == last) all[count++] = {0, 0, true, true, true};
      for (std::int64_t step = first, flushed = first; step < last;) {
        const Stretch stretch = locate_step(group, step);
        const std::int64_t end = std::min({last, flushed + limit, step + stretch.bytes / 4});
        const bool flushes = end == last || end == flushed + limit;
        all[count++] = {stretch.offset, static_cast<std::int32_t>(end - step), flushes, flushed == first, end == last};
        step = end;
        if (flushes) flushed = end;
      }
    }
  }
  return {all, count};
}

// Padded images lie one under another, so that any range of rows covers one range of lines.
std::int64_t LayerInput::top_line(std::int64_t row) const {
  const std::int64_t line = row / out_width_;
  return line / out_height_ * padded_height_ + line % out_height_ * window_.stride[0];
}

int LayerInput::zero_of(std::int64_t image) const {
  const float zero = zero_.as<const float>()[zero_.numel() == 1 ? 0 : image];
  if (zero >= 0 && zero <= 255 && zero == static_cast<float>(static_cast<int>(zero))) return static_cast<int>(zero);
  // A range taken from NaN makes every product NaN, whatever the zero point.
  if (std::isnan(scale_of(image))) return 0;
  fail("integer_layer: the input's zero point is ", zero, ", not a whole number in [0, 255]");
}

const std::uint8_t* LayerInput::padded_lines(std::int64_t first, std::int64_t count, Scratch& scratch) const {
  const std::int64_t line_bytes = padded_width_ * pixel_bytes_;
  const std::int64_t left = std::min<std::int64_t>(window_.padding[1], padded_width_);
  const std::int64_t pixels = std::min(width_, padded_width_ - left);
  constexpr std::int64_t kSlack = 4 * kInputSlack;  // a depthwise tap is read for a whole block of channels
  auto* const lines = scratch.take<std::uint8_t>(count * line_bytes + kSlack);
  std::fill_n(lines + count * line_bytes, kSlack, neutral_);
  for (std::int64_t line = first; line < first + count;) {
    const std::int64_t image = line / padded_height_;
    const std::int64_t end = std::min(first + count, (image + 1) * padded_height_);
    const auto zero = static_cast<std::uint8_t>(zero_of(image));
    for (; line < end; ++line) {
      std::uint8_t* target = lines + (line - first) * line_bytes;
      std::uint8_t* const line_end = target + line_bytes;
      const std::int64_t y = line - image * padded_height_ - window_.padding[0];
      if (y >= 0 && y < height_) {
        const std::uint8_t* source = x_ + (image * height_ + y) * width_ * channels_;
        target = std::fill_n(target, left * pixel_bytes_, zero);
        if (pixel_bytes_ == channels_) {
          target = std::copy_n(source, pixels * channels_, target);
        } else {
          target = repeat_bytes(source, pixels * channels_, pixel_bytes_ / channels_, target);
        }
      }
      std::fill(target, line_end, zero);
    }
  }
  return lines;
}

InputRows LayerInput::read(std::int64_t first, std::int64_t count, Scratch& scratch) const {
  const std::int64_t top = top_line(first);
  const std::int64_t line_bytes = padded_width_ * pixel_bytes_;
  const std::int64_t lines =
      top_line(first + count - 1) - top + std::int64_t{window_.size[0] - 1} * window_.dilation[0] + 1;
  const std::uint8_t* base = copied_ ? padded_lines(top, lines, scratch) : x_ + top * line_bytes;

  const std::int64_t step = scale_.numel() == 1 && zero_.numel() == 1 ? 0 : 1;
  auto* const origins = scratch.take<const std::uint8_t*>(count);
  auto* const scales = scratch.take<float>(count);
  auto* const lifts = scratch.take<std::int32_t>(count);
  const std::int64_t advance = window_.stride[1] * pixel_bytes_;
  std::int64_t x = first % out_width_;
  std::int64_t y = first / out_width_ % out_height_;
  for (std::int64_t row = 0, image = first / out_width_ / out_height_; row < count; ++image, y = 0) {
    const std::int64_t begin = row;
    for (; y < out_height_ && row < count; ++y, x = 0) {
      const std::uint8_t* line = base + (image * padded_height_ + y * window_.stride[0] - top) * line_bytes;
      for (const std::int64_t end = std::min(count, row + out_width_ - x); row < end; ++row, ++x)
        origins[row] = line + x * advance;
    }
    if (step == 0 && begin > 0) continue;
    const std::int64_t filled = step == 0 ? 1 : row - begin;
    std::fill_n(scales + begin, filled, scale_of(image));
    std::fill_n(lifts + begin, filled, neutral_ - zero_of(image));
  }
  return {origins, scales, lifts, step, count};
}

// Each copy may spill past its end, over bytes that a later one writes or that lie between rows.
void LayerInput::gather(const InputRows& rows, std::int64_t shift, std::uint8_t* target, std::int64_t stride) const {
  const std::uint32_t padding = neutral_ * 0x01010101U;
  const std::uint8_t* const* const origins = rows.origins;
  const std::int64_t count = rows.count;
  for (std::int64_t group = 0; group < layout_.groups; ++group, target += 4 * layout_.group_quads) {
    const std::int64_t depth = layout_.depth_of(group);
    for (std::int64_t done = 0; done < depth;) {
      const Stretch stretch = locate(group * layout_.group_depth + done);
      const std::int64_t bytes = std::min(stretch.bytes, depth - done);
      const std::int64_t offset = shift + stretch.offset;
      std::uint8_t* const first = target + done;
      if (bytes <= kInputSlack) {
        for (std::int64_t row = 0; row < count; ++row)
          std::memcpy(first + row * stride, origins[row] + offset, kInputSlack);
      } else if (bytes <= 2 * kInputSlack) {
        for (std::int64_t row = 0; row < count; ++row)
          std::memcpy(first + row * stride, origins[row] + offset, 2 * kInputSlack);
      } else {
        for (std::int64_t row = 0; row < count; ++row) std::copy_n(origins[row] + offset, bytes, first + row * stride);
      }
      done += bytes;
    }
    for (std::int64_t row = 0; depth % 4 != 0 && row < count; ++row)
      std::memcpy(target + row * stride + depth, &padding, 4);
  }
}

InputRows LayerInput::select(const InputRows& rows, std::int64_t conv_group, Scratch& scratch) const {
  if (!gathered_ && conv_group == 0) return rows;
  const std::int64_t shift = conv_group * group_channels_;
  auto* const origins = scratch.take<const std::uint8_t*>(rows.count);
  if (gathered_) {
    const std::int64_t stride = (divide_up(layout_.quads, 4) + 1) * kInputSlack;
    auto* const target = scratch.take<std::uint8_t>(rows.count * stride);
    gather(rows, shift, target, stride);
    for (std::int64_t row = 0; row < rows.count; ++row) origins[row] = target + row * stride;
  } else {
    for (std::int64_t row = 0; row < rows.count; ++row) origins[row] = rows.origins[row] + shift;
  }
  return {origins, rows.scales, rows.lifts, rows.step, rows.count};
}

void sum_row_spans(const std::uint8_t* origin, Span<DepthRun> runs, std::uint8_t neutral, std::int32_t* sums) {
  constexpr int kBlock = 32;  // a fixed length, which compilers vectorize unasked
  std::int32_t sum = 0;
  for (const DepthRun& run : runs) {
    const std::uint8_t* next = origin + run.offset;
    std::int32_t left = 4 * run.steps;
    sum -= left * neutral;
    while (left >= kBlock) {
      std::uint16_t lanes[kBlock / 2] = {};
      for (int round = 0; round < 128 && left >= kBlock; ++round, left -= kBlock, next += kBlock) {
        std::uint16_t pairs[kBlock / 2];
        std::memcpy(pairs, next, kBlock);
        for (int lane = 0; lane < kBlock / 2; ++lane) {
          lanes[lane] = static_cast<std::uint16_t>(lanes[lane] + (pairs[lane] >> 8) + (pairs[lane] & 0xFF));
        }
      }
      for (const std::uint16_t lane : lanes) sum += lane;
    }
    for (; left > 0; --left) sum += *next++;
    if (run.closes) *sums++ = std::exchange(sum, 0);
  }
}

}  // namespace torshq::detail
