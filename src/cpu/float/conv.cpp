// f32 convolution: turns each pass into correlations (see correlation.hpp), and runs those as implicit products whose
// rows are positions, whose depth is taps and input channels, and whose columns are output channels.
#include <new>
#include <numeric>

#include "base/error.hpp"
#include "cpu/core_kernels.hpp"
#include "cpu/float/depthwise.hpp"
#include "cpu/float/few_outputs.hpp"
#include "cpu/float/weight_gradient.hpp"
#include "cpu/float/winograd.hpp"

namespace torshq::detail::f32 {
namespace {

class DirectPlan {
 public:
  DirectPlan(const Routines& isa, const Correlation& correlation, const Output& output, Scratch& scratch)
      : isa_(isa),
        correlation_(correlation),
        output_(output),
        depth_(correlation.taps() * correlation.inputs),
        // The depth follows the weight's own order, which is what packs fastest, unless the order is laid down.
        channels_outer_(!correlation.exact && correlation.taps() > 1 &&
                        correlation.input_step > correlation.x.weight_step),
        weight_steps_(weight_offsets(correlation, channels_outer_, scratch)) {}

  void run(const Team& team) {
    const Index groups = correlation_.groups, positions = correlation_.positions();
    const Index threads = useful_threads(team, volume(positions + 8, depth_ + 16, correlation_.target_channels()));
    const Index panels = divide_up(correlation_.outputs, isa_.panel);
    // With few positions, threads take columns and each packs its own.
    const bool by_columns = positions <= 256 && groups * panels >= threads;
    const Index size = std::clamp(divide_up(positions, threads == 1 ? 1 : 4 * threads), 8 * kTileRows, box_size());
    const Boxes boxes(correlation_, by_columns ? positions : size);
    if (boxes.count() > 1 || correlation_.kept != nullptr) pack_all_weights(team);
    Index ways = boxes.count() * groups < 2 * threads ? threads : 1;
    if (correlation_.depthwise) ways = std::max(ways, divide_up(correlation_.outputs, kDepthwiseChannels));
    const Split columns(correlation_.outputs, ways, isa_.panel);
    const Index per_box = groups * columns.parts();
    run_tasks(team, threads, boxes.count() * per_box, [&](Index task, Scratch& scratch) {
      const auto share_of = [&](Index index) {
        return Share{boxes[index / per_box], index % per_box / columns.parts(), columns[index % columns.parts()]};
      };
      // A thread's next task is most often the following one.
      const bool looks_ahead = boxes.count() > 1 && task + 1 < boxes.count() * per_box;
      const Share share = share_of(task);
      compute(share, looks_ahead ? look_at(share_of(task + 1), share, scratch) : nullptr, scratch);
    });
  }

 private:
  static constexpr Index kDepthwiseChannels = 256;  // in one task

  struct Share {
    Box box;
    Index group;
    IndexRange columns;
  };

  IndexRange inputs_of(const Share& share) const {
    return correlation_.depthwise ? share.columns : IndexRange{share.group * correlation_.inputs, correlation_.inputs};
  }

  IndexRange outputs_of(const Share& share) const {
    return {share.group * correlation_.outputs + share.columns.first, share.columns.count};
  }

  // Positions are evenly spaced in the target, as they are in all but the phases of a strided gradient.
  bool is_dense_target() const {
    const Axis &y = correlation_.y, &x = correlation_.x;
    return y.target_step == x.positions * x.target_step &&
           correlation_.target_image_step == y.positions * y.target_step;
  }
  Region region_of(const Share& share) const {
    const Box& box = share.box;
    Region region = target_row(correlation_, box.images.first, box.rows.first, box.columns, outputs_of(share));
    region.rows = box.positions();
    return region;
  }

  Lookahead* look_at(const Share& next, const Share& during, Scratch& scratch) const {
    auto* const ahead = new (scratch.take<Lookahead>(1)) Lookahead(scratch);
    add_band_to_lookahead(correlation_, next.box, inputs_of(next), *ahead);
    const Index tiles = tile_count(isa_, during.box.positions(), during.columns.count, correlation_.depthwise);
    ahead->spread_over(tiles, depth_);
    return ahead->if_any();
  }

  // As many positions as keep the band in cache, and enough to pay for sweeping the weight.
  Index box_size() const {
    const Index channels =
        correlation_.depthwise ? std::min(correlation_.outputs, kDepthwiseChannels) : correlation_.inputs;
    const Index floats = channels * correlation_.y.stride * correlation_.x.stride;
    return std::clamp<Index>(16384 / std::max<Index>(floats, 1), 192, 1024);
  }

  Filters weight_of(Index group) const { return correlation_.filters_of(group, weight_steps_); }

