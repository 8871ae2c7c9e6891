#include "base/error.hpp"
#include "cpu/core_kernels.hpp"
#include "cpu/isa/vector.hpp"

namespace torshq::detail {
namespace {

// Neighbouring pooled pixels of one row whose windows cover real elements in the same places.
struct PoolSpan {
  struct Tap {
    std::int64_t offset;  // from `image`, in elements
    std::int32_t place;   // in the window
  };
  void* image;  // x or dx
  void* pooled;
  void* places;
  std::int64_t pixels, channels;
  std::int64_t image_step;      // from one window to the next
  std::int64_t next_row_bytes;  // from a window to the one below
  const Tap* taps;
  std::int64_t tap_count;
  float divisor;
  bool wide_places;
  bool overwrites;  // the windows tile the image, so that a gradient need not be added to zeros
};

using PoolLoop = void (*)(const PoolSpan&);

}  // namespace
}  // namespace torshq::detail

#define TORSHQ_KERNEL_TEXT "cpu/pooling.inc"
#include "cpu/isa/each.inc"

namespace torshq::detail {
namespace {

// The real elements that a window covers along one axis.
struct PoolReach {
  std::int64_t start, count, step;
  std::int64_t first_place;
  std::int64_t counted;   // towards an average's divisor
  std::int64_t repeated;  // this window and those after it that are the same but for their start
};

class PoolingRun {
 public:
  PoolingRun(const Pooling& pooling, const KernelCall& call)
      : pooling_(pooling),
        team_(call.team),
        backward_(pooling.kind == Pooling::Kind::max_gradient || pooling.kind == Pooling::Kind::average_gradient),
        image_(backward_ ? call.outputs[0] : call.inputs[0]),
        pooled_(backward_ ? call.inputs[0] : call.outputs[0]) {
    const Span<Operand> with_places = backward_ ? call.inputs : call.outputs;
    if (with_places.size() > 1) places_ = with_places[1];
    common_.channels = image_.extent(3);
    common_.image_step = pooling.window.stride[1] * common_.channels;
    common_.next_row_bytes = pooling.window.stride[0] * image_.extent(2) * common_.channels *
                             static_cast<std::int64_t>(dtype_size(image_.dtype));
    common_.places = places_.data;
    common_.wide_places = places_.dtype == DType::i32;
    common_.overwrites = tiles(0) && tiles(1);
    loop_ = TORSHQ_DISPATCH(find_pool_loop)(pooling.kind, image_.dtype, common_);
    for (int axis = 0; axis < 2; ++axis) find_reaches(axis);
  }

  // Overlapping windows add to the same gradients, so one thread then takes a whole image.
  void run() const {
    const std::int64_t height = pooled_.extent(1), rows_per_item = backward_ && !common_.overwrites ? height : 1;
    if (pooled_.numel() == 0) return clear_rows(0, image_.extent(0) * image_.extent(1));
    const std::int64_t row_cost = pooled_.extent(2) * common_.channels * most_taps_ * 2;
    share_items(team_, pooled_.extent(0) * height / rows_per_item, rows_per_item * row_cost,
                [&](std::int64_t first, std::int64_t last, Scratch& scratch) {
                  auto* taps = scratch.take<PoolSpan::Tap>(most_taps_);
                  for (std::int64_t item = first; item < last; ++item) {
                    if (backward_ && !common_.overwrites) clear_rows(item * image_.extent(1), image_.extent(1));
                    for (std::int64_t row = item * rows_per_item; row < (item + 1) * rows_per_item; ++row)
                      run_row(row / height, row % height, taps);
                  }
                });
  }

 private:
  bool tiles(int axis) const {
    const Window& window = pooling_.window;
    if (pooling_.adaptive)
      return pooled_.extent(axis + 1) > 0 && image_.extent(axis + 1) % pooled_.extent(axis + 1) == 0;
    return window.size[axis] == window.stride[axis] && window.dilation[axis] == 1 &&
           pooled_.extent(axis + 1) * window.stride[axis] - window.padding[axis] >= image_.extent(axis + 1);
  }

