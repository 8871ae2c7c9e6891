#include "cpu/float/few_outputs.hpp"

namespace torshq::detail::f32 {
namespace {

// Dense [output, tap, input].
float* filters_by_tap(const Routines& isa, const Correlation& correlation, Scratch& scratch) {
  const Index filter = correlation.taps() * correlation.inputs;
  float* const filters = scratch.take<float>(correlation.target_channels() * filter);
  const Index* taps = nested_offsets(0, {1, 0}, {correlation.y.taps, correlation.y.weight_step},
                                     {correlation.x.taps, correlation.x.weight_step}, scratch);
  for (Index channel = 0; channel < correlation.target_channels(); ++channel) {
    Filters own = correlation.filters_of(channel / correlation.outputs, taps).from(0, channel % correlation.outputs);
    own.column_stride = correlation.input_step;
    pack_filters(isa, own, as_panels(isa, filters + channel * filter, correlation.inputs), correlation.taps(),
                 correlation.inputs);
  }
  return filters;
}

// The sums of one group, as dense [position, output].
Rows sum_along_inputs(const Routines& isa, const Correlation& correlation, const Box& box, Index group, float* filters,
                      Scratch& scratch) {
  const Index outputs = correlation.outputs, count = box.positions() * outputs;
  const Band band = copy_band(isa, correlation, box, {group * correlation.inputs, correlation.inputs}, scratch);
  Product product;
  product.a = {band.data, position_offsets(correlation, box, band, scratch),
               tap_offsets(correlation, band, {correlation.inputs / isa.width, isa.width}, false, scratch)};
  product.reading = Product::Reading::packed;
  product.rows = box.positions();
  product.depth = correlation.taps() * correlation.inputs / isa.width;
  product.columns = isa.width;
  product.lanewise = true;
  float* const lanes = scratch.take<float>(count * isa.width);
  for (Index output = 0; output < outputs; ++output) {
    product.panels = as_panels(isa, filters + (group * outputs + output) * product.depth * isa.width, isa.width);
    multiply(isa, product, {lanes + output * isa.width, outputs * isa.width}, scratch);
  }
  float ones[kLineFloats];
  std::fill_n(ones, kLineFloats, 1.0F);
  float* const sums = scratch.take<float>(count);
  isa.dots({ones, lanes, 0, isa.width, {sums, count}, 1, isa.width, count});
  return {sums, outputs};
}

}  // namespace

bool has_few_outputs(const Routines& isa, const Correlation& correlation) {
  return 2 * correlation.outputs <= isa.width && correlation.inputs % isa.width == 0 &&
         correlation.taps() * correlation.inputs >= 32 * correlation.outputs;
}

void correlate_few_outputs(const Routines& isa, const Correlation& correlation, const Output& output,
                           const Team& team) {
  float* const filters = filters_by_tap(isa, correlation, team.scratch());
  const Boxes boxes(correlation, 256);
  const Index threads = useful_threads(team, 2 * correlation.multiply_adds());
  run_tasks(team, threads, boxes.count() * correlation.groups, [&](Index task, Scratch& scratch) {
    const Box box = boxes[task / correlation.groups];
    const Index group = task % correlation.groups;
    finish_box(correlation, box, {group * correlation.outputs, correlation.outputs},
               sum_along_inputs(isa, correlation, box, group, filters, scratch), output);
  });
}

}  // namespace torshq::detail::f32
