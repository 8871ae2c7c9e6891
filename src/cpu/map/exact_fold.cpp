// Folds in the one order that Map::exact defines.
#include <algorithm>
#include <cstring>

#include "cpu/core_kernels.hpp"
#include "cpu/map/plan.hpp"

namespace torshq::detail {
namespace {

// The running results of one output over a strip of columns, as [lanes, width]. They are doubles for a float sum or
// product, and otherwise a register. Lanes that no element reaches would change nothing, and are left out.
class LaneTotals {
 public:
  LaneTotals(const MapPlan::FoldedOutput& folded, double* totals, int lanes, int width)
      : output_(*folded.output),
        fold_(folded.fold),
        widens_(output_.dtype == DType::f32 && (fold_ == Fold::sum || fold_ == Fold::product)),
        totals_(totals),
        lanes_(lanes),
        width_(width) {}

  // Whole rows, from row `first` on.
  void take(const std::byte* terms, std::int64_t first, int rows) const {
    const int lane = static_cast<int>(first % kSumLanes);
    if (widens_ && first == 0) std::fill_n(totals_, lanes_ * width_, fold_ == Fold::sum ? 0.0 : 1.0);
    const auto* reals = reinterpret_cast<const float*>(terms);
    if (widens_ && fold_ == Fold::sum)
      return add_to_doubles(totals_ + lane * width_, reals, rows * width_, (kSumLanes - lane) * width_);
    for (int row = 0; row < rows; row += kSumLanes) {
      const int count = std::min(rows - row, kSumLanes) * width_;
      if (widens_) {
        for (int at = 0; at < count; ++at) totals_[lane * width_ + at] *= double{reals[row * width_ + at]};
      } else if (first + row < kSumLanes) {
        std::memcpy(register_at(lane), terms, static_cast<std::size_t>(count * lane_size(output_.dtype)));
      } else {
        combine(lane, terms + row * width_ * lane_size(output_.dtype), count);
      }
    }
  }

  // `spare` has room for the lanes as floats.
  void finish(std::int64_t position, float* spare) const {
    if (widens_) narrow_doubles(spare, totals_, lanes_ * width_);
    auto* const lanes_data = widens_ ? reinterpret_cast<std::byte*>(spare) : static_cast<std::byte*>(register_at(0));
    for (int half = kSumLanes / 2, lanes = lanes_; half > 0; lanes = std::min(lanes, half), half /= 2) {
      if (lanes <= half) continue;
      combining_loop(fold_, output_.dtype)(lanes_data, lanes_data,
                                           lanes_data + half * width_ * lane_size(output_.dtype), nullptr,
                                           (lanes - half) * width_, {});
    }
    void* const results = output_.as<std::byte>() + static_cast<std::size_t>(position) * dtype_size(output_.dtype);
    store_loop(output_.dtype)(results, lanes_data, nullptr, nullptr, width_, {});
  }

 private:
  void* register_at(int lane) const {
    return reinterpret_cast<std::byte*>(totals_) + lane * width_ * lane_size(output_.dtype);
  }
  void combine(int lane, const void* others, int count) const {
    combining_loop(fold_, output_.dtype)(register_at(lane), register_at(lane), others, nullptr, count, {});
  }

  const Operand& output_;
  Fold fold_;
  bool widens_;
  double* totals_;
  int lanes_, width_;
};

}  // namespace

// A unit of work is a strip of columns of one value of `outer`, or as many whole values as fit in a block.
void run_exact_folds(const Map& map, const MapPlan& plan, const Team& team) {
  const std::int64_t strips = divide_up(map.inner, kMapBlock), strip = std::min<std::int64_t>(map.inner, kMapBlock);
  const std::int64_t batch = std::max<std::int64_t>(kMapBlock / (map.reduced * map.inner), 1);
  const int lanes = static_cast<int>(std::min<std::int64_t>(map.reduced, kSumLanes));
  // A power of two, so that a block is whole turns of the lanes, or lies within one.
  std::int64_t block_rows = kMapBlock;
  while (block_rows * strip > kMapBlock) block_rows /= 2;
  if (batch > 1) block_rows = map.reduced;

  const auto run_units = [&](std::int64_t first, std::int64_t last, Scratch& scratch) {
    MapMachine machine(plan, scratch, batch * block_rows * map.inner);
    auto* const totals = scratch.take<double>(plan.folds.size() * kSumLanes * strip);
    auto* const spare = scratch.take<float>(kSumLanes * strip);
    for (std::int64_t unit = first; unit < last; ++unit) {
      const std::int64_t outer = unit / strips * batch, column = unit % strips * kMapBlock;
      const int groups = static_cast<int>(std::min(batch, map.outer - outer));
      const int width = static_cast<int>(std::min(strip, map.inner - column));
      for (std::int64_t row = 0; row < map.reduced; row += block_rows) {
        const int rows = static_cast<int>(std::min(block_rows, map.reduced - row));
        machine.run((outer * map.reduced + row) * map.inner + column, groups * rows * width);
        for (int place = 0; place < plan.folds.size(); ++place) {
          const MapPlan::FoldedOutput& folded = plan.folds[place];
          const LaneTotals own(folded, totals + place * kSumLanes * strip, lanes, width);
          const auto* terms = static_cast<const std::byte*>(machine.address(folded.slot));
          for (int group = 0; group < groups; ++group, terms += rows * width * lane_size(folded.output->dtype)) {
            own.take(terms, row, rows);
            if (row + rows == map.reduced) own.finish((outer + group) * map.inner + column, spare);
          }
        }
      }
    }
  };
  share_items(team, divide_up(map.outer, batch) * strips, batch * map.reduced * strip * (plan.cost_per_position() + 2),
              run_units);
}

}  // namespace torshq::detail
