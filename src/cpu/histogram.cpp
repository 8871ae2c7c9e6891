#include <cmath>

#include "base/error.hpp"
#include "cpu/core_kernels.hpp"
#include "cpu/isa/vector.hpp"
#include "cpu/walk.hpp"

namespace torshq::detail {
namespace {

constexpr int kHistogramBlock = 256, kHistogramTables = 4;

// With the extra bin, and padded so that a bin's counters do not lie a multiple of 4096 bytes apart.
constexpr std::int32_t histogram_table_length(std::int32_t bins) { return bins + 16; }

}  // namespace
}  // namespace torshq::detail

#define TORSHQ_KERNEL_TEXT "cpu/histogram.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {
namespace {

void carry_earlier_counts(const KernelCall& call, std::int64_t row, std::int64_t bins, std::int64_t* counts) {
  std::fill_n(counts, bins, 0);
  if (!call.inputs[Histogram::kEarlierCounts].present()) return;
  const std::int64_t* earlier = call.inputs[Histogram::kEarlierCounts].as<std::int64_t>() + row * bins;
  const double ratio = static_cast<double>(call.inputs[Histogram::kEarlierWidth].as<float>()[row]) /
                       static_cast<double>(call.inputs[Histogram::kWidth].as<float>()[row]);
  for (std::int64_t bin = 0; bin < bins; ++bin) {
    if (earlier[bin] == 0) continue;
    if (!(ratio >= 0 && ratio <= 1)) fail("histogram: the width of row ", row, " shrank, by a factor of ", ratio);
    const std::int64_t from_centre = bin - bins / 2;
    counts[static_cast<std::int64_t>(std::floor(static_cast<double>(from_centre) * ratio)) + bins / 2] += earlier[bin];
  }
}

// Adds the positions [first, last) of x to `counts`.
void count_positions(const Walk& x, std::int64_t first, std::int64_t last, float width, std::int32_t bins,
                     std::int64_t* counts, Scratch& scratch) {
  constexpr std::int64_t kMostPerPass = std::int64_t{1} << 31;  // the counters have 32 bits
  const Scratch::Frame frame(scratch);
  const std::int32_t length = histogram_table_length(bins);
  auto* counters = scratch.take<std::uint32_t>(std::int64_t{kHistogramTables} * length);
  auto* buffer = scratch.take<float>(kHistogramBlock);
  const auto count_block = TORSHQ_DISPATCH(count_values);
  while (first < last) {
    std::fill_n(counters, kHistogramTables * length, 0U);
    const std::int64_t end = std::min(last, first + kMostPerPass);
    for (; first < end; first += kHistogramBlock) {
      const int count = static_cast<int>(std::min<std::int64_t>(kHistogramBlock, end - first));
      count_block(static_cast<const float*>(x.view(first, count, buffer)), count, width, bins, counters);
    }
    for (std::int32_t bin = 0; bin < bins; ++bin) {
      for (int table = 0; table < kHistogramTables; ++table) counts[bin] += counters[table * length + bin];
    }
  }
}

}  // namespace

void run_histogram(const KernelCall& call) {
  constexpr std::int64_t kMostBins = 1 << 24, kLeastPart = 1 << 15;
  const Operand& output = call.outputs[0];
  const std::int64_t rows = output.extent(0), bins = output.extent(1), length = call.inputs[Histogram::kX].extent(1);
  if (bins > kMostBins) fail("histogram: ", bins, " bins are more than the limit of ", kMostBins);
  const Walk x(call.inputs[Histogram::kX]);
  // With fewer rows than threads, each row is counted in parts. The first goes straight to the output.
  const std::int64_t wanted = call.team.size() == 1 ? 1 : divide_up(2 * std::int64_t{call.team.size()}, rows);
  const std::int64_t parts = std::clamp<std::int64_t>(length / kLeastPart, 1, wanted),
                     part_length = divide_up(length, parts);
  auto* later_parts = call.team.scratch().take<std::int64_t>(rows * (parts - 1) * bins);
  const auto counts_of = [&](std::int64_t row, std::int64_t part) {
    return part == 0 ? output.as<std::int64_t>() + row * bins : later_parts + (row * (parts - 1) + part - 1) * bins;
  };
  share_items(
      call.team, rows * parts, 8 * (part_length + bins), [&](std::int64_t first, std::int64_t last, Scratch& scratch) {
        for (std::int64_t item = first; item < last; ++item) {
          const std::int64_t row = item / parts, part = item % parts;
          std::int64_t* counts = counts_of(row, part);
          part == 0 ? carry_earlier_counts(call, row, bins, counts) : static_cast<void>(std::fill_n(counts, bins, 0));
          count_positions(
              x, row * length + part * part_length, row * length + std::min(length, (part + 1) * part_length),
              call.inputs[Histogram::kWidth].as<float>()[row], static_cast<std::int32_t>(bins), counts, scratch);
        }
      });
  for (std::int64_t row = 0; row < rows; ++row) {
    for (std::int64_t part = 1; part < parts; ++part) {
      for (std::int64_t bin = 0; bin < bins; ++bin) counts_of(row, 0)[bin] += counts_of(row, part)[bin];
    }
  }
}

}  // namespace torshq::detail
