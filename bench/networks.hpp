// The networks that the benchmarks time. Their state has the names of those in cpu/networks.py.
#pragma once
#include <string>
#include <utility>
#include <vector>

#include "torshq.hpp"

namespace networks {

using namespace torshq;

class Mlp : public Module {
  Module& fc1 = add<nn::Linear>("fc1", 784, 256);
  Module& fc2 = add<nn::Linear>("fc2", 256, 128);
  Module& fc3 = add<nn::Linear>("fc3", 128, 10);

  Tensor forward(const Tensor& x) override { return fc3(relu(fc2(relu(fc1(x))))); }
};

class ConvNorm : public Module {
 public:
  ConvNorm(int in, int out, int kernel, int stride, bool bias = false)
      : conv(add<nn::Conv2d>("conv", in, out, kernel, stride, kernel / 2, 1, 1, bias)),
        norm(add<nn::BatchNorm2d>("norm", out)) {}

 private:
  Tensor forward(const Tensor& x) override { return norm(conv(x)); }
  Module &conv, &norm;
};

class Cnn : public Module {
  Module& first = add<ConvNorm>("first", 1, 32, 3, 1, true);
  Module& second = add<ConvNorm>("second", 32, 64, 3, 1, true);
  Module& fc1 = add<nn::Linear>("fc1", 3136, 128);
  Module& fc2 = add<nn::Linear>("fc2", 128, 10);

  Tensor forward(const Tensor& x) override {
    return fc2(relu(fc1(flatten(max_pool2d(relu(second(max_pool2d(relu(first(x)), 2))), 2), 1))));
  }
};

class Residual : public Module {
 public:
  Residual(int in, int out)
      : first(add<ConvNorm>("first", in, out, 3, out / in)),
        second(add<ConvNorm>("second", out, out, 3, 1)),
        shortcut(in == out ? nullptr : &add<ConvNorm>("shortcut", in, out, 1, 2)) {}

 private:
  Tensor forward(const Tensor& x) override { return relu(second(relu(first(x))) + (shortcut ? (*shortcut)(x) : x)); }
  Module &first, &second, *shortcut;
};

class ResNet18 : public Module {
 public:
  ResNet18() {
    int in = 64;
    for (const int out : {64, 64, 128, 128, 256, 256, 512, 512}) {
      blocks.push_back(&add<Residual>("block" + std::to_string(blocks.size()), std::exchange(in, out), out));
    }
  }

 private:
  Tensor forward(const Tensor& images) override {
    Tensor x = max_pool2d(relu(stem(images)), 3, 2, 1);
    for (Module* block : blocks) x = (*block)(x);
    return fc(flatten(adaptive_avg_pool2d(x, 1), 1));
  }
  Module& stem = add<ConvNorm>("stem", 3, 64, 7, 2);
  Module& fc = add<nn::Linear>("fc", 512, 1000);
  std::vector<Module*> blocks;
};

class EncoderBlock : public Module {
  Module& query = add<nn::Linear>("query", 768, 768);
  Module& key = add<nn::Linear>("key", 768, 768);
  Module& value = add<nn::Linear>("value", 768, 768);
  Module& out = add<nn::Linear>("out", 768, 768);
  Module& norm1 = add<nn::LayerNorm>("norm1", 768);
  Module& up = add<nn::Linear>("up", 768, 3072);
  Module& down = add<nn::Linear>("down", 3072, 768);
  Module& norm2 = add<nn::LayerNorm>("norm2", 768);

  Tensor forward(const Tensor& x) override {
    const auto heads = [&](Module& projection) { return transpose(unflatten(projection(x), 2, {12, 64}), 1, 2); };
    const Tensor mixed = scaled_dot_product_attention(heads(query), heads(key), heads(value));
    const Tensor attended = norm1(out(flatten(transpose(mixed, 1, 2), 2)) + x);
    return norm2(down(gelu(up(attended))) + attended);
  }
};

// DistilBERT's six blocks, on embedded tokens.
class DistilBert : public nn::Sequential {
 public:
  DistilBert() {
    for (int block = 0; block < 6; ++block) append<EncoderBlock>();
  }
};

// Residual feed-forward layers of width 256.
class Tower : public Module {
 public:
  Tower(int layers, bool checkpointed) : checkpointed_(checkpointed) {
    for (int layer = 0; layer < layers; ++layer) {
      auto& block = blocks_.append<nn::Sequential>();
      block.append<nn::LayerNorm>(256);
      block.append<nn::Linear>(256, 256);
      block.append<nn::GELU>();
      block.append<nn::Linear>(256, 256);
    }
  }

 private:
  Tensor forward(const Tensor& input) override {
    Tensor x = input;
    for (Module* block : blocks_) {
      const auto layer = [&](const Tensor& before) { return (*block)(before) + before; };
      x = checkpointed_ ? checkpoint(layer, x) : layer(x);
    }
    return x;
  }
  nn::ModuleList& blocks_ = add<nn::ModuleList>("blocks");
  bool checkpointed_;
};

// One step. Returns the loss.
inline Tensor train_on(const Batch& batch, Module& model, Optimizer& optimizer) {
  Tape tape;
  Tensor loss = cross_entropy(model(batch.inputs), batch.target);
  tape.backward(loss);
  optimizer.step();
  optimizer.zero_grad();
  drain();
  return loss;
}

}  // namespace networks
