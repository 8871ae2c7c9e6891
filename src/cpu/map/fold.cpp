// Maps with folded outputs. The order of a sum depends on the three extents alone, not on threads or instruction set.
//
// A block holds as many whole rows of `inner` as fit, or a strip of one long row. Up to kBlocksPerRound blocks are
// combined lane by lane; the rows of that result are folded by halves; and a float sum then goes on in doubles.
#include <algorithm>
#include <cstring>
#include <limits>

#include "cpu/core_kernels.hpp"
#include "cpu/map/plan.hpp"

namespace torshq::detail {
namespace {

constexpr int kBlocksPerRound = 16;

// The running results of one output over a strip of columns: doubles for a float sum, and otherwise a register.
class FoldTotals {
 public:
  static constexpr std::int64_t kElementSize = 8;

  explicit FoldTotals(const MapPlan::FoldedOutput& folded)
      : output_(*folded.output),
        size_(lane_size(output_.dtype)),
        widens_(folded.fold == Fold::sum && !in_integer_lane(output_.dtype)),
        combine_(combining_loop(folded.fold, output_.dtype)),
        fold_rows_(row_fold_loop(folded.fold, output_.dtype)),
        store_(store_loop(output_.dtype)) {}

  void combine(void* out, const void* a, const void* b, int count) const { combine_(out, a, b, nullptr, count, {}); }
  void copy(void* to, const void* from, int count) const {
    if (to != from) std::memcpy(to, from, static_cast<std::size_t>(count * size_));
  }

  // Folds `rows` rows of `width` into the start of `out`, which is a whole register and may be `in`.
  void collapse(std::byte* out, const std::byte* in, int rows, int width) const {
    if (width == 1) return fold_rows_(out, in, 1, rows);
    if (rows == 1) return copy(out, in, width);
    for (; rows > 1; rows -= rows / 2, in = out) {
      const int pairs = rows / 2 * width, kept = (rows - rows / 2) * width;
      combine(out, in, in + kept * size_, pairs);
      copy(out + pairs * size_, in + pairs * size_, kept - pairs);
    }
  }

  // The same for several consecutive groups of rows, whose results follow each other.
  void collapse_groups(std::byte* out, const std::byte* in, int groups, int rows, int width) const {
    if (width == 1) return fold_rows_(out, in, groups, rows);
    for (int group = 0; group < groups; ++group)
      collapse(out + group * width * size_, in + group * rows * width * size_, rows, width);
  }

  void add(void* totals, const void* terms, int width, bool first) const {
    if (!widens_) return first ? copy(totals, terms, width) : combine(totals, totals, terms, width);
    if (first) std::fill_n(static_cast<double*>(totals), width, 0.0);
    add_to_doubles(static_cast<double*>(totals), static_cast<const float*>(terms), width, width);
  }

  void merge(void* totals, const void* others, int width) const {
    if (!widens_) return combine(totals, totals, others, width);
    for (int at = 0; at < width; ++at) static_cast<double*>(totals)[at] += static_cast<const double*>(others)[at];
  }

  void store_register(std::int64_t position, const void* results, int count) const {
    store_(output_.as<std::byte>() + static_cast<std::size_t>(position) * dtype_size(output_.dtype), results, nullptr,
           nullptr, count, {});
  }

  void store_totals(std::int64_t position, const void* totals, int width) const {
    if (!widens_) return store_register(position, totals, width);
    float rounded[kMapBlock];
    for (int at = 0; at < width; ++at) rounded[at] = static_cast<float>(static_cast<const double*>(totals)[at]);
    store_register(position, rounded, width);
  }

 private:
  const Operand& output_;
  std::int64_t size_;
  bool widens_;
  MapLoop combine_;
  RowFoldLoop fold_rows_;
  MapLoop store_;
};

class FoldingMap {
 public:
  FoldingMap(const Map& map, const MapPlan& plan, const Team& team) : map_(map), plan_(plan), team_(team) {
    outputs_.reserve(team.scratch(), static_cast<std::size_t>(plan.folds.size()));
    for (const MapPlan::FoldedOutput& folded : plan.folds) outputs_.push(FoldTotals(folded));
  }