  Panels panels_of(float* weights, Index group, Index column) const {
    const Index outputs = correlation_.outputs;
    return panels_from(isa_, panels_at(isa_, depth_, outputs, weights + group * panels_floats(isa_, depth_, outputs)),
                       0, column);
  }

  void pack_all_weights(const Team& team) {
    const Index outputs = correlation_.outputs, groups = correlation_.groups;
    const auto pack = [&](float* empty) {
      const Index threads = useful_threads(team, 8 * volume(groups, depth_, outputs));
      const Split columns(outputs, threads, isa_.panel);
      run_tasks(team, threads, groups * columns.parts(), [&](Index task, Scratch&) {
        const Index group = task / columns.parts();
        const IndexRange part = columns[task % columns.parts()];
        pack_filters(isa_, weight_of(group).from(0, part.first), panels_of(empty, group, part.first), depth_,
                     part.count);
      });
    };
    shared_weights_ = correlation_.form_of_weight(isa_, kFilterPanels, channels_outer_ ? 1 : 0,
                                                  groups * panels_floats(isa_, depth_, outputs), team.scratch(), pack);
  }

  // A window of one tap, with no padding under it, needs no copy.
  Band band_of(const Box& box, IndexRange channels, Scratch& scratch) const {
    const Axis &y = correlation_.y, &x = correlation_.x;
    const auto inside = [](const Axis& axis) {
      return axis.first >= 0 && axis.first + axis.reach(axis.positions) <= axis.extent;
    };
    if (correlation_.taps() != 1 || correlation_.depthwise || !inside(y) || !inside(x)) {
      return copy_band(isa_, correlation_, box, channels, scratch);
    }
    const Index pixel = correlation_.source_channels(), row = x.extent * pixel, image = y.extent * row;
    const Index corner = box.images.first * image + (box.rows.first * y.stride + y.first) * row +
                         (box.columns.first * x.stride + x.first) * pixel;
    return {correlation_.source + corner + channels.first, image, row, pixel};
  }

  void compute(const Share& share, Lookahead* ahead, Scratch& scratch) const {
    const auto& [box, group, columns] = share;
    const Band band = band_of(box, inputs_of(share), scratch);
    Product product;
    product.a = {band.data, position_offsets(correlation_, box, band, scratch),
                 tap_offsets(correlation_, band, {correlation_.inputs, 1}, channels_outer_, scratch)};
    const Filters filters = weight_of(group).from(0, columns.first);
    if (shared_weights_ != nullptr) {
      product.panels = panels_of(shared_weights_, group, columns.first);
      product.reading =
          box.positions() == correlation_.positions() ? Product::Reading::streamed : Product::Reading::packed;
    } else if (filters.type == DType::f32) {
      product.b = filters.floats();
    } else {
      product.halves = &filters;
    }
    product.rows = box.positions();
    product.depth = depth_;
    product.columns = columns.count;
    product.lanewise = correlation_.depthwise;
    product.exact = correlation_.exact;
    product.ahead = ahead;
    if (is_dense_target()) {
      const Region region = region_of(share);
      return multiply(isa_, product, output_.sums(region, scratch), scratch, &output_, region);
    }
    const Rows sums{scratch.take<float>(box.positions() * columns.count), columns.count};
    multiply(isa_, product, sums, scratch);
    finish_box(correlation_, box, outputs_of(share), sums, output_);
  }

