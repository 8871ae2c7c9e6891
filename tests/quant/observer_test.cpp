#include <limits>
#include <set>

#include "plan/memory.hpp"
#include "quant/models.hpp"

namespace torshq::testing {
namespace {

constexpr float kInfinite = std::numeric_limits<float>::infinity();
constexpr float kNotANumber = std::numeric_limits<float>::quiet_NaN();

Observer having_seen(const Tensors& batches, const ObserverConfig& config = {}) {
  Observer observer(config);
  for (const Tensor& batch : batches) observer.observe(batch);
  return observer;
}

QParams qparams_from(const Floats& values, const ObserverConfig& config = {}) {
  return having_seen({on_device(values)}, config).qparams();
}

Tensor heavy_tailed(std::int64_t count) { return (randn({count}) * exp(randn({count}) * 0.6F)).to(test_device()); }

TEST_CASE("an observer is calibrated after its batches, and takes more") {
  Observer observer({Scheme::per_tensor_affine(), Range::min_max, 0, 2});
  observer.observe(on_device({0, 1}));
  observer.observe(zeros({0, 3}, test_device()));
  CHECK_FALSE(observer.is_calibrated());
  CHECK_FAILS_WITH(FakeQuantize::from_observer(observer), "1 of 2 batches");
  observer.observe(on_device({0, 255}));
  CHECK(observer.qparams().scale == Floats{1});
  observer.observe(on_device({510}));
  CHECK(observer.qparams().scale == Floats{2});
  CHECK_FALSE(having_seen({on_device({kNotANumber})}).is_calibrated());
}

TEST_CASE("an affine range is widened to hold zero") {
  CHECK(qparams_from({51, 255}) == QParams{{1}, {0}});
  CHECK(qparams_from({-255, -51}) == QParams{{1}, {255}});
  CHECK(qparams_from({7, 7}) == QParams{{7.0F / 255}, {0}});
  CHECK(qparams_from({-254, 3}, {Scheme::per_tensor_symmetric()}) == QParams{{2}, {0}, -127, 127});
  CHECK(qparams_from({-1, 14}, {Scheme::per_tensor_symmetric(4)}) == QParams{{2}, {0}, -8, 7});
}

TEST_CASE("values that are not finite are counted and left out") {
  for (const Range range : kEveryRange) {
    const Observer observer =
        having_seen({on_device({-1, kNotANumber, 2, kInfinite})}, {Scheme::per_tensor_affine(), range});
    CHECK(observer.count() == 2);
    CHECK(observer.non_finite() == 2);
    CHECK(observer.qparams().scale[0] == doctest::Approx(3.0 / 255).epsilon(0.005));
  }
  CHECK(qparams_from({-1, kNotANumber, 2, kInfinite}) == QParams{{3.0F / 255}, {85}});
}

TEST_CASE("a scale and its inverse are always finite") {
  for (const Range range : kEveryRange) {
    for (const Scheme& scheme :
         {Scheme::per_tensor_affine(), Scheme::per_tensor_affine(1), Scheme::per_tensor_symmetric(2)}) {
      CHECK(qparams_from({0, 0}, {scheme, range}).scale == Floats{1});
      for (const Floats& values : {Floats{1e-44F}, Floats{-1e-38F, 2e-38F}, Floats{-3e38F, 3e38F}}) {
        const float scale = qparams_from(values, {scheme, range}).scale[0];
        CHECK(std::isfinite(scale));
        CHECK(std::isfinite(1 / scale));
      }
    }
  }
}

TEST_CASE("a histogram counts every value in fixed memory") {
  const ObserverConfig config{Scheme::per_tensor_affine(), Range::percentile};
  Observer observer = having_seen({on_device({0, 0}), on_device({0, 0}), on_device({0, 255})}, config);
  CHECK(observer.count() == 6);
  CHECK(observer.qparams().scale == Floats{1});

  observer = having_seen({on_device({0, 1e-6F})}, config);
  const std::size_t before = memory_stats(test_device()).bytes_in_use;
  observer.observe(on_device({1e6F}));
  CHECK(memory_stats(test_device()).bytes_in_use == before);
  CHECK(observer.qparams().scale == Floats{1e6F / 255});
}

TEST_CASE("merged observers equal one that saw everything") {
  manual_seed(2);
  const Tensors batches = {noise({3, 700}) * 0.01F, noise({3, 300}) * 40 + 8, on_device({64, -64, 128}, {3, 1})};
  for (const Scheme& scheme : {Scheme::per_tensor_affine(4), Scheme::per_channel_symmetric(), Scheme::ternary()}) {
    for (const Range range : {Range::min_max, Range::percentile, Range::mse, Range::entropy}) {
      const ObserverConfig config{scheme, range, 0, 3, 99};
      Observer merged(config);
      for (const Tensor& batch : batches) merged.merge(having_seen({batch}, config));
      CHECK(merged.qparams() == having_seen(batches, config).qparams());
      CHECK(merged.count() == 3003);
    }
  }
  Observer affine;
  CHECK_FAILS_WITH(affine.merge(Observer({Scheme::binary()})), "binary");
}

TEST_CASE("moving averages follow the batches, and merge by count") {
  ObserverConfig config{Scheme::per_tensor_affine(), Range::moving_average};
  config.momentum = 0.5F;
  CHECK(having_seen({on_device({255}), on_device({765}), on_device({kNotANumber}), on_device({1530})}, config)
            .qparams()
            .scale == Floats{4});
  Observer merged = having_seen({on_device({255, 0, 0})}, config);
  merged.merge(having_seen({on_device({1275})}, config));
  CHECK(merged.qparams().scale == Floats{2});
}

TEST_CASE("the five methods choose five ranges, and mse errs least") {
  manual_seed(3);
  const Tensors batches = {heavy_tailed(9000), heavy_tailed(9000), heavy_tailed(9000)};
  const Tensor all = concat(batches, 0);
  std::set<float> scales;
  const auto quality = [&](Range range) {
    const QParams chosen = having_seen(batches, {Scheme::per_tensor_affine(4), range}).qparams();
    scales.insert(chosen.scale[0]);
    return decibels(all, FakeQuantize(chosen)(all));
  };
  const double best = quality(Range::mse);
  for (const Range range : kEveryRange) CHECK(quality(range) <= best);
  CHECK(quality(Range::min_max) < best - 3);
  CHECK(scales.size() == 5);
}

TEST_CASE("a percentile leaves out that share of each tail") {
  const Tensor ramp = (arange(1000) - 199).to(DType::f32).to(test_device());
  const QParams chosen = having_seen({ramp}, {Scheme::per_tensor_affine(), Range::percentile, 0, 1, 90}).qparams();
  CHECK(chosen.scale[0] * 255 == doctest::Approx(800).epsilon(0.002));
  CHECK(chosen.zero_point[0] == 32);
}

TEST_CASE("channels and groups have their own scales") {
  const Tensor x = on_device({7, -14, 0, 21, 28, 0, 0, 70, 1, -7}, {2, 5});
  CHECK(having_seen({x}, {Scheme::per_channel_symmetric(4)}).qparams().scale == Floats{4, 10});
  CHECK(having_seen({x}, {Scheme::per_channel_symmetric(4), Range::min_max, -1}).qparams().scale ==
        Floats{1, 2, 10, 3, 4});
  Observer groups = having_seen({x}, {Scheme::per_group(4, 2)});
  CHECK(groups.qparams().scale == Floats{2, 3, 4, 1, 10, 1});
  CHECK(groups.non_finite() == 0);
  CHECK(equal(FakeQuantize::from_observer(groups)(x), on_device({8, -14, 0, 21, 28, 0, 0, 70, 0, -7}, {2, 5})));
  CHECK_FAILS_WITH(groups.observe(noise({3, 5})), "[2, 3, 1]");
}

TEST_CASE("a block is the extent of the values that share a scale") {
  const ObserverConfig columns{Scheme::per_channel_affine(), Range::min_max, -1};
  CHECK(having_seen({noise({3, 5})}, {Scheme::per_channel_affine()}).qparams().block == Shape{1, 5});
  CHECK(having_seen({noise({3, 5})}, {Scheme::per_group(4, 2)}).qparams().block == Shape{1, 2});
  CHECK(having_seen({noise({3, 5})}, {}).qparams().block.empty());
  Observer observer = having_seen({noise({3, 2, 5})}, columns);
  CHECK(observer.qparams().block == Shape{3, 2, 1});
  CHECK(FakeQuantize::from_observer(observer)(noise({7, 4, 5})).shape() == Shape{7, 4, 5});
  observer.merge(having_seen({noise({4, 2, 5})}, columns));
  observer.observe(noise({3, 2, 5}));
  CHECK(observer.qparams().block == Shape{0, 2, 1});
}

TEST_CASE("binary and ternary scales have the least squared error") {
  const Tensor x = on_device({1, -3, 0, 4, 0.1F, -2, 2.5F, -0.2F}, {2, 4});
  const QParams binary = having_seen({x}, {Scheme::binary()}).qparams();
  CHECK(binary.scale == Floats{2, 1.2F});
  CHECK(quantize(x, binary).to_vector<int>() == std::vector<int>{1, -1, 1, 1, 1, -1, 1, -1});
  const QParams ternary = having_seen({x}, {Scheme::ternary()}).qparams();
  CHECK(ternary.scale == Floats{3.5F, 2.25F});
  CHECK(quantize(x, ternary).to_vector<int>() == std::vector<int>{0, -1, 0, 1, 0, -1, 1, 0});
}

TEST_CASE("observers and fake quantization give the same bits on any mix of devices") {
  manual_seed(4);
  const Tensor a = randn({5, 300});
  const Tensor b = randn({5, 70}) * 3;
  for (const Range range : kEveryRange) {
    const ObserverConfig config{Scheme::per_channel_affine(5), range};
    const QParams expected = having_seen({a, b, a}, config).qparams();
    CHECK(having_seen({a.to(test_device()), b.to(mock_device()), a}, config).qparams() == expected);
    const FakeQuantize fake(expected);
    for (const Device device : {test_device(), mock_device(), Device::cpu()}) {
      CHECK(fake(b.to(device)).device() == device);
      CHECK(fake(b.to(device)).to_vector() == fake(b).to_vector());
    }
  }
}

TEST_CASE("a deferred observer counts a batch once and reads nothing") {
  const Tensor x = noise({4, 9});
  Observer observer({Scheme::per_tensor_affine(), Range::mse});
  const ModeScope deferred(Mode::deferred);
  reset_launch_stats();
  observer.observe(x * 2);
  drain();
  CHECK(launch_stats().downloads == 0);
  CHECK(observer.count() == 36);
  CHECK(observer.count() == 36);
}

TEST_CASE("an observer refuses settings that mean nothing") {
  CHECK_FAILS_WITH(Observer({Scheme::float32()}), "float32");
  CHECK_FAILS_WITH(Observer({Scheme::binary(), Range::mse, 0, 0}), "calibration_batches");
  CHECK_FAILS_WITH(Observer({Scheme::binary(), Range::mse, 0, 1, 0.99F}), "percentile");
  CHECK_FAILS_WITH(having_seen({noise({2, 3})}, {Scheme::binary(), Range::mse, 2}), "axis");
  CHECK_FAILS_WITH(having_seen({index_tensor({1}, {1})}), "i64");
}

TEST_CASE("codes round half to even, by a true division") {
  CHECK(quantize(on_device({0.5F, 1.5F, 2.5F}), {{1}, {1}}).to_vector<int>() == std::vector<int>{1, 3, 3});
  CHECK(quantize(on_device({45.5F}), {{7}, {0}}).item<int>() == 6);
  CHECK(dequantize(quantize(on_device({-3, 9}), {{2}, {5}}), {{2}, {5}}).to_vector() == Floats{-4, 8});
}

TEST_CASE("infinities saturate, and NaN stays NaN or takes the zero point") {
  const QParams wide{{0.5F}, {0}, -128, 127};
  CHECK(FakeQuantize(wide)(on_device({kInfinite, 1e30F, -kInfinite})).to_vector() == Floats{63.5F, 63.5F, -64});
  CHECK(std::isnan(FakeQuantize(wide)(on_device({kNotANumber})).item()));
  CHECK(std::isnan(FakeQuantize({{1}, {0}, -1, 1, {}, true})(on_device({kNotANumber})).item()));
  CHECK(quantize(on_device({kNotANumber}), {{1}, {9}}).item<int>() == 9);
}

TEST_CASE("the gradient passes where the unclamped code is in range") {
  const Tensor x = parameter(on_device({-1.6F, -1.4F, 0, 2.5F, 2.6F}));
  Tape tape;
  tape.backward(sum(FakeQuantize({{1}, {1}, 0, 3})(x) * 3));
  CHECK(x.grad()->to_vector() == Floats{0, 3, 3, 3, 0});
}

TEST_CASE("a learned step gets the rounding error inside the range, and the code outside") {
  const LearnedFakeQuantize learned({{0.5F, 2}, {0, 0}, -8, 4, {1, 0}}, test_device());
  const Tensor x = parameter(on_device({0.625F, 9, -9, 0, 2.5F, 3.5F, 4, 5}, {2, 4}));
  Tape tape;
  tape.backward(sum(learned(x)));
  CHECK(x.grad()->to_vector() == Floats{1, 0, 0, 1, 1, 1, 1, 1});
  CHECK(learned.step().grad()->to_vector() == Floats{(-0.25F + 4 - 8) / 4, (-0.25F + 0.25F - 0.5F) / 4});
  Tensor(learned.step()).assign(on_device({-3, 1}));
  CHECK(learned.qparams().scale == Floats{3, 1});
}

TEST_CASE("parameters that do not fit are refused") {
  CHECK_FAILS_WITH(FakeQuantize({{0}, {0}}), "scale 0 is 0");
  CHECK_FAILS_WITH(FakeQuantize({{1}, {300}}), "zero point 0 is 300");
  CHECK_FAILS_WITH(FakeQuantize({{1, 1}, {0}}), "2 scales and 1 zero points");
  CHECK_FAILS_WITH(FakeQuantize({{1}, {0}, -200, 200}), "-200");
  CHECK_FAILS_WITH(FakeQuantize({{1, 1}, {0, 0}, 0, 255, {1, 0}})(noise({3, 2})), "3 blocks");
}

}  // namespace
}  // namespace torshq::testing
