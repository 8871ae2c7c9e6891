// A small network with every kind of layer whose bits are promised to be the same everywhere.
#pragma once
#include "images.hpp"
#include "torshq.hpp"

class Cnn : public torshq::Module {
 protected:
  torshq::Tensor forward(const torshq::Tensor& x) override {
    const torshq::Tensor stem = max_pool2d(relu(stem_norm_(stem_(x))), 2);
    const torshq::Tensor block = relu(block_norm_(block_(relu(depthwise_(stem)))) + stem);
    return head_(relu(hidden_(flatten(avg_pool2d(block, 2), 1))));
  }

 private:
  Module& stem_ = add<torshq::nn::Conv2d>("stem", 3, 40, 3, 1, 1);
  Module& stem_norm_ = add<torshq::nn::BatchNorm2d>("stem_norm", 40);
  Module& depthwise_ = add<torshq::nn::Conv2d>("depthwise", 40, 40, 3, 1, 1, 1, 40);
  Module& block_ = add<torshq::nn::Conv2d>("block", 40, 40, 3, 1, 1);
  Module& block_norm_ = add<torshq::nn::BatchNorm2d>("block_norm", 40);
  Module& hidden_ = add<torshq::nn::Linear>("hidden", 40 * 5 * 4, 70);
  Module& head_ = add<torshq::nn::Linear>("head", 70, 10);
};
