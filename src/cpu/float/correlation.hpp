// The one form that every pass of a convolution takes, and how a task gets at its share of the images.
//
// A correlation slides taps over a source image. The forward pass is one. The input's gradient is one over dy for each
// phase of the stride, with the taps that reach that phase, so no zero is ever multiplied in. The weight's gradient
// has the forward pass's patches, transposed.
//
// A task takes a box of positions and copies the part of the source under it, padding included, into a band that stays
// in cache. Inside a band the address of (position, tap, channel) is a position's offset plus a tap's and channel's,
// which is exactly what a tile's left operand is. So there is no im2col buffer and no border case, and a 1x1 window,
// one input channel, dilation and groups differ only in their tables.
#pragma once
#include <iterator>

#include "cpu/float/product.hpp"

namespace torshq::detail::f32 {

// Along one axis, position p and tap t meet at source index p * stride + first + t * spacing, which may be padding.
struct Axis {
  Index extent = 0;  // of the source
  Index positions = 0, stride = 1;
  Index taps = 1, first = 0, spacing = 1;
  Index weight_step = 0;  // from tap to tap
  Index target_step = 0;  // from position to position

  Index lowest() const { return spacing < 0 ? first + (taps - 1) * spacing : first; }
  // How many source indices lie under this many positions.
  Index reach(Index count) const { return (count - 1) * stride + (taps - 1) * (spacing < 0 ? -spacing : spacing) + 1; }
};

struct Correlation {
  const float* source = nullptr;  // dense [images, y.extent, x.extent, source_channels()]
  Index images = 0;
  Axis y, x;
  // Inputs and outputs are channels of one group. A depthwise one has one group, one input, and all the outputs.
  Index groups = 1, inputs = 0, outputs = 0;
  bool depthwise = false;
  bool exact = false;
  Filters weight;                                         // its place and type alone
  KeptForms* kept = nullptr;                              // of the weight; none for halves, which would grow
  Index group_step = 0, input_step = 0, output_step = 0;  // within the weight
  Index target_origin = 0, target_image_step = 0;

  void take_weight(const Operand& operand) {
    weight = {operand.data, operand.dtype};
    kept = operand.dtype == DType::f32 ? operand.kept : nullptr;
  }
  // A column for each of the group's outputs.
  Filters filters_of(Index group, const Index* steps) const {
    return {weight.moved(group * group_step).data, weight.type, steps, output_step};
  }

  // As weight_form(). `variant` is all that the form depends on, besides the weight's layout.
  float* form_of_weight(const Routines& isa, WeightForm form, Index variant, Index floats, Scratch& scratch,
                        FunctionRef<void(float*)> fill) const {
    const Index key[] = {form,          variant,      isa.panel,  address_as_word(weight.data),
                         groups,        inputs,       outputs,    y.taps,
                         x.taps,        group_step,   input_step, output_step,
                         y.weight_step, x.weight_step};
    return weight_form(kept, {key, std::size(key)}, floats, scratch, fill);
  }

  Index taps() const { return y.taps * x.taps; }
  Index positions() const { return images * y.positions * x.positions; }
  Index source_channels() const { return depthwise ? outputs : groups * inputs; }
  Index target_channels() const { return groups * outputs; }
  double multiply_adds() const { return volume(positions(), taps() * inputs, target_channels()); }
};

// Whole images, whole rows of one image, or part of one row: so its positions are consecutive.
struct Box {
  IndexRange images, rows, columns;

  Index positions() const { return images.count * rows.count * columns.count; }
};

// All of a correlation's positions, in boxes of roughly `size`.
class Boxes {
 public:
  Boxes(const Correlation& correlation, Index size);

  Index count() const { return images_.parts() * rows_.parts() * columns_.parts(); }
  Box operator[](Index index) const;

 private:
  Split images_, rows_, columns_;
};

// Some channels of the source under a box, starting at the lowest tap of its first position.
struct Band {
  const float* data = nullptr;
  Index image = 0, row = 0, pixel = 0;  // strides
};

// A copy, in which any pixel's channels may be read in whole vectors.
Band copy_band(const Routines& isa, const Correlation& correlation, const Box& box, IndexRange channels,
               Scratch& scratch);
void add_band_to_lookahead(const Correlation& correlation, const Box& box, IndexRange channels, Lookahead& ahead);
const Index* position_offsets(const Correlation& correlation, const Box& box, const Band& band, Scratch& scratch);

// One level of a nest of loops.
struct Loop {
  Index count, stride;
};
// The offsets that three nested loops visit, from `origin`.
const Index* nested_offsets(Index origin, Loop outer, Loop middle, Loop inner, Scratch& scratch);
// Of each (tap, channel) within a band, with the channel as the outer loop or the inner one.
const Index* tap_offsets(const Correlation& correlation, const Band& band, Loop channels, bool channels_outer,
                         Scratch& scratch);
// The same within the weight.
const Index* weight_offsets(const Correlation& correlation, bool channels_outer, Scratch& scratch);

// Where one row of a box goes in the target, for some of the target's channels.
Region target_row(const Correlation& correlation, Index image, Index row, IndexRange columns, IndexRange channels);
// Hands on the sums of a box, a row for each position.
void finish_box(const Correlation& correlation, const Box& box, IndexRange channels, Rows sums, const Output& output);

}  // namespace torshq::detail::f32
