#include "quant/calibration.hpp"

#include <algorithm>
#include <limits>

#include "ops/pointwise/pointwise.hpp"
#include "ops/shape/views.hpp"
#include "quant/call_counts.hpp"
#include "quant/graph_layers.hpp"
#include "quant/observe/range_statistics.hpp"
#include "quant/passes/repairs.hpp"
#include "tensor/lowering.hpp"
#include "train/feed.hpp"

namespace torshq::detail {
namespace {

LayerStatistics empty_statistics(const StatisticsWanted& wanted) {
  const auto made = [](bool has_bins, int bins, bool squares) {
    return std::make_shared<RangeStatistics>(RangeStatistics::Options{has_bins ? bins : 0, squares});
  };
  LayerStatistics statistics;
  if (wanted.range || wanted.histogram) statistics.input = made(wanted.histogram, Distribution::kFineBins, false);
  if (wanted.channel_ranges || wanted.channel_histograms) {
    statistics.channels = made(wanted.channel_histograms, RangeStatistics::kChannelBins, true);
    for (auto& half : statistics.halves) half = made(false, 0, true);
  }
  if (wanted.result)
    statistics.result = made(wanted.histogram || wanted.channel_histograms, Distribution::kFineBins, false);
  if (wanted.moments) statistics.moments = std::make_shared<InputMoments>();
  return statistics;
}

LayerStatistics copied_ranges(const LayerStatistics& statistics) {
  const auto copy = [](const std::shared_ptr<RangeStatistics>& part) {
    return part != nullptr ? std::make_shared<RangeStatistics>(*part) : nullptr;
  };
  return {copy(statistics.input), copy(statistics.channels), nullptr};
}

// As [samples..., channels...], and the number of those first axes.
std::pair<Value, int> by_channel(const LayerGeometry& geometry, const Value& x) {
  if (geometry.slides()) return {x.permuted({0, 2, 3, 1}), 3};
  const InputRowsView rows(geometry, x);
  return {rows.values(), rows.sample_axes()};
}

void observe_ranges(const LayerStatistics& statistics, const LayerGeometry& geometry, const Value& x) {
  if (statistics.input != nullptr) statistics.input->observe(x, first_axes(x.rank()));
  if (statistics.channels == nullptr) return;
  const auto [values, sample_axes] = by_channel(geometry, x);
  statistics.channels->observe(values, first_axes(sample_axes));
}

class StatisticsGatherer {
 public:
  StatisticsGatherer(LayerIndex& index, FunctionRef<StatisticsWanted(const Layer&)> wanted, std::size_t batches)
      : index_(index), wanted_(wanted), batches_(batches) {}

  void start_batch(std::size_t number, Tensor real_positions) {
    batch_ = number;
    mask_ = std::move(real_positions);
  }

  void observe(const LayerCall& call) {
    cover_index();
    uses_[call.layer].is_reached = true;
    const LayerGeometry geometry = index_[call.layer].geometry.with_window_of(call.op);
    if (geometry.kind == LayerKind::embedding) return;
    require_floating(layer_kind_name(geometry.kind), "x", value_of(call.x));
    geometry.result_shape(call.x.shape(), {});
    // Ranges leave out what is not finite.
    const Tensor real = mask_.defined() ? mask_over(geometry, call.x.shape(), mask_) : Tensor();
    const Value x = value_of(real.defined() ? where(real, call.x, std::numeric_limits<double>::quiet_NaN()) : call.x);
    LayerStatistics& statistics = statistics_[call.layer];
    if (const LayerStatistics* own = statistics_of_use(call)) observe_ranges(*own, geometry, x);
    observe_ranges(statistics, geometry, x);
    if (statistics.channels != nullptr) observe_halves(statistics, geometry, x);
    if (statistics.moments != nullptr) statistics.moments->add(geometry, call.x, real, batches_);
  }

  // After observe(). Gives the layer's result, if it had to be issued.
  Tensor observe_result(const LayerCall& call) {
    LayerStatistics& statistics = statistics_[call.layer];
    if (statistics.result == nullptr) return {};
    if (call.bias.defined() && call.bias.shape() == Shape{call.known->geometry.rows()}) {
      const Tensor sizes = abs(call.bias.to(DType::f32));
      statistics.bias = lasting(statistics.bias.defined() ? maximum(statistics.bias, sizes) : sizes);
    }
    const LayerFlow& flow = call.known->flow;
    if (!flow.rounds_result) return {};
    Tensor y = apply_one(call.op, call.inputs);
    const Tensor real = mask_.defined() ? mask_over(call.known->geometry, y.shape(), mask_) : Tensor();
    const Tensor read = flow.activation != nullptr ? apply_one(*flow.activation, {y}) : clamp(y, flow.lo, flow.hi);
    statistics.result->observe(
        value_of(real.defined() ? where(real, read, std::numeric_limits<double>::quiet_NaN()) : read),
        first_axes(y.rank()));
    return y;
  }