  const Routines& isa_;
  const Correlation& correlation_;
  const Output& output_;
  Index depth_;
  bool channels_outer_;
  const Index* weight_steps_;
  float* shared_weights_ = nullptr;
};

void correlate(const Routines& isa, const Correlation& correlation, const Output& output, const Team& team) {
  const Scratch::Frame frame(team.scratch());
  if (correlate_depthwise(isa, correlation, output, team)) return;
  if (!correlation.exact && winograd_pays(correlation)) return correlate_winograd(isa, correlation, output, team);
  if (!correlation.exact && has_few_outputs(isa, correlation))
    return correlate_few_outputs(isa, correlation, output, team);
  DirectPlan(isa, correlation, output, team.scratch()).run(team);
}

// What all passes share: a source, a dense target, and their channels.
Correlation between_images(const Operand& source, const Shape& target, const Conv& conv) {
  const Index groups = conv.groups;
  Correlation correlation;
  correlation.exact = conv.exact && conv.pass != Conv::Pass::weight_gradient;
  correlation.source = source.as<const float>();
  correlation.images = target[0];
  correlation.y = {source.extent(1), target[1]};
  correlation.x = {source.extent(2), target[2]};
  correlation.x.target_step = target[3];
  correlation.y.target_step = target[2] * target[3];
  correlation.target_image_step = target[1] * target[2] * target[3];
  correlation.depthwise = groups > 1 && source.extent(3) == groups && target[3] == groups;
  correlation.groups = correlation.depthwise ? 1 : groups;
  correlation.inputs = source.extent(3) / groups;
  correlation.outputs = target[3] / correlation.groups;
  return correlation;
}

Correlation forward_correlation(const Conv& conv, const Operand& x, const Shape& y, const Operand& weight) {
  Correlation correlation = between_images(x, y, conv);
  for (const int dimension : {0, 1}) {
    Axis& axis = dimension == 0 ? correlation.y : correlation.x;
    axis.stride = conv.window.stride[dimension];
    axis.taps = conv.window.size[dimension];
    axis.first = -conv.window.padding[dimension];
    axis.spacing = conv.window.dilation[dimension];
    axis.weight_step = weight.stride(2 + dimension);
  }
  correlation.take_weight(weight);
  correlation.group_step = correlation.outputs * weight.stride(0);
  correlation.input_step = weight.stride(1);
  correlation.output_step = weight.stride(0);
  return correlation;
}

// Narrows one axis of dx to the indices phase, phase + stride... Index i takes dy[(i + padding - t * dilation) /
// stride] through each tap t for which the division is exact; there may be none.
void select_phase(Correlation& correlation, const Window& window, int dimension, Index phase) {
  Axis& axis = dimension == 0 ? correlation.y : correlation.x;
  const Index stride = window.stride[dimension], dilation = window.dilation[dimension], size = window.size[dimension];
  const Index shifted = phase + window.padding[dimension], period = stride / std::gcd(stride, dilation);
  Index first_tap = 0;
  while (first_tap < size && (shifted - first_tap * dilation) % stride != 0) ++first_tap;
  axis.positions = divide_up(axis.positions - phase, stride);
  axis.taps = divide_up(size - first_tap, period);
  axis.first = (shifted - first_tap * dilation) / stride;
  axis.spacing = -period * dilation / stride;
  if (axis.taps > 0) correlation.weight = correlation.weight.moved(first_tap * axis.weight_step);
  correlation.target_origin += phase * axis.target_step;
  axis.weight_step *= period;
  axis.target_step *= stride;
}

void input_gradient(const Routines& isa, const Conv& conv, const KernelCall& call, const Output& output) {
  const Operand &dy = call.inputs[Conv::kFirst], &weight = call.inputs[Conv::kSecond], &dx = call.outputs[0];
  Correlation whole = between_images(dy, dx.layout->shape, conv);
  whole.take_weight(weight);
  whole.y.weight_step = weight.stride(2);
  whole.x.weight_step = weight.stride(3);
  whole.group_step = whole.inputs * weight.stride(0);
  whole.input_step = weight.stride(0);
  whole.output_step = weight.stride(whole.depthwise ? 0 : 1);

  for (Index row = 0; row < std::min<Index>(conv.window.stride[0], whole.y.positions); ++row) {
    for (Index column = 0; column < std::min<Index>(conv.window.stride[1], whole.x.positions); ++column) {
      Correlation phase = whole;
      select_phase(phase, conv.window, 0, row);
      select_phase(phase, conv.window, 1, column);
      if (phase.taps() == 0) {  // an empty sum, over a window that reads nothing
        phase.y.taps = phase.x.taps = 1;
        phase.inputs = 0;
      }
      correlate(isa, phase, output, call.team);
    }
  }
}

void convolve(const Conv& conv, const KernelCall& call, const Output& output) {
  const Routines& isa = routines();
  const Operand &first = call.inputs[Conv::kFirst], &second = call.inputs[Conv::kSecond];
  const Operand& values = call.outputs[Epilogue::kValues];
  if (conv.pass == Conv::Pass::forward) {
    const Shape& y = (values.present() ? values : call.outputs[Epilogue::kCodes]).layout->shape;
    correlate(isa, forward_correlation(conv, first, y, second), output, call.team);
  } else if (conv.pass == Conv::Pass::input_gradient) {
    input_gradient(isa, conv, call, output);
  } else if constexpr (kRuntimeOnly) {
    fail("TORSHQ_RUNTIME_ONLY leaves out the gradient of a convolution's weight");
  } else if (first.numel() == 0) {
    std::fill_n(values.as<float>(), values.numel(), 0.0F);
  } else {
    weight_gradient(isa, forward_correlation(conv, second, first.layout->shape, values), first.as<const float>(),
                    values.as<float>(), call.team);
  }
}

}  // namespace
}  // namespace torshq::detail::f32

namespace torshq::detail {

void run_conv(const Conv& conv, const KernelCall& call) {
  f32::with_output(conv.epilogue, call, [&](const f32::Output& output) { f32::convolve(conv, call, output); });
}

}  // namespace torshq::detail