  void run() {
    if (map_.reduced * map_.inner <= kMapBlock) return run_whole_groups();
    // Few results would leave threads idle, so their rows are cut into segments.
    constexpr std::int64_t kEnoughUnits = 64, kLeastSegmentBlocks = 2 * kBlocksPerRound;
    const std::int64_t results = map_.outer * strips_, blocks = divide_up(map_.reduced, block_rows_);
    const std::int64_t wanted = divide_up(blocks, divide_up(kEnoughUnits, results));
    segment_rows_ = std::max(wanted, kLeastSegmentBlocks) * block_rows_;
    segments_ = divide_up(map_.reduced, segment_rows_);
    if (segments_ > 1) shared_totals_ = team_.scratch().take<std::byte>(results * segments_ * unit_bytes());

    const std::int64_t unit_cost = std::min(segment_rows_, map_.reduced) * strip_width_ * plan_.cost_per_position();
    share_items(team_, results * segments_, unit_cost,
                [&](std::int64_t first, std::int64_t last, Scratch& scratch) { run_units(first, last, scratch); });
    for (std::int64_t result = 0; segments_ > 1 && result < results; ++result)
      finish_result(result, shared_totals_ + result * segments_ * unit_bytes());
  }

 private:
  static constexpr std::int64_t kRegisterBytes = kMapBlock * FoldTotals::kElementSize;

  std::int64_t totals_bytes() const { return divide_up(strip_width_, 8) * 8 * FoldTotals::kElementSize; }
  std::int64_t unit_bytes() const { return outputs_.size() * totals_bytes(); }
  std::int64_t first_column(std::int64_t result) const { return result % strips_ * kMapBlock; }
  int width_of(std::int64_t result) const {
    return static_cast<int>(std::min(strip_width_, map_.inner - first_column(result)));
  }

  // Each block holds all the elements of one or more values of `outer`.
  void run_whole_groups() const {
    const int rows = static_cast<int>(map_.reduced), width = static_cast<int>(map_.inner);
    const std::int64_t batch = kMapBlock / (rows * width);
    share_items(team_, divide_up(map_.outer, batch), kMapBlock * (plan_.cost_per_position() + 4),
                [&](std::int64_t first, std::int64_t last, Scratch& scratch) {
                  MapMachine machine(plan_, scratch, kMapBlock);
                  auto* results = scratch.take<std::byte>(kRegisterBytes);
                  for (std::int64_t outer = first * batch; outer < last * batch; outer += batch) {
                    const int groups = static_cast<int>(std::min(batch, map_.outer - outer));
                    machine.run(outer * rows * width, groups * rows * width);
                    for (int place = 0; place < outputs_.size(); ++place) {
                      outputs_[place].collapse_groups(
                          results, static_cast<const std::byte*>(machine.address(plan_.folds[place].slot)), groups,
                          rows, width);
                      outputs_[place].store_register(outer * width, results, groups * width);
                    }
                  }
                });
  }

  // A unit is one segment of one strip of one value of `outer`.
  void run_units(std::int64_t first, std::int64_t last, Scratch& scratch) const {
    MapMachine machine(plan_, scratch, block_rows_ * map_.inner);
    auto* partials = scratch.take<std::byte>(outputs_.size() * kRegisterBytes);
    auto* own_totals = scratch.take<std::byte>(unit_bytes());
    for (std::int64_t unit = first; unit < last; ++unit) {
      const std::int64_t result = unit / segments_, first_row = unit % segments_ * segment_rows_;
      const std::int64_t last_row = std::min(map_.reduced, first_row + segment_rows_);
      std::byte* totals = segments_ > 1 ? shared_totals_ + unit * unit_bytes() : own_totals;
      for (std::int64_t row = first_row; row < last_row; row += kBlocksPerRound * block_rows_) {
        const int rows =
            run_round(machine, result, row, std::min(last_row, row + kBlocksPerRound * block_rows_), partials);
        for (int place = 0; place < outputs_.size(); ++place) {
          std::byte* partial = partials + place * kRegisterBytes;
          outputs_[place].collapse(partial, partial, rows, width_of(result));
          outputs_[place].add(totals + place * totals_bytes(), partial, width_of(result), row == first_row);
        }
      }
      if (segments_ == 1) finish_result(result, totals);
    }
  }

