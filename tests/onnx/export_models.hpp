// Small models and recipes that between them reach every kind of layer and every way of storing one.
#pragma once
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "torshq.hpp"

namespace torshq::export_models {

// A function of the inputs, and of parameters with these shapes.
class Function : public Module {
 public:
  using Body = std::function<Tensors(const Tensors& inputs, const Tensors& parameters)>;
  explicit Function(Body body, const std::vector<Shape>& shapes = {}) : body_(std::move(body)) {
    for (const Shape& shape : shapes) add_parameter("p" + std::to_string(parameters().size()), randn(shape) * 0.3);
  }

 private:
  Tensors forward_many(const Tensors& inputs) override { return body_(inputs, parameters()); }
  Body body_;
};

class Images : public Module {
 public:
  Images() { norm(stem(randn({4, 3, 9, 7}))); }  // moves the running statistics

 private:
  Tensor forward(const Tensor& images) override {
    const Tensor x = max_pool2d(relu(norm(stem(images))), 2);
    const Tensor rows = flatten(relu(grouped(x) + x), 2);
    return head(mean(along(rows), 2));
  }
  Module& stem = add<nn::Conv2d>("stem", 3, 8, Size2d(3, 2), 1, 1);
  Module& norm = add<nn::BatchNorm2d>("norm", 8);
  Module& grouped = add<nn::Conv2d>("grouped", 8, 8, 3, 1, 1, 1, 2, false);
  Module& along = add<nn::Conv1d>("along", 8, 21, 3, 2, 1);
  Module& head = add<nn::Linear>("head", 21, 5);
};

class Residual : public Module {
 public:
  Residual() {
    for (const auto& [name, tensor] : named_parameters()) {
      if (name.find("norm") != std::string::npos) Tensor(tensor).assign(tensor + randn(tensor.shape()) * 0.3);
    }
    for (int step = 0; step < 8; ++step) (*this)(randn({4, 3, 8, 8}));  // moves the running statistics
  }

 private:
  Tensor forward(const Tensor& images) override {
    const Tensor x = max_pool2d(relu(stem_norm(stem(images))), 2);
    const Tensor y = relu(second_norm(second(relu(first(x)))) + x);
    return head(mean(relu(y + third(y)), {2, 3}));
  }
  Module& stem = add<nn::Conv2d>("stem", 3, 8, 3, 1, 1);
  Module& stem_norm = add<nn::BatchNorm2d>("stem_norm", 8);
  Module& first = add<nn::Conv2d>("first", 8, 8, 3, 1, 1);
  Module& second = add<nn::Conv2d>("second", 8, 8, 3, 1, 1, 1, 1, false);
  Module& second_norm = add<nn::BatchNorm2d>("second_norm", 8);
  Module& third = add<nn::Conv2d>("third", 8, 8, 1);
  Module& head = add<nn::Linear>("head", 8, 5);
};

// Its head is tied to its embedding.
class Tokens : public Module {
  static nn::TransformerLayerOptions layer_options() {
    nn::TransformerLayerOptions options;
    options.feedforward = 40;
    options.batch_first = options.causal = true;
    return options;
  }
  Tensor forward(const Tensor& ids) override {
    return head(block(words(ids) + places(arange(ids.size(1), ids.device()))));
  }

  nn::Embedding& words = add<nn::Embedding>("words", 19, 24);
  Module& places = add<nn::Embedding>("places", 12, 24);
  Module& block = add<nn::TransformerEncoderLayer>("block", 24, 2, layer_options());
  Module& head = add<nn::Linear>("head", words.weight());
};

struct Subject {
  std::string name;
  std::shared_ptr<Module> model;
  std::map<int, std::string> dynamic_axes;
  Tensor example, other;  // of two sizes
};

inline std::vector<Subject> subjects() {
  manual_seed(1);
  const auto products = [](const Tensors& x, const Tensors& p) {
    return Tensors{matmul(matmul(p[2], matmul(matmul(x[0], p[0]), p[1])), p[3])};
  };
  const std::vector<Shape> weights = {{20, 18}, {2, 18, 7}, {6, 5}, {7}};
  return {
      {"images", std::make_shared<Images>(), {{0, "batch"}, {2, "height"}}, randn({2, 3, 10, 7}), randn({5, 3, 17, 7})},
      {"tokens",
       std::make_shared<Tokens>(),
       {{0, "batch"}, {1, "time"}},
       randint(0, 19, {1, 12}),
       randint(0, 19, {4, 7})},
      {"products",
       std::make_shared<Function>(products, weights),
       {{0, "batch"}},
       randn({3, 2, 5, 20}),
       randn({8, 2, 5, 20})},
      {"recurrent", std::make_shared<nn::LSTM>(20, 6), {{1, "batch"}}, randn({4, 2, 20}), randn({4, 9, 20})}};
}

inline std::vector<std::pair<std::string, Recipe>> recipes() {
  const Scheme bytes = Scheme::per_tensor_affine();
  Recipe repaired{{Scheme::per_channel_symmetric(4)}};
  repaired.repairs = {true, true, true};
  return {{"int8", {}},
          {"affine", {{Scheme::per_channel_affine(), Scheme::per_tensor_symmetric()}}},
          {"tensor4", {{Scheme::per_tensor_affine(4), Scheme::per_tensor_affine(5)}}},
          {"tensor8", {{Scheme::per_tensor_symmetric()}}},
          {"groups", {{Scheme::per_group(4, 16), bytes, true}}},
          {"weights", {Precision::weight_only(Scheme::per_group(6, 8))}},
          {"inputs", {{Scheme::float32(), bytes}}},
          {"dynamic", {{Scheme::float32(), Scheme::per_tensor_symmetric(), true}}},
          {"binary", {{Scheme::binary()}}},
          {"repaired", repaired}};
}

inline std::vector<std::pair<std::string, Recipe>> recipes_with_targets() {
  std::vector<std::pair<std::string, Recipe>> all;
  for (const Target target : {Target::onnxruntime, Target::openvino, Target::tensorrt}) {
    for (auto [name, recipe] : recipes()) {
      recipe.target = target;
      if (name == "tensor8") recipe.others.dynamic = true;
      if (name == "int8" || name == "groups" ||
          (target == Target::onnxruntime && (name == "repaired" || name == "tensor8")))
        all.emplace_back(name + "-" + target_name(target), recipe);
    }
  }
  return all;
}

inline std::shared_ptr<QuantizedModel> calibrated(std::shared_ptr<Module> model, const Recipe& recipe,
                                                  const Tensor& samples) {
  auto quantized = std::make_shared<QuantizedModel>(std::move(model), recipe);
  quantized->calibrate(std::vector<Batch>{{{samples}, {}}});
  quantized->eval();
  return quantized;
}

// Without ranges, each save would check thousands of sizes.
inline SaveOnnxOptions options_for(const Subject& subject) {
  SaveOnnxOptions options{{}, {}, {{"input", subject.dynamic_axes}}};
  for (const auto& entry : subject.dynamic_axes) options.size_ranges[entry.second] = {1, 20};
  return options;
}

}  // namespace torshq::export_models
