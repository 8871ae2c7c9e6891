#include "cpu/float/correlation.hpp"

#include <cstring>

namespace torshq::detail::f32 {
namespace {

// Items of `item` positions each, in groups of about `size` positions.
Split group_items(Index items, Index item, Index size) {
  return Split::by_size(items, std::max<Index>(1, (size + item / 2) / item));
}

void clear_floats(float* data, Index count) {
  if (count > 0) std::memset(data, 0, static_cast<std::size_t>(count) * sizeof(float));
}

Index lowest_tap_distance(const Axis& axis) { return axis.first - axis.lowest(); }

}  // namespace

Boxes::Boxes(const Correlation& correlation, Index size)
    : images_(group_items(correlation.images, correlation.y.positions * correlation.x.positions, size)),
      rows_(group_items(correlation.y.positions, correlation.x.positions, size)),
      columns_(Split::by_size(correlation.x.positions, 2 * size)) {}

Box Boxes::operator[](Index index) const {
  const Index line = index / columns_.parts();
  return {images_[line / rows_.parts()], rows_[line % rows_.parts()], columns_[index % columns_.parts()]};
}

Band copy_band(const Routines& isa, const Correlation& correlation, const Box& box, Range channels, Scratch& scratch) {
  const Axis &y = correlation.y, &x = correlation.x;
  const Index height = y.reach(box.rows.count), width = x.reach(box.columns.count);
  // Pixels a large power of two apart would compete for a few cache sets.
  const Index pixel = channels.count + (channels.count % 128 == 0 ? kLineFloats : 0);
  const Index row_floats = width * pixel, image_floats = height * row_floats;
  float* const band = scratch.take<float>(box.images.count * image_floats + kLineFloats);

  const Index top = box.rows.first * y.stride + y.lowest(), left = box.columns.first * x.stride + x.lowest();
  const Index first_row = std::clamp<Index>(-top, 0, height), end_row = std::clamp<Index>(y.extent - top, 0, height);
  const Index before = std::clamp<Index>(-left, 0, width);
  const Index inside = std::clamp<Index>(x.extent - left, 0, width) - before;
  const Index source_pixel = correlation.source_channels();
  float* cleared = band;  // padding runs on from one row to the next, and is cleared in one piece
  for (Index image = 0; image < box.images.count && inside > 0; ++image) {
    for (Index row = first_row; row < end_row; ++row) {
      const Index first_pixel = ((box.images.first + image) * y.extent + top + row) * x.extent + left + before;
      float* const to = band + image * image_floats + row * row_floats + before * pixel;
      clear_floats(cleared, to - cleared);
      isa.copy(correlation.source + first_pixel * source_pixel + channels.first, source_pixel, {to, pixel}, inside,
               channels.count);
      cleared = to + inside * pixel;
    }
  }
  clear_floats(cleared, band + box.images.count * image_floats + kLineFloats - cleared);
  return {band, image_floats, row_floats, pixel};
}

const Index* nested_offsets(Index origin, Loop outer, Loop middle, Loop inner, Scratch& scratch) {
  Index* const table = scratch.take<Index>(outer.count * middle.count * inner.count);
  Index* next = table;
  for (Index i = 0; i < outer.count; ++i) {
    for (Index j = 0; j < middle.count; ++j) {
      const Index start = origin + i * outer.stride + j * middle.stride;
      for (Index k = 0; k < inner.count; ++k) *next++ = start + k * inner.stride;
    }
  }
  return table;
}

const Index* position_offsets(const Correlation& correlation, const Box& box, const Band& band, Scratch& scratch) {
  return nested_offsets(0, {box.images.count, band.image}, {box.rows.count, correlation.y.stride * band.row},
                        {box.columns.count, correlation.x.stride * band.pixel}, scratch);
}

const Index* tap_offsets(const Correlation& correlation, const Band& band, Index channels, bool channels_outer,
                         Scratch& scratch) {
  const Axis &y = correlation.y, &x = correlation.x;
  const Index origin = lowest_tap_distance(y) * band.row + lowest_tap_distance(x) * band.pixel;
  const Loop down{y.taps, y.spacing * band.row}, across{x.taps, x.spacing * band.pixel}, deep{channels, 1};
  return channels_outer ? nested_offsets(origin, deep, down, across, scratch)
                        : nested_offsets(origin, down, across, deep, scratch);
}

const Index* weight_offsets(const Correlation& correlation, bool channels_outer, Scratch& scratch) {
  const Axis &y = correlation.y, &x = correlation.x;
  const Loop down{y.taps, y.weight_step}, across{x.taps, x.weight_step};
  const Loop deep{correlation.inputs, correlation.input_step};
  return channels_outer ? nested_offsets(0, deep, down, across, scratch)
                        : nested_offsets(0, down, across, deep, scratch);
}

Region target_row(const Correlation& correlation, Index image, Index row, Range columns, Range channels) {
  const Index offset = correlation.target_origin + image * correlation.target_image_step +
                       row * correlation.y.target_step + columns.first * correlation.x.target_step + channels.first;
  return {offset, correlation.x.target_step, columns.count, channels.count, channels.first};
}

}  // namespace torshq::detail::f32
