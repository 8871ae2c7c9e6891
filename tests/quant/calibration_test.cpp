#include "graph/saved.hpp"
#include "quant/models.hpp"
#include "train/optimizers.hpp"

namespace torshq::testing {
namespace {

using Body = std::function<Tensors(const Tensors& inputs, const Tensor& weight)>;

class OneWeight : public Module {
 public:
  OneWeight(const Tensor& initial, Body body) : weight_(add_parameter("weight", initial)), body_(std::move(body)) {}

 private:
  Tensors forward_many(const Tensors& inputs) override { return body_(inputs, weight_); }

  Tensor weight_;
  Body body_;
};

Tensors both_through(const Tensors& inputs, const Tensor& weight) {
  return {linear(inputs[0], weight), linear(inputs[1], weight)};
}

TEST_CASE("each use of a shared weight has its own input range, in training and in every file") {
  manual_seed(1);
  const auto model = std::make_shared<OneWeight>(noise({8, 16}), both_through);
  const Tensors inputs = {noise({32, 16}), noise({32, 16}) * 0.01F};
  const Dataset data({Batch{inputs, {}}});
  const TemporaryFolder folder;
  for (const Repairs& repairs : {Repairs{}, Repairs{true, true, true}}) {
    QuantizedModel quantized(model, recipe_for({}, repairs));
    quantized.calibrate(data);
    quantized.learn_steps();
    CHECK(quantized.layers().size() == 1);
    CHECK(quantized.summary().find("a range for each of 2 uses") != std::string::npos);
    for (const bool training : {true, false}) {
      quantized.train(training);
      CHECK(decibels(model->call(inputs)[1], quantized.call(inputs)[1]) > 30);
    }
    const Tensor quiet = quantized.call(inputs)[1];
    for (int converted = 0; converted < 2; ++converted, quantized.convert()) {
      quantized.save(folder / "model.safetensors");
      QuantizedModel loaded(model);
      loaded.load(folder / "model.safetensors");
      CHECK(equal(loaded.call(inputs)[1], quiet));
      const auto alone = load_model(folder / "model.safetensors");
      alone->to(test_device());
      CHECK(equal(alone->call(inputs)[1], quiet));
    }
  }
}

TEST_CASE("the steps of a loop share one range, so a sequence may come whole or in pieces") {
  manual_seed(1);
  const auto model = std::make_shared<OneWeight>(noise({8, 8}), [](const Tensors& inputs, const Tensor& weight) {
    Tensors steps;
    for (const Tensor& step : unbind(inputs[0], 1)) steps.push_back(linear(step, weight));
    return Tensors{stack(steps, 1)};
  });
  const Tensor x = noise({8, 3, 8}) * on_device({0.01F, 0.1F, 1}, {3, 1});
  const auto quantized = calibrated(model, x);
  CHECK(equal((*quantized)(slice(x, 1, 2)), slice((*quantized)(x), 1, 2)));
}

TEST_CASE("a forward() that calls a layer more or less often than in calibration is reported") {
  const auto model = std::make_shared<OneWeight>(noise({8, 16}), [](const Tensors& inputs, const Tensor& weight) {
    return inputs.size() == 2 ? both_through(inputs, weight) : Tensors{linear(inputs[0], weight)};
  });
  const Tensor x = noise({32, 16});
  const Batch pair{{x * 0.01F, x}, {}};
  QuantizedModel quantized(model);
  quantized.calibrate(Dataset({pair}));
  const Warnings warnings;
  quantized(x);
  CHECK(warnings.text.find("each of its 2 calls, but this forward() made 1") != std::string::npos);
  quantized.calibrate(Dataset({pair, Batch{{x}, {}}}));
  CHECK(decibels((*model)(x), quantized(x)) > 30);
}

TEST_CASE("padding enters no range and no repair, however the positions lie") {
  manual_seed(1);
  const Tensor real = noise({4, 6, 8}), mask = (arange(6) < reshape(arange(4) + 3, {4, 1})).to(test_device());
  const Body bodies[] = {
      [](const Tensors& in, const Tensor& weight) { return Tensors{linear(in[0], weight)}; },
      [](const Tensors& in, const Tensor& weight) { return Tensors{linear(transpose(in[0], 0, 1), weight)}; },
      [](const Tensors& in, const Tensor& weight) { return Tensors{linear(flatten(in[0], 0, 1), weight)}; },
      [](const Tensors& in, const Tensor& weight) { return Tensors{matmul(weight, transpose(in[0], 1, 2))}; },
      [](const Tensors& in, const Tensor& weight) {
        return Tensors{conv1d(transpose(in[0], 1, 2), unsqueeze(weight, 2))};
      }};
  for (const Body& body : bodies) {
    const auto model = std::make_shared<OneWeight>(noise({5, 8}), body);
    const auto outputs_after = [&](float padding) {
      Recipe recipe = recipe_for({Scheme::per_channel_symmetric(4)}, {true, true, true});
      recipe.activation_range = Range::mse;
      QuantizedModel quantized(model, recipe);
      quantized.calibrate(Dataset({Batch{{where(unsqueeze(mask, 2), real, padding), mask}, {}}}).with_mask(1));
      return quantized({real, mask});
    };
    CHECK(equal(outputs_after(0), outputs_after(1000)));
  }
}

TEST_CASE("a range that saw only zeros is reported") {
  const Warnings warnings;
  const auto quantized = calibrated(linear_layer(noise({4, 8})), noise({4, 8}) * 0);
  CHECK(warnings.text.find("saw only zeros, so they have no range that fits other inputs: \"fc\"") !=
        std::string::npos);
  CHECK(quantized->summary().find("saw only zeros") != std::string::npos);
}

TEST_CASE("after calibration a call moves nothing, unless a tape records it or train() was called") {
  const Tensor x = images(8), loud = images(8) * 9;
  for (const char* how : {"plain", "no gradient", "tape", "train"}) {
    CAPTURE(how);
    const std::string way = how;
    QuantizedModel quantized(small_cnn());
    quantized.calibrate(one_batch(x));
    {
      std::optional<Tape> tape;
      std::optional<NoGradScope> unrecorded;
      if (way == "tape" || way == "no gradient") tape.emplace();
      if (way == "no gradient") unrecorded.emplace();
      if (way == "train") quantized.train();
      quantized(loud);
    }
    quantized.convert();
    CHECK(equal(quantized(x), (*calibrated(small_cnn(), x))(x)) == (way == "plain" || way == "no gradient"));
  }
}

TEST_CASE("a recipe's names take wildcards, and the most specific counts") {
  Recipe recipe;
  const Precision four{Scheme::per_channel_symmetric(4)}, six{Scheme::per_channel_symmetric(6)};
  recipe.layers = {{"*", four}, {"conv?", six}, {"conv1", Precision::float32()}};
  recipe.layer_repairs["f*1"].rounding = true;
  const std::vector<QuantizedLayerInfo> layers = calibrated(small_cnn(), images(4), recipe)->layers();
  CHECK(layers[0].precision.is_float());
  CHECK(layers[1].precision == six);
  CHECK((layers[2].precision == four && layers[2].repairs.rounding && !layers[3].repairs.any()));

  recipe.layers = {{"block*", four}};
  CHECK_FAILS_WITH(calibrated(small_cnn(), images(4), recipe), "no layer \"block*\"");
  recipe.layers = {{"f*", four}, {"*1", six}};
  CHECK_FAILS_WITH(calibrated(small_cnn(), images(4), recipe),
                   "\"*1\" and \"f*\" say different things of layer \"fc1\"");
}

TEST_CASE("a transposed convolution is a layer, with the sums that training sees") {
  struct Case {
    Shape weight;
    Size2d stride;
    Padding2d padding;
    Size2d extra;
    int groups;
    Size2d dilation;
  };
  manual_seed(1);
  const Tensor x = noise({2, 4, 5, 4});
  const TemporaryFolder folder;
  for (const Case& each : {Case{{4, 3, 2, 2}, 2, 0, 0, 1, 1}, Case{{4, 3, 3, 5}, {2, 3}, {1, 3, 0, 2}, {1, 2}, 2, 1},
                           Case{{4, 1, 2, 3}, {3, 1}, 1, {1, 0}, 4, {1, 2}}}) {
    const auto model = formula({{"weight", noise(each.weight)}, {"bias", noise({each.weight[1] * each.groups})}},
                               [&](const Tensor& input, const Tensors& own) {
                                 return conv_transpose2d(input, own[0], own[1], each.stride, each.padding, each.extra,
                                                         each.groups, each.dilation);
                               });
    CHECK(decibels((*model)(x), (*calibrated(model, x))(x)) > 34);
    for (const Precision& precision : {Precision{Scheme::per_channel_affine(5)}, Precision{Scheme::binary()},
                                       Precision{Scheme::per_group(4, 4), Scheme::per_tensor_affine(), true}}) {
      CAPTURE(precision.name());
      const auto quantized = calibrated(model, x, recipe_for(precision, {true, true, true}));
      const Tensor exact = (*quantized)(x);
      quantized->train();
      CHECK(decibels(exact, (*quantized)(x)) > 100);
      quantized->convert();
      save_model(folder / "model.safetensors", *quantized, {x}, {{}, {}, {{"input", {{0, "batch"}}}}});
      CHECK(equal((*load_model(folder / "model.safetensors"))(x.to(Device::cpu())), exact.to(Device::cpu())));
    }
  }
}

}  // namespace
}  // namespace torshq::testing
