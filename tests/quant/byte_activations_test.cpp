// Recipe::byte_activations: what is evaluated is what ships, and no image between the layers is stored in f32.
#include <doctest/doctest.h>

#include <cmath>

#include "onnx/export_models.hpp"
#include "support/devices.hpp"
#include "support/temporary_folder.hpp"

namespace torshq {
namespace {

using export_models::calibrated;
using testing::TemporaryFolder;

// A residual, a squeeze-and-excite gate, a split with a concatenation, and a skip around a pool.
class Branching : public Module {
 public:
  Branching() {
    for (int step = 0; step < 8; ++step) (*this)(randn({4, 3, 16, 16}));  // moves the running statistics
    eval();
  }

 private:
  Tensor forward(const Tensor& images) override {
    const Tensor x = relu(stem(images));
    const Tensor sum = relu(second(hardswish(first(x))) + x);
    const Tensor each = hardswish(norm(depthwise(sum)));
    const Tensor gated = each * sigmoid(excite(adaptive_avg_pool2d(each, 1)));
    const Tensor halves = silu(widen(gated));
    const Tensor skip = relu(join(concat({halves, gelu(half(narrow(halves, 1, 8, 8)))}, 1)));
    return head(concat({skip, relu(up(max_pool2d(skip, 2)))}, 1));
  }
  Module& stem = add<nn::Conv2d>("stem", 3, 16, 3, 1, 1);
  Module& first = add<nn::Conv2d>("first", 16, 16, 3, 1, 1);
  Module& second = add<nn::Conv2d>("second", 16, 16, 1);
  Module& depthwise = add<nn::Conv2d>("depthwise", 16, 16, 3, 1, 1, 1, 16, false);
  Module& norm = add<nn::BatchNorm2d>("norm", 16);
  Module& excite = add<nn::Conv2d>("excite", 16, 16, 1);
  Module& widen = add<nn::Conv2d>("widen", 16, 16, 1);
  Module& half = add<nn::Conv2d>("half", 8, 8, 3, 1, 1);
  Module& join = add<nn::Conv2d>("join", 24, 16, 1);
  Module& up = add<nn::ConvTranspose2d>("up", 16, 16, 2, 2);
  Module& head = add<nn::Conv2d>("head", 32, 2, 1);
};

Recipe in_bytes(Recipe recipe = {}) {
  recipe.byte_activations = true;
  return recipe;
}

double decibels_between(const Tensor& wanted, const Tensor& got) {
  return 10 * std::log10(sum(square(wanted)).item<double>() / sum(square(wanted - got)).item<double>());
}

// As it was written, and as two kinds of graph.
std::vector<std::shared_ptr<Module>> branching_models(const TemporaryFolder& folder, const Tensor& x) {
  const auto model = std::make_shared<Branching>();
  save_onnx(folder / "float.onnx", *model, {x});
  save_model(folder / "float.safetensors", *model, {x});
  return {model, load_onnx(folder / "float.onnx"), load_model(folder / "float.safetensors")};
}

TEST_CASE("byte_activations is kept by a recipe, and is for torshq's own target") {
  CHECK(Recipe::from_json(in_bytes().json()) == in_bytes());
  CHECK(in_bytes() != Recipe());
  CHECK(Recipe().json().find("byte_activations") == std::string::npos);
  Recipe aimed = in_bytes();
  aimed.target = Target::openvino;
  CHECK_THROWS_WITH(QuantizedModel(std::make_shared<nn::Linear>(4, 4), aimed), doctest::Contains("only for torshq"));
}

TEST_CASE("with byte_activations the evaluated model is the converted, the saved and the exported one") {
  manual_seed(2);
  const TemporaryFolder folder;
  const Tensor x = randn({4, 3, 16, 16});
  for (const std::shared_ptr<Module>& model : branching_models(folder, x)) {
    const Tensor floats = (*model)(x), plain = (*calibrated(model, {}, x))(x);
    const auto quantized = calibrated(model, in_bytes(), x);
    const Tensor evaluated = (*quantized)(x);
    CHECK_FALSE(equal(evaluated, plain));
    CHECK(decibels_between(floats, evaluated) > decibels_between(floats, plain) - 3);

    QuantizedModel resumed(model);
    quantized->save(folder / "training.safetensors");
    resumed.load(folder / "training.safetensors");
    CHECK(equal(resumed(x), evaluated));
    save_onnx(folder / "int8.onnx", *quantized, {x});
    CHECK(decibels_between(evaluated, (*load_onnx(folder / "int8.onnx"))(x)) > 70);

    quantized->convert();
    save_model(folder / "int8.safetensors", *quantized, {x});
    const std::shared_ptr<GraphModel> shipped = load_model(folder / "int8.safetensors");
    for (int call = 0; call < 4; ++call) CHECK(equal((*shipped)(x), evaluated));
    CHECK(equal((*quantized)(x), evaluated));
    quantized->to(testing::test_device());
    CHECK(equal((*quantized)(x.to(testing::test_device())).to(Device::cpu()), evaluated));
  }
}

TEST_CASE("with byte_activations a call holds no image in f32") {
  manual_seed(2);
  const TemporaryFolder folder;
  const Tensor x = randn({4, 3, 32, 32});
  for (const std::shared_ptr<Module>& model : branching_models(folder, x)) {
    const auto temporary_bytes = [&](const Recipe& recipe) {
      const auto quantized = calibrated(model, recipe, x);
      quantized->convert();
      const ModeScope deferred(Mode::deferred);
      const Tensor y = (*quantized)(x);
      const std::size_t bytes = pending_memory().bytes_temporaries;
      drain();
      return bytes;
    };
    // An image in f32 takes four of these, and lives beside its own codes and the bytes of a neighbour.
    constexpr std::size_t kImageBytes = std::size_t{4} * 16 * 32 * 32;
    CHECK(temporary_bytes({}) >= 6 * kImageBytes);
    CHECK(temporary_bytes(in_bytes()) < 6 * kImageBytes);
  }
}

// As in a DenseNet: the stem's channels differ 64 times in loudness, and a norm after a pool and a sum evens them out.
class Renormed : public Module {
 public:
  Renormed() {
    Tensor weight = stem.parameters()[0];
    weight.assign(weight * reshape(exp(linspace(0, std::log(64.0), 8)), {8, 1, 1, 1}));
    for (int step = 0; step < 60; ++step) (*this)(randn({4, 3, 16, 16}));
    eval();
  }

