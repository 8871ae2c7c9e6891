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

// The source indices under some positions, less the padding.
IndexRange source_under(const Axis& axis, IndexRange positions) {
  const Index start = positions.first * axis.stride + axis.lowest();
  const Index first = std::clamp<Index>(start, 0, axis.extent);
  return {first, std::clamp<Index>(start + axis.reach(positions.count), 0, axis.extent) - first};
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

Band copy_band(const Routines& isa, const Correlation& correlation, const Box& box, IndexRange channels,
               Scratch& scratch) {
  const Axis &y = correlation.y, &x = correlation.x;
  const Index height = y.reach(box.rows.count), width = x.reach(box.columns.count);
  // Pixels a large power of two apart would compete for a few cache sets.
  const Index pixel = channels.count + (channels.count >= 64 && channels.count * x.stride % 128 == 0 ? kLineFloats : 0);
  const Index row_floats = width * pixel, image_floats = height * row_floats;
  float* const band = scratch.take<float>(box.images.count * image_floats + kLineFloats);

  const Index top = box.rows.first * y.stride + y.lowest(), left = box.columns.first * x.stride + x.lowest();
  const IndexRange rows = source_under(y, box.rows), columns = source_under(x, box.columns);
  const Index source_pixel = correlation.source_channels();
  float* cleared = band;  // padding runs on from one row to the next, and is cleared in one piece
  for (Index image = 0; image < box.images.count && columns.count > 0; ++image) {
    for (Index row = rows.first; row < rows.end(); ++row) {
      const Index first_pixel = ((box.images.first + image) * y.extent + row) * x.extent + columns.first;
      float* const to = band + image * image_floats + (row - top) * row_floats + (columns.first - left) * pixel;
      clear_floats(cleared, to - cleared);
      isa.copy(correlation.source + first_pixel * source_pixel + channels.first, source_pixel, {to, pixel},
               columns.count, channels.count);
      cleared = to + columns.count * pixel;
    }
  }
  clear_floats(cleared, band + box.images.count * image_floats + kLineFloats - cleared);
  return {band, image_floats, row_floats, pixel};
}

void add_band_to_lookahead(const Correlation& correlation, const Box& box, IndexRange channels, Lookahead& ahead) {
  const Axis &y = correlation.y, &x = correlation.x;
  const IndexRange rows = source_under(y, box.rows), columns = source_under(x, box.columns);
  const Index pixel = correlation.source_channels();
  for (Index image = box.images.first; image < box.images.end(); ++image) {
    for (Index row = rows.first; row < rows.end() && columns.count > 0; ++row) {
      const Index first_pixel = (image * y.extent + row) * x.extent + columns.first;
      ahead.add_rows(correlation.source + first_pixel * pixel + channels.first, pixel, columns.count, channels.count);
    }
  }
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

const Index* tap_offsets(const Correlation& correlation, const Band& band, Loop channels, bool channels_outer,
                         Scratch& scratch) {
  const Axis &y = correlation.y, &x = correlation.x;
  const Index origin = lowest_tap_distance(y) * band.row + lowest_tap_distance(x) * band.pixel;
  const Loop down{y.taps, y.spacing * band.row}, across{x.taps, x.spacing * band.pixel};
  return channels_outer ? nested_offsets(origin, channels, down, across, scratch)
                        : nested_offsets(origin, down, across, channels, scratch);
}

const Index* weight_offsets(const Correlation& correlation, bool channels_outer, Scratch& scratch) {
  const Axis &y = correlation.y, &x = correlation.x;
  const Loop down{y.taps, y.weight_step}, across{x.taps, x.weight_step};
  const Loop deep{correlation.inputs, correlation.input_step};
  return channels_outer ? nested_offsets(0, deep, down, across, scratch)
                        : nested_offsets(0, down, across, deep, scratch);
}

Region target_row(const Correlation& correlation, Index image, Index row, IndexRange columns, IndexRange channels) {
  const Index offset = correlation.target_origin + image * correlation.target_image_step +
                       row * correlation.y.target_step + columns.first * correlation.x.target_step + channels.first;
  return {offset, correlation.x.target_step, columns.count, channels.count, channels.first};
}

void finish_box(const Correlation& correlation, const Box& box, IndexRange channels, Rows sums, const Output& output) {
  for (Index image = box.images.first; image < box.images.end(); ++image) {
    for (Index row = box.rows.first; row < box.rows.end(); ++row, sums = sums.from(box.columns.count, 0)) {
      output.finish(sums, target_row(correlation, image, row, box.columns, channels));
    }
  }
}

}  // namespace torshq::detail::f32
