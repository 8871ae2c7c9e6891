// Small models and data for the tests of this folder.
#pragma once
#include <doctest/doctest.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "support/devices.hpp"
#include "torshq.hpp"

namespace torshq::testing {

#define CHECK_FAILS_WITH(expression, words) CHECK_THROWS_WITH_AS(expression, doctest::Contains(words), Error)

// Layers "wide" (12 to 48), "middle" (48 to 40) and "head" (40 to 5), with a residual branch around "middle".
class SmallClassifier : public Module {
 public:
  Tensor forward(const Tensor& x) override {
    ++forwards;
    const Tensor hidden = dropout(relu(wide_(x)), 0.1F, is_training());
    return head_(relu(middle_(hidden)) + slice(hidden, 1, 0, 40)) * 6;
  }

  int forwards = 0;

 private:
  Module& wide_ = add<nn::Linear>("wide", 12, 48);
  Module& middle_ = add<nn::Linear>("middle", 48, 40);
  Module& head_ = add<nn::Linear>("head", 40, 5);
};

template <class Model>
std::shared_ptr<Model> seeded_model(std::uint64_t seed = 1) {
  manual_seed(seed);
  auto model = std::make_shared<Model>();
  model->to(test_device());
  return model;
}

// Labels drawn from the model's own softmax, so that it is calibrated and sometimes wrong.
inline Dataset labelled_by(Module& model, const Tensor& inputs, std::int64_t batch_size) {
  const ModuleModeScope in_eval(model, false);
  const Tensor logits = model(inputs.to(model.device())).to(Device::cpu());
  return {inputs, argmax(logits - log(-log(rand(logits.shape()) + 1e-20)), -1), batch_size};
}

inline Dataset classifier_data(Module& model, std::int64_t samples, std::int64_t batch_size = 100) {
  return labelled_by(model, randn({samples, 12}), batch_size);
}

inline std::shared_ptr<QuantizedModel> calibrated(const std::shared_ptr<Module>& model, const Recipe& recipe,
                                                  const Dataset& data) {
  auto quantized = std::make_shared<QuantizedModel>(model, recipe);
  quantized->calibrate(data);
  quantized->convert();
  return quantized;
}

// Gives what a function makes of its inputs.
class Mapping : public Module {
 public:
  explicit Mapping(std::function<Tensors(const Tensors&)> function = [](const Tensors& inputs) { return inputs; })
      : function_(std::move(function)) {}
  Tensors forward_many(const Tensors& inputs) override { return function_(inputs); }
  Device device() const override { return test_device(); }

 private:
  std::function<Tensors(const Tensors&)> function_;
};

class WarningLog : detail::Pinned {
 public:
  WarningLog() {
    set_log_sink([this](const std::string& message) { lines.push_back(message); });
  }
  ~WarningLog() { set_log_sink({}); }

  std::vector<std::string> lines;
};

inline std::string all_of(const std::vector<std::string>& lines) {
  std::string whole;
  for (const std::string& line : lines) whole += line + '\n';
  return whole;
}

inline bool contains(const std::string& whole, const std::string& part) {
  return whole.find(part) != std::string::npos;
}

}  // namespace torshq::testing
