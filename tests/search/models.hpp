// Small models and data for the tests of this folder.
#pragma once
#include <doctest/doctest.h>

#include <memory>
#include <string>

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

inline bool contains(const std::string& whole, const std::string& part) {
  return whole.find(part) != std::string::npos;
}

}  // namespace torshq::testing
