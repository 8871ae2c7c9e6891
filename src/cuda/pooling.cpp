// Pooling: a thread for a few channels of each pixel written. Gradients gather, so they need no atomic sums.
#include "cuda/lower.hpp"

namespace torshq::detail::gpu {
namespace {

constexpr char kPoolingCode[] = R"cuda(
// One axis: `pixels` places, pooled into `windows`.
template <class Shape>
struct Side {
  i64 pixels, windows;
  static constexpr int kStep = kAdaptive ? 1 : Shape::dilation;

  int start(int window) const {
    return kAdaptive ? window * pixels / windows : window * Shape::stride - Shape::padding;
  }
  int taps(int window) const {
    return kAdaptive ? ((window + 1) * pixels + windows - 1) / windows - start(window) : Shape::size;
  }
  bool holds(int place) const { return u32(place) < u32(pixels); }
  int divisor(int window) const {
    if (kAdaptive) return taps(window);
    const int margin = kCountsPadding ? Shape::padding : 0;
    int count = 0;
    for (int tap = 0; tap < Shape::size; ++tap) {
      count += u32(start(window) + tap * kStep + margin) < pixels + 2 * margin;
    }
    return count;
  }

  // visit(tap, place) for the real places of a window.
  template <class Visit>
  void each_place(int window, Visit visit) const {
    const int first = start(window), count = taps(window);
    for (int tap = 0; tap < count; ++tap) {
      if (holds(first + tap * kStep)) visit(tap, first + tap * kStep);
    }
  }
  // visit(tap, window) for the windows that cover a place.
  template <class Visit>
  void each_window(int place, Visit visit) const {
    const int beyond = place + Shape::padding - (Shape::size - 1) * kStep;
    const int first = kAdaptive ? place * windows / pixels : (max(beyond, 0) + Shape::stride - 1) / Shape::stride;
    const int last = kAdaptive ? ((place + 1) * windows - 1) / pixels
                               : min((place + Shape::padding) / Shape::stride, int(windows) - 1);
    for (int window = first; window <= last; ++window) {
      const int distance = place - start(window);
      if (distance % kStep == 0) visit(distance / kStep, window);
    }
  }
};

__forceinline__ void run(const Arguments& p) {
  const Index written = thread_number<Index>() * kWidth;
  if (written >= p.count) return;
  Index image = written;
  const Index channel = peel(image, p.channels);
  const int x = peel(image, p.written_width), y = peel(image, p.written_height);
  const Side<Down> down{i64(p.height), i64(p.pooled_height)};
  const Side<Across> across{i64(p.width), i64(p.pooled_width)};
  // visit(place in the window, row, column, offset) for each pixel that this one depends on.
  const auto each_source = [&](auto visit) {
    const Index height = kGradient ? p.pooled_height : p.height, width = kGradient ? p.pooled_width : p.width;
    const auto along = [](const auto& side, int place, auto inner) {
      kGradient ? side.each_window(place, inner) : side.each_place(place, inner);
    };
    along(down, y, [&](int tap_y, int row) {
      along(across, x, [&](int tap_x, int column) {
        visit(tap_y * Across::size + tap_x, row, column,
              ((image * height + row) * width + column) * Index(p.channels.value) + channel);
      });
    });
  };

  Pack<Element, kWidth> result = {};
  Pack<Place, kWidth> winners = {};
  bool first = true;
  each_source([&](int tap, int row, int column, Index offset) {
    const auto values = load<kWidth, true>(p.source + offset);
    if (kMax && kGradient) winners = load<kWidth, true>(p.places + offset);
    const f32 divisor = !kMax && kGradient ? down.divisor(row) * across.divisor(column) : 1;
    for (int i = 0; i < kWidth; ++i) {
      const Element value = values.at[i], best = result.at[i];
      if (!kMax) {
        result.at[i] += value / divisor;
      } else if (kGradient) {
        if (winners.at[i] == tap) result.at[i] += value;
      } else if (first || (best == best && !(value <= best))) {
        result.at[i] = value;
        winners.at[i] = tap;
      }
    }
    first = false;
  });
  if (!kMax && !kGradient) {
    for (Element& sum : result.at) sum /= f32(down.divisor(y) * across.divisor(x));
  }
  store<true>(p.target + written, result);
  if (kMax && !kGradient && p.has_places) store<true>(p.places + written, winners);
}
)cuda";

}  // namespace

void lower(const Pooling& pooling, KernelLowering& lowering) {
  const bool max = pooling.kind == Pooling::Kind::max || pooling.kind == Pooling::Kind::max_gradient;
  const bool gradient = pooling.kind == Pooling::Kind::max_gradient || pooling.kind == Pooling::Kind::average_gradient;
  const View& source = lowering.inputs[0];
  const View& target = lowering.outputs[0];
  const std::vector<View>& with_places = gradient ? lowering.inputs : lowering.outputs;
  const View places = max && with_places.size() > 1 ? with_places[1] : View{};
  const View& image = gradient ? target : source;
  const View& pooled = gradient ? source : target;
  const bool in_fours =
      target.extent(3) % 4 == 0 && is_aligned(source, 4) && is_aligned(target, 4) && is_aligned(places, 4);
  const std::int64_t width = in_fours ? 4 : 1;

  LaunchList draft = lowering.draft(gradient ? "pool_gradient" : "pool");
  draft.fixed("kMax", max);
  draft.fixed("kGradient", gradient);
  draft.fixed("kAdaptive", pooling.adaptive);
  draft.fixed("kCountsPadding", pooling.counts_padding);
  draft.fixed("kWidth", width);
  draft.alias("Down", axis_type(pooling.window, 0));
  draft.alias("Across", axis_type(pooling.window, 1));
  draft.alias("Element", device_type(source.dtype));
  draft.alias("Place", device_type(places.present() ? places.dtype : DType::i32));
  draft.index("count", target.numel());
  draft.index("height", image.extent(1));
  draft.index("width", image.extent(2));
  draft.index("pooled_height", pooled.extent(1));
  draft.index("pooled_width", pooled.extent(2));
  draft.divisor("written_height", target.extent(1));
  draft.divisor("written_width", target.extent(2));
  draft.divisor("channels", target.extent(3));
  draft.pointer("source", source);
  draft.pointer("target", target);
  draft.pointer("places", places, "Place");
  draft.code(kPoolingCode);
  lowering.add(draft.finish_for(target.numel() / width));
}

}  // namespace torshq::detail::gpu
