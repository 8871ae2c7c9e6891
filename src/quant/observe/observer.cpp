#include "quant/observe/observer.hpp"

#include <limits>

#include "formats/blocks.hpp"
#include "formats/number_format.hpp"
#include "quant/layer_index.hpp"
#include "quant/observe/range_statistics.hpp"
#include "tensor/lowering.hpp"

namespace torshq {
namespace detail {
namespace {

RangeStatistics::Options checked_observer_options(const ObserverConfig& config) {
  if (config.scheme.is_float()) fail("Observer: float32 has no range to observe");
  if (is_searched(config.scheme))
    fail("Observer: ", config.scheme.name(), " has no range; it is for a layer's weights");
  if (config.calibration_batches < 1) {
    fail("Observer: calibration_batches must be at least 1, not ", config.calibration_batches);
  }
  if (!(config.momentum > 0 && config.momentum <= 1)) {
    fail("Observer: the momentum must be above 0 and at most 1, not ", config.momentum);
  }
  require_percentile("Observer", config.percentile);
  const bool histogram = RangeMethod{config.range}.needs_histogram() && is_scaled_by_range(config.scheme);
  constexpr int kBinsByGranularity[] = {Distribution::kFineBins, RangeStatistics::kChannelBins,
                                        RangeStatistics::kGroupBins};
  return {histogram ? kBinsByGranularity[static_cast<int>(config.scheme.granularity())] : 0, false, config.momentum};
}

}  // namespace
}  // namespace detail

struct Observer::State {
  explicit State(const ObserverConfig& given) : config(given), statistics(detail::checked_observer_options(given)) {}

  void require_same_blocks(const char* op, const Shape& other_block, const Shape& other_grid) const {
    if (statistics.batches() == 0 || block.empty() || (block == other_block && grid == other_grid)) return;
    detail::fail(op, ": the scales of ", config.scheme.name(), " so far have shape ", grid,
                 ", but these would have shape ", other_grid);
  }

  void add_extents(const Shape& shape) {
    if (extents.rank() != shape.rank()) extents = shape;
    for (int axis = 0; axis < shape.rank(); ++axis) {
      if (extents[axis] != shape[axis]) extents[axis] = 0;
    }
  }

  void add_magnitudes(const detail::Value& rows) {
    const std::vector<float> values = detail::as_tensor(rows).to_vector();
    const auto length = static_cast<std::size_t>(rows.shape()[1]);
    magnitudes.resize(values.size() / length,
                      detail::magnitude_sums_for(config.scheme, detail::RangeStatistics::kChannelBins));
    for (std::size_t row = 0; row < magnitudes.size(); ++row) magnitudes[row].add({&values[row * length], length});
  }

  ObserverConfig config;
  detail::RangeStatistics statistics;
  std::vector<detail::MagnitudeSums> magnitudes;  // for binary and ternary codes, on the host
  Shape block, grid;
  Shape extents;  // of the batches; 0 on an axis where they differ
  std::int64_t values_given = 0;
};

bool QParams::operator==(const QParams& other) const {
  return scale == other.scale && zero_point == other.zero_point && qmin == other.qmin && qmax == other.qmax &&
         block == other.block && binary == other.binary;
}

Observer::Observer(const ObserverConfig& config) : state_(std::make_unique<State>(config)) {}
Observer::Observer(const Observer& other) : state_(std::make_unique<State>(*other.state_)) {}
Observer::~Observer() = default;

Observer& Observer::operator=(const Observer& other) {
  if (this != &other) state_ = std::make_unique<State>(*other.state_);
  return *this;
}

void Observer::observe(const Tensor& x) {
  const detail::Value& value = detail::value_of(x, "observe");
  detail::require_floating("observe", "x", value);
  if (value.numel() == 0) return;
  const Scheme& scheme = state_->config.scheme;
  const bool per_channel = scheme.granularity() == Scheme::Granularity::channel;
  const int axis = per_channel ? detail::checked_axis("observe", state_->config.axis, value.shape()) : 0;
  const Shape block = detail::Blocks::block_of(scheme, value.rank(), axis);
  const detail::Blocks blocks(value.shape(), block);
  state_->require_same_blocks("observe", block, blocks.grid_shape());

  const detail::DeferScope defer;
  {
    const detail::AsideScope aside;
    const detail::Value blocked = detail::value_of(blocks.split(x, std::numeric_limits<float>::quiet_NaN()));
    if (!detail::is_scaled_by_range(scheme)) state_->add_magnitudes(blocks.as_rows(blocked));
    state_->statistics.observe(blocked, blocks.shared_axes());
  }
  state_->block = block;
  state_->grid = blocks.grid_shape();
  state_->add_extents(value.shape());
  state_->values_given += value.numel();
  defer.finish();
}

void Observer::merge(const Observer& other) {
  const State theirs = *other.state_;
  const ObserverConfig& ours = state_->config;
  if (ours.scheme != theirs.config.scheme || ours.range != theirs.config.range) {
    detail::fail("Observer::merge: this one is ", ours.scheme.name(), " by ", range_name(ours.range), " and the other ",
                 theirs.config.scheme.name(), " by ", range_name(theirs.config.range));
  }
  if (theirs.statistics.batches() == 0) return;
  state_->require_same_blocks("Observer::merge", theirs.block, theirs.grid);
  state_->statistics.merge(theirs.statistics);
  for (std::size_t row = 0; row < state_->magnitudes.size(); ++row)
    state_->magnitudes[row].merge(theirs.magnitudes[row]);
  if (state_->magnitudes.empty()) state_->magnitudes = theirs.magnitudes;
  state_->block = theirs.block;
  state_->grid = theirs.grid;
  state_->add_extents(theirs.extents);
  state_->values_given += theirs.values_given;
}

const ObserverConfig& Observer::config() const { return state_->config; }

bool Observer::is_calibrated() const {
  return state_->statistics.batches() >= state_->config.calibration_batches && count() > 0;
}

std::int64_t Observer::count() const { return state_->statistics.count(); }
std::int64_t Observer::non_finite() const { return state_->values_given - count(); }

QParams Observer::qparams() const {
  const ObserverConfig& config = state_->config;
  if (!is_calibrated()) {
    detail::fail("Observer: not calibrated: it has seen ", state_->statistics.batches(), " of ",
                 config.calibration_batches, " batches, and ", count(), " finite values");
  }
  const detail::CodeRange codes = detail::CodeRange::of(config.scheme);
  const detail::RangeSummary summary = state_->statistics.read();
  std::vector<detail::Interval> ranges;
  for (std::size_t row = 0; row < summary.lo.size(); ++row) {
    ranges.push_back(state_->magnitudes.empty() ? summary.range(row, {config.range, config.percentile}, codes)
                                                : detail::sign_range(state_->magnitudes[row], config.scheme));
  }
  const detail::AsideScope aside;
  const detail::Bounds bounds = detail::upload_ranges(ranges, state_->grid, detail::device_state(Device::cpu()));
  return detail::qparams_of(detail::grid_for(bounds, codes), codes,
                            detail::Blocks::spelled_out(state_->block, state_->extents));
}

}  // namespace torshq
