// Layers that are large enough to train on the integer kernels. An ExactScope keeps them in float, for comparison.
#include <limits>

#include "quant/models.hpp"
#include "train/fit.hpp"

namespace torshq::testing {
namespace {

struct LargeLayer {
  const char* name;
  Shape input, weight;
  Formula::Function function;

  std::shared_ptr<Module> model() const { return formula({{"w", randn(weight)}, {"b", randn({72})}}, function); }
};

std::vector<LargeLayer> large_layers() {
  return {{"linear", {3, 250, 250}, {72, 250}, [](const Tensor& x, const Tensors& p) { return linear(x, p[0], p[1]); }},
          {"matmul",
           {250, 750},
           {250, 72},
           [](const Tensor& x, const Tensors& p) { return matmul(transpose(x, 0, 1), p[0]) + p[1]; }},
          {"conv", {5, 46, 29, 25}, {72, 23, 3, 3}, [](const Tensor& x, const Tensors& p) {
             return conv2d(x, p[0], p[1], 2, 1, 1, 2);
           }}};
}

struct Pass {
  Tensor result;
  Tensors gradients;
};

// The loss is linear, so that the gradients do not depend on the result.
Pass pass_of(Module& model, const Tensor& x, bool in_float) {
  Tape tape;
  const Tensor y = [&] {
    const ExactScope exact(in_float);
    return model(x);
  }();
  Tensors wanted = model.parameters();
  wanted.push_back(x);
  manual_seed(7);
  return {y, tape.gradients(sum(y * randn(y.shape())), wanted)};
}

void check_integer_forward(const LargeLayer& layer, const Precision& precision) {
  INFO(layer.name, ", ", precision.weights.name(), " by ", precision.activations.name());
  manual_seed(1);
  const Tensor x = parameter(randn(layer.input));
  const auto quantized = calibrated(layer.model(), x.detach() * 0.5F, {precision});
  quantized->learn_steps();
  const Tensor evaluated = (*quantized)(x.detach());
  quantized->train();
  const Pass integers = pass_of(*quantized, x, false), floats = pass_of(*quantized, x, true);
  CHECK(equal(integers.result, evaluated));
  CHECK_FALSE(equal(floats.result, evaluated));
  CHECK(decibels(floats.result, integers.result) > 110);
  for (std::size_t index = 0; index < floats.gradients.size(); ++index)
    CHECK(equal(integers.gradients[index], floats.gradients[index]));
}

TEST_CASE("a large layer trains on evaluation's very bits, with the float layer's gradients") {
  const Scheme bytes = Scheme::per_tensor_affine();
  const Precision precisions[] = {{},
                                  {Scheme::per_channel_affine(4), Scheme::per_tensor_symmetric(5)},
                                  {Scheme::per_tensor_affine(1), bytes},
                                  {Scheme::per_group(4, 32), bytes},
                                  {Scheme::ternary(), bytes},
                                  {Scheme::per_channel_symmetric(), bytes, true}};
  for (const LargeLayer& layer : large_layers()) {
    for (const Precision& precision : precisions) check_integer_forward(layer, precision);
  }
}

TEST_CASE("a large layer's training step is one cached launch, and can be recomputed") {
  const LargeLayer layer = large_layers()[0];
  const auto weights_after_steps = [&](bool recomputes) {
    manual_seed(2);
    LargeLayer used = layer;
    if (recomputes) {
      used.function = [&](const Tensor& x, const Tensors& p) {
        return checkpoint([&](const Tensor& in) { return square(layer.function(in, p)); }, x);
      };
    } else {
      used.function = [&](const Tensor& x, const Tensors& p) { return square(layer.function(x, p)); };
    }
    QuantizedModel quantized(used.model());
    Adam optimizer(quantized.parameters());
    const Tensor x = randn(layer.input);
    const ModeScope deferred(Mode::deferred);
    for (int step = 0; step < 4; ++step) {
      reset_launch_stats();
      optimizer.zero_grad();
      {
        Tape tape;
        tape.backward(mean(quantized(x)));
      }
      optimizer.step();
      drain();
    }
    const LaunchStats stats = launch_stats();
    CHECK(stats.by_site.at("op") + stats.by_site.at("deferred graph") + stats.by_site.at("graph backward") == 1);
    CHECK(stats.plans_built == 0);
    return quantized.parameters()[0].to_vector();
  };
  CHECK((weights_after_steps(true) == weights_after_steps(false)));
}

TEST_CASE("a large layer in training passes NaN on, and clips an infinity") {
  manual_seed(3);
  const LargeLayer layer = large_layers()[0];
  QuantizedModel quantized(layer.model());
  const auto spoiled = [](const Shape& shape, float value) {
    Floats values = randn(shape).to_vector();
    values[5] = value;
    return tensor(values, shape);
  };
  const auto is_finite = [&](const Tensor& x) { return all(isfinite(quantized(x))).item<bool>(); };
  CHECK(is_finite(spoiled(layer.input, std::numeric_limits<float>::infinity())));
  CHECK_FALSE(is_finite(spoiled(layer.input, std::nanf(""))));
  quantized.parameters()[0].assign(spoiled(layer.weight, std::nanf("")));
  CHECK_FALSE(is_finite(randn(layer.input)));
}

}  // namespace
}  // namespace torshq::testing
