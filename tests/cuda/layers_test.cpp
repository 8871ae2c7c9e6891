// Pooling, softmax, normalization and the kernels that index.
#include <limits>

#include "gpu.hpp"

namespace {

using namespace gpu_test;
using torshq::detail::Gather;
using torshq::detail::Histogram;
using torshq::detail::Normalize;
using torshq::detail::Paste;
using torshq::detail::Pooling;
using torshq::detail::ScatterAdd;
using torshq::detail::Softmax;
using torshq::detail::Window;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr Tolerance kReordered = {1e-6, 1e-6};

const std::vector<Window> kWindows = {
    square(2, 2, 0), square(3, 2, 1), {{2, 3}, {1, 2}, {1, 1}, {2, 1}}, square(17, 1, 1)};

TORSHQ_GPU_CASE("max pooling picks the CPU's winners, among ties and NaNs too") {
  for (const Window& window : kWindows) {
    for (const std::int64_t channels : {3, 8}) {
      const Shape images = {2, 19, 18, channels}, pooled = windowed(images, window, channels);
      std::vector<float> values = harness::random_integers<float>(images.numel(), 1, -9, 0);
      values[100] = values[100 + static_cast<std::size_t>(channels)] = std::nanf("");
      const Pooling forward{Pooling::Kind::max, window};
      const Array places = check_against_cpu(
          forward, {Array(images, values)},
          {Array(pooled, DType::f32), Array(pooled, window.size[0] > 16 ? DType::i32 : DType::u8)})[1];
      check_against_cpu(Pooling{Pooling::Kind::max_gradient, window}, {floats(pooled, 2), places},
                        {Array(images, DType::f32)}, kReordered);
      check_against_cpu(forward, {integers<std::uint8_t>(images, 3, 0, 255)}, {Array(pooled, DType::u8), {}});
    }
  }
}

void check_average(Pooling pooling, const Shape& images, const Shape& pooled) {
  CAPTURE(pooled.str());
  check_against_cpu(pooling, {floats(images, 1)}, {Array(pooled, DType::f32)});
  pooling.kind = Pooling::Kind::average_gradient;
  check_against_cpu(pooling, {floats(pooled, 2)}, {Array(images, DType::f32)}, kReordered);
}

TORSHQ_GPU_CASE("average pooling gives the CPU's bits") {
  const Shape images = {2, 19, 18, 12};
  for (const bool counts_padding : {false, true}) {
    for (const Window& window : kWindows)
      check_average({Pooling::Kind::average, window, counts_padding}, images, windowed(images, window, 12));
    check_average({Pooling::Kind::average, square(3, 2, 1), counts_padding}, images, {2, 10, 10, 12});
  }
  for (const Shape& pooled : {Shape{2, 1, 1, 12}, Shape{2, 5, 7, 12}, Shape{2, 30, 4, 12}}) {
    check_average({Pooling::Kind::average, {}, true, true}, images, pooled);
  }
}

const std::vector<Shape> kRows = {{3, 1}, {70, 10}, {2, 5, 100}, {5, 384}, {3, 1000}, {2, 50257}};

TORSHQ_GPU_CASE("softmax gives the CPU's bits") {
  for (const bool logarithmic : {false, true}) {
    for (const Shape& shape : kRows) {
      check_against_cpu(Softmax{logarithmic}, {floats(shape, 1, -20, 20)}, {Array(shape, DType::f32)});
    }
    const std::vector<float> extremes = {-kInfinity, -kInfinity, -30000, -30000, -kInfinity, 3, 1, std::nanf("")};
    check_against_cpu(Softmax{logarithmic}, {Array({4, 2}, extremes)}, {Array({4, 2}, DType::f32)});
  }
}

TORSHQ_GPU_CASE("normalization gives the CPU's bits") {
  for (const Shape& shape : kRows) {
    const Array y(shape, DType::f32), statistic({shape.numel() / shape[-1]}, DType::f32),
        weight = floats({shape[-1]}, 2);
    check_against_cpu(Normalize{true, 1e-5F}, {floats(shape, 1, 10, 12), weight, floats({shape[-1]}, 3)},
                      {y, statistic, statistic});
    check_against_cpu(Normalize{false, 1e-5F}, {floats(shape, 1), {}, {}}, {y, {}, {}});
  }
}

TORSHQ_GPU_CASE("gather and its derivative give the CPU's bits") {
  const Array embedding = integers<std::int64_t>({300}, 1, 0, 49).viewed({{1, 300, 24}, {0, 1, 0}});
  for (const Array& indices :
       {embedding, integers<std::int32_t>({7, 9, 5}, 1, 0, 49), integers<std::int64_t>({64, 1, 1}, 1, 0, 49)}) {
    const Shape& shape = indices.layout.shape;
    const Shape table = {shape[0], 50, shape[2]};
    check_against_cpu(Gather{}, {permuted(floats({shape[2], 50, shape[0]}, 2), {2, 1, 0}), indices},
                      {Array(shape, DType::f32)});
    check_against_cpu(Gather{}, {integers<std::uint8_t>(table, 2, 0, 255), indices}, {Array(shape, DType::u8)});
    check_against_cpu(ScatterAdd{}, {floats(shape, 3), indices}, {Array(table, DType::f32)});
  }
}

TORSHQ_GPU_CASE("an index outside the source is never followed") {
  const Array indices({1, 4, 1}, std::vector<std::int64_t>{-1, 1, 3, 1LL << 32});
  const Array three({1, 3, 1}, std::vector<float>{1, 2, 3}), four({1, 4, 1}, std::vector<float>{1, 2, 3, 4});
  CHECK((harness::run(gpu(), Gather{}, {three, indices}, {four})[0].values() == std::vector<float>{0, 2, 0, 0}));
  CHECK((harness::run(gpu(), ScatterAdd{}, {four, indices}, {three})[0].values() == std::vector<float>{0, 2, 0}));
  for (const std::int32_t offset : {-1, 2}) {
    const std::vector<Array> inputs = {four, Array({1}, std::vector<std::int32_t>{offset}), three};
    compare(harness::run(gpu(), Paste{{three.layout}, 1, 1}, inputs, {Array({4}, DType::f32)})[0], four);
  }
}

TORSHQ_GPU_CASE("paste gives the CPU's bits") {
  const Layout whole = Layout::dense({5, 70, 3});
  Paste concat;
  std::vector<Array> pieces(Paste::kPieces);
  for (std::int64_t first = 0; first < 70; first += 2) {
    concat.windows.push_back(whole.narrowed(1, first, 2));
    pieces.push_back(first % 4 == 0 ? floats({5, 2, 3}, pieces.size())
                                    : permuted(floats({3, 2, 5}, pieces.size()), {2, 1, 0}));
  }
  const Array output(whole.shape, DType::f32);
  check_against_cpu(concat, pieces, {output});

  const Paste update{{whole.narrowed(1, 0, 4), whole.narrowed(1, 2, 4)}, 3, 64};
  const std::vector<Array> inputs = {floats(whole.shape, 1), Array({1}, std::vector<std::int64_t>{64}),
                                     floats({5, 4, 3}, 2), floats({5, 4, 3}, 3)};
  check_against_cpu(update, inputs, {output});
  check_against_cpu(update, inputs, {output.over_input(Paste::kBase)});
}

TORSHQ_GPU_CASE("histograms have the CPU's counts") {
  for (const std::int64_t bins : {16, 2048, 16384}) {
    std::vector<float> values = harness::random_floats(3 * 40001, 1, -40, 40);
    values[5] = std::nanf("");
    values[6] = -kInfinity;
    values[7] = 3e38F;
    values[11] = -1e-44F;
    const Array widths({3}, std::vector<float>{0x1p-6F, 0x1p-126F, 8}),
        earlier({3}, std::vector<float>{0x1p-8F, 0x1p-126F, 0x1p-120F});
    check_against_cpu(Histogram{},
                      {permuted(Array({40001, 3}, values), {1, 0}), widths,
                       integers<std::int64_t>({3, bins}, 2, 0, 1LL << 40), earlier},
                      {Array({3, bins}, DType::i64)});
  }
}

TORSHQ_GPU_CASE("a norm writes the codes of its result") {
  for (const std::int64_t length : {7, 384, 1000, 1500}) {
    const std::vector<Array> inputs = {floats({37, length}, 1), floats({length}, 2), floats({length}, 3)};
    const Normalize norm{true, 1e-5F, {0, 255}};
    check_coded_result(norm, inputs, check_against_cpu(norm, inputs, {Array({37, length}, DType::f32), {}, {}})[0], 3);
  }
}

}  // namespace
