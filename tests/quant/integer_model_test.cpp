#include <thread>

#include "graph/capture.hpp"
#include "plan/inspect.hpp"
#include "quant/calibration.hpp"
#include "quant/models.hpp"
#include "runtime/runner.hpp"

namespace torshq::testing {
namespace {

const Precision kFullRange{Scheme::per_channel_symmetric(), Scheme::per_tensor_affine(), false, false};

struct LayerCase {
  const char* name;
  Shape x, weight;
  std::function<Tensor(const Tensor& x, const Tensor& weight)> apply;
};

std::vector<LayerCase> every_kind_of_layer() {
  const auto right = [](const Tensor& x, const Tensor& w) { return matmul(x, w); };
  const auto left = [](const Tensor& x, const Tensor& w) { return matmul(w, x); };
  return {
      {"linear", {2, 9, 13}, {5, 13}, [](const Tensor& x, const Tensor& w) { return linear(x, w); }},
      {"slice",
       {19, 6},
       {9, 13},
       [](const Tensor& x, const Tensor& w) { return linear(x, slice(slice(w, 0, 2, 7), 1, 1, 13, 2)); }},
      {"right", {2, 9, 13}, {13, 5}, right},
      {"left", {2, 13, 9}, {5, 13}, left},
      {"vector input", {13}, {13, 25}, right},
      {"vector weight", {2, 19, 13}, {13}, right},
      {"left, vector input", {13}, {3, 5, 13}, left},
      {"stack", {2, 3, 9, 13}, {3, 13, 5}, right},
      {"stack, shared input", {19, 13}, {3, 1, 13, 5}, right},
      {"left stack", {3, 13, 19}, {3, 5, 13}, left},
      {"conv",
       {2, 3, 7, 9},
       {5, 3, 3, 2},
       [](const Tensor& x, const Tensor& w) {
         return conv2d(x, w, {}, {1, 2}, {1, 0, 2, 1}, {2, 1});
       }},
      {"depthwise",
       {2, 4, 7, 9},
       {8, 1, 3, 3},
       [](const Tensor& x, const Tensor& w) { return conv2d(x, w, {}, 1, 1, 1, 4); }},
      {"conv1d", {2, 4, 19}, {6, 2, 3}, [](const Tensor& x, const Tensor& w) { return conv1d(x, w, {}, 2, 1, 1, 2); }},
  };
}

std::shared_ptr<Module> model_of(const LayerCase& layer) {
  return formula({{"weight", noise(layer.weight)}},
                 [layer](const Tensor& x, const Tensors& p) { return layer.apply(x, p[0]); });
}

// The integer kernels agree with training's simulation, and converting changes no bit.
Tensor checked_output(const std::shared_ptr<Module>& model, const Tensor& x, const Recipe& recipe) {
  const auto quantized = calibrated(model, x, recipe);
  Tensor integer = (*quantized)(x);
  quantized->freeze_ranges();
  quantized->freeze_batch_norm();
  quantized->train();
  CHECK(decibels(integer, (*quantized)(x)) > 90);
  quantized->convert();
  CHECK(equal((*quantized)(x), integer));
  return integer;
}

TEST_CASE("every kind of layer runs in every mode") {
  manual_seed(5);
  const Precision modes[] = {{},
                             {Scheme::per_channel_affine(), Scheme::per_tensor_symmetric()},
                             {Scheme::per_group(8, 4), Scheme::per_tensor_affine(), true},
                             Precision::weight_only(Scheme::per_tensor_symmetric()),
                             {Scheme::float32()},
                             {Scheme::float32(), Scheme::per_tensor_symmetric(), true}};
  for (const LayerCase& layer : every_kind_of_layer()) {
    const auto model = model_of(layer);
    const Tensor x = noise(layer.x);
    for (const Precision& precision : modes) {
      for (const Repairs& repairs : {Repairs(), Repairs::all()}) {
        INFO(std::string(layer.name), ": ", precision.name(), "; ", repairs.name());
        const double quality = decibels((*model)(x), checked_output(model, x, recipe_for(precision, repairs)));
        CHECK(quality > 30);
        CHECK((quality < 70 || (repairs.any() && x.rank() == 1)));  // the bias alone can fit a single input
      }
    }
  }
}

TEST_CASE("every scheme gives the product of its codes") {
  manual_seed(6);
  const Tensor weight = noise({5, 21});
  const Tensor x = noise({7, 21});
  for (const Scheme& scheme : every_weight_scheme()) {
    INFO(scheme.name());
    Observer observer({scheme});
    observer.observe(weight);
    const Recipe recipe{{scheme, Scheme::per_tensor_affine(6), false, false}};
    const QuantizedLayerInfo info = calibrated(linear_layer(weight), x, recipe)->layers()[0];
    CHECK(*info.weights == observer.qparams());
    const Tensor expected = linear(FakeQuantize(*info.activations)(x), FakeQuantize(*info.weights)(weight));
    CHECK(decibels(expected, checked_output(linear_layer(weight), x, recipe)) > 100);
  }
}

TEST_CASE("every range method applies to weights and to activations") {
  manual_seed(7);
  const Tensor weight = noise({3, 4000}) * exp(noise({3, 4000}) * 0.5F);
  const Dataset data(noise({6, 4000}), {}, 2);
  std::vector<QuantizedLayerInfo> found;
  for (const Range range : kEveryRange) {
    Recipe recipe{{Scheme::per_channel_symmetric(4), Scheme::per_tensor_affine(4)}, {}, range, range, 99.9F};
    QuantizedModel quantized(linear_layer(weight), recipe);
    quantized.calibrate(data);
    const QuantizedLayerInfo info = quantized.layers()[0];
    for (const QuantizedLayerInfo& other : found) {
      CHECK(info.activations != other.activations);
      CHECK((info.weights != other.weights || range == Range::moving_average));  // of one value, until it is trained
    }
    found.push_back(info);
  }
  const auto quality = [&](std::size_t method) {
    return decibels(weight, FakeQuantize(*found[method].weights)(weight));
  };
  CHECK(quality(3) > quality(0) + 2);
}

TEST_CASE("sums of products never saturate") {
  const Tensor x = on_device({255, 255}, {1, 2});
  CHECK((*calibrated(linear_layer(on_device({127, 127}, {1, 2})), x, {kFullRange}))(x).item() == 64770);
}

TEST_CASE("padding is real zero") {
  const auto model = formula({{"weight", on_device({127, 127, 127}, {1, 1, 3})}},
                             [](const Tensor& x, const Tensors& p) { return conv1d(x, p[0], {}, 1, 1) / 127; });
  const auto quantized = calibrated(model, on_device({-128, 0, 127}, {1, 1, 3}), {kFullRange});
  CHECK(*quantized->layers()[0].activations == QParams{{1}, {128}});
  CHECK((*quantized)(on_device({1, 2, 3}, {1, 1, 3})).to_vector() == Floats{3, 6, 5});
}

TEST_CASE("dead and tiny channels give finite, right results") {
  const Tensor range = on_device({0, 255}, {1, 2});
  const Tensor x = on_device({1, 1}, {1, 2});
  const auto dead = linear_layer(on_device({0, 0, 127, -64}, {2, 2}), on_device({0.5F, 0}));
  CHECK((*calibrated(dead, range))(x).to_vector() == Floats{0.5F, 63});
  const auto tiny = linear_layer(on_device({0, 0, 1e-42F, -1e-40F, 1e-20F, 1e-20F}, {3, 2}), on_device({0.5F, 2, 0}));
  for (const Scheme& scheme :
       {Scheme::per_channel_symmetric(), Scheme::per_channel_affine(3), Scheme::binary(), Scheme::ternary()}) {
    for (const Repairs& repairs : {Repairs(), Repairs::all()}) {
      INFO(scheme.name(), "; ", repairs.name());
      const Tensor y = (*calibrated(tiny, on_device({0, 0, 1, 1}, {2, 2}), recipe_for({scheme}, repairs)))(x);
      CHECK(allclose(y, on_device({0.5F, 2, 2e-20F}, {1, 3}), 0.02, 0));
    }
  }
  CHECK_FAILS_WITH((*calibrated(linear_layer(x / 0), range))(x), "layer \"fc\" has a weight that is NaN or infinite");
}

TEST_CASE("odd batch-norm parameters stay out of the weights") {
  const auto model = small_cnn();
  model->get_parameter("norm.weight").assign(on_device({0, -2, 1e-30F, 1, 3, -1}));
  const Tensor x = images(9);
  CHECK(decibels((*model)(x), checked_output(model, x, {})) > 30);
}

TEST_CASE("branches keep their own scales where they meet") {
  manual_seed(8);
  const auto model = formula({{"big", noise({4, 6})}, {"small", noise({4, 6})}}, [](const Tensor& x, const Tensors& p) {
    const Tensor big = linear(x * 1000, p[0]);
    const Tensor small = linear(x / 1000, p[1]);
    return concat({small, big + small}, 1);
  });
  const Tensor x = noise({30, 6});
  const Tensors exact = chunk((*model)(x), 2, 1);
  const Tensors rounded = chunk(checked_output(model, x, {}), 2, 1);
  CHECK(decibels(exact[0], rounded[0]) > 35);
  CHECK(decibels(exact[1], rounded[1]) > 35);
}

TEST_CASE("tied weights are separate layers, whose codes are stored once") {
  const auto model = std::make_shared<TiedModel>();
  const Tensor table = model->parameters()[0];
  const Tensor ids = index_tensor({3, 10, 0, 3}, {2, 2}, test_device());
  const auto converted = [&](const char* float_layer) {
    Recipe recipe{Precision::weight_only(Scheme::per_channel_symmetric(4))};
    if (float_layer != nullptr) recipe.layers[float_layer] = Precision::float32();
    auto quantized = calibrated(model, ids, recipe);
    quantized->convert();
    return quantized;
  };
  const auto both = converted(nullptr);
  const Tensor rounded = FakeQuantize(*both->layers()[0].weights)(table);
  const ExactScope exact;  // as the float layer of a quantized model is
  CHECK(equal((*converted("head"))(ids), linear(embedding(ids, rounded), table)));
  CHECK(decibels((*converted("table"))(ids), linear(embedding(ids, table), rounded)) > 100);
  CHECK(both->weight_bytes() == 33 + 11 * 4);
  CHECK(converted("head")->weight_bytes() == 33 + 11 * 4 + 66 * 4);
  CHECK(both->summary().find("shares the codes of \"table\"") != std::string::npos);
  CHECK_THROWS_AS((*both)(index_tensor({11}, {1}, test_device())), Error);
}

TEST_CASE("pair-safe codes never sum past 128") {
  manual_seed(9);
  const Tensor weight = clamp(noise({6, 41}) + 1, -1, 1);
  const Tensor x = noise({50, 41});
  for (const Range range : {Range::min_max, Range::mse}) {
    for (const Repairs& repairs : {Repairs(), Repairs::all()}) {
      Recipe recipe = recipe_for({}, repairs);
      recipe.weight_range = range;
      const auto quantized = calibrated(linear_layer(weight), x, recipe);
      quantized->learn_steps();
      quantized->get_parameter("fc/weight_step")
          .assign(full({6, 1}, repairs.any() ? 0 : -0.02, DType::f32, test_device()));
      const detail::Graph captured = detail::capture([&](const Tensors& in) { return quantized->call(in); }, {x});
      const auto* op = captured.nodes.back().op->as<detail::IntegerLayerOp>();
      REQUIRE(op != nullptr);
      const Tensor codes = op->layer->weights->unpacked().codes.to(DType::f32);
      const float largest = amax(abs(slice(codes, 1, 0, 40, 2) + slice(codes, 1, 1, 40, 2))).item();
      CHECK(largest <= 128);
      CHECK(largest >= 126);
    }
  }
}

TEST_CASE("a sample's result does not depend on its batch, or on the mode") {
  const Tensor x = images(6);
  for (const bool dynamic : {false, true}) {
    const auto quantized =
        calibrated(small_cnn(), x, {{Scheme::per_channel_symmetric(), Scheme::per_tensor_affine(), dynamic}});
    const Tensor whole = (*quantized)(x);
    CHECK(equal((*quantized)(narrow(x, 0, 4, 1)), narrow(whole, 0, 4, 1)));
    CHECK((*quantized)(narrow(x, 0, 0, 0)).shape() == Shape{0, 5});
    const ModeScope unfused(Mode::checked);
    CHECK(equal((*quantized)(x), whole));
  }
}

TEST_CASE("activations travel between integer layers as bytes") {
  const Tensor x = images(2);
  const auto quantized = calibrated(small_cnn(), x);
  quantized->convert();
  (*quantized)(x);
  // Quantize, batch norm's factors, four layers, a pool and the flatten's copy.
  CHECK(launch_stats().last_kernels <= 8);
}

TEST_CASE("the wrapped model is left as it is") {
  const auto model = small_cnn();
  const Tensor x = images(8);
  const Tensor before = (*model)(x);
  QuantizedModel quantized(model, recipe_for({Scheme::ternary()}, Repairs::all()));
  quantized.calibrate(one_batch(x));
  CHECK(quantized.is_training());
  quantized(x);
  quantized.parameters()[0].assign(zeros_like(quantized.parameters()[0]));
  quantized.convert();
  CHECK_FALSE(model->is_training());
  CHECK(equal((*model)(x), before));
  CHECK_FAILS_WITH(quantized.train(), "converted");
  CHECK_FAILS_WITH(quantized.calibrate(one_batch(x)), "converted");
}

TEST_CASE("convert frees the float weights that nobody else owns") {
  const Tensor x = noise({2, 300});
  const std::size_t before = memory_stats(test_device()).bytes_in_use;
  const auto alone = calibrated(linear_layer(noise({200, 300})), x);
  alone->convert();
  CHECK(memory_stats(test_device()).bytes_in_use < before + 100'000);
  CHECK(alone->weight_bytes() == 200 * 300 + 200 * 4 + 5);
  CHECK(alone->parameters().empty());

  const auto shared = linear_layer(noise({3, 300}));
  const Tensor expected = (*shared)(x);
  calibrated(std::make_shared<nn::Sequential>(std::vector<std::shared_ptr<Module>>{shared}), x)->convert();
  CHECK(equal((*shared)(x), expected));
}

TEST_CASE("a layer that never saw data is refused by name") {
  QuantizedModel fresh(small_cnn());
  CHECK_FAILS_WITH(fresh.convert(), "\"conv1\", \"conv2\"");
  fresh.eval();
  CHECK_FAILS_WITH(fresh(images(1)), "layer \"conv1\" is not calibrated");
  CHECK_FALSE(fresh.is_calibrated());

  const auto branching =
      formula({{"one", noise({2, 3})}, {"many", noise({2, 3})}},
              [](const Tensor& x, const Tensors& p) { return linear(x, p[x.size(0) == 1 ? 0 : 1]); });
  CHECK_FAILS_WITH(calibrated(branching, noise({4, 3}))->convert(), "never saw data: \":one\"");
  CHECK_NOTHROW(calibrated(branching, noise({4, 3}), {{}, {{":one", Precision::float32()}}})->convert());
}

TEST_CASE("a weight that is also read as a float is kept, and the summary says so") {
  const auto model = formula({{"weight", noise({2, 3})}, {"positions", noise({4, 2})}},
                             [](const Tensor& x, const Tensors& p) { return linear(x, p[0]) + p[1] + sum(p[0]); });
  const Tensor x = noise({4, 3});
  CHECK(decibels((*model)(x), checked_output(model, x, {})) > 30);
  const std::string summary = calibrated(model, x)->summary();
  CHECK(summary.find("kept too") != std::string::npos);
  CHECK(summary.find("not the weight of") != std::string::npos);
}

TEST_CASE("one weight may meet several windows, in half precision too") {
  const auto model = formula({{"weight", noise({2, 3, 3, 3})}}, [](const Tensor& x, const Tensors& p) {
    return conv2d(x, p[0], {}, 1, static_cast<int>(x.size(2) % 2));
  });
  model->to(DType::f16);
  const Tensor x = noise({2, 3, 6, 7}).to(DType::f16);
  const Tensor odd = narrow(x, 2, 0, 5);
  const auto quantized = calibrated(model, x);
  quantized->convert();
  CHECK((*quantized)(odd).dtype() == DType::f16);
  CHECK(decibels((*model)(odd).to(DType::f32), (*quantized)(odd).to(DType::f32)) > 30);
}

TEST_CASE("packed weights are cached until a weight changes") {
  const Tensor x = noise({3, 4});
  QuantizedModel quantized(linear_layer(noise({2, 4})), {Precision::weight_only(Scheme::per_channel_symmetric())});
  quantized.eval();
  const Tensor first = quantized(x);
  reset_launch_stats();
  quantized(x);
  CHECK(launch_stats().by_site ==
        std::map<std::string, std::int64_t>{{"deferred graph", 1}, {"graph backward", 0}, {"op", 0}});
  CHECK(launch_stats().last_kernels == 1);
  quantized.parameters()[0].assign(quantized.parameters()[0] * 2);
  CHECK(equal(quantized(x), first * 2));
}

TEST_CASE("threads and runners share one converted model") {
  const Tensor x = images(3).to(Device::cpu());
  const auto quantized = calibrated(small_cnn(), x, recipe_for({Scheme::per_group(4, 8)}, Repairs::all()));
  quantized->convert();
  const Floats expected = (*quantized)(x.to(test_device())).to_vector();
  quantized->to(Device::cpu());
  Floats results[3];
  std::vector<std::thread> threads;
  for (Floats& result : results) {
    threads.emplace_back([&, target = &result] {
      for (int repeat = 0; repeat < 20; ++repeat) *target = (*quantized)(x).to_vector();
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (const Floats& result : results) CHECK(result == expected);

  Runner runner(*quantized, {x * 0});
  const Floats input = x.to_vector();
  Floats output(expected.size());
  const void* inputs[] = {input.data()};
  void* outputs[] = {output.data()};
  CHECK(runner.run(inputs, outputs));
  CHECK(output == expected);
}

}  // namespace
}  // namespace torshq::testing
