#include <numeric>

#include "graph/capture.hpp"
#include "quant/calibration.hpp"
#include "quant/model_state.hpp"
#include "quant/models.hpp"

namespace torshq::testing {
namespace {

const Repairs kRounding{true}, kRefit{false, true}, kRoundingAndRefit{true, true};
const Repairs kSmoothing{false, false, true}, kEqualization{false, false, false, true};

// Rows that lie near a subspace, away from the origin, as real activations do.
Tensor correlated_rows(std::int64_t count, std::int64_t width) {
  // One draw to a statement, since compilers evaluate arguments in different orders.
  const Tensor scatter = noise({count, width});
  const Tensor basis = noise({width / 8, width});
  return matmul(noise({count, width / 8}), basis) + scatter * 0.3F + 2;
}

// On data that calibration never saw.
struct HeldOut {
  double operator()(const Recipe& recipe) const {
    const Tensors halves = chunk(data, 2);
    QuantizedModel quantized(model, recipe);
    quantized.calibrate(Dataset(halves[0], {}, halves[0].size(0) / 3));
    quantized.convert();
    return decibels((*model)(halves[1]), quantized(halves[1]));
  }
  std::shared_ptr<Module> model;
  Tensor data;
};

TEST_CASE("rounding and the refit each lower a linear layer's error") {
  manual_seed(1);
  const HeldOut quality{linear_layer(noise({37, 300})), correlated_rows(2400, 300)};
  for (const Scheme& scheme :
       {Scheme::binary(), Scheme::ternary(), Scheme::per_tensor_symmetric(3), Scheme::per_channel_affine(2),
        Scheme::per_group(4, 32), Scheme::per_channel_symmetric()}) {
    INFO(scheme.name());
    const Precision precision = Precision::weight_only(scheme);
    const double refitted = quality(recipe_for(precision, kRefit));
    const double rounded = quality(recipe_for(precision, kRounding));
    CHECK(refitted > quality({precision}));
    CHECK(rounded > refitted + 3);
    CHECK(quality(recipe_for(precision, kRoundingAndRefit)) > rounded - 0.1);
  }
}

TEST_CASE("rounding trusts the correlations in as few samples as there are inputs") {
  manual_seed(1);
  const HeldOut quality{linear_layer(noise({37, 300})), correlated_rows(600, 300)};
  const Precision precision = Precision::weight_only(Scheme::binary());
  CHECK(quality(recipe_for(precision, kRoundingAndRefit)) - quality(recipe_for(precision, kRefit)) > 8);
}

TEST_CASE("rounding lowers a grouped, strided convolution's error") {
  manual_seed(2);
  const auto model = formula({{"weight", noise({6, 4, 3, 2})}}, [](const Tensor& x, const Tensors& p) {
    return conv2d(x, p[0], {}, {2, 1}, {1, 0}, 1, 2);
  });
  const HeldOut quality{model, reshape(noise({240, 2, 1, 1, 1}) + noise({240, 2, 4, 40, 36}) * 0.1F, {240, 8, 40, 36})};
  const Precision precision{Scheme::per_channel_symmetric(3)};
  CHECK(quality(recipe_for(precision, kRoundingAndRefit)) > quality(recipe_for(precision, kRefit)) + 5);
}

TEST_CASE("the refit is the least-squares scale and bias") {
  manual_seed(3);
  const Tensor x = correlated_rows(6000, 16);
  const Tensor bias = noise({3});
  const auto model = linear_layer(noise({3, 16}), bias);
  const Tensor y = (*calibrated(model, x, recipe_for(Precision::weight_only(Scheme::binary()), kRefit)))(x);
  const Tensor miss = (*model)(x)-y;
  const Tensor centered = y - mean(y, 0);
  CHECK(amax(abs(mean(miss, 0))).item() < 1e-3);
  CHECK(amax(abs(mean(miss * centered, 0) / mean(square(centered), 0))).item() < 0.03);
}

TEST_CASE("smoothing does not amplify channels that were silent in calibration") {
  manual_seed(5);
  // As after a GELU: each kind of sample makes a few channels fire, and the test has other kinds than calibration.
  const auto rows = [](std::int64_t first, std::int64_t end) {
    const Tensor channel = arange(256, test_device()), scatter = noise({512, 256});
    const Tensor fires = logical_and(noise({512, 256}) > 2, logical_and(channel >= first, channel < end));
    return where(fires, abs(scatter) * 2, scatter * 0.05F);
  };
  const auto model = linear_layer(noise({32, 256}));
  const Tensor seen = rows(0, 64), other = rows(64, 256);
  const double plain = decibels((*model)(other), (*calibrated(model, seen))(other));
  CHECK(plain > 25);
  CHECK(decibels((*model)(other), (*calibrated(model, seen, recipe_for({}, kSmoothing)))(other)) > plain - 0.5);
}

TEST_CASE("a repair that few samples cannot support is left out") {
  manual_seed(6);
  const auto model = linear_layer(noise({64, 96}));
  const Tensor seen = noise({40, 96}), other = noise({1000, 96});
  const Precision precision = Precision::weight_only(Scheme::per_channel_symmetric());
  const auto quality = [&](const Repairs& repairs) {
    return decibels((*model)(other), (*calibrated(model, seen, recipe_for(precision, repairs)))(other));
  };
  CHECK(quality(kRoundingAndRefit) > quality({}) - 0.2);
}

TEST_CASE("equalization stops where it would hurt") {
  // Evening out the weights makes the loud half of the second layer's columns quiet, and their inputs loud.
  manual_seed(7);
  const Tensor quiet = where(arange(16, test_device()) < 8, 1e-3F, ones({16}, test_device()));
  const Tensor first = noise({16, 16}), second = noise({4, 16});
  const auto model = formula({{"first", first}, {"second", second * quiet}}, [](const Tensor& x, const Tensors& own) {
    return linear(relu(linear(x, own[0])), own[1]);
  });
  const HeldOut quality{model, noise({600, 16})};
  const Precision precision{Scheme::per_channel_symmetric(), Scheme::per_tensor_affine()};
  CHECK(quality(recipe_for(precision, kEqualization)) > quality(recipe_for(precision)) - 0.3);
}

TEST_CASE("smoothing takes outlier channels out of the input's range") {
  manual_seed(4);
  const Tensor loud = where(arange(48, test_device()) < 2, 100.0F, ones({48}, test_device()));
  const HeldOut quality{linear_layer(noise({20, 48}) / sqrt(loud) / sqrt(loud)), noise({1200, 48}) * loud};
  for (const Range range : {Range::min_max, Range::moving_average, Range::mse}) {
    for (const bool dynamic : {false, true}) {
      Recipe recipe{{Scheme::per_channel_symmetric(), Scheme::per_tensor_affine(), dynamic}, {}, Range::min_max, range};
      const double plain = quality(recipe);
      recipe.repairs = kSmoothing;
      CHECK(quality(recipe) > plain + 12);
    }
  }
}

TEST_CASE("equalization evens out channels, and keeps the float function") {
  const auto model = small_cnn();
  const Tensor uneven = exp(noise({7}) * 2.5F);
  const auto scale = [&](const char* name, const Tensor& by) {
    model->get_parameter(name).assign(model->get_parameter(name) * by);
  };
  scale("conv2.weight", reshape(uneven, {7, 1, 1, 1}));
  scale("conv2.bias", uneven);
  scale("fc1.weight", reshape(expand(reshape(1 / uneven, {7, 1}), {7, 12}), {84}));
  const HeldOut quality{model, images(120)};
  const Precision precision{Scheme::per_tensor_symmetric()};
  CHECK(quality(recipe_for(precision, kEqualization)) > quality({precision}) + 10);

  const auto equalized = calibrated(model, quality.data, recipe_for(precision, kEqualization));
  const auto copy = small_cnn(2);
  for (const auto& [name, parameter] : equalized->named_parameters()) copy->get_parameter(name).assign(parameter);
  CHECK_FALSE(equal(copy->get_parameter("norm.weight"), model->get_parameter("norm.weight")));
  CHECK(decibels((*model)(quality.data), (*copy)(quality.data)) > 100);
}

TEST_CASE("equalization leaves alone what something else reads") {
  const auto model =
      formula({{"a", noise({4, 3}) * exp(noise({4, 1}))}, {"b", noise({4, 4})}}, [](const Tensor& x, const Tensors& p) {
        const Tensor hidden = relu(linear(x, p[0]));
        return linear(hidden, p[1]) + hidden;
      });
  CHECK(
      equal(calibrated(model, noise({5, 3}), recipe_for({}, kEqualization))->parameters()[0], model->parameters()[0]));
}

TEST_CASE("calibration is repeatable, and one that fails changes nothing") {
  const Tensor x = images(30);
  const auto quantized = calibrated(small_cnn(), x, recipe_for({Scheme::ternary()}, {true, true, true}));
  const Tensor first = (*quantized)(x);
  quantized->calibrate(one_batch(x * 5));
  CHECK_FALSE(equal((*quantized)(x), first));
  quantized->calibrate(one_batch(x));
  CHECK(equal((*quantized)(x), first));

  const auto equalized = calibrated(small_cnn(), x, recipe_for({}, Repairs::all()));
  const Tensor expected = (*equalized)(x);
  CHECK_THROWS_AS(equalized->calibrate(Dataset({Batch{{x * 9}, {}}, Batch{{noise({2, 3})}, {}}})), Error);
  CHECK_FAILS_WITH(equalized->calibrate(Dataset(std::vector<Batch>())), "no batches");
  CHECK(equal((*equalized)(x), expected));
  CHECK_FAILS_WITH(QuantizedModel(small_cnn(), recipe_for({}, kRefit))(x), "applies its repairs");
}

TEST_CASE("statistics gathered once give the layers that calibrate() gives") {
  using namespace detail;
  const auto model = small_cnn();
  const Tensor x = images(24);
  const Dataset data(x, {}, 10);
  LayerIndex index(*model);
  const auto statistics = gather_statistics(*model, index, data, [](const Layer&) { return StatisticsWanted::all(); });
  const Graph captured = capture([&](const Tensors& inputs) { return model->call(inputs); }, {x});
  const std::vector<std::size_t> layer_of_call = index.discover(captured);
  CHECK(layer_of_call.front() == 0);
  CHECK(layer_of_call.back() == 3);

  for (const Repairs& repairs : {Repairs(), kRoundingAndRefit, Repairs{true, true, true}}) {
    Recipe recipe = recipe_for({Scheme::per_channel_symmetric(3), Scheme::per_tensor_affine(4)}, repairs);
    recipe.activation_range = Range::mse;
    QuantizedLayers layers(recipe, index);
    layers.fit(statistics);
    QuantizedModel quantized(model, recipe);
    quantized.calibrate(data);
    quantized.eval();
    const Tensor expected = quantized(x);
    const InputClipping clipping = input_clipping(statistics[0], *layers.form(0));
    CHECK(clipping.share > 0);
    CHECK(clipping.share < 0.05);
    const auto replace = [&](const LayerCall& call) { return run_layer(layers.form(call.layer), call); };
    const LayerScope scope(index, replace);
    CHECK(equal(captured.run({x})[0], expected));
  }
  const InputHistogram histogram = input_histogram(statistics[0], 20);
  CHECK(histogram.counts.size() <= 20);
  CHECK(std::accumulate(histogram.counts.begin(), histogram.counts.end(), std::int64_t{0}) == x.numel());
}

}  // namespace
}  // namespace torshq::testing