 private:
  Tensor forward(const Tensor& images) override {
    const Tensor x = avg_pool2d(stem(images), 2);
    return head(norm(side(x) * 0.01 + x));
  }
  Module& stem = add<nn::Conv2d>("stem", 3, 8, 3, 1, 1);
  Module& side = add<nn::Conv2d>("side", 8, 8, 1);
  Module& norm = add<nn::BatchNorm2d>("norm", 8);
  Module& head = add<nn::Conv2d>("head", 8, 2, 1);
};

TEST_CASE("byte_activations rounds nothing that a norm would magnify, and nothing between finer inputs") {
  manual_seed(2);
  const Tensor x = randn({4, 3, 16, 16});
  const auto renormed = std::make_shared<Renormed>();
  CHECK(equal((*calibrated(renormed, in_bytes(), x))(x), (*calibrated(renormed, {}, x))(x)));

  const auto model = std::make_shared<Branching>();
  Recipe fine;
  fine.others.activations = Scheme::per_tensor_affine(16);
  CHECK(calibrated(model, in_bytes(), x)->summary().find("rounded to bytes") != std::string::npos);
  CHECK(calibrated(model, in_bytes(fine), x)->summary().find("rounded to bytes") == std::string::npos);
  CHECK(decibels_between((*calibrated(model, fine, x))(x), (*calibrated(model, in_bytes(fine), x))(x)) > 70);
}

TEST_CASE("where bytes pass between layers, a trial measures what calibrating that layer alone gives") {
  manual_seed(2);
  const TemporaryFolder folder;
  const Tensor x = randn({4, 3, 16, 16});
  const Dataset data(std::vector<Batch>{{{x}, {}}});
  Recipe aimed;
  aimed.target = Target::onnxruntime;
  for (const std::shared_ptr<Module>& model : branching_models(folder, x)) {
    const Tensor floats = (*model)(x);
    for (const Recipe& recipe : {in_bytes(), aimed}) {
      SensitivityOptions options;
      options.recipe = recipe;
      options.candidates = {Precision()};
      const SensitivityAnalyzer analyzer(data, Metric::divergence(), options);
      const SensitivityResults measured = analyzer.analyze(*model), estimated = analyzer.estimate(*model);
      CHECK(equal((*model)(x), floats));
      for (std::size_t layer = 0; layer < measured.layers.size(); ++layer) {
        CAPTURE(measured.layers[layer].layer);
        Recipe alone = recipe;
        alone.others = Precision::float32();
        alone.layers[measured.layers[layer].layer] = {};
        const double wanted = evaluate(*calibrated(model, alone, x), data, Metric::divergence());
        CHECK(measured.layers[layer].trials[0].drop / wanted == doctest::Approx(1).epsilon(0.05));
        CHECK(estimated.layers[layer].trials[0].drop < 3 * wanted);
      }
    }
  }
}

TEST_CASE("following the error gains as much with byte_activations as without") {
  manual_seed(2);
  const Tensor x = randn({16, 3, 16, 16});
  const auto model = std::make_shared<Branching>();
  Recipe recipe{{Scheme::per_channel_symmetric(5)}};
  recipe.repairs.following = true;
  const auto decibels = [&](const Recipe& tried) {
    return decibels_between((*model)(x), (*calibrated(model, tried, x))(x));
  };
  CHECK(decibels(in_bytes(recipe)) > decibels(recipe) - 2);
}

TEST_CASE("training with byte_activations sees the roundings that the shipped model has") {
  manual_seed(2);
  const Tensor x = randn({4, 3, 16, 16});
  const auto model = std::make_shared<Branching>();
  CHECK_THROWS_WITH(QuantizedModel(model, in_bytes())(x), doctest::Contains("which byte_activations needs"));
  const auto quantized = calibrated(model, in_bytes({{Scheme::per_channel_symmetric(3)}}), x);
  const Tensor floats = (*model)(x), before = (*quantized)(x);
  Adam adam(quantized->parameters(), 2e-3F);
  quantized->train();
  for (int step = 0; step < 30; ++step) {
    Tape tape;
    tape.backward(mse_loss((*quantized)(x), floats));
    adam.step();
    adam.zero_grad();
  }
  quantized->freeze_ranges();
  const Tensor trained = (*quantized)(x);
  quantized->eval();
  CHECK(decibels_between(floats, (*quantized)(x)) > decibels_between(floats, before) + 3);
  CHECK(decibels_between(trained, (*quantized)(x)) > 40);
}

}  // namespace
}  // namespace torshq
