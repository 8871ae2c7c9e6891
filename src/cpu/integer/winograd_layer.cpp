// A 3x3 convolution by Winograd's F(4x4, 3x3), with a quarter of the multiplications. On integers it is exact: the
// transformed bytes fit 16 bits, and what the sums lose by wrapping is not needed while they are below 2^25.
//
// Weights are transformed as they are needed, which costs as much as three tiles do, and no memory that lasts.
#include <cstring>

#include "cpu/integer/block_kernels.hpp"

namespace torshq::detail {
namespace {

class WinogradLayer {
 public:
  WinogradLayer(const IntegerLayer& layer, const KernelCall& call, const LayerInput& input, const CodePanels& weights,
                const WinogradRoute& route)
      : route_(route),
        input_(input),
        weights_(weights),
        window_(layer.window),
        x_(call.inputs[IntegerLayer::kX]),
        y_(call.outputs[call.outputs[Epilogue::kValues].present() ? Epilogue::kValues : Epilogue::kCodes]),
        channels_(x_.extent(3)),
        down_(divide_up(y_.extent(1), 4)),
        across_(divide_up(y_.extent(2), 4)),
        tiles_(y_.extent(0) * down_ * across_),
        blocks_(divide_up(y_.extent(3), route.block_columns)),
        // A pair-safe pair of products is within 255 * 128, and so is any one product. 9 * 114 of those fit.
        passes_(divide_up(channels_, weights.any_has(PackedLayout::kPairsOverflow) ? 96 : 2 * kWinogradPairs)),
        pass_channels_(std::min(channels_, round_up(divide_up(channels_, passes_), 32))),
        parts_(parts_for(call.team.size())) {}

  // In multiply-adds of bytes. The transforms' costs were measured.
  bool saves_time() const {
    const auto cost = [](std::int64_t count, double each) { return static_cast<double>(count) * each; };
    const std::int64_t columns = std::int64_t{weights_.count} * kPanelRows;
    const double products = cost((tiles_ + 3 * parts_) * channels_ * columns, route_.has_dot_product ? 72 : 48);
    const double transforms = cost(tiles_ * blocks_ * channels_, 300) + cost(tiles_ * passes_ * columns, 700);
    return products + transforms / (route_.has_dot_product ? 1 : 3) < cost(input_.rows() * channels_ * columns, 9);
  }

  void run(const BoundEpilogue& epilogue, const Team& team) const {
    team.run(parts_ * blocks_, [&](std::int64_t index, Scratch& scratch) {
      const std::int64_t part = index / blocks_;
      run_task(tiles_ * part / parts_, tiles_ * (part + 1) / parts_, index % blocks_ * route_.block_columns, epilogue,
               scratch);
    });
  }

 private:
  struct Place {
    std::int64_t image, top, left;  // among the results
  };

  // Each task transforms its own weights, so there are few. With several passes, its sums wait in the cache.
  std::int64_t parts_for(int threads) const {
    std::int64_t parts = divide_up(tiles_, (passes_ > 1 ? 8 : 16) * kWinogradStrip);
    while (parts * blocks_ % threads != 0 && parts * blocks_ < 4 * threads && parts * kWinogradStrip < tiles_) ++parts;
    return parts;
  }

  Place place_of(std::int64_t tile) const {
    return {tile / across_ / down_, tile / across_ % down_ * 4, tile % across_ * 4};
  }

  // Calls visit(place, first, count) for each run of a strip's tiles that lie side by side.
  template <class Visit>
  void for_each_run(std::int64_t first_tile, int count, const Visit& visit) const {
    for (int done = 0; done < count;) {
      const Place place = place_of(first_tile + done);
      const auto run = static_cast<int>(std::min<std::int64_t>(count - done, across_ - place.left / 4));
      visit(place, done, run);
      done += run;
    }
  }

  void transform_run(const WinogradBlock& block, const Place& place, int first, int count,
                     std::uint8_t* padding) const {
    const std::int64_t height = x_.extent(1), width = x_.extent(2), top = place.top - window_.padding[0];
    const std::uint8_t* const image = x_.as<const std::uint8_t>() + place.image * height * width * channels_;
    std::fill_n(padding + block.first_channel, block.channels, static_cast<std::uint8_t>(input_.zero_of(place.image)));
    for (int tile = 0; tile < count; ++tile) {
      const std::int64_t left = place.left + 4 * tile - window_.padding[1];
      WinogradPixels pixels;
      for (int y = 0; y < 6; ++y) {
        const std::int64_t end = top + y >= 0 && top + y < height ? width : 0, line = (top + y) * width + left;
        TORSHQ_UNROLL
        for (int x = 0; x < 6; ++x)
          pixels[y][x] = left + x >= 0 && left + x < end ? image + (line + x) * channels_ : padding;
      }
      route_.transform_tile(block, pixels, first + tile);
    }
  }

