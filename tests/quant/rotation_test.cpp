// The repair that rotates a layer's inputs and weights.
#include "formats/rotation.hpp"

#include "onnx/onnx.hpp"
#include "quant/models.hpp"
#include "quant/save_model.hpp"
#include "runtime/graph_model.hpp"
#include "support/temporary_folder.hpp"

namespace torshq::testing {
namespace {

Repairs rotating(Repairs others = {}) {
  others.rotation = true;
  return others;
}

// A grouped convolution, a transposed one and a matmul, from [n, 16, 5, 4].
std::shared_ptr<Module> mixed_layers() {
  return formula({{"conv", noise({24, 8, 3, 3})}, {"up", noise({24, 4, 2, 2})}, {"last", noise({96, 7})}},
                 [](const Tensor& x, const Tensors& w) {
                   const Tensor features = relu(conv2d(x, w[0], {}, 1, 0, 1, 2));
                   return matmul(flatten(conv_transpose2d(features, w[1], {}, 2), 1), w[2]);
                 });
}

TEST_CASE("a rotation is orthogonal, keeps its values, and spreads what all channels share") {
  CHECK((detail::hadamard_rotation(4, test_device()) * 2).to_vector() ==
        Floats{1, 1, 1, 1, 1, -1, 1, -1, 1, 1, -1, -1, -1, 1, 1, -1});
  for (const int size : {2, 8, 16, 32}) {
    const Tensor rotation = detail::hadamard_rotation(size, test_device());
    CHECK(amax(abs(linear(rotation, rotation) - eye(size, test_device()))).item() < 1e-6);
    CHECK(amax(abs(sum(rotation, 0))).item() < 1.42);
  }
}

TEST_CASE("rotated layers of every kind give the float results, with each other repair") {
  manual_seed(1);
  const auto model = mixed_layers();
  const Tensor loudness = exp(noise({16, 1, 1})), x = noise({64, 16, 5, 4}) * loudness + 1;
  for (const Scheme& scheme : {Scheme::per_channel_symmetric(), Scheme::signed_groups(8)}) {
    for (const Repairs& others : {Repairs{}, Repairs{true, true, true}, Repairs{false, false, true, false, true}}) {
      CAPTURE(others.name());
      const auto rotated = calibrated(model, x, recipe_for({scheme}, rotating(others)));
      for (const QuantizedLayerInfo& layer : rotated->layers())
        CHECK((layer.repairs.rotation && layer.precision.dynamic));
      const Tensor y = (*rotated)(x);
      CHECK(decibels((*model)(x), y) > 30);
      rotated->train();
      CHECK(decibels(y, (*rotated)(x)) > 40);
    }
  }
}

TEST_CASE("rotation tames loud weights and inputs, and compensation still works after it") {
  manual_seed(2);
  const auto heavy_tailed = [](const Shape& shape) { return pow(noise(shape), 3); };
  const auto layer = linear_layer(heavy_tailed({24, 96}));
  const Tensor mixing = noise({96, 96}) * pow(0.95, arange(96, test_device()));
  const Tensor x = linear(noise({1024, 96}), mixing), other = linear(noise({256, 96}), mixing);
  const auto gained = [&](const Precision& precision, const Repairs& repairs, const Tensor& inputs) {
    return decibels((*layer)(inputs), (*calibrated(layer, x, recipe_for(precision, repairs)))(inputs));
  };
  for (const Scheme& scheme : {Scheme::per_channel_symmetric(3), Scheme::nested_groups(3), Scheme::ternary()}) {
    CAPTURE(scheme.name());
    const Precision precision = Precision::weight_only(scheme);
    const double rotated = gained(precision, rotating(), other);
    CHECK(rotated > gained(precision, {}, other) + 1);
    CHECK(gained(precision, rotating({true, false, true}), other) > rotated + 4);
  }
  const Precision coarse_input{Scheme::per_channel_symmetric(), Scheme::per_tensor_affine(4), true};
  const Tensor spiky = heavy_tailed({256, 96});
  CHECK(gained(coarse_input, rotating(), spiky) > gained(coarse_input, {}, spiky) + 2);
}

TEST_CASE("a rotated model keeps its bits through a move, a conversion and both ways of loading, and goes to ONNX") {
  manual_seed(3);
  const TemporaryFolder folder;
  const auto floats = mixed_layers();
  const Tensor x = noise({32, 16, 5, 4}), on_cpu = x.to(Device::cpu());
  for (const Scheme& scheme : {Scheme::per_channel_symmetric(3), Scheme::nested_groups(3)}) {
    const Recipe recipe = recipe_for({scheme}, rotating({true, false, true}));
    CHECK(Recipe::from_json(recipe.json()) == recipe);
    CHECK(recipe != recipe_for({scheme}, {true, false, true}));
    const auto model = calibrated(floats, x, recipe);
    const Tensor expected = (*model)(x);
    for (const bool converted : {false, true}) {
      if (converted) model->convert();
      model->save(folder / "model.safetensors");
      QuantizedModel loaded(floats);
      loaded.load(folder / "model.safetensors");
      CHECK(equal(loaded(x), expected));
      CHECK(equal((*load_model(folder / "model.safetensors"))(on_cpu).to(test_device()), expected));
      loaded.to(mock_device());
      CHECK(equal(loaded(x.to(mock_device())).to(test_device()), expected));
      loaded.to(test_device());
    }
    save_onnx(folder / "model.onnx", *model, {x});
    CHECK(decibels(expected, (*load_onnx(folder / "model.onnx"))(on_cpu).to(test_device())) > 45);
  }
}

TEST_CASE("odd channels and a tied head are left unrotated, and other runtimes refuse it") {
  manual_seed(4);
  const Recipe recipe = recipe_for({}, rotating());
  const std::vector<QuantizedLayerInfo> layers = calibrated(small_cnn(), images(4), recipe)->layers();
  CHECK((!layers[0].repairs.rotation && !layers[0].precision.dynamic && layers[1].repairs.rotation));

  const auto tied = std::make_shared<TiedModel>();
  const Tensor ids = arange(11, test_device());
  const auto model = calibrated(tied, ids, recipe);
  CHECK(!model->layers()[1].repairs.rotation);
  CHECK(decibels((*tied)(ids), (*model)(ids)) > 35);

  Recipe aimed = recipe;
  aimed.target = Target::onnxruntime;
  CHECK_FAILS_WITH(calibrated(small_cnn(), images(4), aimed), "\"rotation\" cannot be made for onnxruntime");
}

}  // namespace
}  // namespace torshq::testing
