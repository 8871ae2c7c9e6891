// Small models, data and comparisons for the tests of this folder.
#pragma once
#include <doctest/doctest.h>

#include <cmath>
#include <initializer_list>
#include <string>
#include <vector>

#include "autograd/tape.hpp"
#include "base/random.hpp"
#include "nn/containers.hpp"
#include "nn/layers.hpp"
#include "nn/norm_layers.hpp"
#include "nn/stateless_layers.hpp"
#include "ops/layers/products.hpp"
#include "ops/losses/losses.hpp"
#include "ops/pointwise/reductions.hpp"
#include "ops/shape/creation.hpp"
#include "plan/modes.hpp"
#include "support/devices.hpp"
#include "train/fit.hpp"

namespace torshq {

using testing::test_device;
using Floats = std::vector<float>;
using Doubles = std::vector<double>;
using Names = std::vector<std::string>;

inline Tensor values(const Floats& elements, const Shape& shape) { return tensor(elements, shape, test_device()); }
inline Tensor noise(const Shape& shape) { return randn(shape).to(test_device()); }

template <class Layer, class... Args>
std::shared_ptr<Layer> on_device(Args&&... args) {
  auto layer = std::make_shared<Layer>(std::forward<Args>(args)...);
  layer->to(test_device());
  return layer;
}

template <class Named>
Names names_of(const Named& named) {
  Names names;
  for (const auto& entry : named) names.push_back(entry.first);
  return names;
}

inline void check_near(const Tensor& actual, const Doubles& expected, double tolerance = 1e-5) {
  const Doubles found = actual.to_vector<double>();
  REQUIRE(found.size() == expected.size());
  for (std::size_t index = 0; index < found.size(); ++index) {
    if (std::abs(found[index] - expected[index]) <= tolerance * (1 + std::abs(expected[index]))) continue;
    FAIL("element ", index, " is ", found[index], ", not ", expected[index]);
  }
}

inline void check_near(const Tensor& actual, const Tensor& expected, double tolerance = 1e-5) {
  CHECK(actual.shape() == expected.shape());
  check_near(actual, expected.to_vector<double>(), tolerance);
}

inline std::int64_t launches() {
  std::int64_t count = 0;
  for (const auto& site : launch_stats().by_site) count += site.second;
  return count;
}

inline bool same_bits(const TensorMap& a, const TensorMap& b) {
  for (const auto& [name, tensor] : a) {
    if (b.count(name) == 0 || tensor.to_vector() != b.at(name).to_vector()) return false;
  }
  return a.size() == b.size();
}

inline void check_error(const std::function<void()>& action, std::initializer_list<std::string> phrases) {
  std::string message = "(nothing was thrown)";
  try {
    action();
  } catch (const Error& error) {
    message = error.what();
  }
  for (const std::string& phrase : phrases)
    CHECK_MESSAGE(message.find(phrase) != std::string::npos, message, " lacks: ", phrase);
}

// 6 inputs to 3 outputs, with all that makes a step depend on more than its batch.
inline std::shared_ptr<nn::Sequential> small_network(Device device = test_device()) {
  auto model = std::make_shared<nn::Sequential>();
  model->append<nn::Linear>(6, 20);
  model->append<nn::BatchNorm1d>(20);
  model->append<nn::ReLU>();
  model->append<nn::Dropout>(0.1F);
  model->append<nn::Linear>(20, 3);
  model->to(device);
  return model;
}

// The class is the largest of the first three of six inputs.
inline Dataset three_classes(std::int64_t samples, std::int64_t batch_size) {
  const Tensor x = randn({samples, 6});
  return {x, argmax(narrow(x, 1, 0, 3), 1), batch_size};
}

// The calls of operator new and of the tensor allocator that this thread makes during the action.
std::int64_t allocations_during(const std::function<void()>& action);

}  // namespace torshq
