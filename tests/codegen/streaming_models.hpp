// Two audio models that take a signal and their state, and give a signal and their next state.
#pragma once
#include <memory>
#include <string>
#include <vector>

#include "torshq.hpp"

namespace streaming_models {

using namespace torshq;

// The signal is [time, 1, 1].
class Lstm : public Module {
 public:
  static constexpr std::int64_t kUnits = 32;
  static Tensors inputs(const Tensor& signal) {
    return {reshape(signal, {-1, 1, 1}), zeros({1, 1, kUnits}), zeros({1, 1, kUnits})};
  }

 private:
  Tensors forward_many(const Tensors& given) override {
    Tensors results = cell_.call(given);
    results[0] = head_(results[0]);
    return results;
  }

  Module& cell_ = add<nn::LSTM>("cell", 1, kUnits);
  Module& head_ = add<nn::Linear>("head", kUnits, 1);
};

// Six causal convolutions, each with twice the dilation of the last. The signal is [1, 1, time].
class Convolutions : public Module {
 public:
  static constexpr std::int64_t kChannels = 16, kLayers = 6;

  explicit Convolutions(std::int64_t first_dilation) : first_dilation_(first_dilation) {
    for (std::int64_t layer = 0; layer < kLayers; ++layer) {
      layers_.push_back(
          &add<nn::Conv1d>("layer" + std::to_string(layer), kChannels, kChannels, 3, 1, 0, first_dilation << layer));
    }
  }

  Tensors inputs(const Tensor& signal) const {
    Tensors all = {reshape(signal, {1, 1, -1})};
    for (std::int64_t layer = 0; layer < kLayers; ++layer)
      all.push_back(zeros({1, kChannels, 2 * first_dilation_ << layer}));
    return all;
  }

 private:
  Tensors forward_many(const Tensors& given) override {
    Tensors results = {stem_(given[0])};
    for (Module* layer : layers_) {
      const Tensor &history = given[results.size()], window = concat({history, results[0]}, 2);
      results[0] = results[0] + tanh((*layer)(window));
      results.push_back(narrow(window, 2, given[0].size(2), history.size(2)));
    }
    results[0] = head_(results[0]);
    return results;
  }

  std::int64_t first_dilation_;
  Module& stem_ = add<nn::Conv1d>("stem", 1, kChannels, 1);
  std::vector<Module*> layers_;
  Module& head_ = add<nn::Conv1d>("head", kChannels, 1, 1);
};

// Each output but the first is the next call's input in the same place.
inline std::vector<StateLink> links_of(const Tensors& inputs) {
  std::vector<StateLink> links;
  for (std::size_t place = 1; place < inputs.size(); ++place) links.push_back({place, place});
  return links;
}

}  // namespace streaming_models
