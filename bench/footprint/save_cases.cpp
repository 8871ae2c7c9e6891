// Quantizes a model into NAME.safetensors, and writes to NAME.cases what it gave before it was saved, at other sizes
// than the example's. Only bits are compared, so the data is random, and the CNN and the TFT are not trained.
#include <cstdio>
#include <functional>

#include "cases.hpp"

namespace {

using namespace torshq;

struct Size {
  std::int64_t batch, length;
};

struct Subject {
  std::shared_ptr<Module> model;
  Recipe recipe;
  std::function<Tensors(Size)> inputs;
  std::vector<Size> sizes;  // the example's, and then those of the cases
};

// As in examples/quickstart.cpp.
class Cnn : public Module {
  Tensor forward(const Tensor& images) override {
    Tensor x = max_pool2d(relu(norm1(conv1(images))), 2);
    x = max_pool2d(relu(norm2(conv2(x))), 2);
    return fc2(relu(fc1(flatten(x, 1))));
  }

  Module& conv1 = add<nn::Conv2d>("conv1", 1, 32, 3, 1, 1);
  Module& norm1 = add<nn::BatchNorm2d>("norm1", 32);
  Module& conv2 = add<nn::Conv2d>("conv2", 32, 64, 3, 1, 1);
  Module& norm2 = add<nn::BatchNorm2d>("norm2", 64);
  Module& fc1 = add<nn::Linear>("fc1", 256, 128);
  Module& fc2 = add<nn::Linear>("fc2", 128, 10);
};

Subject cnn() {
  const auto model = std::make_shared<Cnn>();
  const auto images = [](Size size) { return Tensors{rand({size.batch, 1, size.length, size.length})}; };
  model->call(images({32, 8}));  // so that batch norm has statistics
  const Recipe mixed{{}, {{"conv2", {Scheme::per_channel_symmetric(3)}}, {"fc1", {Scheme::ternary()}}}};
  return {model, mixed, images, {{32, 8}, {1, 8}, {7, 8}, {100, 8}}};
}

Subject tft() {
  const nn::TftConfig config;
  const auto series = [config](Size size) {
    return Tensors{randn({size.batch, config.static_features}), randn({size.batch, size.length, config.past_features}),
                   randn({size.batch, size.length / 4, config.future_features})};
  };
  return {std::make_shared<nn::TemporalFusionTransformer>(config), {}, series, {{4, 24}, {1, 4}, {3, 50}, {9, 24}}};
}

Subject resnet18(const std::string& folder) {
  const auto images = [](Size size) { return Tensors{randn({size.batch, 3, size.length, size.length})}; };
  return {load_onnx(folder + "/resnet18.onnx"), {}, images, {{2, 224}, {1, 224}, {5, 224}, {3, 160}}};
}

Subject minilm(const std::string& folder) {
  const auto tokens = [](Size size) {
    const Shape shape = {size.batch, size.length};
    const Tensor mask = arange(size.length) < randint(1, size.length + 1, {size.batch, 1});
    return Tensors{randint(1000, 30000, shape), mask.to(DType::i64), full(shape, 0, DType::i64)};
  };
  return {load_onnx(folder + "/minilm.onnx"), {}, tokens, {{2, 16}, {1, 1}, {1, 128}, {5, 37}}};
}

Subject subject_named(const std::string& name, const std::string& folder) {
  if (name == "cnn") return cnn();
  if (name == "tft") return tft();
  if (name == "resnet18") return resnet18(folder);
  if (name == "minilm") return minilm(folder);
  throw Error("there is no model \"" + name + '"');
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 3) throw Error("usage: save_cases cnn|tft|resnet18|minilm ONNX_FOLDER");
  const std::string name = argv[1];
  manual_seed(0);
  const Subject subject = subject_named(name, argv[2]);
  const Tensors example = subject.inputs(subject.sizes[0]);
  QuantizedModel quantized(subject.model, subject.recipe);
  quantized.calibrate(std::vector<Batch>{{example, {}}});
  quantized.eval();
  std::ofstream file(name + ".cases", std::ios::binary);
  for (std::size_t index = 1; index < subject.sizes.size(); ++index) {
    const Tensors inputs = subject.inputs(subject.sizes[index]);
    const Tensors outputs = quantized.call(inputs);
    if (any(isnan(outputs[0])).item<bool>()) throw Error(name + " gives NaN, which would prove nothing");
    write_tensors(file, inputs);
    write_tensors(file, outputs);
  }
  save_model(name + ".safetensors", quantized, example);
} catch (const std::exception& error) {
  std::fprintf(stderr, "save_cases: %s\n", error.what());
  return 1;
}