  // Combines the blocks of these rows lane by lane, and returns the number of rows in the partial results.
  int run_round(MapMachine& machine, std::int64_t result, std::int64_t first_row, std::int64_t last_row,
                std::byte* partials) const {
    const std::int64_t origin = result / strips_ * map_.reduced * map_.inner + first_column(result);
    const int width = width_of(result);
    for (std::int64_t row = first_row; row < last_row; row += block_rows_) {
      const int count = static_cast<int>(std::min(block_rows_, last_row - row)) * width;
      machine.run(origin + row * map_.inner, count);
      for (int place = 0; place < outputs_.size(); ++place) {
        std::byte* partial = partials + place * kRegisterBytes;
        const void* block = machine.address(plan_.folds[place].slot);
        row == first_row ? outputs_[place].copy(partial, block, count)
                         : outputs_[place].combine(partial, partial, block, count);
      }
    }
    return static_cast<int>(std::min(block_rows_, last_row - first_row));
  }

  void finish_result(std::int64_t result, std::byte* totals) const {
    for (const FoldTotals& output : outputs_) {
      for (std::int64_t segment = 1; segment < segments_; ++segment)
        output.merge(totals, totals + segment * unit_bytes(), width_of(result));
      output.store_totals(result / strips_ * map_.inner + first_column(result), totals, width_of(result));
      totals += totals_bytes();
    }
  }

  const Map& map_;
  const MapPlan& plan_;
  const Team& team_;
  ScratchList<FoldTotals> outputs_;
  std::int64_t strip_width_ = std::min<std::int64_t>(map_.inner, kMapBlock);
  std::int64_t strips_ = divide_up(map_.inner, kMapBlock);
  std::int64_t block_rows_ = kMapBlock / strip_width_;
  std::int64_t segment_rows_ = 0, segments_ = 1;
  std::byte* shared_totals_ = nullptr;
};

std::int64_t empty_integer_fold(Fold fold, DType type) {
  if (fold == Fold::sum || fold == Fold::product) return fold == Fold::product ? 1 : 0;
  const std::int64_t greatest = type == DType::i64   ? INT64_MAX
                                : type == DType::i32 ? INT32_MAX
                                : type == DType::u8  ? 255
                                : type == DType::i8  ? 127
                                                     : 1;
  return fold == Fold::min ? greatest : type == DType::u8 || type == DType::boolean ? 0 : -greatest - 1;
}

}  // namespace

void run_folding_map(const Map& map, const MapPlan& plan, const Team& team) { FoldingMap(map, plan, team).run(); }

void fill_empty_folds(const Map& map, const KernelCall& call) {
  for (std::size_t place = 0; place < call.outputs.size(); ++place) {
    const Operand& output = call.outputs[place];
    const Fold fold = map.program.stores[place].fold;
    if (fold == Fold::none || !output.present()) continue;
    const std::int64_t integer = empty_integer_fold(fold, output.dtype);
    auto real = static_cast<float>(integer);
    if (is_floating(output.dtype) && (fold == Fold::min || fold == Fold::max))
      real *= std::numeric_limits<float>::infinity();
    std::int64_t element = 0;
    store_loop(output.dtype)(&element, in_integer_lane(output.dtype) ? static_cast<const void*>(&integer) : &real,
                             nullptr, nullptr, 1, {});
    const std::int64_t count = map.outer * map.inner;
    Walk(&element, {{count}, {0}, 0}, output.dtype).read(0, count, output.data);
  }
}

}  // namespace torshq::detail
