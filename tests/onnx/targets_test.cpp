// What a target does within torshq. export_peers/ runs the files in the runtimes themselves.
#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <filesystem>

#include "onnx/export/writer.hpp"
#include "onnx/export_models.hpp"
#include "support/devices.hpp"
#include "support/temporary_folder.hpp"

namespace torshq {
namespace {

namespace proto = detail::onnx;
using export_models::calibrated;
using export_models::Residual;
using testing::TemporaryFolder;

Recipe aimed_at(Target target, Recipe recipe = {}) {
  recipe.target = target;
  return recipe;
}

double decibels(const Tensor& wanted, const Tensor& got) {
  return 10 * std::log10(sum(square(wanted)).item<double>() / sum(square(wanted - got)).item<double>());
}

std::ptrdiff_t count_of(const std::string& path, const char* op) {
  const std::vector<proto::NodeProto> nodes = proto::parse(detail::map_file(path)).graph.nodes;
  return std::count_if(nodes.begin(), nodes.end(), [&](const proto::NodeProto& node) { return node.op == op; });
}

struct Warnings {
  Warnings() {
    set_log_sink([this](const std::string& message) { text += message + '\n'; });
  }
  ~Warnings() { set_log_sink({}); }
  bool say(const char* words) const { return text.find(words) != std::string::npos; }

