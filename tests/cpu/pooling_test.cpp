#include "support/map_builder.hpp"

namespace harness {
namespace {

using torshq::detail::Pooling;
using torshq::detail::Window;

struct PoolCase {
  Shape image;
  std::int64_t height, width;
  Window window;
  bool counts_padding = true, adaptive = false;

  Shape pooled() const { return {image[0], height, width, image[3]}; }
  Pooling kernel(Pooling::Kind kind) const { return {kind, window, counts_padding, adaptive}; }
};

struct Covered {
  std::vector<std::int64_t> elements, places;
  std::int64_t counted = 0;
};

Covered covered_along(const PoolCase& pool, int axis, std::int64_t index) {
  const std::int64_t extent = pool.image[axis + 1], pooled = pool.pooled()[axis + 1];
  const Window& window = pool.window;
  const std::int64_t start =
      pool.adaptive ? index * extent / pooled : index * window.stride[axis] - window.padding[axis];
  const std::int64_t size = pool.adaptive ? ((index + 1) * extent + pooled - 1) / pooled - start : window.size[axis];
  Covered covered;
  for (std::int64_t place = 0; place < size; ++place) {
    const std::int64_t at = start + place * window.dilation[axis];
    const bool real = at >= 0 && at < extent;
    if (real || (pool.counts_padding && at < extent + window.padding[axis])) ++covered.counted;
    if (!real) continue;
    covered.elements.push_back(at);
    covered.places.push_back(place);
  }
  return covered;
}

// For each pooled element, the image's elements in its window.
std::vector<Covered> all_windows(const PoolCase& pool) {
  std::vector<Covered> windows;
  const std::int64_t channels = pool.image[3];
  for (std::int64_t pixel = 0; pixel < pool.image[0] * pool.height * pool.width; ++pixel) {
    const Covered down = covered_along(pool, 0, pixel / pool.width % pool.height),
                  across = covered_along(pool, 1, pixel % pool.width);
    for (std::int64_t channel = 0; channel < channels; ++channel) {
      Covered& window = windows.emplace_back(Covered{{}, {}, down.counted * across.counted});
      for (std::size_t y = 0; y < down.elements.size(); ++y) {
        for (std::size_t x = 0; x < across.elements.size(); ++x) {
          const std::int64_t row = pixel / (pool.height * pool.width) * pool.image[1] + down.elements[y];
          window.elements.push_back((row * pool.image[2] + across.elements[x]) * channels + channel);
          window.places.push_back(down.places[y] * pool.window.size[1] + across.places[x]);
        }
      }
    }
  }
  return windows;
}

std::vector<PoolCase> windowed_cases() {
  return {{{9, 20, 28, 32}, 10, 14, {{2, 2}, {2, 2}}},
          {{2, 7, 9, 19}, 3, 4, {{2, 2}, {2, 2}}},  // a row and a column are left over
          {{2, 7, 9, 3}, 4, 5, {{2, 2}, {2, 2}}},   // the last windows hang over the edge
          {{3, 9, 12, 41}, 5, 6, {{3, 3}, {2, 2}, {1, 1}}},
          {{2, 8, 5, 5}, 5, 5, {{3, 2}, {2, 1}, {1, 1}, {1, 2}}, false},
          {{1, 6, 8, 1}, 4, 3, {{3, 4}, {2, 4}, {1, 2}}},
          {{1, 18, 21, 2}, 2, 2, {{17, 20}, {1, 1}}}};  // more than 256 places
}

template <class T>
void check_max_pooling(const PoolCase& pool, const std::vector<T>& x) {
  const DType place_type = pool.window.size[0] * pool.window.size[1] > 256 ? DType::i32 : DType::u8;
  const Array dy = random_array(pool.pooled(), 2);
  std::vector<T> y;
  std::vector<Exact> places;
  std::vector<float> dx(x.size());
  for (const Covered& window : all_windows(pool)) {
    std::size_t best = 0;
    const auto value = [&](std::size_t tap) { return x[static_cast<std::size_t>(window.elements[tap])]; };
    for (std::size_t tap = 1; tap < window.elements.size(); ++tap) {
      if (!std::isnan(value(best)) && (std::isnan(value(tap)) || value(tap) > value(best))) best = tap;
    }
    dx[static_cast<std::size_t>(window.elements[best])] +=
        static_cast<float>(element_at(dy, static_cast<std::int64_t>(y.size())));
    y.push_back(value(best));
    places.push_back(static_cast<Exact>(window.places[best]));
  }
  const Array image(pool.image, x), blank(pool.pooled(), image.dtype), wanted(pool.pooled(), y);
  for_each_isa_and_thread_count([&] {
    CHECK((run(pool.kernel(Pooling::Kind::max), {image}, {blank, {}})[0].bytes == wanted.bytes));
    const std::vector<Array> forward =
        run(pool.kernel(Pooling::Kind::max), {image}, {blank, {pool.pooled(), place_type}});
    CHECK((forward[0].bytes == wanted.bytes));
    std::int64_t at = 0;
    CHECK(
        std::all_of(places.begin(), places.end(), [&](Exact place) { return element_at(forward[1], at++) == place; }));
    CHECK((run(pool.kernel(Pooling::Kind::max_gradient), {dy, forward[1]}, {{pool.image, DType::f32}})[0].values() ==
           dx));
  });
}

TEST_CASE("pooling: the first NaN wins, else the first of the largest, and takes the gradient") {
  for (const PoolCase& pool : windowed_cases()) {
    INFO(pool.image.str());
    std::vector<float> x = random_integers<float>(pool.image.numel(), 1, -6, 4);
    std::replace(x.begin(), x.end(), -6.0F, -kInf);
    for (std::size_t at = 5; at < x.size(); at += 37) x[at] = kNaN;
    check_max_pooling(pool, x);
    check_max_pooling(pool, random_integers<std::uint8_t>(pool.image.numel(), 1, 0, 255));
  }
}

TEST_CASE("pooling: an average is summed in the window's order and divided once") {
  std::vector<PoolCase> cases = windowed_cases();
  cases.push_back({{2, 7, 10, 18}, 3, 4, {}, true, true});
  cases.push_back({{2, 6, 8, 18}, 1, 2, {}, true, true});
  cases.push_back({{2, 2, 3, 4}, 5, 4, {}, true, true});
  for (const PoolCase& pool : cases) {
    INFO(pool.image.str());
    const std::vector<float> x = random_floats(pool.image.numel(), 1), dy = random_floats(pool.pooled().numel(), 2);
    std::vector<float> y, dx(x.size());
    for (const Covered& window : all_windows(pool)) {
      float sum = 0;
      for (const std::int64_t element : window.elements) {
        sum += x[static_cast<std::size_t>(element)];
        dx[static_cast<std::size_t>(element)] += dy[y.size()] / static_cast<float>(window.counted);
      }
      y.push_back(sum / static_cast<float>(window.counted));
    }
    for_each_isa_and_thread_count([&] {
      CHECK((run(pool.kernel(Pooling::Kind::average), {{pool.image, x}}, {{pool.pooled(), DType::f32}})[0].values() ==
             y));
      CHECK((run(pool.kernel(Pooling::Kind::average_gradient), {{pool.pooled(), dy}}, {{pool.image, DType::f32}})[0]
                 .values() == dx));
    });
  }
}

}  // namespace
}  // namespace harness
