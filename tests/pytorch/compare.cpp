// Checks every layer, loss, optimizer and schedule against the file that cases.py writes, which TORSHQ_PYTORCH_CASES
// names.
#include <doctest/doctest.h>

#include <cmath>
#include <memory>
#include <set>
#include <string>

#include "autograd/all_ops.hpp"
#include "base/host.hpp"
#include "io/tensor_files.hpp"
#include "nn/containers.hpp"
#include "nn/layers.hpp"
#include "nn/norm_layers.hpp"
#include "nn/recurrent.hpp"
#include "nn/stateless_layers.hpp"
#include "nn/transformer.hpp"
#include "support/devices.hpp"
#include "train/optimizers.hpp"
#include "train/schedule.hpp"

namespace torshq {
namespace {

using testing::test_device;

// The tensors whose keys begin with the prefix, under the rest of their keys.
TensorMap under(const TensorMap& tensors, const std::string& prefix) {
  TensorMap found;
  for (auto at = tensors.lower_bound(prefix); at != tensors.end() && at->first.rfind(prefix, 0) == 0; ++at) {
    found[at->first.substr(prefix.size())] = at->second.to(test_device());
  }
  return found;
}

Tensors in_order(const TensorMap& tensors) {
  Tensors list;
  for (const auto& entry : tensors) list.push_back(entry.second);
  return list;
}

// The cases of one group. Each must be taken, so that neither side can have one that the other lacks.
class Group {
 public:
  explicit Group(const std::string& name)
      : tensors_(under(load_tensors(detail::environment_variable("TORSHQ_PYTORCH_CASES")), name + "/")) {
    for (const auto& entry : tensors_) left_.insert(entry.first.substr(0, entry.first.find('/')));
  }

  TensorMap take(const std::string& name) {
    REQUIRE_MESSAGE(left_.erase(name) == 1, "cases.py has no case ", name);
    return under(tensors_, name + "/");
  }
  void finish() const {
    for (const std::string& name : left_) FAIL_CHECK("compare.cpp has no case " << name);
  }

 private:
  TensorMap tensors_;
  std::set<std::string> left_;
};

void check_close(const std::string& what, const Tensor& ours, const Tensor& theirs, double tolerance = 2e-5) {
  INFO(what);
  REQUIRE(ours.shape().str() == theirs.shape().str());
  CHECK(amax(abs(ours - theirs)).item() <= tolerance * amax(abs(theirs)).item());
}

void check_close(const TensorMap& ours, const TensorMap& theirs, double tolerance = 2e-5) {
  REQUIRE(ours.size() == theirs.size());
  for (const auto& entry : theirs) check_close(entry.first, ours.at(entry.first), entry.second, tolerance);
}

void check_pass(Module& module, const TensorMap& expected) {
  module.load_state(under(expected, "state."));
  module.train(expected.at("training").item<bool>());
  module.zero_grad();
  Tensors inputs = in_order(under(expected, "input."));
  const TensorMap input_gradients = under(expected, "input_gradient.");
  for (const auto& entry : input_gradients)
    inputs.at(std::stoul(entry.first)) = parameter(inputs.at(std::stoul(entry.first)));

  Tape tape;
  const Tensors outputs = module.call(inputs);
  const Tensors weights = in_order(under(expected, "weight."));
  REQUIRE(outputs.size() == weights.size());
  Tensor loss = zeros({}, test_device());
  for (std::size_t place = 0; place < outputs.size(); ++place) loss = loss + sum(outputs[place] * weights[place]);
  tape.backward(loss);

  TensorMap found;
  for (const Tensor& output : outputs) found.emplace(std::to_string(found.size()), output);
  check_close(found, under(expected, "output."));
  for (const auto& entry : input_gradients) {
    check_close("the gradient of input " + entry.first, inputs[std::stoul(entry.first)].grad().value(), entry.second);
  }
  found.clear();
  for (const auto& entry : module.named_parameters()) found[entry.first] = entry.second.grad().value();
  check_close(found, under(expected, "gradient."));
  const NamedTensors buffers = module.named_buffers();
  check_close({buffers.begin(), buffers.end()}, under(expected, "buffer."));
}

class Function : public Module {
 public:
  explicit Function(Tensor (*function)(const Tensors&)) : function_(function) {}

 private:
  Tensors forward_many(const Tensors& inputs) override { return {function_(inputs)}; }
  Tensor (*function_)(const Tensors&);
};

class Layers : public Group {
 public:
  Layers() : Group("layer") {}

