// The repair that follows the error through the network.
#include "nn/recurrent.hpp"
#include "quant/models.hpp"
#include "quant/passes/rounding.hpp"
#include "support/temporary_folder.hpp"

namespace torshq::testing {
namespace {

Repairs following() {
  Repairs repairs;
  repairs.following = true;
  return repairs;
}

double decibels_after(const std::shared_ptr<Module>& model, const Recipe& recipe, const Dataset& data,
                      const Tensor& other) {
  QuantizedModel quantized(model, recipe);
  quantized.calibrate(data);
  return decibels((*model)(other), quantized(other));
}

TEST_CASE("an input factor solves its damped system, in its own order and in groups") {
  constexpr std::int64_t kSize = 75;
  const Tensor x = randn({400, kSize}) * (rand({kSize}) + 0.5) + randn({400, 1}), wanted = randn({kSize, 3});
  const Tensor gram = matmul(transpose(x, 0, 1), x), diagonal = gram * eye(kSize);
  const Floats products = gram.to_vector(), none(kSize);
  const float* const panel = products.data();
  const detail::InputFactor factor({&panel, 1}, kSize, none, none, 1e9);
  const detail::InputFactor grouped = factor.in_groups(8);
  for (const detail::InputFactor* each : {&factor, &grouped}) {
    Floats solved = matmul(gram + eye(kSize) * (sum(diagonal) / kSize * 0.01), wanted).to_vector();
    each->solve(solved.data(), 3);
    CHECK(allclose(tensor(solved, {kSize, 3}), wanted, 1e-3, 1e-3));
  }
  int changes = 0;
  for (std::size_t place = 1; place < kSize; ++place)
    changes += grouped.order[place] / 8 != grouped.order[place - 1] / 8;
  CHECK(changes == 9);
  CHECK(grouped.order.back() == factor.order.back());
}

// The second layer can undo nearly all that the first one's two bits do, since it has more inputs than the model.
TEST_CASE("a layer makes up for the error of those before it, and of the value that it is added to") {
  manual_seed(2);
  const NamedTensors weights = {{"first", noise({64, 16})}, {"second", noise({64, 64}) * 0.1}};
  const auto chain = formula(weights, [](const Tensor& x, const Tensors& w) { return linear(linear(x, w[0]), w[1]); });
  const auto residual = formula(weights, [](const Tensor& x, const Tensors& w) {
    const Tensor hidden = linear(x, w[0]);
    return linear(hidden, w[1]) + hidden;
  });
  const Dataset data(noise({1024, 16}), Tensor(), 64);
  const Tensor other = noise({256, 16});
  for (const Scheme& fine : {Scheme::per_channel_symmetric(), Scheme::signed_groups(8)}) {
    for (const auto& model : {chain, residual}) {
      Recipe recipe = recipe_for(Precision::weight_only(fine), {true});
      recipe.layers[":first"] = Precision::weight_only(Scheme::per_channel_symmetric(2));
      const double alone = decibels_after(model, recipe, data, other);
      recipe.repairs = following();
      CHECK(decibels_after(model, recipe, data, other) > alone + 20);
    }
  }
}

TEST_CASE("following helps convolutions and recurrent layers, and does no harm on little data") {
  const auto cnn = small_cnn(3);
  // Neighbouring pixels are alike, as in photographs: white noise leaves a convolution nothing to compensate with.
  const auto tinted = [](std::int64_t count) {
    const Tensor pixels = images(count);  // first, whichever operand a compiler would start with
    return pixels + noise({count, 3, 1, 1}) * 2;
  };
  const Tensor other = tinted(128);
  const Dataset many(tinted(256), Tensor(), 32), few(tinted(3), Tensor(), 3);
  for (const Scheme& scheme : {Scheme::per_channel_symmetric(3), Scheme::nested_groups(3, 16)}) {
    const double nearest = decibels_after(cnn, {{scheme}}, many, other);
    CHECK(decibels_after(cnn, recipe_for({scheme}, following()), many, other) > nearest + 4);
    CHECK(decibels_after(cnn, recipe_for({scheme}, following()), few, other) >
          decibels_after(cnn, {{scheme}}, few, other) - 1);
  }
  const auto lstm = std::make_shared<nn::LSTM>(8, 32, nn::RecurrentOptions{1, true, true});
  lstm->to(test_device());
  const auto sequences = [] {
    const Tensor steps = noise({64, 6, 8});
    return steps + noise({64, 1, 1}) * 2;
  };
  const Dataset data(sequences(), Tensor(), 32);
  const Precision coarse = Precision::weight_only(Scheme::per_channel_symmetric(3));
  const Tensor unseen = sequences();
  CHECK(decibels_after(lstm, recipe_for(coarse, following()), data, unseen) >
        decibels_after(lstm, {coarse}, data, unseen) + 3);
}

TEST_CASE("a followed model is saved before and after its conversion, and adds no bias") {
  const TemporaryFolder folder;
  const Tensor x = images(32);
  const Recipe recipe = recipe_for({Scheme::per_group(4, 8)}, following());
  CHECK(Recipe::from_json(recipe.json()) == recipe);
  CHECK(recipe != Recipe{recipe.others});
  const auto model = calibrated(small_cnn(), x, recipe);
  CHECK(model->weight_bytes() == calibrated(small_cnn(), x, {recipe.others})->weight_bytes());
  const Tensor expected = (*model)(x);
  for (const bool converted : {false, true}) {
    if (converted) model->convert();
    model->save(folder / "model.safetensors");
    QuantizedModel loaded(small_cnn());
    loaded.load(folder / "model.safetensors");
    CHECK(equal(loaded(x), expected));
  }
}

TEST_CASE("a head that shares an embedding's codes leaves them as they are") {
  const auto model = formula({{"table", noise({40, 32})}},
                             [](const Tensor& x, const Tensors& w) { return linear(embedding(x, w[0]), w[0]); });
  const Tensor tokens = randint(0, 40, {8, 20}).to(test_device());
  const Precision precision = Precision::weight_only(Scheme::nested_groups(4));
  CHECK(equal((*calibrated(model, tokens, recipe_for(precision, following())))(tokens),
              (*calibrated(model, tokens, {precision}))(tokens)));
}

}  // namespace
}  // namespace torshq::testing
