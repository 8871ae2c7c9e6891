// Small models and data for the quantization tests.
#pragma once
#include <doctest/doctest.h>

#include <cmath>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "autograd/tape.hpp"
#include "base/random.hpp"
#include "nn/containers.hpp"
#include "nn/layers.hpp"
#include "nn/norm_layers.hpp"
#include "ops/layers/convolution.hpp"
#include "ops/layers/pooling.hpp"
#include "ops/layers/products.hpp"
#include "ops/losses/losses.hpp"
#include "ops/pointwise/activations.hpp"
#include "ops/pointwise/pointwise.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "ops/shape/indexing.hpp"
#include "ops/shape/views.hpp"
#include "plan/modes.hpp"
#include "quant/qat/fake_quantize.hpp"
#include "quant/quantized_model.hpp"
#include "support/devices.hpp"

#define CHECK_FAILS_WITH(expression, words) CHECK_THROWS_WITH_AS(expression, doctest::Contains(words), ::torshq::Error)

namespace torshq::testing {

using Floats = std::vector<float>;
using Names = std::vector<std::string>;

inline Tensor on_device(const Floats& values, const Shape& shape) { return tensor(values, shape, test_device()); }
inline Tensor on_device(const Floats& values) { return on_device(values, {static_cast<std::int64_t>(values.size())}); }
// The same numbers on every device.
inline Tensor noise(const Shape& shape) { return randn(shape).to(test_device()); }
inline Dataset one_batch(const Tensor& x) { return Dataset({Batch{{x}, {}}}); }

inline double decibels(const Tensor& exact, const Tensor& rounded) {
  REQUIRE(exact.shape() == rounded.shape());
  return 10 * std::log10(sum(square(exact)).item<double>() / sum(square(exact - rounded)).item<double>());
}

// Parameters, and any function of them and the input.
class Formula : public Module {
 public:
  using Function = std::function<Tensor(const Tensor& x, const Tensors& parameters)>;
  Formula(const NamedTensors& initial, Function function) : function_(std::move(function)) {
    for (const auto& [name, value] : initial) add_parameter(name, value);
  }

 protected:
  Tensor forward(const Tensor& x) override { return function_(x, parameters()); }

 private:
  Function function_;
};

inline std::shared_ptr<Module> formula(const NamedTensors& initial, Formula::Function function) {
  return std::make_shared<Formula>(initial, std::move(function));
}

inline std::shared_ptr<Module> linear_layer(const Tensor& weight, const Tensor& bias = {}) {
  auto model = std::make_shared<nn::Sequential>();
  model->add<nn::Linear>("fc", weight, bias);
  return model;
}

// [n, 3, 8, 6] to [n, 5].
class SmallCnn : public Module {
 public:
  explicit SmallCnn(Device device = test_device()) { to(device); }

 protected:
  Tensor forward(const Tensor& x) override {
    const Tensor features = relu(conv2_(max_pool2d(relu(norm_(conv1_(x))), 2)));
    return fc2_(relu(fc1_(flatten(features, 1))));
  }

 private:
  Module& conv1_ = add<nn::Conv2d>("conv1", 3, 6, 3, 1, 1);
  Module& norm_ = add<nn::BatchNorm2d>("norm", 6);
  Module& conv2_ = add<nn::Conv2d>("conv2", 6, 7, 3, 1, 1);
  Module& fc1_ = add<nn::Linear>("fc1", 84, 19);
  Module& fc2_ = add<nn::Linear>("fc2", 19, 5);
};

inline std::shared_ptr<Module> small_cnn(std::uint64_t seed = 1) {
  manual_seed(seed);
  auto model = std::make_shared<SmallCnn>();
  model->eval();
  return model;
}
inline Tensor images(std::int64_t count) { return noise({count, 3, 8, 6}); }

// Token ids to logits, through one table.
class TiedModel : public Module {
 public:
  TiedModel() { to(test_device()); }

 protected:
  Tensor forward(const Tensor& ids) override { return head_(table_(ids)); }

 private:
  nn::Embedding& table_ = add<nn::Embedding>("table", 11, 6);
  Module& head_ = add<nn::Linear>("head", table_.weight());
};

inline Recipe recipe_for(const Precision& precision, const Repairs& repairs = {}) {
  Recipe recipe{precision};
  recipe.repairs = repairs;
  return recipe;
}

inline std::unique_ptr<QuantizedModel> calibrated(std::shared_ptr<Module> model, const Tensor& x,
                                                  const Recipe& recipe = {}) {
  auto quantized = std::make_unique<QuantizedModel>(std::move(model), recipe);
  quantized->calibrate(one_batch(x));
  quantized->eval();
  return quantized;
}

inline std::vector<Scheme> every_weight_scheme() {
  std::vector<Scheme> schemes = {Scheme::ternary()};
  for (int bits = 1; bits <= 8; ++bits) {
    schemes.insert(schemes.end(), {Scheme::per_tensor_affine(bits), Scheme::per_tensor_symmetric(bits),
                                   Scheme::per_channel_affine(bits), Scheme::per_channel_symmetric(bits),
                                   Scheme::per_group(bits, bits % 2 == 0 ? 8 : 5)});
  }
  return schemes;
}

inline constexpr Range kEveryRange[] = {Range::min_max, Range::moving_average, Range::percentile, Range::mse,
                                        Range::entropy};

}  // namespace torshq::testing