  void check(const std::string& name, Module&& module) {
    INFO(name);
    const TensorMap expected = take(name);
    module.to(test_device());
    for (const Mode mode : {Mode::eager, Mode::deferred}) {
      const ModeScope scope(mode);
      CHECK_NOTHROW(check_pass(module, expected));
    }
  }
  void check(const std::string& name, Tensor (*function)(const Tensors&)) { check(name, Function(function)); }
};

void check_weighted_layers(Layers& layers) {
  layers.check("Linear", nn::Linear(5, 7));
  layers.check("Conv1d", nn::Conv1d(4, 6, 3, 2, 2, 2, 2));
  layers.check("Conv2d", nn::Conv2d(3, 5, {3, 2}, {2, 1}, {1, 2}));
  layers.check("Conv2d depthwise", nn::Conv2d(4, 8, 3, 1, 2, 2, 4, false));
  layers.check("ConvTranspose2d", nn::ConvTranspose2d(4, 6, {3, 2}, 2, {1, 0}, {1, 0}, 2));
  layers.check("Embedding", nn::Embedding(6, 5, 2));
  layers.check("BatchNorm1d", nn::BatchNorm1d(5, 1e-3F, 0.3F));
  layers.check("BatchNorm2d", nn::BatchNorm2d(5));
  layers.check("BatchNorm2d in evaluation", nn::BatchNorm2d(5));
  layers.check("LayerNorm", nn::LayerNorm(Shape{4, 6}));
  layers.check("RMSNorm", nn::RMSNorm(6));
  layers.check("GroupNorm", nn::GroupNorm(2, 6));
  layers.check("Sequential", nn::Sequential({std::make_shared<nn::Conv2d>(1, 4, 3, 1, 1, 1, 1, false),
                                             std::make_shared<nn::BatchNorm2d>(4), std::make_shared<nn::ReLU>(),
                                             std::make_shared<nn::MaxPool2d>(2), std::make_shared<nn::Flatten>(),
                                             std::make_shared<nn::Linear>(48, 5)}));
}

void check_stateless_layers(Layers& layers) {
  layers.check("Identity", nn::Identity());
  layers.check("Flatten", nn::Flatten());
  layers.check("ReLU", nn::ReLU());
  layers.check("ReLU6", nn::ReLU6());
  layers.check("LeakyReLU", nn::LeakyReLU());
  layers.check("ELU", nn::ELU());
  layers.check("SELU", nn::SELU());
  layers.check("GELU", nn::GELU());
  layers.check("SiLU", nn::SiLU());
  layers.check("Mish", nn::Mish());
  layers.check("Sigmoid", nn::Sigmoid());
  layers.check("LogSigmoid", nn::LogSigmoid());
  layers.check("Tanh", nn::Tanh());
  layers.check("Hardtanh", nn::Hardtanh());
  layers.check("Hardsigmoid", nn::Hardsigmoid());
  layers.check("Hardswish", nn::Hardswish());
  layers.check("Softplus", nn::Softplus());
  layers.check("Softsign", nn::Softsign());
  layers.check("GLU", nn::GLU());
  layers.check("GELU by tanh", nn::GELU(GeluForm::tanh));
  layers.check("Unflatten", nn::Unflatten(3, {2, 5}));
  layers.check("Softmax", nn::Softmax(1));
  layers.check("LogSoftmax", nn::LogSoftmax());
  layers.check("MaxPool2d", nn::MaxPool2d({3, 2}, 2, 1, {1, 2}, true));
  layers.check("AvgPool2d", nn::AvgPool2d(3, 2, 1, true));
  layers.check("AvgPool2d without padding", nn::AvgPool2d({2, 3}, 0, 1, false, false));
  layers.check("AdaptiveAvgPool2d", nn::AdaptiveAvgPool2d(Size2d(3, 4)));
  layers.check("Upsample", nn::Upsample(1.7));
  layers.check("Upsample exactly", nn::Upsample(0.6, Interpolation::nearest_exact));
  layers.check("Upsample bilinearly", nn::Upsample(1.7, Interpolation::bilinear));
  layers.check("Upsample by corners", nn::Upsample(2, Interpolation::bilinear, true));
  layers.check("Dropout in evaluation", nn::Dropout());
  layers.check("MaxPool1d", nn::MaxPool1d(3, 2, 1));
  layers.check("AvgPool1d", nn::AvgPool1d(3, 0, 0, true));
  layers.check("AdaptiveAvgPool1d", nn::AdaptiveAvgPool1d(4));
}

void check_sequence_layers(Layers& layers) {
  const nn::RecurrentOptions deep = {2, true, true, 0, true};
  layers.check("LSTM", nn::LSTM(3, 5));
  layers.check("LSTM deep", nn::LSTM(3, 5, deep));
  layers.check("GRU", nn::GRU(3, 5, {1, false}));
  layers.check("GRU deep", nn::GRU(3, 5, deep));
  layers.check("MultiheadAttention causal", nn::MultiheadAttention(12, 3, {0, true, false, true}));
  layers.check("MultiheadAttention masked", nn::MultiheadAttention(12, 3, {0, true, true, false, true, 4, 7}));
  layers.check("TransformerEncoderLayer", nn::TransformerEncoderLayer(12, 3, {20, 0}));
  layers.check("TransformerEncoderLayer norm first",
               nn::TransformerEncoderLayer(12, 3, {20, 0, [](const Tensor& x) { return gelu(x); }, 1e-5F, true, true}));
}

void check_functions(Layers& layers) {
  using X = const Tensors&;
  layers.check("mse_loss", [](X x) { return mse_loss(x[0], x[1]); });
  layers.check("l1_loss", [](X x) { return l1_loss(x[0], x[1]); });
  layers.check("huber_loss", [](X x) { return huber_loss(x[0], x[1]); });
  layers.check("smooth_l1_loss", [](X x) { return smooth_l1_loss(x[0], x[1]); });
  layers.check("binary_cross_entropy", [](X x) { return binary_cross_entropy(x[0], x[1]); });
  layers.check("binary_cross_entropy_with_logits", [](X x) { return binary_cross_entropy_with_logits(x[0], x[1]); });
  layers.check("binary_cross_entropy_with_logits weighted",
               [](X x) { return binary_cross_entropy_with_logits(x[0], x[1], Reduction::none, x[2], x[3]); });
  layers.check("kl_div", [](X x) { return kl_div(x[0], x[1], Reduction::batch_mean); });
  layers.check("quantile_loss", [](X x) { return quantile_loss(x[0], x[1], {0.1F, 0.5F, 0.9F}); });
  layers.check("cross_entropy", [](X x) { return cross_entropy(x[0], x[1]); });
  layers.check("nll_loss", [](X x) { return nll_loss(x[0], x[1]); });
  layers.check("cross_entropy smoothed", [](X x) {
    return cross_entropy(x[0], x[1], {Reduction::mean, x[2], 1, 0.2F});
  });
  layers.check("cross_entropy of probabilities", [](X x) {
    return cross_entropy(x[0], x[1], {Reduction::mean, x[2], -100, 0.2F});
  });
  layers.check("scaled_dot_product_attention",
               [](X x) { return scaled_dot_product_attention(x[0], x[1], x[2], {x[3]}); });
  layers.check("pad constant", [](X x) { return pad(x[0], {2, 1, -1, 2}); });
  layers.check("pad reflect", [](X x) { return pad(x[0], {2, 1, -1, 2}, PadMode::reflect); });
  layers.check("pad replicate", [](X x) { return pad(x[0], {2, 1, -1, 2}, PadMode::replicate); });
  layers.check("pad circular", [](X x) { return pad(x[0], {2, 1, -1, 2}, PadMode::circular); });
}

TEST_CASE("layers and losses give PyTorch's outputs, gradients and running statistics") {
  Layers layers;
  check_weighted_layers(layers);
  check_stateless_layers(layers);
  check_sequence_layers(layers);
  check_functions(layers);
  layers.finish();
}

using Clip = void (*)(const Tensors&, float);

// Compares how far each parameter moved, which is far more exacting than where it ended.
template <class Rule, class... Settings>
void check_optimizer(Group& group, const std::string& name, Clip clip, const Settings&... settings) {
  INFO(name);
  const TensorMap expected = group.take(name);
  const TensorMap start = under(expected, "state.");
  const auto moved = [&](TensorMap state) {
    for (auto& entry : state) entry.second = entry.second - start.at(entry.first);
    return state;
  };
  for (const Mode mode : {Mode::eager, Mode::deferred}) {
    const ModeScope scope(mode);
    nn::Sequential model(
        {std::make_shared<nn::Linear>(5, 7), std::make_shared<nn::Tanh>(), std::make_shared<nn::Linear>(7, 3)});
    model.to(test_device());
    model.load_state(start);
    Rule rule(model.parameters(), settings...);
    for (int step = 0; step < 8; ++step) {
      rule.zero_grad();
      Tape tape;
      tape.backward(mse_loss(model(expected.at("x")), expected.at("y")));
      if (clip != nullptr) clip(model.parameters(), 0.05F);
      rule.step();
    }
    check_close(moved(model.state()), moved(under(expected, "trained.")), 1e-4);
  }
}

TEST_CASE("optimizers and clipping take PyTorch's steps") {
  Group group("optimizer");
  check_optimizer<SGD>(group, "SGD", nullptr, 0.1F);
  check_optimizer<SGD>(group, "SGD with momentum", nullptr, 0.1F, SGDOptions{0.9F, 0.05F});
  check_optimizer<SGD>(group, "SGD by Nesterov", nullptr, 0.1F, SGDOptions{0.8F, 0, true});
  check_optimizer<Adam>(group, "Adam", nullptr);
  check_optimizer<Adam>(group, "Adam with decay", nullptr, 0.02F, AdamOptions{0.8, 0.9, 1e-3, 0.1F});
  check_optimizer<AdamW>(group, "AdamW", nullptr, 0.05F);
  check_optimizer<RMSprop>(group, "RMSprop", nullptr);
  check_optimizer<RMSprop>(group, "RMSprop centered", nullptr, 0.01F, RMSpropOptions{0.9, 1e-3, 0.5F, 0.05F, true});
  check_optimizer<SGD>(
      group, "clip_grad_norm", [](const Tensors& all, float limit) { clip_grad_norm(all, limit); }, 0.5F);
  check_optimizer<SGD>(group, "clip_grad_value", clip_grad_value, 0.5F);
  group.finish();
}

TEST_CASE("schedules give PyTorch's learning rates") {
  Group group("schedule");
  const auto check = [&](const std::string& name, const Schedule& schedule) {
    std::int64_t step = 0;
    for (const double factor : group.take(name).at("factors").to_vector<double>()) {
      INFO(name, ", step ", step);
      CHECK(schedule(step++, 40) == doctest::Approx(factor).epsilon(1e-6).scale(0));
    }
  };
  check("step", Schedule::step(12));
  check("cosine", Schedule::cosine(0.1));
  check("warm_up", Schedule::warm_up(5, Schedule::cosine()));
  check("one_cycle", Schedule::one_cycle());
  group.finish();
}

// The mean, the mean magnitude and the mean square, which together tell uniform from normal, agree within four
// standard errors. So constants agree exactly.
void check_same_distribution(const Tensor& ours, const Tensor& theirs) {
  REQUIRE(ours.shape().str() == theirs.shape().str());
  for (Tensor (*feature)(const Tensor&) : {+[](const Tensor& x) { return x; }, torshq::abs, torshq::square}) {
    const double error = std::sqrt(2 * variance(feature(theirs)).item<double>() / static_cast<double>(theirs.numel()));
    CHECK(std::fabs(mean(feature(ours)).item() - mean(feature(theirs)).item()) <= 4 * error);
  }
}

TEST_CASE("layers start from PyTorch's distributions") {
  manual_seed(0);
  Group group("initial");
  const auto check = [&](const std::string& name, const Module& module) {
    const TensorMap theirs = group.take(name);
    const TensorMap ours = module.state();
    CHECK(ours.size() == theirs.size());
    for (const auto& entry : theirs) {
      INFO(name, ": ", entry.first);
      check_same_distribution(ours.at(entry.first), entry.second);
    }
  };
  check("Linear", nn::Linear(30, 2000));
  check("Conv1d", nn::Conv1d(8, 2000, 3, 1, 0, 1, 2));
  check("Conv2d", nn::Conv2d(3, 2000, {3, 2}));
  check("ConvTranspose2d", nn::ConvTranspose2d(3, 2000, {3, 2}));
  check("Embedding", nn::Embedding(300, 50));
  check("BatchNorm2d", nn::BatchNorm2d(5));
  check("LayerNorm", nn::LayerNorm(5));
  check("RMSNorm", nn::RMSNorm(5));
  check("GroupNorm", nn::GroupNorm(2, 6));
  check("LSTM", nn::LSTM(20, 300));
  check("GRU", nn::GRU(20, 300));
  check("MultiheadAttention", nn::MultiheadAttention(96, 3, {0, true, false, false, false, 40, 70}));
  check("TransformerEncoderLayer", nn::TransformerEncoderLayer(384, 3));
  group.finish();
}

}  // namespace
}  // namespace torshq
