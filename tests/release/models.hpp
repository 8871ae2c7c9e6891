// The models of the files that the release wrote, and their data. The files depend on these staying as they are.
#pragma once
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "torshq.hpp"

namespace release {

using namespace torshq;

class Cnn : public Module {
  Tensor forward(const Tensor& x) override {
    return head_(relu(hidden_(flatten(max_pool2d(relu(norm_(conv_(x))), 2), 1))));
  }

  Module& conv_ = add<nn::Conv2d>("conv", 2, 4, 3, 1, 1);
  Module& norm_ = add<nn::BatchNorm2d>("norm", 4);
  Module& hidden_ = add<nn::Linear>("hidden", 16, 8);
  Module& head_ = add<nn::Linear>("head", 8, 3);
};

// The head's weight is the embedding's.
class Tied : public Module {
  Tensor forward(const Tensor& tokens) override {
    return linear(down_(relu(up_(norm_(table_(tokens))))), table_.weight());
  }

  nn::Embedding& table_ = add<nn::Embedding>("table", 12, 8);
  Module& norm_ = add<nn::LayerNorm>("norm", Shape{8});
  Module& up_ = add<nn::Linear>("up", 8, 16);
  Module& down_ = add<nn::Linear>("down", 16, 8);
};

// In [-1, 1], from integer arithmetic alone.
inline Tensor pattern(const Shape& shape) { return reshape(fmod(arange(shape.numel()) * 7, 17) - 8, shape) / 8; }

struct Case {
  std::string name;
  std::shared_ptr<Module> model;
  Dataset data;
};

inline std::vector<Case> cases(const std::string& folder) {
  const Tensor tokens = (pattern({8, 3}) * 5 + 6).to(DType::i64);
  return {{"cnn", std::make_shared<Cnn>(), Dataset(pattern({8, 2, 4, 4}), pattern({8, 3}), 4)},
          {"tied", std::make_shared<Tied>(), Dataset(tokens, pattern({8, 3, 12}), 4)},
          {"onnx", load_onnx(folder + "/float.onnx"), Dataset(pattern({8, 2, 4, 4}), pattern({8, 3}), 4)}};
}

}  // namespace release
