#include "nn/helpers.hpp"
#include "nn/recurrent.hpp"
#include "ops/layers/convolution.hpp"

namespace torshq {
namespace {

void check_uniform_within(const Tensor& x, double bound) {
  CHECK(amax(abs(x)).item() <= bound * 1.000001);
  CHECK(amax(x).item() > bound * 0.9);
  CHECK(amin(x).item() < -bound * 0.9);
}

TEST_CASE("layers have PyTorch's weight layouts and initial ranges") {
  manual_seed(1);
  const nn::Linear dense(25, 200);
  CHECK(dense.weight().shape() == Shape{200, 25});
  check_uniform_within(dense.weight(), 0.2);
  check_uniform_within(dense.bias(), 0.2);
  const nn::Conv1d line(8, 40, 4, 1, 0, 1, 2, false);
  CHECK(line.weight().shape() == Shape{40, 4, 4});
  CHECK_FALSE(line.bias().defined());
  check_uniform_within(line.weight(), 0.25);
  const nn::Conv2d image(12, 30, {2, 3}, 1, 0, 1, 2);
  CHECK(image.weight().shape() == Shape{30, 6, 2, 3});
  check_uniform_within(image.weight(), 1 / 6.0);
  const nn::ConvTranspose2d upward(30, 12, {2, 3}, 1, 0, 0, 2);
  CHECK(upward.weight().shape() == Shape{30, 6, 2, 3});
  CHECK(upward.bias().shape() == Shape{12});
  check_uniform_within(upward.weight(), 1 / 6.0);
  const nn::Embedding table(100, 30, 2);
  CHECK(stddev(table.weight()).item() == doctest::Approx(1).epsilon(0.05));
  CHECK(select(table.weight(), 0, 2).to_vector() == Floats(30, 0));
  check_uniform_within(nn::GRU(9, 16).get_parameter("weight_ih_l0"), 0.25);
}

TEST_CASE("convolution layers pass each of their settings on") {
  const Tensor x = noise({2, 4, 9, 11});
  const auto image = on_device<nn::Conv2d>(4, 6, Size2d(2, 3), Size2d(2, 1), Padding2d(0, 1), Size2d(1, 2), 2);
  CHECK(equal((*image)(x), conv2d(x, image->weight(), image->bias(), {2, 1}, {0, 1}, {1, 2}, 2)));
  const auto upward = on_device<nn::ConvTranspose2d>(4, 6, 3, 3, 1, 2, 2, true, Size2d(1, 2));
  CHECK(equal((*upward)(x), conv_transpose2d(x, upward->weight(), upward->bias(), 3, 1, 2, 2, {1, 2})));
  const Tensor row = select(x, 2, 0);
  const auto line = on_device<nn::Conv1d>(4, 8, 2, 3, 1, 2, 4);
  CHECK(equal((*line)(row), conv1d(row, line->weight(), line->bias(), 3, 1, 2, 4)));
}

TEST_CASE("batch norm learns its statistics in train() and uses them in eval()") {
  const auto norm = on_device<nn::BatchNorm2d>(2, 0.0F, 0.5F);
  const Tensor x = values({1, 3, 10, 30}, {1, 2, 1, 2});
  check_near((*norm)(x), {-1, 1, -1, 1});
  check_near(norm->running_mean(), {1, 10});
  check_near(norm->running_var(), {1.5, 100.5});
  norm->eval();
  check_near((*norm)(x), {0, 2 / std::sqrt(1.5), 0, 20 / std::sqrt(100.5)});
  check_near(norm->running_mean(), {1, 10});
  check_error([&] { (*norm)(noise({2, 2, 3})); }, {"BatchNorm2d", "[2, 2, 3]"});
  check_error([&] { nn::BatchNorm1d(2)(ones({2, 2, 3, 3})); }, {"BatchNorm1d", "[2, 2, 3, 3]"});
}

TEST_CASE("layer, RMS and group norm start as the bare normalization") {
  const Tensor x = values({1, 7, -2, 14}, {1, 2, 2});
  check_near((*on_device<nn::LayerNorm>(2))(x), {-1, 1, -1, 1});
  check_near((*on_device<nn::LayerNorm>(Shape{2, 2}))(x), (x - 5) / std::sqrt(37.5));
  check_near((*on_device<nn::RMSNorm>(2))(x), {0.2, 1.4, -0.2, 1.4});
  check_near((*on_device<nn::GroupNorm>(2, 2))(x), {-1, 1, -1, 1});
  CHECK(names_of(nn::LayerNorm(4, 1e-5F, true, false).state()) == Names{"weight"});
  CHECK(nn::GroupNorm(2, 4, 1e-5F, false).state().empty());
  CHECK(nn::LayerNorm(Shape{4}).weight().shape() == Shape{4});
}

TEST_CASE("a layer's only argument may be a braced list of sizes") {
  CHECK(nn::LayerNorm({4, 5}).weight().shape() == Shape{4, 5});
  CHECK(nn::RMSNorm({4, 5}).weight().shape() == Shape{4, 5});
  CHECK(nn::MaxPool2d({2, 3})(ones({1, 1, 6, 6}, Device())).shape() == Shape{1, 1, 3, 2});
}

TEST_CASE("dropout acts only in train()") {
  nn::Dropout layer(0.75F);
  const Tensor x = ones({50, 40}, test_device());
  const Tensor y = layer(x);
  CHECK(amax(y).item() == 4);
  CHECK(mean(y).item() == doctest::Approx(1).epsilon(0.1));
  layer.eval();
  CHECK(equal(layer(x), x));
}

TEST_CASE("a Sequential chains its children, and passes on only the first output") {
  nn::Sequential images;
  images.append<nn::MaxPool2d>(Size2d(1, 2));
  images.add<nn::LeakyReLU>("act", 0.5F);
  images.append<nn::Flatten>();
  CHECK(names_of(images.named_children()) == Names{"0", "act", "2"});
  check_near(images(values({1, 2, -6, -4}, {1, 1, 2, 2})), values({2, -2}, {1, 2}));
  check_error([&] { images[3]; }, {"no module 3 among 3"});

  nn::Sequential sequences({on_device<nn::LSTM>(3, 4), on_device<nn::GRU>(4, 5)});
  const Tensors outputs = sequences.call({noise({6, 2, 3})});
  REQUIRE(outputs.size() == 2);
  CHECK(outputs[1].shape() == Shape{1, 2, 5});
}

TEST_CASE("sizes that no layer can have are refused by name") {
  check_error([] { nn::Linear(0, 3); }, {"Linear", "inputs", "0"});
  check_error([] { nn::Linear(ones({2, 3}), ones({3})); }, {"Linear", "[2, 3]", "[3]"});
  check_error([] { nn::Conv2d(4, 6, 3, 1, 0, 1, 4); }, {"Conv2d", "4 groups"});
  check_error([] { nn::Conv1d(4, 6, 3, 0); }, {"Conv1d", "stride"});
  check_error([] { nn::Embedding(4, 2, 4); }, {"padding index 4"});
  check_error([] { nn::GroupNorm(4, 6); }, {"6 channels", "4 groups"});
  check_error([] { nn::Dropout(1.5F); }, {"Dropout", "1.5"});
  check_error([] { nn::LayerNorm(-1); }, {"LayerNorm", "-1"});
}

}  // namespace
}  // namespace torshq