  bool has_reached(std::size_t layer) const { return layer < uses_.size() && uses_[layer].is_reached; }

  // `has_fixed_calls` is asked only of a layer that a forward() calls several times, with ranges that differ.
  std::vector<LayerStatistics> finish(FunctionRef<bool(std::size_t layer, std::size_t calls)> has_fixed_calls) {
    cover_index();
    for (std::size_t layer = 0; layer < statistics_.size(); ++layer) {
      LayerStatistics& statistics = statistics_[layer];
      std::vector<std::string>& uses = uses_[layer].names;
      if (!has_reached(layer)) continue;
      const bool is_counted = std::any_of(uses.begin(), uses.end(), is_counted_use);
      const bool has_ranges = statistics.input != nullptr || statistics.channels != nullptr;
      const bool may_differ = uses.size() > 1 && (!is_counted || !has_ranges || differ_in_range(statistics));
      if (may_differ && statistics.moments != nullptr) statistics.moments->has_one_mean = false;
      if (!may_differ || !has_ranges || (is_counted && !has_fixed_calls(layer, uses.size()))) {
        uses.clear();
        statistics.uses.clear();
      }
      index_.set_uses(layer, std::move(uses));
    }
    return std::move(statistics_);
  }

 private:
  struct Uses {
    std::vector<std::string> names;
    bool shares = false;  // they are the steps of a loop, which have one range
    bool is_reached = false;
  };

  void cover_index() {
    while (statistics_.size() < index_.size()) {
      const Layer& layer = index_[statistics_.size()];
      const bool is_table = layer.geometry.kind == LayerKind::embedding;
      statistics_.push_back(is_table ? LayerStatistics() : empty_statistics(wanted_(layer)));
    }
    uses_.resize(statistics_.size());
  }

  // Null while the layer has had one use, whose statistics are its own.
  const LayerStatistics* statistics_of_use(const LayerCall& call) {
    constexpr std::size_t kMostNodes = 64, kMostCalls = 16;
    LayerStatistics& statistics = statistics_[call.layer];
    Uses& uses = uses_[call.layer];
    const bool is_node = op_hooks().node != nullptr;
    uses.shares =
        uses.shares || (op_hooks().in_compound && !is_node) || uses.names.size() > (is_node ? kMostNodes : kMostCalls);
    if (uses.shares) {
      uses.names.clear();
      statistics.uses.clear();
      return nullptr;
    }
    const std::string name = call.use();
    const auto place =
        static_cast<std::size_t>(std::find(uses.names.begin(), uses.names.end(), name) - uses.names.begin());
    if (place == uses.names.size()) {
      uses.names.push_back(name);
      if (place == 1) statistics.uses.push_back(copied_ranges(statistics));
      if (place > 0) statistics.uses.push_back(copied_ranges(empty_statistics(wanted_(*call.known))));
    }
    return statistics.uses.empty() ? nullptr : &statistics.uses[place];
  }

  static bool differ_in_range(const LayerStatistics& statistics) {
    constexpr float kAlike = 0.75F;
    return std::any_of(statistics.uses.begin(), statistics.uses.end(), [&](const LayerStatistics& use) {
      return input_peak(use).value_or(0) < kAlike * input_peak(statistics).value_or(0);
    });
  }

  // Neighbours are often alike, as crops of one photograph are, so the halves are runs and not alternate samples.
  void observe_halves(const LayerStatistics& statistics, const LayerGeometry& geometry, const Value& x) const {
    const auto [values, sample_axes] = by_channel(geometry, x);
    int axis = 0;
    while (axis < sample_axes && values.shape()[axis] < 2) ++axis;
    const bool is_middle = 2 * batch_ + 1 == batches_ && axis < sample_axes;
    const bool is_uneven = batches_ == 2 && axis == 0 && sample_axes > 0;  // the second batch may be short
    if (!is_middle && !is_uneven)
      return statistics.halves[2 * batch_ / batches_]->observe(values, first_axes(sample_axes));
    const std::int64_t extent = values.shape()[axis], first = extent / 2;
    statistics.halves[0]->observe(values.viewed(values.layout.narrowed(axis, 0, first, 1)), first_axes(sample_axes));
    statistics.halves[1]->observe(values.viewed(values.layout.narrowed(axis, first, extent - first, 1)),
                                  first_axes(sample_axes));
  }