  PoolReach reach_of(int axis, std::int64_t index) const {
    const std::int64_t extent = image_.extent(axis + 1), pooled = pooled_.extent(axis + 1);
    if (pooling_.adaptive) {
      const std::int64_t start = index * extent / pooled, count = divide_up((index + 1) * extent, pooled) - start;
      return {start, count, 1, 0, count, 1};
    }
    const Window& window = pooling_.window;
    const std::int64_t origin = index * window.stride[axis] - window.padding[axis], step = window.dilation[axis];
    const auto taps_before = [&](std::int64_t end) {
      return std::clamp<std::int64_t>(divide_up(end - origin, step), 0, window.size[axis]);
    };
    const std::int64_t first = taps_before(0), count = taps_before(extent) - first;
    return {origin + first * step,
            count,
            step,
            first,
            pooling_.counts_padding ? taps_before(extent + window.padding[axis]) : count,
            1};
  }

  void find_reaches(int axis) {
    const std::int64_t count = pooled_.extent(axis + 1);
    PoolReach* reaches = reaches_[axis] = team_.scratch().take<PoolReach>(count);
    std::int64_t widest = 0;
    for (std::int64_t index = count - 1; index >= 0; --index) {
      PoolReach& reach = reaches[index] = reach_of(axis, index);
      widest = std::max(widest, reach.count);
      if (index + 1 == count || pooling_.adaptive) continue;
      const PoolReach& next = reaches[index + 1];
      if (next.first_place == reach.first_place && next.count == reach.count && next.counted == reach.counted)
        reach.repeated += next.repeated;
    }
    most_taps_ *= widest;
  }

  void clear_rows(std::int64_t first, std::int64_t count) const {
    const std::int64_t length = image_.extent(2) * common_.channels;
    std::fill_n(image_.as<float>() + first * length, count * length, 0.0F);
  }

  static void* element_of(const Operand& operand, std::int64_t position) {
    return operand.present() ? operand.as<std::byte>() + static_cast<std::size_t>(position) * dtype_size(operand.dtype)
                             : nullptr;
  }

  void run_row(std::int64_t image, std::int64_t row, PoolSpan::Tap* taps) const {
    const std::int64_t width = image_.extent(2), pooled_width = pooled_.extent(2);
    const PoolReach& down = reaches_[0][row];
    PoolSpan span = common_;
    span.taps = taps;
    for (std::int64_t column = 0; column < pooled_width; column += span.pixels) {
      const PoolReach& across = reaches_[1][column];
      span.tap_count = 0;
      for (std::int64_t y = 0; y < down.count; ++y) {
        for (std::int64_t x = 0; x < across.count; ++x) {
          const std::int64_t place = (down.first_place + y) * pooling_.window.size[1] + across.first_place + x;
          taps[span.tap_count++] = {(y * down.step * width + x * across.step) * span.channels,
                                    static_cast<std::int32_t>(place)};
        }
      }
      const std::int64_t position = ((image * pooled_.extent(1) + row) * pooled_width + column) * span.channels;
      span.image = element_of(image_, ((image * image_.extent(1) + down.start) * width + across.start) * span.channels);
      span.pooled = element_of(pooled_, position);
      span.places = element_of(places_, position);
      span.pixels = across.repeated;
      span.divisor = static_cast<float>(down.counted * across.counted);
      loop_(span);
    }
  }

  const Pooling& pooling_;
  const Team& team_;
  bool backward_;
  Operand image_, pooled_, places_;
  PoolSpan common_{};
  PoolLoop loop_ = nullptr;
  PoolReach* reaches_[2] = {};
  std::int64_t most_taps_ = 1;
};

}  // namespace

void run_pooling(const Pooling& pooling, const KernelCall& call) {
  const Operand& x = call.inputs[0];
  if (pooling.kind != Pooling::Kind::average || x.dtype != DType::u8) return PoolingRun(pooling, call).run();
  const std::int64_t pixels = x.extent(1) * x.extent(2), channels = x.extent(3);
  const auto average = TORSHQ_DISPATCH(average_codes);
  share_items(
      call.team, x.extent(0), pixels * channels, [&](std::int64_t first, std::int64_t last, Scratch& /*unused*/) {
        for (std::int64_t image = first; image < last; ++image) {
          average(x.as<std::uint8_t>() + image * pixels * channels, pixels, channels, *call.inputs[1].as<float>(),
                  *call.inputs[2].as<float>(), call.outputs[0].as<float>() + image * channels);
        }
      });
}

}  // namespace torshq::detail