  void finish_run(const BoundEpilogue& epilogue, const Place& place, int count, const std::int32_t* sums,
                  std::int64_t column, const float* scales) const {
    const std::int64_t height = y_.extent(1), width = y_.extent(2), columns = y_.extent(3);
    const float input_scale = input_.scale_of(place.image);
    for (std::int64_t y = place.top; y < std::min(height, place.top + 4); ++y, sums += kWinogradLineStride) {
      const std::int64_t pixel = (place.image * height + y) * width + place.left;
      finish_products(epilogue, {nullptr, kBlockColumns, std::min<std::int64_t>(4 * count, width - place.left),
                                 std::min<std::int64_t>(route_.block_columns, columns - column), column,
                                 pixel * columns + column, columns, sums, scales, &input_scale});
    }
  }

  void run_task(std::int64_t first, std::int64_t last, std::int64_t column, const BoundEpilogue& epilogue,
                Scratch& scratch) const {
    const std::int64_t panel = column / kPanelRows;
    const auto panels =
        static_cast<int>(std::min<std::int64_t>(route_.block_columns / kPanelRows, weights_.count - panel));
    WinogradBlock block{
        {*weights_.layout, weights_.codes, panel, panels}, 0, pass_channels_, nullptr, nullptr, nullptr};
    block.weights = scratch.take<std::int32_t>(kWinogradPositions * block.position_stride());
    block.inputs = scratch.take<std::int32_t>(kWinogradPositions * kWinogradInputStride);
    block.products = scratch.take<std::int32_t>(kWinogradStrip * (kWinogradPositions + 1) * route_.block_columns);
    const std::int64_t kept_stride = passes_ > 1 ? 4 * kWinogradLineStride : 0;
    auto* const all_sums =
        scratch.take<std::int32_t>((last - first - 1) / kWinogradStrip * kept_stride + 4 * kWinogradLineStride);
    auto* const padding = scratch.take<std::uint8_t>(channels_);
    float scales[kBlockColumns];
    std::memcpy(scales, block.panels.scales, sizeof(float) * kPanelRows * static_cast<std::size_t>(panels));

    for (; block.first_channel < channels_; block.first_channel += pass_channels_) {
      block.channels = std::min(pass_channels_, channels_ - block.first_channel);
      route_.transform_weights(block);
      for (std::int64_t tile = first; tile < last; tile += kWinogradStrip) {
        const auto count = static_cast<int>(std::min<std::int64_t>(kWinogradStrip, last - tile));
        for_each_run(tile, count,
                     [&](const Place& place, int at, int run) { transform_run(block, place, at, run, padding); });
        route_.multiply(block, count, 0);
        for_each_run(tile, count, [&](const Place& place, int at, int run) {
          std::int32_t* const sums =
              all_sums + (passes_ > 1 ? (tile - first) / kWinogradStrip * kept_stride + 4 * at * kBlockColumns : 0);
          const int lift = -input_.zero_of(place.image);
          for (int next = 0; next < run; ++next)
            route_.collect_tile(block, at + next, lift, sums + 4 * next * kBlockColumns);
          if (block.first_channel + block.channels == channels_) finish_run(epilogue, place, run, sums, column, scales);
        });
      }
    }
  }

  const WinogradRoute& route_;
  const LayerInput& input_;
  const CodePanels& weights_;
  const Window& window_;
  const Operand &x_, &y_;
  std::int64_t channels_, down_, across_, tiles_, blocks_, passes_, pass_channels_, parts_;
};

}  // namespace

bool run_winograd_layer(const IntegerLayer& layer, const KernelCall& call, const LayerInput& input,
                        const CodePanels& weights, const WinogradRoute& route) {
  const PackedLayout& layout = *weights.layout;
  const Window& window = layer.window;
  if (route.multiply == nullptr || !layer.convolution || layer.matrix.conv_groups != 1) return false;
  for (int axis = 0; axis < 2; ++axis) {
    if (window.size[axis] != 3 || window.stride[axis] != 1 || window.dilation[axis] != 1) return false;
  }
  if (layout.bits != 8 || layout.level_bits != 0 || layout.grouped || layout.spans_per_group > 1 || layout.depth == 0 ||
      layout.depth % (9 * 16) != 0 || weights.any_has(PackedLayout::kHasZeros)) {
    return false;
  }
  const WinogradLayer winograd(layer, call, input, weights, route);
  if (!winograd.saves_time()) return false;
  winograd.run(BoundEpilogue(layer.epilogue, call), call.team);
  return true;
}

}  // namespace torshq::detail