  LayerIndex& index_;
  FunctionRef<StatisticsWanted(const Layer&)> wanted_;
  std::size_t batches_, batch_ = 0;
  Tensor mask_;
  std::vector<LayerStatistics> statistics_;
  std::vector<Uses> uses_;
};

}  // namespace

Tensor mask_over(const LayerGeometry& geometry, const Shape& x, const Tensor& mask) {
  const AxisMask channels = geometry.slides() ? 0b10U : geometry.dynamic_axes(x.rank());
  const auto axis_of = [&](std::int64_t extent, int other) {
    for (int axis = 0; axis < x.rank(); ++axis) {
      if (axis != other && x[axis] == extent && (channels >> axis & 1U) == 0) return axis;
    }
    return -1;
  };
  Shape shape;
  while (shape.rank() < x.rank()) shape.push_back(1);
  const int samples = axis_of(mask.size(0), -1), positions = axis_of(mask.size(1), samples);
  if (samples >= 0 && positions >= 0) {
    shape[samples] = mask.size(0);
    shape[positions] = mask.size(1);
    return reshape(samples < positions ? mask : transpose(mask, 0, 1), shape);
  }
  const int merged = axis_of(mask.numel(), -1);
  if (merged < 0) return {};
  shape[merged] = mask.numel();
  return reshape(mask, shape);
}

StatisticsWanted StatisticsWanted::by(const LayerSettings& settings) {
  const bool histogram = settings.has_static_input() && RangeMethod{settings.activation_range}.needs_histogram();
  const bool smoothing = settings.repairs.smoothing;
  return {settings.has_static_input() && !smoothing,
          histogram && !smoothing,
          smoothing,
          histogram && smoothing,
          settings.corrects_bias(),
          settings.passes_bytes};
}

StatisticsWanted& StatisticsWanted::operator|=(const StatisticsWanted& other) {
  return *this = {range || other.range,
                  histogram || other.histogram,
                  channel_ranges || other.channel_ranges,
                  channel_histograms || other.channel_histograms,
                  moments || other.moments,
                  result || other.result};
}

std::vector<LayerStatistics> gather_statistics(Module& model, LayerIndex& index, const Dataset& data,
                                               FunctionRef<StatisticsWanted(const Layer&)> wanted) {
  if (data.empty()) fail("calibrate: the dataset has no batches");
  StatisticsGatherer gatherer(index, wanted, data.size());
  const auto observe = [&](const LayerCall& call) {
    gatherer.observe(call);
    return gatherer.observe_result(call);
  };

  const AsideScope aside;
  const TrainingOverride in_eval(false);
  index.unseal();
  std::vector<std::size_t> untaken;
  for (std::size_t layer = 0; layer < index.size(); ++layer) {
    if (index[layer].untaken) untaken.push_back(layer);
    index.set_untaken(layer, false);
  }
  Feed feed(model, data);
  CallCounts counts(model, index);
  for (std::size_t number = 0; number < data.size(); ++number) {
    const Batch batch = feed.batch(number);
    gatherer.start_batch(number, feed.real_positions(batch));
    {
      const LayerScope scope(index, observe);
      feed.carry(model.call(batch.inputs));
      counts.add(batch.inputs, scope);
    }
    drain();
  }
  for (const std::size_t layer : untaken) index.set_untaken(layer, !gatherer.has_reached(layer));
  add_untaken_layers(index, model);
  index.seal_branches();
  return gatherer.finish([&](std::size_t layer, std::size_t calls) { return counts.is_always(layer, calls); });
}

std::optional<float> input_peak(const LayerStatistics& statistics) {
  const RangeStatistics* seen = statistics.input != nullptr ? statistics.input.get() : statistics.channels.get();
  if (seen == nullptr || seen->batches() == 0) return std::nullopt;
  return seen->peak();
}

InputHistogram input_histogram(const LayerStatistics& statistics, std::size_t most_bins) {
  if (statistics.input == nullptr || statistics.input->batches() == 0) return {};
  const Distribution values = statistics.input->read().distribution(0);
  if (values.bins.empty()) return {};
  const std::int32_t first = values.bins.front().index;
  const auto span = static_cast<std::size_t>(values.bins.back().index - first);
  const std::size_t merged = span / std::max<std::size_t>(most_bins, 1) + 1;
  InputHistogram histogram{first * values.width, values.width * static_cast<double>(merged),
                           std::vector<std::int64_t>(span / merged + 1)};
  for (const Distribution::Bin& bin : values.bins) {
    histogram.counts[static_cast<std::size_t>(bin.index - first) / merged] += static_cast<std::int64_t>(bin.count);
  }
  return histogram;
}

InputClipping input_clipping(const LayerStatistics& statistics, const IntegerForm& form) {
  const bool smoothed = form.input_factors.defined();
  const RangeStatistics* seen = smoothed ? statistics.channels.get() : statistics.input.get();
  if (form.input.mode != InputQuantization::Mode::fixed || seen == nullptr || seen->count() == 0) return {};
  const Distribution values =
      smoothed ? seen->read().distribution(form.input_factors.to_vector()) : seen->read().distribution(0);
  const auto scale = form.input.grid.scale.item<double>();
  const auto zero = form.input.grid.zero.item<double>();
  const double lo = (form.input.codes.lo - zero) * scale;
  const double hi = (form.input.codes.hi - zero) * scale;
  return {lo, hi, values.count_outside(lo - scale * 0.501, hi + scale * 0.501) / values.total()};
}

}  // namespace torshq::detail
