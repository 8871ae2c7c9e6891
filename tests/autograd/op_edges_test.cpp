// What the table of cases cannot reach: extreme values, state, ties, huge views and the number of passes over memory.
#include <doctest/doctest.h>

#include <cmath>
#include <cstdlib>
#include <limits>
#include <memory>

#include "all_ops.hpp"
#include "plan/inspect.hpp"
#include "support/devices.hpp"
#include "tensor/custom_op.hpp"
#include "tensor/handle.hpp"

namespace torshq {
namespace {

using testing::test_device;

using Floats = std::vector<float>;
constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

Tensor given(const Floats& values, const Shape& shape = {}) {
  return tensor(values, shape.empty() ? Shape{static_cast<std::int64_t>(values.size())} : shape, test_device());
}
Tensor labels(const std::vector<std::int64_t>& values) {
  return index_tensor(values, {static_cast<std::int64_t>(values.size())}, test_device());
}

Floats gradient_of(const Tensor& x, Tensor (*function)(const Tensor&)) {
  Tape tape;
  tape.watch(x);
  return tape.gradients(sum(function(x)), {x})[0].to_vector();
}

TEST_CASE("equal and allclose tell values, shapes, infinities and NaN apart") {
  CHECK(equal(given({1, kInf}), given({1, kInf})));
  CHECK_FALSE(equal(given({1, 2}), given({1, 2.001F})));
  CHECK_FALSE(equal(given({1, 1}), given({1})));
  CHECK(allclose(given({100, -kInf}), given({101, -kInf}), 0.01));
  CHECK_FALSE(allclose(given({100}), given({102}), 0.01));
  CHECK_FALSE(allclose(given({1}), given({kInf})));
  CHECK_FALSE(allclose(given({kNan}), given({kNan})));
}

TEST_CASE("softmax of nothing but -infinity is zeros, and of very low scores is even") {
  CHECK(softmax(given({-kInf, -kInf})).to_vector() == Floats{0, 0});
  CHECK(log_softmax(given({-kInf, -kInf})).to_vector() == Floats{-kInf, -kInf});
  CHECK(softmax(given({-30000, -30000})).to_vector() == Floats{0.5F, 0.5F});
  CHECK(softmax(given({30000, -kInf, 30000})).to_vector() == Floats{0.5F, 0, 0.5F});
  CHECK(gradient_of(given({-kInf, -kInf}), [](const Tensor& x) { return softmax(x); }) == Floats{0, 0});
  CHECK(logsumexp(given({-kInf, -kInf})).item() == -kInf);
  CHECK(logsumexp(given({kInf, 1})).item() == kInf);
  CHECK(logsumexp(given({30000, -30000})).item() == 30000);
}

TEST_CASE("statistics stay accurate when the mean is far from zero") {
  Floats values;
  for (int index = 0; index < 6000; ++index) values.push_back(index % 2 == 0 ? 999'999.0F : 1'000'001.0F);
  const Tensor x = given(values);
  const Tensor signs = x - 1e6;
  CHECK(mean(x).item() == doctest::Approx(1e6).epsilon(1e-7));
  CHECK(variance(x).item() == doctest::Approx(1).epsilon(1e-4));
  CHECK(allclose(layer_norm(x, {6000}), signs, 0, 1e-4));
  CHECK(allclose(flatten(group_norm(reshape(x, {1, 6, 1000}), 2)), signs, 0, 1e-4));
  CHECK(allclose(flatten(batch_norm(reshape(x, {60, 1, 100}), {}, {}, {}, {}, true)), signs, 0, 1e-4));
}

TEST_CASE("batch norm's variance survives an outlier in the first place") {
  Floats values(40'000, 0.1F);
  values[0] = 1000;
  const Tensor running_mean = zeros({1}, test_device());
  const Tensor running_var = ones({1}, test_device());
  batch_norm(given(values, {40'000, 1}), running_mean, running_var, {}, {}, true, 1);
  CHECK(running_var.item() == doctest::Approx(999.9 * 999.9 / 40'000).epsilon(1e-5));
}

TEST_CASE("batch norm moves its running statistics once, by the unbiased variance") {
  for (const Mode mode : {Mode::eager, Mode::deferred, Mode::checked}) {
    const ModeScope scope(mode);
    const Tensor running_mean = given({4, 0});
    const Tensor running_var = given({1, 2});
    const Tensor x = parameter(given({1, 5, 2, 5, 6, 5}, {3, 2}));
    const auto normalize = [&](const Tensor& batch) {
      return batch_norm(batch, running_mean, running_var, {}, {}, true, 0.25F);
    };
    Tape tape;
    tape.backward(sum(square(checkpoint(normalize, x))));
    normalize(zeros({0, 2}, test_device()));
    batch_norm(x, running_mean, running_var);
    CHECK(allclose(running_mean, given({3.75F, 1.25F})));
    CHECK(allclose(running_var, given({2.5F, 1.5F})));
  }
}

TEST_CASE("odd batch norm parameters give finite results") {
  const Tensor x = given({3, 3, 3, 3}, {1, 4});
  const Tensor y = batch_norm(x, given({1, 1, 1, 1}), given({0, -1e-9F, 4, kInf}), given({2, 2, 0, 2}),
                              given({5, 6, 7, 8}), false, 0.1F, 0);
  CHECK(y.to_vector() == Floats{5, 6, 7, 8});
  CHECK(batch_norm(given({7, 7}, {2, 1}), {}, {}, {}, given({5}), true, 0.1F, 0).to_vector() == Floats{5, 5});
}

TEST_CASE("a maximum's gradient is shared by amax, and goes to the first in pooling") {
  CHECK(gradient_of(given({2, 1, 2, 0}), [](const Tensor& x) { return amax(x); }) == Floats{0.5F, 0, 0.5F, 0});
  const Tensor row = given({2, 2, 1, kNan}, {1, 4});
  CHECK(gradient_of(row, [](const Tensor& x) { return max_pool1d(x, 2); }) == Floats{1, 0, 0, 1});
  CHECK(std::isnan(max_pool1d(row, 2).to_vector()[1]));
  CHECK(max_pool1d(given({-kInf, -kInf}, {1, 2}), 2, 2, 1).to_vector() == Floats{-kInf, -kInf});
}

TEST_CASE("derivatives are finite at the corners where PyTorch's are") {
  CHECK(gradient_of(given({0, 0}), [](const Tensor& x) { return norm(x) + sum(abs(x)) + sum(relu(x)); }) ==
        Floats{0, 0});
  CHECK(gradient_of(given({2, 0, 3}), [](const Tensor& x) { return prod(x); }) == Floats{0, 6, 0});
  CHECK(gradient_of(given({0}), [](const Tensor& x) { return pow(x, 0) + pow(x, 2) + pow(0, x + 1); }) == Floats{0});
  CHECK(gradient_of(given({-200, 200}), [](const Tensor& x) { return softplus(x) + sigmoid(x) + elu(x) + mish(x); }) ==
        Floats{0, 3});
}

TEST_CASE("half precision compares with a number as it would store it, and keeps its derivatives right") {
  for (const DType dtype : {DType::f16, DType::bf16}) {
    CHECK((given({0.1F, 0.2F}).to(dtype) == 0.1).to_vector() == Floats{1, 0});
    CHECK(gradient_of(given({-2, 0, 2}).to(dtype), [](const Tensor& x) {
            return hardtanh(x, -0.1F, 0.1F) + hardtanh(x, -0.7F, 0.7F);
          }) == Floats{0, 2, 0});
    CHECK(gradient_of(given({-300, 300}).to(dtype), [](const Tensor& x) { return gelu(x, GeluForm::tanh); }) ==
          Floats{0, 1});
  }
}

TEST_CASE("filling integers with a real number leaves the others exact") {
  const Tensor ids = labels({16777217, -1});
  CHECK(masked_fill(ids, ids < 0, 7.0).to_vector<std::int64_t>() == std::vector<std::int64_t>{16777217, 7});
}

TEST_CASE("powers of integer tensors are exact") {
  const Tensor power =
      pow(labels({16777217, 3, -2, 0, 0, -1, -1, 1, 2, 0}), labels({1, 39, 63, 0, 64, 1001, -3, -8, -1, -2}));
  CHECK(power.dtype() == DType::i64);
  CHECK(power.to_vector<std::int64_t>() == std::vector<std::int64_t>{16777217, 4052555153018976267,
                                                                     std::numeric_limits<std::int64_t>::min(), 1, 0, -1,
                                                                     -1, 1, 0, 0});
  const Tensor narrow_power = pow(labels({3, -5}).to(DType::i32), labels({19, 3}).to(DType::u8));
  CHECK(narrow_power.dtype() == DType::i32);
  CHECK(narrow_power.to_vector<std::int64_t>() == std::vector<std::int64_t>{1162261467, -125});
}

TEST_CASE("the arguments of norm and variance are axes and keepdim") {
  const Tensor x = reshape(given({3, 4, 6, 8}), {2, 2});
  CHECK(norm(x, 1).to_vector() == Floats{5, 10});
  CHECK(variance(x, 1, true).shape() == Shape{2, 1});
  CHECK(variance(x, 1, true).to_vector() == Floats{0.25F, 1});
}

TEST_CASE("losses stay finite at their extremes") {
  CHECK(binary_cross_entropy(given({0, 1, 0, 1}), given({0, 1, 1, 0}), Reduction::none).to_vector() ==
        Floats{0, 0, 100, 100});
  CHECK(binary_cross_entropy_with_logits(given({-1e4F, 1e4F, 1e4F}), given({0, 1, 0}), Reduction::none).to_vector() ==
        Floats{0, 0, 1e4F});
  CHECK(kl_div(given({-kInf, 0}), given({0, 1})).item() == 0);
  CHECK(smooth_l1_loss(given({1, -2}), given({0, 0}), Reduction::sum, 0).item() == 3);
  const Tensor masked = given({0, -kInf, 0, 1e4F, 0, 0}, {2, 3});
  CHECK(cross_entropy(masked, labels({0, 1})).item() == doctest::Approx((std::log(2) + 1e4) / 2));
  CHECK(gradient_of(masked, [](const Tensor& x) {
          return cross_entropy(x, labels({-100, 1}));
        }) == Floats{0, 0, 0, 1, -1, 0});
  CHECK(gradient_of(masked, [](const Tensor& x) { return cross_entropy(x, labels({-100, -100})); }) == Floats(6, 0));
}

TEST_CASE("an embedding's padding row gets no gradient, and repeated rows add up") {
  const Floats gradient = gradient_of(ones({3, 2}, test_device()), [](const Tensor& x) {
    return embedding(labels({2, 1, 2}), x, 1);
  });
  CHECK(gradient == Floats{0, 0, 0, 0, 2, 2});
}

TEST_CASE("attention drops weights at the rate asked for, and scales up the rest") {
  manual_seed(3);
  const Tensor rows = zeros({64, 3}, test_device());
  const Tensor weights = attention_weights(rows, narrow(rows, 0, 0, 32), {{}, false, 0.75F, {}});
  CHECK(all(logical_or(weights == 0, weights == 0.125)).item<bool>());
  CHECK(mean((weights == 0).to(DType::f32)).item() == doctest::Approx(0.75).epsilon(0.02));
}

TEST_CASE("random tensors have their distributions") {
  manual_seed(5);
  const Tensor uniform = rand({200, 250}, test_device());
  const Tensor normal = randn({200, 250}, test_device());
  const Tensor dice = randint(-2, 4, {200, 250}, test_device());
  CHECK((amin(uniform).item() >= 0 && amax(uniform).item() < 1));
  CHECK(mean(uniform).item() == doctest::Approx(0.5).epsilon(0.004));
  CHECK(std::fabs(mean(normal).item()) < 0.02);
  CHECK(variance(normal).item() == doctest::Approx(1).epsilon(0.015));
  CHECK(mean(pow(normal, 4)).item() == doctest::Approx(3).epsilon(0.05));
  CHECK(allclose(mean(one_hot(dice + 2, 6, DType::f32), {0, 1}), full({6}, 1.0 / 6, DType::f32, test_device()), 0.05));
}

TEST_CASE("convolution and pooling take images with no batch axis") {
  const Tensor image = randn({2, 5, 6}, test_device());
  const Tensor weight = randn({3, 2, 2, 3}, test_device());
  CHECK(equal(max_pool2d(conv2d(image, weight), 2), select(max_pool2d(conv2d(unsqueeze(image, 0), weight), 2), 0, 0)));
}

TEST_CASE("broadcast views have more than 2^31 elements") {
  const Tensor wide = expand(given({1, 2, 3}, {3, 1}), {3, std::int64_t{1} << 31});
  CHECK(wide.numel() == std::int64_t{3} << 31);
  CHECK(select(wide, 1, -1).to_vector() == Floats{1, 2, 3});
  CHECK(gather(wide, 1, index_tensor({(std::int64_t{1} << 31) - 1, 0}, {2, 1}, test_device())).to_vector() ==
        Floats{1, 2});
  CHECK(amax(narrow(narrow(wide, 0, 0, 2), 1, 0, (1 << 30) + 3), 1).to_vector() == Floats{1, 2});
}

TEST_CASE("byte tensors have more than 2^31 elements") {
  constexpr std::int64_t kCount = (std::int64_t{1} << 31) + 5;
  // Pages that are never written take no memory.
  const std::shared_ptr<std::uint8_t> memory(static_cast<std::uint8_t*>(std::calloc(kCount, 1)), std::free);
  REQUIRE(memory.get() != nullptr);
  memory.get()[kCount - 2] = 7;
  const Tensor bytes = wrap_memory(memory.get(), {kCount}, DType::u8, memory).to(test_device());
  CHECK(slice(bytes, 0, -3).to_vector() == Floats{0, 7, 0});
  CHECK(index_select(bytes, 0, labels({kCount - 2, 3})).to_vector() == Floats{7, 0});
  CHECK(amax(bytes).item() == 7);
}

struct ConvBlock {
  Tensor operator()(const Tensor& x, bool training) const {
    return max_pool2d(
        relu(batch_norm(conv2d(x, weight, bias, 1, 1), running_mean, running_var, scale, shift, training)), 2);
  }

  Device device = test_device();
  Tensor weight = parameter(randn({8, 8, 3, 3}, device)), bias = parameter(randn({8}, device));
  Tensor scale = parameter(randn({8}, device)), shift = parameter(randn({8}, device));
  Tensor running_mean = zeros({8}, device), running_var = ones({8}, device);
};

TEST_CASE("in evaluation, batch norm and ReLU run within the convolution") {
  const ConvBlock block;
  const Tensor x = permute(randn({4, 6, 10, 8}, test_device()), {0, 3, 1, 2});
  const ModeScope deferred(Mode::deferred);
  const Tensor y = block(x, false);
  drain();
  CHECK(launch_stats().last_kernels == 3);  // the channels' scales, the convolution, the pooling
  CHECK(detail::value_of(y).layout.memory_order() == Shape{0, 2, 3, 1});
}

TEST_CASE("a training step copies no image, and makes two passes for batch norm and ReLU each way") {
  const ConvBlock block;
  const Tensor x = permute(randn({40, 6, 10, 8}, test_device()), {0, 3, 1, 2});
  const ModeScope deferred(Mode::deferred);
  const Profiler profiler;
  Tape tape;
  tape.backward(sum(block(x, true)));
  drain();
  std::map<std::string, std::int64_t> passes;
  for (const Profiler::Row& row : profiler.rows()) {
    if (row.kernel == "map [40, 6, 10, 8]" || row.kernel == "reduce [1, 2400, 8]") passes[row.ops] += row.calls;
  }
  CHECK(passes ==
        std::map<std::string, std::int64_t>{
            {"batch_norm", 1}, {"batch_norm+relu", 1}, {"relu_gradient+batch_norm", 1}, {"batch_norm+conv2d", 1}});
}

TEST_CASE("the check for NaN sees the kernels of a derivative") {
  const NanCheckScope checking;
  Tape tape;
  const Tensor loss = sum(sqrt(softmax(parameter(given({0, 1000})))));  // an infinite slope, times 0
  CHECK_THROWS_WITH_AS(tape.backward(loss), doctest::Contains("NaN in the derivative of softmax"), Error);
}

}  // namespace
}  // namespace torshq
