#include "cpu/float/depthwise.hpp"

namespace torshq::detail::f32 {
namespace {

// [tap][stride], with the channels first in each.
const float* taps_by_channel(const Routines& isa, const Correlation& correlation, Index stride, Scratch& scratch) {
  const Index taps = correlation.taps(), channels = correlation.outputs;
  return correlation.form_of_weight(isa, kDepthwiseTaps, 0, taps * stride, scratch, [&](float* empty) {
    pack_filters(isa, correlation.filters_of(0, weight_offsets(correlation, false, scratch)),
                 as_panels(isa, empty, stride), taps, channels);
  });
}

// For each tap down, where the pixels under one row of positions lie.
void find_pixels(const Correlation& correlation, Index image, Index row, Index reach, const float* padding,
                 const float** pixels) {
  const Axis &y = correlation.y, &x = correlation.x;
  const Index channels = correlation.outputs;
  const Index first = std::clamp<Index>(-x.first, 0, reach), end = std::clamp<Index>(x.extent - x.first, first, reach);
  for (Index tap = 0; tap < y.taps; ++tap, pixels += reach) {
    const Index line = row * y.stride + y.first + tap * y.spacing;
    const Index own_end = line >= 0 && line < y.extent ? end : first;
    const Index origin = (image * y.extent + line) * x.extent + x.first;
    std::fill(pixels, pixels + first, padding);
    for (Index at = first; at < own_end; ++at) pixels[at] = correlation.source + (origin + at) * channels;
    std::fill(pixels + own_end, pixels + reach, padding);
  }
}

}  // namespace

bool correlate_depthwise(const Routines& isa, const Correlation& correlation, const Output& output, const Team& team) {
  const Axis &y = correlation.y, &x = correlation.x;
  const Index channels = correlation.outputs;
  const bool suits = correlation.depthwise && correlation.inputs == 1 && channels >= isa.width && x.spacing == 1 &&
                     2 * x.positions >= kSlidingPositions;
  const SlidingLoop slide = suits ? isa.sliding_loop(x.taps, x.stride) : nullptr;
  if (slide == nullptr) return false;

  SlidingRow shared;
  shared.reach = x.reach(round_up(x.positions, kSlidingPositions));
  shared.weight_stride = round_up(channels, kLineFloats);
  shared.weights = taps_by_channel(isa, correlation, shared.weight_stride, team.scratch());
  shared.taps_down = y.taps;
  shared.positions = x.positions;
  shared.channels = channels;
  shared.exact = correlation.exact;
  float* const padding = team.scratch().take<float>(channels);
  std::fill_n(padding, channels, 0.0F);

  const Index threads = useful_threads(team, volume(correlation.positions(), 4 * correlation.taps() + 16, channels));
  const Split rows(correlation.images * y.positions, threads == 1 ? 1 : 4 * threads);
  run_tasks(team, threads, rows.parts(), [&](Index task, Scratch& scratch) {
    SlidingRow own = shared;
    const float** const pixels = scratch.take<const float*>(y.taps * own.reach);
    own.pixels = pixels;
    for (Index line = rows[task].first; line < rows[task].end(); ++line) {
      const Scratch::Frame frame(scratch);
      const Index image = line / y.positions, row = line % y.positions;
      const Region region = target_row(correlation, image, row, {0, x.positions}, {0, channels});
      find_pixels(correlation, image, row, own.reach, padding, pixels);
      own.sums = output.sums(region, scratch);
      own.stages = output.tile_stages(own.sums, region);
      slide(own);
      if (own.stages.bias == nullptr) output.finish(own.sums, region);
    }
  });
  return true;
}

}  // namespace torshq::detail::f32