  std::string text;
};

// As it was written, and as a graph.
std::vector<std::shared_ptr<Module>> residual_models(const TemporaryFolder& folder) {
  manual_seed(3);
  const auto model = std::make_shared<Residual>();
  model->eval();
  const SaveOnnxOptions rows = {{}, {}, {{"input", {{0, "batch"}}}}};
  save_onnx(folder / "float.onnx", *model, {randn({2, 3, 8, 8})}, rows);
  save_model(folder / "float.safetensors", *model, {randn({2, 3, 8, 8})}, rows);
  return {model, load_onnx(folder / "float.onnx"), load_model(folder / "float.safetensors")};
}

TEST_CASE("a recipe keeps its target, and one without a target is written as it was") {
  const Recipe recipe = aimed_at(Target::openvino);
  CHECK(Recipe::from_json(recipe.json()) == recipe);
  CHECK(recipe != Recipe());
  CHECK(Recipe().json().find("target") == std::string::npos);
  CHECK_THROWS_WITH(Recipe::from_json(R"({"target": "ort"})"), doctest::Contains("onnxruntime, openvino and tensorrt"));
  Recipe changed = recipe;
  auto& [others, layers, weight_range, activation_range, percentile, repairs, layer_repairs] = changed;
  percentile = 99;
  CHECK(changed.percentile == 99);
  auto& [rounding, refit, smoothing, equalization] = repairs;
  smoothing = true;
  CHECK(changed.repairs.smoothing);
}

TEST_CASE("under a target the evaluated model is the converted, the saved and the exported one") {
  manual_seed(2);
  const TemporaryFolder folder;
  const Tensor x = randn({16, 3, 8, 8});
  for (const std::shared_ptr<Module>& model : residual_models(folder)) {
    const Tensor floats = (*model)(x);
    const auto quantized = calibrated(model, aimed_at(Target::onnxruntime), x);
    const Tensor evaluated = (*quantized)(x);
    CHECK(decibels(floats, evaluated) > 30);
    CHECK(equal((*model)(x), floats));

    QuantizedModel resumed(model);
    quantized->save(folder / "training.safetensors");
    resumed.load(folder / "training.safetensors");
    CHECK(equal(resumed(x), evaluated));
    CHECK(equal((*load_model(folder / "training.safetensors"))(x), evaluated));

    save_onnx(folder / "int8.onnx", *quantized, {x});
    CHECK(count_of(folder / "int8.onnx", "BatchNormalization") == 0);
    CHECK(count_of(folder / "int8.onnx", "Relu") == 2);  // after the sums; the others are in their grids
    CHECK(decibels(evaluated, (*load_onnx(folder / "int8.onnx"))(x)) > 70);

    quantized->convert();
    CHECK(equal((*quantized)(x), evaluated));
    quantized->save(folder / "converted.safetensors");
    resumed.load(folder / "converted.safetensors");
    CHECK(equal(resumed(x), evaluated));
  }
}

TEST_CASE("a model with a target keeps its bits on another device") {
  manual_seed(2);
  const TemporaryFolder folder;
  const Warnings of_constraints;
  const auto check = [](const std::shared_ptr<Module>& model, const Recipe& recipe, const Tensor& x) {
    const auto quantized = calibrated(model, aimed_at(Target::onnxruntime, recipe), x);
    quantized->convert();
    const Tensor at_home = (*quantized)(x);
    quantized->to(testing::test_device());
    CHECK(equal((*quantized)(x.to(testing::test_device())).to(Device::cpu()), at_home));
  };
  for (const std::shared_ptr<Module>& model : residual_models(folder)) check(model, {}, randn({4, 3, 8, 8}));
  check(std::make_shared<nn::Linear>(40, 8), {{Scheme::per_group(4, 16)}}, randn({3, 40}));
}

TEST_CASE("training under a target sees its roundings, and calibrating again folds nothing twice") {
  manual_seed(2);
  const TemporaryFolder folder;
  const Tensor x = randn({32, 3, 8, 8});
  for (const std::shared_ptr<Module>& model : residual_models(folder)) {
    const Recipe recipe = aimed_at(Target::onnxruntime, {{Scheme::per_channel_symmetric(3)}});
    CHECK_THROWS_WITH(QuantizedModel(model, recipe)(x), doctest::Contains("which its target needs"));
    const auto quantized = calibrated(model, recipe, x);
    const Tensor floats = (*model)(x), before = (*quantized)(x);
    quantized->calibrate(std::vector<Batch>{{{x}, {}}});
    CHECK(decibels(before, (*quantized)(x)) > 40);

    quantized->learn_steps();
    Adam adam(quantized->parameters(), 2e-3F);
    quantized->train();
    for (int step = 0; step < 100; ++step) {
      Tape tape;
      tape.backward(mse_loss((*quantized)(x), floats));
      adam.step();
      adam.zero_grad();
    }
    quantized->freeze_ranges();
    const Tensor trained = (*quantized)(x);
    quantized->eval();
    const Tensor after = (*quantized)(x);
    CHECK(decibels(floats, after) > decibels(floats, before) + 3);
    CHECK(decibels(trained, after) > 30);
    save_onnx(folder / "trained.onnx", *quantized, {x});
    CHECK(decibels(after, (*load_onnx(folder / "trained.onnx"))(x)) > 70);
  }
}

TEST_CASE("the search and the remedies measure the model that their recipe gives") {
  manual_seed(2);
  const TemporaryFolder folder;
  const Warnings few_samples;
  const Dataset data = std::vector<Batch>{{{randn({24, 3, 8, 8})}, {}}};
  const Dataset calibration = std::vector<Batch>{{{randn({24, 3, 8, 8})}, {}}};
  const std::shared_ptr<Module> model = residual_models(folder)[1];
  AutoOptions automatic;
  automatic.target = Target::onnxruntime;
  automatic.calibration = calibration;
  QuantizeOptions searching;
  searching.recipe.target = Target::onnxruntime;
  searching.candidates = {{}, {Scheme::per_group(4, 32)}};
  for (const QuantizeResult& result :
       {quantize_model(model, data, automatic),
        quantize_model(model, data, Metric::divergence(), Budget().max_drop(0.05), searching)}) {
    CHECK(result.report.recipe.target == Target::onnxruntime);
    CHECK(result.report.chosen.drop ==
          doctest::Approx(compare(*model, *result.model, data, Metric::divergence()).drop).scale(0));
    for (const QuantizedLayerInfo& layer : result.model->layers()) CHECK(layer.precision.weights.group_size() == 0);
  }
}

TEST_CASE("a target changes what its runtime cannot do, and says so") {
  const auto precision = [](Target target, Precision asked, std::int64_t depth, const char* reason) {
    const Warnings warnings;
    const auto quantized =
        calibrated(std::make_shared<nn::Linear>(depth, 4), aimed_at(target, {asked}), randn({8, depth}));
    CHECK_MESSAGE(warnings.say(reason), warnings.text);
    return quantized->layers()[0].precision.name();
  };
  const Scheme bytes = Scheme::per_tensor_affine();
  CHECK(precision(Target::onnxruntime, {Scheme::per_channel_affine()}, 32, "zero points") == "w8 channel, a8");
  CHECK(precision(Target::onnxruntime, {Scheme::per_channel_symmetric(), bytes, false, false}, 32, "VNNI") ==
        "w8 channel, a8");
  CHECK(precision(Target::onnxruntime, {Scheme::per_group(8, 48)}, 96, "16, 32, 64") ==
        "w8 group 32, a8 symmetric dynamic");
  CHECK(precision(Target::openvino, Precision::weight_only(Scheme::per_group(4, 32)), 72, "short last") ==
        "w4 group 24");
  CHECK(precision(Target::tensorrt, {Scheme::per_group(4, 32)}, 128, "64 or 128") == "w4 group 64");

  Recipe attentive = aimed_at(Target::openvino);
  attentive.attention["*"] = {};
  CHECK_THROWS_WITH(QuantizedModel(std::make_shared<nn::Linear>(4, 4), attentive),
                    doctest::Contains("only for torshq"));
}

TEST_CASE("a channel with next to no weights gets a scale at which its bias fits an int32") {
  manual_seed(2);
  const TemporaryFolder folder;
  const auto layer = std::make_shared<nn::Linear>(8, 2);
  Tensor(layer->weight()).assign(randn({2, 8}) * tensor({1e-9F, 1.0F}, {2, 1}));
  Tensor(layer->bias()).assign(tensor({2.0F, 0.5F}, {2}));
  const Tensor x = randn({8, 8});
  const auto quantized = calibrated(layer, aimed_at(Target::onnxruntime), x);
  CHECK(allclose(select((*quantized)(x), 1, 0), full({8}, 2), 1e-5, 0));
  save_onnx(folder / "model.onnx", *quantized, {x});
  CHECK(count_of(folder / "model.onnx", "DequantizeLinear") == 3);
  CHECK(count_of(folder / "model.onnx", "Sub") == 0);
}

TEST_CASE("every target's file loads again with its layers, and gives what was evaluated") {
  manual_seed(2);
  const TemporaryFolder folder;
  const Warnings of_constraints;
  for (const export_models::Subject& subject : export_models::subjects()) {
    for (const auto& named : export_models::recipes_with_targets()) {
      CAPTURE(subject.name);
      CAPTURE(named.first);
      const auto quantized = calibrated(subject.model, named.second, subject.other);
      save_onnx(folder / "model.onnx", *quantized, {subject.example}, options_for(subject));
      const auto loaded = load_onnx(folder / "model.onnx");
      CHECK(decibels((*quantized)(subject.other), (*loaded)(subject.other)) > 45);
      CHECK(QuantizedModel(loaded, {Precision::float32()}).layers().size() >= quantized->layers().size());
    }
  }
}

TEST_CASE("weights beyond a file's limit go into a second file beside it") {
  manual_seed(2);
  const TemporaryFolder folder;
  nn::Linear layer(64, 32);
  const Tensor x = randn({2, 64});
  save_onnx(folder / "whole.onnx", layer, {x});
  CHECK_FALSE(std::filesystem::exists(folder / "whole.onnx.data"));
  const std::string path = folder / "split.onnx";
  detail::AtomicFile file(path);
  proto::exporting::write_model_file(proto::parse(detail::map_file(folder / "whole.onnx")), path, file, 4096);
  CHECK(std::filesystem::file_size(path) < 1024);
  CHECK(std::filesystem::file_size(path + ".data") == 64 * 32 * sizeof(float));
  CHECK(equal((*load_onnx(path))(x), (*load_onnx(folder / "whole.onnx"))(x)));
}

}  // namespace
}  // namespace torshq
