#include "cpu/float/weight_gradient.hpp"

#include "cpu/float/winograd.hpp"

namespace torshq::detail::f32 {
namespace {

// So few taps and inputs that dy is best streamed from where it lies.
bool is_shallow(const Correlation& correlation) { return correlation.taps() * correlation.inputs <= 5 * kTileRows; }

class WeightGradientPlan {
 public:
  WeightGradientPlan(const Routines& isa, const Correlation& correlation, const float* dy)
      : isa_(isa),
        correlation_(correlation),
        dy_(dy),
        winograd_(winograd_pays(correlation)),
        boxes_(winograd_ ? Boxes(winograd_tiles(correlation), 64)
                         : Boxes(correlation, is_shallow(correlation) ? 512 : 256)),
        inputs_(Split::by_size(correlation.inputs, correlation.taps() < 4 ? 192 : 64, kLineFloats)),
        outputs_(Split::by_size(correlation.outputs, winograd_ ? 64 : 256, kLineFloats)),
        blocks_(correlation.groups * outputs_.parts() * inputs_.parts()),
        slices_(boxes_.count(), slice_count()),
        stride_(round_up(outputs_.largest(), kLineFloats)),
        partial_floats_(correlation.taps() * inputs_.largest() * stride_) {}

  void run(float* gradient, const Team& team) const {
    const Index threads = useful_threads(team, correlation_.multiply_adds() * (correlation_.depthwise ? 4 : 1));
    if (slices_.parts() == 1) {
      return run_tasks(team, threads, blocks_, [&](Index block, Scratch& scratch) {
        float* const partial = scratch.take<float>(partial_floats_);
        sum_slice(channels_of(block), slices_[0], partial, scratch);
        store(channels_of(block), partial, gradient, scratch);
      });
    }
    float* const partials = team.scratch().take<float>(blocks_ * slices_.parts() * partial_floats_);
    run_tasks(team, threads, blocks_ * slices_.parts(), [&](Index task, Scratch& scratch) {
      sum_slice(channels_of(task / slices_.parts()), slices_[task % slices_.parts()], partials + task * partial_floats_,
                scratch);
    });
    run_tasks(team, threads, blocks_, [&](Index block, Scratch& scratch) {
      store(channels_of(block), partials + block * slices_.parts() * partial_floats_, gradient, scratch);
    });
  }

 private:
  struct Channels {
    IndexRange inputs;   // within the group
    IndexRange source;   // of x
    IndexRange outputs;  // of dy
  };

  // Enough tasks for many threads, each long enough to pay for adding up its partial sums.
  Index slice_count() const {
    constexpr Index kWantedTasks = 32, kLeastPositions = 1024;
    const Index most = std::min(kWantedTasks / blocks_, correlation_.positions() / kLeastPositions);
    Index count = 1;
    while (2 * count <= most) count *= 2;
    return count;
  }

  Channels channels_of(Index block) const {
    const Index line = block / inputs_.parts(), group = line / outputs_.parts();
    const IndexRange inputs = inputs_[block % inputs_.parts()], outputs = outputs_[line % outputs_.parts()];
    const IndexRange source =
        correlation_.depthwise ? outputs : IndexRange{group * correlation_.inputs + inputs.first, inputs.count};
    return {inputs, source, {group * correlation_.outputs + outputs.first, outputs.count}};
  }

  // Leaves rows [tap, input] of outputs.
  void sum_slice(const Channels& channels, IndexRange slice, float* partial, Scratch& scratch) const {
    const Rows sums{partial, stride_};
    const Scratch::Frame frame(scratch);
    if (winograd_) {
      return winograd_weight_gradient(isa_, correlation_, dy_, boxes_, slice, channels.source, channels.outputs, sums,
                                      scratch);
    }
    Lookahead ahead(scratch);
    for (Index index = slice.first; index < slice.end(); ++index) {
      ahead.clear();
      if (index + 1 < slice.end() && !is_shallow(correlation_)) look_at(channels, boxes_[index + 1], ahead);
      sum_box(channels, boxes_[index], index > slice.first, sums, ahead.if_any(), scratch);
    }
  }

  const float* dy_of(const Channels& channels, const Box& box) const {
    return dy_ + target_row(correlation_, box.images.first, box.rows.first, box.columns, channels.outputs).offset;
  }

  void look_at(const Channels& channels, const Box& box, Lookahead& ahead) const {
    add_band_to_lookahead(correlation_, box, channels.source, ahead);
    ahead.add_rows(dy_of(channels, box), correlation_.target_channels(), box.positions(), channels.outputs.count);
    const Index rows = correlation_.taps() * channels.inputs.count;
    ahead.spread_over(tile_count(isa_, rows, channels.outputs.count), box.positions());
  }

  void sum_box(const Channels& channels, const Box& box, bool accumulate, Rows sums, Lookahead* ahead,
               Scratch& scratch) const {
    const Scratch::Frame frame(scratch);
    const Band band = copy_band(isa_, correlation_, box, channels.source, scratch);
    const Index dy_pixel = correlation_.target_channels();
    const float* const dy = dy_of(channels, box);
    Product product;
    product.a = {band.data, tap_offsets(correlation_, band, {channels.inputs.count, 1}, false, scratch),
                 position_offsets(correlation_, box, band, scratch)};
    product.b = {dy, progression(box.positions(), dy_pixel, scratch), 1};
    product.panels = as_panels(isa_, dy, dy_pixel);
    product.rows = correlation_.taps() * channels.inputs.count;
    product.depth = box.positions();
    product.columns = channels.outputs.count;
    if (dy_pixel <= isa_.panel || is_shallow(correlation_)) product.reading = Product::Reading::in_place;
    product.lanewise = correlation_.depthwise;
    product.accumulate = accumulate;
    product.ahead = ahead;
    multiply(isa_, product, sums, scratch);
  }

  // Adds up a block's slices, and turns [tap, input, output] into [output, input, tap].
  void store(const Channels& channels, float* partials, float* gradient, Scratch& scratch) const {
    const Index taps = correlation_.taps(), inputs = channels.inputs.count, outputs = channels.outputs.count;
    const Index rows = taps * inputs;
    for (Index slice = 1; slice < slices_.parts(); ++slice) {
      isa_.add(partials + slice * partial_floats_, stride_, {partials, stride_}, rows, outputs);
    }
    float* const by_input = scratch.take<float>(rows * stride_);
    for (Index tap = 0; tap < taps; ++tap) {
      isa_.copy(partials + tap * inputs * stride_, stride_, {by_input + tap * stride_, taps * stride_}, inputs,
                outputs);
    }
    const Index padded = round_up(rows, kLineFloats);
    float* const by_output = scratch.take<float>(outputs * padded);
    isa_.pack({by_input, progression(outputs, 1, scratch), stride_}, as_panels(isa_, by_output, padded), outputs, rows);
    const Rows whole{gradient, correlation_.inputs * taps};
    isa_.copy(by_output, padded, whole.from(channels.outputs.first, channels.inputs.first * taps), outputs, rows);
  }

  const Routines& isa_;
  const Correlation& correlation_;
  const float* dy_;
  bool winograd_;
  Boxes boxes_;
  Split inputs_, outputs_;
  Index blocks_;
  Split slices_;
  Index stride_, partial_floats_;
};

}  // namespace

void weight_gradient(const Routines& isa, const Correlation& correlation, const float* dy, float* gradient,
                     const Team& team) {
  WeightGradientPlan(isa, correlation, dy).run(gradient, team);
}

}  // namespace torshq::detail::f32
