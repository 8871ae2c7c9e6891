// Two transformers, a recurrent model and a mobile CNN, with the hashes that their outputs have on every platform.
// A change of a hash changes the results of users' stored models: see docs/arithmetic.md before recording another.
#pragma once
#include <cstdint>
#include <cstring>
#include <memory>
#include <string>
#include <vector>

#include "torshq.hpp"

namespace exact_models {

using namespace torshq;

// Takes tokens [batch, time], in which 0 is padding, before or after the others.
class Transformer : public Module {
  Tensor forward(const Tensor& tokens) override {
    const Tensor real = unsqueeze((tokens != 0).to(DType::f32), 2);
    const Tensor angles = cumsum(real, 1) * pow(0.8F, arange(48, tokens.device()).to(DType::f32)) * 30;
    Tensor x = table_(tokens) + sin(angles);
    for (Module* layer : {&first_, &second_}) x = (*layer)({x, Tensor(), tokens == 0});
    return log_softmax(head_(norm_(sum(x * real, 1) / sum(real, 1))), -1);
  }

  static nn::TransformerLayerOptions with(GeluForm form) {
    return {160, 0, [form](const Tensor& x) { return gelu(x, form); }, 1e-5F, true};
  }

  Module& table_ = add<nn::Embedding>("table", 40, 48);
  Module& first_ = add<nn::TransformerEncoderLayer>("first", 48, 2, with(GeluForm::exact));
  Module& second_ = add<nn::TransformerEncoderLayer>("second", 48, 3, with(GeluForm::tanh));
  Module& norm_ = add<nn::RMSNorm>("norm", Shape{48});
  Module& head_ = add<nn::Linear>("head", 48, 21);
};

// Takes [batch, time, 10].
class Recurrent : public Module {
  Tensor forward(const Tensor& x) override { return softplus(head_(elu(gru_(lstm_(x))))); }

  Module& lstm_ = add<nn::LSTM>("lstm", 10, 20, nn::RecurrentOptions{1, true, true});
  Module& gru_ = add<nn::GRU>("gru", 20, 36, nn::RecurrentOptions{1, true, true});
  Module& head_ = add<nn::Linear>("head", 36, 5);
};

// Takes [batch, 3, 16, 12].
class MobileCnn : public Module {
  Tensor forward(const Tensor& x) override {
    const Tensor stem = hardswish(stem_norm_(stem_(x)));
    const Tensor wide = silu(depthwise_(silu(expand_(stem))));
    const Tensor gate = sigmoid(excite_(relu(squeeze_(mean(wide, {2, 3}, true)))));
    const Tensor block = group_norm_(project_(wide * gate) + stem);
    return head_(up_(block) + interpolate_by(block, {2}, Interpolation::bilinear));
  }

  Module& stem_ = add<nn::Conv2d>("stem", 3, 16, 3, 2, 1);
  Module& stem_norm_ = add<nn::BatchNorm2d>("stem_norm", 16);
  Module& expand_ = add<nn::Conv2d>("expand", 16, 64, 1);
  Module& depthwise_ = add<nn::Conv2d>("depthwise", 64, 64, 5, 1, 2, 1, 64);
  Module& squeeze_ = add<nn::Conv2d>("squeeze", 64, 8, 1);
  Module& excite_ = add<nn::Conv2d>("excite", 8, 64, 1);
  Module& project_ = add<nn::Conv2d>("project", 64, 16, 3, 1, 1);
  Module& group_norm_ = add<nn::GroupNorm>("group_norm", 4, 16);
  Module& up_ = add<nn::ConvTranspose2d>("up", 16, 16, 4, 2, 1);
  Module& head_ = add<nn::Conv2d>("head", 16, 2, 1);
};

struct Case {
  const char* name;
  std::shared_ptr<Module> model;
  Recipe recipe;
  Tensor input;
  std::uint64_t hash;

  // Of the weights as they were made. Each recipe keeps the last layer's input in float, where it hides no bit.
  std::shared_ptr<QuantizedModel> calibrated() const {
    const ExactScope exact;
    auto quantized = std::make_shared<QuantizedModel>(model, recipe);
    quantized->calibrate(Dataset(input, Tensor(), 3));
    quantized->eval();
    return quantized;
  }
};

// Not from a map's own list: two files of one test program would share that code, and one of them is built for AVX2.
inline Recipe recipe_of(const Precision& others, std::initializer_list<std::pair<const char*, Precision>> layers) {
  Recipe recipe{others};
  for (const auto& [name, precision] : layers) recipe.layers[name] = precision;
  return recipe;
}

inline std::vector<Case> cases() {
  const Precision floats = Precision::float32(), four_bits = Precision::weight_only(Scheme::per_group(4, 32));
  const Precision bytes = Precision::weight_only(Scheme::per_channel_symmetric());
  const Precision dynamic{Scheme::per_channel_symmetric(), Scheme::per_tensor_affine(), true};
  Recipe attending = recipe_of(dynamic, {{"head", bytes}});
  attending.attention["*"] = dynamic;
  attending.attention["second.*:values"] = {Scheme::per_channel_symmetric(5)};
  manual_seed(1);
  const Tensor lengths = randint(9, 20, {6, 1}), tokens = randint(1, 40, {6, 19}) * (arange(19) < lengths);
  return {
      {"transformer", std::make_shared<Transformer>(),
       recipe_of(
           {},
           {{"first.linear1", dynamic}, {"second.linear1", floats}, {"second.linear2", four_bits}, {"head", bytes}}),
       tokens, 0x447DA68BDB42BDFA},
      {"recurrent", std::make_shared<Recurrent>(),
       recipe_of({}, {{"lstm:weight_hh_l0", dynamic}, {"gru:weight_hh_l0", floats}, {"head", four_bits}}),
       randn({6, 7, 10}), 0x10F522E0A6063198},
      {"mobile-cnn", std::make_shared<MobileCnn>(),
       recipe_of({}, {{"stem", floats}, {"excite", dynamic}, {"project", bytes}, {"up", floats}, {"head", floats}}),
       randn({6, 3, 16, 12}), 0x80D8FF01D88478DD},
      {"integer-attention", std::make_shared<Transformer>(), attending, tokens, 0x8B4E567E1F962024}};
}

inline std::string path_beside(const std::string& other, const Case& each) {
  return other + "." + each.name + ".safetensors";
}

// FNV-1a, over the bits of each element.
inline std::uint64_t hash_of(const Tensor& output) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const float value : output.to_vector()) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof bits);
    hash = (hash ^ bits) * 0x100000001B3;
  }
  return hash;
}

// The model's output when it is given one sample at a time.
inline Tensor sample_by_sample(Module& model, const Tensor& input) {
  Tensors outputs;
  for (const Tensor& sample : split(input, 1, 0)) outputs.push_back(model(sample));
  return concat(outputs, 0);
}

}  // namespace exact_models
